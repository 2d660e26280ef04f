"""A run by batch gives what a live run gives."""

import json

import pytest

from tests.support.batch_server import error
from tests.support.helpers import manifest_of
from tests.support.wire import Say

SCHEMA = {"type": "object", "required": ["n"]}
VARYING = ("run_id", "started_at", "duration_s", "cost_usd", "at", "wait_s")


def steady(record):
    if "body" in record:
        record["body"].pop("stream", None)
    return {name: value for name, value in record.items() if name not in VARYING}


def varied(request):
    is_first = len(request.messages) <= 1 + (request.messages[0]["role"] == "system")
    return {
        "mended": Say("no" if is_first else '{"n": 1}'),
        "hopeless": Say("no"),
        "cut": Say("a sta", is_cut=True),
        "long": error(400, "The prompt is too long."),
        "odd": Say("\u2028 \ud83d \x00 é", cached=4, thinking="hm"),
    }.get(request.prompt, Say(f"echo: {request.prompt}"))


@pytest.mark.parametrize("model", ["openai:m", "openai-responses:m", "anthropic:m"])
def test_rows_and_traces_are_those_of_a_live_run_at_half_the_price(server, run, model):
    server.script = varied
    jobs = [
        *({"id": id, "prompt": id, "schema": SCHEMA} for id in ("mended", "hopeless")),
        {"id": "right", "prompt": "right", "expect": "echo"},
        {"id": "wrong", "prompt": "wrong", "expect": "other"},
        {"id": "bad", "prompt": "bad", "max_steps": 0},
        *("cut", "long", "odd"),
    ]
    options = {"model": model, "price": "2,10,1", "stream": False, "skip_invalid": True}
    live = run(jobs, **options)
    asked = sorted(json.dumps(steady({"body": r.body}), sort_keys=True) for r in server.requests)
    server.requests.clear()

    batched = run(jobs, batch=True, **options)

    assert not server.requests
    assert sorted(json.dumps({"body": r.body}, sort_keys=True) for r in server.batched) == asked
    assert server.sizes == [7, 2, 1]
    for ours, theirs in zip(batched.results(), live.results(), strict=True):
        assert steady(ours) == steady(theirs)
        assert 2 * (ours["cost_usd"] or 0) == pytest.approx(theirs["cost_usd"] or 0)
        traces = [list(map(steady, each.trace(ours["id"]))) for each in (batched, live)]
        for event in (event for trace in traces for event in trace if "usage" in event):
            del event["usage"]["cost_usd"]
        assert traces[0] == traces[1]
    spent, live_spent = (manifest_of(each.path)["spent"] for each in (batched, live))
    assert spent == {"tokens": live_spent["tokens"], "usd": pytest.approx(live_spent["usd"] / 2)}
    assert not server.files
    assert not (batched.path / "batches.sqlite").exists()
