"""A vendor's request line gets back all that it asked for, in its API's shape."""

import json

import pytest
from pydantic import TypeAdapter

from tests.support import wire
from tests.support.helpers import cli, read_lines
from tests.support.server import RESET, Chunks, Raw, steps
from tests.support.wire import Say

ASKED = {"model": "m", "messages": [{"role": "user", "content": "go"}], "n": 2, "logprobs": True}
RESPONSES = {"custom_id": "r", "url": "/v1/responses", "body": {"model": "m", "input": "go"}}


def exported(done):
    cli("export", done.path, "--format", "openai-batch", "--to", "batch.jsonl")
    return read_lines("batch.jsonl")[0]


def choice(index, field, tokens, finish=None):
    odds = [{"token": token, "logprob": -0.5, "top_logprobs": []} for token in tokens]
    said = {field: {"content": "".join(tokens)}, "logprobs": {"content": odds}}
    return {"index": index, **said, "finish_reason": finish}


def streamed(*choices):
    return Raw(body=b"".join(wire.frame_bytes("", {"choices": [one]}) for one in choices))


PIECES = [
    choice(0, "delta", "a"),
    choice(1, "delta", "x"),
    choice(0, "delta", "b", "stop"),
    choice(1, "delta", "yz", "length"),
]
WHOLE = {"choices": [choice(0, "message", "ab", "stop"), choice(1, "message", "xyz", "length")]}


@pytest.mark.parametrize("reply", [streamed(*PIECES), Raw(body=WHOLE)], ids=["stream", "whole"])
def test_every_choice_and_its_logprobs_are_exported(run, server, reply):
    from openai.types.chat import ChatCompletion

    server.script = steps(reply)
    done = run([{"custom_id": "r", "body": ASKED}])
    assert [(row["status"], row["output"]) for row in done.results()] == [("ok", "ab")]
    choices = ChatCompletion.model_validate(exported(done)["response"]["body"]).choices
    assert [
        (c.message.content, [odds.token for odds in c.logprobs.content], c.finish_reason)
        for c in choices
    ] == [("ab", ["a", "b"], "stop"), ("xyz", ["x", "y", "z"], "length")]


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"params": {"n": 2}}, {}),
        ({}, {"params": {"n": 2}}),
        ({"n": 2}, {"fill": {"params.n": "{{ n }}"}}),
        ({}, {"vary": {"params.n": [2]}}),
    ],
    ids=["line", "flag", "fill", "vary"],
)
def test_so_are_those_that_params_ask_for(run, server, fields, settings):
    server.script = steps(Raw(body=WHOLE))
    done = run([{"prompt": "go", **fields}], **settings)
    assert len(exported(done)["response"]["body"]["choices"]) == 2


def test_a_second_choice_without_its_end_is_not_ok(run, server):
    server.script = steps(streamed(*PIECES[:-1]))
    line = exported(run([{"custom_id": "r", "body": ASKED}], retries=0))
    assert line["response"] is None and "choice 1 has no end" in line["error"]["message"]


def test_a_break_between_two_choices_is_not_ok(run, server):
    first = streamed(choice(0, "delta", "a", "stop")).body
    server.script = steps(Chunks([first], pause=0.05, then=RESET))
    line = exported(run([{"custom_id": "r", "body": ASKED}], retries=0))
    assert line["error"]["code"] == "server_error"


def test_a_responses_line_gets_the_servers_own_response(run, server):
    whole = wire.responses(Say("fine", thinking="Hm."))[1] | {"id": "resp_1", "top_p": 0.5}
    server.script = steps(Raw(body=whole))
    done = run([RESPONSES], model="openai-responses:m")
    body = exported(done)["response"]["body"]
    assert body.items() >= whole.items() and body["object"] == "response"

    trace = done.path / "traces/r.jsonl"
    trace.write_text(trace.read_text().splitlines(keepends=True)[0])
    assert exported(done)["error"]["code"] == "trace_lost"


@pytest.mark.parametrize("damage", [b"\0\0\0\n", b"\n \n", b'{"kind": "job"'])
def test_what_a_kill_or_a_power_cut_leaves_in_a_trace_is_passed_over(run, server, damage):
    server.script = steps(Raw(body=WHOLE))
    done = run([{"custom_id": "r", "body": ASKED}])
    whole = done.trace("r")
    with (done.path / "traces/r.jsonl").open("ab") as trace:
        trace.write(damage)
    assert done.trace("r") == whole and whole[-1]["kind"] == "end"


def test_a_responses_line_keeps_its_shape_over_another_protocol(run, server):
    from openai.types.responses import ResponseOutputItem

    server.script = steps(Say("Looking.", calls=[("weather", {"city": "Oslo"})]))
    body = exported(run([RESPONSES], model="ollama:m"))["response"]["body"]
    said, call = TypeAdapter(list[ResponseOutputItem]).validate_python(body["output"])
    assert (said.content[0].text, json.loads(call.arguments)) == ("Looking.", {"city": "Oslo"})
    assert (body["status"], body["usage"]["total_tokens"]) == ("completed", 15)


def test_errors_and_refusals_are_written_as_openai_writes_them(run, server):
    def ended(finish, **message):
        return Raw(body={"choices": [{"message": message, "finish_reason": finish}]})

    said = {"message": "Unknown field", "type": "invalid_request_error", "param": "x", "code": "no"}
    replies = {
        "bad": Raw(400, {"error": said}),
        "refusal": ended("stop", refusal="I will not."),
        "filtered": ended("content_filter", content="So f"),
    }
    server.script = lambda request: replies[request.prompt]
    cli("export", run(list(replies)).path, "--format", "openai-batch", "--to", "lines.jsonl")
    lines = read_lines("lines.jsonl")
    assert [(line["response"]["status_code"], line["error"]) for line in lines] == [
        (400, None),
        (200, None),
        (200, None),
    ]
    bad, refusal, filtered = (line["response"]["body"] for line in lines)
    assert bad == {"error": said}
    assert refusal["choices"][0]["message"] == {
        "role": "assistant",
        "content": None,
        "refusal": "I will not.",
    }
    assert filtered["choices"][0]["finish_reason"] == "content_filter"


def test_a_server_error_is_written_with_its_status_and_without_the_key(run, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-canary-0123")
    broken = Raw(500, {"error": {"message": f"No shard for {key}", "code": key}})
    server.script = lambda request: broken if request.prompt == "bad" else Say("fine")
    cli(
        "export",
        run(["good", "bad"], retries=0).path,
        "--format",
        "openai-batch",
        "--to",
        "o.jsonl",
    )
    response = read_lines("o.jsonl")[1]["response"]
    said = {"message": "No shard for [hidden]", "type": "server_error", "code": "[hidden]"}
    assert (response["status_code"], response["body"]) == (500, {"error": said | {"param": None}})
