"""A command that is killed from outside, or a sandbox that fails, gives no false verdict."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import column, missing, rows_of, wait_until, write_jobs
from tests.support.server import steps
from tests.support.wire import Say, call


@pytest.fixture(params=["bwrap", "landlock", "none"])
def backend(request, one, monkeypatch):
    monkeypatch.setenv("BATCHRUN_SANDBOX", request.param)
    try:
        one(check="true")
    except ValueError as error:
        missing(f"{request.param}: {error}")
    return request.param


def line_to_sleep(pid):
    """The processes below *pid* that lead down to a `sleep`, from the top."""
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, path.read_text().split()):
                if Path(f"/proc/{child}/comm").read_text() == "sleep\n":
                    return [child]
                if below := line_to_sleep(child):
                    return [child, *below]
    return []


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def test_a_check_killed_from_outside_is_a_check_error(server, start, backend):
    jobs = write_jobs([{"prompt": "a", "check": "[ -e up ] && exit 1; touch up; sleep 30"}])
    runner = start("run", jobs, "-o", "out")
    send(wait_until(lambda: line_to_sleep(runner.pid))[-1:], signal.SIGKILL)
    runner.wait(60)
    assert [(row["reason"], row["output"]) for row in rows_of()] == [("check_error", "echo: a")]


@pytest.mark.parametrize("fields", [{"check": "sleep 30"}, {"tools": "bash", "expect": "x"}])
def test_a_stop_that_reaches_the_command_first_leaves_it_pending(server, start, backend, fields):
    server.requests.clear()
    if "tools" in fields:
        server.script = steps(call("bash", command="sleep 30"), Say("done"))
    runner = start("run", write_jobs([{"prompt": "a", **fields}]), "-o", "out")
    send(wait_until(lambda: line_to_sleep(runner.pid)), signal.SIGTERM)
    wait_until(lambda: not line_to_sleep(runner.pid))
    with contextlib.suppress(subprocess.TimeoutExpired):
        runner.wait(0.2)
    runner.terminate()
    runner.wait(60)
    assert (column(rows_of(), "status"), len(server.requests)) == (["pending"], 1)


def test_a_resume_repeats_a_check_without_a_verdict_but_not_the_turn(run, server, backend):
    checks = {"killed": "[ -e up ] && exit 1; touch up; kill -KILL $$", "absent": "exit 127"}
    jobs = [{"prompt": prompt, "check": check} for prompt, check in checks.items()]
    assert column(run(jobs, out="again").results(), "reason") == ["check_error"] * 2
    server.requests.clear()
    again = run(jobs, out="again", resume=True)
    checks_run = [column(again.trace(job), "kind").count("check") for job in (1, 2)]
    assert (server.requests, checks_run) == ([], [4, 2])


def test_a_check_that_kills_itself_is_a_miss(run, backend):
    checks = ["kill -SEGV $$", "kill -ABRT $$", "kill -KILL $$", "kill 0", "kill -KILL 0"]
    rows = run([{"prompt": "a", "check": check} for check in checks], concurrency=5).results()
    assert [(row["status"], row["passed"]) for row in rows] == [("ok", False)] * 5


@pytest.mark.parametrize("backend", ["bwrap", "landlock"], indirect=True)
def test_a_job_whose_sandbox_is_killed_fails_alone(server, start, backend):
    server.script = lambda request: steps(call("bash", command=request.prompt), Say("done"))(
        request
    )
    jobs = write_jobs(["sleep 30", "true"])
    runner = start("run", jobs, "-o", "out", "--tools", "bash", "-c", 1)
    line = wait_until(lambda: line_to_sleep(runner.pid))
    send(line[: 1 if backend == "bwrap" else 2] + line[-1:], signal.SIGKILL)
    runner.wait(60)
    assert column(rows_of(), "reason") == ["internal_error", None]


@pytest.mark.parametrize("backend", ["bwrap"], indirect=True)
@pytest.mark.parametrize("broken", [None, "#!/bin/sh\necho no namespaces; exit 1"])
def test_a_sandbox_that_stops_working_stops_the_run(run, server, backend, monkeypatch, broken):
    real, link = shutil.which("bwrap"), Path("bwrap").absolute()
    link.symlink_to(real)
    monkeypatch.setenv("PATH", f"{link.parent}:{os.environ['PATH']}")
    work = steps(call("bash", command="true"), Say("done"))

    def script(request):
        if request.prompt == "b" and link.is_symlink():
            link.unlink()
            if broken:
                link.write_text(broken)
                link.chmod(0o700)
        return work(request)

    server.script = script
    options = {"tools": "bash", "check": "true", "concurrency": 1, "out": "out"}
    assert run(["a", "b", "c"], **options).summary["stop_reason"] == "sandbox_down"
    assert column(rows_of(), "status") == ["ok", "pending", "pending"]
    link.unlink(missing_ok=True)
    server.script = work
    assert column(run(["a", "b", "c"], resume=True, **options).results(), "passed") == [True] * 3
