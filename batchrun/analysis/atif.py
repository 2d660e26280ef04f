"""A job as a trajectory in ATIF, Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Sequence

from batchrun.core.messages import Json, text_of
from batchrun.core.result import Result
from batchrun.version import __version__

_SOURCES = {"developer": "system", "system": "system", "assistant": "agent"}


def trajectory(row: Result, events: Sequence[Json]) -> Json:
    """*events* are those of its last attempt."""
    steps, agent = _Steps(), events[0].get("agent")
    for event in events:
        steps.take(event)
    totals = {
        "total_prompt_tokens": row.saved_input_tokens or row.input_tokens,
        "total_completion_tokens": row.saved_output_tokens or row.output_tokens,
        "total_cached_tokens": row.cached_tokens,
        "total_cost_usd": row.saved_usd or row.cost_usd,
        "total_steps": len(steps.all),
    }
    named = {name: getattr(row, name) for name in ("id", "source_id", "status", "reason", "passed")}
    return {
        "schema_version": "ATIF-v1.6",
        "session_id": f"{row.run_id}/{row.id}",
        "agent": {
            "name": agent or "batchrun",
            "version": "unknown" if agent else __version__,
            "model_name": row.model,
        },
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps.all, 1)],
        "final_metrics": totals,
        "extra": {**named, "reward": row.score},
    }


class _Steps:
    def __init__(self) -> None:
        self.all: list[Json] = []

    def take(self, event: Json) -> None:
        at = event["at"]
        match event["kind"]:
            case "job":
                system = [{"role": "system", "content": event["system"]}] * bool(event["system"])
                self._take_messages([*system, *event["messages"]], at)
            case "agent_messages":
                if event["is_first"] and event["messages"]:  # the prompt, as the agent put it
                    self.all.clear()
                self._take_messages(event["messages"], at)
            case "follow_up" | "correction":
                self._add("user", event["text"], at)
            case "response":
                self._add("agent", event["text"], at).update(_of_a_reply(event))
            case "tool":
                self._observe(event["id"], event["output"], at)
            case "agent" if not any(step["source"] == "agent" for step in self.all):
                self._add("agent", event["output"], at)

    def _take_messages(self, messages: list[Json], at: str) -> None:
        for message in messages:
            text = text_of(message.get("content"))
            if message["role"] == "tool":
                self._observe(message.get("tool_call_id"), text, at)
            else:
                self._add(_SOURCES.get(message["role"], "user"), text, at)

    def _add(self, source: str, text: str, at: str) -> Json:
        self.all.append(step := {"timestamp": at, "source": source, "message": text})
        return step

    def _observe(self, call_id: str | None, text: str, at: str) -> None:
        """A result belongs to the step that made the call, where that is known."""
        for step in reversed(self.all):
            if any(call["tool_call_id"] == call_id for call in step.get("tool_calls", ())):
                results = step.setdefault("observation", {"results": []})["results"]
                results.append({"source_call_id": call_id, "content": text})
                return
        self._add("system", text, at)


def _of_a_reply(event: Json) -> Json:
    usage = event["usage"]
    metrics = {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}
    metrics |= {name: usage.get(name) for name in ("cached_tokens", "cost_usd")}
    calls = [
        {"tool_call_id": call["id"], "function_name": call["name"], "arguments": call["arguments"]}
        for call in event["tool_calls"]
    ]
    fields = {"reasoning_content": event["thinking"], "tool_calls": calls, "metrics": metrics}
    return {name: value for name, value in fields.items() if value}
