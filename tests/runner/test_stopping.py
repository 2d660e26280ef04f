import json
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.deadline import count_deadline_from
from tests.support.helpers import (
    COMMAND,
    cli,
    column,
    manifest_of,
    missing,
    numbered,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.server import STALL, Raw, steps
from tests.support.wire import Say, call


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_every_row_and_a_command_that_resumes(server, start, number):
    server.script = lambda r: (
        Say("fine") if r.prompt == "j0" else steps(call("list_files"), STALL)(r)
    )
    runner = start("run", write_jobs(numbered(6)), "-c", 2, "--env=A=secret", "--system", "a b")
    wait_until(lambda: len(server.requests) == 5)
    runner.send_signal(number)
    _, said = runner.communicate(timeout=20)
    rows = rows_of("runs/jobs.latest")
    assert runner.returncode == 128 + number
    assert column(rows, "reason") == [None] + ["interrupted"] * 5
    assert column(rows, "input_tokens") == [10, 10, 10, None, None, None]
    assert manifest_of("runs/jobs.latest")["state"] == "stopped"
    assert "secret" not in said

    server.script = steps(Say("fine"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A", "secret")
        cli(*shlex.split(said.partition("Resume with: batchrun ")[2]))
    assert column(rows_of("runs/jobs.latest"), "status") == ["ok"] * 6
    assert server.prompts.count("j0") == 1
    assert len(list(Path("runs/jobs").iterdir())) == 1


def test_the_deadline_also_cuts_the_wait_for_standard_input(server, start):
    runner = start("run", "-", "--deadline", 0.5, stdin=subprocess.PIPE)
    assert runner.wait(timeout=20) == 3


@pytest.mark.parametrize(
    "wait", [STALL, Raw(429, headers={"retry-after": 600})], ids=["reply", "pause"]
)
def test_the_deadline_cuts_every_wait(run, server, monkeypatch, wait):
    server.script = steps(wait)
    count_deadline_from(monkeypatch, lambda: server.requests)
    assert column(run(["a"], deadline="200ms").results(), "reason") == ["deadline"]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Raw(401, {"error": "bad key"}), "auth"),
        (Raw(429, {"error": {"code": "insufficient_quota"}}), "quota"),
        (Raw(404, {"error": "model 'm' not found"}), "unknown_model"),
        (Raw(400, {"error": "m does not support tools"}), "unsupported"),
    ],
)
def test_a_fault_of_the_whole_run_costs_few_requests_and_one_message(server, reply, reason):
    server.script = steps(reply)
    done = cli("run", write_jobs(numbered(1000)), "-o", "out", "-c", 8, expect=3)
    assert len(server.requests) <= 8
    assert column(rows_of(), "reason") == [reason] * 1000
    assert done.stderr.count("HTTP") == 1
    assert manifest_of()["stop_reason"] == reason


@pytest.mark.parametrize(("name", "unit"), [("budget_tokens", 15), ("budget_usd", 0.5)])
def test_a_budget_holds_over_the_folders_life(run, server, name, unit):
    options = {"out": "out", "resume": True, "concurrency": 1, "price": "0,100000"}
    for replies in (3, 3, 5):
        summary = run(numbered(9), **options, **{name: replies * unit}).summary
        assert (summary["stop_reason"], summary["ok"]) == ("budget", replies)
        assert len(server.requests) == replies
    run(numbered(9), system="edited", **options, **{name: 5 * unit})
    assert len(server.requests) == 5


def test_a_killed_runs_spending_still_counts(server, start):
    server.script = steps(call("list_files"), STALL)
    runner = start("run", write_jobs(["a"]), "-o", "out")
    wait_until(lambda: len(server.requests) == 2)
    wait_until(lambda: json.loads(cli("summary", "out", "--json").stdout)["spent"]["tokens"])
    runner.kill()
    runner.wait()
    cli("run", "jobs.jsonl", "-o", "out", "--resume", "--budget-tokens", 15, expect=3)
    assert len(server.requests) == 2


def test_a_budget_holds_where_the_server_reports_no_counts(run, server):
    reply = {"choices": [{"message": {"content": "fine"}, "finish_reason": "stop"}]}
    server.script = steps(Raw(body=reply))
    summary = run(numbered(50), budget_tokens=1000, concurrency=1).summary
    assert (summary["stop_reason"], summary["input_tokens"]) == ("budget", None)


def on_a_small_disk(script):
    """Run a shell script with a 2 MB file system at disk/, in a mount namespace of its own."""
    Path("disk").mkdir()
    prefix = ["unshare", "--map-root-user", "--mount", "bash", "-c"]
    mount = "mount -t tmpfs -o size=2m tmpfs disk"
    try:
        subprocess.run([*prefix, mount], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        missing("unshare, and the right to mount in a user namespace")
    script = script.replace("batchrun", shlex.join(COMMAND))
    done = subprocess.run(
        [*prefix, f"{mount}; {script}"], capture_output=True, text=True, timeout=120
    )
    assert "Traceback" not in done.stderr
    return done


def test_a_full_disk_stops_the_run_and_loses_no_answer(server):
    write_jobs(numbered(700))
    done = on_a_small_disk(
        "batchrun run jobs.jsonl -o disk/out -c 4; echo exit $?; cp -r disk/out stopped;"
        "mount -o remount,size=20m disk;"
        "batchrun run jobs.jsonl -o disk/out --resume; cp -r disk/out ."
    )
    assert "exit 3" in done.stdout
    assert "No space left on device" in done.stderr
    assert manifest_of("stopped")["stop_reason"] == "disk_full"
    assert "failed" not in column(rows_of("stopped"), "status")
    assert column(rows_of(), "status") == ["ok"] * 700
    assert len(server.requests) <= 700 + 4


def test_a_disk_that_is_full_from_the_start_costs_nothing(server):
    write_jobs(["a"])
    done = on_a_small_disk("head -c 3M /dev/zero >disk/f; batchrun run jobs.jsonl -o disk/out")
    assert (done.returncode, server.requests) == (3, [])


def test_a_full_tmpdir_leaves_the_job_pending(server):
    server.script = steps(call("write_file", path="a", content="x" * 3_000_000))
    write_jobs(["a"])
    fill = "head -c 1900K /dev/zero >disk/f"
    done = on_a_small_disk(f"{fill}; TMPDIR=$PWD/disk batchrun run jobs.jsonl -o out")
    assert done.returncode == 3
    assert column(rows_of(), "reason") == ["disk_full"]


def test_no_room_for_the_last_rewrite_is_a_stop_that_loses_no_row(server):
    server.script = lambda request: Say("x" * 60_000)
    write_jobs(numbered(8))
    done = on_a_small_disk(
        "batchrun run jobs.jsonl -o disk/out; echo exit $?; cp -r disk/out .; "
        "batchrun run jobs.jsonl -o out --resume"
    )
    assert "exit 3" in done.stdout
    assert "No space left on device" in done.stderr
    assert (done.returncode, column(rows_of(), "id"), len(server.requests)) == (0, numbered(8), 8)
