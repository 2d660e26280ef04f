"""A reply being assembled: what every protocol's reader builds on."""

import contextlib
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from batchrun.core import jsonshape, jsontext
from batchrun.core.errors import JobFailed, TransientModelError
from batchrun.core.messages import Finish, Json, Reply, ToolCall, Usage, text_of
from batchrun.core.result import Reason
from batchrun.llm import calls, thinking
from batchrun.llm.framing import Frame
from batchrun.llm.request import Request
from batchrun.llm.usage import read_usage

_WORDS = {
    Finish.STOP: "stop end_turn stop_sequence eos eos_token end complete completed finished normal",
    Finish.CALLS: "tool_calls tool_call tool_use function_call",
    Finish.PAUSE: "pause_turn",
    Finish.LENGTH: "length max_tokens max_output_tokens max_new_tokens max_length token_limit",
    Finish.OVERFLOW: "model_context_window_exceeded model_length context_length_exceeded "
    "error_limit",
    Finish.REFUSED: "content_filter content_filtered refusal safety recitation blocklist "
    "prohibited_content spii image_safety language model_armor guardrail_intervened error_toxic "
    "sensitive",
    Finish.FAULT: "error abort aborted cancelled canceled timeout network_error "
    "insufficient_system_resource malformed_function_call malformed_tool_use "
    "malformed_model_output malformed_response unexpected_tool_call function_call_filter "
    "schema_enforcement_failed",
}
_BY_WORD = {word: finish for finish, words in _WORDS.items() for word in words.split()}
_NOT_YET = ("", "null", "none", "unspecified")


def finish_of(reason: str) -> Finish | None:
    """None where *reason* only says that the reply goes on."""
    if finish := _BY_WORD.get(reason):
        return finish
    # Gemini adds its own word after a colon.
    word = reason[:100].partition(":")[0].strip().lower().replace("-", "_")
    word = word.removeprefix("finish_reason_")
    return None if word in _NOT_YET else _BY_WORD.get(word, Finish.UNKNOWN)


def overrides(later: Finish, earlier: Finish | None) -> bool:
    """Whether a second ending replaces the first. Bad news is never taken back."""
    return earlier in (None, Finish.STOP) or (earlier is Finish.CALLS and later is not Finish.STOP)


MAX_FAILED_CHARS = 2**18
CUT_MARK = "\n[The rest of this failed reply is cut.]"
_POINTER_BYTES = 8
_USABLE = (Finish.STOP, Finish.CALLS, Finish.PAUSE)
_SHAPE_ERRORS = (LookupError, TypeError, AttributeError, RecursionError)

_decode = msgspec.json.Decoder().decode


class ServerSaidError(Exception):
    """A frame that holds an error. The sender classifies it like an error status."""

    def __init__(self, body: Any, may_be_explained: bool = False) -> None:
        self.body = body
        self.may_be_explained = may_be_explained  # by a frame that follows


class Reader(ABC):
    """Folds frames into a Reply. Its text and its counts stay readable if the stream breaks."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.usage = Usage()
        self.finish: Finish | None = None  # set only by the protocol's end marker
        self.finish_reason = ""
        self.is_ending = False  # all that may still come is the usage
        self.is_closed = False  # nothing more may come
        self.error: ServerSaidError | None = None  # raised by `reply`, as the usage may follow it
        self.context_tokens = request.query.num_ctx
        self.on_headers: Callable[[Mapping[str, str]], None] | None = None
        self.written = 0  # characters that the model wrote
        self.held = 0  # roughly, bytes
        self._values = 0
        self._needs_repair = self._went_on = False
        outside = request.conversation.outside
        self._relays = outside and outside.protocol == request.endpoint.protocol(request.query)
        self.begin()

    def begin(self) -> None:
        """Start with no content. All that grows with the reply is set here."""
        self.text_parts: list[str] = []
        self.thinking_parts: list[str] = []
        self.calls: list[ToolCall] = []
        self._call_ids: dict[str, ToolCall] = {}
        self._frame: Frame = b""
        self._frames: list[bytes] = []
        self.is_from_ollama = False  # though it is not spoken to in its own protocol

    @abstractmethod
    def fold(self, frame: Json) -> None:
        """Take in one frame of a stream, or the whole of a reply that is not streamed."""

    @abstractmethod
    def turn(self) -> list[Json]:
        """Add the tool calls, and return the turn as the server wants it echoed."""

    def fold_usage(self, holder: Json) -> None:
        """Take in the counts and the cost that *holder* has, and nothing else."""
        if usage := holder.get("usage"):
            self.usage.update(read_usage(usage))

    def salvage_usage(self, body: Any) -> None:
        """What failed may be charged for all the same."""
        if isinstance(body, dict):
            for holder in (body, body.get("response"), body.get("error")):
                with contextlib.suppress(*_SHAPE_ERRORS):
                    self.fold_usage(holder)  # type: ignore[arg-type]

    def original(self) -> Json | None:
        """Fields of the reply's body, where the job asked for more than a Reply holds."""
        return None

    @property
    def text(self) -> str:
        """The answer so far, for the record of a failure."""
        return self._split(jsontext.repair_text(_start_of(self.text_parts)))[0]

    def let_go(self) -> None:
        """Free all but the start of the text. An exception can keep a reader alive for long."""
        start = _start_of(self.text_parts)
        self.begin()
        self.text_parts.append(start)
        if self.error:
            self.error = ServerSaidError(None)

    def feed(self, data: Frame) -> None:
        if self.is_closed:
            return
        if len(data) < 16 and data.strip() == b"[DONE]":
            self.is_closed = self.is_ending = bool(self.finish or self.error)
            return
        if jsonshape.has_too_many(data):
            raise _too_intricate()
        try:
            frame = _decode(data)
        except (ValueError, RecursionError):
            frame = self._decode_leniently(data)
        if frame is None:
            return
        if self._relays:
            self._frames.append(bytes(data))
            self.held += len(data)
        if not self.error or self.error.may_be_explained:
            self._frame = data
            try:
                if (
                    not isinstance(frame, dict)
                    or frame.get("error")
                    or frame.get("object") == "error"
                ):
                    raise ServerSaidError(frame)
                self.fold(frame)
            except ServerSaidError as exc:
                self.error, self.is_ending = exc.with_traceback(None), True
            except _SHAPE_ERRORS as exc:
                self.salvage_usage(frame)
                raise _misshapen(exc) from exc
        if self.error:
            self.salvage_usage(frame)

    def _decode_leniently(self, data: Frame) -> Any:
        """Repair waits for the whole reply, since a surrogate pair may span two frames."""
        self._needs_repair = True
        text = data.decode(errors="surrogateescape")
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as exc:
            vars(exc).pop("doc", None)  # all of the text, which would outlive the reply
            if self.error or (self.is_ending and not text.startswith("{")):
                return None  # a ping
            self.written += len(text) if text.startswith("{") else 0
            start = jsontext.repair_text(self.request.endpoint.redact(text[:1000]))
            raise TransientModelError(
                f"The reply is cut short or is not JSON: {jsontext.shorten(start, 120)}"
            ) from exc

    def add(self, parts: list[str], piece: str) -> None:
        """Append something that the model wrote."""
        if type(piece) is not str:
            raise TypeError(f"{type(piece).__name__} in place of text")
        if piece:
            parts.append(piece)
            self.note(len(piece))

    def note(self, chars: int) -> None:
        self.written += chars
        self.held += chars + _POINTER_BYTES
        if self.finish and chars:
            # Such a server's markers mean little, so only the end of its stream will do.
            self.is_ending, self._went_on = False, True

    def keep_frame(self) -> None:
        """Account for objects of the present frame that outlive it."""
        frame, self._frame = self._frame, b""
        self.held += len(frame)
        self._count_values(frame)

    def _count_values(self, text: Frame) -> None:
        self._values += jsonshape.values_in(text)
        if self._values > jsonshape.MAX_VALUES:
            raise _too_intricate()

    def end(self, reason: Any, is_last_frame: bool = True) -> None:
        """Take in an end marker, in the server's words."""
        if reason and (finish := finish_of(str(reason))):
            if overrides(finish, self.finish):
                self.finish, self.finish_reason = finish, str(reason)[:100]
            self.is_ending = not self._went_on
        if is_last_frame:
            self.is_ending = self.is_closed = True

    @functools.cached_property
    def tools(self) -> dict[str, Json]:
        line = self.request.query.batch_line
        return {t["name"]: t for t in (line.tools if line else self.request.conversation.tools)}

    def parsed_call(self, call_id: Any, name: Any, arguments: Any) -> ToolCall:
        if isinstance(arguments, str) and jsonshape.has_too_many(arguments):
            raise _too_intricate()
        call = calls.fitted(calls.make_call(call_id, name, arguments), self.tools)
        # Counted as parsed, since values can hide in a string that is itself JSON.
        self._count_values(jsontext.encode(call.arguments))
        return call

    def add_call(self, call_id: Any, name: Any, arguments: Any) -> ToolCall | None:
        """Returns the call, under an id of its own, or None if it repeats one."""
        call = self.parsed_call(call_id, name, arguments)
        if earlier := self._call_ids.get(call.id):
            if earlier == call:
                return None
            call = msgspec.structs.replace(call, id=calls.new_id())
        calls.check_count(len(self.calls) + 1)
        self.calls.append(call)
        self._call_ids[call.id] = call
        return call

    def reply(self) -> Reply:
        if self.error:
            raise self.error
        if self.finish is None:
            raise TransientModelError("The reply ended without its end marker.")
        if self.finish is Finish.FAULT:
            said = jsontext.shorten(jsontext.repair_text(self.finish_reason))
            raise TransientModelError(f"The server gave up on the reply ({said}).")
        try:
            reply = self._assemble(self.finish)
            if self._needs_repair:
                fields, lost = jsontext.repair(msgspec.to_builtins(reply))
                if lost:
                    fields["warnings"] = [
                        "Invalid characters in a reply were replaced with U+FFFD."
                    ]
                reply = msgspec.convert(fields, Reply)
            is_cut = self.finish not in _USABLE and self.written > MAX_FAILED_CHARS
            if not is_cut and (body := self.original()):
                reply = msgspec.structs.replace(reply, original=self.encoded(body))
        except (LookupError, TypeError, AttributeError, ValueError) as exc:
            raise _misshapen(exc) from exc
        return msgspec.structs.replace(reply, frames=self._frames) if self._relays else reply

    def encoded(self, value: Any) -> bytes:
        return jsontext.encode(jsontext.repair(value)[0] if self._needs_repair else value)

    def _assemble(self, finish: Finish) -> Reply:
        # Joined once, so that the answer and its echo are one string.
        self.text_parts[:] = ["".join(self.text_parts)]
        self.thinking_parts[:] = ["".join(self.thinking_parts)]
        echo = self.turn()
        if finish is Finish.CALLS and not self.calls:
            raise TransientModelError("The reply ended for a tool call, yet held none.")
        text, inline = self._split(self.text_parts[0])
        if self.thinking_parts[0]:
            text = text.lstrip("\r\n")  # the gap after a closing tag that the server took out
        thought, made = "\n".join(filter(None, (self.thinking_parts[0], inline))), self.calls
        if finish not in _USABLE and self.held > MAX_FAILED_CHARS:
            text, thought, made, echo = _start_of([text]), _start_of([thought]), [], []
        return Reply(
            text=text,
            thinking=thought,
            tool_calls=made,
            finish=Finish.STOP if finish is Finish.CALLS else finish,
            finish_reason=self.finish_reason,
            usage=self.usage,
            echo=echo,
            context_tokens=self.context_tokens,
        )

    def _split(self, text: str) -> tuple[str, str]:
        return thinking.split(text, self._job_names)

    def _job_names(self, tag: str) -> bool:
        query = self.request.query
        given = (
            *(text_of(message.get("content")) for message in query.messages),
            *query.follow_ups,
        )
        return tag in (query.system or "") or any(tag in text for text in given)


def text_in(value: Any) -> str:
    """The text of a string, or of parts that hold text."""
    if isinstance(value, list):
        return "".join(map(text_in, value))
    if isinstance(value, dict):
        fields = ("text", "thinking", "summary", "reasoning", "refusal")
        return text_in(next(filter(None, map(value.get, fields)), ""))
    return value or ""


def is_thinking(part: Json) -> bool:
    kind = part.get("type") or ""
    return "thinking" in kind or "reasoning" in kind or part.get("thought") is True


def _start_of(parts: list[str]) -> str:
    kept, room = [], MAX_FAILED_CHARS
    for part in parts:
        kept.append(part[:room])
        if (room := room - len(part)) < 0:
            return "".join(kept) + CUT_MARK
    return "".join(kept)


def _too_intricate() -> JobFailed:
    message = f"The reply cannot be read: {jsonshape.TOO_MANY}. Check the server."
    return JobFailed(Reason.SERVER_ERROR, message)


def _misshapen(cause: Exception) -> TransientModelError:
    said = jsontext.shorten(repr(cause), 120)
    return TransientModelError(f"The reply is not in the protocol's shape ({said}).")
