"""Anthropic Messages."""

from collections import defaultdict
from typing import Any

from batchrun.core.messages import Finish, Json, Reply, ToolCall, Usage, text_of
from batchrun.providers import base

PATH = "/v1/messages"
HISTORY_FIELD = "messages"
VERSION = "2023-06-01"  # the later version refuses any temperature

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking"}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def build(request: base.Request) -> Json:
    job = request.job
    system, messages = _conversation(request)
    tools = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
        for t in request.tools
    ]
    output: Json = {"effort": job.think} if isinstance(job.think, str) else {}
    if request.enforces_schema:
        output["format"] = {"type": "json_schema", "schema": request.conversation.schema}
    body = {
        "model": request.model,
        "max_tokens": job.limits.max_tokens,
        "system": system or None,
        "messages": messages,
        "tools": tools or None,
        # Each step of a tool loop sends the one before again. A cache write costs extra, so a
        # job of one reply goes without.
        "cache_control": {"type": "ephemeral"} if tools else None,
        "output_config": output or None,
        "temperature": job.temperature,
        "stream": request.stream,
    }
    if job.think is not None:
        body["thinking"] = {"type": "adaptive" if job.think else "disabled"}
    return base.merged(base.without_unset(body), job.params)


def _conversation(request: base.Request) -> tuple[str, list[Json]]:
    system: list[str] = []
    messages: list[Json] = []
    results: list[Json] = []  # of the turn before, which must share one message
    for item in request.turns():
        if isinstance(item, dict) and item["role"] == "tool":
            if not results:
                messages.append({"role": "user", "content": results})
            result = {"tool_use_id": item["tool_call_id"], "content": _content(item["content"])}
            flag = {"is_error": True} if item.get("is_error") else {}
            results.append({"type": "tool_result", **result, **flag})
            continue
        results = []
        if isinstance(item, Reply):
            messages += item.echo
        elif item["role"] in ("system", "developer"):
            system.append(text_of(item["content"]))
        elif calls := base.given_calls(item):
            text = text_of(item.get("content"))
            said: list[Json] = [{"type": "text", "text": text}] if text else []
            said += [
                {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments}
                for c in calls
            ]
            messages.append({"role": "assistant", "content": said})
        else:
            messages.append({"role": item["role"], "content": _content(item["content"])})
    return "\n\n".join(system), messages


def _content(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_block, content))


def _block(part: Json) -> Json:
    if part["type"] != "image_url":
        return part
    url = part["image_url"]["url"]
    source = {"type": "url", "url": url}
    if image := base.inline_image(url):
        source = {"type": "base64", "media_type": image[0], "data": image[1]}
    return {"type": "image", "source": source}


class AnthropicReader(base.Reader):
    FINISHES = {  # noqa: RUF012
        **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), Finish.STOP),
        "pause_turn": Finish.PAUSE,
        "max_tokens": Finish.LENGTH,
        "model_context_window_exceeded": Finish.OVERFLOW,
        "refusal": Finish.REFUSED,
    }

    def __init__(self, request: base.Request) -> None:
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
        counts |= {k: v for k, v in (usage or {}).items() if base.count(v) is not None}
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
                call = base.make_call(
                    block.get("id"), block["name"], streamed or block.get("input")
                )
                block |= {"id": call.id, "input": call.arguments}
                calls += [call] if kind == "tool_use" else []
            # Empty text is refused, while empty thinking still carries its signature.
            if kind != "text" or block["text"]:
                content.append(block)
        return calls, [{"role": "assistant", "content": content}]


reader = AnthropicReader
