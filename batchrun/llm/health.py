"""The health check: a request with a harmless prompt, which shows whether a server works at all."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from batchrun.core import jsontext, modelname
from batchrun.core.job import Query
from batchrun.core.messages import Conversation, Json, Reply
from batchrun.llm.request import Request

PROMPT = "Reply with the word OK."
_CALL_ID = "control01"  # Mistral takes nine letters and digits


class HealthChecks:
    """Of one server. Each is like a request that has worked, or else like most of the jobs."""

    def __init__(self) -> None:
        self.sample: Sequence[Query] = ()  # of the run's jobs for this server
        self._worked: dict[str, Request] = {}

    def note_worked(self, request: Request) -> None:
        if request.query.model not in self._worked:
            bare = Conversation(None, [], request.conversation.tools)
            self._worked[request.query.model] = replace(request, conversation=bare)

    def after(self, failed: Request) -> Request:
        like = self._worked.get(failed.query.model) or next(iter(self._worked.values()), None)
        like = like or self._like_most(failed)
        history: list[Json] = [{"role": "user", "content": PROMPT}]
        conversation = replace(like.conversation, history=history)
        # A server may take every first request, and refuse every tool result.
        if tools := failed.conversation.tools if _has_called(failed) else None:
            call = {"id": _CALL_ID, "function": {"name": tools[0]["name"], "arguments": "{}"}}
            history.append(
                {"role": "assistant", "content": "", "tool_calls": [{"type": "function", **call}]}
            )
            history.append({"role": "tool", "tool_call_id": _CALL_ID, "content": "Done."})
            conversation = replace(conversation, tools=tools)
        return replace(
            like,
            query=replace(
                like.query, messages=history, attached=(), batch_line=None, shared_start=None
            ),
            conversation=conversation,
            endpoint=replace(like.endpoint, speaks=like.endpoint.protocol(like.query)),
        )

    def _like_most(self, failed: Request) -> Request:
        """Without what the failed job's own line may have got wrong."""
        own, counts = _settings_of(failed.query), Counter(map(_settings_of, self.sample))
        if all(count < counts[own] for settings, count in counts.items() if settings != own):
            return failed
        others = (query for query in self.sample if _settings_of(query) != own)
        query = max(others, key=lambda query: counts[_settings_of(query)])
        name = modelname.split(query.model)[1]
        return replace(failed, query=query, model=name, conversation=Conversation(None, [], []))


def _settings_of(query: Query) -> bytes:
    said = replace(query, messages=[], attach=(), attached=(), follow_ups=(), batch_line=None)
    return jsontext.encode(replace(said, seed=None, shared_start=None, will_call=False))


def _has_called(request: Request) -> bool:
    return any(isinstance(item, Reply) and item.tool_calls for item in request.conversation.history)
