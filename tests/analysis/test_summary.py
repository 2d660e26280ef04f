import shutil

import pytest

from tests.support.helpers import cli, cli_json
from tests.support.wire import Say


def test_the_figures_of_a_night(night):
    summary = cli_json("summary", night)
    expected = {
        "state": "finished",
        **{"jobs": 6, "ok": 4, "failed": 2, "pending": 0, "checked": 2, "passed": 1},
        **{"input_tokens": 150, "output_tokens": 35, "cached_tokens": 40, "steps": 7},
        "reasons": {"step_limit": 1, "bad_request": 1},
        "pass_rate": 0.5,
        "cost_usd": pytest.approx(220e-6),
        "tools": {"read_file": {"calls": 3, "errors": 2}},
    }
    assert {name: summary[name] for name in expected} == expected
    assert {error["example"] for error in summary["errors"]} == {"spin", "refused"}
    assert summary["dearest"][0] == {"id": "007", "cost_usd": 0.00012, "tokens": 110}
    assert summary["slowest"][0]["duration_s"] == summary["latency_s"]["max"] >= 0.4
    assert {name: m["jobs"] for name, m in summary["by_model"].items()} == {
        "anthropic:other": 1,
        "openai:m": 5,
    }


def test_the_text_holds_the_figures_and_no_escape_code(night):
    text = cli("summary", night, "--by", "team").stdout
    for part in ("4 ok, 2 failed", "1 of 2 (50.0%", "150 in (40 cached)", "By model", "By team"):
        assert part in text
    assert not set(text) & set("\x1b\x07\x9b\u202e")


def test_groups_come_from_metadata(night):
    groups = cli_json("summary", night, "--by", "team")["groups"]
    assert (groups["a"]["pass_rate"], groups["b"]["failed"], groups["(none)"]["ok"]) == (0.5, 2, 1)
    assert "No row has 'taem'" in cli("summary", night, "--by", "taem", expect=2).stderr


def test_samples_give_pass_at_k_and_an_error_over_jobs(server, run):
    server.script = lambda r: Say("yes" if r.body["seed"] < int(r.prompt) else "no")
    summary = run(["0", "1", "4"], samples=4, seed=0, expect="yes").summary
    assert [job["passed"] for job in summary["per_job"].values()] == [0, 1, 4]
    assert summary["pass_at_k"] == pytest.approx({"1": 5 / 12, "2": 0.5, "3": 7 / 12, "4": 2 / 3})
    assert summary["standard_error"] == pytest.approx(0.3005, abs=1e-4)
    assert "pass@4 66.7%" in cli("summary", summary["path"]).stdout


def test_percentiles_are_by_nearest_rank(grown):
    folder = grown(200, lambda n: {"duration_s": 200.0 - n})
    latency = cli_json("summary", folder)["latency_s"]
    assert latency == {"mean": 100.5, "p50": 100, "p90": 180, "p95": 190, "p99": 198, "max": 200}


def read_in_every_way(folder, job):
    assert f"job {job}" in cli("show", folder, job).stdout
    assert cli_json("diff", folder, folder)["regressions"] == []
    assert "<html" in cli("report", folder, "--to", "-").stdout
    for kind in ("csv", "openai-batch", "messages"):
        assert "quick" in cli("export", folder, "--format", kind, "--to", "-").stdout
    cli("export", folder, "--to", "rows.parquet")
    cli("summary", folder)
    summary = cli_json("summary", folder)
    return summary["state"], summary["ok"], summary["pending"]


def test_every_command_reads_a_live_run_and_a_killed_one_that_was_moved(live):
    assert read_in_every_way("out", "held") == ("running", 1, 1)
    live.kill()
    live.wait()
    with open("out/results.jsonl", "a") as results:
        results.write('{"id": "held", "ind')
    assert read_in_every_way(shutil.move("out", "else where"), "held") == ("killed", 1, 1)


def test_every_command_reads_a_stopped_run(live):
    live.terminate()
    live.wait()
    assert read_in_every_way("out", "held") == ("stopped", 1, 1)


def test_a_run_with_no_jobs_can_be_read(run):
    folder = run([], allow_empty=True).path
    assert "0: 0 ok" in cli("summary", folder).stdout
    assert "No job has ended" in cli("report", folder, "--to", "-").stdout
    assert cli_json("diff", folder, folder)["unchanged"] == 0
    assert "0 unchanged" in cli("diff", folder, folder).stdout


def test_a_folder_that_is_no_run_is_named():
    assert "is not a run folder" in cli("summary", ".", expect=2).stderr


def test_rows_are_not_called_jobs_and_a_cut_list_says_so(grown):
    def row(n):
        return {"source_id": f"s{n // 2}", "passed": True, "variant": "v", "steps": int(n == 0)}

    text = cli("summary", grown(86, row)).stdout
    assert "rows     86: 86 ok" in text and "rows  ok  failed" in text
    assert "s39 v  2/2\n  and 3 more" in text and "1 reply, 0 tool calls" in text
