"""OpenAI Responses, used statelessly: nothing is stored, and every item is sent again."""

from batchrun.core import jsontext
from batchrun.core.messages import Json, Reply, ToolCall, text_of
from batchrun.providers.request import (
    Request,
    effort,
    given_calls,
    merged,
    without_unset,
)

PATH = "/responses"
HISTORY_FIELD = "input"


def build(request: Request) -> Json:
    job = request.job
    body: Json = {
        "model": request.model,
        "input": [wire for item in request.turns() for wire in _items(item)],
        "tools": [{"type": "function", **tool, "strict": False} for tool in request.tools] or None,
        "max_output_tokens": job.limits.max_tokens,
        "temperature": job.temperature,
        "reasoning": None if job.think is None else {"effort": effort(job.think)},
        "store": False,
        "stream": request.stream,
    }
    if request.enforces_schema:
        shape = {"name": "answer", "schema": request.conversation.schema, "strict": False}
        body["text"] = {"format": {"type": "json_schema", **shape}}
    return merged(without_unset(body), job.params)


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
    match part:
        case {"type": "text"}:
            return {"type": "input_text", "text": part["text"]}
        case {"type": "image_url", "image_url": image}:
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
    return part
