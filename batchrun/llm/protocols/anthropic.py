"""Anthropic Messages."""

import base64
from typing import Any

from batchrun.core.errors import JobFailed, TransientModelError
from batchrun.core.messages import Json, Reply, Usage, text_of
from batchrun.core.result import Reason
from batchrun.llm.calls import check_count
from batchrun.llm.parts import as_chat, file_url, inline
from batchrun.llm.reading import Reader
from batchrun.llm.request import Request, cannot_send, given_calls
from batchrun.llm.schema_forms import offered_tools, schema_form
from batchrun.llm.tokens import ASSUMED_TOKENS, cap_of
from batchrun.llm.usage import cost_in, count

PATH = "/v1/messages"
HISTORY_FIELD = "messages"
VERSION = "2023-06-01"  # the later version refuses any temperature

_LEAST_BUDGET = 1024
# Of max_tokens, which must hold the answer too.
_BUDGET_SHARES = {"minimal": 0.0, "low": 0.25, "high": 0.75, "xhigh": 0.8, "max": 0.85}


def build(request: Request) -> Json:
    query, form, thinking = request.query, schema_form(request), _thinking(request)
    system, messages = _conversation(request)
    tools = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
        for t in offered_tools(request, form)
    ]
    output: Json = {}
    if isinstance(request.think, str) and thinking == {"type": "adaptive"}:
        output["effort"] = request.think
    if form.schema is not None:
        output["format"] = {"type": "json_schema", "schema": form.schema}
    body = {
        "model": request.model,
        "max_tokens": cap_of(request),
        "system": system or None,
        "messages": messages,
        "tools": tools or None,
        "output_config": output or None,
        "temperature": query.temperature,
        "stream": request.stream,
        "thinking": thinking,
    }
    return request.finish(body)


def _thinking(request: Request) -> Json | None:
    think, kind = request.think, request.terms.thinking_type
    if think is None:
        return None
    if not think:
        return {"type": "between_tools" if kind == "between_tools" else "disabled"}
    if kind != "enabled":
        return {"type": "adaptive"}
    cap = request.query.params.get("max_tokens")
    cap = cap if isinstance(cap, int) else cap_of(request) or 0
    if cap <= _LEAST_BUDGET:
        fix = f"Raise --max-tokens above {_LEAST_BUDGET}, or drop --think."
        raise JobFailed(
            Reason.BAD_REQUEST, f"{cap} tokens leave this model no room to think. {fix}"
        )
    # A model thinks about as long as it may, so the share is not of a cap that nobody chose.
    budget = int(
        (cap if request.query.max_tokens else min(cap, ASSUMED_TOKENS))
        * _BUDGET_SHARES.get(str(think), 0.5)
    )
    return {"type": "enabled", "budget_tokens": max(_LEAST_BUDGET, budget)}


def _conversation(request: Request) -> tuple[str | list[Json], list[Json]]:
    system: list[Json] = []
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
            messages += map(_without_thinking, item.echo) if item.follows_edit else item.echo
        elif item["role"] in ("system", "developer"):
            content = item["content"]
            is_marked = isinstance(content, list) and any("cache_control" in p for p in content)
            system += content if is_marked else [{"type": "text", "text": text_of(content)}]
        elif calls := given_calls(item):
            text = text_of(item.get("content"))
            said: list[Json] = [{"type": "text", "text": text}] if text else []
            said += [
                {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments}
                for c in calls
            ]
            messages.append({"role": "assistant", "content": said})
        else:
            messages.append({"role": item["role"], "content": _content(item["content"])})
    has_marks = any("cache_control" in part for part in system)
    return system if has_marks else "\n\n".join(part["text"] for part in system), messages


def _without_thinking(turn: Json) -> Json:
    """Its signature covers all that came before it."""
    return turn | {"content": [each for each in turn["content"] if "thinking" not in each["type"]]}


def _content(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_block, content))


def _block(part: Json) -> Json:
    if part["type"] in ("image", "document"):
        return part
    match part := as_chat(part):
        case {"type": "image_url"}:
            return {"type": "image", "source": _source(part["image_url"]["url"])}
        case {"type": "file"} if url := file_url(part):
            return {"type": "document", "source": _source(url)}
        case {"type": "file" | "input_audio"}:
            raise cannot_send(f"this {part['type']} part, only text, images and PDFs", "Anthropic")
    return part


def _source(url: str) -> Json:
    if not (found := inline(url)):
        return {"type": "url", "url": url}
    kind, data = found
    if not kind.startswith("text/"):
        return {"type": "base64", "media_type": kind.replace("/jpg", "/jpeg"), "data": data}
    try:
        return {"type": "text", "media_type": "text/plain", "data": base64.b64decode(data).decode()}
    except ValueError as exc:
        raise cannot_send("a text file that is not UTF-8 in base64", "Anthropic") from exc


_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking"}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicReader(Reader):
    def begin(self) -> None:
        super().begin()
        self._blocks: list[tuple[Json, list[str]]] = []
        self._by_index: dict[int, tuple[Json, list[str]]] = {}
        self._calls_begun = 0
        self._counts: dict[str, int] = {}
        self._stop_reasons: list[str] = []

    def fold(self, frame: Json) -> None:
        match frame.get("type"):
            case "content_block_delta":
                self._fold_delta(frame["index"], frame["delta"])
            case "content_block_start":
                self._start(frame["index"], frame["content_block"])
            case "message_start":
                if self.written:
                    raise TransientModelError("The reply began again in its middle.")
                self._count(frame["message"].get("usage"))
            case "message_delta":
                if reason := frame["delta"].get("stop_reason"):
                    self.keep_frame()
                    self._stop_reasons.append(str(reason))
                self._count(frame.get("usage"))
            case "message_stop":
                for reason in self._stop_reasons or [""]:
                    self.end(reason)
            case "message" | None if "content" in frame:
                for index, block in enumerate(frame["content"] or ()):
                    self._start(index, block)
                self._count(frame.get("usage"))
                self.end(frame.get("stop_reason"))

    def fold_usage(self, holder: Json) -> None:
        self._count(holder.get("usage"))

    def _start(self, index: int, block: Json) -> None:
        """Gateways may give every block the same index."""
        self.keep_frame()
        self._by_index[index] = block, []
        self._blocks.append(self._by_index[index])
        if (kind := block["type"]) in ("text", "thinking"):
            self._write(index, kind, block.get(kind) or "")
        elif kind == "tool_use":
            self._calls_begun += 1
            check_count(self._calls_begun)

    def _fold_delta(self, index: int, delta: Json) -> None:
        if field := _DELTA_FIELDS.get(delta["type"]):
            if index not in self._by_index or self._by_index[index][0]["type"] != field:
                self._start(index, {"type": field})
            self._write(index, field, delta[field])
        elif delta["type"] == "input_json_delta":
            self.add(self._by_index[index][1], delta["partial_json"])
        elif delta["type"] == "signature_delta":
            self.keep_frame()
            self._by_index[index][0]["signature"] = delta["signature"]

    def _write(self, index: int, kind: str, text: str) -> None:
        self.add(self.text_parts if kind == "text" else self.thinking_parts, text)
        if text:
            self._by_index[index][1].append(text)

    def _count(self, usage: Any) -> None:
        """Counts are cumulative, and `input_tokens` leaves out what the cache held."""
        if not usage:
            return
        counts = self._counts
        for name in (*_INPUT_COUNTS, "output_tokens"):
            # Gateways end with zeros for what they have already said.
            if (amount := count(usage.get(name))) is not None and (amount or name not in counts):
                counts[name] = amount
        if usage.get("input_tokens") == 0 and usage.get("cache_read_input_tokens"):
            counts["input_tokens"] = 0
        inputs = [counts[name] for name in _INPUT_COUNTS if name in counts]
        tier = "fast" if usage.get("speed") == "fast" else usage.get("service_tier")
        said = Usage(
            sum(inputs) if inputs else None,
            counts.get("output_tokens"),
            counts.get("cache_read_input_tokens"),
            counts.get("cache_creation_input_tokens"),
            cost_in(usage),
            count((usage.get("output_tokens_details") or {}).get("thinking_tokens")),
            count((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")),
            service_tier=str(tier)[:30] if tier else None,
        )
        self.usage.update(said)

    def turn(self) -> list[Json]:
        content = []
        for block, pieces in self._blocks:
            kind, streamed = block["type"], "".join(pieces)
            if kind in ("text", "thinking"):
                block[kind] = streamed
            elif kind == "tool_use":
                call = self.add_call(block.get("id"), block["name"], streamed or block.get("input"))
                if call is None:
                    continue
                block |= {"id": call.id, "name": call.name, "input": call.arguments}
            elif kind.endswith("tool_use") and streamed:  # a tool that the server runs
                block["input"] = self.parsed_call(None, "", streamed).arguments
            # Empty text is refused, while empty thinking still carries its signature.
            if kind != "text" or streamed:
                content.append(block)
        return [{"role": "assistant", "content": content}]
