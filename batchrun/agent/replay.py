"""A turn's model, tools and recorder, which answer from its recording until that is used up.

So a turn that goes on runs the same loop as ever, and comes to the very state that it was in.
"""

from collections import deque

import msgspec

from batchrun.agent.toolbox import CUT_OFF, Toolbox, result_message
from batchrun.core.clock import Clock
from batchrun.core.errors import CannotGoOn, JobFailed
from batchrun.core.messages import Conversation, Json, Model, Recorder, Reply, ToolCall
from batchrun.core.result import Reason
from batchrun.environment.context import AttemptContext

_PROCESSES_ARE_GONE = "\n[The job was stopped and resumed here. Background processes are gone.]"
_DIFFERS = "its trace does not match its steps"


class Replay:
    def __init__(
        self, context: AttemptContext, model: Model, tools: Toolbox, record: Recorder
    ) -> None:
        self._context, self._model, self._tools, self._record = context, model, tools, record
        self._progress, self._events = context.progress, deque[Json]()
        self._has_asked = self._must_tell = False
        if earlier := context.progress.earlier:
            self._events += earlier.events
            self._must_tell = earlier.has_processes
            context.clock.left_s -= earlier.used_s + earlier.cut_off_s
            record("resume", {"step": earlier.steps, "takes_back": earlier.takes_back})

    @property
    def is_live(self) -> bool:
        return not self._events

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        if self._events and self._events[0]["kind"] == "notice":
            _append(conversation, self._events.popleft()["text"])
        if self._events:
            if self._events[0].get("cause") == "refused":  # of a compaction
                raise JobFailed(Reason.CONTEXT_OVERFLOW, "The model's context filled up.")
            return msgspec.convert(self._take("response") | {"original": None}, Reply)
        if self._must_tell and isinstance(conversation.history[-1], dict):
            self._must_tell = False
            _append(conversation, _PROCESSES_ARE_GONE)
            is_up = self._context.workspace.has_processes
            self._record("notice", {"text": _PROCESSES_ARE_GONE, "has_processes": is_up})
        if self._has_asked:  # or a kill would lose both the last step and this request
            await self._progress.saved()
        self._has_asked = True
        return await self._model.reply(conversation, clock)

    async def run(self, call: ToolCall) -> Json:
        if not self._events:
            return await self._tools.run(call)
        event = self._take("call", "tool")
        if event["id"] != call.id:
            raise CannotGoOn(_DIFFERS)
        if event["kind"] == "call":
            self._must_tell = False
            event = {"id": call.id, "name": call.name, "arguments": call.arguments, **CUT_OFF}
            took_s = self._progress.earlier.cut_off_s if self._progress.earlier else 0.0
            times = {"duration_s": round(took_s, 4), "used_s": self._context.clock.used_s}
            self._record("tool", event | times)
        self._tools.warning = self._tools.warning or event.get("warning")
        pictures = [await self._progress.picture(name) for name in event.get("pictures", ())]
        return result_message(call, event, tuple(pictures))

    def record(self, kind: str, fields: Json) -> None:
        if self._events:
            self._take(kind)
        else:
            self._record(kind, fields)

    def _take(self, *kinds: str) -> Json:
        if self._events[0]["kind"] not in kinds:
            raise CannotGoOn(_DIFFERS)
        return self._events.popleft()


def _append(conversation: Conversation, text: str) -> None:
    history, last = conversation.history, conversation.history[-1]
    assert isinstance(history, list) and isinstance(last, dict)
    history[-1] = last | {"content": last["content"] + text}
