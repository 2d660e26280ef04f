"""An outside agent's request, held to the job's model and limits, and read for the trace."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from batchrun.core import jsonshape, jsontext
from batchrun.core.errors import JobFailed
from batchrun.core.job import CAP_FIELDS, BatchLine
from batchrun.core.messages import Conversation, Json, as_function_call, text_of
from batchrun.core.result import Reason
from batchrun.inputs.batch_lines import read_request

PATHS = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "anthropic"}
# With these some server would ask another model, reach the network, or write past the cap.
_BEYOND = (
    *("models", "route", "preset", "fallbacks", "context_window_fallbacks", "user_config"),
    *("content_policy_fallbacks", "api_base", "base_url", "background"),
    *("mcp_servers", "plugins", "web_search_options", "search_parameters"),
    *("n_predict", "num_predict", "n_cmpl", "best_of"),
)
# How the types begin of tools that the agent runs itself. The vendor would run any other.
_OWN_TOOLS = (
    *("function", "custom", "namespace", "local_shell", "shell", "apply_patch", "computer"),
    *("bash_", "text_editor_", "memory_"),
)


Response = tuple[int, str, bytes]  # status, content type and body


class Asked(NamedTuple):
    path: str
    data: bytes
    betas: str  # Anthropic refuses a beta's fields without its name in a header
    response: asyncio.Future[Response]


def read(asked: Asked, max_tokens: int | None, warn: Callable[[str], None]) -> Conversation:
    """Raises JobFailed."""
    path, data, protocol = asked.path, asked.data, PATHS[asked.path]
    betas = ",".join(re.findall(r"[\w.-]+", asked.betas, re.ASCII)) * (protocol == "anthropic")
    if jsonshape.has_too_many(data):
        raise _bad(f"cannot be read: {jsonshape.TOO_MANY}")
    try:
        body = jsontext.parse(data.decode())
    except ValueError:
        raise _bad("is not JSON") from None
    field = "input" if protocol == "responses" else "messages"
    if not isinstance(body, dict) or not isinstance(body.get(field), list | str):
        raise _bad(f"has no {field}")
    if body.get("n") not in (None, 1):
        raise _bad("asks for several replies, and a step is one")
    for name in CAP_FIELDS:
        if type(cap := body.pop(name, None)) is int and cap > 0:
            body[name] = min(cap, max_tokens or cap)
    withheld = [name for name in _BEYOND if body.pop(name, None)]
    items = body[field] if protocol == "responses" and isinstance(body[field], list) else None
    for holder in (body, *(item for item in items or () if isinstance(item, dict))):
        if isinstance(tools := holder.get("tools"), list) and any(map(_is_hosted, tools)):
            withheld += [f"the tool {_kind(tool)[:40]}" for tool in tools if _is_hosted(tool)]
            holder["tools"] = [tool for tool in tools if not _is_hosted(tool)]
            if holder is body and not body["tools"]:  # which some servers refuse
                for name in ("tools", "tool_choice", "parallel_tool_calls"):
                    body.pop(name, None)
    for name in withheld[:10]:
        warn(f"The gateway left {name} out of the agent's request: it reaches beyond the model.")
    try:
        plain = body | {"input": list(filter(None, map(_as_usual, items)))} if items else body
        row = {"params": body} if protocol == "anthropic" else {"url": path, "body": plain}
        line, fields = read_request(row)
    except ValueError:  # whether it is valid is for the server to say
        return Conversation(None, [], [], outside=BatchLine(protocol, body, [], betas))
    # Under that key a history holds the pictures of our own tools.
    history = [{k: v for k, v in each.items() if k != "pictures"} for each in fields["messages"]]
    return Conversation(None, history, [], outside=replace(line, body=body, betas=betas))


def _kind(tool: object) -> str:
    return str(tool.get("type") or "function") if isinstance(tool, dict) else "function"


def _is_hosted(tool: object) -> bool:
    is_the_agents = isinstance(tool, dict) and tool.get("execution") == "client"
    return not (
        _kind(tool).startswith(_OWN_TOOLS) or (_kind(tool) == "tool_search" and is_the_agents)
    )


def _as_usual(item: object) -> object:
    """An item of Responses as a function's call or result. None if it only offers tools."""
    match item:
        case {"type": "additional_tools"}:
            return None
        case {"type": str(kind), "call_id": call_id, **rest} if kind.endswith("_output"):
            said = rest.get("output", rest)
            is_usual = isinstance(said, str) or kind.startswith(("function", "custom"))
            output = said if is_usual else jsontext.as_text(said)
            return {"type": "function_call_output", "call_id": call_id, "output": output}
    return (isinstance(item, dict) and as_function_call(item)) or item


def _bad(fault: str) -> JobFailed:
    return JobFailed(Reason.BAD_REQUEST, f"The agent's request {fault}. Correct agent_command.")


class NewMessages:
    """Picks out of each request the messages that the trace does not show yet."""

    def __init__(self) -> None:
        self._seen = Counter[int]()
        self._last: list[int] | None = None

    def of(self, conversation: Conversation) -> Json:
        """The fields of an `agent_messages` event."""
        messages = [_plain(each) for each in conversation.history if isinstance(each, dict)]
        marks = [hash(tuple(message.values())) for message in messages]
        new, here, last = [], Counter[int](), self._last
        for mark, message in zip(marks, messages, strict=True):
            here[mark] += 1
            is_echo = message["role"] == "assistant" and last is not None
            if here[mark] > self._seen[mark] and not is_echo:
                new.append(message)
        self._seen |= here
        self._last = marks
        goes_on = last is None or (marks[: len(last)] == last and len(marks) > len(last))
        return {"messages": new, "is_first": last is None, "goes_on": goes_on and bool(marks)}


def _plain(message: Json) -> Json:
    call = {"tool_call_id": message["tool_call_id"]} if message["role"] == "tool" else {}
    return {"role": message["role"], **call, "content": text_of(message.get("content"))}
