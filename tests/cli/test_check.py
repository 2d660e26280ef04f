import os

import pytest

from tests.support.helpers import cli, cli_json, wait_until, write_jobs
from tests.support.server import Raw
from tests.support.wire import Say


@pytest.mark.parametrize("model", ["openai:m", "ollama:m", "anthropic:m"])
def test_it_finds_the_model_and_neither_generates_nor_writes(server, model):
    text = cli("check", write_jobs(["a", "b"]), "-m", model).stdout
    assert "2 of 2 jobs would run: 2 new" in text
    assert f"model {model}: found at http://127.0.0.1:{server.port}" in text
    assert (server.requests, os.listdir()) == ([], ["jobs.jsonl"])


def test_it_says_why_each_job_would_run(server, run):
    server.script = lambda request: Raw(500) if request.prompt == "broke" else Say("fine")
    results = run(["kept", "edit", "broke"], out="out", retries=0).path / "results.jsonl"
    before = results.read_bytes()
    jobs = write_jobs(["kept", {"id": "edit", "prompt": "other"}, "broke", "fresh"])
    forecast = cli_json("check", jobs, "-o", "out", "--resume")
    assert forecast["why"] == {"new": 1, "edited": 1, "failed": 1}
    assert "keeping 1 rows" in cli("check", jobs, "-o", "out", "--resume").stdout
    assert results.read_bytes() == before


def test_it_probes_the_sandbox_only_for_jobs_with_commands(server):
    assert cli_json("check", write_jobs(["a"]))["sandbox"] is None
    sandbox = cli_json("check", "jobs.jsonl", "--check", "true", "--sandbox", "none")["sandbox"]
    assert sandbox["backend"] == "none" and sandbox["not_enforced"]


def test_a_server_that_lists_no_models_passes(server):
    server.listing = Raw(404)
    assert "does not list its models" in cli("check", write_jobs(["a"])).stdout


def test_its_exit_codes_are_those_of_run(server, start):
    assert "jobs.jsonl:1" in cli("check", write_jobs([{"id": "a"}]), expect=2).stderr
    jobs = write_jobs(["a"])
    assert "does not list mm; it has m" in cli("check", jobs, "-m", "openai:mm", expect=3).stderr
    server.script = lambda request: Say("late", delay=60)
    start("run", jobs)
    wait_until(lambda: server.requests)
    assert "holds the lock" in cli("check", jobs, expect=4).stderr
    server.listing = Raw(401, {"error": "bad key"})
    assert "OPENAI_API_KEY" in cli("check", jobs, "-o", "other", expect=3).stderr
    server.stop()
    assert "Start the server" in cli("check", jobs, "-o", "other", expect=3).stderr
