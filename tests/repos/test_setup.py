import os
from pathlib import Path

import pytest

from tests.support.helpers import cli, cli_json, column, numbered, rows_of, wait_until, write_jobs
from tests.support.server import STALL

STAMP = "head -c9 /dev/urandom | base64 > stamp"


def stamps(rows):
    return {row["output"].split()[0] for row in rows}


def reading(count=3):
    return [{"id": name, "prompt": "cat stamp", "tools": "bash"} for name in numbered(count)]


def kinds():
    return column(cli_json("cache")["entries"], "kind")


def test_it_runs_once_for_all_that_start_alike_and_for_later_runs(repo, run, backend):
    Path("data").write_text("1")
    alike = {"setup_command": STAMP, "from_repo": "repo", "inputs": "data"}
    first = stamps(run(reading(), **alike).results())
    assert (len(first), stamps(run(reading(), **alike).results())) == (1, first)
    for change in ({"files": {"f": ""}}, {"env": "A=1"}, {"from_repo": None}):
        assert stamps(run(reading(1), **alike | change).results()) != first
    Path("data").chmod(0o755)
    assert stamps(run(reading(1), **alike).results()) != first


def test_a_virtual_environment_sees_the_jobs_changes(repo, work, backend, with_python):
    setup = (
        "python3 -m venv --without-pip env && echo $PWD/src > $(echo env/lib/*/site-packages)/e.pth"
        " && printf '#!%s\\nimport calc; print(calc.VALUE)' $PWD/env/bin/python > env/bin/show"
        " && chmod +x env/bin/show && env/bin/show"
    )
    for value, fields in ((22, {}), (333, {"check_from": "src"})):
        command, check = f"echo VALUE = {value} > src/calc.py", f"env/bin/show | grep {value}"
        row = work(
            command, {"venv": with_python["venv"]}, setup_command=setup, check=check, **fields
        )
        assert (row["passed"], row["warnings"]) == (True, [])


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"setup_command": f"{STAMP}; cat stamp; exit 3"}, "exit 3"),
        ({"setup_command": "sleep 30", "setup_timeout": 0.3}, "Raise setup_timeout"),
    ],
)
def test_a_failure_costs_nothing_is_tried_once_and_is_not_kept(repo, run, server, fields, said):
    rows = list(run(reading(), out="out", **fields).results())
    (error,) = set(column(rows, "error"))
    assert (column(rows, "reason"), said in error) == (["setup_error"] * 3, True)
    assert (server.requests, kinds()) == ([], [])
    again = run(reading(), out="out", resume=True, **fields).results()
    assert column(again, "started_at") != column(rows, "started_at")


def test_a_killed_setup_is_never_reused(repo, start):
    Path("gate").mkdir()
    gate = Path("gate/open").absolute()
    setup = f"touch half; until test -e {gate}; do sleep 0.05; done; {STAMP}"
    command = "run", write_jobs(reading()), "-o", "out", "--resume", "--setup-command", setup
    process = start(*command, "--allow-read", "gate")
    wait_until(lambda: list(Path(os.environ["TMPDIR"]).glob("*/*/half")))
    process.kill()
    process.wait()
    assert kinds() == []
    gate.touch()
    cli(*command, "--allow-read", "gate")
    assert ([len(stamp) for stamp in stamps(rows_of())], kinds()) == ([12], ["setup"])


def test_runs_at_once_share_one(repo, start):
    options = write_jobs(reading()), "--from-repo", "repo", "--setup-command", f"sleep 1; {STAMP}"
    processes = [start("run", *options, "-o", out) for out in "abc"]
    assert [process.wait(120) for process in processes] == [0] * 3
    assert len(stamps(row for out in "abc" for row in rows_of(out))) == 1


def test_a_damaged_entry_is_built_again(repo, run):
    run(reading(1), setup_command=STAMP)
    next(Path(os.environ["BATCHRUN_CACHE_DIR"]).rglob("stamp")).write_text("")
    assert len(stamps(run(reading(1), setup_command=STAMP).results()).pop()) == 12


def test_the_cache_drops_the_longest_unused(repo, run):
    for name in "abac":
        run(reading(1), setup_command=f"head -c 1M /dev/zero > {name}", max_cache_size="2.5M")
    assert [entry["source"][-1] for entry in cli_json("cache")["entries"]] == ["c", "a"]
    assert "setup" in cli("cache").stdout
    assert len(cli_json("cache", "--max-cache-size", "1.5M")["entries"]) == 1


def test_clearing_spares_what_is_in_use(repo, server, start):
    server.script = lambda request: STALL
    process = start("run", write_jobs(["a"]), "--from-repo", "repo")
    wait_until(lambda: server.requests)
    assert "all in use" in cli("cache", "--clear").stdout
    process.kill()
    process.wait()
    assert cli_json("cache", "--clear")["entries"] == []
    assert [p for p in Path(os.environ["BATCHRUN_CACHE_DIR"]).rglob("*") if p.is_file()] == []


def test_a_cache_that_cannot_be_written_is_done_without(repo, run):
    rows = list(run(reading(), setup_command=STAMP, cache_dir="repo/a.txt/x").results())
    assert (len(stamps(rows)), "--cache-dir" in rows[0]["warnings"][0]) == (1, True)


def test_a_row_fills_the_command_as_a_value(repo, run):
    fill = {"setup_command": "echo {{ word }} > stamp"}
    (row,) = run([{"word": "$(x);y"}], template="cat stamp", fill=fill, tools="bash").results()
    assert stamps([row]) == {"$(x);y"}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"setup_command": "echo no index; false"}, "no index"),
        ({"check": "cd src && A=1 no-such-tool -q | tail"}, "needs no-such-tool"),
        ({"check": "python3 -m tox"}, "needs tox"),
        ({"check": "./made-by-the-job && test -e x"}, None),
        ({"check": "no-such-tool || true"}, None),
        ({"check": "PATH=bin:$PATH made", "setup_command": "mkdir bin"}, None),
    ],
)
def test_check_finds_what_is_broken_before_anything_is_paid_for(
    repo, server, with_python, fields, said
):
    jobs = write_jobs([{"prompt": "a", "from_repo": "repo", **fields}])
    done = cli("check", jobs, "--venv", with_python["venv"], expect=2 if said else 0)
    assert ((said or "") in done.stderr, server.requests) == (True, [])
