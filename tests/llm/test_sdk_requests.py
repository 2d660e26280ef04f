"""The requests that batchrun writes, held against the types in the makers' own SDKs."""

import functools
from pathlib import Path
from pkgutil import resolve_name

import jsonschema
import ollama
import pydantic
import pytest
from pydantic.json_schema import GenerateJsonSchema

from tests.inputs.test_vendors import LINES
from tests.support.server import Raw, steps
from tests.support.wire import Say

# By name, since each worker would otherwise spend seconds on importing them.
TYPES = {
    "/v1/chat/completions": (
        "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming"
    ),
    "/v1/responses": "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
    "/v1/messages": "anthropic.types.message_create_params:MessageCreateParamsStreaming",
    "/api/chat": "ollama._types:ChatRequest",
}
# The servers take these, and the SDKs' types lack them. Anthropic's describe a later version of
# the API than the one that we ask for.
UNTYPED = {"/v1/messages": ("temperature", "top_p"), "/api/chat": ("truncate", "shift")}
# OpenAI's own profile is found by its host, and Azure's, which is the same, by its name.
ENDPOINTS = {
    "/v1/chat/completions": ("azure:m", "openai-chat"),
    "/v1/responses": ("azure:m", "openai-responses"),
    "/v1/messages": ("anthropic:m", "anthropic"),
    "/api/chat": ("ollama:m", "ollama"),
}
SHAPE = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBO"}}
PDF = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBE", "filename": "a"}}
CALL = {"id": "c", "type": "function", "function": {"name": "list_files", "arguments": "{}"}}
HISTORY = [
    {"role": "developer", "content": "brief"},
    {"role": "user", "content": [{"type": "text", "text": "look"}, IMAGE]},
    {"role": "assistant", "content": "looking", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "nothing"},
    {"role": "user", "content": "and?"},
]
JOBS = [
    {"prompt": "tools", "system": "brief", "temperature": 0.5, "seed": 1, "num_ctx": 999},
    {"prompt": "schema", "schema": SHAPE, "tools": []},
    {"prompt": "loose schema", "schema": SHAPE | {"required": []}},
    *({"prompt": "think", "think": think, "tools": []} for think in (False, True, "high")),
    {"messages": HISTORY},
]


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema, error_info):
        return {}  # a path or an open file, which the SDK would encode


@functools.cache
def validator(path):
    """By way of JSON Schema, since pydantic checks an Iterable only once it is read."""
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    schema = pydantic.TypeAdapter(list[resolve_name(TYPES[path])], config=config).json_schema(
        schema_generator=_Lenient
    )
    return jsonschema.Draft202012Validator(schema)


def problem(path, body):
    typed = {name: value for name, value in body.items() if name not in UNTYPED.get(path, ())}
    if path == "/api/chat":
        return ollamas_problem(typed)
    error = jsonschema.exceptions.best_match(validator(path).iter_errors([typed]))
    return error and f"{error.json_path}: {error.message}"


def ollamas_problem(body):
    """Its request takes any mapping for a message or the options, and ignores unknown fields."""
    request = resolve_name(TYPES["/api/chat"])
    try:
        request(**body)
        ollama.Options(**body["options"])
        for message in body["messages"]:
            images = [{"value": image} for image in message.get("images", ())]
            ollama.Message(**message | {"images": images})
    except pydantic.ValidationError as error:
        return str(error)
    unknown = body.keys() - request.model_fields.keys()
    return (
        ", ".join(unknown | (body["options"].keys() - ollama.Options.model_fields.keys())) or None
    )


@pytest.fixture
def send(run, server, monkeypatch, tmp_path):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "key")

    def send_all(path, jobs):
        model, protocol = ENDPOINTS[path]
        config = tmp_path / "endpoints.toml"
        config.write_text(f'[endpoints.{model.partition(":")[0]}]\nprotocol = "{protocol}"')
        rows = run(jobs, model=model, base_url=server.url, config=str(config)).results()
        assert [row["error"] for row in rows] == [None] * len(jobs)
        assert {request.path for request in server.requests} == {path}
        return [request.body for request in server.requests]

    return send_all


@pytest.mark.parametrize("path", TYPES)
def test_each_request_has_the_sdks_type(send, server, path):
    # Responses' items go back as they came, and a scripted message lacks a real one's fields.
    words = "" if path == "/v1/responses" else "so"
    calls = steps(Say(words, calls=[("read_file", {"path": "absent"})]), Say('{"n": 1}'))
    server.script = lambda request: calls(request) if "tools" in request.body else Say('{"n": 1}')
    files = [{"messages": [{"role": "user", "content": [PDF]}]}] * (path != "/api/chat")
    bodies = send(path, JOBS + files)
    assert len(bodies) > len(JOBS + files)  # replies and results went back too
    assert [problem(path, body) for body in bodies] == [None] * len(bodies)


@pytest.mark.parametrize("path", TYPES)
def test_attachments_have_the_sdks_type(send, path):
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("a.pdf").write_bytes(b"%PDF-1.7")
    files = ["a.png"] if path == "/api/chat" else ["a.png", "a.pdf"]
    jobs = [{"prompt": "look", "attach": files}, {"messages": HISTORY, "attach": files}]
    assert [problem(path, body) for body in send(path, jobs)] == [None, None]


@pytest.mark.parametrize("path", TYPES)
def test_a_translated_request_line_has_the_sdks_type(send, path):
    openais = ("/v1/chat/completions", "/v1/responses")  # its server gets either as it is
    same = openais if path in openais else (path,)
    lines = [{"custom_id": own, **line} for own, line in LINES.items() if own not in same]
    assert [problem(path, body) for body in send(path, lines)] == [None] * len(lines)


def test_a_thinking_budget_has_the_sdks_type(send, server):
    refusal = Raw(400, {"error": {"message": "adaptive thinking is not supported on this model"}})
    server.script = lambda request: refusal if b"adaptive" in request.data else Say("fine")
    body = send("/v1/messages", [{"prompt": "go", "think": "low"}])[-1]
    assert (body["thinking"]["type"], problem("/v1/messages", body)) == ("enabled", None)


@pytest.mark.parametrize("path", TYPES)
def test_the_types_catch_a_wrong_request(send, path):
    (body,) = send(path, ["go"])
    history = "input" if "input" in body else "messages"
    assert problem(path, body | {"no_such_field": 1})
    assert problem(path, body | {history: [{"role": "user", "content": 1}]})
