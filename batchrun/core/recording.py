"""A turn as its trace has it: the steps that are finished, and where it would go on."""

import re
from collections.abc import Sequence
from datetime import datetime

import msgspec

from batchrun.core.messages import Finish, Json

# What the loop itself goes through, in order.
_REPLAYED = ("response", "call", "tool", "follow_up", "correction", "compaction", "notice")
# What comes of a turn's end, and is void once the turn goes on.
_OF_ITS_END = ("patch", "scoring", "check", "verdict", "workspace", "end")
_is_token = re.compile(r"[0-9a-f]{16}").fullmatch


class Recording(msgspec.Struct, kw_only=True):
    turn: str | None = None  # which names its files. A turn with none cannot go on.
    attempt: int = 1
    events: list[Json] = []  # a `call` among them has no result
    steps: int = 0
    writes: int = 0  # the calls that may have changed its files
    used_s: float = 0.0
    has_processes: bool = False  # which the model believes to be alive
    is_at_rest: bool = True  # nothing could change its files after its last event
    last_at: float = 0.0
    killed_at: float | None = None  # its run's last sign of life, where that is known
    takes_back: bool = False  # its last reply, which is not among `events`
    is_stuck: bool = False  # it has gone on before, and got no further

    @property
    def can_go_on(self) -> bool:
        return bool(self.turn and self.steps and self.events)

    @property
    def cut_off_s(self) -> float:
        """How long the call had run that a kill cut off."""
        is_in_a_call = self.events and self.events[-1]["kind"] == "call"
        return max(0.0, self.killed_at - self.last_at) if is_in_a_call and self.killed_at else 0.0

    @property
    def checkpoint(self) -> str:
        return checkpoint_name(self.turn, self.writes)


def checkpoint_name(turn: str | None, writes: int) -> str:
    """So that it is taken neither for another turn's, nor for that of another step."""
    return f"{turn}-{writes}.zip"


def last_attempt(events: Sequence[Json]) -> list[Json]:
    """As if it had never stopped, but for its `resume` events."""
    start = max((at for at, event in enumerate(events) if event["kind"] == "job"), default=0)
    kept: list[Json] = []
    for event in events[start:]:
        if event["kind"] == "resume":
            kept = [each for each in kept if each["kind"] not in _OF_ITS_END]
            replies = (at for at in reversed(range(len(kept))) if kept[at]["kind"] == "response")
            if event["takes_back"] and (at := next(replies, None)):
                del kept[at]
        kept.append(event)
    return kept


def recording_of(attempt: Sequence[Json]) -> Recording:
    """*attempt* is a `last_attempt`."""
    it = Recording()
    if not attempt or attempt[0]["kind"] != "job":
        return it
    turn, it.attempt = attempt[0].get("turn"), attempt[0]["attempt"]
    it.turn = turn if isinstance(turn, str) and _is_token(turn) else None
    it.last_at = datetime.fromisoformat(attempt[-1]["at"]).timestamp()
    for event in attempt:
        _take_in(it, event)
    if "agent_command" in attempt[0].get("checksums", ()):
        it.events = []  # its loop is not ours
    elif it.events and _is_asked_again(it.events[-1], it.has_processes):
        it.events.pop()
        it.steps, it.takes_back = it.steps - 1, True
    return it


def _take_in(it: Recording, event: Json) -> None:
    kind, is_in_a_call = event["kind"], it.events and it.events[-1]["kind"] == "call"
    it.used_s = event.get("used_s", it.used_s)
    match kind:
        case "response":
            it.steps, it.is_stuck = it.steps + 1, False
        case "call":
            it.writes += event["writes"]
            it.is_at_rest = False
        case "call_withdrawn" if is_in_a_call:
            it.writes -= it.events.pop()["writes"]
            it.is_at_rest = not it.has_processes
        case "tool":
            it.has_processes = event.get("has_processes", False)
            it.is_at_rest = not (it.has_processes or event.get("is_cut_off"))
            if is_in_a_call:
                it.events.pop()
        case "notice":
            it.has_processes = event.get("has_processes", False)
        case "resume":
            it.is_stuck = True
        case "retry" if "next_attempt" in event:  # which was about to start afresh
            it.steps = 0
    if kind in _REPLAYED:
        it.events.append(event)


def _is_asked_again(last: Json, has_processes: bool) -> bool:
    """A reply that was cut, or an answer that counts on processes which are gone."""
    if last["kind"] != "response":
        return False
    is_cut = last.get("finish") in (Finish.LENGTH, Finish.UNKNOWN)
    return is_cut or (has_processes and not last["tool_calls"])
