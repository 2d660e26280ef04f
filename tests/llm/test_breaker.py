"""One job's failure fails that job. A failure that all jobs share stops the run."""

import pytest

from tests.support.helpers import column, manifest_of, numbered
from tests.support.server import RESET, Raw, Unfinished, steps
from tests.support.wire import Say, call

NO = Raw(400, {"error": {"message": "unknown field"}})
FAULTS = {
    "500": (Raw(500), "server_error"),
    "503": (Raw(503), "server_error"),
    "504": (Raw(504), "server_error"),
    "reset": (RESET, "server_error"),
    "400": (NO, "bad_request"),
    "403": (Raw(403, b"<html>Blocked</html>"), "bad_request"),
    "404": (Raw(404, {"error": {"message": "No endpoints found for this"}}), "bad_request"),
}


def only_for_bad(fault):
    return lambda request: fault if request.prompt.startswith("bad") else Say("fine")


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("place", [0, 5, 12], ids=["first", "middle", "last"])
@pytest.mark.parametrize("name", FAULTS)
def test_one_prompt_that_always_fails_fails_alone(run, server, name, place, concurrency):
    fault, reason = FAULTS[name]
    server.script = only_for_bad(fault)
    jobs = numbered(12)
    jobs.insert(place, "bad")
    options = {"retries": 1, "concurrency": concurrency, "outage_timeout": 1, "out": "out"}
    expected = [reason if job == "bad" else None for job in jobs]
    assert column(run(jobs, **options).results(), "reason") == expected
    assert len(server.requests) < 12 + 8


@pytest.mark.parametrize("name", ["504", "403", "reset"])
def test_it_fails_alone_on_every_resume_too(run, server, name):
    fault, reason = FAULTS[name]
    server.script = only_for_bad(fault)
    for _ in range(3):
        done = run(["a", "bad"], retries=0, retry_failed=True, out="out")
        assert column(done.results(), "reason") == [None, reason]


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("name", ["504", "400", "403"])
def test_a_block_of_bad_prompts_does_not_hide_the_good_ones(run, server, name, concurrency):
    server.script = only_for_bad(FAULTS[name][0])
    jobs = [f"bad{number}" for number in range(15)] + numbered(45)
    summary = run(jobs, retries=0, concurrency=concurrency, outage_timeout=5).summary
    assert (summary["ok"], summary["failed"]) == (45, 15)


def test_an_error_that_quotes_the_prompt_is_not_read_as_its_cause(run, server):
    def script(request):
        quoted = {"message": f"Bad value: {request.prompt}", "input": request.prompt}
        return Say("fine") if request.prompt == "a" else Raw(400, {"error": quoted})

    server.script = script
    rows = run(["billing_error", "API_KEY_INVALID", "Prompt is too long", "a"]).results()
    assert column(rows, "reason") == ["bad_request"] * 3 + [None]


@pytest.mark.parametrize("concurrency", [1, 16])
@pytest.mark.parametrize("begins", [0, 20])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (NO, "unsupported"),
        (Raw(401), "auth"),
        (Raw(403), "auth"),
        (Raw(404), "unknown_model"),
        (Raw(500), "server_down"),
        (Raw(504), "server_down"),
    ],
    ids=["400", "401", "403", "404", "500", "504"],
)
def test_a_failure_that_all_share_stops_the_run_and_fails_no_job(
    run, server, fault, reason, begins, concurrency
):
    server.script = lambda r: Say("fine") if r in server.requests[:begins] else fault
    options = {"out": "out", "concurrency": concurrency, "retries": 1, "outage_timeout": 0.5}
    summary = run(numbered(100), **options).summary
    assert (summary["stop_reason"], summary["failed"]) == (reason, 0)
    assert len(server.requests) < begins + 80
    server.script = steps(Say("fine"))
    assert run(numbered(100), resume=True, **options).summary["ok"] == 100


@pytest.mark.parametrize("later", [False, True], ids=["under a schema", "at the second step"])
def test_so_does_a_refusal_that_hides(run, server, later):
    server.script = steps(call("list_files"), NO) if later else steps(NO)
    options = {} if later else {"schema": {"type": "object"}, "tools": "none"}
    summary = run(numbered(200), concurrency=4, **options).summary
    assert (summary["stop_reason"], summary["failed"]) == ("unsupported", 0)


@pytest.mark.parametrize("concurrency", [1, 16])
@pytest.mark.parametrize("good", [0, 6])
@pytest.mark.parametrize(("name", "bad"), [("500", 4), ("503", 4), ("400", 12), ("403", 5)])
def test_bad_prompts_at_the_end_never_stop_the_run(run, server, name, bad, good, concurrency):
    fault, reason = FAULTS[name]
    server.script = only_for_bad(fault)
    jobs = numbered(good) + [f"bad{number}" for number in range(bad)]
    options = {"out": "out", "retries": 1, "concurrency": concurrency, "deadline": 60}
    if good:
        run(jobs, limit=good, **options)
    for _ in range(2):
        rows = run(jobs, resume=True, retry_failed=True, **options).results()
        assert column(rows, "reason") == [None] * good + [reason] * bad


@pytest.mark.parametrize("left", [1, 3, 8])
@pytest.mark.parametrize("name", ["400", "403", "404"])
def test_a_refusal_of_everything_near_the_end_leaves_the_jobs_to_resume(run, server, name, left):
    server.script = lambda r: Say("fine") if r in server.requests[:10] else FAULTS[name][0]
    for _ in range(2):
        summary = run(numbered(10 + left), out="out", resume=True, concurrency=1).summary
        assert (summary["ok"], summary["pending"]) == (10, left)
    server.script = steps(Say("fine"))
    assert run(numbered(10 + left), out="out", resume=True).summary["ok"] == 10 + left


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("own", [{"model": "typo"}, {"params": {"typo": 1}}])
def test_a_control_has_none_of_the_failed_jobs_own_settings(run, server, own, is_resumed):
    server.script = lambda r: NO if b"typo" in r.data else Say("fine")
    jobs = ["a", {"id": "b", "prompt": "b", **own}]
    if is_resumed:
        run(jobs, out="out", limit=1)
    done = run(jobs, out="out", resume=True, concurrency=1)
    assert column(done.results(), "reason") == [None, "bad_request"]
    assert (server.prompts, len(server.controls)) == (["a", "b"], 1)
    assert [e["error"] for e in done.trace("b") if e["kind"] == "control"] == [None]
    assert manifest_of()["spent"]["tokens"] == sum(
        row["input_tokens"] + row["output_tokens"] for row in done.results()
    )


@pytest.mark.parametrize("model", ["openai:m", "openai-responses:m", "anthropic:m", "ollama:m"])
def test_a_server_that_refuses_every_tool_result_is_found_out_by_a_control(run, server, model):
    server.script = steps(call("list_files"), NO)
    summary = run(numbered(12), model=model).summary
    assert (summary["stop_reason"], summary["failed"]) == ("unsupported", 0)
    assert server.controls[-1].results == ["Done."]


@pytest.mark.parametrize("is_shared", [False, True])
def test_errors_in_streams_are_tried_no_more_than_retries_allows(run, server, is_shared):
    broken = Unfinished(Say("half"), {"error": {"message": "upstream broke"}})
    server.script = steps(broken) if is_shared else only_for_bad(broken)
    run([f"bad{number}" for number in range(6)], retries=1, outage_timeout=2)
    assert max(r.tries for r in server.requests) <= 2
