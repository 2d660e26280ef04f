import json

import pytest

from tests.support.helpers import cli, cli_json, manifest_of, numbered, write_jobs
from tests.support.wire import Say, call

PRICE = "--price", "1,4"


def estimate(*flags):
    return cli_json("check", "jobs.jsonl", *flags)["estimate"]


@pytest.mark.parametrize(
    ("flags", "reply"),
    [
        (["--tools", "none"], Say("word" * 50)),
        (["--tools", "none", "--schema", '{"type": "object"}', "--attempts", 2], Say("word" * 50)),
        (["--max-steps", 3, "--max-tool-output", 400], call("list_files")),
        (["--expect-rubric", "Kind.", "--judge-model", "m"], Say('{"passed": true}')),
    ],
)
def test_a_run_costs_what_lies_between(server, flags, reply):
    write_jobs([{"prompt": f"{n} " * 500} for n in range(5)])
    flags = *flags, *PRICE, "--max-tokens", 50
    guess = estimate(*flags)
    assert server.requests == []
    server.script = lambda r: Say(reply.text, reply.calls, tokens=(len(r.data) // 4, 50))
    cli("run", "jobs.jsonl", *flags, "-o", "out", "--max-failed", 1)
    assert guess["min_usd"] < manifest_of()["spent"]["usd"] <= guess["max_usd"] + 1e-9
    firsts = {r.prompt: len(r.data) // 4 for r in server.requests[::-1] if "Rubric" not in r.prompt}
    assert guess["input_tokens"] == sum(firsts.values())


def test_it_allows_for_samples_variants_and_reuse(server):
    write_jobs(numbered(10))
    plain = estimate(*PRICE)
    matrix = estimate(*PRICE, "--samples", 3, "--vary", "expect=a", "--vary", "expect=b")
    assert matrix["input_tokens"] == 6 * plain["input_tokens"]
    cli("run", "jobs.jsonl", "-o", "old", "--limit", 9)
    found = cli_json("check", "jobs.jsonl", *PRICE, "--reuse", "old")
    assert (found["to_run"], found["reused"]) == (1, 9)
    assert found["estimate"] == pytest.approx({name: n / 10 for name, n in plain.items()})
    live, later = (estimate(*PRICE, "--tools", "none", how) for how in ("--no-stream", "--batch"))
    assert later["max_usd"] == pytest.approx(live["max_usd"] / 2, rel=0.01)
    assert estimate() == plain | dict.fromkeys(["min_usd", "max_usd", "cache_saved_usd"])
    assert "no price is known" in cli("check", "jobs.jsonl").stdout


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m", "ollama:m"])
def test_show_prints_the_request_that_is_sent(server, monkeypatch, model):
    monkeypatch.setenv("OPENAI_API_KEY", "the-secret")
    jobs = write_jobs([{"id": "q", "prompt": "a", "system": "b", "schema": {"type": "object"}}])
    shown = cli("check", jobs, "-m", model, "--show", "q", "--header", "x-k: the-secret").stdout
    assert (server.requests, "the-secret" in shown) == ([], False)
    cli("run", jobs, "-m", model, "--max-failed", 1)
    assert json.loads(shown) == server.requests[0].body
    assert "no selected job" in cli("check", jobs, "--show", "r", expect=2).stderr
    assert "asks no model" in cli("check", jobs, "--answer", "x", "--show", "q", expect=2).stderr


@pytest.mark.parametrize("way", [("--reuse", "out"), ("--out", "out", "--resume")])
def test_a_judge_of_old_answers_is_counted(run, server, way):
    server.script = lambda request: Say('{"reason": "", "passed": true}')
    run(["a", "b"], out="out", expect_rubric="Kind.", judge_model="m")
    flags = *way, "--judge-model", "m", "--price", "0,1000000", "--expect-rubric"
    assert estimate(*flags, "Kind.")["max_usd"] == 0
    nothing = dict.fromkeys(["input_tokens", "cached_tokens", "cache_saved_usd", "min_usd"], 0)
    assert estimate(*flags, "Brief.") == nothing | {"max_usd": 2 * 32_768}
    assert "to $65,536" in cli("check", "jobs.jsonl", *flags, "Brief.").stdout
