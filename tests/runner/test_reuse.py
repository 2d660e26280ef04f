import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchrun
from tests.support.helpers import (
    FIXTURES,
    cli,
    cli_json,
    column,
    read_lines,
    rows_of,
    saved_answers,
    wait_until,
    write_jobs,
)
from tests.support.server import STALL, Raw, steps
from tests.support.wire import Say, call


def prompts(numbers):
    return [{"prompt": f"row {number}"} for number in numbers]


def test_a_second_night_asks_only_for_its_new_rows(server):
    def night(name, numbers):
        server.requests.clear()
        flags = "-o", f"runs/{name}", "--reuse", "runs", "--price", "1000,2000", "--tools", "none"
        return cli("run", write_jobs(prompts(numbers)), *flags).stderr

    assert "holds no run yet" in night("a", range(300))
    assert "Reused: 300 answer(s), which saved 4,500 tokens and $6.00" in night(
        "b", range(302, -1, -1)
    )
    assert sorted(server.prompts) == ["row 300", "row 301", "row 302"]
    first = cli_json("summary", "runs/a")["run_id"]
    shutil.rmtree("runs/a")
    row = rows_of("runs/b")[-1]
    assert (row["id"], row["output"], row["reused_from"]) == ("303", "echo: row 0", first)
    assert (row["cost_usd"], row["input_tokens"], row["saved_usd"]) == (0, 0, 0.02)
    assert "echo: row 0" in cli("show", "runs/b", "303").stdout
    assert cli_json("summary", "runs/b")["spent"]["tokens"] == 45
    night("c", range(5))
    night("d", [0, 302])
    assert (server.requests, cli_json("summary", "runs/d")["saved_tokens"]) == ([], 30)


def test_a_damaged_run_is_passed_over_and_the_others_still_give(run):
    for name in ("a", "b", "c"):
        run([name], out=f"runs/{name}")
    Path("runs/b/ledger.sqlite").write_text("damaged" * 999)
    said = []
    assert run(["a", "b", "c"], reuse="runs", progress=said.append).summary["reused"] == 2
    assert sum("passes over" in line for line in said) == 1


@pytest.mark.parametrize(
    ("change", "is_reused"),
    [
        ({"id": "other", "topic": "x", "max_tokens": 9000, "expect": "echo"}, True),
        ({"system": "Be brief."}, False),
        ({"model": "openai:n"}, False),
        ({"temperature": 0}, False),
        ({"tools": "none"}, False),
        ({"files": {"a": "b"}}, False),
        ({"outputs": "a"}, False),
        ({"max_tokens": 4}, False),
    ],
    ids=str,
)
def test_what_makes_another_request(run, change, is_reused):
    run(["a"], out="old")
    (row,) = run([{"prompt": "a", **change}], reuse="old").results()
    assert (row["status"], bool(row["reused_from"])) == ("ok", is_reused)


@pytest.mark.parametrize("follow_ups", [None, ["b"]])
def test_a_schema_in_another_order_is_another_request(run, server, follow_ups):
    server.script = lambda request: Say("{}")
    orders = [
        {"properties": {name: {"title": "é"} for name in names}} for names in ("ab", "ab", "ba")
    ]
    runs = [run(["a"], schema=schema, follow_ups=follow_ups, reuse=".") for schema in orders]
    assert [each.summary["reused"] for each in runs] == [0, 1, 0]


def test_edited_inputs_and_tools_make_another_request(run):
    def is_reused(text, number):
        Path("in.txt").write_text(text)
        Path("t.py").write_text(f"import batchrun\n@batchrun.tool\ndef f():\n    return {number}")
        return run(["a"], inputs="in.txt", tools_from="t.py", reuse=".").summary["reused"]

    assert [is_reused(*each) for each in (("a", 1), ("a", 1), ("b", 1), ("a", 2))] == [0, 1, 0, 0]


def test_other_variables_make_another_request_of_a_job_with_commands(run):
    jobs = [{"prompt": "a", **more} for more in ({}, {"tools": "bash"}, {"setup_command": "true"})]
    run(jobs, out="old", env="MODE=secret-1")
    assert "secret-1" not in Path("old/run.json").read_text()
    for env, count in (("MODE=secret-1", 3), ("MODE=secret-2", 1), ((), 1)):
        assert run(jobs, reuse="old", env=env).summary["reused"] == count
    run(jobs, out="old", resume=True, env="MODE=secret-2")
    assert run(jobs, reuse="old", env="MODE=secret-2").summary["reused"] == 1


def test_the_answers_that_a_killed_run_had_saved_are_taken(run, server, start):
    server.script = lambda request: STALL if request.body["model"] == "j" else Say("paid")
    rules = "--expect-rubric", "Kind.", "--judge-model", "j", "-c", 4
    killed = start("run", write_jobs(["a", "b"]), "-o", "old", *rules)
    wait_until(lambda: saved_answers("old") == 2)
    killed.kill()
    killed.wait(60)
    server.script = lambda request: Say('{"reason": "", "passed": true}')
    cli("run", write_jobs(["b", "a"]), "-o", "out", "--reuse", "old", *rules)
    assert [(row["output"], row["passed"]) for row in rows_of()] == [("paid", True)] * 2


def test_an_incomplete_answer_is_asked_again_and_the_newest_whole_one_wins(run, server):
    for reply in (Say("first"), Say("second"), Say("third", is_cut=True)):
        server.script = lambda request, reply=reply: reply
        last = run(["a"])
    server.script = lambda request: Say("fresh")
    assert column(run(["a"], reuse=".").results(), "output") == ["second"]
    assert column(run(["a"], reuse=last.path).results(), "output") == ["fresh"]


def test_samples_and_twins_keep_their_own_answers(run, server):
    server.script = lambda request: Say(f"try {request.tries}")
    twins = [{"id": name, "prompt": "same"} for name in "ab"]
    old = {row["id"]: row["output"] for row in run(twins, samples=2, out="old").results()}
    new = {r["id"]: r["output"] for r in run(twins[::-1], samples=3, reuse="old").results()}
    assert (old.items() <= new.items(), len(set(new.values()))) == (True, 6)
    nameless = run([{"prompt": "same"}] * 2, reuse="old").results()
    assert column(nameless, "output") == [old["a#1"], old["b#1"]]


def test_artifacts_come_along_and_today_s_rules_apply(run, server):
    server.script = steps(call("write_file", path="f", content="x"), Say("done"))
    run(["a"], out="old", outputs="f", check="test -s f")
    job = {"id": "B", "prompt": "a", "outputs": "f", "check": "test -s f", "expect": "no"}
    new = run([job], reuse="old")
    (row,) = new.results()
    assert (column(row["scores"], "passed"), len(server.requests)) == ([False, True], 2)
    (again,) = run([job | {"check": "cat f"}], reuse="old").results()
    assert (again["reused_from"], len(server.requests)) == (None, 4)
    shutil.rmtree("old")
    assert (new.path / row["artifacts"][0]).read_text() == "x"


def test_a_judge_is_not_paid_again(run, server):
    server.script = lambda request: Say('{"reason": "", "passed": true}')
    for expect in (None, None, "reason"):
        done = run(["a"], reuse=".", expect=expect, expect_rubric="Kind.", judge_model="j")
        assert (column(done.results(), "passed"), len(server.requests)) == ([True], 2)


@pytest.mark.parametrize(("status", "left"), [(400, "failed"), (401, "pending")])
def test_an_answer_that_got_no_verdict_is_only_scored(run, server, status, left):
    rules = {"expect_rubric": "Kind.", "judge_model": "j", "retries": 0}
    server.script = lambda request: Raw(status) if request.body["model"] == "j" else Say("paid")
    assert column(run(["a"], **rules).results(), "status") == [left]
    server.script = lambda request: Say('{"reason": "", "passed": true}')
    (row,) = run(["a"], reuse=".", **rules).results()
    assert (row["status"], row["output"], row["passed"]) == ("ok", "paid", True)


@pytest.mark.parametrize("expect", ["4711", "4712"])
def test_a_released_folder_counts(run, server, expect):
    note, failed, _ = read_lines(FIXTURES / "format-1/jobs.jsonl")
    jobs = [note | {"id": "moved", "expect": expect}, failed]
    row, _ = run(jobs, reuse=FIXTURES / "format-1").results()
    assert (row["passed"], server.prompts) == (expect == "4711", ["long"])
    assert row["artifacts"] == ["artifacts/moved/note.txt"]


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.permutations(range(5)), st.integers(1, 5), st.integers(0, 1)), max_size=5)
)
def test_no_mix_of_nights_and_resumes_asks_twice(server, nights):
    shutil.rmtree("runs", ignore_errors=True)
    server.requests.clear()
    for order, limit, name in nights:
        options = {"out": f"runs/{name}", "resume": True, "reuse": "runs", "limit": limit}
        for row in batchrun.run(prompts(order), **options).results():
            assert row["output"] == f"echo: row {order[row['index']]}"
            assert row["output"] in Path(options["out"], row["trace"]).read_text()
    assert len(server.prompts) == len(set(server.prompts))


def test_a_long_shared_system_prompt_is_cached_on_anthropic(run, server):
    systems = {"a": "x" * 5000, "b": "x" * 5000, "alone": "y" * 5000, "c": "brief", "d": "brief"}
    run([{"prompt": p, "system": text} for p, text in systems.items()], model="anthropic:m")
    marked = [{"type": "text", "text": systems["a"], "cache_control": {"type": "ephemeral"}}]
    assert {r.prompt: r.body["system"] for r in server.requests} == systems | {
        "a": marked,
        "b": marked,
    }


def test_the_summary_tells_of_tools_that_no_job_called(run, server):
    server.script = lambda request: Say("a", tokens=(len(request.data) // 4, 1))
    plain, lean = (run(prompts(range(100)), tools=tools) for tools in (None, "none"))
    saving = plain.summary["input_tokens"] - lean.summary["input_tokens"]
    assert plain.summary["idle_tools"]["tokens"] == pytest.approx(saving, rel=0.05)
    assert (lean.summary["idle_tools"], run(["a"]).summary["idle_tools"]) == (None, None)
    assert "--tools none would save" in cli("summary", plain.path).stdout
