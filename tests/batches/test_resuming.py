"""Leaving a batch with the vendor, and coming back for it."""

import itertools
import re
import shlex
import signal
import time
from pathlib import Path

import pytest

from tests.support.batch_server import error
from tests.support.deadline import count_deadline_from
from tests.support.helpers import (
    ROOT,
    cli,
    column,
    has_batch_work,
    manifest_of,
    numbered,
    on_terminal,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.wire import Say

COMMAND = ("run", "jobs.jsonl", "--out", "out", "--batch")


@pytest.fixture
def submit(server, batch):
    """Leave a batch of these jobs open. It ends when it is next polled."""

    def submit_jobs(jobs, **options):
        server.is_holding = True
        batch(jobs, wait=False, **options)
        server.is_holding = False
        assert manifest_of()["stop_reason"] == "batch_open"
        return list(server.batches.values())[-1]

    return submit_jobs


def test_the_line_for_cron_submits_collects_and_then_asks_only_what_is_new(server):
    page = (ROOT / "docs/reference/batches.md").read_text()
    line = shlex.split(re.search(r"^batchrun (.*--no-wait.*)", page, re.MULTILINE)[1])
    write_jobs(numbered(3))
    server.is_holding = True

    for _ in range(2):
        said = cli(*line, expect=3).stderr
        assert "Stopped (batch_open)" in said
        assert f"3 request(s) stay with the vendor, in {next(iter(server.batches))}." in said
    assert column(rows_of("runs/jobs.latest"), "reason") == ["batch_open"] * 3
    server.is_holding = False
    cli(*line)
    write_jobs(numbered(4))
    cli(*line)

    assert server.sizes == [3, 1]
    assert column(rows_of("runs/jobs.latest"), "status") == ["ok"] * 4


def test_a_resume_without_the_flag_collects_and_asks_only_the_rest_live(
    server, vendor, submit, run
):
    server.script = lambda request: Say(f"{request.prompt} {len(request.messages)}")
    jobs = ["a", {"prompt": "b", "follow_ups": ["more"]}]
    submit(jobs, price="2,4")

    rows = list(run([*jobs, "c"], out="out", resume=True, batch=False).results())

    assert column(rows, "output") == ["a 1", "b 3", "c 1"]
    assert (server.paid, sorted(server.prompts)) == (["a", "b"], ["b", "c"])
    assert column(rows, "cost_usd") == pytest.approx([20e-6, 60e-6, 40e-6])
    assert manifest_of()["spent"]["usd"] == pytest.approx(120e-6)


def test_cancelling_keeps_what_is_done(server, vendor, submit):
    server.work(submit(numbered(4)), 2)
    server.is_holding = True

    said = cli(*COMMAND, "--cancel", "--retries", 0, expect=3).stderr

    assert column(rows_of(), "status") == ["ok", "ok", "pending", "pending"]
    assert (server.sizes, server.files) == ([4], {})
    assert "--cancel" not in said.partition("Resume with:")[2]
    cli("resume", "out", "--no-batch")
    assert sorted(server.prompts) == ["j2", "j3"]


def test_cancelling_needs_the_flag_and_a_run(server):
    write_jobs(["a"])

    assert "Pass --batch" in cli("run", "jobs.jsonl", "--cancel", expect=2).stderr
    assert "no unfinished run" in cli(*COMMAND, "--cancel", expect=2).stderr
    assert not Path("out").exists()


def test_a_deadline_lets_a_submission_end(server, vendor, batch, monkeypatch):
    server.is_holding = True
    has_passed = count_deadline_from(monkeypatch, lambda: server.calls)
    server.before = lambda route: has_passed.wait(30) and time.sleep(0.1)

    batch(["a"], deadline=0.01)

    assert [route for route, _ in server.calls][1:] == ["create"]
    assert manifest_of()["stop_reason"] == "deadline"
    assert next(iter(server.batches)) in manifest_of()["stop_message"]


def test_a_signal_cuts_a_submission_short_and_it_is_found_again(server, start, batch):
    server.after = lambda route, reply: server.stopped.wait(30 * (route == "create")) or reply
    write_jobs(["a"])
    process = start(*COMMAND)
    wait_until(lambda: server.batches)

    process.send_signal(signal.SIGTERM)

    assert process.wait(15) == 128 + signal.SIGTERM
    assert column(batch(["a"]).results(), "status") == ["ok"]
    assert server.sizes == [1]


def test_replies_of_edited_and_deselected_jobs_are_counted_and_kept(server, submit, batch):
    submit(["a", "b", "c"])
    said = []

    batch(["a", {"id": "b", "prompt": "edited"}, "c"], only=["a", "b"], progress=said.append)
    assert any("2 submitted request(s) are of jobs that were since edited" in s for s in said)
    assert rows_of()[1]["output"] == "echo: edited"
    assert manifest_of()["spent"]["tokens"] == 4 * 15

    assert column(batch(["a", "b", "c"]).results(), "output") == ["echo: a", "echo: b", "echo: c"]
    assert server.paid == ["a", "b", "c", "edited"]
    assert manifest_of()["spent"]["tokens"] == 4 * 15
    assert has_batch_work() == 0


def test_a_reply_goes_to_one_twin_though_the_lines_move(server, submit, batch):
    serials, failure = itertools.count(), error(500, "Oops.")
    server.script = lambda r: (
        failure if (r.prompt, r.tries) == ("x", 1) else Say(str(next(serials)))
    )
    jobs = [{"prompt": "twin"}, {"prompt": "twin"}, {"prompt": "x"}]
    submit(jobs)
    batch(jobs, only=["1", "3"], retries=0)

    rows = list(batch([{"prompt": "new"}, *jobs], retries=0).results())

    assert sorted(column(rows, "output")) == ["0", "1", "2", "3"]
    assert has_batch_work() == 0


def test_a_raised_cap_repeats_only_what_the_old_one_cut(server, submit, batch):
    server.script = lambda r: Say("text", is_cut=r.prompt == "long" and r.body["max_tokens"] < 99)
    submit(["short", "long"], max_tokens=5)

    assert column(batch(["short", "long"], max_tokens=99).results(), "status") == ["ok", "ok"]
    assert server.paid == ["long", "long", "short"]


def test_a_retry_of_failed_jobs_is_collected_by_a_plain_resume(server, submit, batch):
    server.script = lambda request: error(400, "No.") if request.tries == 1 else Say("yes")
    assert column(batch(["a"]).results(), "reason") == ["bad_request"]
    submit(["a"], retry_failed=True)

    assert column(batch(["a"]).results(), "output") == ["yes"]
    assert server.sizes == [1, 1]


def test_another_address_is_refused_while_a_batch_is_open(server, other, submit):
    submit(["a"])

    said = cli("run", "jobs.jsonl", "-o", "out", "--resume", "--base-url", other.url, expect=2)

    assert f"to {server.url}, which no selected job uses now" in said.stderr
    assert not other.requests


def test_a_batch_that_the_vendor_does_not_know_can_be_given_up(server, vendor, submit, batch):
    submit(["a"])
    server.batches.clear()

    batch(["a"])
    assert "give it up with --batch --cancel" in manifest_of()["stop_message"]
    assert not server.batches

    batch(["a"], cancel=True)
    assert column(batch(["a"]).results(), "status") == ["ok"]


def test_a_damaged_ledger_is_named(server, submit):
    submit(["a"])
    Path("out/ledger.sqlite").write_text("not a database" * 100)

    assert "ledger.sqlite is damaged" in cli(*COMMAND, "--resume", expect=2).stderr
    assert server.sizes == [1]


def test_the_bar_shows_the_vendors_counts(server, submit):
    server.work(submit(numbered(5)), 2)
    server.is_holding = True
    polls = []

    def end_after_four(route):
        polls.append(route)
        server.is_holding = len(polls) < 4

    server.before = end_after_four

    assert "Batch in_progress: 2 of 5 done, 0 failed" in on_terminal(*COMMAND, "--resume")
