"""People's marks on earlier answers, for any answer that is the same."""

import contextlib

from batchrun.core.errors import UsageError
from batchrun.core.result import Mark
from batchrun.runner import ledgers
from batchrun.settings.sources import Config
from batchrun.store.ledger import Ledger
from batchrun.store.reader import StoredRun
from batchrun.store.records import Record


class Marks:
    """People may review a night after later ones have reused its answers, or given them again."""

    def __init__(self) -> None:
        self._known: dict[object, Mark | None] = {}

    def gather(self, ledger: Ledger, run: StoredRun, config: Config, is_own: bool = False) -> None:
        """Those of *run*, by way of the holder's *ledger*. This blocks."""
        if not run.manifest.times.reviewed_at:
            return
        with contextlib.suppress(UsageError, OSError), contextlib.ExitStack() as stack:
            if not is_own:
                stack.enter_context(
                    ledger.attached(stack.enter_context(ledgers.readable(run, config, None)))
                )
            for record in ledger.marked("main" if is_own else "other"):
                for key in _keys(record):
                    self._known[key] = self._latest(record)

    def put_on(self, record: Record) -> None:
        if self._known and record.answer and record.answer.has_ended:
            record.answer.mark = self._latest(record)

    def _latest(self, record: Record) -> Mark | None:
        own = record.answer.mark if record.answer else None
        marks = filter(None, (own, *map(self._known.get, _keys(record))))
        return max(marks, key=lambda mark: mark.at, default=None)


def _keys(record: Record) -> list[object]:
    """The text of an answer does not say what its tools have done."""
    answer, keys = record.answer, list[object](filter(None, [record.uid]))
    if answer and not (answer.tool_calls or answer.artifacts):
        keys.append((record.id, record.request_key, answer.output, answer.is_whole))
    return keys
