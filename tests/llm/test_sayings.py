"""Every protocol against the table of what servers say."""

import heapq
import math
import random
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchrun.llm.quotas import Cost, Quota, announced
from tests.support import wire
from tests.support.helpers import column, numbered
from tests.support.server import Raw, steps, tries
from tests.support.vendor import Limit
from tests.support.wire import Say

TABLE = tomllib.loads(Path(__file__).with_name("sayings.toml").read_text())
MODELS = ["openai:m", "openai-responses:m", "anthropic:m", "ollama:m"]
STOPS = ("auth", "quota", "unknown_model", "unsupported", "rate_limited")
NEW_YEAR = 1_767_225_600


def streamed(path, *frames, headers=()):
    kind = "application/x-ndjson" if path == "/api/chat" else "text/event-stream"
    body = b"".join(wire.frame_bytes(path, frame) for frame in frames)
    return Raw(body=body, headers={"content-type": kind, **dict(headers)})


def forms(saying):
    body = saying.get("body", {"error": saying.get("error")})
    yield lambda path: Raw(saying["status"], body, saying.get("headers", {}))
    if saying.get("streams"):
        yield lambda path: streamed(path, {"type": "error", **body})


def meanings(run, server, model, replies):
    """What each of these, as the first reply of its job, came to."""
    server.script = lambda r: tries(replies[int(r.prompt)](r.path), Say("again"))(r)
    rows = run(list(map(str, range(len(replies)))), model=model, retries=1, concurrency=3).results()
    return [
        ("retry" if row["retries"] else "wait")
        if row["output"] == "again"
        else row["reason"] or "ok"
        for row in rows
    ]


@pytest.mark.parametrize("model", MODELS)
def test_what_concerns_one_job(run, server, model):
    cases = [
        (each, form)
        for each in TABLE["saying"]
        if each["means"] not in STOPS
        for form in forms(each)
    ]
    found = meanings(run, server, model, [form for _, form in cases])
    assert [
        each for (each, _), means in zip(cases, found, strict=True) if means != each["means"]
    ] == []


@pytest.mark.parametrize("model", MODELS)
def test_what_stops_the_run(one, server, model):
    for saying in (each for each in TABLE["saying"] if each["means"] in STOPS):
        for form in forms(saying):
            server.requests.clear()
            server.script = lambda request, form=form: form(request.path)
            row = one(model=model)
            assert (row["status"], row["reason"], len(server.requests)) == (
                "pending",
                saying["means"],
                1,
            ), saying
            assert saying.get("says", "") in row["error"]


def ended(path, words):
    *frames, last = wire.BY_PATH[path](Say("text"))[0]
    match path:
        case "/v1/messages":
            ends = [{"type": "message_delta", "delta": {"stop_reason": word}} for word in words]
            return streamed(path, *frames[:-1], *ends, last)
        case "/v1/chat/completions":
            return streamed(
                path, *frames, *({"choices": [{"finish_reason": word}]} for word in words)
            )
        case "/v1/responses":
            last["response"]["incomplete_details"] = {"reason": words[0]}
    return streamed(path, *frames, last | {"done_reason": words[0]})


@pytest.mark.parametrize("model", MODELS)
def test_endings(run, server, model):
    ends_once = model in ("ollama:m", "openai-responses:m")
    cases = {
        w: e["means"] for e in TABLE["ending"] for w in e["words"] if not (ends_once and "+" in w)
    }
    replies = [lambda path, words=words: ended(path, words.split("+")) for words in cases]
    assert dict(zip(cases, meanings(run, server, model, replies), strict=True)) == cases


def test_azure_explains_a_failed_response_in_the_next_event(run, server):
    failed = {"type": "response.failed", "response": {"status": "failed", "error": None}}
    why = {"type": "error", "error": {"type": "too_many_requests", "code": "rate_limit_exceeded"}}
    limited = streamed("", failed, why, headers={"retry-after-ms": 300})
    server.script = tries(limited, Say("fine"))
    assert run(numbered(2), model="openai-responses:m", retries=0).summary["ok"] == 2
    assert server.requests[-1].at - server.requests[0].at >= 0.29
    server.script = steps(streamed("", failed))
    assert column(run(["a"], model="openai-responses:m", retries=0).results(), "reason") == [
        "server_error"
    ]


@pytest.mark.parametrize("case", TABLE["limit"], ids=lambda case: case["of"])
def test_limits_in_headers(case):
    found = [
        ["" if part is None else part for part in each]
        for each in announced(case["headers"], NEW_YEAR)
    ]
    assert found == case["means"]


HEADERS = st.dictionaries(
    st.sampled_from(["date", *(name for case in TABLE["limit"] for name in case["headers"])]),
    st.text("0123456789.-+:eTZmshinf ", max_size=30)
    | st.floats().map(str)
    | st.datetimes().map(str),
)


@given(st.lists(HEADERS, max_size=3), st.integers(0, 10**7))
def test_no_header_holds_a_request_for_long(replies, tokens):
    quota, cost = Quota(), Cost(1, tokens, 100)
    for headers in replies:
        quota.hear(announced(headers, NEW_YEAR), 0, quota.send(cost, 0))
        quota.send(cost, 0)
    assert 0 <= quota.ready_at(cost) <= 130


def test_a_header_does_not_vouch_for_requests_that_its_own_overtook():
    quota, cost = Quota(), Cost(1)
    headers = {"x-ratelimit-limit-requests": "20", "x-ratelimit-remaining-requests": "5"}
    *earlier, last = [quota.send(cost, 0) for _ in range(8)]
    quota.hear(announced(headers, NEW_YEAR), 0, last)
    assert quota.ready_at(cost) > 0
    for each in earlier:  # which had been counted after all
        quota.hear(announced(headers, NEW_YEAR), 0, each)
    assert quota.ready_at(cost) == 0


def refusals_when_out_of_order(seed, is_steady, most_delay_s, failing):
    """Of 100 requests, 8 at once, each delayed at random on its way there and on its way back.

    The share *failing* of them are counted, and bring no header.
    """
    limit, quota, cost, chance = Limit(20, 0.5, is_steady), Quota(), Cost(1), random.Random(seed)
    now, unsent, under_way = 0.0, 100, []  # when each next arrives, its number, and its headers
    while unsent or under_way:
        sends_at = quota.ready_at(cost) if unsent and len(under_way) < 8 else math.inf
        if not under_way or sends_at < under_way[0][0]:
            now, unsent = max(now, sends_at), unsent - 1
            event = quota.send(cost, now), None
        else:
            now, sent, headers = heapq.heappop(under_way)
            if headers:
                is_lost = sent.number and chance.random() < failing
                quota.hear(announced({} if is_lost else headers, NEW_YEAR), now, sent)
                quota.end(sent)
                continue
            event = sent, limit.headers("requests", *limit.take(1, now)[1:])
        heapq.heappush(under_way, (now + most_delay_s * chance.random() ** 3, *event))
    return limit.refused


@pytest.mark.parametrize("is_steady", [True, False])
@pytest.mark.parametrize("most_delay_s", [0.01, 0.05, 0.2])
@pytest.mark.parametrize(("failing", "most_in_all"), [(0, 0), (0.1, 30)])
def test_no_order_of_requests_and_replies_passes_a_limit(
    is_steady, most_delay_s, failing, most_in_all
):
    refused = [refusals_when_out_of_order(n, is_steady, most_delay_s, failing) for n in range(30)]
    assert sum(refused) <= most_in_all, refused


def test_a_server_that_stops_announcing_its_limit_is_not_held_to_it_for_long():
    quota, cost, limit = Quota(), Cost(1), Limit(500, 60, is_steady=False)
    headers = limit.headers("requests", *limit.take(1, 0)[1:])
    quota.hear(announced(headers, NEW_YEAR), 0, quota.send(cost, 0))
    for _ in range(1000):
        quota.end(quota.send(cost, 1))
    assert 60 <= quota.ready_at(cost) <= 65
