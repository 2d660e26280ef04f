"""The protocol modules by name, and the body of a request under any of them."""

from collections.abc import Callable
from types import ModuleType

from msgspec.structs import replace

from batchrun.core.job import CAP_FIELDS, BatchLine
from batchrun.core.messages import Conversation, Json
from batchrun.providers.protocols import (
    anthropic_request,
    chat_request,
    ollama_request,
    responses_request,
)
from batchrun.providers.protocols.anthropic_reply import AnthropicReader
from batchrun.providers.protocols.chat_reply import ChatReader
from batchrun.providers.protocols.ollama_reply import OllamaReader
from batchrun.providers.protocols.responses_reply import ResponsesReader
from batchrun.providers.reading import Reader
from batchrun.providers.request import Request, WireProtocol


def _protocol(writing: ModuleType, reader: Callable[[Request], Reader]) -> WireProtocol:
    return WireProtocol(writing.PATH, writing.HISTORY_FIELD, writing.build, reader)


PROTOCOLS = {
    "ollama": _protocol(ollama_request, OllamaReader),
    "chat": _protocol(chat_request, ChatReader),
    "responses": _protocol(responses_request, ResponsesReader),
    "anthropic": _protocol(anthropic_request, AnthropicReader),
    "local": _protocol(chat_request, ChatReader),
}

_OURS = ("model", "stream", "stream_options")
_SAMPLING = ("top_p", "stop", "presence_penalty", "frequency_penalty")
_PORTABLE = {
    "ollama": (*_SAMPLING, "top_k"),
    "local": (*_SAMPLING, "top_k"),
    "chat": _SAMPLING,
    "responses": ("top_p",),
    "anthropic": ("top_p", "top_k"),
}


def build_body(protocol: str, request: Request) -> Json:
    batch_line, build = request.job.batch_line, PROTOCOLS[protocol].build
    if batch_line is None:
        return build(request)
    if batch_line.protocol != protocol:
        return build(_translated(request, batch_line, protocol))
    usual = build(replace(request, conversation=Conversation(None, [], [])))
    body = {name: value for name, value in batch_line.body.items() if name not in _OURS}
    kept = _OURS if any(map(body.get, CAP_FIELDS)) else _OURS + CAP_FIELDS
    body |= {name: usual[name] for name in kept if name in usual}
    return {"store": False, **body} if protocol == "responses" else body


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
        case {"json_schema": {"schema": found}} | {"format": {"schema": found}}:
            schema = found
        case {"type": "json_object"}:
            schema = {"type": "object"}
    conversation = Conversation(None, request.job.messages, batch_line.tools, schema)
    return replace(request, job=replace(request.job, params=params), conversation=conversation)
