"""Shortening a conversation that no longer fits the model's context.

The job's own messages, its latest follow-up and the latest step are never dropped. A reply goes
only together with the results of its calls. Nothing is summarised, so it costs no request.
"""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed
from batchrun.core.job import Query
from batchrun.core.messages import Conversation, Json, Model, Recorder, Reply, has_pictures, text_of
from batchrun.core.result import Outcome, Reason

Item = Json | Reply
Step = list[Item]  # a reply, and what was said in return

WARNING = "The context filled up, so the model was shown a shortened history (compact)."
REMOVED = "[This result was removed to make room.]"
_GAP = "[Earlier steps were removed to make room.]\n"
_CUT = "\n[The middle was removed to make room.]\n"
_SHORT_CHARS = 120
_FULL_SHARE = 0.8
_PICTURE_TOKENS = 1500
_TOOL_PREAMBLE_TOKENS = 300
_LEAST_CONTEXT = 256
_TOKEN, _WORD = re.compile(r"[A-Za-z]{1,4}|\S"), re.compile(r"\w+")


class Compactor:
    """Stands in for *model*, and changes *history* in place."""

    def __init__(
        self, query: Query, model: Model, history: list[Item], record: Recorder, outcome: Outcome
    ) -> None:
        self._query, self._history, self._record, self._outcome = query, history, record, outcome
        self._model = model
        self._context = query.num_ctx
        self._tools: Sequence[Json] = ()
        self._task_tokens = 0
        self._read = 0  # the tokens of the last request, if the history has only grown since
        self._expected = 0  # those of the next
        self._counted = len(history)

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        """Ask, with as much of the history as fits."""
        self._tools = conversation.tools
        self._make_room()
        while True:
            try:
                return await self._model.reply(conversation, clock)
            except JobFailed as exc:
                if exc.reason is not Reason.CONTEXT_OVERFLOW or not self._halve("refused"):
                    raise

    def takes_back(self, reply: Reply, ran_out: bool) -> bool:
        """Whether to ask again with less, since *reply* lacked room or part of the history."""
        read = reply.usage.input_tokens or 0
        self._context = self._context or reply.context_tokens
        if self._has_lost_messages(read):
            self._context = max(read, self._read)
            if not self._halve("dropped", takes_back=True):
                message = "The server dropped part of the conversation. Raise its context size."
                raise JobFailed(Reason.CONTEXT_OVERFLOW, message)
            return True
        has_room = self._context and 0 < reply.usage.tokens < _FULL_SHARE * self._context
        if ran_out and not has_room and self._halve("cut", takes_back=True):
            return True
        self._task_tokens = self._task_tokens or read
        self._read, self._counted = read, len(self._history)
        self._expected = read or _size(self._history)
        return False

    def _has_lost_messages(self, read: int) -> bool:
        """Some servers drop what does not fit, and the only sign is that they count too little."""
        if not self._read or read < _LEAST_CONTEXT:
            return False
        added = [item for item in self._history[self._counted :] if isinstance(item, dict)]
        has_thought = any(
            isinstance(item, Reply) and (item.thinking or item.usage.reasoning_tokens)
            for item in self._history
        )
        if has_thought and any(item["role"] == "user" for item in added):
            return False  # servers leave out the thinking of earlier turns
        words = sum(len(_WORD.findall(item["content"])) for item in added)
        least = self._read + words * 3 // 4  # a word takes at least one token
        before = self._history[self._counted - 1]
        if self._tools and isinstance(before, dict) and before["role"] == "user":
            # Many of Ollama's templates describe the tools only when a user spoke last.
            least -= _TOKEN.subn("", jsontext.as_text(self._tools))[1] + _TOOL_PREAMBLE_TOKENS
        return read < least

    def _make_room(self) -> None:
        self._expected += _size(self._history[self._counted :])
        if context := self._context:
            full = self._task_tokens + _FULL_SHARE * (context - self._task_tokens)
            while self._expected > full and self._halve("full", self._expected > context):
                pass

    def _halve(self, cause: str, may_cut: bool = True, takes_back: bool = False) -> bool:
        """False if nothing more can go."""
        first = len(self._query.messages)
        steps = _steps(self._history[first:])
        before = _size(self._history[first:])
        kept = _within(steps, before // 2, self._query.follow_ups) if steps else []
        if _size(_items(kept)) >= before and may_cut and steps:
            kept = [*steps[:-1], list(map(_cut, steps[-1]))]
        if (after := _size(_items(kept))) >= before:
            return False
        self._history[first:] = _noting_edits(self._history[first:], _items(kept))
        self._read, self._counted = 0, len(self._history)
        self._expected -= before - after
        self._outcome.warn(WARNING)
        event = {"cause": cause, "steps_dropped": len(steps) - len(kept), "takes_back": takes_back}
        self._record("compaction", event)
        return True


def _noting_edits(before: list[Item], after: list[Item]) -> list[Item]:
    pairs = enumerate(zip(before, after, strict=False))
    edit = next((at for at, (old, new) in pairs if old != new), len(after))
    return [
        replace(item, follows_edit=True) if at >= edit and isinstance(item, Reply) else item
        for at, item in enumerate(after)
    ]


def _within(steps: list[Step], room: int, follow_ups: tuple[str, ...]) -> list[Step]:
    """The latest steps whole, and as many before them as fit without their results."""
    whole, used = len(steps) - 1, _size(steps[-1])
    while whole and (used := used + _size(steps[whole - 1])) <= room * _FULL_SHARE:
        whole -= 1
    kept = {at: step if at >= whole else list(map(_emptied, step)) for at, step in enumerate(steps)}
    turns = [at for at, step in enumerate(steps) if _has_one_of(step, follow_ups)]
    size = _size(_items(kept.values()))
    # The user's earlier words are part of the task, so they go last.
    for at in sorted(set(range(whole)) - set(turns[-1:]), key=lambda at: (at in turns, at)):
        if size > room:
            size -= _size(kept.pop(at))
    return list(kept.values()) if len(kept) == len(steps) else _with_gap(list(kept.values()))


def _has_one_of(step: Step, follow_ups: tuple[str, ...]) -> bool:
    return any(
        isinstance(item, dict) and item["role"] == "user"
        and item["content"].removeprefix(_GAP) in follow_ups
        for item in step
    )  # fmt: skip


def _with_gap(steps: list[Step]) -> list[Step]:
    """The note goes inside a message, since many chat templates insist that roles alternate."""
    for at, step in enumerate(steps):
        if len(step) > 1 and isinstance(said := step[1], dict):
            noted = said | {"content": _GAP + said["content"].removeprefix(_GAP)}
            return [*steps[:at], [step[0], noted, *step[2:]], *steps[at + 1 :]]
    return steps


def _emptied(item: Item) -> Item:
    return _replaced(item, REMOVED) if _is_long_result(item) else item


def _cut(item: Item) -> Item:
    if isinstance(item, Reply) or not _is_long_result(item):
        return item
    text = item["content"]
    if len(text) <= _SHORT_CHARS:
        return _replaced(item, text + "\n[Its pictures were removed to make room.]")
    text, end = text.replace(_CUT, ""), len(text) // 4
    return _replaced(item, text[:end] + _CUT + text[-end:])


def _is_long_result(item: Item) -> bool:
    if isinstance(item, Reply) or item["role"] != "tool":
        return False
    return len(item["content"]) > _SHORT_CHARS or has_pictures(item)


def _replaced(item: Item, text: str) -> Item:
    assert isinstance(item, dict)
    return {key: value for key, value in item.items() if key != "pictures"} | {"content": text}


def _steps(items: list[Item]) -> list[Step]:
    steps: list[Step] = []
    for item in items:
        if isinstance(item, Reply):
            steps.append([])
        steps[-1].append(item)
    return steps


def _items(steps: Iterable[Step]) -> list[Item]:
    return [item for step in steps for item in step]


def _size(items: Iterable[Item]) -> int:
    """A generous guess at their tokens."""
    size = 0
    for item in items:
        if isinstance(item, Reply):
            text = item.thinking + item.text + jsontext.as_text(item.tool_calls)
        else:
            text = text_of(item.get("content"))
            size += _PICTURE_TOKENS * len(item["pictures"]) if has_pictures(item) else 0
        size += _TOKEN.subn("", text)[1] + 5
    return size
