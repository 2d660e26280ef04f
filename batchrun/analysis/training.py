"""A trace as chat messages to train on, and whether it is whole enough for that."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from batchrun.core import jsontext
from batchrun.core.attachments import Attachment, prompt_at, with_parts
from batchrun.core.messages import Json
from batchrun.core.recording import last_attempt
from batchrun.core.result import Reason, Result

# These may follow a trace's `end`, and are no part of the job's conversation.
_SCORING = ("check", "judge_", "verdict", "scoring", "workspace")


def chat_calls(response: Json) -> list[Json]:
    return [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": jsontext.as_text(call["arguments"])},
        }
        for call in response["tool_calls"]
    ]


def is_whole(events: Sequence[Json], row: Result) -> bool:
    """Whether the trace ends with all of the attempt that *row* came from."""
    events = last_attempt(events)
    kinds = [event["kind"] for event in events]
    if kinds[:1] != ["job"] or not row.is_from(events[0]):
        return False
    # The calls in the one reply to a vendor's request line are not carried out.
    has_results = row.steps == 1 or kinds.count("tool") == row.tool_calls
    if "agent" in kinds:  # which may hold several conversations, or rewrite one
        said = [e["goes_on"] for e in events if e["kind"] == "agent_messages"]
        has_results = bool(said) and all(said)
    last = next(event for event in reversed(events) if not event["kind"].startswith(_SCORING))
    # The row may have got its verdicts since the trace ended without them.
    has_ended = last["kind"] == "end" and (
        last["status"] == row.status or last["reason"] == Reason.CHECK_ERROR or bool(row.scores)
    )
    return has_ended and has_results and kinds.count("response") == row.steps


def training_example(events: Iterable[Json], jobs_folder: Path) -> Json:
    """A trace's last attempt as `messages` and `tools` in OpenAI's chat shape.

    Raises JobFailed if an attachment is no longer as it was sent.
    """
    system = None
    messages: list[Json] = []
    tools: list[Json] = []
    for event in events:
        match event["kind"]:
            case "job":
                messages = list(event["messages"])
                if attached := event.get("attached"):
                    at = prompt_at(messages)
                    messages[at] = with_parts(
                        messages[at], [_inline(a, jobs_folder) for a in attached]
                    )
                # A later attempt's requests record only what differs from the one before.
                if event["attempt"] <= 1:
                    system, tools = event["system"], []
            case "request":
                system = event.get("system", system)
                tools = tools or event.get("body", {}).get("tools") or []
            case "response":
                calls = {"tool_calls": chat_calls(event)} if event["tool_calls"] else {}
                messages.append({"role": "assistant", "content": event["text"], **calls})
            case "tool":
                result = {"tool_call_id": event["id"], "content": event["output"]}
                messages.append({"role": "tool", **result})
            case "agent_messages" if event["is_first"]:
                system, messages = None, list(event["messages"])
            case "agent_messages":
                messages += event["messages"]
            case "compaction" | "resume" if event["takes_back"]:
                messages.pop()
            case "notice":
                messages[-1] = messages[-1] | {"content": messages[-1]["content"] + event["text"]}
            case "correction" | "follow_up":
                messages.append({"role": "user", "content": event["text"]})
    opening = [{"role": "system", "content": system}] if system else []
    offered = {"tools": list(map(_chat_tool, tools))} if tools else {}
    return {"messages": opening + messages, **offered}


def _inline(described: Json, folder: Path) -> Json:
    file = Attachment(**described, path=bytes(folder / os.path.expanduser(described["name"])))
    return file.part(file.url(file.read_base64()))


def _chat_tool(tool: Json) -> Json:
    """A tool from the shape of any protocol."""
    function = tool.get("function", tool)
    parameters = function.get("parameters", function.get("input_schema"))
    described = {"name": function.get("name"), "description": function.get("description", "")}
    return {"type": "function", "function": {**described, "parameters": parameters}}
