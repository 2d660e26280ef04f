import asyncio
import datetime
import decimal
import importlib.resources
import signal
import subprocess
import sys

import anyio
import pandas as pd
import pytest

import batchrun
from tests.support.helpers import cli_json, column, manifest_of, rows_of, wait_until
from tests.support.wire import Say

JOBS = [{"id": 1, "prompt": "quick"}, {"id": 2, "prompt": "slow"}, {"id": 3, "prompt": "later"}]


@pytest.fixture
def slow(server):
    server.script = lambda request: Say("fine", delay=60 * (request.prompt == "slow"))
    return server


def test_the_package_is_typed():
    assert importlib.resources.files("batchrun").joinpath("py.typed").is_file()


def test_a_run_from_dicts_is_silent_and_opens_again(server, capfd):
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = list(map(signal.getsignal, signals))
    run = batchrun.run(iter(JOBS), model="openai:m", max_steps=3)
    assert capfd.readouterr() == ("", "")
    assert list(map(signal.getsignal, signals)) == handlers
    loaded = batchrun.load("runs/jobs.latest")
    assert loaded.path == run.path
    assert column(loaded.results(), "output") == ["echo: quick", "echo: slow", "echo: later"]
    assert column(loaded.trace(1), "kind") == ["job", "request", "response", "end"]
    assert loaded.summary == cli_json("summary", run.path)
    with pytest.raises(KeyError):
        loaded.trace("absent")


def test_progress_goes_to_the_given_function(server):
    lines = []
    batchrun.run(JOBS, progress=lines.append)
    assert lines[-1] == "3/3 jobs: 3 ok, 0 failed, 45 tokens"


def test_progress_keeps_escape_codes_as_text(server):
    lines = []
    batchrun.run([{"prompt": "a", "temperatur\x9b": 1}], progress=lines.append)
    assert "temperatur\\x9b" in lines[0]


def test_rows_of_a_data_frame_are_jobs(server):
    day = datetime.datetime(2026, 1, 2)
    columns = {"id": [7, 8], "prompt": ["a", "b"], "score": [1.5, None], "day": [day, None]}
    frame = pd.DataFrame(columns | {"price": [decimal.Decimal("1.10"), pd.NA]})
    rows = list(batchrun.run(frame.to_dict("records")).results())
    assert column(rows, "metadata") == [
        {"score": 1.5, "day": "2026-01-02T00:00:00", "price": "1.10"},
        {"score": None, "day": None, "price": None},
    ]
    with pytest.raises(ValueError, match="or dicts"):
        batchrun.run(JOBS[0])


@pytest.mark.parametrize(
    ("jobs", "settings", "cause"),
    [
        ([{"id": 1}], {}, "jobs:1: the line has no prompt"),
        ([{"prompt": object()}], {}, "jobs:1"),
        (JOBS, {"max_step": 1}, "Did you mean max_steps"),
        (JOBS, {"progress": "yes"}, "takes True for a bar"),
        ("absent.jsonl", {}, "Cannot read absent.jsonl"),
    ],
)
def test_bad_input_is_a_value_error_and_nothing_runs(server, jobs, settings, cause):
    with pytest.raises(ValueError, match=cause):
        batchrun.run(jobs, **settings)
    assert server.requests == []


@pytest.mark.anyio
async def test_both_work_inside_a_running_loop(server):
    runs = await asyncio.gather(batchrun.arun(JOBS, out="a"), batchrun.arun(JOBS, out="b"))
    assert [run.summary["ok"] for run in [*runs, batchrun.run(JOBS)]] == [3, 3, 3]


def assert_stopped_whole():
    assert column(rows_of(), "status") == ["ok", "pending", "pending"]
    assert (manifest_of()["state"], manifest_of()["stop_reason"]) == ("stopped", "interrupted")


@pytest.mark.anyio
async def test_a_cancelled_run_has_every_row_and_frees_its_folder(slow):
    task = asyncio.create_task(batchrun.arun(JOBS, out="out", concurrency=1))
    await anyio.to_thread.run_sync(wait_until, lambda: "slow" in slow.prompts)
    with pytest.raises(RuntimeError, match="holds the lock"):
        await batchrun.arun(JOBS, out="out", resume=True)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_stopped_whole()
    slow.script = lambda request: Say("fine")
    assert (await batchrun.arun(JOBS, out="out", resume=True)).summary["ok"] == 3
    assert slow.prompts.count("quick") == 1


def test_ctrl_c_reaches_the_caller_once_every_row_is_written(slow):
    script = f"import batchrun; batchrun.run({JOBS}, out='out', concurrency=1)"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        wait_until(lambda: "slow" in slow.prompts)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
    assert_stopped_whole()
