"""Chat completions, as OpenAI and the many servers that imitate it speak them."""

import json
from dataclasses import dataclass, field
from typing import Any

from batchrun.core import jsontext
from batchrun.core.errors import TransientModelError
from batchrun.core.messages import Finish, Json, Reply, ToolCall, Usage
from batchrun.providers import base
from batchrun.providers.endpoints import OPENAI_HOST, Endpoint

PATH = "/chat/completions"
HISTORY_FIELD = "messages"

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_SERVER_FAULTS = ("error", "insufficient_system_resource")


def _cap_field(endpoint: Endpoint) -> str:
    # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
    is_openai = endpoint.host == OPENAI_HOST or endpoint.host.endswith(".openai.azure.com")
    return "max_completion_tokens" if is_openai else "max_tokens"


def build(request: base.Request) -> Json:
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
    return base.merged(body, job.params)


def _thinking(think: bool | str, host: str) -> Json:
    if host == "openrouter.ai":
        return {"reasoning": {"enabled": think} if isinstance(think, bool) else {"effort": think}}
    if host == "api.deepseek.com":
        level = {"reasoning_effort": think} if isinstance(think, str) else {}
        return {"thinking": {"type": "enabled" if think else "disabled"}, **level}
    fields: Json = {"reasoning_effort": base.effort(think)}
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


@dataclass
class _Draft:
    """A tool call whose fragments are still arriving."""

    index: Any
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)

    def is_complete(self) -> bool:
        try:
            json.loads("".join(self.arguments))
        except (ValueError, RecursionError):
            return False
        return bool(self.name)


class ChatReader(base.Reader):
    FINISHES = {  # noqa: RUF012
        **dict.fromkeys(("stop", "tool_calls", "function_call", "eos"), Finish.STOP),
        "length": Finish.LENGTH,
        "content_filter": Finish.REFUSED,
        "refusal": Finish.REFUSED,
    }

    def __init__(self, request: base.Request) -> None:
        super().__init__(request)
        self._drafts: list[_Draft] = []
        self._reasoning_field = ""
        self._opaque: Json = {}
        self._is_refusal = False

    def fold(self, frame: Json) -> None:
        if usage := frame.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            self.usage = Usage(
                base.count(usage.get("prompt_tokens")),
                base.count(usage.get("completion_tokens")),
                base.count(details.get("cached_tokens", usage.get("prompt_cache_hit_tokens"))),
                base.count(details.get("cache_write_tokens")),
                base.dollars(usage.get("cost")),
            )
        for choice in frame.get("choices") or ():
            if choice.get("index"):
                continue
            if choice.get("error"):
                raise base.ServerSaidError(choice)
            self._fold_message(choice.get("delta") or choice.get("message") or {}, choice)
            if (reason := choice.get("finish_reason")) in _SERVER_FAULTS:
                raise TransientModelError(f"The server gave up on the reply ({reason}).")
            if reason:
                self.finish_reason = "refusal" if self._is_refusal else reason

    def _fold_message(self, message: Json, choice: Json) -> None:
        if content := message.get("content"):
            is_parts = isinstance(content, list)
            self.text_parts += [part.get("text", "") for part in content] if is_parts else [content]
        if refusal := message.get("refusal"):
            self.text_parts.append(refusal)
            self._is_refusal = True
        for name in _REASONING_FIELDS:
            if isinstance(thinking := message.get(name), str):
                self._reasoning_field = name
                self.thinking_parts.append(thinking)
                break
        if details := message.get("reasoning_details"):
            self._opaque.setdefault("reasoning_details", []).extend(details)
        if extra := message.get("extra_content"):
            self._opaque["extra_content"] = extra
        for fragment in message.get("tool_calls") or ():
            self._fold_call(fragment, is_whole="delta" not in choice)

    def _fold_call(self, fragment: Json, is_whole: bool) -> None:
        function = fragment.get("function") or {}
        draft = None if is_whole else self._continued(fragment, function.get("name"))
        if draft is None:
            self._drafts.append(draft := _Draft(fragment.get("index")))
        draft.id = fragment.get("id") or draft.id
        draft.name = function.get("name") or draft.name
        if (arguments := function.get("arguments")) is not None:
            draft.arguments.append(
                arguments if isinstance(arguments, str) else json.dumps(arguments)
            )
        for key, value in fragment.items():
            if key not in ("index", "id", "type", "function") and value is not None:
                draft.extra[key] = value

    def _continued(self, fragment: Json, name: str | None) -> _Draft | None:
        """The call that a fragment belongs to. Indexes may be missing, or the same for all."""
        newest_first = reversed(self._drafts)
        if call_id := fragment.get("id"):
            return next((draft for draft in newest_first if draft.id == call_id), None)
        index = fragment.get("index")
        draft = next((draft for draft in newest_first if index in (None, draft.index)), None)
        return None if draft and name and draft.is_complete() else draft

    def turn(self) -> tuple[list[ToolCall], list[Json]]:
        calls = [base.make_call(d.id, d.name, "".join(d.arguments)) for d in self._drafts]
        message: Json = {"role": "assistant", "content": "".join(self.text_parts), **self._opaque}
        if self._reasoning_field:
            message[self._reasoning_field] = "".join(self.thinking_parts)
        elif self.request.endpoint.host == "api.deepseek.com":
            message["reasoning_content"] = ""
        if calls:
            # Arguments are written anew, since some servers refuse invalid JSON in the history.
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": jsontext.as_text(call.arguments)},
                    **draft.extra,
                }
                for call, draft in zip(calls, self._drafts, strict=True)
            ]
        return calls, [message]


reader = ChatReader
