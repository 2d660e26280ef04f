"""Ollama's native /api/chat."""

from batchrun.core.messages import Json, Reply, ToolCall, Usage
from batchrun.llm.calls import check_count
from batchrun.llm.parts import as_chat, inline
from batchrun.llm.reading import Reader
from batchrun.llm.request import (
    Request,
    cannot_send,
    given_calls,
    merged,
    without_unset,
)
from batchrun.llm.schema_forms import offered_tools, schema_form
from batchrun.llm.usage import count

PATH = "/api/chat"
HISTORY_FIELD = "messages"

# Any other key of `params` is a sampling option, which Ollama ignores outside `options`.
_TOP_LEVEL = ("options", "format", "keep_alive", "think", "logprobs", "top_logprobs")


def build(request: Request) -> Json:
    query, form = request.query, schema_form(request)
    tools = offered_tools(request, form)
    options = {
        "num_predict": query.max_tokens,
        "num_ctx": query.num_ctx,
        "temperature": query.temperature,
        "seed": query.seed,
    }
    options |= {name: value for name, value in query.params.items() if name not in _TOP_LEVEL}
    names: dict[str, str] = {}
    body = {
        "model": request.model,
        "messages": [wire for item in request.turns() for wire in _messages(item, names)],
        "tools": [{"type": "function", "function": tool} for tool in tools] or None,
        "format": form.schema,
        "think": request.think,
        "stream": request.stream,
        # By default Ollama drops whatever does not fit, the task included, and does not say so.
        "truncate": False,
        "shift": False,
        "options": without_unset(options),
    }
    params = {name: value for name, value in query.params.items() if name in _TOP_LEVEL}
    return merged(without_unset(body), params)


def _messages(item: Json | Reply, names: dict[str, str]) -> list[Json]:
    """*names* gathers the tool of each call given with the job, for its result."""
    if isinstance(item, Reply):
        return list(item.echo)
    role = "system" if item["role"] == "developer" else item["role"]
    message = {"role": role, "content": item.get("content", "")}
    if isinstance(message["content"], list):
        parts = list(map(as_chat, message["content"]))
        message["content"] = "\n".join(part["text"] for part in parts if part["type"] == "text")
        if images := [_image(part) for part in parts if part["type"] != "text"]:
            message["images"] = images
    if calls := given_calls(item):
        names |= {call.id: call.name for call in calls}
        message["tool_calls"] = list(map(wire_call, calls))
    if role == "tool":
        message["tool_name"] = item.get("name") or names.get(item["tool_call_id"], "")
        message["tool_call_id"] = item["tool_call_id"]
    return [message]


def _image(part: Json) -> str:
    if part["type"] == "image_url" and (image := inline(part["image_url"]["url"])):
        return image[1]
    raise cannot_send(f"this {part['type']} part, only text and data: URLs", "Ollama")


def wire_call(call: ToolCall) -> Json:
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


class OllamaReader(Reader):
    def begin(self) -> None:
        super().begin()
        self._given: list[Json] = []

    def fold(self, frame: Json) -> None:
        message = frame.get("message") or {}
        self.add(self.text_parts, message.get("content") or "")
        self.add(self.thinking_parts, message.get("thinking") or "")
        if calls := message.get("tool_calls"):
            check_count(len(self._given) + len(calls))
            self.keep_frame()
            self._given += calls
        if frame.get("done") is True:
            self.end(frame.get("done_reason") or "stop")
            # Ollama leaves out a count of zero. Its imitators may have no counts at all.
            absent = 0 if frame.keys() & {"prompt_eval_count", "eval_count"} else None
            self.usage = Usage(
                count(frame.get("prompt_eval_count", absent)),
                count(frame.get("eval_count", absent)),
                count(frame.get("prompt_eval_cached_count")),
            )

    def fold_usage(self, holder: Json) -> None:
        read, written = count(holder.get("prompt_eval_count")), count(holder.get("eval_count"))
        self.usage.update(Usage(read, written))

    def turn(self) -> list[Json]:
        for call in self._given:
            function = call["function"]
            self.add_call(call.get("id"), function.get("name"), function.get("arguments"))
        message: Json = {"role": "assistant", "content": "".join(self.text_parts)}
        if thought := "".join(self.thinking_parts):
            message["thinking"] = thought
        if self.calls:
            message["tool_calls"] = list(map(wire_call, self.calls))
        return [message]
