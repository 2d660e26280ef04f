"""Reading a reply in Ollama's native /api/chat."""

from batchrun.core.messages import Finish, Json, ToolCall, Usage
from batchrun.providers.calls import make_call
from batchrun.providers.protocols.ollama_request import wire_call
from batchrun.providers.reading import Reader, count
from batchrun.providers.request import Request, without_unset


class OllamaReader(Reader):
    FINISHES = {"stop": Finish.STOP, "length": Finish.LENGTH}  # noqa: RUF012

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._calls: list[ToolCall] = []

    def fold(self, frame: Json) -> None:
        message = frame.get("message") or {}
        self.text_parts.append(message.get("content") or "")
        self.thinking_parts.append(message.get("thinking") or "")
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"].get("name"), call["function"].get("arguments")
            self._calls.append(make_call(call.get("id"), name, arguments))
        if frame.get("done") is True:
            self.finish_reason = frame.get("done_reason") or "stop"
            # Ollama leaves out a count of zero.
            self.usage = Usage(
                count(frame.get("prompt_eval_count", 0)),
                count(frame.get("eval_count", 0)),
                count(frame.get("prompt_eval_cached_count")),
            )

    def turn(self) -> tuple[list[ToolCall], list[Json]]:
        message = {
            "role": "assistant",
            "content": "".join(self.text_parts),
            "thinking": "".join(self.thinking_parts) or None,
            "tool_calls": list(map(wire_call, self._calls)) or None,
        }
        return self._calls, [without_unset(message)]
