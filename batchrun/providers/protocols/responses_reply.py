"""Reading a reply in OpenAI Responses."""

from batchrun.core.messages import Finish, Json, ToolCall, Usage
from batchrun.providers.calls import make_call
from batchrun.providers.protocols.responses_request import wire_call
from batchrun.providers.reading import Reader, ServerSaidError, count, dollars
from batchrun.providers.request import Request


class ResponsesReader(Reader):
    FINISHES = {  # noqa: RUF012
        "completed": Finish.STOP,
        "max_output_tokens": Finish.LENGTH,
        "content_filter": Finish.REFUSED,
        "refusal": Finish.REFUSED,
    }

    def __init__(self, request: Request) -> None:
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
                raise ServerSaidError(frame)
            case None if frame.get("status") in ("completed", "incomplete", "failed"):
                self._end(frame, frame["status"])

    def _end(self, response: Json, status: str) -> None:
        usage = response.get("usage") or {}
        self.usage = Usage(
            count(usage.get("input_tokens")),
            count(usage.get("output_tokens")),
            count((usage.get("input_tokens_details") or {}).get("cached_tokens")),
            cost_usd=dollars(usage.get("cost")),
        )
        if status == "failed" or response.get("error"):
            raise ServerSaidError(response.get("error") or "the response failed")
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
                calls.append(make_call(item.get("call_id"), item["name"], item.get("arguments")))
                item |= wire_call(calls[-1])
        return calls, self._items
