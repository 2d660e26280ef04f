"""Schemas, files and vendors' request lines, in the form that each server takes."""

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchrun.llm import schema_forms
from tests.support.server import steps
from tests.support.wire import Say

USER = {"role": "user", "content": "go"}
COUNT = {"type": "integer", "minimum": 1}
SHAPE = {"type": "object", "properties": {"n": COUNT}, "required": ["n"]}
CLOSED = SHAPE | {"additionalProperties": False}
PDF = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBE", "filename": "a"}}


@pytest.fixture
def send(run, server, monkeypatch):
    """Run one job, and return its row, its first request's body, and what its trace concedes."""
    for name in ("AZURE_OPENAI", "DEEPSEEK"):
        monkeypatch.setenv(f"{name}_API_KEY", "key")
    server.script = steps(Say('{"n": 1}'))

    def send_one(model, job, **options):
        done = run([job], model=model, base_url=server.url, tools="none", **options)
        (row,) = done.results()
        notes = [event["text"] for event in done.trace(row["id"]) if event["kind"] == "concession"]
        return row, server.requests[0].body if server.requests else None, " ".join(notes)

    return send_one


def line(**body):
    return {"custom_id": "r", "body": {"model": "m", "messages": [USER], **body}}


def test_openai_gets_a_strict_schema(send):
    _, body, notes = send("azure:m", "go", schema=SHAPE)
    form = body["text"]["format"]
    assert (form["strict"], form["schema"], notes) == (True, CLOSED, "")


@pytest.mark.parametrize(
    ("change", "why"),
    [({"required": []}, "n is optional"), ({"additionalProperties": COUNT}, "additionalProp")],
)
def test_a_schema_that_cannot_be_strict_is_sent_as_it_is_and_noted(send, change, why):
    row, body, notes = send("azure:m", "go", schema=SHAPE | change)
    form = body["text"]["format"]
    assert (form["strict"], form["schema"], row["data"]) == (False, SHAPE | change, {"n": 1})
    assert why in notes


def test_a_bound_that_anthropic_lacks_is_still_checked_here(send):
    row, body, _ = send(
        "anthropic:m", "go", schema=SHAPE | {"properties": {"n": COUNT | {"minimum": 5}}}
    )
    sent = body["output_config"]["format"]["schema"]
    assert sent == CLOSED | {"properties": {"n": {"type": "integer"}}}
    assert row["reason"] == "invalid_output"


def test_deepseek_gets_json_mode(send):
    _, body, notes = send("deepseek:m", "go", schema=SHAPE)
    assert (body["response_format"], "JSON mode" in notes) == ({"type": "json_object"}, True)


def with_parts(parts):
    """Schemas that hold *parts*, each with a value that meets it."""
    objects = st.dictionaries(st.sampled_from(["a", "type", "items", "minimum"]), parts, min_size=1)
    return (
        parts.map(lambda part: ({"type": "array", "items": part[0], "maxItems": 2}, [part[1]]))
        | parts.map(lambda part: ({"oneOf": [{"const": "other"}, part[0]]}, part[1]))
        | objects.map(
            lambda named: (
                {
                    "type": "object",
                    "properties": {name: part[0] for name, part in named.items()},
                    "required": list(named),
                },
                {name: part[1] for name, part in named.items()},
            )
        )
    )


LEAVES = [(COUNT, 2), ({"enum": ["x"]}, "x"), ({"type": ["string", "null"], "minLength": 1}, None)]


@given(st.recursive(st.sampled_from(LEAVES), with_parts, max_leaves=5))
def test_a_strict_schema_keeps_every_named_key_and_takes_no_other(part):
    schema, answer = SHAPE | {"properties": {"n": part[0]}}, {"n": part[1]}
    for subset in (schema_forms.OPENAI, schema_forms.ANTHROPIC):
        validator = jsonschema.Draft202012Validator(schema_forms.fit(schema, subset))
        assert validator.is_valid(answer)
        assert not validator.is_valid(answer | {"more": 1})


def test_anthropic_gets_a_pdf_as_a_document(send):
    _, body, _ = send("anthropic:m", {"messages": [USER | {"content": [PDF]}]})
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}
    assert body["messages"][0]["content"] == [{"type": "document", "source": source}]


@pytest.mark.parametrize(
    ("model", "part"),
    [("ollama:m", PDF), ("anthropic:m", {"type": "file", "file": {"file_id": "file-1"}})],
)
def test_a_part_that_a_server_cannot_take_fails_before_any_request(send, model, part):
    row, body, _ = send(model, {"messages": [USER | {"content": [part]}]})
    assert (row["reason"], "this file part" in row["error"], body) == ("bad_request", True, None)


def test_anthropic_is_asked_in_words_for_a_json_object(send):
    _, body, _ = send("anthropic:m", line(response_format={"type": "json_object"}))
    assert ("output_config" in body, "only JSON" in body["system"]) == (False, True)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("openai:m", {"top_p": 0.5, "top_k": 3, "reasoning_effort": "low"}),
        ("anthropic:m", {"top_p": 0.5, "top_k": 3, "output_config": {"effort": "low"}}),
    ],
)
def test_params_and_think_apply_under_a_request_line(send, model, fields):
    row, body, _ = send(model, line(top_p=0.5), params={"top_p": 1, "top_k": 3}, think="low")
    assert (body.items() >= fields.items(), row["warnings"]) == (True, [])


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m"])
def test_a_request_lines_cap_wins_over_one_in_params(send, model):
    _, body, _ = send(model, line(max_completion_tokens=50), params={"max_tokens": 7})
    assert [value for name, value in body.items() if name.startswith("max_")] == [50]


@pytest.mark.parametrize(
    ("model", "think", "effort"), [("openai:m", False, "high"), ("anthropic:m", None, None)]
)
def test_thinking_that_a_request_line_overrules_or_loses_is_warned_of(send, model, think, effort):
    row, body, _ = send(model, line(reasoning_effort="high"), think=think)
    assert (body.get("reasoning_effort"), "chat_template_kwargs" in body) == (effort, False)
    assert "--think" in row["warnings"][0]


def test_every_array_in_a_tool_has_items(run, server):
    def plot(values: list, rows: list[list], point: tuple[int, str], tags: set | None) -> str:
        return ""

    run(["go"], tools=[plot])
    given = server.requests[0].body["tools"][0]["function"]["parameters"]["properties"]
    arrays = given["values"], given["rows"]["items"], given["tags"]["anyOf"][0]
    assert [array["items"] for array in arrays] == [{}] * 3
    assert given["point"]["items"] == {"anyOf": [{"type": "integer"}, {"type": "string"}]}
