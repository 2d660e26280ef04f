import json
import random
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.helpers import (
    cli,
    column,
    manifest_of,
    numbered,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.server import STALL, Raw, steps
from tests.support.wire import Say, call


def answers_in(row, folder="out"):
    return [event["text"] for event in read_lines(Path(folder, row["trace"])) if "text" in event]


@pytest.fixture
def resume(run, server):
    """Run into the one folder. Returns the prompts that were asked."""

    def resume_with(jobs, **options):
        server.requests.clear()
        run(jobs, out="out", resume=True, retries=0, **options)
        return sorted(set(server.prompts))

    return resume_with


def test_only_new_and_edited_jobs_run_and_replaced_rows_are_kept(resume):
    resume(["a", "b", "c", "gone"])
    jobs = [
        "new",
        {"id": "c", "prompt": "c", "metadata": {"m": 1}, "max_steps": 3, "timeout": 9},
        {"id": "b", "prompt": "b2"},
        "a",
    ]
    assert resume(jobs) == ["b2", "new"]
    assert column(rows_of(), "output") == ["echo: new", "echo: c", "echo: b2", "echo: a"]
    assert (rows_of()[1]["index"], rows_of()[1]["metadata"]) == (1, {"m": 1})
    assert column(read_lines("out/superseded.jsonl"), "output") == ["echo: b", "echo: gone"]
    for row in [*rows_of(), *read_lines("out/superseded.jsonl")]:
        assert answers_in(row) == [row["output"]]


def test_a_changed_input_or_setting_is_an_edit(resume):
    jobs = [{"prompt": "a", "inputs": "data"}, "b"]
    Path("data").write_text("1")
    resume(jobs)
    Path("data").write_text("2")
    assert resume(jobs, concurrency=3, stream=False) == ["a"]
    assert resume(jobs, temperature=0) == ["a", "b"]


def test_which_failures_run_again(resume, server):
    replies = {
        "500": Raw(500),
        "400": Raw(400),
        "cut": Say("so far", is_cut=True),
        "loop": call("list_files"),
        "ok": Say("fine"),
    }
    server.script = lambda request: replies[request.prompt]
    resume(replies, max_steps=2)
    assert resume(replies, max_steps=1) == ["500"]
    assert resume(replies, max_steps=3) == ["500", "loop"]
    assert resume(replies, max_steps=3, max_tokens=5000) == ["500", "cut"]
    assert resume(replies, max_steps=3, retry_failed=True) == ["400", "500", "cut", "loop"]


def test_selection_applies_to_the_file_and_keeps_other_rows(resume):
    assert resume(numbered(6), limit=2) == ["j0", "j1"]
    assert resume(numbered(6), limit=2) == []
    assert resume(numbered(6), shard="1/2", only=["j2", "j3", "j5"], limit=1, system="x") == ["j3"]
    assert column(rows_of(), "id") == ["j0", "j1", "j3"]
    assert resume(numbered(6), forget="system") == ["j2", "j3", "j4", "j5"]


@pytest.mark.parametrize("killed", [False, True])
def test_a_narrowed_resume_leaves_the_run_unfinished(server, start, killed):
    server.script = lambda r: STALL if r.prompt == "j20" and r.tries == 1 else Say("done")
    runner = start("run", write_jobs(numbered(40)), "-c", 1)
    wait_until(lambda: "j20" in server.prompts)
    (runner.kill if killed else runner.terminate)()
    runner.communicate()
    (folder,) = Path("runs/jobs").iterdir()
    assert "19 job(s) that" in cli("run", "jobs.jsonl", "--resume", "--only", "j39").stderr
    assert manifest_of(folder)["state"] == "stopped"
    server.requests.clear()
    cli("run", "jobs.jsonl", "--resume")
    assert sorted(server.prompts) == numbered(39)[20:]
    assert column(rows_of(folder), "status") == ["ok"] * 40


def test_the_copy_of_jobs_with_inputs_runs_again_as_the_manual_says(run, server):
    Path("data").write_text("1")
    run([{"prompt": "a", "inputs": "data"}], out="out")
    with open("out/jobs.jsonl") as copy:
        cli("run", "-", "-o", "again", stdin=copy)
    assert column(rows_of("again"), "fingerprint") == column(rows_of(), "fingerprint")


def test_without_out_a_resume_on_half_the_file_does_not_end_the_run(run, server):
    first = run(numbered(9), out=None, concurrency=1, budget_tokens=5 * 15).path
    for count in (3, 2, 9):
        assert run(numbered(count), out=None, resume=True, budget_tokens=999).path == first
    assert sorted(server.prompts) == numbered(9)


def test_rows_that_were_cut_or_lost_their_ledger_are_not_asked_again(resume):
    resume(["a", "b"])
    before = rows_of()
    Path("out/results.jsonl").write_bytes(Path("out/results.jsonl").read_bytes()[:-20])
    assert (resume(["a", "b"]), rows_of()) == ([], before)
    Path("out/ledger.sqlite").unlink()
    assert (resume(["a", "b"]), rows_of()) == ([], before)


def test_a_job_that_was_cut_off_goes_on_in_its_trace_and_bears_its_cost(resume, server):
    server.script = steps(call("list_files"), Say("done"))
    resume(["a"], budget_tokens=1)
    trace = Path("out/traces/a.jsonl")
    trace.write_bytes(trace.read_bytes()[:-20])
    resume(["a"], budget_tokens=999)
    assert column(read_lines(trace), "kind").count("resume") == 1
    assert (
        rows_of()[0]["input_tokens"] + rows_of()[0]["output_tokens"]
        == manifest_of()["spent"]["tokens"]
    )


JOBS = st.lists(
    st.tuples(st.sampled_from([None, None, None, "x", "y"]), st.sampled_from("abc")),
    min_size=1,
    max_size=6,
)


@settings(max_examples=40)
@given(st.lists(JOBS, min_size=2, max_size=4))
def test_after_any_edits_no_work_is_repeated_and_each_trace_is_its_jobs(resume, server, files):
    shutil.rmtree("out", ignore_errors=True)
    paid = Counter()
    for written in files:
        named = {name: prompt for name, prompt in written if name}
        nameless = [prompt for name, prompt in written if not name]
        resume(
            [{"prompt": p} for p in nameless] + [{"id": n, "prompt": p} for n, p in named.items()]
        )
        assert Counter(server.prompts) == Counter([*nameless, *named.values()]) - paid

        paid.update(server.prompts)
        jobs = [*((None, prompt) for prompt in nameless), *named.items()]
        assert column(rows_of(), "id") == [name or str(n) for n, (name, _) in enumerate(jobs, 1)]
        assert column(rows_of(), "output") == [f"echo: {prompt}" for _, prompt in jobs]
        rows = rows_of() + read_lines("out/superseded.jsonl")
        assert all(answers_in(row) == [row["output"]] for row in rows)
        assert len(set(column(rows, "trace"))) == len(rows) == paid.total()


def test_killed_at_random_moments_no_job_is_lost_doubled_or_asked_again(server, start):
    dice = random.Random(1)
    server.script = steps(call("list_files"), Say("done"))
    results, kills, round_ = Path("out/results.jsonl"), 0, 0

    def stamp(name):
        path = Path("out", name)
        return path.stat().st_mtime_ns if path.exists() else None

    while kills < 12:
        # Each round edits every tenth job, so that rows are also superseded.
        round_ += 1
        prompts = [f"j{n} v{round_ if n % 10 == 0 else 0}" for n in range(100 + 20 * round_)]
        write_jobs({"id": f"j{n}", "prompt": prompt} for n, prompt in enumerate(prompts))
        answered = set()
        while True:
            server.requests.clear()
            before = stamp("run.json")
            runner = start("run", "jobs.jsonl", "-o", "out", "--resume", "-c", 8)
            while stamp("run.json") == before and runner.poll() is None:
                time.sleep(0.001)
            # The aim is at the resume, the work, or the final rewrite.
            aim = dice.choice(["resume", "work", "work", "rewrite"])
            if aim == "rewrite":
                wait_until(lambda r=runner: r.poll() is not None or Path("out/.reserve").exists())
                while Path("out/.reserve").exists() and runner.poll() is None:
                    time.sleep(0.0002)
            time.sleep(dice.uniform(0, {"resume": 0.03, "work": 0.15, "rewrite": 0.004}[aim]))
            runner.kill()
            runner.communicate()
            assert runner.returncode in (0, -9)
            assert not answered & set(server.prompts)
            rows = read_lines(results)
            assert len(set(column(rows, "id"))) == len(rows)
            now = {prompt for prompt in prompts if prompt.endswith("v0")}
            have = {f"{row['id']} v0" for row in rows} & now
            assert answered <= have
            answered = have
            kills += runner.returncode == -9
            if (
                json.loads(Path("out/run.json").read_text())["state"] == "finished"
                or aim == "rewrite"
            ):
                break
    cli("run", "jobs.jsonl", "-o", "out", "--resume")
    assert column(rows_of(), "id") == numbered(len(prompts))
    assert set(column(rows_of(), "output")) == {"done"}
    superseded = Path("out/superseded.jsonl").read_text().splitlines()
    assert len(set(superseded)) == len(superseded) > 0
    for row in rows_of():
        assert read_lines(Path("out", row["trace"]))[-1]["status"] == "ok"
