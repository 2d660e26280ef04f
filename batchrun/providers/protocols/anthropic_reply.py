"""Reading a reply in Anthropic Messages."""

from collections import defaultdict
from typing import Any

from batchrun.core.messages import Finish, Json, ToolCall, Usage
from batchrun.providers.calls import make_call
from batchrun.providers.reading import Reader, count
from batchrun.providers.request import (
    Request,
)

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking"}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicReader(Reader):
    FINISHES = {  # noqa: RUF012
        **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), Finish.STOP),
        "pause_turn": Finish.PAUSE,
        "max_tokens": Finish.LENGTH,
        "model_context_window_exceeded": Finish.OVERFLOW,
        "refusal": Finish.REFUSED,
    }

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, list[str]] = defaultdict(list)
        self._counts: dict[str, int] = {}
        self._stop_reason: str | None = None

    def fold(self, frame: Json) -> None:
        match frame.get("type"):
            case "content_block_delta":
                self._fold_delta(frame["index"], frame["delta"])
            case "content_block_start":
                self._start(frame["index"], frame["content_block"])
            case "message_start":
                self._count(frame["message"].get("usage"))
            case "message_delta":
                self._stop_reason = frame["delta"].get("stop_reason") or self._stop_reason
                self._count(frame.get("usage"))
            case "message_stop":
                self.finish_reason = self._stop_reason
            case "message" | None if "content" in frame:
                for index, block in enumerate(frame["content"] or ()):
                    self._start(index, block)
                self._count(frame.get("usage"))
                self.finish_reason = frame.get("stop_reason")

    def _start(self, index: int, block: Json) -> None:
        self._blocks[index] = block
        self._note(block["type"], block.get(block["type"]) or "")

    def _fold_delta(self, index: int, delta: Json) -> None:
        if field := _DELTA_FIELDS.get(delta["type"]):
            self._pieces[index].append(delta[field])
            self._note(field, delta[field])
        elif delta["type"] == "input_json_delta":
            self._pieces[index].append(delta["partial_json"])
        elif delta["type"] == "signature_delta":
            self._blocks[index]["signature"] = delta["signature"]

    def _note(self, kind: str, text: str) -> None:
        if kind in ("text", "thinking"):
            (self.text_parts if kind == "text" else self.thinking_parts).append(text)

    def _count(self, usage: Any) -> None:
        """Counts are cumulative, and `input_tokens` leaves out what the cache held."""
        counts = self._counts
        counts |= {k: v for k, v in (usage or {}).items() if count(v) is not None}
        inputs = [counts[name] for name in _INPUT_COUNTS if name in counts]
        self.usage = Usage(
            sum(inputs) if inputs else None,
            counts.get("output_tokens"),
            counts.get("cache_read_input_tokens"),
            counts.get("cache_creation_input_tokens"),
        )

    def turn(self) -> tuple[list[ToolCall], list[Json]]:
        calls, content = [], []
        for index, block in self._blocks.items():
            kind, streamed = block["type"], "".join(self._pieces[index])
            if kind in ("text", "thinking"):
                block[kind] = (block.get(kind) or "") + streamed
            elif kind.endswith("tool_use"):
                call = make_call(block.get("id"), block["name"], streamed or block.get("input"))
                block |= {"id": call.id, "input": call.arguments}
                calls += [call] if kind == "tool_use" else []
            # Empty text is refused, while empty thinking still carries its signature.
            if kind != "text" or block["text"]:
                content.append(block)
        return calls, [{"role": "assistant", "content": content}]
