"""How a run tells its caller of its progress."""

from batchrun.core.result import Spent, Tally


class Observer:
    """Hears how a run is going. This one says nothing; whoever prints overrides it."""

    def warn(self, message: str) -> None:
        """Something that the user should know, though the run goes on."""

    def status(self, message: str) -> None:
        """What the run is waiting for: a download, a server that is down."""

    def progress(self, tally: Tally, jobs: int, spent: Spent) -> None:
        """Called a few times a second. *tally* counts the selected jobs that have a row."""


def describe_progress(tally: Tally, spent: Spent) -> str:
    cost = f", ${spent.usd:,.4f}" if spent.usd else ""
    return f"{tally.ok:,} ok, {tally.failed:,} failed, {spent.tokens:,} tokens{cost}"
