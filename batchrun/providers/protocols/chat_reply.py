"""Reading a reply in chat completions, from OpenAI and the many servers that imitate it."""

import json
from dataclasses import dataclass, field
from typing import Any

from batchrun.core import jsontext
from batchrun.core.errors import TransientModelError
from batchrun.core.messages import Finish, Json, ToolCall, Usage
from batchrun.providers.calls import make_call
from batchrun.providers.reading import Reader, ServerSaidError, count, dollars
from batchrun.providers.request import (
    Request,
)

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_SERVER_FAULTS = ("error", "insufficient_system_resource")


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


class ChatReader(Reader):
    FINISHES = {  # noqa: RUF012
        **dict.fromkeys(("stop", "tool_calls", "function_call", "eos"), Finish.STOP),
        "length": Finish.LENGTH,
        "content_filter": Finish.REFUSED,
        "refusal": Finish.REFUSED,
    }

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._drafts: list[_Draft] = []
        self._reasoning_field = ""
        self._opaque: Json = {}
        self._is_refusal = False

    def fold(self, frame: Json) -> None:
        if usage := frame.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            self.usage = Usage(
                count(usage.get("prompt_tokens")),
                count(usage.get("completion_tokens")),
                count(details.get("cached_tokens", usage.get("prompt_cache_hit_tokens"))),
                count(details.get("cache_write_tokens")),
                dollars(usage.get("cost")),
            )
        for choice in frame.get("choices") or ():
            if choice.get("index"):
                continue
            if choice.get("error"):
                raise ServerSaidError(choice)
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
        calls = [make_call(d.id, d.name, "".join(d.arguments)) for d in self._drafts]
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
