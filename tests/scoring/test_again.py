"""New rules for answers that are paid for: `score`, and a resume."""

import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchrun
from batchrun.core.job import RULE_FIELDS
from tests.support.helpers import (
    FIXTURES,
    cli,
    cli_json,
    column,
    manifest_of,
    numbered,
    read_lines,
    rows_of,
    saved_answers,
    wait_until,
    write_jobs,
)
from tests.support.server import STALL, steps
from tests.support.wire import Say, call

JUDGE = "--expect-rubric", "It is kind.", "--judge-model", "judge"
WRITING = steps(call("bash", command="echo 'echo hi' > run; chmod +x run"), Say("done"))


def test_score_replaces_the_rules_and_fills_them_from_metadata(server):
    server.script = lambda r: Say(r.prompt, is_cut=r.prompt == "cut")
    jobs = [{"id": n, "prompt": n, "gold": 17, "expect": "1"} for n in ("17", "170", "cut")]
    cli("run", write_jobs(jobs), "-o", "out", expect=1)
    before, server.script = rows_of(), None
    flags = "--expect-number", "{{ gold }}", "--expect-exact", "{{ id }}", "--max-failed", 0.5
    assert cli_json("score", "out", *flags)["passed"] == 1
    assert [(row["passed"], row["score"]) for row in rows_of()] == [
        (True, 1),
        (False, 0.5),
        (False, None),
    ]
    for name in ("output", "status", "request_key", "input_tokens", "started_at"):
        assert column(rows_of(), name) == column(before, name)
    assert (manifest_of()["totals"]["passed"], rows_of()[1]["warnings"]) == (1, [])
    assert "--fail-under" in cli("score", "out", *flags, "--fail-under", 0.9, expect=1).stderr
    scored = rows_of()
    cli("run", "jobs.jsonl", "-o", "out", "--resume", expect=1)
    assert (rows_of(), len(server.requests)) == (scored, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no rule to score by"),
        (["--expect", "{{ gold }}"], "Job b: --expect failed"),
        (["--expect-rubric", "{{ gold }}", "--judge-model", "judge"], "Job b: --expect-rubric"),
        (["--expect-rubric", "a"], "--judge-model"),
        (["--fill", "system=a"], "is no rule"),
    ],
)
def test_a_score_that_cannot_work_changes_and_pays_nothing(run, server, flags, message):
    run([{"id": "a", "prompt": "a", "gold": "x"}, "b"], out="out")
    before = {path: path.read_bytes() for path in Path("out").rglob("*.json*")}
    assert message in cli("score", "out", *flags, expect=2).stderr
    assert {path: path.read_bytes() for path in Path("out").rglob("*.json*")} == before
    assert len(server.requests) == 2


def test_score_does_not_touch_a_live_run(server, start):
    server.script = lambda request: STALL
    start("run", write_jobs(["a"]), "-o", "out")
    wait_until(lambda: server.requests)
    cli("score", "out", "--expect", "a", expect=4)


def test_a_resume_with_other_rules_asks_nothing(run, server):
    server.script = lambda r: Say(r.prompt, is_cut=r.prompt == "cut")
    run([{"prompt": p} for p in ("1", "2", "cut")], out="out", expect="1")
    jobs = write_jobs([{"prompt": p} for p in ("cut", "2", "1")])
    command = jobs, "-o", "out", "--resume", "--expect-number", 2
    assert "2 answer(s) will be scored again" in cli("check", *command).stderr
    cli("run", *command, expect=1)
    fresh = list(run(jobs, expect_number=2).results())
    for name in ("output", "passed", "scores", "fingerprint", "score_key"):
        assert column(rows_of(), name) == column(fresh, name)
    unscored = run(jobs, out="out", resume=True, forget=RULE_FIELDS)
    assert column(unscored.results(), "passed") == [None] * 3
    assert (len(server.requests), read_lines("out/superseded.jsonl")) == (6, [])


def test_more_samples_keep_the_first(run, server):
    run(["a"], out="out")
    done = run(["a"], out="out", resume=True, samples=3)
    assert (column(done.results(), "id"), len(server.requests)) == (["a#1", "a#2", "a#3"], 3)
    assert done.trace("a#1")[0]["id"] == "a"


def test_a_released_folder_gets_new_rules_both_ways(server):
    for name in ("scored", "resumed"):
        shutil.copytree(FIXTURES / "format-1", name)
    model = manifest_of("scored")["settings"]["model"]
    cli("score", "scored", "--check", "grep -qf note.txt", "--max-failed", 1)
    assert rows_of("scored")[0]["scores"][0]["got"] == "exit 0"
    lines = read_lines("resumed/jobs.jsonl")
    lines[0]["expect"] = "4712"
    for name in ("scored", "resumed"):
        cli("run", write_jobs(lines), "-m", model, "-o", name, "--resume", "--only", "note")
        assert [(v["expected"], v["passed"]) for v in rows_of(name)[0]["scores"]] == [
            ("4712", False)
        ]
    assert server.requests == []


def test_a_check_is_repeated_on_a_workspace_that_no_tool_changed(run, server, monkeypatch):
    Path("data").mkdir()
    Path("data/in.txt").write_text("kept")
    server.script = steps(call("read_file", path="in.txt"), Say("done"))
    jobs = write_jobs([{"prompt": "a", "inputs": "in.txt", "files": {"f": "own"}}], "data/j.jsonl")
    done = run(jobs, check="touch left; false")
    monkeypatch.chdir("/")
    (row,) = done.score(check="test ! -e left && cat in.txt f").results()
    assert (row["passed"], row["scores"][0]["note"]) == (True, "keptown")
    (done.path.parent / "data/in.txt").write_text("changed")
    (row,) = done.score(check="true").results()
    assert (row["reason"], len(server.requests)) == ("check_error", 2)


def test_a_check_is_repeated_on_a_kept_workspace_without_the_last_one_s_files(run, server):
    server.script = WRITING
    options = {"out": "out", "tools": "bash", "keep_workspace": "always"}
    done = run(["a"], check="touch left", check_files={"hidden": ""}, **options)
    assert next(done.score(check="ls; ./run").results())["scores"][0]["note"] == "run\nhi"
    (row,) = run(["a"], check="./run", resume=True, **options).results()
    assert (row["passed"], len(server.requests)) == (True, 2)


def test_a_lost_workspace_is_said_to_be_and_only_a_new_check_runs_the_job_again(run, server):
    server.script = WRITING
    options = {"out": "out", "tools": "bash", "resume": True}
    run(["a"], check="./run", **options)
    (row,) = run(["a"], check="./run", expect="done", **options).results()
    assert (row["passed"], len(server.requests)) == (True, 2)
    assert "cannot be rebuilt" in cli("score", "out", "--check", "./run 2", expect=1).stderr
    assert rows_of()[0]["output"] == "done"
    for check, requests in (("./run", 2), ("./run 2", 4), ("./run", 4)):
        (row,) = run(["a"], check=check, **options).results()
        assert (row["passed"], len(server.requests)) == (True, requests)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
@pytest.mark.parametrize("way", ["run", "resume", "score"])
def test_an_end_in_the_middle_of_judging_loses_nothing(server, start, judged, asked, way, how):
    command = ["run", write_jobs(numbered(8)), "-o", "out", "--resume"]
    if way != "run":
        cli(*command)
    command = [*(["score", "out"] if way == "score" else command), *JUDGE]

    def verdicts():
        traces = Path("out/traces").glob("*")
        return sum(column(read_lines(trace), "kind").count("verdict") for trace in traces)

    def script(request):
        is_late = request.body["model"] == "judge" and request.prompt.partition("echo: j")[2] >= "5"
        return STALL if is_late else judged(request)

    server.script = script
    process = start(*command)
    wait_until(lambda: asked("judge") == 8 and verdicts() == 5)
    process.send_signal(how)
    process.wait(60)
    server.script = judged
    cli(*command)
    assert (column(rows_of(), "passed"), asked("m"), asked("judge")) == ([False] * 8, 8, 11)
    assert manifest_of()["spent"]["tokens"] == 8 * 135


def test_a_stop_during_a_check_keeps_the_workspace_for_the_next(server, start):
    server.script = WRITING
    flags = "--tools", "bash", "--keep-workspace", "always", "--resume", "--check"
    command = "run", write_jobs(["a"]), "-o", "out", *flags
    process = start(*command, "sleep 60")
    wait_until(saved_answers)
    process.terminate()
    process.wait(60)
    cli(*command, "./run")
    assert (column(rows_of(), "passed"), len(server.requests)) == ([True], 2)


def test_a_check_on_a_workspace_of_the_first_release_says_what_it_may_lack(server):
    shutil.copytree(FIXTURES / "format-1", "old")
    trace = Path("old/traces/note.jsonl")
    trace.write_text(trace.read_text().replace("read_file", "bash"))
    shutil.copytree("old/artifacts", "old/workspaces")
    row = next(batchrun.load("old").score(check="test -f note.txt").results())
    assert (row["passed"], "version 0.1" in row["warnings"][0]) == (True, True)


def test_a_kill_during_a_check_keeps_the_answer(server, start):
    command = "run", write_jobs(["a"]), "-o", "out", "--resume", "--check"
    process = start(*command, "sleep 60")
    wait_until(saved_answers)
    process.kill()
    process.wait()
    cli("merge", "out", "-o", "merged")
    assert column(rows_of("merged"), "output") == ["echo: a"]
    cli(*command, "grep -q echo")
    assert (column(rows_of(), "passed"), len(server.requests)) == ([True], 1)


RULES = st.fixed_dictionaries(
    {}, optional={"expect": st.sampled_from("12"), "expect_number": st.sampled_from("123")}
)
STEP = st.tuples(st.permutations("123"), RULES, st.sampled_from(["score", None, 1]))


@settings(max_examples=25)
@given(history=st.lists(STEP, max_size=4), has_ids=st.booleans(), rules=RULES)
def test_no_history_of_rules_asks_twice(server, history, has_ids, rules):
    shutil.rmtree("out", ignore_errors=True)
    server.requests.clear()

    def resume(order, rules, limit=None):
        jobs = [{"prompt": word, "id": word if has_ids else None} for word in order]
        return batchrun.run(jobs, out="out", resume=True, limit=limit, forget=RULE_FIELDS, **rules)

    done = resume("123", {})
    for order, then, how in history:
        if how == "score":
            done.score(**then or {"expect": "x"})
        else:
            resume(order, then, how)
    rows = resume("123", rules).results()
    wanted = [all(value == word for value in rules.values()) if rules else None for word in "123"]
    assert (column(rows, "passed"), len(server.requests)) == (wanted, 3)
