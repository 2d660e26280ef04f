"""Chat completions, as OpenAI and the many servers that imitate it speak them."""

from batchrun.core.messages import Json, Reply
from batchrun.providers.endpoints import OPENAI_HOST, Endpoint
from batchrun.providers.request import Request, effort, merged

PATH = "/chat/completions"
HISTORY_FIELD = "messages"


def _cap_field(endpoint: Endpoint) -> str:
    # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
    is_openai = endpoint.host == OPENAI_HOST or endpoint.host.endswith(".openai.azure.com")
    return "max_completion_tokens" if is_openai else "max_tokens"


def build(request: Request) -> Json:
    job = request.job
    body: Json = {
        "model": request.model,
        "messages": [wire for item in request.turns() for wire in _messages(item)],
        _cap_field(request.endpoint): job.limits.max_tokens,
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
        body |= _thinking(job.think, request.endpoint.host)
    if "max_completion_tokens" in job.params:
        body.pop("max_tokens", None)
    return merged(body, job.params)


def _thinking(think: bool | str, host: str) -> Json:
    if host == "openrouter.ai":
        return {"reasoning": {"enabled": think} if isinstance(think, bool) else {"effort": think}}
    if host == "api.deepseek.com":
        level = {"reasoning_effort": think} if isinstance(think, str) else {}
        return {"thinking": {"type": "enabled" if think else "disabled"}, **level}
    fields: Json = {"reasoning_effort": effort(think)}
    # Self-hosted models switch thinking in their template. These hosts refuse unknown fields.
    if not host.endswith((OPENAI_HOST, ".googleapis.com", ".azure.com")):
        fields["chat_template_kwargs"] = {"enable_thinking": bool(think)}
    return fields


def _messages(item: Json | Reply) -> list[Json]:
    if isinstance(item, Reply):
        return list(item.echo)
    if item["role"] == "tool":
        return [{key: item[key] for key in ("role", "tool_call_id", "content")}]
    return [item]
