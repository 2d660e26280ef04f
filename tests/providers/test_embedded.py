"""The embedded engine's plumbing, on a model that is too small to get much right."""

import importlib.util
import os
import signal
from pathlib import Path

import pytest

import batchrun
from tests.support.helpers import (
    cli,
    column,
    missing,
    processes_with,
    rows_of,
    wait_until,
    write_jobs,
)

pytestmark = pytest.mark.embedded
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDLESS = {"prompt": "Count from 1 to 2000: 1, 2, 3, 4, 5, 6,", "max_tokens": 4000}
ENDLESS |= {"schema": {"type": "string", "minLength": 3000}}
CAPITAL = {"prompt": "What is the capital of France?", "expect": "Paris", "max_tokens": 200}


@pytest.fixture(autouse=True)
def small_model(monkeypatch):
    if importlib.util.find_spec("mistralrs") is None:
        missing("the `local` extra")
    for name, value in {"MODEL": f"local:{NAME}", "TEMPERATURE": "0", "TOOLS": "none"}.items():
        monkeypatch.setenv(f"BATCHRUN_{name}", value)


def engine_of(process):
    return processes_with(f"{NAME}\0{process.pid}\0")


def has_asked(trace="out/traces/1.jsonl"):
    return Path(trace).exists() and '"request"' in Path(trace).read_text()


def test_answers_schemas_caps_and_timeouts(capfd):
    shape = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    jobs = [
        ENDLESS | {"timeout": 2},
        CAPITAL,
        CAPITAL | {"max_tokens": 3},
        {"prompt": "Is water wet?", "schema": shape | {"additionalProperties": False}},
        {"prompt": "word " * 9000},
    ]
    rows = list(batchrun.run(jobs).results())
    assert column(rows, "reason") == ["timeout", None, "truncated", None, "context_overflow"], rows
    assert (rows[1]["passed"], rows[1]["cost_usd"], rows[2]["output_tokens"]) == (True, 0, 3)
    assert rows[3]["data"] in ({"wet": True}, {"wet": False})
    assert capfd.readouterr() == ("", "")


def test_the_engine_dies_with_a_killed_run(start):
    process = start("run", write_jobs([ENDLESS]), "-o", "out")
    wait_until(has_asked, 300)
    assert engine_of(process)
    process.kill()
    wait_until(lambda: not engine_of(process))


def test_an_engine_that_dies_is_started_again(start):
    process = start("run", write_jobs([ENDLESS, CAPITAL]), "-o", "out", "--retries", 0, "-c", 1)
    wait_until(has_asked, 300)
    os.kill(*engine_of(process), signal.SIGKILL)
    assert f"Loading {NAME}" in process.communicate(timeout=300)[1]
    assert column(rows_of(), "reason") == ["server_error", None]


def test_a_folder_that_holds_no_model_stops_the_run():
    Path("empty").mkdir()
    said = cli("run", write_jobs(["a"]), "-m", "local:./empty", expect=3).stderr
    assert "Cannot load ./empty" in said
