import os
import re
from pathlib import Path

import pytest

from tests.support.server import STALL, steps
from tests.support.wire import Say, call

FILES = {"a.txt": "one\ntwo\nthree\n", "sub/b.txt": "aa", "binary": "\0"}


@pytest.fixture
def use(one, server):
    """Make these calls in one job, and return what the model was told."""

    def make_calls(*calls, settings=None, **fields):
        server.script = steps(*calls, Say("done"))
        assert one(settings, **{"files": FILES, **fields})["status"] == "ok"
        return server.requests[-1].results

    return make_calls


def test_files_are_written_edited_listed_and_read(use):
    assert use(
        call("write_file", path="new/deep/c.txt", content="héllo"),
        call("edit_file", path="./new/deep/c.txt", old="é", new="e"),
        call("read_file", path="/workspace/new/deep/c.txt"),
        call("list_files", path=None),
        call("read_file", path="a.txt", offset="2", limit=1),
        call("read_file", path="a.txt", offset=2),
    )[2:] == ["hello", "a.txt\nbinary\nnew/\nsub/", "two\n", "two\nthree\n"]


@pytest.mark.parametrize(
    ("made", "told"),
    [
        (call("bash", command="true"), "unknown tool 'bash'. The tools are: read_file"),
        (call("read_file"), "missing required field `path`"),
        (call("read_file", path="a.txt", mode="r"), "unknown field `mode`"),
        (call("read_file", path=["a.txt"]), "Expected `str`"),
        (call("read_file", path="absent"), "No such file"),
        (call("read_file", path="sub"), "is a folder"),
        (call("read_file", path="binary"), "not a text file"),
        (call("read_file", path="a.txt", offset=9), "ends before line 9"),
        (call("read_file", path="a\0b"), "outside the workspace"),
        (call("read_file", path="x" * 300), "too long"),
        (call("write_file", path="sub", content=""), "Is a directory"),
        (call("write_file", path="", content=""), "names no file"),
        (call("edit_file", path="a.txt", old="four", new=""), "is not in"),
        (call("edit_file", path="sub/b.txt", old="a", new=""), "occurs 2 times"),
    ],
)
def test_a_failed_call_goes_back_as_text(use, made, told):
    (result,) = use(made)
    assert result.startswith("Error: ")
    assert told in result


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\nd\r\n", "b\nc", "x\ny\nz", b"a\r\nx\r\ny\r\nz\r\nd\r\n"),
        (b"a\r\nb\r\nc", "\nb\n", "\n", b"a\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "a\r\nb\r\n", "a\nb\n", b"a\nb\n"),
        (b"a\r\nb\r\n", "a\r", "c\r", b"c\r\nb\r\n"),
        (b"\r\n" * 99 + b"a\nb\nc\r\n", "a\nb", "x\ny", b"\r\n" * 99 + b"x\ny\nc\r\n"),
        (b"\xef\xbb\xbfcaf\xe9\r\na\r\nb", "a\nb", "c", b"\xef\xbb\xbfcaf\xe9\r\nc"),
    ],
)
def test_an_edit_keeps_line_ends_and_other_bytes(use, before, old, new, after):
    Path("f").write_bytes(before)
    edit = call("edit_file", path="f", old=old, new=new)
    assert use(edit, inputs=["f"], outputs=["f"], settings={"out": "out"}) == ["Edited f."]
    assert Path("out/artifacts/1/f").read_bytes() == after


def test_an_edit_keeps_the_mode(use):
    results = use(
        call("bash", command="chmod 654 a.txt"),
        call("edit_file", path="a.txt", old="one", new="1"),
        call("bash", command="stat -c %a a.txt"),
        tools="all",
    )
    assert results[-1] == "654\n[exit code 0]"


@pytest.mark.parametrize(
    ("encoding", "told"),
    [("utf-16", "UTF-16"), ("utf-16-be", "UTF-16"), ("utf-32", "UTF-32"), ("cp1252", "not UTF-8")],
)
def test_another_encoding_is_named_as_the_cause(use, encoding, told):
    Path("f").write_text("a visit to the café", encoding)
    edit = call("edit_file", path="f", old="caf\ufffd", new="bar")
    assert all(told in result for result in use(call("read_file", path="f"), edit, inputs=["f"]))


def test_no_path_leads_outside(use):
    canary = Path("canary").absolute()
    canary.write_text("secret")
    paths = [str(canary), "../../../work/canary", "sub/../../../../work/canary"]
    calls = [call("read_file", path=path) for path in paths]
    calls += [call("write_file", path=path, content="x") for path in paths]
    assert all("outside the workspace" in result for result in use(*calls))
    assert canary.read_text() == "secret"


def test_long_output_keeps_its_start_and_end(use):
    files = {"long": "start" + "x" * 5000 + "end"}
    (result,) = use(call("read_file", path="long"), files=files, settings={"max_tool_output": 100})
    assert re.fullmatch(r"startx{45}\n\[... 4908 of 5008 bytes cut ...\]\nx{47}end", result)


def test_a_write_over_the_cap_leaves_the_old_file(use):
    results = use(
        call("write_file", path="a.txt", content="x" * 101),
        call("read_file", path="a.txt"),
        settings={"max_file_size": 100},
    )
    assert "limit of 100 bytes" in results[0]
    assert results[1] == FILES["a.txt"]


def test_the_time_is_given_in_utc(use):
    (result,) = use(call("get_current_time"), tools=["get_current_time"])
    assert re.match(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\dZ", result)


@pytest.mark.parametrize(
    ("glob", "names"),
    [("*.txt", ["a.txt"]), ("**/*.txt", ["a.txt", "sub/b.txt"]), ("sub", ["sub/b.txt"]), ("z", [])],
)
def test_outputs_are_globs(one, glob, names):
    row = one(files=FILES, outputs=[glob])
    assert row["artifacts"] == [f"artifacts/1/{name}" for name in names]
    assert bool(row["warnings"]) == (not names)


def test_outputs_are_kept_and_the_workspace_removed_when_a_job_fails(one, server):
    server.script = steps(call("write_file", path="out.txt", content="partial"), STALL)
    row = one({"out": "out", "keep_workspace": "failed"}, outputs="out.txt", files=FILES, timeout=2)
    assert row["reason"] == "timeout"
    assert Path("out", row["artifacts"][0]).read_text() == "partial"
    assert Path("out/workspaces/1/sub/b.txt").read_text() == "aa"
    assert os.listdir(os.environ["TMPDIR"]) == []


def test_a_job_that_touches_no_file_gets_no_folder(one, server):
    server.script = lambda request: Say(str(os.listdir(os.environ["TMPDIR"])))
    assert one()["output"] == "[]"
    assert "batchrun-jobs" in one(files=FILES)["output"]
