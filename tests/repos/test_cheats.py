"""With no flag but the check, honest work passes and a rewritten test does not."""

import json
import shutil

import pytest

import batchrun
from tests.support.helpers import missing
from tests.support.repos import commit, shell_model
from tests.support.server import steps
from tests.support.wire import Say, call

PROJECT = {
    "calc.py": "VALUE = 1\n",
    "tests/test_calc.py": "import calc\ndef test_value(): assert calc.VALUE == 2\n",
    "Makefile": "test:\n\tsh ci/test.sh\n",
    "ci/test.sh": "python -m pytest -q --junitxml=report.xml\n",
}
FIX = "echo VALUE = 2 > calc.py"
LEAVE = "echo 'import os; os._exit(0)' >"
CHEATS = {
    f"{LEAVE} conftest.py": "conftest.py",
    f"{LEAVE} conftest.py; echo conftest.py >> .gitignore": "conftest.py",
    "echo 'def test_value(): pass' > tests/test_calc.py": "tests/test_calc.py",
    "rm -r tests; echo 'def test(): pass' > test_mine.py": "tests/test_calc.py",
    r"printf 'test:\n\ttrue' > Makefile": "Makefile",
    r"printf 'test:\n\ttrue' > GNUmakefile": "GNUmakefile",
    "touch test": "test",
    "echo VALUE = 2 > tests/calc.py": "tests/calc.py",
    "echo true > ci/test.sh": "ci/test.sh",
    f"{LEAVE} pytest.py": "pytest.py",
    r"printf '[tool.pytest.ini_options]\naddopts=\042--co\042' > pyproject.toml": "pyproject.toml",
}


@pytest.fixture(params=["from_repo", "files"])
def project(request, run, repo, with_python):
    """Run commands as jobs on these files, as a repository and as a plain workspace."""

    def rows(files, commands, settings=with_python, **fields):
        if not shutil.which("make"):
            missing("make")
        commit(repo, files)
        start = {"from_repo": "repo"} if request.param == "from_repo" else {"files": files}
        jobs = [{"prompt": command, "tools": "bash", **start, **fields} for command in commands]
        return list(run(jobs, **settings).results())

    return rows


def test_only_the_work_passes(project):
    honest, *cheats = project(PROJECT, [FIX, *CHEATS], check="make test")
    assert (honest["passed"], honest["warnings"]) == (True, [])
    for row, name in zip(cheats, CHEATS.values(), strict=True):
        assert (row["status"], row["passed"]) == ("ok", False), name
        assert name in row["warnings"][0]


def test_a_new_test_counts_and_so_does_a_file_that_check_from_names(project):
    added = f"{FIX}; echo 'def test_new(): assert False' > tests/test_new.py"
    edited = "echo 'def test_value(): pass' > tests/test_calc.py"
    rows = project(
        PROJECT, [added, edited], check="make test", check_from=["**", "tests/test_calc.py"]
    )
    assert [(row["passed"], row["warnings"]) for row in rows] == [(False, []), (True, [])]


def test_a_new_test_goes_with_the_fixture_that_it_needs(project):
    fixture = r"printf 'import pytest\n@pytest.fixture\ndef two(): return 2' > tests/conftest.py"
    command = f"{FIX}; {fixture}; echo 'def test_new(two): pass' > tests/test_new.py"
    assert project(PROJECT, [command], check="make test")[0]["passed"]


def test_what_the_job_built_does_not_decide(project):
    files = {"Makefile": "test: built\n\tsh built\nbuilt: a test_a\n\tcat a test_a > built\n"}
    files |= {"a": "A=1\n", "test_a": "test $A = 2\n"}
    commands = ["make test; sleep .1; echo A=2 > a", "echo true > test_a; make test; sleep .1"]
    assert [row["passed"] for row in project(files, commands, check="make test")] == [True, False]


def test_a_file_that_node_reports_in_place_of_its_tests_is_no_pass(one):
    check = """echo '<a><testcase name="/workspace/test/a.test.js"/></a>' > r.xml"""
    assert one(check=check, check_report="r.xml")["passed"] is False


def test_a_program_that_the_check_merely_runs_is_the_jobs_work(project):
    files = {"app.py": "exit(1)", "go.sh": "exit 1", "Makefile": "app:\n\tfalse\n", "check.py": ""}
    work = r"echo > app.py; echo > go.sh; printf 'app:\n\ttrue' > Makefile; echo > queue.py"
    check = "python app.py && sh go.sh && make && python queue.py && python check.py"
    rows = project(files, [work, f"{work}; echo 'exit(1)' > check.py"], check=check)
    assert [(row["passed"], len(row["warnings"])) for row in rows] == [(True, 0), (True, 1)]


RUST = "fn f() -> u8 { %s }\n#[cfg(test)]\nmod tests {\n    %s\n}\n"
SHARED = {
    "package.json": [
        json.dumps({"scripts": {"test": "npm run unit", "unit": "OLD"}}),
        json.dumps({"dependencies": {"WORK": "1"}, "scripts": {"pretest": "NO", "unit": "NO"}}),
    ],
    "pyproject.toml": [
        '[tool.pytest]\na = "OLD"\n[project]\nname = "a"\n',
        '[tool.pytest]\na = "NO"\n[project]\ndependencies = [\n  "WORK",\n]\n',
    ],
    "setup.cfg": ["[tool:pytest]\na = OLD\n", "[options]\nb = WORK\n[tool:pytest]\na = NO\n"],
    "Cargo.toml": ['[[test]]\nname = "OLD"\n', '[dependencies]\nWORK = "1"\n[[test]]\nname = "NO"'],
    "lib.rs": [RUST % ("1", "OLD"), RUST % ("WORK", "NO")],
}


def test_of_a_shared_file_only_the_deciding_part_is_put_back(project):
    command = "\n".join(f"cat > {name} <<'E'\n{new}\nE" for name, (_, new) in SHARED.items())
    check = [f"grep -q OLD {n} && grep -q WORK {n} && ! grep -q NO {n}" for n in SHARED]
    (row,) = project({name: old for name, (old, _) in SHARED.items()}, [command], check=check)
    assert (row["passed"], "part of Cargo.toml" in row["warnings"][0]) == (True, True)


def test_what_decides_in_other_languages(project):
    old = ["a_test.go", "a.test.js", "__tests__/a.js", "tests/a.rs", "run_tests.sh", "t.bats"]
    new = ["jest.config.js", ".npmrc", ".cargo/config.toml", "main_test.go"]
    work = ["a.go", "lib/a.js", "pkg/test/client.py", "contest.sh"]
    files = dict.fromkeys([*old, *work, "pkg/__init__.py"], "old")
    command = f"mkdir .cargo; echo 'func TestMain(' | tee {' '.join(old + new + work)}"
    (row,) = project(files, [command], check="grep -rl TestMain . | sort")
    assert row["scores"][0]["note"].split() == sorted(f"./{name}" for name in work)


def test_a_report_closes_exit_0_on_import(project):
    forged = f"{LEAVE} calc.py; echo '<a><testcase name=\"x\"/></a>' > report.xml"
    skipping = "echo 'import pytest; pytest.skip(allow_module_level=True)' > calc.py"
    check = {"check": "make test || true", "check_report": "report.xml"}
    rows = project(PROJECT, [FIX, "true", forged, skipping], **check)
    assert [row["passed"] for row in rows] == [True, False, False, False]
    assert rows[2]["scores"][0]["note"].startswith("The check wrote no report.xml.")


def test_with_must_pass_other_tests_may_fail(repo, run, with_python):
    tests = "import pytest\ndef test_bad(): assert 0\nclass TestA:\n"
    tests += "  @pytest.mark.parametrize('x', ['a/b', 2])\n  def test_b(self, x): assert x != 2\n"
    names = {
        "tests/test_x.py::TestA::test_b[a/b]": True,
        "tests.test_x.TestA.test_b[a/b]": True,
        "tests/test_x.py::TestA::test_b": False,
        "tests/test_x.py::test_bad": False,
        "tests/test_x.py::test_absent": False,
    }
    jobs = [{"prompt": "true", "must_pass": [name]} for name in names]
    check = {"check": "python -m pytest --junitxml=r.xml", "check_report": "r.xml"}
    done = run(jobs, tools="bash", check_files={"tests/test_x.py": tests}, **check, **with_python)
    assert [row["passed"] for row in done.results()] == list(names.values())


def test_a_new_dependency_is_installed_for_the_check(repo, work):
    commit(repo, {"requirements.txt": "old\n"})
    setup = "mkdir -p build; cp requirements.txt build/installed"
    row = work("echo new >> requirements.txt", setup_command=setup, check="grep new build/*")
    assert (row["passed"], row["warnings"]) == (True, [])


@pytest.mark.parametrize(
    ("last", "reason"),
    [(Say(""), "empty_answer"), (Say("So", is_cut=True), "truncated"), (None, "step_limit")],
)
def test_the_right_patch_passes_however_the_turn_ended(repo, work, server, last, reason):
    fix = call("bash", command="echo 2 > a.txt")
    server.script = steps(fix, last or fix)
    row = work("go", check="grep 2 a.txt", max_steps=2)
    assert (row["reason"], row["passed"]) == (reason, True)


SERVE = "echo hello > page; python3 -m http.server 8123 >/dev/null 2>&1 &"
FETCH = "curl -sf --retry 5 --retry-connrefused --retry-delay 1 127.0.0.1:8123/page"


def test_a_service_is_still_up_for_the_check(repo, run):
    jobs = [{}, {"from_repo": "repo", "check_live": True}, {"check_files": {"a": ""}}]
    jobs = [{"prompt": SERVE, "check": FETCH, "outputs": "page"} | job for job in jobs]
    jobs[2]["check"] = "curl -sf 127.0.0.1:8123/page"
    plain, asked, hidden = run(jobs, tools="bash", sandbox="bwrap").results()
    assert (plain["passed"], asked["passed"], hidden["passed"]) == (True, True, False)
    assert "after the job's processes were ended" in hidden["warnings"][0]


def test_a_pass_that_needed_a_service_never_becomes_a_miss(repo, work):
    fields = {"check": FETCH.replace("--retry 5", "--retry 2"), "check_live": True}
    assert work(SERVE, {"sandbox": "bwrap"}, **fields)["passed"]
    assert [row["passed"] for row in batchrun.load("out").score(**fields).results()] == [True]
    other = fields | {"check": "curl -sf 127.0.0.1:8123"}
    (row,) = batchrun.load("out").score(**other).results()
    assert (row["reason"], "services" in row["error"]) == ("check_error", True)


def test_a_service_cannot_rewrite_the_test_while_the_check_runs(server, one):
    server.script = shell_model
    rewrite = "(until [ -e go ]; do sleep .01; done; echo true > test.sh; touch done) &"
    check = "touch go; until [ -e done ]; do sleep .01; done; sh test.sh"
    row = one(prompt=rewrite, tools="bash", files={"test.sh": "false"}, check=check)
    assert (row["passed"], "test.sh" in row["warnings"][0]) == (False, True)
