"""What passes between the agent and a model."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import msgspec

from batchrun.core import jsontext
from batchrun.core.clock import Clock

if TYPE_CHECKING:
    from batchrun.core.job import BatchLine

Json = dict[str, Any]

BYTES_PER_TOKEN = 4  # the guess, wherever a server has not given a count

# Takes an event's kind and fields.
Recorder = Callable[[str, Json], None]


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    name: str
    arguments: Json
    unparsed: str | None = None  # the text, when it was not a JSON object


class Usage(msgspec.Struct, gc=False):
    """Counts as the server reported them. `input_tokens` includes the cached ones."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None
    reasoning_tokens: int | None = None  # part of `output_tokens`
    hour_write_tokens: int | None = None  # part of `cache_write_tokens`
    cache_saved_usd: float | None = None  # below zero if writing cost more than reading saved
    service_tier: str | None = None

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    def add(self, other: "Usage") -> None:
        for name in self.__struct_fields__[:-1]:
            if (amount := getattr(other, name)) is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount)

    def update(self, later: "Usage") -> None:
        """Take in a later report on the same reply. Its gaps and zeros undo nothing."""
        for name in self.__struct_fields__:
            if (value := getattr(later, name)) is not None and (value or not getattr(self, name)):
                setattr(self, name, value)


class Finish(StrEnum):
    """How a reply ended, in the same words for every protocol."""

    STOP = "stop"
    CALLS = "calls"  # a Reply has STOP and the calls themselves
    PAUSE = "pause"
    LENGTH = "length"
    OVERFLOW = "overflow"
    REFUSED = "refused"
    FAULT = "fault"  # worth another try, so no Reply has it
    UNKNOWN = "unknown"


class Reply(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    text: str
    thinking: str = ""
    tool_calls: Sequence[ToolCall] = ()
    finish: Finish = Finish.STOP
    finish_reason: str = "stop"  # in the server's words
    usage: Usage
    echo: Sequence[Json] = ()  # this turn as the server wants it back, opaque fields included
    context_tokens: int | None = None
    warnings: Sequence[str] = ()
    original: bytes | None = None  # as JSON: further choices, logprobs and the like
    frames: Sequence[bytes] = ()  # as they came, for an outside agent of the same protocol
    follows_edit: bool = False  # the history before it is no longer what it was written for


def has_pictures(item: Json | Reply) -> TypeGuard[Json]:
    # A tuple, which a job's own messages, being JSON, cannot hold.
    return isinstance(item, dict) and isinstance(item.get("pictures"), tuple)


class Conversation(msgspec.Struct, frozen=True, gc=False):
    """One request's content. History is messages in OpenAI's chat shape, and earlier replies."""

    system: str | None
    history: Sequence[Json | Reply]
    tools: Sequence[Json]  # each has name, description and parameters
    schema: Json | None = None  # to enforce, if the server can do so beside the tools
    answer_now: bool = False  # tools may be given up for the sake of the schema
    outside: "BatchLine | None" = None  # an outside agent's request, which history is read from

    @property
    def has_pictures(self) -> bool:
        """Whether a tool's result has some."""
        return any(map(has_pictures, self.history))


class Model(Protocol):
    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        """Return a whole reply, or raise JobFailed or RunStopped."""


class NoModel:
    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        raise AssertionError("this job asks nothing")


def text_of(content: str | list[Json] | None) -> str:
    """The text of a message's content, with a marker for each part of another kind."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(
        part["text"] if part.get("type") == "text" else f"[{part.get('type')}]" for part in content
    )


def as_function_call(item: Json) -> Json | None:
    """An item of Responses that calls a tool of another kind, such as Codex's `apply_patch`."""
    kind = str(item.get("type"))
    if kind == "function_call" or not (kind.endswith("_call") and item.get("call_id")):
        return None
    given = {key: item[key] for key in ("input", "action", "operation", "arguments") if key in item}
    named = {"call_id": item["call_id"], "name": item.get("name") or kind.removesuffix("_call")}
    return {"type": "function_call", **named, "arguments": jsontext.as_text(given)}
