"""`bash` and `check`, as a run uses them."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.helpers import (
    cli,
    long_nap,
    manifest_of,
    missing,
    processes_with,
    wait_until,
    write_jobs,
)
from tests.support.server import steps
from tests.support.wire import Say, call


@pytest.fixture(params=["bwrap", "landlock"])
def sandbox(request, one, monkeypatch):
    monkeypatch.setenv("BATCHRUN_SANDBOX", request.param)
    try:
        one(check="true")
    except ValueError as error:
        missing(f"{request.param}: {error}")
    return request.param


def bash(command):
    return call("bash", command=command)


def test_the_model_sees_output_exit_code_timeout_and_cut(one, server, sandbox):
    commands = ["echo a; echo b >&2; exit 3", "echo begun; sleep 30", "seq 9999", "echo $GIVEN$KEY"]
    server.script = steps(*map(bash, commands), Say("done"))
    settings = {"out": "out", "max_tool_output": 100, "env": ["GIVEN=yes"]}
    assert one(settings, tools=["bash"], tool_timeout=2)["status"] == "ok"
    failed, slow, long, given = server.requests[-1].results
    assert (failed, slow) == ("a\nb\n[exit code 3]", "begun\n[timed out after 2 s]")
    assert "bytes cut" in long
    assert given == "yes\n[exit code 0]"
    assert manifest_of()["sandbox"]["backend"] == sandbox
    assert any("memory" in gap for gap in manifest_of()["sandbox"]["not_enforced"])


def test_a_hidden_check_runs_pytest_from_a_venv(one, server, sandbox):
    if sys.prefix == sys.base_prefix:
        missing("a virtual environment")
    tamper = "ls; echo 'x = 2' >code_.py; ln -s /dev/null test_it.py"
    server.script = steps(bash(tamper), Say("done"))
    for wanted, passed in ((2, True), (3, False)):
        row = one(
            {"venv": sys.prefix},
            tools=["bash"],
            files={"code_.py": "x = 1"},
            check_files={"test_it.py": f"from code_ import x\ndef test(): assert x == {wanted}"},
            check="grep -q done && pytest -q --disable-plugin-autoload",
            outputs=["*.py"],
        )
        assert (row["status"], row["passed"]) == ("ok", passed)
        assert row["artifacts"] == ["artifacts/1/code_.py"]
        assert server.requests[-1].results == ["code_.py\n[exit code 0]"]


@pytest.mark.parametrize(
    ("check", "reason"),
    [("no-such-program", "check_error"), ("./plain", "check_error"), ("sleep 30", None)],
)
def test_a_check_that_cannot_start_or_end_does_not_pass(one, sandbox, check, reason):
    row = one(check=check, files={"plain": ""}, tool_timeout=30 if reason else 1)
    assert (row["reason"], row["passed"], row["output"]) == (
        reason,
        None if reason else False,
        "echo: go",
    )


def test_outputs_skip_links_and_fifos_and_take_odd_names(one, server, sandbox):
    Path("canary").write_text("secret")
    traps = rf"ln -s {Path.cwd()}/canary link; ln -s {Path.cwd()} door; mkfifo fifo; touch $'a\xff'"
    server.script = steps(bash(traps), call("list_files"), Say("done"))
    [kept] = one(tools="all", outputs=["**"])["artifacts"]
    assert kept.startswith("artifacts/1/a\ufffd.")


def test_commands_have_a_cap_whose_queue_is_not_charged(run, server, sandbox):
    server.script = steps(bash("date +%s.%N; sleep 0.5; date +%s.%N"), Say("done"))
    jobs = [{"prompt": "go", "tools": "bash", "timeout": 3}] * 8
    assert run(jobs, command_concurrency=1).summary["ok"] == 8
    spans = sorted(r.results[0].split()[:2] for r in server.requests if r.results)
    moments = [moment for span in spans for moment in span]
    assert moments == sorted(moments)


def test_killing_the_runner_kills_commands_and_the_resume_cleans_up(server, start, sandbox):
    marker = long_nap()
    server.script = steps(bash(f"setsid sleep {marker} & touch up; wait"), Say("done"))
    runner = start("run", write_jobs([{"prompt": "a", "tools": "bash"}]), "-o", "out")
    tmpdir = Path(os.environ["TMPDIR"])
    wait_until(lambda: list(tmpdir.glob("*/*/up")))
    assert processes_with(marker)
    runner.kill()
    runner.wait()  # a thread that waits for the disk keeps it alive, with its sockets and locks
    wait_until(lambda: not processes_with(marker))
    assert os.listdir(tmpdir)
    cli("resume", "out")
    assert os.listdir(tmpdir) == []


def test_auto_falls_back_when_bubblewrap_does_not_confine(one, monkeypatch):
    if sys.platform != "linux":
        missing("Linux")
    Path("bwrap").write_text(
        '#!/bin/bash\nuntil [ "$1" = -- ]; do shift || exit; done; shift; exec "$@"'
    )
    Path("bwrap").chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    assert one({"out": "out"}, check="true")["passed"]
    assert manifest_of()["sandbox"]["backend"] == "landlock"


def test_with_no_sandbox_only_jobs_with_commands_are_refused(server):
    foreign = "bwrap" if sys.platform == "darwin" else "seatbelt"
    path = write_jobs(["a", {"prompt": "b", "check": "true"}])
    assert "--sandbox none" in cli("run", path, "--sandbox", foreign, expect=2).stderr
    assert not server.requests
    cli("run", path, "--sandbox", foreign, "--only", "a")
    assert "unconfined" in cli("run", path, "--sandbox", "none").stderr
