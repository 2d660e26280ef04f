"""What a vendor's prompt cache is asked to hold, and what that costs."""

import time

import pytest

from tests.support import wire
from tests.support.helpers import cli, cli_json, column, write_jobs
from tests.support.server import Raw, steps
from tests.support.vendor import PromptCache
from tests.support.wire import Say

MODELS = [
    "anthropic:m",
    "openai:anthropic/claude-haiku-4.5",
    "openai-responses:gpt-5.6",
    "openai:gpt-6",
]
RULES = "".join(f"Rule {n:04}: be kind.\n" for n in range(800))  # 4,000 tokens
ROWS = [{"text": f"{n} is my ticket"} for n in range(40)]


@pytest.fixture
def cache(server):
    """Jobs call a tool as often as `cache.calls` says."""
    cache = PromptCache()
    cache.calls = 0

    def script(request):
        total, read, begin = cache.look_up(request)
        time.sleep(0.02)
        begin()
        calls = [("list_files", {})] * (len(request.results) < cache.calls)
        return Say("fine", calls, tokens=(total, 1), cached=read)

    server.script = script
    return cache


def text_in(request):
    parts = [request.body.get("system", ""), *column(request.messages, "content")]
    return "".join(
        each if isinstance(each, str) else "".join(column(each, "text")) for each in parts
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "settings",
    [
        {"template": RULES + "Label: {{ text }}"},
        {"template": RULES.replace("\n", " ") + "{{ text }}", "system": "Be brief."},
        {"template": "{{ text }}", "system": RULES},
        {"template": "Go.", "system": RULES + "{{ text }}"},
        {
            "fill": {
                "messages": [
                    {"role": "user", "content": RULES},
                    {"role": "assistant", "content": "OK"},
                    {"role": "user", "content": "{{ text }}"},
                ]
            }
        },
    ],
    ids=["template", "one line", "system", "filled system", "examples"],
)
def test_a_shared_start_is_written_once_and_no_text_changes(run, server, cache, model, settings):
    run(ROWS, model=model, **settings)
    assert cache.billed / cache.uncached < 0.14
    marked = sorted(map(text_in, server.requests))
    run(ROWS[:1], model="openai:other", **settings)
    assert text_in(server.requests[-1]) == marked[0]


@pytest.mark.parametrize("model", MODELS)
def test_nothing_is_written_that_no_request_will_read(run, cache, model):
    run([{"prompt": f"{n} {RULES}"} for n in range(5)], model=model)
    assert cache.billed == cache.uncached


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("fields", "most"), [({"files": {"a": "a"}}, 0.3), ({}, 0.5)])
def test_a_tool_loop_reads_its_earlier_steps(one, cache, model, fields, most):
    cache.calls = 5
    assert one(prompt=RULES, model=model, **fields)["steps"] == 6
    assert cache.billed / cache.uncached < most


def test_samples_and_each_documents_questions_share_theirs(run, cache):
    rows = [{"doc": f"{n % 2} {RULES}", "q": n} for n in range(10)]
    run(rows, model="anthropic:m", template="{{ doc }}{{ q }}", samples=4)
    assert cache.billed / cache.uncached < 0.17


def test_check_estimates_what_summary_then_says(cache):
    flags = (
        write_jobs(ROWS),
        "-m",
        "anthropic:m",
        "--template",
        RULES + "{{ text }}",
        "--price",
        "10,0,1",
    )
    estimate = cli_json("check", *flags)["estimate"]
    summary = cli_json("run", *flags, "-o", "out")
    assert summary["cache_saved_usd"] == pytest.approx(39 * 4000 * 9e-6, rel=0.01)
    assert estimate["cache_saved_usd"] == pytest.approx(summary["cache_saved_usd"], rel=0.01)
    assert estimate["cached_tokens"] == pytest.approx(summary["cached_tokens"], rel=0.01)
    assert "which saves $1.39" in cli("check", *flags).stdout
    assert "cache    saved $1.41" in cli("summary", "out").stdout


@pytest.mark.parametrize("model", MODELS)
def test_a_server_that_refuses_the_marks_gets_none(run, server, model):
    refusal = Raw(
        400, {"error": {"message": "Unknown parameter: prompt_cache_options, cache_control"}}
    )
    server.script = lambda request: refusal if b"cache" in request.data else Say("fine")
    assert run(ROWS[:4], model=model, template=RULES + "{{ text }}").summary["ok"] == 4


@pytest.mark.parametrize(
    "settings",
    [{"model": "anthropic:claude-haiku-4-5"}, {"model": "anthropic:m", "price": "1,5,0.1"}],
)
def test_a_write_for_an_hour_costs_twice_the_input(one, server, settings):
    hours = {"ephemeral_5m_input_tokens": 10**5, "ephemeral_1h_input_tokens": 10**5}
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 2 * 10**5, "cache_creation": hours}
    server.script = steps(Raw(body=wire.anthropic(Say("fine"))[1] | {"usage": usage}))
    row = one(settings)
    assert (row["cost_usd"], row["cache_saved_usd"]) == (0.325, -0.125)


@pytest.mark.parametrize("status", [400, 500, 529])
def test_if_the_first_request_fails_another_fills_the_cache(run, server, cache, status):
    billing = server.script
    server.script = lambda r: Raw(status, {}) if r is server.requests[0] else billing(r)
    run(ROWS, model="anthropic:m", template=RULES + "{{ text }}")
    assert cache.billed / cache.uncached < 0.14
