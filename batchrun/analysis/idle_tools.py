"""What a run paid for tools that it offered by default, and that no job called."""

from batchrun.core import jsontext
from batchrun.core.messages import BYTES_PER_TOKEN, Json
from batchrun.core.result import Result
from batchrun.store.reader import StoredRun

_LEAST_JOBS = 100


class IdleTools:
    def __init__(self) -> None:
        self._asked = self._steps = self._calls = self._input_tokens = 0
        self._traces: list[str | None] = []

    def add(self, row: Result) -> None:
        self._calls += row.tool_calls
        if row.steps and not row.reused_from:
            self._asked += 1
            self._steps += row.steps
            self._input_tokens += row.input_tokens or 0
            if self._asked.bit_count() == 1:  # a few, from early and late
                self._traces.append(row.trace)

    def figures(self, run: StoredRun) -> Json | None:
        """By the definitions' size, so it is an estimate."""
        if self._calls or self._asked < _LEAST_JOBS or run.manifest.settings.get("tools"):
            return None
        sizes = [_size_of_tools(run, trace) for trace in self._traces]
        if not (tokens := sum(sizes) * self._steps // len(sizes) // BYTES_PER_TOKEN):
            return None
        if not self._input_tokens:
            return {"tokens": tokens, "share_of_input": None}
        tokens = min(tokens, self._input_tokens)
        return {"tokens": tokens, "share_of_input": tokens / self._input_tokens}


def _size_of_tools(run: StoredRun, trace: str | None) -> int:
    events = run.last_attempt(trace)
    if events and events[0].get("tools"):  # a vendor's request line has none of ours
        for event in events:
            if event["kind"] == "request" and (tools := event.get("body", {}).get("tools")):
                return len(jsontext.encode(tools))
    return 0
