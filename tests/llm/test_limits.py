"""No reply can hold the run, take its memory or go uncounted."""

import itertools
import json
import resource
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchrun.core.jsonshape import Shape
from batchrun.llm.reading import CUT_MARK, MAX_FAILED_CHARS
from tests.support import wire
from tests.support.helpers import (
    cli,
    column,
    manifest_of,
    numbered,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.server import RESET, Chunks, Raw, Unfinished, steps
from tests.support.wire import Say

MODELS = ["openai:m", "openai-responses:m", "anthropic:m", "ollama:m"]
CHAT = "/v1/chat/completions"
MB = 2**20
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on memory")


def event(finish=None, **delta):
    return wire.frame_bytes(CHAT, {"choices": [{"delta": delta, "finish_reason": finish}]})


def at_most(megabytes):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (megabytes * MB,) * 2)}


def then_pings(request, content_type):
    frames, whole = wire.BY_PATH[request.path](Say("fine"))
    pieces = [wire.frame_bytes(request.path, frame) for frame in frames]
    ping = b"\n" if request.path == "/api/chat" else b": ping\n\ndata: ping\n\n"
    if request.prompt == "whole":
        pieces, ping = [json.dumps(whole).encode()], b" "
    elif request.prompt == "done" and request.path == CHAT:
        pieces.append(b"data: [DONE]\n\n")
    return Chunks([*pieces, *[ping] * 3000], content_type, pause=0.02)


@pytest.mark.parametrize("content_type", ["text/event-stream", "application/json"])
def test_pings_after_the_end_do_not_hold_the_answer(run, server, content_type):
    server.script = lambda request: then_pings(request, content_type)
    jobs = [{"prompt": p, "model": m} for m in MODELS for p in ("done", "no done", "whole")]
    rows = list(run(jobs, timeout=30, concurrency=12).results())
    assert [(row["status"], row["output"], row["output_tokens"]) for row in rows] == [
        ("ok", "fine", 5)
    ] * len(jobs)
    assert max(column(rows, "duration_s")) < 30 and len(server.requests) == len(jobs)


def test_the_deadline_ends_the_wait_for_usage_and_spares_the_answer(one, server):
    server.script = steps(Chunks([event("stop", content="fine"), *[b":\n\n"] * 3000], pause=0.02))
    assert one(timeout=1.5)["status"] == "ok"


def test_text_after_an_end_marker_needs_the_stream_to_end_well(run, server):
    pieces = [event("stop", content="a"), event(content="b")]
    server.script = lambda request: Chunks(pieces, pause=0.05, then=request.prompt)
    rows = list(run(["end", RESET], retries=0).results())
    assert column(rows, "output") == ["ab", "ab"]
    assert column(rows, "reason") == [None, "server_error"]


def test_a_server_that_says_stop_in_every_chunk_is_heard_out(one, server):
    server.script = steps(Chunks([event("stop", content="a")] * 50, pause=0.05))
    assert one()["output"] == "a" * 50


def test_a_reply_may_hold_a_thousand_calls_and_no_more(run, server):
    def script(request):
        if request.results:
            return Say(str(len(request.results)))
        return Say(calls=[("absent", {"n": n}) for n in range(int(request.prompt))])

    server.script = script
    jobs = [{"prompt": p, "model": m} for m in MODELS for p in ("1000", "1001")]
    rows = list(run(jobs, max_tool_calls=5000).results())
    assert column(rows, "reason") == [None, "tool_limit"] * 4
    assert all("1,000 tool calls" in row["error"] and not row["tool_calls"] for row in rows[1::2])


def test_a_call_in_very_many_fragments_is_put_together(one, server):
    def piece(text):
        return event(tool_calls=[{"function": {"name": "list_files", "arguments": text}}])

    body = piece('{"a": [') + piece("{},") * 50_000 + piece("{}]}") + event("tool_calls")
    server.script = steps(Raw(body=body), Say("fine"))
    assert one()["tool_calls"] == 1
    (made,) = server.requests[1].messages[1]["tool_calls"]
    assert len(json.loads(made["function"]["arguments"])["a"]) == 50_001


@needs_linux
def test_endless_replies_are_bounded_in_memory_and_on_disk(server):
    piece = event(content="x" * 60_000)
    server.script = lambda request: Chunks(itertools.repeat(piece, 2000))
    cli("run", write_jobs(numbered(8)), "--out", "out", "-c", 8, expect=1, **at_most(450))
    for row in rows_of():
        assert "64 MiB" in row["error"] and row["output"] == "x" * MAX_FAILED_CHARS + CUT_MARK


def test_the_text_of_a_failed_reply_is_cut_in_rows_and_traces(run, server):
    long = Say("x" * MB, is_cut=True)
    server.script = lambda request: Unfinished(long) if request.prompt == "broken" else long
    done = run(["cut", "broken"], retries=1)
    for row in done.results():
        assert row["output"] == "x" * MAX_FAILED_CHARS + CUT_MARK
        assert row["output"] in [e.get("text") for e in read_lines(done.path / row["trace"])]
        assert (done.path / row["trace"]).stat().st_size < MB / 2


@needs_linux
def test_tiny_containers_cannot_fill_the_memory(server):
    many = "[]," * 5_000_000
    details = event(reasoning_details=[{"data": [[]] * 20_000}])
    hidden = json.dumps(json.dumps({"a": [[]] * 50_000}))
    bodies = {
        "frame": b'{"choices": [%s[]]}' % many.encode(),
        "arguments": event("stop", function_call={"name": "f", "arguments": f'{{"a":[{many}0]}}'}),
        "hidden": event(
            "stop", tool_calls=[{"name": f"f{n}", "arguments": hidden} for n in range(99)]
        ),
        "many frames": details * 200,
        "text": event("stop", content=many),
    }
    server.script = lambda request: Raw(body=bodies[request.prompt])
    jobs = [*bodies, {"prompt": "text", "schema": {"type": "array"}, "max_steps": 1}]
    cli("run", write_jobs(jobs), "--out", "out", expect=1, **at_most(450))
    *refused, as_text, as_data = rows_of()
    assert all("1,000,000 JSON values" in row["error"] for row in [*refused, as_data])
    assert as_text["output"] == many


@needs_linux
@pytest.mark.parametrize("megabytes", [600, 150])
def test_large_replies_are_kept_or_the_run_stops_for_memory_and_resumes(server, start, megabytes):
    text = "x" * 20_000_000
    reply = Raw(body=json.dumps(wire.chat(Say(text))[1]).encode())
    server.script = lambda request: reply
    arguments = ["run", write_jobs(numbered(8)), "--out", "out", "-c", 8]
    process = start(*arguments, **at_most(megabytes))
    said = process.communicate(timeout=120)[1]
    if megabytes < 600:
        assert process.returncode == 3 and "memory" in said and "bug" not in said, said
        cli(*arguments, "--resume")
    else:
        assert process.returncode == 0, said
    assert [row["output"] == text for row in rows_of()] == [True] * 8


def test_a_signal_is_heard_in_a_flood(server, start):
    flood = event(content="x") * 1000
    server.script = lambda request: Chunks(itertools.repeat(flood, 2000))
    process = start("run", write_jobs(numbered(8)), "--out", "out")
    wait_until(lambda: len(server.requests) == 8)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 128 + signal.SIGTERM
    assert column(rows_of(), "status") == ["pending"] * 8


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize("model", MODELS)
def test_replies_that_break_count_by_size_against_the_budget(server, model, stream):
    server.script = steps(Unfinished(Say("word " * 2000)))
    options = ["-m", model, stream, "-c", 1, "--retries", 0, "--budget-tokens", 4000]
    cli("run", write_jobs(numbered(5)), "--out", "out", *options, expect=3)
    assert len(server.requests) + len(server.controls) == 2
    assert 5000 <= manifest_of()["spent"]["tokens"] < 9000


def values(value):
    if not isinstance(value, (list, dict)):
        return 0
    return max(len(value), 1) + sum(map(values, value.values() if type(value) is dict else value))


TRICKY = st.text('"\\[]{},a', max_size=6)


@given(
    st.lists(
        st.recursive(TRICKY, lambda v: st.lists(v) | st.dictionaries(TRICKY, v), max_leaves=8),
        max_size=4,
    ),
    st.integers(1, 9),
)
def test_json_is_measured_without_parsing_however_it_is_split(value, step):
    text, shape = json.dumps(value), Shape()
    for at in range(0, len(text), step):
        assert not shape.is_closed
        shape.feed(text[at : at + step])
    assert shape.is_closed and shape.values == values(value)
