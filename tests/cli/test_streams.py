"""Output that cannot be written, is not read, or goes to a terminal."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import (
    COMMAND,
    ESCAPES,
    cli,
    column,
    full_pipe,
    on_terminal,
    rows_of,
    write_jobs,
)
from tests.support.server import STALL, steps
from tests.support.wire import Say, call

PRINTING = [
    "summary out",
    "show out a",
    "diff out out --json",
    "export out --format csv --to -",
    "report out",
    "check jobs.jsonl",
    "--help",
]


@pytest.mark.parametrize(
    "words", [*(f"{words} >/dev/full" for words in PRINTING), "summary out >&-"]
)
def test_output_that_cannot_be_written_is_an_error(run, words):
    run(["a"], out="out")
    command = ["sh", "-c", f'"$@" {words}', "sh", *COMMAND]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert done.stderr.startswith("error: Cannot write to standard output: ")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize("words", ["summary out", "export out --format csv --to -", "--help"])
def test_a_reader_that_leaves_is_no_error(run, start, words):
    run(["a"], out="out")
    with full_pipe() as (reader, writer):
        reader.close()
        process = start(*words.split(), stdout=writer)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)


def test_an_unread_pipe_does_not_hold_a_run_past_its_deadline(server, start):
    server.script = steps(STALL)
    with full_pipe() as (_, writer):
        process = start("run", write_jobs(["a"]), "--deadline", 3, stdout=writer)
        assert "nothing reads it" in process.communicate(timeout=60)[1]
    assert process.returncode == 3


@pytest.mark.parametrize("has_ended", [False, True])
def test_an_unread_pipe_does_not_keep_a_signal_out(server, start, has_ended):
    def script(request):
        if not has_ended:
            process.terminate()
        return Say("fine") if has_ended else STALL

    server.script = script
    with full_pipe() as (_, writer):
        process = start("run", write_jobs(["a"]), stdout=writer)
        if has_ended:
            assert process.stderr.readline().startswith("1 ok")
            process.terminate()
        assert process.wait(60) == (-signal.SIGTERM if has_ended else 143)


def test_a_slow_reader_gets_everything(server, start):
    with full_pipe() as (reader, writer):
        process = start("run", write_jobs(["a"]), "--json", stdout=writer)
        writer.close()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        assert json.loads(reader.read().lstrip("x"))["ok"] == 1


def test_what_a_tool_prints_neither_blocks_the_run_nor_joins_its_output(server, start):
    Path("mine.py").write_text(
        "import os, sys, batchrun\n"
        "@batchrun.tool\n"
        "async def chat(is_direct: bool) -> str:\n"
        "    print('one')\n"
        "    print('two', file=sys.stderr)\n"
        "    return str(is_direct and os.system('echo three'))\n"
    )
    common = ["run", write_jobs(["a"]), "--tools-from", "mine.py"]
    server.script = steps(call("chat", is_direct=True), Say("fine"))
    done = cli(*common)
    assert done.stderr.startswith("one\ntwo\nthree\n") and done.stdout.count("\n") == 1
    server.script = steps(call("chat", is_direct=False), Say("fine"))
    with full_pipe() as (_, writer):
        assert start(*common, "-o", "out", stderr=writer).wait(60) == 0
    assert column(rows_of(), "output") == ["fine"]


def test_a_request_is_escaped_and_still_the_same_json(server, run):
    run([{"id": "a", "prompt": ESCAPES}], out="out")
    printed = cli("show", "out", "a", "--request", 1).stdout
    assert printed.isascii()
    assert json.loads(printed) == json.loads(server.requests[0].data)


@pytest.mark.parametrize(
    "words",
    [
        *(["export", "out", "--to", "-", "--format", kind] for kind in ("csv", "messages")),
        ["report", "out", "--to", "-"],
        ["run", "jobs.jsonl", "-o", ESCAPES],
        ["summary", "out", ESCAPES],
    ],
    ids=["csv", "messages", "report", "path", "argument"],
)
def test_escape_codes_stay_text_on_a_terminal(run, words):
    run([{"id": "a", "prompt": ESCAPES}], out="out")
    shown = on_terminal(*words)
    assert "202e" in shown
    assert not [code for code in ("\x1b[2J", "\x1b]", "\x07", "\x9b", "\u202e") if code in shown]


def test_a_program_gets_paths_and_exports_as_they_are(server):
    path = cli("run", write_jobs([ESCAPES]), "-o", ESCAPES).stdout
    assert os.path.isfile(path.removesuffix("\n"))
    assert ESCAPES in cli("export", ESCAPES, "--format", "csv", "--to", "-").stdout
