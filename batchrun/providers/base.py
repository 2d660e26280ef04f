"""What every protocol module builds on: the request's content, and a reply being assembled."""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import JobFailed, TransientModelError
from batchrun.core.job import Job
from batchrun.core.messages import Conversation, Finish, Json, Reply, ToolCall, Usage
from batchrun.core.result import Reason
from batchrun.providers.endpoints import Endpoint

_decode = msgspec.json.Decoder().decode


class Request(msgspec.Struct, frozen=True, gc=False):
    job: Job
    conversation: Conversation
    model: str  # without the provider
    endpoint: Endpoint
    stream: bool

    @property
    def enforces_schema(self) -> bool:
        """Other servers' constrained output keeps a model from calling tools."""
        conversation = self.conversation
        is_safe = self.endpoint.is_hosted_api or conversation.answer_now or not conversation.tools
        return conversation.schema is not None and is_safe

    @property
    def tools(self) -> list[Json]:
        is_given_up = self.enforces_schema and not self.endpoint.is_hosted_api
        return [] if is_given_up else list(self.conversation.tools)

    def turns(self) -> Iterator[Json | Reply]:
        """The history behind one system message, since many chat templates allow no more."""
        history = iter(self.conversation.history)
        if system := self.conversation.system:
            match self.conversation.history[0]:
                case {"role": "system", "content": str(given)}:
                    system = f"{given}\n\n{system}"
                    next(history)
            yield {"role": "system", "content": system}
        yield from history


class ServerSaidError(Exception):
    """A frame that holds an error. The sender classifies it like an error status."""

    def __init__(self, body: Any) -> None:
        self.body = body


class Reader(ABC):
    """Folds frames into a Reply. What it holds stays readable if the stream breaks."""

    FINISHES: ClassVar[Mapping[str, Finish]] = {}

    def __init__(self, request: Request) -> None:
        self.request = request
        self.text_parts: list[str] = []
        self.thinking_parts: list[str] = []
        self.usage = Usage()
        self.finish_reason: str | None = None  # set only by the protocol's end marker
        self.context_tokens = request.job.num_ctx
        self._needs_repair = False

    @property
    def text(self) -> str:
        return jsontext.repair_text("".join(p for p in self.text_parts if isinstance(p, str)))

    @abstractmethod
    def fold(self, frame: Json) -> None:
        """Take in one frame of a stream, or the whole of a reply that is not streamed."""

    @abstractmethod
    def turn(self) -> tuple[list[ToolCall], list[Json]]:
        """The tool calls, and the turn as the server wants it echoed."""

    def feed(self, data: bytes) -> None:
        try:
            frame = _decode(data)
        except (ValueError, RecursionError):
            frame = self._decode_leniently(data)
        if not isinstance(frame, dict) or frame.get("error"):
            raise ServerSaidError(frame)
        try:
            self.fold(frame)
        except (LookupError, TypeError, AttributeError) as exc:
            raise _misshapen(exc) from exc

    def _decode_leniently(self, data: bytes) -> Any:
        """Repair waits for the whole reply, since a surrogate pair may span two frames."""
        self._needs_repair = True
        text = data.decode(errors="surrogateescape")
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as exc:
            start = jsontext.repair_text(self.request.endpoint.redact(text[:1000]))
            raise TransientModelError(
                f"The reply is cut short or is not JSON: {jsontext.shorten(start, 120)}"
            ) from exc

    def reply(self) -> Reply:
        if self.finish_reason is None:
            raise TransientModelError("The reply ended without its end marker.")
        try:
            calls, echo = self.turn()
            reply = Reply(
                text="".join(self.text_parts),
                thinking="".join(self.thinking_parts),
                tool_calls=calls,
                finish=self.FINISHES.get(self.finish_reason, Finish.UNKNOWN),
                finish_reason=str(self.finish_reason),
                usage=self.usage,
                echo=echo,
                context_tokens=self.context_tokens,
            )
            if not self._needs_repair:
                return reply
            fields, lost = jsontext.repair(msgspec.to_builtins(reply))
            if lost:
                fields["warnings"] = ["Invalid characters in a reply were replaced with U+FFFD."]
            return msgspec.convert(fields, Reply)
        except (LookupError, TypeError, AttributeError, ValueError) as exc:
            raise _misshapen(exc) from exc


def _misshapen(cause: Exception) -> TransientModelError:
    return TransientModelError(f"The reply is not in the protocol's shape ({cause!r}).")


class WireProtocol(Protocol):
    """A protocol module."""

    PATH: str
    HISTORY_FIELD: str

    def build(self, request: Request) -> Json: ...

    def reader(self, request: Request) -> Reader: ...


class Connection(Protocol):
    """The way to one server."""

    async def open(self) -> None:
        """Get ready for a request. This may take long, and is not charged to any job."""

    async def send(self, path: str, body: bytes, reader: Reader) -> Reply: ...

    async def list_models(self) -> list[str] | None:
        """The models on offer, or None where the server does not say."""

    async def aclose(self) -> None: ...


def make_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """A call from the loosest form that servers send: no id, arguments as text, or none."""
    call_id, name = str(call_id or f"call_{os.urandom(6).hex()}"), str(name or "")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    try:
        parsed = jsontext.parse(arguments.strip() or "null")
    except ValueError:
        parsed = arguments
    if parsed is None or isinstance(parsed, dict):
        return ToolCall(call_id, name, parsed or {})
    return ToolCall(call_id, name, {}, unparsed=arguments)


def given_calls(message: Json) -> list[ToolCall]:
    """The calls of an assistant message that came with the job."""
    return [
        make_call(call["id"], call["function"]["name"], call["function"].get("arguments"))
        for call in message.get("tool_calls", ())
    ]


def count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def dollars(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < math.inf else None


def without_unset(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def merged(body: Json, params: Json) -> Json:
    """*params* over *body*, objects merged one level down."""
    for name, value in params.items():
        is_nested = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = body[name] | value if is_nested else value
    return body


def effort(think: bool | str | None) -> str | None:
    return ("medium" if think else "none") if isinstance(think, bool) else think


def inline_image(url: str) -> tuple[str, str] | None:
    """The media type and base64 text of a data URL."""
    head, found, data = url.partition(";base64,")
    return (head.removeprefix("data:"), data) if found and head.startswith("data:") else None


def cannot_send(what: str, provider: str) -> JobFailed:
    return JobFailed(Reason.BAD_REQUEST, f"{provider} cannot be sent {what}. Change the message.")
