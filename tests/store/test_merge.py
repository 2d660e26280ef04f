import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

import batchrun
from batchrun.runner.merge import merge
from batchrun.store.reader import StoredRun
from tests.support.helpers import (
    cli,
    cli_json,
    column,
    manifest_of,
    numbered,
    read_lines,
    rows_of,
    write_jobs,
)
from tests.support.server import Raw, steps

KEEP = {"files": {"f": "x"}, "outputs": "f"}


def test_shards_merge_into_a_run_that_resumes_without_a_request(run, server):
    shards = [run(numbered(7), shard=f"{n}/3", **KEEP).path for n in range(3)]
    assert sorted(server.prompts) == numbered(7)
    assert "not all of the 3 shards" in cli("merge", *shards[:2], "--out", "part").stderr
    cli("merge", *reversed(shards), "--out", "out")
    assert column(rows_of(), "id") == numbered(7)
    assert all(Path("out", row["artifacts"][0]).read_text() == "x" for row in rows_of())
    assert batchrun.load("out").trace("j5")[-1]["status"] == "ok"
    assert (manifest_of()["state"], manifest_of()["spent"]["tokens"]) == ("finished", 7 * 15)
    run(numbered(7), out="out", resume=True, **KEEP)
    assert len(server.requests) == 7


def test_ok_is_preferred_to_failed_to_pending(run, server):
    good = run(numbered(3), limit=1).path
    server.script = steps(Raw(400))
    bad, stopped = run(numbered(3), limit=2).path, run(numbered(3), budget_tokens=0).path
    cli("merge", good, bad, stopped, "--out", "out")
    assert column(rows_of(), "status") == ["ok", "failed", "pending"]
    assert "failed" in column(read_lines("out/superseded.jsonl"), "status")
    assert manifest_of()["state"] == "stopped"


def test_different_work_under_one_id_is_refused(run):
    first, second, third = run(["a"]).path, run(["a"], system="other").path, run(["b"]).path
    assert "'a'" in cli("merge", first, second, "--out", "out", expect=2).stderr
    assert not Path("out").exists()
    cli("merge", first, third, "--out", first, expect=2)
    cli("merge", first, third, "--out", "out")
    assert column(rows_of(), "index") == [0, 1]


@pytest.mark.parametrize(
    ("shards", "pending"), [(["0/2", "1/4"], 3), (["0/2"], 6), (["0/2", "1/2", "0/3"], 0)]
)
def test_pending_jobs_are_those_that_no_shard_ran(run, server, shards, pending):
    said = cli("merge", *(run(numbered(12), shard=s).path for s in shards), "--out", "out").stderr
    assert (f"{pending} of 12 jobs are pending" in said) == bool(pending)
    summary = cli_json("summary", "out", expect=0)
    assert (summary["jobs"], summary["ok"], summary["pending"]) == (12, 12 - pending, pending)
    assert manifest_of()["state"] == ("stopped" if pending else "finished")
    server.requests.clear()
    run(numbered(12), out="out", resume=True)
    assert (len(server.requests), column(rows_of(), "id")) == (pending, numbered(12))


def test_shards_of_a_file_that_grew_between_them_can_be_finished(run, server):
    shards = run(numbered(4), shard="0/3").path, run(numbered(5), shard="1/3").path
    assert "1 of 5 jobs are pending" in cli("merge", *shards, "--out", "out").stderr
    cli("resume", "out")
    assert column(rows_of(), "id") == sorted(server.prompts) == numbered(5)


@pytest.mark.parametrize("name", ["fsync", "rename"])
def test_a_merge_that_fails_at_any_point_can_be_tried_again(run, monkeypatch, name):
    shards = [StoredRun(run(numbered(3), shard=f"{n}/2", **KEEP).path) for n in range(2)]
    real = getattr(os, name)

    def failing(*arguments):
        if next(calls) == moment:
            raise OSError(errno.ENOSPC, "full")
        real(*arguments)

    monkeypatch.setattr(os, name, failing)
    for moment in range(50):
        calls, out = itertools.count(), Path(f"out{moment}").absolute()
        try:
            merge(shards, out, {})
            break
        except OSError:
            assert merge(shards, out, {}).ok == 3
        assert manifest_of(out)["state"] == "finished"
        assert [Path(out, *row["artifacts"]).read_text() for row in rows_of(out)] == ["x"] * 3
    assert 1 < moment < 49


@pytest.mark.parametrize(
    ("selections", "pending"),
    [
        ([{"shard": "0/2"}, {"shard": "1/2", "limit": 2}], 4),
        ([{"shard": "0/2", "only": ["j2"]}, {"shard": "1/2"}], 5),
        ([{"shard": "0/2"}, {"shard": "1/2", "limit": 6}], 0),
        ([{"limit": 3}, {"only": ["j7"]}], 8),
    ],
)
def test_jobs_that_a_narrowed_run_left_out_are_pending(run, server, selections, pending):
    paths = [run(numbered(12), **selection).path for selection in selections]
    said = cli("merge", *paths, "--out", "out").stderr
    assert (f"{pending} of 12 jobs are pending" in said) == bool(pending)
    assert manifest_of()["state"] == ("stopped" if pending else "finished")
    run(numbered(12), out="out", resume=True)
    assert (sorted(server.prompts), column(rows_of(), "id")) == (sorted(numbered(12)), numbered(12))


def test_a_merged_run_still_knows_its_tools_and_where_its_inputs_are(run, server):
    def reusing(number, **options):
        Path("t.py").write_text(f"import batchrun\n@batchrun.tool\ndef f():\n    return {number}")
        return run(jobs, tools_from="t.py", inputs="in.txt", reuse="out", **options)

    Path("data").mkdir()
    Path("data/in.txt").write_text("x")
    jobs = write_jobs(["a", "b"], "data/jobs.jsonl")
    cli("merge", *(reusing(1, shard=f"{n}/2").path for n in range(2)), "--out", "out")
    assert [reusing(number).summary["reused"] for number in (1, 2)] == [2, 0]
    assert batchrun.load("out").score(check="test -s in.txt").summary["passed"] == 2


def test_unlike_shards_are_named_and_a_shard_s_spending_counts_once(run):
    first = run(numbered(4), shard="0/2").path
    second = run(numbered(4), shard="1/2", system="other", expect="x").path
    assert "differ in --system, --expect," in cli("merge", first, second, "--out", "both").stderr
    assert "warning" not in cli("merge", "both", first, "--out", "out").stderr
    assert manifest_of()["spent"]["tokens"] == 4 * 15


def test_shards_are_merged_only_when_they_have_read_the_same_file(server):
    def run_shard(number, jobs):
        cli("run", write_jobs(jobs), "--shard", f"{number}/2", "-o", f"s{number}", "--resume")

    edited = ["new", "a", {"id": "b", "prompt": "edited"}, "c"]
    run_shard(0, "abc")
    run_shard(1, "abc")
    run_shard(0, edited)
    assert "different versions" in cli("merge", "s0", "s1", "-o", "out", expect=2).stderr
    run_shard(1, edited)
    cli("merge", "s0", "s1", "-o", "out")
    assert column(rows_of(), "output") == ["echo: new", "echo: a", "echo: edited", "echo: c"]


def test_a_run_and_an_earlier_copy_of_it_are_counted_once(run):
    shutil.copytree(run(numbered(4), out="whole", limit=2).path, "backup")
    run(numbered(4), out="whole", resume=True)
    cli("merge", "whole", "backup", "--out", "out")
    assert manifest_of()["spent"]["tokens"] == 4 * 15
