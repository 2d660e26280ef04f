"""What single servers do differently."""

import json

import pytest

from batchrun.llm.failures import retry_after_s
from tests.support.server import Raw, steps, tries
from tests.support.wire import Say, call


def stream(*deltas, finish="stop", **last):
    frames = [{"choices": [{"delta": delta}]} for delta in deltas]
    frames.append({"choices": [{"delta": {}, "finish_reason": finish}], **last})
    body = "".join(f": keep-alive\n\ndata: {json.dumps(frame)}\n\n" for frame in frames)
    return Raw(body=body.encode(), headers={"content-type": "text/event-stream"})


def fragment(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


A, B, READ = '{"path": "a"}', '{"path": "b"}', "read_file"


@pytest.mark.parametrize(
    "deltas",
    [
        [fragment(A, READ, id="1", index=0), fragment(B, READ, id="2", index=0)],
        [fragment(A, READ), fragment(B[:4], READ), fragment(B[4:])],
        [fragment({"path": "a"}, READ, index=0), fragment({"path": "b"}, READ, index=0)],
        [
            fragment(A[:4], READ, id="1", index=0),
            fragment(None, READ, id="2", index=1),
            fragment(A[4:], "", id="", index=0),
            fragment(B, READ, id="2"),
        ],
    ],
    ids=["one index", "no index or id", "objects", "interleaved"],
)
def test_fragments_become_the_right_calls(one, server, deltas):
    server.script = steps(stream(*deltas), Say("done"))
    one(files={"a": "A", "b": "B"})
    assert server.requests[1].results == ["A", "B"]
    assert len({made["id"] for made in server.requests[1].messages[1]["tool_calls"]}) == 2


def test_signatures_and_reasoning_are_echoed_as_they_came(one, server):
    signature = {"google": {"thought_signature": "s"}}
    server.script = steps(
        stream(
            {"reasoning": "why", "reasoning_details": [{"n": 1}]},
            {"reasoning_details": [{"n": 2}], **fragment("", "list_files", id="1")},
            {"tool_calls": [{"extra_content": signature}]},
        ),
        Say("done"),
    )
    one()
    echo = server.requests[1].messages[1]
    assert (echo["reasoning"], echo["reasoning_details"]) == ("why", [{"n": 1}, {"n": 2}])
    assert echo["tool_calls"][0]["extra_content"] == signature
    assert echo["tool_calls"][0]["function"]["arguments"] == "{}"


def error(status, **fields):
    return Raw(status, {"error": fields})


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (stream({"refusal": "no"}), "refused"),
        (stream({"reasoning": "only thought"}), "empty_answer"),
    ],
)
def test_each_ending_gets_its_reason_after_one_request(one, server, reply, reason):
    server.script = steps(reply)
    row = one({"retries": 0})
    assert (row["reason"], len(server.requests)) == (reason, 1)


def test_a_rate_limit_that_speaks_of_quota_is_waited_out(one, server):
    limited = error(
        429, message="You exceeded your current quota", details=[{"retryDelay": "0.3s"}]
    )
    server.script = tries(limited, Say("fine"))
    assert one({"retries": 0})["status"] == "ok"
    assert server.requests[1].at - server.requests[0].at >= 0.29


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry-after": value}, None) for value in ("-1", "inf", "nan", "soon")),
    ],
)
def test_retry_after(headers, seconds):
    assert retry_after_s(headers) == seconds


def test_ollama_never_cuts_a_prompt_silently(one, server):
    server.script = steps(Say("fine", tokens=(420, 5)))
    row = one(model="ollama:m", num_ctx=512, think=False, params={"top_k": 3, "keep_alive": "1h"})
    body = server.requests[0].body
    assert (body["truncate"], body["shift"], body["think"]) == (False, False, False)
    assert body["options"] == {"num_ctx": 512, "top_k": 3}
    assert body["keep_alive"] == "1h"
    assert "80% full" in row["warnings"][0]

    server.script = steps(Raw(400, {"error": "the input length exceeds the context length"}))
    assert "--num-ctx" in one(model="ollama:m")["error"]


def test_anthropic_caches_tool_loops_and_marks_errors(one, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    server.script = steps(call("read_file", path="absent"), Say("done"))
    one(model="anthropic:m")
    request = server.requests[1]
    assert (request.headers["x-api-key"], request.headers["anthropic-version"]) == (
        "key",
        "2023-06-01",
    )
    assert request.body["cache_control"] == {"type": "ephemeral"}
    assert [block["type"] for block in request.messages[1]["content"]] == ["tool_use"]
    assert request.messages[2]["content"][0]["is_error"] is True


def test_responses_stores_nothing_and_a_reply_at_the_cap_is_cut(one, server):
    server.script = steps(Say("so far", tokens=(10, 5)))
    assert one(model="openai-responses:m", max_tokens=5)["reason"] == "truncated"
    assert server.requests[0].body["store"] is False


def test_an_older_vllms_error_frame_keeps_its_message(one, server):
    frame = {"object": "error", "message": "top_k is too high", "code": 400}
    server.script = steps(Raw(body=f"data: {json.dumps(frame)}\n\ndata: [DONE]\n\n".encode()))
    row = one()
    assert row["reason"] == "bad_request"
    assert "top_k is too high" in row["error"]


@pytest.mark.parametrize(("thinking", "output"), [("hm", "  x = 1"), ("", "\n\n  x = 1")])
def test_the_gap_after_thinking_is_not_part_of_the_answer(one, server, thinking, output):
    server.script = steps(Say("\n\n  x = 1", thinking=thinking))
    assert one()["output"] == output
