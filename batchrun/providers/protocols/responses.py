"""OpenAI Responses, used statelessly: nothing is stored, and every item is sent again."""

from batchrun.core import jsontext
from batchrun.core.messages import Finish, Json, Reply, ToolCall, Usage, text_of
from batchrun.providers import base

PATH = "/responses"
HISTORY_FIELD = "input"


def build(request: base.Request) -> Json:
    job = request.job
    body: Json = {
        "model": request.model,
        "input": [wire for item in request.turns() for wire in _items(item)],
        "tools": [{"type": "function", **tool, "strict": False} for tool in request.tools] or None,
        "max_output_tokens": job.limits.max_tokens,
        "temperature": job.temperature,
        "reasoning": None if job.think is None else {"effort": base.effort(job.think)},
        "store": False,
        "stream": request.stream,
    }
    if request.enforces_schema:
        shape = {"name": "answer", "schema": request.conversation.schema, "strict": False}
        body["text"] = {"format": {"type": "json_schema", **shape}}
    return base.merged(base.without_unset(body), job.params)


def _items(item: Json | Reply) -> list[Json]:
    if isinstance(item, Reply):
        return list(item.echo)
    content = item.get("content", "")
    if item["role"] == "assistant":
        items: list[Json] = [{"role": "assistant", "content": text_of(content)}] if content else []
        return items + list(map(_wire_call, base.given_calls(item)))
    content = content if isinstance(content, str) else list(map(_part, content))
    if item["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": item["tool_call_id"], "output": content}
        ]
    return [{"role": item["role"], "content": content}]


def _wire_call(call: ToolCall) -> Json:
    arguments = jsontext.as_text(call.arguments)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


def _part(part: Json) -> Json:
    match part:
        case {"type": "text"}:
            return {"type": "input_text", "text": part["text"]}
        case {"type": "image_url", "image_url": image}:
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
    return part


class ResponsesReader(base.Reader):
    FINISHES = {  # noqa: RUF012
        "completed": Finish.STOP,
        "max_output_tokens": Finish.LENGTH,
        "content_filter": Finish.REFUSED,
        "refusal": Finish.REFUSED,
    }

    def __init__(self, request: base.Request) -> None:
        super().__init__(request)
        self._items: list[Json] = []

    def fold(self, frame: Json) -> None:
        match frame.get("type"):
            case "response.output_text.delta":
                self.text_parts.append(frame["delta"])
            case "response.output_item.done":
                self._items.append(frame["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as event:
                self._end(frame["response"], event.removeprefix("response."))
            case "error":
                raise base.ServerSaidError(frame)
            case None if frame.get("status") in ("completed", "incomplete", "failed"):
                self._end(frame, frame["status"])

    def _end(self, response: Json, status: str) -> None:
        usage = response.get("usage") or {}
        self.usage = Usage(
            base.count(usage.get("input_tokens")),
            base.count(usage.get("output_tokens")),
            base.count((usage.get("input_tokens_details") or {}).get("cached_tokens")),
            cost_usd=base.dollars(usage.get("cost")),
        )
        if status == "failed" or response.get("error"):
            raise base.ServerSaidError(response.get("error") or "the response failed")
        self._items = max(self._items, response.get("output") or [], key=len)
        reason = (response.get("incomplete_details") or {}).get("reason") or status
        # Ollama and llama.cpp say "completed" of a reply that the cap cut short.
        is_at_cap = (self.usage.output_tokens or 0) >= self.request.job.limits.max_tokens
        self.finish_reason = "max_output_tokens" if is_at_cap and reason == "completed" else reason
        texts: list[str] = []
        for item in self._items:
            for part in (*(item.get("summary") or ()), *(item.get("content") or ())):
                if part.get("type") == "refusal":
                    self.finish_reason = "refusal"
                text = part.get("text") or part.get("refusal") or ""
                (self.thinking_parts if item["type"] == "reasoning" else texts).append(text)
        self.text_parts = texts or self.text_parts

    def turn(self) -> tuple[list[ToolCall], list[Json]]:
        calls = []
        for item in self._items:
            if item["type"] == "function_call":
                calls.append(
                    base.make_call(item.get("call_id"), item["name"], item.get("arguments"))
                )
                item |= _wire_call(calls[-1])
        return calls, self._items


reader = ResponsesReader
