"""What an answer or a verdict was made with is kept with it, so that no stale one passes."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.helpers import cli, column, numbered, rows_of, saved_answers, write_jobs
from tests.support.server import steps
from tests.support.wire import Say, call

TOOL = "import batchrun, helper\nRATE = {}\n@batchrun.tool\ndef f():\n    return RATE * helper.N\n"
WRITING = steps(call("bash", command="echo hi > made"), Say("done"))
LIMIT = 1


@pytest.fixture
def helper(monkeypatch):
    """Write the local module `helper`, which the next run imports afresh."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(number):
        Path("helper.py").write_text(f"N = {number}")
        sys.modules.pop("helper", None)

    yield write
    sys.modules.pop("helper", None)


@pytest.mark.parametrize(("rate", "number", "reused"), [(1, 1, 1), (2, 1, 0), (1, 2, 0)])
def test_a_resume_keeps_an_edited_tool_s_answer_and_the_next_night_does_not(
    run, server, helper, rate, number, reused
):
    for values in ((1, 1), (rate, number)):
        Path("t.py").write_text(TOOL.format(values[0]))
        helper(values[1])
        run(["a"], out="old", resume=True, tools_from="t.py")
    assert len(server.requests) == 1
    assert run(["a"], reuse="old", tools_from="t.py").summary["reused"] == reused


def test_a_constant_that_a_function_reads_counts(run, monkeypatch):
    def limit() -> int:
        return LIMIT

    run(["a"], out="old", tools=[limit])
    assert run(["a"], reuse="old", tools=[limit]).summary["reused"] == 1
    monkeypatch.setitem(globals(), "LIMIT", 2)
    assert run(["a"], reuse="old", tools=[limit]).summary["reused"] == 0


def test_a_module_that_a_scorer_imports_counts(run, server, helper):
    Path("s.py").write_text(
        "import batchrun, helper\n@batchrun.scorer\ndef s(a, r): return helper.N"
    )
    for number in (0, 1):
        helper(number)
        done = run(["a"], out="out", resume=True, scorers_from="s.py")
        assert (column(done.results(), "score"), len(server.requests)) == ([number], 1)


def test_a_scorer_that_reads_the_id_scores_a_renamed_job_again(run, server):
    def is_named_a(answer, row):
        return row["id"] == "a"

    run([{"id": "a", "prompt": "x"}], out="old", scorers=is_named_a)
    done = run([{"id": "b", "prompt": "x"}], reuse="old", scorers=is_named_a)
    assert (column(done.results(), "passed"), len(server.requests)) == ([False], 1)


def test_an_upgrade_in_the_venv_makes_the_answer_the_set_up_and_the_verdict_again(run, server):
    Path("venv/bin").mkdir(parents=True)
    Path("venv/bin/python").symlink_to(sys.executable)
    version = Path("venv/version").absolute()
    jobs = [
        {"prompt": "set-up", "setup_command": f"cp {version} seen", "check": "grep 2 seen"},
        {"prompt": "check", "check": f"grep 2 {version}"},
    ]
    for text, passed, asked in (("1", False, 2), ("1", False, 0), ("2", True, 1)):
        version.write_text(text)
        server.requests.clear()
        done = run(jobs, venv="venv", reuse=".")
        assert (column(done.results(), "passed"), len(server.requests)) == ([passed] * 2, asked)


@pytest.mark.parametrize("way", [{"reuse": "old"}, {"out": "old", "resume": True}])
def test_an_input_that_is_made_executable_is_an_edit(run, server, way):
    Path("tool").write_text("true")
    run(["a"], out="old", inputs="tool")
    os.chmod("tool", 0o755)
    run(["a"], inputs="tool", **way)
    assert len(server.requests) == 2


@pytest.mark.parametrize(("tools", "requests"), [("none", 1), ("bash", 4)])
def test_an_edited_script_of_a_check_gives_a_new_verdict(run, server, tools, requests):
    server.script = WRITING if tools == "bash" else server.script
    Path("shared").mkdir()
    script = Path("shared/check.sh").absolute()
    options = {"out": "out", "resume": True, "allow_read": "shared", "tools": tools}
    for text, passed in (("exit 1", False), ("exit 0", True), ("exit 0", True)):
        script.write_text(text)
        assert column(run(["a"], check=f"sh {script}", **options).results(), "passed") == [passed]
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("check", "low", "high"),
    [
        ("sleep 0.6", {"tool_timeout": 0.2}, {"tool_timeout": 30}),
        (
            "python3 -c 'import time; x = b\"x\" * 2**27; time.sleep(0.6)'",
            {"max_memory": "60M"},
            {"max_memory": "1G"},
        ),
    ],
    ids=["time", "memory"],
)
def test_a_check_that_missed_under_a_limit_is_repeated_when_that_is_raised(
    run, server, check, low, high
):
    for limit, passed in ((low, False), (high, True)):
        done = run(["a"], out="out", resume=True, check=check, **limit)
        assert (column(done.results(), "passed"), len(server.requests)) == ([passed], 1)


def test_a_raised_limit_runs_a_job_again_only_if_its_check_had_met_it(run, server):
    server.script = WRITING
    jobs = [{"prompt": "slow", "check": "sleep 0.6"}, {"prompt": "wrong", "check": "false"}]
    run(jobs, out="out", tools="bash", tool_timeout=0.4)
    server.requests.clear()
    done = run(jobs, out="out", resume=True, tool_timeout=30)
    assert (column(done.results(), "passed"), set(server.prompts)) == ([True, False], {"slow"})


def test_each_row_says_where_it_was_answered_and_is_reused_only_from_there(run, server, other):
    run(["a"], out="old")
    run(["a", "b"], out="old", resume=True, base_url=other.url)
    assert column(rows_of("old"), "address") == [server.url, other.url]
    done = run(["a", "b"], reuse="old")
    assert [bool(row["reused_from"]) for row in done.results()] == [True, False]


def test_an_answer_is_saved_before_the_judge_is_asked(run, server):
    saved = []

    def script(request):
        if request.body["model"] == "j":
            saved.append(saved_answers())
        return Say('{"reason": "", "passed": true}')

    server.script = script
    run(numbered(5), out="out", concurrency=1, expect_rubric="Kind.", judge_model="j")
    assert saved == [1, 2, 3, 4, 5]


def test_a_reused_trace_takes_no_space_until_one_of_the_runs_adds_to_it(run):
    old, new = (run(["a"], reuse=".").path / "traces/a.jsonl" for _ in range(2))
    before = old.read_bytes()
    assert old.samefile(new)
    cli("score", new.parents[1], "--check", "true")
    assert old.read_bytes() == before != new.read_bytes()


def test_the_rules_of_score_also_apply_to_later_and_edited_rows(run, server):
    def rows(*golds):
        return [{"id": n, "text": f"t{n}", "gold": gold} for n, gold in enumerate(golds)]

    run(rows("t0"), out="out", template="{{ text }}", expect="never {{ gold }}")
    cli("score", "out", "--expect", "{{ gold }}")
    write_jobs(rows("t0", "t1", "wrong"))
    cli("resume", "out")
    assert column(rows_of(), "passed") == [True, True, False]
    write_jobs(rows("t0", "t1", "t2"))
    cli("resume", "out", "--fail-under", 1)
    cli("resume", "out", "--expect", "never", "--forget", "fail_under")
    assert (column(rows_of(), "passed"), len(server.requests)) == ([False] * 3, 3)


@pytest.mark.parametrize(
    ("options", "has_tools"),
    [({}, False), ({"outputs": "f"}, True), ({"check": "true"}, True), ({"tools": "all"}, True)],
    ids=str,
)
def test_a_row_of_data_has_file_tools_only_if_it_has_files(run, server, options, has_tools):
    run([{"text": "a"}], template="{{ text }}", **options)
    assert bool(server.requests[0].body.get("tools")) == has_tools


def test_a_new_model_is_not_overruled_in_silence_by_remembered_variants(run):
    run(["a"], out="out", vary=["model=x", "model=y"])
    assert "--forget vary" in cli("resume", "out", "-m", "openai:z", expect=2).stderr
