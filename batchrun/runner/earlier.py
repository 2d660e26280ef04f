"""What a job has from before a stop: the turn that it goes on with, and what that has used."""

import contextlib

import msgspec

from batchrun.core.errors import UsageError
from batchrun.core.messages import Json, Usage
from batchrun.core.recording import Recording, last_attempt, recording_of
from batchrun.settings.declarations import Settings
from batchrun.store.reader import StoredRun
from batchrun.store.records import Answer, Record

BY_BATCH = "no turn goes on under --batch"


def why_none_goes_on(settings: Settings) -> str | None:
    return "no turn goes on under --ray" if settings.ray else BY_BATCH if settings.batch else None


class Earlier:
    def __init__(self, run: StoredRun, record: Record) -> None:
        """This blocks."""
        self.answer = answer = record.answer or Answer()
        events: list[Json] = []
        with contextlib.suppress(UsageError):  # a damaged trace is as good as none
            events = run.events(None if record.trace == "" else record.place.trace)
        self.recording: Recording = recording_of(last_attempt(events))
        self.started_at = answer.started_at or (events[0]["at"] if events else None)
        self.afresh: str | None = next((e["afresh"] for e in events[::-1] if "afresh" in e), None)
        # After a kill the ledger is behind the trace, which for its part lacks the failed tries.
        self.usage = Usage()
        for event in events:
            if event["kind"] == "response":
                self.usage.add(msgspec.convert(event["usage"], Usage))
        for name in (
            "input_tokens",
            "output_tokens",
            "cached_tokens",
            "cost_usd",
            "cache_saved_usd",
        ):
            known = {getattr(self.usage, name), getattr(answer, name)} - {None}
            setattr(self.usage, name, max(known, default=None))

    def warning(self, why: str) -> str:
        return f"The job started afresh after {self.recording.steps} step(s), since {why}."
