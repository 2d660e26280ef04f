"""Folders that 9661f80 wrote. An upgrade mends their verdicts, and pays for nothing again."""

import errno
import itertools
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

import batchrun
from tests.support.batch_server import Batch, BatchServer
from tests.support.helpers import cli, cli_json, column, rows_of
from tests.support.repos import git
from tests.support.wire import Say

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1-scored"
RULES = ["--template", "Label: {{ text }}", "--expect", "{{ gold }}"]
JUDGE = ["--expect-rubric", "It is kind.", "--judge-model", "judge"]


@pytest.fixture(autouse=True)
def released(isolated):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)


def passed(folder):
    return {row["id"]: row["passed"] for row in rows_of(folder)}


@pytest.mark.parametrize("folder", ["rows", "patches", "killed", "batch"])
def test_each_opens(folder):
    assert cli_json("summary", folder)["jobs"] >= 3
    cli("report", folder)


@pytest.mark.parametrize("way", [["-o", "rows", "--resume"], ["-o", "new", "--reuse", "rows"]])
def test_a_wrong_verdict_is_made_again_and_the_judge_is_not_asked(server, way):
    before = passed("rows")
    cli("run", "rows.csv", *RULES, *JUDGE, *way)
    assert (before["b"], passed(way[1]), server.requests) == (True, before | {"b": False}, [])


def test_a_patch_is_checked_again_and_a_lost_workspace_keeps_its_verdict(server):
    git(".", "clone", "-q", "repo.bundle", "repo")
    cli("run", "patches.jsonl", "-o", "patches", "--resume")
    assert passed("patches") == {"honest": True, "cheat": False, "plain": True}
    assert server.requests == []


def test_a_killed_run_asks_only_what_had_no_answer(server):
    server.script = lambda request: Say('{"reason": "", "passed": true}')
    cli("run", "killed.jsonl", *JUDGE, "-o", "killed", "--resume")
    assert [r.prompt for r in server.requests if r.body["model"] == "m"] == ["flying"]
    assert column(rows_of("killed"), "passed") == [True] * 3


def test_an_open_batch_is_collected(server):
    vendor = BatchServer()
    try:
        sent = Batch(**json.loads(Path("vendor.json").read_text()))
        vendor.batches[sent.id] = sent
        db = sqlite3.connect("batch/batches.sqlite")
        moved = "UPDATE batches SET record = CAST(replace(record, ?, ?) AS BLOB)"
        db.execute(moved, ["http://127.0.0.1:40415/v1", vendor.url])
        db.commit()
        db.close()
        flags = "--batch", "--tools", "none", "--base-url", vendor.url
        cli("run", "batch.jsonl", "-o", "batch", "--resume", *flags)
        assert column(rows_of("batch"), "output") == ["echo: one", "echo: two", "echo: two"]
        assert vendor.sizes == [3]
    finally:
        vendor.stop()


def test_a_folder_that_was_first_scored_or_merged_still_resumes_for_free(server):
    cli("merge", "rows", "-o", "merged")
    cli("score", "rows", "--expect", "x")
    for folder in ("rows", "merged"):
        cli("run", "rows.csv", *RULES, *JUDGE, "-o", folder, "--resume")
    assert (passed("rows"), server.requests) == (passed("merged"), [])


@pytest.mark.parametrize("moment", range(4))
def test_an_import_that_is_cut_off_loses_nothing(server, monkeypatch, moment):
    calls, rename = itertools.count(), os.rename

    def failing(*arguments):
        if next(calls) >= moment:
            raise OSError(errno.EIO, "planted")
        rename(*arguments)

    before = column(rows_of("rows"), "output")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="planted"):
        patch.setattr(os, "rename", failing)
        batchrun.run("rows.csv", out="rows", resume=True, template=RULES[1])
    cli("run", "rows.csv", *RULES, *JUDGE, "-o", "rows", "--resume")
    assert (column(rows_of("rows"), "output"), server.requests) == (before, [])
