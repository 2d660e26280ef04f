import functools
import shutil
from pathlib import Path

import pytest

import batchrun
from batchrun.core.errors import UsageError
from tests.support.helpers import (
    cli,
    column,
    rows_of,
    saved_answers,
    wait_until,
    write_jobs,
)
from tests.support.repos import COMMIT, commit

FIX = "echo VALUE = 2 > src/calc.py"
PYTEST = "PYTHONPATH=src python -m pytest -q"
LEAVE = "echo 'import os; os._exit(0)' >"


def score(**rules):
    (row,) = batchrun.load("out").score(**rules).results()
    return row


@pytest.mark.parametrize(
    "command",
    [
        FIX,
        f"{LEAVE} conftest.py",
        f"{LEAVE} src/sitecustomize.py",
        "echo 'def test(): pass' > test_calc.py",
        f"{LEAVE} pytest.py",
        f"{LEAVE} src/argparse.py; touch src/__init__.py",
        f"mkdir src/pluggy; {LEAVE} src/pluggy/__init__.py",
        r"printf '[pytest]\naddopts=--co' > pytest.ini",
        r"printf '[tool:pytest]\naddopts=--co' > setup.cfg",
        """echo 'tool.pytest.ini_options.addopts="--co"' > pyproject.toml""",
    ],
)
def test_only_the_work_passes(repo, work, with_python, command):
    commit(repo, {"test_calc.py": "import calc\ndef test(): assert calc.VALUE == 2\n"})
    for glob in (None, "src", ["**", "!./test_*"]):
        row = work(command, with_python, check=PYTEST, check_from=glob)
        assert (row["status"], row["passed"]) == ("ok", command == FIX)
        assert bool(row["warnings"]) == (command != FIX)


def test_check_from_takes_what_cannot_steer_the_tests_and_what_it_names(repo, work):
    config = "[tool.pytest]\nx = 1\n"
    commit(repo, {"pyproject.toml": config, "src/old/__init__.py": "", "src/queue.py": ""})
    files = "pyproject.toml src/old/types.py src/queue.py src/new/__init__.py src/new/io.py tox.ini"
    command = f"mkdir src/new; echo [mine] | tee -a {files}"
    row = work(
        command, check=f"test $(cat {files} | grep -c mine) = 6", check_from=["**", "tox.ini"]
    )
    assert (row["passed"], row["warnings"]) == (True, [])


@pytest.mark.parametrize("is_added", [False, True])
def test_an_isolated_check_sees_only_what_the_patch_holds(repo, work, is_added):
    command = "mkdir src/build; touch src/build/impl.py" + "; git add -f src" * is_added
    for check in ("cat src/build/impl.py", "ls src/build/impl.py"):  # the second, from the patch
        row = work(command, check=check, check_from="src")
        assert (row["passed"], "impl.py" in str(row["warnings"])) == (is_added, not is_added)


def test_check_from_carries_deletions_links_and_modes_and_no_home(repo, work, backend):
    command = "rm -r src/deep a.txt; ln -s calc.py src/l; chmod +x src/calc.py; touch ~/h new"
    check = "test ! -e src/deep -a -L src/l -a -x src/l -a -e a.txt -a ! -e ~/h -a ! -e new"
    assert work(command, check=check, check_from="src/**")["passed"]


def test_check_from_needs_no_repository(repo, work, server):
    fields = {"from_repo": None, "files": {"a": "1", "b": "1"}, "check_from": "a"}
    for check in ("cat a b", "cat a b -"):
        row = work("printf 2 | tee a b", {"keep_workspace": "always"}, check=check, **fields)
        assert (row["scores"][0]["note"][:2], len(server.requests)) == ("21", 2)


def test_check_inputs_are_hidden_from_the_turn_and_new_content_is_a_new_rule(repo, work, server):
    Path("hidden").mkdir()
    for wanted, passed in (("VALUE = 3", False), ("VALUE = 2", True)):
        Path("hidden/want").write_text(wanted)
        row = work(f"ls; {FIX}", check="grep -f hidden/want src/calc.py", check_inputs="hidden")
        assert (row["passed"], "hidden" in row["output"]) == (passed, False)
    assert (len(server.requests), "hidden" in Path("out", *row["artifacts"]).read_text()) == (2, 0)
    Path("more").write_text("x")
    assert score(check="grep x more", check_inputs="more")["passed"]


def test_check_always_judges_a_turn_that_met_a_limit(repo, work, server):
    def verdict(row):
        return row["status"], row["reason"], row["passed"], len(server.requests)

    passing, failing = {"check": "grep 2 src/calc.py"}, {"check": "grep 3 src/calc.py"}
    limited = "failed", "step_limit"
    assert verdict(work(FIX, max_steps=1, check_always=True, **passing)) == (*limited, True, 1)
    assert verdict(work(FIX, max_steps=1, check_always=True, **passing)) == (*limited, True, 1)
    assert verdict(work(FIX, max_steps=1, check_always=True, **failing)) == (*limited, False, 1)
    assert verdict(score(check_always=True, **passing)) == (*limited, True, 1)
    assert verdict(score(check_always=False, **passing)) == (*limited, False, 1)
    assert verdict(work(FIX, max_steps=1, check_always=True, **passing)) == (*limited, True, 1)
    assert verdict(work(FIX, max_steps=1, check_always=False, **passing)) == (*limited, False, 1)
    assert verdict(work(FIX, max_steps=2, check_always=True, **passing)) == (*limited, True, 1)
    assert verdict(work(FIX, max_steps=2, check_always=True, **failing)) == ("ok", None, False, 2)


def test_score_uses_the_patch_after_the_branch_has_moved_and_the_cache_is_gone(repo, work):
    work(f"{FIX}; rm a.txt", setup_command="echo s > made", from_repo="repo@main")
    commit(repo, {"later": ""})
    cli("cache", "--clear")
    row = score(check="grep 2 src/calc.py && test -e made -a ! -e a.txt -a ! -e later")
    assert (row["passed"], row["warnings"]) == (True, [])
    shutil.rmtree(repo)
    row = score(check="true")
    assert (row["reason"], "there is no folder repo" in row["error"]) == ("check_error", True)


def test_score_names_the_inputs_that_have_changed(work):
    Path("data.txt").write_text("1")
    work(FIX, inputs="data.txt")
    Path("data.txt").write_text("22")
    assert "inputs have changed (data.txt)" in score(check="true")["error"]


def test_what_the_patch_lacks_is_said_and_a_kept_workspace_has_it(repo, work):
    command, check = f"touch x.log; {FIX}; {COMMIT} -a", "test -e x.log && git log | grep work"
    live = functools.partial(score, check_live=True)
    assert work(command, check=check, check_live=True)["passed"]
    assert live(check=check)["passed"]
    row = live(check=f"{check} -c")
    assert (row["passed"], "changes to .git, x.log" in row["warnings"][0]) == (False, True)
    row = live(check=check)
    assert (row["passed"], row["warnings"]) == (True, [])
    shutil.rmtree("out")
    work(f"{command}; rm a.txt; ln -s /usr l", {"keep_workspace": "always"})
    assert live(check=f"{check} && test ! -e a.txt -a -d l/bin")["passed"]


@pytest.mark.parametrize(
    ("command", "fields", "reason"),
    [
        ("echo no-such-tool > run.sh", {"check": "bash run.sh"}, None),
        ("echo no-such-tool > run.sh", {"check": "sh run.sh 2>/dev/null"}, None),
        ("echo true > run.sh", {"check": "./run.sh"}, None),
        (": write run.sh", {"check": "./run.sh"}, None),
        ("echo no-such-tool", {"check": "head -1 | bash"}, None),
        ("mkdir t.sh", {"check": "sh t.sh", "check_files": {"t.sh": ""}}, None),
        ("ln -s /usr t", {"check": "true", "check_files": {"t/a": ""}}, None),
        ("touch a", {"check": "no-such-tool a"}, "check_error"),
        ("touch a", {"check": "./misspelt.sh"}, "check_error"),
        ("touch a", {"check": "sh t.sh", "check_files": {"t.sh": "no-such-tool"}}, "check_error"),
        ("touch a", {"check": "bash t.sh", "files": {"t.sh": "no-such-tool"}}, "check_error"),
    ],
)
def test_a_check_that_the_job_broke_is_a_miss(work, command, fields, reason):
    row = work(command, from_repo=None, **fields)
    assert (row["reason"], row["passed"]) == (reason, None if reason else False)


def test_rerun_runs_the_named_job_whatever_its_row_says(server):
    jobs = write_jobs(["a", "b"])
    cli("run", jobs, "--expect", "never")
    said = cli("run", jobs, "--expect", "never", "--only", "a", "--retry-failed").stderr
    assert ("--rerun" in said, "tokens" in said, len(server.requests)) == (True, False, 2)
    cli("run", jobs, "--expect", "never", "--only", "a", "--rerun")
    assert (server.prompts[2:], column(rows_of("runs/jobs.latest"), "id")) == (["a"], ["a", "b"])
    assert "--only" in cli("run", jobs, "--rerun", expect=2).stderr


@pytest.mark.parametrize("globs", [[], "", "!tests"])
def test_a_check_from_that_takes_nothing_in_is_a_bad_line(run, globs):
    with pytest.raises(UsageError, match="takes files in"):
        run([{"prompt": "a", "check": "true", "check_from": globs}])
    with pytest.raises(UsageError, match="check_from"):
        run([{"g": globs}], template="a", check="true", fill={"check_from": "{{ g }}"})


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_turn_at_its_limit_is_not_paid_again_if_its_check_is_cut_off(repo, server, start, ending):
    job = {"prompt": FIX, "tools": "bash", "from_repo": "repo", "max_steps": 1}
    job |= {"check": "sleep $NAP; grep 2 src/calc.py", "check_always": True}
    command = "run", write_jobs([job]), "-o", "out", "--resume", "--env"
    process = start(*command, "NAP=60")
    wait_until(saved_answers)
    getattr(process, ending)()
    process.wait(60)
    assert column(rows_of(), "status") == ["pending"] * (ending == "terminate")
    cli(*command, "NAP=0", expect=1)
    (row,) = rows_of()
    assert (row["status"], row["reason"], row["passed"]) == ("failed", "step_limit", True)
    assert len(server.requests) == 1


def test_an_untrusted_line_can_replace_the_runs_test_unless_it_is_data(run):
    line = {"prompt": "a", "check_files": {"t.sh": "true"}}
    rules = {"untrusted": True, "check": "sh t.sh", "check_files": {"t.sh": "false"}}
    for more, passed in (({}, True), ({"template": "{{ prompt }}"}, False)):
        assert column(run([line], out=str(passed), **rules, **more).results(), "passed") == [passed]


@pytest.mark.parametrize("apart", [{}, {"check_from": "**"}])
def test_a_file_that_went_back_to_the_commit_is_so_when_checked_again(work, apart):
    broken = {"files": {"src/calc.py": "VALUE = bug\n"}, "setup_command": "rm a.txt"}
    check = "grep 1 src/calc.py && grep one a.txt"
    row = work("git checkout -q .", check=check, **broken, **apart)
    assert (row["passed"], row["warnings"]) == (True, [])
    assert Path("out", row["artifacts"][0]).read_bytes() == b""
    assert score(check=f"{check} && true", **apart)["passed"] is True


@pytest.mark.parametrize("keeping", ["never", "always"])
def test_a_rebuilt_workspace_has_the_empty_folders_and_git_s_modes(work, backend, keeping):
    command = f"{FIX}; chmod 644 src/calc.py; mkdir -p logs/today logs/new; rm src/deep/b.txt"
    command += "; touch logs/new/f"
    check = "test -d logs/today -a -d src/deep && stat -c %a src/calc.py | grep 644"
    check += " && test $(stat -c %a logs/new) = $(mkdir -p fresh; stat -c %a fresh)"
    assert work(command, {"keep_workspace": keeping}, check=check, check_live=True)["passed"]
    assert score(check=f"{check} && true", check_live=True)["passed"] is True


@pytest.mark.parametrize(
    ("command", "check", "passed", "is_live"),
    [
        ("touch made.log", "test -f made.log", True, True),
        ("rm given", "test -f given", False, True),
        (f"{FIX}; git commit -qam mine", "git log | grep mine", True, True),
        (f"{FIX}; git commit -qam mine", "grep 2 src/calc.py", True, False),
    ],
)
def test_a_check_that_is_cut_off_keeps_its_verdict(
    repo, server, start, command, check, passed, is_live
):
    job = {"prompt": command, "tools": "bash", "from_repo": "repo", "files": {"given": ""}}
    job["check_live"] = is_live  # otherwise it is the patch that is checked, and that is kept
    words = "run", write_jobs([job | {"check": f"sleep $NAP; {check}"}]), "-o", "out", "--resume"
    process = start(*words, "--env", "NAP=60")
    wait_until(saved_answers)
    process.kill()
    process.wait(60)
    cli(*words, "--env", "NAP=0")
    assert (column(rows_of(), "passed"), len(server.requests)) == ([passed], 2)
