from pathlib import Path

import batchrun
from tests.support.helpers import cli, column, manifest_of, numbered, read_lines, rows_of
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
    assert len(read_lines("out/superseded.jsonl")) == 3
    assert manifest_of()["state"] == "stopped"


def test_different_work_under_one_id_is_refused(run):
    first, second, third = run(["a"]).path, run(["a"], system="other").path, run(["b"]).path
    assert "'a'" in cli("merge", first, second, "--out", "out", expect=2).stderr
    assert not Path("out").exists()
    cli("merge", first, third, "--out", first, expect=2)
    cli("merge", first, third, "--out", "out")
    assert column(rows_of(), "index") == [0, 1]
