"""The protocol modules by name, and the body of a request under any of them."""

from collections.abc import Callable
from types import ModuleType

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.job import CAP_FIELDS, BatchLine, Query
from batchrun.core.messages import Conversation, Json
from batchrun.llm.protocols import anthropic, chat, ollama, responses
from batchrun.llm.reading import Reader
from batchrun.llm.request import Request, WireProtocol, merged
from batchrun.llm.schema_forms import schema_form


def _protocol(module: ModuleType, reader: Callable[[Request], Reader]) -> WireProtocol:
    return WireProtocol(module.PATH, module.HISTORY_FIELD, module.build, reader)


PROTOCOLS = {
    "ollama": _protocol(ollama, ollama.OllamaReader),
    "chat": _protocol(chat, chat.ChatReader),
    "responses": _protocol(responses, responses.ResponsesReader),
    "anthropic": _protocol(anthropic, anthropic.AnthropicReader),
    "local": _protocol(chat, chat.ChatReader),
}

_OURS = ("model", "stream", "stream_options")
_THINKING = ("reasoning_effort", "reasoning", "thinking", "chat_template_kwargs")
_SAMPLING = ("top_p", "stop", "presence_penalty", "frequency_penalty")
_PORTABLE = {
    "ollama": (*_SAMPLING, "top_k"),
    "local": (*_SAMPLING, "top_k"),
    "chat": _SAMPLING,
    "responses": ("top_p",),
    "anthropic": ("top_p", "top_k"),
}


def build_body(protocol: str, request: Request) -> Json:
    batch_line, build = request.query.batch_line, PROTOCOLS[protocol].build
    if batch_line is None:
        return build(request)
    if batch_line.protocol != protocol:
        return build(_translated(request, batch_line, protocol))
    if _thinks_for_itself(batch_line):
        request = replace(request, query=replace(request.query, think=None))
    usual = build(replace(request, conversation=Conversation(None, [], [])))
    if request.conversation.outside:
        usual.pop("store", None)  # an agent may go on from a stored reply
    if any(map(batch_line.body.get, CAP_FIELDS)):
        usual = {name: value for name, value in usual.items() if name not in CAP_FIELDS}
    given = {
        name: value
        for name, value in batch_line.body.items()
        if name not in _OURS and (value or name not in CAP_FIELDS)
    }
    return merged(usual, given)


def under_its_line(query: Query) -> Query:
    """The job without a cap in `params` that its request line overrules."""
    if not (query.batch_line and any(map(query.batch_line.body.get, CAP_FIELDS))):
        return query
    return replace(query, params={k: v for k, v in query.params.items() if k not in CAP_FIELDS})


def line_warnings(request: Request) -> list[str]:
    query, line = request.query, request.query.batch_line
    if not (line and _thinks_for_itself(line)):
        return []
    is_translated = line.protocol != request.endpoint.protocol(query)
    if is_translated and query.think is None:
        return ["The line's thinking settings are for another protocol. Use --think."]
    if not is_translated and query.think is not None:
        return ["The line sets its own thinking, so --think was not used."]
    return []


def _thinks_for_itself(line: BatchLine) -> bool:
    match line.body:
        case {"output_config": {"effort": _}}:
            return True
    return any(map(line.body.get, _THINKING))


def _translated(request: Request, batch_line: BatchLine, protocol: str) -> Request:
    """A vendor's request for a server of another protocol, with what the two have in common."""
    given = batch_line.body | {
        "stop": batch_line.body.get("stop", batch_line.body.get("stop_sequences"))
    }
    if isinstance(given["stop"], str):
        given["stop"] = [given["stop"]]
    params = {name: given[name] for name in _PORTABLE[protocol] if given.get(name) is not None}
    if protocol == "anthropic" and given["stop"]:
        params["stop_sequences"] = given["stop"]
    schema = None
    match given.get("response_format") or given.get("text") or given.get("output_config"):
        case {"json_schema": {"schema": dict(found)}} | {"format": {"schema": dict(found)}}:
            schema = found
        case {"type": "json_object"} | {"format": {"type": "json_object"}}:
            schema = {"type": "object"}
    conversation = Conversation(None, request.query.messages, batch_line.tools, schema)
    query = replace(request.query, params=request.query.params | params)
    request = replace(request, query=query, conversation=conversation)
    if schema is None or not schema_form(request).shortfall:
        return request
    rule = f"Reply with only JSON that is valid under this JSON Schema: {jsontext.as_text(schema)}"
    return replace(request, conversation=replace(conversation, system=rule))
