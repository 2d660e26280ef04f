"""What was submitted is found again, whatever else was run meanwhile."""

import json
from pathlib import Path

import pytest

from tests.support.helpers import cli, column, has_batch_work, numbered, rows_of, write_jobs
from tests.support.repos import make_repo
from tests.support.wire import Say

CRON = ("jobs.jsonl", "--batch", "--no-wait", "--resume", "--reuse", "runs/jobs")


@pytest.fixture
def held(server):
    """The line for cron has left a batch of two jobs open."""
    write_jobs(numbered(2))
    server.is_holding = True
    cli("run", *CRON, expect=3)


def test_a_trial_run_does_not_hide_an_open_batch(server, held):
    cli("run", "jobs.jsonl", "--limit", 1)
    server.is_holding = False

    assert "warning" not in cli("run", *CRON).stderr

    assert server.sizes == [2]
    assert column(rows_of("runs/jobs.latest"), "status") == ["ok", "ok"]
    assert not any(map(has_batch_work, Path("runs/jobs").iterdir()))


def test_a_run_with_an_open_batch_is_merged_only_once_collected(server, held):
    merge = ("merge", "runs/jobs.latest", "-o", "all")

    assert "Collect each first" in cli(*merge, expect=2).stderr
    assert not Path("all").exists()

    server.is_holding = False
    cli("run", *CRON)
    cli(*merge)
    assert column(rows_of("all"), "status") == ["ok", "ok"]


def test_replies_that_a_finished_run_keeps_are_used_after_a_slip(server, held):
    server.is_holding = False
    cli("run", *CRON, "--system", "oops")

    cli("run", *CRON, "--forget", "system")
    cli("run", *CRON)

    assert len(list(Path("runs/jobs").iterdir())) == 1
    assert server.sizes == [2, 2]
    assert column(rows_of("runs/jobs.latest"), "status") == ["ok", "ok"]


def test_a_new_days_folder_does_not_submit_an_open_batch_again(server, batch):
    server.is_holding = True
    first = batch(["a", "b"], out="runs/2020-01-01", wait=False).path
    server.is_holding = False
    assert batch(["a", "b"], out="runs/{date}", wait=True).path == first
    assert server.sizes == [2]


def test_a_rerun_is_collected_by_a_plain_resume(server, batch):
    server.script = lambda request: Say(f"try {request.tries}")
    batch(["a", "b"])
    server.is_holding = True
    batch(["a", "b"], wait=False, rerun=True, only=["a"])
    server.is_holding = False

    said = cli("run", "jobs.jsonl", "-o", "out", "--batch", "--resume", "--wait").stderr

    assert "warning" not in said
    assert column(rows_of(), "output") == ["try 2", "try 1"]
    assert server.sizes == [2, 1]


def test_check_tells_what_is_submitted_and_shows_what_is_sent(server, held):
    write_jobs(numbered(3))

    said = cli("check", *CRON).stdout
    shown = json.loads(cli("check", *CRON, "--show", "j0").stdout)

    assert "1 of 3 jobs would run: 1 new\n2 jobs are already submitted" in said
    assert f"open batch {next(iter(server.batches))}: 2 request(s)" in said
    assert "keeping 0 rows" in said
    assert "messages" in shown
    assert not {"stream", "stream_options"} & set(shown)


def test_check_knows_a_submitted_job_that_has_moved(server, held):
    write_jobs([{"prompt": prompt} for prompt in ("new", "j0", "j1", "j1")])
    assert "2 of 4 jobs would run: 2 new\n2 jobs are already" in cli("check", *CRON).stdout


def test_a_reply_outlasts_a_set_up_that_fails_when_it_is_collected(server, batch, monkeypatch):
    repo = make_repo(Path("repo"), {"f": "x"})
    job = {"prompt": "a", "from_repo": "repo", "setup_command": "$SETUP", "check": "test -s f"}
    server.is_holding = True
    batch([job], wait=False, env="SETUP=true")
    assert not Path("out/artifacts/1").exists()
    server.is_holding = False
    monkeypatch.setenv("BATCHRUN_CACHE_DIR", str(repo.absolute().with_name("empty")))

    for _ in range(2):
        assert column(batch([job], env="SETUP=false").results(), "reason") == ["setup_error"]

    assert column(batch([job], env="SETUP=true").results(), "passed") == [True]
    assert server.sizes == [1]
    assert has_batch_work() == 0
