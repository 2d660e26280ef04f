"""Requests as a trace holds them: only what is new since the last, yet enough to rebuild each."""

from collections.abc import Iterable, Iterator

from batchrun.core.errors import UsageError
from batchrun.core.messages import Json


class RequestLog:
    def __init__(self, protocol: str, history_field: str, system: str | None) -> None:
        self.protocol = protocol
        self._field = history_field
        self._system = system
        self._history: list[Json] = []
        self._rest: Json | None = None

    def describe(self, body: Json, system: str | None) -> Json:
        """The fields of a `request` event."""
        history, rest = body.get(self._field), body
        if isinstance(history, list):
            rest = {**body, self._field: None}
        else:
            history = []
        keep = len(self._history)
        if history[:keep] != self._history:
            pairs = enumerate(zip(history, self._history, strict=False))
            keep = next((at for at, (new, old) in pairs if new != old), len(history))
        event: Json = {"keep": keep, "messages": history[keep:]}
        if rest != self._rest:
            event |= {"protocol": self.protocol, "field": self._field, "body": rest}
        if system != self._system:
            event["system"] = self._system = system
        self._history, self._rest = history, rest
        return event


def rebuild(events: Iterable[Json]) -> Iterator[Json]:
    """Yield the body of each request in a trace."""
    history: list[Json] = []
    rest: Json = {}
    field = ""
    for event in events:
        if event["kind"] == "job" and event["attempt"] <= 1:  # a resume starts a log of its own
            history, rest = [], {}
        elif event["kind"] == "request":
            if event["keep"] > len(history) or not (rest or "body" in event):
                raise UsageError("Part of this trace is lost, so the request cannot be rebuilt.")
            rest, field = event.get("body", rest), event.get("field", field)
            history = history[: event["keep"]] + event["messages"]
            yield {**rest, field: history} if rest.get(field) is None else rest
