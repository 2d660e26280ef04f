"""A turn goes on after any stop, from its last finished step and with its files."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchrun.store import unfinished
from tests.agent.test_compact import TASK, Reader, pages
from tests.agent.test_mcp import lab
from tests.support import mcp_server
from tests.support.helpers import (
    cli,
    cli_json,
    column,
    missing,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.images import tiny
from tests.support.repos import make_repo, patched
from tests.support.server import STALL, Raw, steps
from tests.support.wire import Say, call

MODELS = ["openai:m", "openai-responses:m", "anthropic:m", "ollama:m"]
RUN = ("run", "jobs.jsonl", "-o", "out", "--resume")
KILL, TERM = signal.SIGKILL, signal.SIGTERM


def bash(command):
    return call("bash", command=command)


def job(**fields):
    write_jobs([{"id": "j", "prompt": "go", "tools": "all", **fields}])


def writing(count):
    calls = [call("write_file", path=f"f{n}", content=str(n)) for n in range(count)]
    return steps(*calls, Say("done"))


def left_in_tmpdir():
    return list(Path(os.environ["TMPDIR"]).glob("batchrun-jobs-*/*"))


def workspace():
    return next(path for path in left_in_tmpdir() if not path.suffix)


def finish(*words, out="out", expect=0):
    cli("run", "jobs.jsonl", "-o", out, "--resume", *words, expect=expect)
    [row] = rows_of(out)
    return row


@pytest.fixture
def stop(server, start):
    """Start the run, and signal it while its *nth* request from now is in flight."""

    def stop_at(nth, how, *words):
        script, last = server.script, len(server.requests) + nth
        server.script = lambda request: STALL if len(server.requests) == last else script(request)
        process = start(*RUN, *words)
        wait_until(lambda: len(server.requests) == last and not server.in_flight)
        process.send_signal(how)
        process.wait(30)
        server.script = script

    return stop_at


@pytest.fixture(params=["bwrap", "landlock"])
def backend(request, monkeypatch):
    if request.param == "bwrap" and not shutil.which("bwrap"):
        missing("bwrap")
    monkeypatch.setenv("BATCHRUN_SANDBOX", request.param)


@pytest.mark.parametrize("how", [KILL, TERM])
def test_a_stop_at_step_35_of_40_costs_one_request(server, stop, how):
    server.script = writing(39)
    job(max_steps=40, outputs="*")
    stop(35, how, "--price", "1,2")
    assert cli_json("check", *RUN[1:])["go_on"] == [{"id": "j", "step": 34}]
    assert "1 of them would go on: j after step 34" in cli("check", *RUN[1:]).stdout
    row = finish()
    assert (len(server.requests), server.requests[34].data) == (41, server.requests[35].data)
    assert (row["status"], row["steps"], row["tool_calls"], row["attempts"]) == ("ok", 40, 39, 1)
    assert (row["input_tokens"], row["output_tokens"], row["warnings"]) == (400, 200, [])
    assert row["cost_usd"] == pytest.approx(0.0008)
    assert len(row["artifacts"]) == 39
    assert (left_in_tmpdir(), Path("out/unfinished").exists()) == ([], False)
    [example] = map(
        json.loads, cli("export", "out", "--format", "messages", "--to", "-").stdout.splitlines()
    )
    assert len(example["messages"]) == 80
    assert "the turn goes on after step 34" in cli("show", "out", "j").stdout


@pytest.mark.parametrize("model", MODELS)
def test_each_request_is_the_one_that_would_have_been_sent(server, stop, model):
    def script(request):
        said = str(request.messages)
        if len(request.results) < 2:
            calls = [("write_file", {"path": "a", "content": "é"}), ("read_file", {"path": "a"})]
            return Say("Let me see.", calls, thinking="signed")
        if "and then" not in said:
            return Say("first", thinking="more")
        return Say('{"n": 1}' if "corrected JSON" in said else "no JSON")

    server.script = script
    job(model=model, follow_ups=["and then"], schema={"type": "object"})
    unbroken = finish(out="unbroken")
    wanted, server.requests = [request.data for request in server.requests], []
    for how in (KILL, TERM, KILL):
        stop(2, how)
    row = finish()
    assert [request.data for request in server.requests] == [wanted[0], *sorted(
        wanted[1:] * 2, key=wanted.index
    )]  # fmt: skip
    for name in ("output", "data", "steps", "tool_calls", "input_tokens", "warnings"):
        assert row[name] == unbroken[name]


@pytest.mark.parametrize("when_full", ["refuses", "cuts", "drops"])
def test_a_shortened_history_is_shortened_alike(server, stop, when_full):
    server.script = Reader(10, when_full)
    job(prompt=TASK, tools="read_file", files=pages(*[200] * 10), compact=True)
    unbroken = finish(out="unbroken")
    wanted, server.requests = [request.data for request in server.requests], []
    for nth in (4, 3, 4):
        stop(nth, KILL)
    row = finish()
    assert list(dict.fromkeys(request.data for request in server.requests)) == wanted
    assert (row["steps"], row["warnings"]) == (unbroken["steps"], unbroken["warnings"])


def test_a_tools_picture_is_sent_again(server, stop):
    server.script = steps(call("lab__draw"), Say("seen"))
    write_jobs(["j"])
    stop(2, KILL, "--mcp", lab()["mcp"])
    assert finish()["warnings"] == []
    assert server.requests[1].data == server.requests[2].data
    assert mcp_server.PIXEL.encode() in server.requests[2].data
    assert not Path("out/unfinished").exists()


@pytest.mark.parametrize("how", [KILL, TERM])
def test_a_call_that_was_cut_off_is_not_run_again(server, start, backend, how):
    first = [("bash", {"command": "echo 1 >> log; sleep 300"}), ("bash", {"command": "cat log"})]
    server.script = steps(Say(calls=first), None, Say("done"))
    job()
    process = start(*RUN)
    wait_until(lambda: any((path / "log").exists() for path in left_in_tmpdir()))
    [running] = wait_until(lambda: cli_json("summary", "out")["running"])
    assert running.pop("age_s") >= 0
    assert running == {"id": "j", "step": 1, "tokens": 15, "last_command": first[0][1]["command"]}
    assert "sleep 300" in cli("summary", "out").stdout
    process.send_signal(how)
    process.wait(30)
    assert cli_json("summary", "out")["running"] == []
    assert (finish()["tool_calls"], len(server.requests)) == (2, 2)
    told, log = server.requests[-1].results
    assert ("cut off" in told, "processes are gone" in told, log) == (
        True,
        True,
        "1\n[exit code 0]",
    )


def test_the_model_is_told_once_that_its_processes_are_gone(server, stop):
    server.script = steps(bash("sleep 300 &"), bash("true"), Say("done"))
    job()
    stop(2, KILL)
    stop(2, KILL)
    finish()
    counts = [str(request.results).count("processes are gone") for request in server.requests]
    assert counts == [0, 0, 1, 1, 1]


_WORK = """echo new > new; echo more >> kept; rm gone; rm -r dir; mkdir -p empty/er; ln -s new link
    echo x > run; chmod 751 run; echo ignored > a.o; mkfifo pipe; echo h > ~/home
    touch -d 2001-01-01 old; echo odd > "$(printf 'b\\377d')"; sleep 0.02; echo last >> new"""
_LOOK = """find . -path ./.git -prune -o -mindepth 1 -printf '%p %y %m %l\\n' | sort | cat -v
    cat kept ~/home; date -r old +%Y; test new -nt a.o && echo ordered"""


@pytest.mark.parametrize("start_from", ["files", "from_repo"])
@pytest.mark.parametrize("how", [KILL, TERM])
def test_files_are_as_the_job_left_them(server, stop, backend, start_from, how, monkeypatch):
    files = {"kept": "kept\n", "gone": "", "dir/inner": "", ".gitignore": "*.o\n"}
    repo = make_repo(Path("repo"), files)
    server.script = steps(bash(_WORK), bash(_LOOK), Say("done"))
    job(**{start_from: files if start_from == "files" else "repo"}, check="grep more kept")
    finish(out="unbroken")
    wanted = server.requests[-1].results
    stop(2, how)
    out = "out"
    if how == TERM:  # as on another machine
        assert left_in_tmpdir() == []
        assert {path.stat().st_mode & 0o77 for path in Path("out/unfinished").rglob("*")} == {0}
        shutil.copytree("out", out := "moved")
        monkeypatch.setenv("TMPDIR", tempfile.mkdtemp(dir=".."))
        monkeypatch.setenv("BATCHRUN_CACHE_DIR", tempfile.mkdtemp(dir=".."))
    row = finish(out=out)
    assert (server.requests[-1].results, len(server.requests)) == (wanted, 7)
    assert "ordered" in wanted[-1] and row["passed"]
    if start_from == "from_repo":
        patch = Path(out, "artifacts/j/changes.patch").read_bytes()
        assert patch == Path("unbroken/artifacts/j/changes.patch").read_bytes()
        assert out == "moved" or "new" in patched(repo)


@pytest.mark.parametrize("how", [KILL, TERM])
def test_an_images_root_is_as_the_job_left_it(server, stop, how):
    if not shutil.which("bwrap"):
        missing("bwrap")
    image = tiny({"gone": "", "opt/old": "", "etc/motd": "hello"})
    work = "rm -r /gone /opt; mkdir /opt; echo new > /opt/new; echo ' you' >> /etc/motd; : > own"
    server.script = steps(bash(work), bash("echo /gon? /opt/* *; cat /etc/motd"), Say("done"))
    job(from_image=image, check="test -e /opt/new")
    stop(2, how)
    assert (finish()["passed"], len(server.requests)) == (True, 4)
    assert server.requests[-1].results[-1].split()[:-3] == [
        "/gon?",
        "/opt/new",
        "own",
        "hello",
        "you",
    ]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-30])


def checkpoint():
    return next(Path("out/unfinished").rglob("*.zip"))


def copy_in_its_place():
    shutil.copytree(Path("out").rename("original"), "out")


@pytest.mark.parametrize(
    ("how", "damage"),
    [
        (KILL, lambda: shutil.rmtree(workspace().parent)),
        (KILL, lambda: shutil.rmtree(workspace())),
        (KILL, lambda: (workspace() / "f0").unlink()),
        (KILL, lambda: (workspace() / "f1").write_text("")),
        (KILL, lambda: cut_short(workspace().with_suffix(".json"))),
        (KILL, copy_in_its_place),
        (TERM, lambda: checkpoint().unlink()),
        (TERM, lambda: cut_short(checkpoint())),
    ],
)
def test_lost_files_never_pass_as_whole(server, stop, how, damage):
    server.script = writing(3)
    job(outputs="*")
    stop(3, how)
    time.sleep(0.02)  # files are dated by a coarse clock
    damage()
    stop(2, KILL)
    row = finish()
    assert row["warnings"] == ["The job started afresh after 2 step(s), since its files were lost."]
    assert [Path("out", name).read_text() for name in row["artifacts"]] == ["0", "1", "2"]
    assert (row["steps"], row["input_tokens"], left_in_tmpdir()) == (4, 60, [])


def test_a_checkpoint_of_an_earlier_step_is_not_taken(server, stop):
    server.script = writing(4)
    job()
    stop(2, TERM)
    stop(3, KILL)
    shutil.rmtree(workspace().parent)
    assert cli_json("check", *RUN[1:])["go_on"] == []
    assert "afresh after 3 step" in finish()["warnings"][0]


def test_a_job_that_has_only_read_needs_no_files(server, stop):
    server.script = steps(call("read_file", path="a"), call("list_files"), Say("done"))
    job(files={"a": "text"})
    stop(2, KILL)
    shutil.rmtree(workspace().parent)
    assert (finish()["warnings"], server.requests[-1].results) == ([], ["text", "a"])


def test_changes_too_large_for_the_run_folder_stay_where_they_are(server, run, monkeypatch):
    monkeypatch.setattr(unfinished, "MAX_JOB_BYTES", 100)
    server.script, jobs = writing(3), [{"id": "j", "prompt": "go", "outputs": "*"}]
    run(jobs, out="out", budget_tokens=30)
    assert list(Path("out").rglob("*.zip")) == []
    [row] = run(jobs, out="out", resume=True, budget_tokens=100).results()
    assert (len(row["artifacts"]), len(server.requests), row["warnings"]) == (3, 4, [])


@pytest.mark.parametrize(
    ("flag", "low", "high", "reason"),
    [
        ("--max-steps", 20, 25, "step_limit"),
        ("--max-tool-calls", 10, 24, "tool_limit"),
        ("--max-total-tokens", 100, 1000, "token_limit"),
    ],
)
def test_a_raised_limit_pays_only_for_the_rest(server, flag, low, high, reason):
    server.script = writing(24)
    job(outputs="*", check="test -e f23", check_always=True)
    row = finish("--max-steps", 99, flag, low, expect=1)
    assert (row["reason"], row["passed"], left_in_tmpdir()) == (reason, False, [])
    assert finish(expect=1) == row
    row = finish(flag, high)
    assert (row["steps"], row["input_tokens"], len(server.requests)) == (25, 250, 25)
    assert (row["passed"], len(row["artifacts"])) == (True, 24)
    assert not (Path("out/unfinished").exists() or Path("out/superseded.jsonl").exists())


def test_a_reply_that_was_cut_is_asked_for_again_under_a_higher_cap(server):
    def script(request):
        is_cut = request.results and b":50" not in request.data
        return Say("do", is_cut=True) if is_cut else writing(1)(request)

    server.script = script
    job(outputs="f0")
    assert finish("--max-tokens", 5, expect=1)["reason"] == "truncated"
    row = finish("--max-tokens", 50)
    assert (row["output"], row["steps"], row["input_tokens"]) == ("done", 2, 30)
    assert server.requests[1].messages == server.requests[2].messages
    example = json.loads(cli("export", "out", "--format", "messages", "--to", "-").stdout)
    assert column(example["messages"], "content")[-2:] == [server.requests[2].results[0], "done"]


def test_time_carries_over_and_a_raised_timeout_goes_on(server, stop):
    slow = call("write_file", path="a", content="")
    slow.delay = 2
    server.script = steps(slow, Say("done", delay=2))
    job(outputs="a")
    stop(2, KILL)
    assert finish("--timeout", 3.5, expect=1)["reason"] == "timeout"
    server.script = steps(slow, Say("done"))
    row = finish("--timeout", 60)
    assert (len(server.requests), len(row["artifacts"]), row["duration_s"] > 3.4) == (4, 1, True)


def test_a_stop_gives_no_more_steps(server, stop):
    server.script = writing(9)
    job(max_steps=5)
    stop(4, KILL)
    row = finish(expect=1)
    assert (row["reason"], row["steps"], len(server.requests)) == ("step_limit", 5, 6)


def test_a_lowered_limit_undoes_no_step(server, stop):
    server.script = writing(9)
    job(outputs="*")
    stop(5, KILL)
    row = finish("--max-steps", 2, "--max-tool-calls", 2, expect=1)
    assert (row["steps"], len(row["artifacts"]), len(server.requests)) == (4, 4, 5)


@pytest.mark.parametrize(
    ("failure", "first", "then"),
    [
        (None, ["--budget-tokens", 30], ["--budget-tokens", 999]),
        (STALL, ["--deadline", 3], ["--forget", "deadline"]),
        (Raw(401, {"error": {"message": "bad key"}}), [], []),
        (Raw(500, {"error": {"message": "broken"}}), ["--retries", 0], []),
        (Raw(400, {"error": {"message": "odd"}}), [], ["--retry-failed"]),
    ],
)
def test_every_way_to_stop(server, start, failure, first, then):
    script = writing(3)
    server.script = lambda request: (len(request.results) == 2 and failure) or script(request)
    job(outputs="*")
    assert start(*RUN, *first).wait(30)
    server.script, server.requests = script, []
    row = finish(*then)
    assert (len(server.requests), len(row["artifacts"])) == (2, 3)
    assert row["input_tokens"] == 40 + 10 * len(server.controls)


def test_retry_failed_starts_afresh_where_going_on_got_no_further(server):
    script = steps(call("list_files"), Raw(400, {"error": {"message": "odd"}}))
    server.script = lambda request: script(request) if request.prompt == "go" else Say("OK")
    job()
    for _ in range(3):
        finish("--retry-failed", expect=1)
    assert [len(request.results) for request in server.requests] == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("how", [KILL, TERM])
def test_an_edited_job_starts_afresh_and_nothing_is_left(server, stop, how):
    server.script = writing(2)
    job()
    stop(3, how)
    server.script = steps(call("list_files"), Say("done"))
    job(prompt="other")
    assert (finish()["warnings"], "f0" in server.requests[-1].results[0]) == ([], False)
    assert (left_in_tmpdir(), list(Path("out").rglob("*.zip"))) == ([], [])


def test_a_job_longer_than_a_night_ends_under_reuse(server):
    server.script = writing(4)
    job(outputs="*")
    night = "--reuse", "runs", "--budget-tokens", 30
    for out in ("runs/1", "runs/2"):
        assert finish(*night, out=out, expect=3)["status"] == "pending"
    forecast = cli_json("check", "jobs.jsonl", "-o", "runs/3", *night)
    assert (forecast["go_on"], forecast["reused"]) == ([{"id": "j", "step": 4}], 0)
    before = Path("runs/2/traces/j.jsonl").read_bytes()
    row = finish(*night, out="runs/3")
    assert (len(server.requests), len(row["artifacts"]), row["input_tokens"]) == (5, 4, 50)
    assert (row["reused_from"], Path("runs/3/unfinished").exists()) == (None, False)
    assert Path("runs/2/traces/j.jsonl").read_bytes() == before
    assert (finish(*night, out="runs/4")["saved_input_tokens"], len(server.requests)) == (50, 5)


def test_a_night_goes_on_from_the_latest_one_however_that_ended(server, stop, backend):
    server.script = steps(*(bash(f"echo {n} >> log") for n in range(7)), Say("done"))
    job(outputs="log")
    for night, how in enumerate((TERM, KILL)):
        stop(3, how, "--reuse", "runs", "-o", f"runs/{night}")
    limited = "--reuse", "runs", "--max-steps", 5
    assert finish(*limited, out="runs/2", expect=1)["reason"] == "step_limit"
    row = finish("--reuse", "runs", out="runs/3")
    assert (len(server.requests), row["input_tokens"], row["warnings"]) == (10, 80, [])
    assert Path("runs/3/artifacts/j/log").read_text().split() == list("0123456")
    cli("prune", "runs", "--keep", 1)
    assert (left_in_tmpdir(), list(Path("runs").rglob("*.zip"))) == ([], [])


def test_a_night_does_not_go_back_behind_one_that_failed(server, stop):
    server.script = writing(9)
    job(max_steps=4)
    stop(3, TERM, "-o", "runs/0")
    for out in ("runs/1", "runs/2"):
        finish("--reuse", "runs", out=out, expect=1)
    assert [len(request.results) for request in server.requests] == [0, 1, 2, 2, 3, 0, 1, 2, 3]


def test_rerun_starts_a_stopped_job_afresh(server, stop):
    server.script = writing(2)
    job()
    stop(3, TERM)
    assert (finish("--rerun", "--only", "j")["input_tokens"], len(server.requests)) == (30, 6)


@pytest.mark.parametrize("how", [KILL, TERM])
def test_a_mistake_between_two_resumes_loses_nothing(server, stop, how):
    server.script = script = writing(2)
    job(outputs="*")
    stop(3, how)
    server.script = lambda request: Raw(404, {"error": {"message": "The model does not exist"}})
    assert "unfinished job(s) have changed (model)" in cli(*RUN, "-m", "openai:mm", expect=3).stderr
    server.script = lambda request: Say("done")
    write_jobs(["other"])
    cli(*RUN, "-m", "openai:m")
    server.script, server.requests = script, []
    job(id="renamed", outputs="*")
    assert (len(finish()["artifacts"]), len(server.requests)) == (2, 1)


def test_a_setup_that_fails_once_loses_no_step(server, stop):
    server.script = writing(2)
    (mirror := Path("mirror").absolute()).mkdir()
    (mirror / "up").touch()
    job(setup_command=f"test -e {mirror}/up", outputs="*")
    stop(3, TERM, "--allow-read", mirror)
    cli("cache", "--clear")
    (mirror / "up").unlink()
    assert finish(expect=1)["reason"] == "setup_error"
    (mirror / "up").touch()
    assert (len(finish()["artifacts"]), len(server.requests)) == (2, 4)


def test_a_kill_does_not_give_a_command_its_time_back(server, start):
    server.script = steps(bash("sleep 2; : > late; sleep 300"), Say("done"))
    job()
    process = start(*RUN)
    wait_until(lambda: any((path / "late").exists() for path in left_in_tmpdir()))
    process.kill()
    process.wait(30)
    assert finish("--timeout", 1, expect=1)["reason"] == "timeout"


def test_a_renamed_job_goes_on_with_its_own_files(server, stop):
    server.script = writing(2)
    write_jobs([{"prompt": "go", "outputs": "*"}])
    stop(3, TERM)
    write_jobs([{"prompt": "before"}, {"prompt": "go", "outputs": "*"}])
    cli(*RUN)
    assert (server.prompts.count("go"), len(rows_of()[1]["artifacts"])) == (4, 2)


@pytest.mark.parametrize("how", [KILL, TERM])
@pytest.mark.parametrize("fields", [{}, {"check_from": "f*"}, {"agent_command": ": > f0; echo hi"}])
def test_only_the_check_is_repeated_on_the_files_that_the_job_left(server, start, how, fields):
    server.script = writing(1)
    (gate := Path("gate").absolute()).mkdir()
    check = f"test -e f0 -a ! -e spoiled || exit; : > spoiled; test -e {gate}/open || sleep 300"
    write_jobs([{"id": "j", "prompt": "go", "check": check, **fields}])
    process = start(*RUN, "--allow-read", gate)
    wait_until(lambda: list(Path(os.environ["TMPDIR"]).glob("*/*/spoiled")))
    process.send_signal(how)
    process.wait(30)
    (gate / "open").touch()
    server.requests.clear()
    row = finish()
    assert (row["passed"], server.requests, left_in_tmpdir()) == (True, [], [])
    assert column(read_lines("out/traces/j.jsonl"), "kind").count("job") == 1


def test_an_answer_whose_services_are_gone_is_asked_for_again(server, start):
    def script(request):
        if "are gone" in "".join(request.results[-1:]):
            return bash(": > again; sleep 300 &")
        return Say("done") if request.results else bash("sleep 300 &")

    server.script = script
    job(check="test -e again || { : > waiting; sleep 300; }")
    process = start(*RUN)
    wait_until(lambda: list(Path(os.environ["TMPDIR"]).glob("*/*/waiting")))
    process.kill()
    process.wait(30)
    row = finish()
    assert (row["passed"], row["steps"], len(server.requests)) == (True, 3, 4)


def test_what_a_killed_run_left_goes_after_a_week(server, stop, one):
    server.script = writing(1)
    job()
    stop(2, KILL)
    one()
    os.utime(workspace().parent, (0, time.time() - 8 * 86_400))
    one()
    assert left_in_tmpdir() == []


_TOOL = '''
import time
from batchrun import tool

@tool
def send(number: int) -> str:
    """Something that must not happen twice."""
    with open("sent", "a") as file:
        print(number, file=file)
    time.sleep(0.01)
    return "sent"
'''


@settings(max_examples=12)
@given(
    plan=st.lists(
        st.lists(st.sampled_from("swbr"), min_size=1, max_size=3), min_size=2, max_size=8
    ),
    model=st.sampled_from(MODELS),
    stops=st.lists(
        st.tuples(st.sampled_from([KILL, KILL, TERM]), st.integers(0, 2), st.floats(0, 0.05)),
        min_size=1,
        max_size=4,
    ),
)
def test_kills_at_any_moment_cost_one_request_each_and_repeat_no_call(
    server, start, plan, model, stops
):
    def make_call(kind, number):
        return {
            "s": ("send", {"number": number}),
            "w": ("write_file", {"path": f"w{number}", "content": ""}),
            "b": ("bash", {"command": f"echo {number} >> log"}),
            "r": ("read_file", {"path": "given"}),
        }[kind]

    replies, kinds = {}, []
    for step in plan:
        calls = [make_call(kind, len(kinds) + at) for at, kind in enumerate(step)]
        replies[len(kinds)], kinds = Say(calls=calls, thinking="hm"), kinds + step
    server.script = lambda request: replies.get(len(request.results), Say("done"))
    with contextlib.chdir(tempfile.mkdtemp(dir=".")):
        Path("tools.py").write_text(_TOOL)
        job(model=model, files={"given": "", "log": ""}, outputs="*")
        server.requests = []
        finish("--tools-from", "tools.py", out="unbroken")
        wanted, server.requests = [request.data for request in server.requests], []
        Path("sent").write_text("")
        for how, after, seconds in stops:
            process, due = start(*RUN, "--tools-from", "tools.py"), len(server.requests) + after
            wait_until(lambda: len(server.requests) > due or process.poll() is not None)  # noqa: B023
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.send_signal(how)
            process.wait(30)
        row = finish("--tools-from", "tools.py")
        done = [*Path("sent").read_text().split(), *Path("out/artifacts/j/log").read_text().split()]
        done += [path.name[1:] for path in Path("out/artifacts/j").glob("w*")]
    cut = {str(n) for n, text in enumerate(server.requests[-1].results) if "cut off" in text}
    due = {str(number) for number, kind in enumerate(kinds) if kind != "r"}
    assert (len(done), set(done) - cut, len(cut) <= len(stops)) == (len(set(done)), due - cut, True)
    assert len(wanted) <= len(server.requests) <= len(wanted) + len(stops)
    assert cut or list(dict.fromkeys(request.data for request in server.requests)) == wanted
    assert (row["steps"], row["input_tokens"], row["warnings"]) == (
        len(wanted),
        10 * len(wanted),
        [],
    )
