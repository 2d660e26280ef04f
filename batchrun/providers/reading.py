"""A reply being assembled: what every protocol's reader builds on."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import TransientModelError
from batchrun.core.messages import Finish, Json, Reply, ToolCall, Usage
from batchrun.providers.request import Request

_decode = msgspec.json.Decoder().decode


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


def count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def dollars(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < math.inf else None
