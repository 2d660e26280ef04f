"""Run these with tests/isolated, which gives them a network of their own."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from tests.support import mcp_server, ray_cluster
from tests.support.helpers import (
    cli,
    column,
    manifest_of,
    missing,
    numbered,
    processes_with,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.images import link, tiny
from tests.support.repos import shell_model
from tests.support.server import Raw, steps
from tests.support.tasks import task
from tests.support.wire import Say, call

pytestmark = pytest.mark.ray
ON_RAY = ["--ray", ray_cluster.ADDRESS]
TOOLS = """
import os, batchrun

def node():
    return os.environ.get("NODE")

@batchrun.tool
def double(number: int) -> int:
    return 2 * number

@batchrun.tool
def where() -> str:
    return f"{node()} {os.getpid()}"
"""


@pytest.fixture(scope="module", autouse=True)
def nodes():
    if importlib.util.find_spec("ray") is None:
        missing("the `ray` extra")
    if not ray_cluster.is_isolated():
        missing("a network of its own: run it through tests/isolated")
    with ray_cluster.two_nodes(), mock.patch.dict(os.environ, ray_cluster.VARIABLES):
        yield


@pytest.fixture
def tools():
    Path("mine.py").write_text(TOOLS)
    return ["--tools-from", "mine.py"]


def test_rows_traces_and_artifacts_equal_a_local_runs(server, tools):
    canary = Path("canary").absolute()
    canary.write_text("secret")
    Path("given.txt").write_text("given\n")

    def script(request):
        if request.prompt == "j0":
            return Raw(400, {"error": "no"})
        command = f"cat given.txt {canary} >made.txt 2>/dev/null; cat made.txt"
        last = Say(" ".join(request.results), is_cut=request.prompt == "j1")
        return steps(call("bash", command=command), call("double", number=21), last)(request)

    server.script = script
    common = ["run", write_jobs(numbered(12)), *tools, "--tools", "all", "--check", "grep 42"]
    common += ["--inputs", "given.txt", "--outputs", "made.txt", "--price", "1,1"]
    cli(*common, "-o", "local", expect=1)
    done = cli(*common, "-o", "out", *ON_RAY, expect=1)

    def lasting(folder):
        for row in rows_of(folder):
            kinds = column(read_lines(Path(folder, row["trace"])), "kind")
            made = [Path(folder, path).read_text() for path in row["artifacts"]]
            apart = ["run_id", "started_at", "duration_s"]
            if not row["steps"]:  # which pays for a health check if it is refused before any reply
                apart += ["input_tokens", "output_tokens", "cached_tokens", "cost_usd"]
            # Only a turn that can go on notes the start of a call.
            yield (
                row | dict.fromkeys(apart),
                [k for k in kinds if k not in ("call", "control")],
                made,
            )

    assert list(lasting("out")) == list(lasting("local"))
    last, _, made = list(lasting("out"))[-1]
    assert (last["output"], last["passed"], made) == ("given\n[exit code 0] 42", True, ["given\n"])
    assert manifest_of()["sandbox"] == manifest_of("local")["sandbox"]
    assert done.stdout.count("\n") == 1


def test_both_nodes_work_and_a_killed_worker_loses_no_job(server, tools):
    killed = []

    def script(request):
        if not request.results:
            return call("where")
        node, pid = request.results[0].split()
        with server.mutex:
            if node == "second" and len(server.requests) > 30 and not killed:
                os.kill(int(pid), signal.SIGKILL)
                killed.append(request.prompt)
        return Say(node, delay=0.1)

    server.script = script
    cli("run", write_jobs(numbered(60)), *tools, "-c", 8, "-o", "out", *ON_RAY)
    rows = {row["id"]: row for row in rows_of()}
    assert column(rows_of(), "id") == numbered(60)
    assert set(column(rows_of(), "output")) == {"head", "second"}
    assert rows[killed[0]]["attempts"] == 2
    assert Counter(column(rows_of(), "attempts"))[1] >= 52
    assert server.peak <= 8


def test_a_worker_that_dies_as_it_starts_is_replaced(server):
    # Loading this tool on a node ends the first worker that tries.
    Path("mine.py").write_text(
        f"{TOOLS}\n"
        "class Trap:\n"
        "    def __reduce__(self):\n"
        f"        once = 'mkdir {Path.cwd()}/sprung 2>/dev/null && kill -9 $PPID'\n"
        "        return os.system, (once,)\n"
        "where.trap = Trap()\n"
    )
    cli("run", write_jobs(["a"]), "--tools-from", "mine.py", "-c", 1, *ON_RAY)
    assert (Path("sprung").exists(), server.prompts) == (True, ["a"])


def test_a_budget_holds_for_the_whole_run_and_resume_repeats_nothing(server):
    common = ["run", write_jobs(numbered(40)), "-c", 4, "-o", "out", *ON_RAY]
    cli(*common, "--budget-tokens", 150, expect=3)
    assert 10 <= len(server.requests) <= 13
    assert (len(rows_of()), manifest_of()["stop_reason"]) == (40, "budget")
    cli("resume", "out", "--forget", "budget_tokens")
    assert sorted(server.prompts) == sorted(numbered(40))


def test_a_signal_stops_the_workers_and_keeps_their_outputs(server, start):
    server.script = steps(call("write_file", path="draft", content="half"), Say("late", delay=60))
    process = start("run", write_jobs(["a", "b"]), "--outputs", "draft", "-o", "out", *ON_RAY)
    wait_until(lambda: len(server.requests) == 4, 120)
    process.terminate()
    assert process.wait(30) == 143
    assert column(rows_of(), "status") == ["pending", "pending"]
    assert Path("out/artifacts/a/draft").read_text() == "half"


def test_a_cluster_that_is_not_there_is_named(server):
    said = cli("run", write_jobs(["a"]), "--ray", "127.0.0.1:6380", expect=3).stderr
    assert "Cannot join Ray at 127.0.0.1:6380" in said


def test_a_caller_that_has_joined_ray_keeps_its_connection(server):
    Path("beside.py").write_text(TOOLS)
    Path("script.py").write_text(
        "import batchrun, beside, ray\n"
        "def once():\n"
        f"    options = dict(tools=[beside.where], ray='{ray_cluster.ADDRESS}')\n"
        "    (row,) = batchrun.run([{'prompt': 'a'}], **options).results()\n"
        "    print(row['output'].split()[0], ray.is_initialized())\n"
        "once()\n"
        f"ray.init('{ray_cluster.ADDRESS}', runtime_env={{'env_vars': {{'NODE': 'mine'}}}})\n"
        "once()\n"
    )
    server.script = lambda r: Say(r.results[0]) if r.results else call("where")
    command = [sys.executable, Path("script.py").absolute()]
    done = subprocess.run(command, cwd="..", capture_output=True, text=True, timeout=200)
    assert done.stdout.replace("second", "head") == "head False\nmine True\n", done.stderr


def test_a_head_that_dies_stops_the_run_and_it_resumes(server, monkeypatch):
    # Ray's own patience, after which it ends whoever is connected, is a minute otherwise.
    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "10")
    jobs = numbered(400)
    common = ["run", write_jobs(jobs), "-c", 4, "-o", "out"]
    with ray_cluster.two_nodes(port=6381) as doomed:

        def script(request):
            if request.prompt == "j20":
                os.killpg(doomed["head"].pid, signal.SIGKILL)
            # Workers can outlive the head, and must not get to the end.
            return Say("fine", delay=len(server.requests) > 20)

        server.script = script
        said = cli(*common, "--ray", "127.0.0.1:6381", expect=3).stderr
    assert "Stopped (server_down)" in said
    assert column(rows_of(), "id") == jobs
    assert set(column(rows_of(), "reason")) == {None, "server_down"}
    finished = {row["id"] for row in rows_of() if row["status"] == "ok"}
    server.script, asked = (lambda request: Say("fine")), len(server.requests)
    cli(*common, *ON_RAY, "--resume")
    assert sorted(server.prompts[asked:]) == sorted(set(jobs) - finished)


def test_a_conversation_with_a_picture_and_a_described_tool(server):
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("mine.py").write_text(
        "import batchrun, dataclasses\n"
        "@dataclasses.dataclass\nclass Twice:\n    n: int\n"
        "@batchrun.tool(name='twice', description='Doubles.', schema=Twice)\n"
        "def double(n):\n    return 2 * n\n"
    )
    replies = iter([call("twice", n=21), Say("first"), Say("last"), Say('{"passed": true}')])
    server.script = lambda request: next(replies)
    job = {"prompt": "go", "attach": "a.png", "follow_ups": "and?", "expect_rubric": "Kind."}
    flags = "--tools-from", "mine.py", "--judge-model", "openai:judge", *ON_RAY
    cli("run", write_jobs([job]), "-o", "out", *flags)
    assert (rows_of()[0]["output"], rows_of()[0]["passed"]) == ("last", True)
    *_, last, judged = server.requests
    assert (last.results, b"base64,iVBORw0KGgo=" in last.data) == (["42"], True)
    assert b"Doubles." in last.data
    picture, question = judged.prompt
    assert picture["type"] == "image_url"
    assert "assistant: first\n\nuser: and?" in question["text"]


def test_each_worker_starts_the_mcp_servers_and_none_is_left(server):
    mark = str(Path("marker").absolute())
    entry = {"command": os.path.realpath(sys.executable), "args": [mcp_server.__file__, mark]}
    servers = {"near": entry, "boxed": entry | {"sandbox": True}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    calls = call("near__pid"), call("boxed__shell", command="cat mine")
    server.script = lambda r: steps(*calls, Say(" ".join(r.results), delay=0.2))(r)
    jobs = write_jobs([{"prompt": name, "files": {"mine": name}} for name in numbered(8)])
    readable = ["--allow-read", sys.base_prefix, "--allow-read", Path(mcp_server.__file__).parent]
    cli("run", jobs, "--mcp", "mcp.json", *readable, "-o", "out", *ON_RAY)
    pids, seen = zip(*map(str.split, column(rows_of(), "output")), strict=True)
    assert (len(set(pids)) > 1, list(seen)) == (True, numbered(8))
    wait_until(lambda: not processes_with(mark))


def test_tasks_are_built_and_checked_on_the_nodes(server):
    server.script = shell_model
    for name in "abcd":
        task(name, Dockerfile="FROM ubuntu\nWORKDIR /app\nCOPY note .\nRUN echo $SRANDOM > /built")
        Path("tasks", name, "environment/note").write_text("copied")
        Path("tasks", name, "instruction.md").write_text(f"cat note; echo 42 > answer # {name}")
    words = "run", "tasks", "--image-map", f"ubuntu={tiny({'bin/sh': link('bash')})}", *ON_RAY
    cli(*words, "-o", "out")
    assert {(row["passed"], row["output"][:6]) for row in rows_of()} == {(True, "copied")}
    cli(*words, "-o", "both", "--vary", "agent=oracle", "--vary", "agent=nop")
    assert column(rows_of("both"), "passed") == [True, False] * 4
