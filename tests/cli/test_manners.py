"""What cron, pipes and terminals ask of the command."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

import batchrun
from tests.support.helpers import (
    COMMAND,
    cli,
    cli_json,
    column,
    full_pipe,
    numbered,
    on_terminal,
    rows_of,
    write_jobs,
)
from tests.support.server import steps
from tests.support.wire import Say, call


def test_standard_output_is_one_line(server):
    done = cli("run", write_jobs(["a"]), "-o", "out")
    assert done.stdout == f"{Path.cwd()}/out/results.jsonl\n"
    assert done.stderr.startswith("1 ok, 0 failed, 15 tokens in ")
    assert done.stderr.splitlines()[1:] == ["Next: batchrun summary out"]
    assert cli_json("run", "jobs.jsonl")["ok"] == 1
    assert cli("--version").stdout == f"batchrun {batchrun.__version__}\n"


def test_quiet_speaks_only_when_the_exit_code_is_not_0(server):
    jobs = write_jobs([{"prompt": "a", "temprature": 1}])
    done = cli("run", jobs, "--quiet")
    assert done.stdout == done.stderr == ""
    server.script = lambda request: Say("")
    said = cli("run", jobs, "--quiet", expect=1).stderr
    assert "empty_answer" in said and "Did you mean temperature?" in said


def test_a_terminal_gets_a_bar_with_counts_and_spend(server):
    shown = on_terminal("run", write_jobs(numbered(3)), "--price", "1000,1000")
    assert "100%|" in shown and "3 ok, 0 failed, 45 tokens, $0.0450" in shown


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2>/dev/full", ">/dev/full"])
def test_closed_and_full_streams_harm_no_run(server, redirection):
    jobs = write_jobs([{"prompt": "a", "temprature": 1}])
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "run", jobs, "-o", "out"]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    assert column(rows_of(), "output") == ["echo: a"]
    assert Path("out/jobs.jsonl").read_text() == Path(jobs).read_text()


@pytest.mark.parametrize("is_read", [True, False], ids=["unread", "broken"])
def test_a_pipe_that_takes_nothing_harms_no_run(server, start, is_read):
    with full_pipe() as (reader, writer):
        if not is_read:
            reader.close()
        assert start("run", write_jobs(["a"]), "-o", "out", stderr=writer).wait(60) == 0
    assert column(rows_of(), "status") == ["ok"]


def test_a_bare_environment_and_any_working_folder_will_do(server):
    server.script = steps(call("read_file", path="é"), Say("→"))
    jobs, out = Path(write_jobs([{"prompt": "é", "files": {"é": "ü"}}])).absolute(), Path.cwd()
    options = ["-m", "openai:m", "--base-url", server.url, "-o", out / "out"]
    cli("run", jobs, *options, env={}, cwd="/")
    assert (column(rows_of(), "output"), server.requests[-1].results) == (["→"], ["ü"])


def test_the_command_that_resumes_works_where_batchrun_is_not_on_the_path(server):
    command = [Path(sys.executable).with_name("batchrun"), "run", write_jobs(["a"]), "-o", "out"]
    bare = {"BATCHRUN_MODEL": "openai:m", "OPENAI_BASE_URL": server.url}
    stopping = bare | {"BATCHRUN_BUDGET_TOKENS": "0"}
    said = subprocess.run(command, env=stopping, capture_output=True, text=True).stderr
    line = said.partition("Resume with: ")[2].strip() + " --budget-tokens 99"
    subprocess.run(line, shell=True, env=bare, check=True)
    assert column(rows_of(), "status") == ["ok"]


@pytest.mark.parametrize(("hard", "is_lowered"), [(1000, False), (100, True)])
def test_the_limit_on_open_files_is_raised_or_else_concurrency_lowered(server, hard, is_lowered):
    server.script = lambda request: Say("fine", delay=0.2)
    done = cli(
        *("run", write_jobs(numbered(150)), "-c", 150, "-o", "out"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard)),
    )
    assert ("Concurrency is lowered" in done.stderr) == is_lowered
    assert set(column(rows_of(), "retries")) == {0}


def imports_of(*arguments):
    # -X importtime would miss what importlib imports.
    script = "import sys, batchrun.cli\ntry: batchrun.cli.main()\nfinally: print(*sys.modules)"
    command = [sys.executable, "-c", script, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


@pytest.mark.parametrize("words", ["summary out", "show out a", "--help"])
def test_reading_a_run_does_not_import_the_runner(run, words):
    run(["a"], out="out")
    imported = imports_of(*words.split())
    assert "batchrun.store.reader" in imported
    assert not imported & {"aiohttp", "httpx", "batchrun.runner.session"}


def test_a_plain_run_imports_no_library_of_another_feature(server):
    imported = imports_of("run", write_jobs(["a"]))
    others = "jinja2 jsonschema referencing genai_prices dotenv pyarrow ray mistralrs tqdm"
    others += " openpyxl xlsxwriter pandas polars numpy aiohttp_socks"
    assert "httpx" in imported
    assert not imported & set(others.split())
    # Nor anything that exists only on Linux.
    assert not [name for name in imported if name.startswith("batchrun_sandbox.l")]
