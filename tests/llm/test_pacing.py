"""Only lower bounds on time are asserted, since a slow machine cannot break those."""

import threading
import time

import pytest

from tests.support import wire
from tests.support.helpers import cli, column, numbered, rows_of, wait_until, write_jobs
from tests.support.server import RESET, Raw, Server, steps
from tests.support.vendor import Limit
from tests.support.wire import Say


def test_requests_in_flight_adapt_to_refusals_and_come_back_up(run, server):
    refused, late_peaks = [], []

    def script(request):
        if len(server.requests) > 150:
            late_peaks.append(server.in_flight)
        elif server.in_flight > 3:
            refused.append(request.prompt)
            return Raw(429)
        return Say("fine", delay=0.05)

    server.script = script
    summary = run(numbered(400), concurrency=30, retries=0).summary
    assert (summary["ok"], summary["retries"]) == (400, 0)
    assert 0 < len(refused) < 90
    assert max(late_peaks) > 10


def test_retry_after_pauses_everyone_and_eats_no_timeout(run, server):
    def script(request):
        is_first = request is server.requests[0]
        return Raw(429, headers={"retry-after": 2}) if is_first else Say("fine", delay=0.4)

    server.script = script
    assert run(numbered(8), concurrency=4, timeout=1.5, retries=0).summary["ok"] == 8
    assert all(request.at - server.requests[0].at >= 1.99 for request in server.requests[4:])


@pytest.mark.parametrize("rate", [{"rpm": 300}, {"tpm": 30_000}])
def test_rates_hold_and_eat_no_timeout(run, server, rate):
    server.script = steps(Say("fine", tokens=(90, 10)))
    assert run(numbered(11), timeout=1, tools="none", **rate).summary["ok"] == 11
    assert server.requests[-1].at - server.requests[0].at >= 1.7


def test_each_provider_is_paced_by_itself(run, server, monkeypatch):
    other = Server()
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{other.port}")
    server.script = steps(Raw(429, headers={"retry-after": 60}))
    jobs = ["a"] + [{"prompt": "b", "model": "ollama:m"}] * 5
    rows = run(jobs, deadline=2).results()
    other.stop()
    assert column(rows, "status") == ["pending"] + ["ok"] * 5


@pytest.mark.parametrize("fault", [Raw(503), RESET], ids=["503", "reset"])
def test_an_outage_uses_no_retry_and_draws_few_requests(run, server, fault):
    def script(request):
        is_out = len(server.requests) > 8 and request.at < server.requests[8].at + 3
        return fault if is_out else Say("fine")

    server.script = script
    assert run(numbered(40), concurrency=4, retries=2, timeout=2).summary["ok"] == 40
    assert len(server.requests) < 60


@pytest.mark.parametrize("fault", [Raw(503), RESET], ids=["503", "reset"])
def test_a_last_answer_as_an_outage_begins_fails_no_job(run, server, fault):
    def script(request):
        if request.prompt == "late":
            return Say("fine", delay=0.1)
        return fault if request.at < server.requests[0].at + 3 else Say("fine")

    server.script = script
    assert run(["late", *numbered(7)], concurrency=4, retries=2).summary["ok"] == 8


def test_a_server_that_restarts_is_waited_for(server, start):
    server.script = steps(Say("fine", delay=0.05))
    runner = start("run", write_jobs(numbered(60)), "-o", "out", "-c", 3, "--retries", 2)
    wait_until(lambda: len(rows_of()) > 5)
    server.stop()
    restart = threading.Timer(3, server.start)
    restart.start()
    assert "Waiting for http://127.0.0.1" in runner.communicate(timeout=60)[1]
    restart.join()
    assert column(rows_of(), "status") == ["ok"] * 60


@pytest.mark.parametrize(("status", "reason"), [(503, "server_down"), (429, "rate_limited")])
def test_an_outage_that_lasts_stops_the_run(run, server, status, reason):
    server.script = steps(Raw(status))
    assert column(run(numbered(5), outage_timeout=1).results(), "reason") == [reason] * 5


def test_a_server_that_was_never_there_is_named_with_how_to_start_it(server):
    server.stop()
    done = cli("run", write_jobs(["a", "b"]), "-m", "ollama:m", "-o", "out", expect=3)
    assert f"127.0.0.1:{server.port}" in done.stderr
    assert "ollama serve" in done.stderr
    assert column(rows_of(), "reason") == ["server_down"] * 2


def test_ollama_gets_two_jobs_at_once_by_default(run, server):
    server.script = steps(Say("fine", delay=0.2))
    run(numbered(6), model="ollama:m")
    assert server.peak == 2


def test_a_large_cap_does_not_hold_the_other_jobs_back_under_tpm(run, server):
    everyone = threading.Barrier(3, timeout=20)
    server.script = lambda request: Say(f"arrived {everyone.wait()}")
    assert run(numbered(3), tpm=2_000_000, max_tokens=1_000_000, retries=0).summary["ok"] == 3


@pytest.mark.parametrize("is_steady", [True, False])
@pytest.mark.parametrize(("name", "size", "cost"), [("requests", 20, 1), ("tokens", 2400, 120)])
def test_a_limit_that_is_announced_is_not_met(run, server, name, size, cost, is_steady):
    limit, whole = Limit(size, 0.5, is_steady), wire.chat(Say("fine", tokens=(100, 20)))[1]

    def script(request):
        with limit.lock:
            is_allowed, *state = limit.take(cost, time.monotonic())
        return Raw(
            200 if is_allowed else 429, whole if is_allowed else {}, limit.headers(name, *state)
        )

    server.script = script
    assert run(numbered(100), concurrency=8, tools="none").summary["ok"] == 100
    assert limit.refused <= 1


def test_one_request_learns_a_vendors_limits_before_the_rest_go(run, server):
    server.script = steps(Say("fine", delay=0.2))
    run(numbered(3), model="groq:m", base_url=server.url)
    assert server.requests[1].at - server.requests[0].at >= 0.19


def test_what_is_left_of_a_days_limit_is_used(run, server):
    headers = Limit(14_400, 86_400, is_steady=True).headers("requests", 99, 85_000)
    server.script = lambda request: Raw(200, wire.chat(Say("fine"))[1], headers)
    assert run(numbered(12), concurrency=2, deadline=20).summary["ok"] == 12
