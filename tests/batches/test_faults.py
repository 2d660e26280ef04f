"""A vendor that loses replies, refuses, or sends something else."""

import time
from pathlib import Path

import pytest

from batchrun.llm.batches.client import SETTLE_S
from tests.support.batch_server import Batch, error
from tests.support.helpers import column, manifest_of, numbered, rows_of
from tests.support.server import RESET, Raw
from tests.support.wire import Say


def once(wanted, fault):
    """For `before` or `after`: *fault* in place of the first call to a route."""
    faults = [fault]
    return lambda route, reply=None: faults.pop() if route == wanted and faults else reply


def crowd(server, count, size):
    """Add someone else's batches, of Anthropic's kind."""
    entries = [(f"x{n}", {"messages": [{"role": "user", "content": "x"}]}) for n in range(size)]
    for _ in range(count):
        id = f"msgbatch_other{len(server.batches)}"
        server.batches[id] = Batch(id, "/v1/messages", entries, 0)


def all_ok(run):
    return set(column(run.results(), "status")) == {"ok"}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("fault", [RESET, error(502, "Bad gateway."), Raw(body=b"<html>")])
def test_a_submission_in_doubt_is_made_once(server, vendor, batch, when, fault):
    setattr(server, when, once("create", fault))

    assert all_ok(batch(["a", "b"]))
    assert (server.sizes, server.files) == ([2], {})


def test_a_batch_that_is_listed_late_is_waited_for(server, vendor, batch, monkeypatch):
    monkeypatch.setattr("batchrun.llm.batches.client.SETTLE_S", 60)
    hidden = {}

    def hide(route, reply):
        if route == "create":
            hidden.update([server.batches.popitem()])
            return RESET
        if route == "list_batches" and hidden and len(server.calls) > 4:
            server.batches.update(hidden)
        return reply

    server.after = hide

    assert all_ok(batch(["a"], wait=False))
    assert [route for route, _ in server.calls].count("create") == 1


def test_a_file_whose_reply_was_lost_is_deleted_and_no_other(server, batch):
    theirs = {f"file-x{n}": ("theirs.jsonl", "batch", b"") for n in range(5)}

    def lose(route, reply):
        if route == "upload" and len(server.files) == 1:
            server.files.update(theirs)
            return RESET
        return reply

    server.after = lose

    assert all_ok(batch(["a"]))
    assert server.files == theirs


@pytest.mark.parametrize("when", ["before", "after"])
def test_others_batches_of_the_same_size_are_not_taken_or_cancelled(server, batch, when):
    crowd(server, 1, 2)
    lose = once("create", RESET)

    def lose_in_a_crowd(route, reply=None):
        if (reply := lose(route, reply)) == RESET:
            crowd(server, 3, 2)
            crowd(server, 2, 1)
        return reply

    setattr(server, when, lose_in_a_crowd)
    server.is_holding = True
    options = {"model": "anthropic:m", "wait": False}

    batch(["a", "b"], **options)
    batch(["a", "b"], cancel=True, **options)
    assert {each.state for each in server.batches.values()} == {"in_progress"}

    server.is_holding = False
    assert column(batch(["a", "b"], **options).results(), "output") == ["echo: a", "echo: b"]
    assert [prompt for prompt in server.paid if prompt != "x"] == ["a", "b"]
    assert server.batches["msgbatch_other0"].state == "in_progress"


@pytest.mark.parametrize("route", ["create", "poll", "results"])
def test_a_busy_vendor_is_waited_for(server, vendor, batch, route):
    server.before = once(route, error(429, "Slow down.", "rate_limit_error"))

    assert all_ok(batch(["a"]))
    assert server.sizes == [1]


@pytest.mark.parametrize("kept", [0, 1, 1.5])
def test_results_that_arrive_in_part_are_fetched_again(server, vendor, batch, kept):
    cuts = [kept]

    def cut(route, reply):
        if route == "results" and cuts:
            return Raw(body=reply.body[: int(cuts.pop() * (reply.body.index(b"\n") + 1))])
        return reply

    server.after = cut

    assert all_ok(batch(numbered(3)))
    assert (server.sizes, manifest_of()["spent"]["tokens"]) == ([3], 45)


def test_doubled_and_foreign_results_are_passed_over(server, vendor, batch):
    def double(route, reply):
        if route != "results":
            return reply
        return Raw(body=reply.body.replace(b'"custom_id": "', b'"custom_id": "x') + reply.body * 2)

    server.after = double

    assert all_ok(batch(["a"]))
    assert manifest_of()["spent"]["tokens"] == 15


def test_the_key_does_not_follow_a_results_url_or_a_redirect(server, other, batch, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-key")
    server.results_host = other.url
    server.before = once("results", Raw(302, headers={"location": f"{other.url}/results"}))

    batch(["a"], model="anthropic:m")

    assert all_ok(batch(["a"], model="anthropic:m"))
    assert {headers["x-api-key"] for _, headers in server.calls} == {"secret-key"}
    assert not other.connections


def test_a_key_that_a_result_quotes_is_not_kept(server, batch, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-key")
    server.script = lambda request: error(401, "Incorrect API key: secret-key")

    batch(["a"])

    assert b"Incorrect API key: [hidden]" in Path("out/ledger.sqlite").read_bytes()
    assert not any(b"secret-key" in f.read_bytes() for f in Path("out").iterdir() if f.is_file())


@pytest.mark.parametrize(
    ("fault", "reason", "words"),
    [
        (error(401, "Bad key."), "auth", "refused the key"),
        (error(404, "Not found."), "unsupported", "has no batch API"),
        (error(400, "Wrong."), "unsupported", "refused the batch. HTTP 400: Wrong."),
        (error(400, "No.", code="billing_hard_limit_reached"), "quota", "out of credit"),
        (error(500, "Oops."), "server_down", "is not serving batches"),
    ],
)
def test_a_refused_submission_stops_the_run(server, vendor, batch, fault, reason, words):
    server.before = lambda route: fault if route == "create" else None

    batch(["a"], retries=1)

    assert column(rows_of(), "reason") == [reason]
    assert words in manifest_of()["stop_message"]
    assert not server.files
    server.before = lambda route: None
    assert all_ok(batch(["a"]))


def test_a_server_that_is_down_stops_the_run(server, vendor, batch):
    server.stop()
    batch(["a"], outage_timeout=0.2)
    assert manifest_of()["stop_reason"] == "server_down"

    server.start()
    assert all_ok(batch(["a"]))


def test_a_vendor_that_never_replies_to_a_submission_is_given_up_on(server, batch):
    server.after = lambda route, reply: server.stopped.wait(30 * (route == "create")) or reply

    assert all_ok(batch(["a"], stall_timeout=1))
    assert server.sizes == [1]


@pytest.mark.parametrize(
    ("fault", "reason", "statuses"),
    [
        (error(404, "model: m not found", "not_found_error"), "unknown_model", ["pending"] * 2),
        (error(402, "No credit.", "billing_error"), "quota", ["ok", "pending"]),
    ],
)
def test_errors_that_are_no_jobs_fault_stop_the_run(server, vendor, batch, fault, reason, statuses):
    script = server.script
    server.script = lambda r: Say("ok") if (r.prompt, reason) == ("a", "quota") else fault

    assert column(batch(["a", "b"]).results(), "status") == statuses
    assert (manifest_of()["stop_reason"], server.sizes) == (reason, [2])

    server.script = script
    assert all_ok(batch(["a", "b"], retries=0))
    assert server.sizes == [2, statuses.count("pending")]


def test_a_line_that_fails_validation_fails_only_its_job(server, batch):
    errors = [[{"code": "invalid_request", "message": "Bad line.", "line": 2}]]
    server.validate = lambda batch: errors and errors.pop()

    assert column(batch(numbered(3), retries=0).results(), "reason") == [None, "bad_request", None]
    assert server.paid == ["j0", "j2"]


def test_a_batch_that_fails_validation_stops_the_run(server, batch):
    server.validate = lambda batch: [{"code": "odd", "message": "Not today."}]

    assert column(batch(["a"]).results(), "reason") == ["unsupported"]
    assert "was rejected: Not today." in manifest_of()["stop_message"]
    assert not server.files


@pytest.mark.parametrize(("room", "reason"), [(3, None), (0, "rate_limited")])
def test_a_full_queue_makes_batches_smaller(server, batch, room, reason):
    full = [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}]
    server.validate = lambda batch: len(batch.entries) > room and full

    assert column(batch(numbered(8), retries=0).results(), "reason") == [reason] * 8
    assert server.sizes == [8, 4, 2, *([2, 2, 2] if room else [1])]


@pytest.mark.parametrize(
    "fault",
    [
        error(400, "Cannot find file file-1, or project p does not have access to it."),
        error(400, "The file file-1 is in status pending."),
        error(404, "No such File object: file-1"),
    ],
)
def test_a_file_that_is_not_there_yet_is_waited_for(server, batch, fault):
    server.before = once("create", fault)

    assert all_ok(batch(["a"], retries=0))
    assert [route for route, _ in server.calls].count("upload") == 1


@pytest.mark.parametrize("status", [400, 429])
def test_a_queue_that_is_full_at_once_makes_batches_smaller_too(server, batch, status):
    server.before = once("create", error(status, "Too many.", code="token_limit_exceeded"))

    assert all_ok(batch(numbered(8), retries=0))
    assert (server.sizes, server.files) == ([4, 4], {})


def test_a_batch_in_doubt_is_not_sent_again_for_minutes(server, vendor, batch, monkeypatch):
    monkeypatch.setattr("batchrun.llm.batches.client.SETTLE_S", SETTLE_S)
    monkeypatch.setattr("batchrun.runner.rounds._LONGEST_LOOK_S", 0)
    hidden = {}
    server.after = lambda route, reply: (
        hidden.update([server.batches.popitem()]) or RESET if route == "create" else reply
    )
    batch(["a"], wait=False)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 240)
    assert column(batch(["a"], wait=False).results(), "reason") == ["batch_open"]

    server.batches.update(hidden)
    assert all_ok(batch(["a"], wait=True)) and server.paid == ["a"]


def test_cancelling_for_some_jobs_leaves_none_waiting_for_the_batch(server, vendor, batch):
    server.is_holding = True
    batch(numbered(3), wait=False)

    assert (
        column(batch(numbered(3), cancel=True, limit=1).results(), "reason") == ["interrupted"] * 3
    )
