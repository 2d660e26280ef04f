import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest

import batchrun
from tests.support.helpers import (
    FIXTURES,
    cli,
    column,
    manifest_of,
    numbered,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.server import STALL, steps
from tests.support.wire import Say, call

COLUMNS = """id index run_id source_id sample status reason error output data passed model steps
tool_calls attempts retries input_tokens output_tokens cached_tokens cost_usd started_at duration_s
trace artifacts warnings fingerprint metadata
score scores variant request_key score_key
reused_from saved_input_tokens saved_output_tokens saved_usd address parents repo base_commit
cache_saved_usd expected review"""


def test_a_run_leaves_rows_in_order_traces_and_a_manifest(server):
    server.script = lambda r: (
        Say("fine", delay=0.3 * (r.prompt == "a")) if r.results else call("list_files")
    )
    done = cli("run", write_jobs(["a", "b"]))
    assert re.fullmatch(rf"{Path.cwd()}/runs/jobs/\d{{8}}T\d{{6}}Z/results.jsonl\n", done.stdout)
    folder = Path("runs/jobs.latest")
    assert folder.resolve() == Path(done.stdout).parent
    assert [list(row) for row in rows_of(folder)] == [COLUMNS.split()] * 2
    assert column(rows_of(folder), "id") == ["a", "b"]
    kinds = column(read_lines(folder / "traces/a.jsonl"), "kind")
    assert kinds == ["job", "request", "response", "tool", "request", "response", "end"]
    manifest = manifest_of(folder)
    assert (manifest["format"], manifest["state"], manifest["totals"]["ok"]) == (2, "finished", 2)


@pytest.mark.parametrize(("shared", "modes"), [(False, {0o700, 0o600}), (True, {0o755, 0o644})])
def test_modes_are_private_unless_shared(run, shared, modes):
    before = os.umask(0o022)
    done = run([{"prompt": "a", "files": {"d/f": ""}, "outputs": "**"}], shared=shared)
    os.umask(before)
    assert {stat.S_IMODE(p.stat().st_mode) for p in [done.path, *done.path.rglob("*")]} == modes


def test_any_id_gets_a_trace_of_its_own(run):
    ids = ["a", "A", "../up", "a/b", ".", "é", "x" * 300, "x" * 301, "a\nb\0", "-rf"]
    done = run([{"id": name, "prompt": "go"} for name in ids])
    assert len(os.listdir(done.path / "traces")) == len(ids)
    assert [done.trace(name)[0]["id"] for name in ids] == ids


def test_runs_in_one_second_get_folders_of_their_own(run):
    folders = [run(["a"], out=None).path for _ in range(3)]
    assert len(set(folders)) == 3
    assert Path("runs/jobs.latest").resolve() == folders[-1]


def test_no_folder_is_overwritten(run):
    run(["a"], out="out")
    for out, cause in (
        ("out", "--resume"),
        (".", "already has jobs.jsonl"),
        ("jobs.jsonl", "is a file"),
    ):
        with pytest.raises(ValueError, match=cause):
            run(["a"], out=out)
    assert sorted(os.listdir()) == ["jobs.jsonl", "out"]


def test_only_the_copy_runs(run, server):
    server.script = lambda request: Say(f"{Path('jobs.jsonl').write_text('')}")
    assert run(numbered(3000), concurrency=1, limit=300).summary["ok"] == 300


@pytest.mark.parametrize("out", [[], ["-o", "out"], ["-o", "nightly/{date}/{time}"]])
def test_a_run_never_overlaps_another(server, start, out):
    server.script = steps(STALL)
    first = start("run", write_jobs(["a"]), *out)
    wait_until(lambda: server.requests)
    for command in ("run", "check"):
        assert "holds the lock" in cli(command, "jobs.jsonl", *out, expect=4).stderr
    (folder,) = (path.parent for path in Path().rglob("run.json"))
    assert "{" not in str(folder)
    assert batchrun.load(folder).summary["state"] == "running"
    first.kill()
    first.wait()
    assert batchrun.load(folder).summary["state"] == "killed"


def test_a_format_1_run_opens_and_resumes_without_a_request(server):
    shutil.copytree(FIXTURES / "format-1", "old")
    old = batchrun.load("old")
    assert column(old.results(), "output") == ["The code is 4711.", "cut", None]
    assert "4711" in cli("show", "old", "note").stdout
    assert json.loads(cli("show", "old", "note", "--request", 2).stdout)["model"] == "m"
    cli("report", "old")
    cli("export", "old", "--format", "messages", "--to", "train.jsonl")
    cli("run", "old/jobs.jsonl", "-o", "old", "--resume", expect=1)
    assert server.prompts == ["later"]
    assert Path("old/artifacts/note/note.txt").read_text() == "4711"


def test_a_later_format_and_a_damaged_row_are_named(run):
    run(["a", "b"], out="out")
    Path("out/results.jsonl").write_text("{oops\n")
    assert "results.jsonl:1: this line is damaged" in cli("summary", "out", expect=2).stderr
    Path("out/run.json").write_text('{"format": 3}')
    assert "Upgrade" in cli("summary", "out", expect=2).stderr
    assert "not a run folder" in cli("summary", "absent", expect=2).stderr
