import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import anyio
import pytest

import batchrun
from tests.support.helpers import cli, column, rows_of, write_jobs
from tests.support.server import steps
from tests.support.wire import Say, call


@dataclass
class Point:
    x: int


@batchrun.tool
def move(point: Point, way: Literal["up", "down"] = "up", *, workspace: Path) -> dict:
    """Move a point.

    Args:
        point: where it is,
            at present
        way (str): which way

    Returns:
        the new point
    """
    (workspace / "moved").write_text(way)
    return {"x": point.x + 1}


def test_the_schema_comes_from_the_signature_and_docstring(one, server):
    server.script = steps(
        call("move", point={"x": "1"}), call("move", point={"x": 1}, way="in"), Say("ok")
    )
    row = one({"tools": [move]}, outputs="moved")
    (tool,) = column(server.requests[0].body["tools"], "function")
    properties = tool["parameters"]["properties"]
    assert (tool["description"], tool["parameters"]["required"]) == ("Move a point.", ["point"])
    assert list(properties) == ["point", "way"]
    assert properties["point"]["properties"] == {"x": {"type": "integer"}}
    assert column(properties.values(), "description") == ["where it is, at present", "which way"]
    assert server.requests[2].results[0] == '{"x":2}'
    assert "bad arguments" in server.requests[2].results[1]
    assert row["artifacts"] == ["artifacts/1/moved"]


def test_exceptions_and_timeouts_go_back_to_the_model(one, server):
    release = threading.Event()

    def crash() -> str:
        raise KeyError("gone")

    def leave() -> str:
        sys.exit(3)

    def block() -> None:
        release.wait(30)

    async def dawdle() -> None:
        await anyio.sleep(30)

    results = []
    for tools, timeout_s in (([crash, leave], 30), ([block, dawdle], 0.1)):
        server.script = steps(*(call(tool.__name__) for tool in tools), Say("done"))
        assert one({"tools": tools}, tool_timeout=timeout_s)["status"] == "ok"
        results += server.requests[-1].results
    release.set()
    assert results == [
        "Error: KeyError: 'gone'",
        "Error: SystemExit: 3",
        "Error: block timed out after 0.1 s.",
        "Error: dawdle timed out after 0.1 s.",
    ]


def test_sync_tools_do_not_block_each_other(run, server):
    everyone = threading.Barrier(50, timeout=30)

    def meet() -> int:
        return everyone.wait()

    server.script = lambda r: Say(r.results[0]) if r.results else call("meet")
    rows = run([{"prompt": "go"}] * 50, tools=[meet], concurrency=50).results()
    assert sorted(map(int, column(rows, "output"))) == list(range(50))


def test_tools_from_a_file_are_offered_and_keep_off_standard_output(server):
    source = "async def double(n: int):\n    print('hi')\n    return 2 * n"
    Path("mine.py").write_text(f"import batchrun\n@batchrun.tool\n{source}")
    server.script = lambda r: Say(r.results[0]) if r.results else call("double", n=21)
    done = cli("run", write_jobs(["a"]), "--tools-from", "mine.py", "-o", "out")
    assert rows_of()[0]["output"] == "42"
    assert done.stdout.count("\n") == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(:", "SyntaxError"),
        ("x = 1", "has no tools"),
        ("@batchrun.tool\ndef f(a): ...", "a has no type annotation"),
        ("@batchrun.tool\ndef bash(a: str): ...", "bash is taken"),
    ],
)
def test_a_bad_tool_file_is_refused(run, source, cause):
    Path("mine.py").write_text(f"import batchrun\n{source}")
    with pytest.raises(ValueError, match=cause):
        run(["a"], tools_from="mine.py")


def test_a_tool_that_never_returns_does_not_keep_the_command_from_exiting(server, start):
    Path("mine.py").write_text("import batchrun, time\n@batchrun.tool\ndef hang(): time.sleep(600)")
    server.script = steps(call("hang"), Say("done"))
    runner = start("run", write_jobs(["a"]), "--tools-from", "mine.py", "--tool-timeout", 0.1)
    assert runner.wait(timeout=30) == 0
