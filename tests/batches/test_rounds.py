"""A run by batch gives what a live run gives."""

import base64
import gc
import json
from pathlib import Path

import pytest

from batchrun.llm.batches import client
from batchrun.llm.job_model import JobModel
from tests.support.batch_server import EXPIRE, VANISH, error
from tests.support.helpers import (
    cli,
    column,
    has_batch_work,
    manifest_of,
    numbered,
    rows_of,
    write_jobs,
)
from tests.support.server import tries
from tests.support.wire import Say, call

SCHEMA = {"type": "object", "required": ["n"]}
VARYING = ("run_id", "started_at", "duration_s", "cost_usd", "at", "wait_s", "turn", "used_s")
VARYING += ("cache_saved_usd",)


def steady(record):
    if "body" in record:
        record["body"].pop("stream", None)
    return {name: value for name, value in record.items() if name not in VARYING}


def varied(request):
    is_first = len(request.messages) <= 1 + (request.messages[0]["role"] == "system")
    return {
        "restored": Say("no" if is_first else '{"n": 1}'),
        "hopeless": Say("no"),
        "cut": Say("a sta", is_cut=True),
        "long": error(400, "The prompt is too long."),
        "odd": Say("\u2028 \ud83d \x00 é", cached=4, thinking="hm"),
    }.get(request.prompt, Say(f"echo: {request.prompt}"))


@pytest.mark.parametrize("model", ["openai:m", "openai-responses:m", "anthropic:m"])
def test_rows_and_traces_are_those_of_a_live_run_at_half_the_price(server, run, model):
    server.script = varied
    jobs = [
        *({"id": id, "prompt": id, "schema": SCHEMA} for id in ("restored", "hopeless")),
        {"id": "right", "prompt": "right", "expect": "echo"},
        {"id": "wrong", "prompt": "wrong", "expect": "other"},
        {"id": "bad", "prompt": "bad", "max_steps": 0},
        *("cut", "long", "odd"),
    ]
    options = {"model": model, "price": "2,10,1", "stream": False, "skip_invalid": True}
    live = run(jobs, **options)
    asked = sorted(json.dumps(steady({"body": r.body}), sort_keys=True) for r in server.requests)
    server.requests.clear()

    batched = run(jobs, batch=True, **options)

    assert not server.requests
    assert sorted(json.dumps({"body": r.body}, sort_keys=True) for r in server.batched) == asked
    assert server.sizes == [7, 2, 1]
    for ours, theirs in zip(batched.results(), live.results(), strict=True):
        assert steady(ours) == steady(theirs)
        for money in ("cost_usd", "cache_saved_usd"):
            assert 2 * (ours[money] or 0) == pytest.approx(theirs[money] or 0)
        traces = [list(map(steady, each.trace(ours["id"]))) for each in (batched, live)]
        for event in (event for trace in traces for event in trace if "usage" in event):
            event["usage"] = steady(event["usage"])
        assert traces[0] == traces[1]
    spent, live_spent = (manifest_of(each.path)["spent"] for each in (batched, live))
    assert spent == {"tokens": live_spent["tokens"], "usd": pytest.approx(live_spent["usd"] / 2)}
    assert not server.files
    assert has_batch_work(batched.path) == 0


def test_samples_twins_and_follow_ups_each_have_their_own_requests(server, batch):
    server.script = lambda request: Say(str(len(server.batched)))
    jobs = [{"prompt": "same"}, {"prompt": "same"}, {"prompt": "chat", "follow_ups": ["more"]}]

    rows = list(batch(jobs, samples=2).results())

    assert server.sizes == [6, 2]
    assert len(set(column(rows, "output"))) == 6


def test_requests_that_did_not_run_or_met_a_server_error_go_again(server, vendor, batch):
    failure = error(500, "Oops.", "api_error")
    firsts = {"expired": EXPIRE, "missing": VANISH, "error": failure, "fine": Say("ok")}
    server.script = lambda r: (
        EXPIRE if r.prompt == "never" else tries(firsts[r.prompt], Say("ok"))(r)
    )

    rows = list(batch([*firsts, "never"], retries=2).results())

    assert server.sizes == [5, 4, 1]
    assert column(rows, "retries") == [1, 1, 1, 0, 2]
    assert column(rows, "reason") == [None] * 4 + ["server_error"]

    server.script = lambda request: Say("at last")
    assert column(batch([*firsts, "never"]).results(), "output") == ["ok"] * 4 + ["at last"]
    assert server.sizes[3:] == [1]


def test_another_attempt_is_asked_anew(server, batch):
    server.script = tries(Say("no"), Say('{"n": 1}'))

    (row,) = batch([{"prompt": "a", "schema": SCHEMA}], attempts=2, max_steps=1).results()

    assert (row["data"], row["attempts"], row["input_tokens"]) == ({"n": 1}, 2, 20)


def test_a_refusal_is_met_with_a_concession_that_costs_no_other_job_its_reply(server, batch):
    refusal = error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
    server.script = lambda r: refusal if r.prompt == "a" and "max_tokens" in r.body else Say("{}")
    jobs = ["a", {"prompt": "b", "follow_ups": ["more"]}]

    assert column(batch(jobs, concurrency=1, max_tokens=99).results(), "status") == ["ok", "ok"]
    assert server.sizes == [2, 2]


def test_the_judge_is_asked_live_at_the_full_price(server, batch):
    server.script = lambda request: Say('{"reason": "yes", "passed": true}')

    (row,) = batch(["a"], expect_rubric="good", judge_model="openai:m", price="2,4").results()

    assert (row["passed"], len(server.batched), len(server.requests)) == (True, 1, 1)
    assert manifest_of()["spent"]["usd"] == pytest.approx(20e-6 + 40e-6)


def test_a_listed_price_is_halved_once(server, run):
    live, batched = (run(["a"], model="openai:gpt-4o-mini", batch=flag) for flag in (False, True))

    assert 2 * next(batched.results())["cost_usd"] == next(live.results())["cost_usd"] > 0


def test_vendors_request_lines_go_as_they_are_in_a_batch_for_each_kind(server, batch):
    server.script = lambda request: call("look", at="it")
    asked = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 7}
    tools = [{"type": "function", "function": {"name": "look"}}]
    jobs = [
        {"custom_id": "a/1", "url": "/v1/chat/completions", "body": asked | {"tools": tools}},
        {"custom_id": "b", "url": "/v1/responses", "body": {"model": "m", "input": "b"}},
        {"id": "c", "prompt": "c", "model": "anthropic:m", "max_steps": 1},
        {"id": "d", "prompt": "d", "model": "openai:n", "max_steps": 1},
    ]

    rows = list(batch(jobs).results())

    assert server.sizes == [1] * 4
    assert asked | {"tools": tools} in [request.body for request in server.batched]
    assert [(row["status"], row["tool_calls"]) for row in rows[:2]] == [("ok", 1)] * 2


def test_an_attachment_is_submitted_whole_and_traced_by_reference(server, vendor, batch):
    server.script = lambda request: Say("read")
    Path("a.pdf").write_bytes(content := b"%PDF-1.4 a page")

    done = batch([{"id": "a", "prompt": "a", "attach": "a.pdf"}])

    assert base64.b64encode(content) in server.batched[0].data
    assert base64.b64encode(content).decode() not in json.dumps(done.trace("a"))


def test_batches_are_split_by_count_and_by_size(server, vendor, batch, monkeypatch):
    monkeypatch.setattr(client.VENDORS[vendor], "most_requests", 4)
    monkeypatch.setattr(client.VENDORS[vendor], "most_bytes", 700_000)
    jobs = [
        *numbered(5),
        *({"prompt": letter * 300_000} for letter in "abc"),
        {"prompt": "z" * 10**6},
    ]

    rows = list(batch(jobs).results())

    assert server.sizes == [4, 3, 1]
    assert column(rows, "reason") == [None] * 8 + ["bad_request"]
    assert "does not fit in a batch" in rows[-1]["error"]


@pytest.mark.parametrize("command", ["run", "check"])
def test_jobs_that_cannot_go_are_named_before_anything_is_sent(server, monkeypatch, command):
    monkeypatch.delenv("BATCHRUN_TOOLS")
    local = {"id": "near", "prompt": "a", "model": "ollama:m"}
    write_jobs([{"prompt": "fit", "tools": []}, *numbered(7), local])

    said = cli(command, "jobs.jsonl", "--batch", expect=2).stderr

    assert "'j0', 'j1', 'j2', 'j3', 'j4' and 2 more" in said
    assert "--tools none" in said
    assert "'near': the server of ollama:m has no batch API" in said
    assert not server.calls
    assert not Path("runs").exists()


def test_a_job_that_is_put_off_leaves_no_files(server, batch):
    server.is_holding = True
    job = {"id": "a", "prompt": "a", "files": {"f": "x"}, "outputs": ["f"]}

    batch([job], wait=False, keep_workspace="failed")
    assert not list(Path("out").glob("*/a*"))

    server.is_holding = False
    assert column(batch([job]).results(), "artifacts") == [["artifacts/a/f"]]


def test_no_job_waits_for_a_garbage_collection(server, batch):
    gc.collect()
    gc.disable()
    try:
        batch([{"id": "held", "prompt": "a", "follow_ups": ["b"]}])
        assert not [each for each in gc.get_objects() if isinstance(each, JobModel)]
    finally:
        gc.enable()


def test_a_budget_is_checked_before_submitting(server, vendor, batch):
    server.script = lambda request: Say("x", tokens=(20, 100))
    options, said = {"max_tokens": 100, "concurrency": 1}, []

    batch(numbered(20), budget_usd=0, price="1,1", **options)
    assert (manifest_of()["stop_reason"], server.calls) == ("budget", [])

    batch(numbered(20), budget_tokens=1000, forget="budget_usd", progress=said.append, **options)
    assert server.sizes == [8, 1]
    assert manifest_of()["stop_reason"] == "budget"
    assert column(rows_of(), "status") == ["ok"] * 9 + ["pending"] * 11
    assert any("12 request(s) wait for a later batch" in line for line in said)

    batch(numbered(20), budget_tokens=10_000, **options)
    assert server.sizes == [8, 1, 11]
    assert manifest_of()["spent"]["tokens"] == 20 * 120


def test_open_batches_count_against_the_budget(server, batch):
    server.is_holding = True
    options = {"max_tokens": 100, "concurrency": 1, "budget_tokens": 1000, "wait": False}

    for _ in range(2):
        batch(numbered(20), **options)

    assert server.sizes == [8]
