"""OpenAI Responses, used statelessly: nothing is stored, and every item is sent again.

In a reply, deltas stand in only for what the last event lacks.
"""

import math
from typing import Any

from batchrun.core import jsontext
from batchrun.core.messages import Finish, Json, Reply, ToolCall, as_function_call, text_of
from batchrun.llm.calls import check_count
from batchrun.llm.parts import as_chat, file_url
from batchrun.llm.reading import Reader, ServerSaidError, is_thinking, text_in
from batchrun.llm.request import Request, effort, given_calls
from batchrun.llm.schema_forms import offered_tools, schema_form
from batchrun.llm.tokens import cap_of
from batchrun.llm.usage import count, read_usage

PATH = "/responses"
HISTORY_FIELD = "input"


def build(request: Request) -> Json:
    query, form = request.query, schema_form(request)
    tools = [{"type": "function", **t, "strict": False} for t in offered_tools(request, form)]
    may_go_on = not query.batch_line and (
        request.conversation.tools or query.schema is not None or query.follow_ups
    )
    body: Json = {
        "model": request.model,
        "input": [wire for item in request.turns() for wire in _items(item)],
        "tools": tools or None,
        "max_output_tokens": cap_of(request),
        "temperature": query.temperature,
        "reasoning": None if request.think is None else {"effort": effort(request.think)},
        "store": False,
        # Without it, the reasoning that the next step sends back names an item that was not stored.
        "include": ["reasoning.encrypted_content"] if may_go_on else None,
        "stream": request.stream,
    }
    if form.schema is not None:
        shape = {"name": "answer", "schema": form.schema, "strict": form.is_strict}
        body["text"] = {"format": {"type": "json_schema", **shape}}
    return request.finish(body)


def _items(item: Json | Reply) -> list[Json]:
    if isinstance(item, Reply):
        return list(item.echo)
    content = item.get("content", "")
    if item["role"] == "assistant":
        items: list[Json] = [{"role": "assistant", "content": text_of(content)}] if content else []
        return items + list(map(wire_call, given_calls(item)))
    content = content if isinstance(content, str) else list(map(_part, content))
    if item["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": item["tool_call_id"], "output": content}
        ]
    return [{"role": item["role"], "content": content}]


def wire_call(call: ToolCall) -> Json:
    arguments = jsontext.as_text(call.arguments)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


def _part(part: Json) -> Json:
    if part["type"].startswith("input_"):
        return part
    match part := as_chat(part):
        case {"type": "text"}:
            mark = {k: v for k, v in part.items() if k == "prompt_cache_breakpoint"}
            return {"type": "input_text", "text": part["text"], **mark}
        case {"type": "image_url", "image_url": image}:
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file", "file": dict(file)}:
            if not (url := file_url(part)):
                return {"type": "input_file", **file}
            if not url.startswith("data:"):
                return {"type": "input_file", "file_url": url}
            return {"type": "input_file", "filename": "document.pdf", **file, "file_data": url}
    return part


_ENDS = ("completed", "incomplete", "failed", "cancelled")
_END_EVENTS = {f"response.{status}" for status in (*_ENDS, "done")}
_THINKING_EVENTS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")


class ResponsesReader(Reader):
    def begin(self) -> None:
        super().begin()
        self._items: list[Json] = []
        self._begun_calls: list[tuple[Json, list[str]]] = []
        self._arguments: dict[Any, list[str]] = {}
        self._calls_done = 0
        self._is_commentary = False
        self._response: Json = {}

    def fold(self, frame: Json) -> None:
        match kind := frame.get("type"):
            case "response.output_text.delta":
                parts = self.thinking_parts if self._is_commentary else self.text_parts
                self.add(parts, frame["delta"])
            case "response.function_call_arguments.delta":
                last = self._begun_calls[-1][1] if self._begun_calls else []
                self.add(self._arguments.get(frame.get("item_id"), last), frame["delta"])
            case "response.output_item.added":
                self._begin_item(frame["item"])
            case "response.output_item.done":
                self.keep_frame()
                self._items.append(frame["item"])
                self._calls_done += frame["item"]["type"] == "function_call"
                check_count(self._calls_done)
            case "error":
                raise ServerSaidError(frame)
            case None if frame.get("status") in _ENDS:
                self._end(frame, frame["status"])
            case _ if kind in _THINKING_EVENTS:
                self.add(self.thinking_parts, frame["delta"])
            case str() if kind in _END_EVENTS:
                response, status = frame["response"], kind.removeprefix("response.")
                # The event's name and the status may disagree, and then the worse one holds.
                if status in ("completed", "done"):
                    status = response["status"] if response.get("status") in _ENDS else "completed"
                self._end(response, status)

    def _begin_item(self, item: Json) -> None:
        self._is_commentary = item.get("phase") == "commentary"
        if item.get("type") == "function_call":
            self.keep_frame()
            self._begun_calls.append((item, []))
            self._arguments[item.get("id")] = self._begun_calls[-1][1]
            check_count(len(self._begun_calls))

    def _end(self, response: Json, status: str) -> None:
        self.usage = read_usage(response.get("usage") or {})
        if tier := response.get("service_tier"):
            self.usage.service_tier = str(tier)[:30]
        if status == "failed" or response.get("error"):
            said = response.get("error")
            raise ServerSaidError(said or "the response failed", may_be_explained=not said)
        self.held += len(self._frame)
        self._response = response
        self._items = max(self._items, response.get("output") or [], key=len)
        self._read_items()
        self.end((response.get("incomplete_details") or {}).get("reason") or status)
        if self.finish is Finish.STOP:
            # Ollama and llama.cpp say "completed" of a reply that the cap cut short.
            if (self.usage.output_tokens or 0) >= (self._cap() or math.inf):
                self.end("max_output_tokens")
            elif "incomplete" in (status, self._items and self._items[-1].get("status")):
                self.end("incomplete")

    def _cap(self) -> int | None:
        query = self.request.query
        in_line = query.batch_line.body.get("max_output_tokens") if query.batch_line else None
        return count(query.params.get("max_output_tokens"), in_line) or cap_of(self.request)

    def _read_items(self) -> None:
        texts: list[str] = []
        thoughts: list[str] = []
        for item in self._items:
            content = item.get("content") or ()
            parts = [{"text": content}] if isinstance(content, str) else content
            is_answer = item["type"] == "message" and item.get("phase") != "commentary"
            for part in (*(item.get("summary") or ()), *parts):
                if part.get("type") == "refusal":
                    self.end("refusal")
                (texts if is_answer and not is_thinking(part) else thoughts).append(text_in(part))
        has_message = any(item["type"] == "message" and item.get("content") for item in self._items)
        self.text_parts = texts if has_message else self.text_parts
        self.thinking_parts = thoughts or self.thinking_parts
        self.written = max(self.written, sum(map(len, (*texts, *thoughts))))

    def turn(self) -> list[Json]:
        streamed = {item.get("call_id"): "".join(pieces) for item, pieces in self._begun_calls}
        if not any(item["type"] == "function_call" for item in self._items):
            self._items += [item for item, _ in self._begun_calls]
        items = []
        for item in self._items:
            if item["type"] == "function_call":
                arguments = item.get("arguments") or streamed.get(item.get("call_id"))
                if not (call := self.add_call(item.get("call_id"), item["name"], arguments)):
                    continue
                item = item | wire_call(call)
            elif self.request.conversation.outside and (other := as_function_call(item)):
                self.add_call(other["call_id"], other["name"], other["arguments"])
            items.append(item)
        return items

    def original(self) -> Json | None:
        return {**self._response, "output": self._items} if self.request.query.batch_line else None
