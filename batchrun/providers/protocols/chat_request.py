"""Chat completions, as OpenAI and the many servers that imitate it speak them."""

from batchrun.core.messages import Json, Reply
from batchrun.providers.request import Request, effort, merged

PATH = "/chat/completions"
HISTORY_FIELD = "messages"


def build(request: Request) -> Json:
    job = request.job
    body: Json = {
        "model": request.model,
        "messages": [wire for item in request.turns() for wire in _messages(item)],
        request.profile.cap_field: job.limits.max_tokens,
        "stream": request.stream,
    }
    if request.stream:
        body["stream_options"] = {"include_usage": True}
    if tools := request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if request.enforces_schema:
        shape = {"name": "answer", "schema": request.conversation.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": shape}
    if job.temperature is not None:
        body["temperature"] = job.temperature
    if job.seed is not None:
        body["seed"] = job.seed
    if job.think is not None:
        body |= _thinking(job.think, request.profile.think_by)
    if "max_completion_tokens" in job.params:
        body.pop("max_tokens", None)
    return merged(body, job.params)


def _thinking(think: bool | str, think_by: str) -> Json:
    if think_by == "reasoning":
        return {"reasoning": {"enabled": think} if isinstance(think, bool) else {"effort": think}}
    if think_by == "thinking":
        level = {"reasoning_effort": think} if isinstance(think, str) else {}
        return {"thinking": {"type": "enabled" if think else "disabled"}, **level}
    fields: Json = {"reasoning_effort": effort(think)}
    if think_by == "template":  # where self-hosted models switch it
        fields["chat_template_kwargs"] = {"enable_thinking": bool(think)}
    return fields


def _messages(item: Json | Reply) -> list[Json]:
    if isinstance(item, Reply):
        return list(item.echo)
    if item["role"] == "tool":
        return [{key: item[key] for key in ("role", "tool_call_id", "content")}]
    return [item]
