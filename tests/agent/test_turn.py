"""The loop, its limits, and the answer."""

import pytest

from tests.support.helpers import cli, column, write_jobs
from tests.support.server import Raw, steps
from tests.support.wire import Say, call

SHAPE = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
LOOK = ("list_files", {})


@pytest.mark.parametrize(
    ("limit", "reason", "counts"),
    [
        ({"max_steps": 3}, "step_limit", (3, 6)),
        ({"max_tool_calls": 3}, "tool_limit", (2, 3)),
        ({"max_total_tokens": 20}, "token_limit", (2, 4)),
    ],
)
def test_a_model_that_never_answers_meets_a_limit(one, server, limit, reason, counts):
    server.script = steps(Say("thinking aloud", calls=[LOOK, LOOK]))
    row = one(expect="aloud", **limit)
    assert (row["status"], row["reason"], row["passed"]) == ("failed", reason, False)
    assert (row["steps"], row["tool_calls"]) == counts
    assert row["output"] == "thinking aloud"
    assert next(iter(limit)) in row["error"]


def test_a_blank_answer_is_not_ok_even_after_earlier_text(one, server):
    server.script = steps(Say("let me look", calls=[LOOK]), Say(" \n"))
    assert one()["reason"] == "empty_answer"


def test_a_call_written_as_text_is_not_run_and_earns_a_warning(one, server):
    server.script = steps(Say('{"name": "write_file", "arguments": {"path": "a", "content": ""}}'))
    row = one()
    assert (row["status"], row["tool_calls"]) == ("ok", 0)
    assert "write_file written as text" in row["warnings"][0]


@pytest.mark.parametrize(
    "answer",
    ['{"n": 1}', '```json\n{"n": 1}\n```', 'Here:\n```\n{"n": 1}\n```\nDone.', '```{"n": 1}```'],
)
def test_a_structured_answer_may_be_fenced(one, server, answer):
    server.script = steps(Say(answer))
    row = one(schema=SHAPE)
    assert (row["data"], row["output"], row["steps"]) == ({"n": 1}, answer, 1)


@pytest.mark.parametrize(
    "answer", ['{"n": "one"}', '{"n": NaN}', "[" * 5000, "prose"], ids=range(4)
)
@pytest.mark.parametrize(("max_steps", "asked"), [(20, 3), (2, 2)])
def test_a_miss_is_shown_to_the_model_twice_at_most(one, server, answer, max_steps, asked):
    server.script = steps(Say(answer))
    row = one(schema=SHAPE, max_steps=max_steps)
    assert (row["reason"], row["output"], row["data"]) == ("invalid_output", answer, None)
    assert len(server.requests) == asked
    assert "does not meet the schema" in server.requests[1].messages[-1]["content"]


def test_a_schema_that_the_server_refuses_is_still_checked_here(run, server):
    refusal = Raw(400, {"error": "This response_format type is unavailable"})
    server.script = lambda r: refusal if "response_format" in r.body else Say('{"n": 2}')
    rows = run(["a", "b"], schema=SHAPE, tools="none", concurrency=1).results()
    assert column(rows, "data") == [{"n": 2}] * 2
    assert server.prompts == ["a", "a", "a", "b"]  # the schema, JSON mode, then neither


@pytest.mark.parametrize(
    ("fields", "passed"),
    [
        ({"expect": "echo: go"}, True),
        ({"expect": "ECHO"}, False),
        ({"expect_regex": r"(?i)GO$"}, True),
        ({"expect": "echo", "expect_regex": r"\d"}, False),
    ],
)
def test_a_missed_expectation_leaves_the_status_ok(one, fields, passed):
    row = one(**fields)
    assert (row["status"], row["passed"]) == ("ok", passed)


@pytest.mark.parametrize("field", ["expect", "expect_regex"])
def test_an_accent_matches_however_it_is_composed(one, field):
    assert one(prompt="caf\u00e9", **{field: "cafe\u0301"})["passed"] is True
    assert one(prompt="cafe\u0301", **{field: "caf\u00e9"})["passed"] is True
    assert one(prompt="cafe", **{field: "caf\u00e9"})["passed"] is False


def test_fail_under_judges_the_checked_jobs(server):
    path = write_jobs([{"prompt": "a", "expect": "a"}, {"prompt": "b", "expect": "z"}, "c"])
    cli("run", path, "--fail-under", 0.5)
    assert "50.0% of the checked jobs" in cli("run", path, "--fail-under", "51%", expect=1).stderr
    assert "nothing to judge" in cli("run", write_jobs(["c"]), "--fail-under", 1, expect=1).stderr


def test_a_trace_grows_in_step_with_the_conversation(run, server):
    def trace_bytes(length):
        server.script = lambda r: Say("done") if len(r.results) == length else call("list_files")
        done = run(["a"], max_steps=300, max_tool_calls=300)
        assert done.summary["ok"] == 1
        return (done.path / "traces/a.jsonl").stat().st_size

    assert trace_bytes(200) < 10.1 * trace_bytes(20)
