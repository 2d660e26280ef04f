"""Ollama's native /api/chat."""

from batchrun.core.messages import Finish, Json, Reply, ToolCall, Usage
from batchrun.providers import base

PATH = "/api/chat"
HISTORY_FIELD = "messages"

# Any other key of `params` is a sampling option, which Ollama ignores outside `options`.
_TOP_LEVEL = ("options", "format", "keep_alive", "think", "logprobs", "top_logprobs")


def build(request: base.Request) -> Json:
    job = request.job
    options = {
        "num_predict": job.limits.max_tokens,
        "num_ctx": job.num_ctx,
        "temperature": job.temperature,
        "seed": job.seed,
    }
    options |= {name: value for name, value in job.params.items() if name not in _TOP_LEVEL}
    names: dict[str, str] = {}
    body = {
        "model": request.model,
        "messages": [wire for item in request.turns() for wire in _messages(item, names)],
        "tools": [{"type": "function", "function": tool} for tool in request.tools] or None,
        "format": request.conversation.schema if request.enforces_schema else None,
        "think": job.think,
        "stream": request.stream,
        # By default Ollama drops whatever does not fit, the task included, and does not say so.
        "truncate": False,
        "shift": False,
        "options": base.without_unset(options),
    }
    params = {name: value for name, value in job.params.items() if name in _TOP_LEVEL}
    return base.merged(base.without_unset(body), params)


def _messages(item: Json | Reply, names: dict[str, str]) -> list[Json]:
    """*names* gathers the tool of each call given with the job, for its result."""
    if isinstance(item, Reply):
        return list(item.echo)
    role = "system" if item["role"] == "developer" else item["role"]
    message = {"role": role, "content": item.get("content", "")}
    if isinstance(parts := message["content"], list):
        message["content"] = "\n".join(part["text"] for part in parts if part["type"] == "text")
        if images := [_image(part) for part in parts if part["type"] != "text"]:
            message["images"] = images
    if calls := base.given_calls(item):
        names |= {call.id: call.name for call in calls}
        message["tool_calls"] = list(map(_wire_call, calls))
    if role == "tool":
        message["tool_name"] = item.get("name") or names.get(item["tool_call_id"], "")
        message["tool_call_id"] = item["tool_call_id"]
    return [message]


def _image(part: Json) -> str:
    if part["type"] == "image_url" and (image := base.inline_image(part["image_url"]["url"])):
        return image[1]
    raise base.cannot_send(f"this {part['type']} part, only text and data: URLs", "Ollama")


def _wire_call(call: ToolCall) -> Json:
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


class OllamaReader(base.Reader):
    FINISHES = {"stop": Finish.STOP, "length": Finish.LENGTH}  # noqa: RUF012

    def __init__(self, request: base.Request) -> None:
        super().__init__(request)
        self._calls: list[ToolCall] = []

    def fold(self, frame: Json) -> None:
        message = frame.get("message") or {}
        self.text_parts.append(message.get("content") or "")
        self.thinking_parts.append(message.get("thinking") or "")
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"].get("name"), call["function"].get("arguments")
            self._calls.append(base.make_call(call.get("id"), name, arguments))
        if frame.get("done") is True:
            self.finish_reason = frame.get("done_reason") or "stop"
            # Ollama leaves out a count of zero.
            self.usage = Usage(
                base.count(frame.get("prompt_eval_count", 0)),
                base.count(frame.get("eval_count", 0)),
                base.count(frame.get("prompt_eval_cached_count")),
            )

    def turn(self) -> tuple[list[ToolCall], list[Json]]:
        message = {
            "role": "assistant",
            "content": "".join(self.text_parts),
            "thinking": "".join(self.thinking_parts) or None,
            "tool_calls": list(map(_wire_call, self._calls)) or None,
        }
        return self._calls, [base.without_unset(message)]


reader = OllamaReader
