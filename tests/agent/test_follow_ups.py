"""Conversations of several turns."""

import json
from pathlib import Path

import pytest

from tests.support.helpers import cli, cli_json, column, read_lines, rows_of, write_jobs
from tests.support.wire import Say, call

JOB = {"id": "a", "prompt": "one", "follow_ups": ["two", "three"]}
SHAPE = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOLD = ["one", "re one", "two", "re two", "three"]


def in_order(*replies):
    waiting = iter(replies)
    return lambda request: next(waiting)


@pytest.fixture(autouse=True)
def answering(server):
    def script(request):
        if request.body["model"] == "judge":
            return Say('{"reason": "fine", "passed": true}')
        return Say(f"re {request.messages[-1]['content']}")

    server.script = script


@pytest.mark.parametrize("model", ["openai:m", "openai-responses:m", "anthropic:m", "ollama:m"])
def test_each_follow_up_comes_after_the_answer_before(one, server, model):
    row = one(model=model, tools=[], **JOB)
    assert (row["status"], row["output"], row["steps"]) == ("ok", "re three", 3)
    assert [len(request.messages) for request in server.requests] == [1, 3, 5]
    for said, message in zip(TOLD, server.requests[-1].messages, strict=True):
        assert json.dumps(said) in json.dumps(message)
    if model == "openai-responses:m":
        assert server.requests[0].body["include"] == ["reasoning.encrypted_content"]


def test_turns_share_a_workspace_and_are_shown_and_exported(run, server):
    server.script = in_order(
        call("write_file", path="n", content="kept"),
        Say("written"),
        call("read_file", path="n"),
        Say("read"),
    )
    run([JOB | {"follow_ups": "two"}], out="out")
    cli("export", "out", "--format", "messages", "--to", "tuning.jsonl")
    (example,) = read_lines("tuning.jsonl")
    turn = ["user", "assistant", "tool", "assistant"]
    assert column(example["messages"], "role") == turn * 2
    assert column(example["messages"], "content")[3:] == ["written", "two", "", "kept", "read"]
    assert "  written\n\n[user]\n  two\n" in cli("show", "out", "a").stdout


@pytest.mark.parametrize(
    ("second", "limit", "reason"),
    [
        ([Say(" ")], {}, "empty_answer"),
        ([call("list_files"), Say("fine")], {"max_steps": 3}, "step_limit"),
        ([call("list_files")], {"max_tool_calls": 0}, "tool_limit"),
        ([], {"max_total_tokens": 1}, "token_limit"),
    ],
)
def test_a_conversation_that_ends_early_is_not_ok(one, server, second, limit, reason):
    server.script = in_order(Say("fine"), *second)
    row = one(expect="fine", **JOB, **limit)
    assert (row["status"], row["reason"], row["passed"]) == ("failed", reason, False)
    assert row["error"].startswith(f"In turn {2 + (reason == 'step_limit')} of 3: ")
    assert len(server.requests) == 1 + len(second)


def test_the_schema_is_for_the_last_answer(one, server):
    server.script = in_order(Say("prose"), Say("prose"), Say("prose"), Say('{"n": 1}'))
    assert one(schema=SHAPE, tools=[], **JOB)["data"] == {"n": 1}
    assert ["response_format" in r.body for r in server.requests] == [False, False, True, True]
    assert [b"JSON Schema" in r.data for r in server.requests] == [False, False, True, True]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_steps": 2}, "2 follow_ups need at least 3 replies"),
        ({"follow_ups": ["two", " "]}, "follow_ups is empty"),
        ({"follow_ups": [{"role": "user"}]}, "follow_ups must be text"),
    ],
)
def test_a_conversation_that_cannot_end_well_is_a_bad_line(run, server, fields, words):
    with pytest.raises(ValueError, match=words):
        run([JOB | fields])
    assert not server.requests


def test_a_request_line_takes_no_follow_ups(run):
    line = {
        "custom_id": "a",
        "body": {"model": "m", "messages": [{"role": "user", "content": "x"}]},
    }
    with pytest.raises(ValueError, match="gets one reply"):
        run([line], follow_ups=["two"])


def test_follow_ups_come_from_rows_cells_and_variables(run, one, monkeypatch):
    rows = [{"turns": ["one", "two", "three"]}, {"turns": ["one"]}]
    filled = run(rows, template="{{ turns[0] }}", fill="follow_ups={{ turns[1:] }}")
    assert column(filled.results(), "output") == ["re three", "re one"]
    assert one(follow_ups='["two", "three"]')["output"] == "re three"
    assert one({"untrusted": True}, follow_ups="[1] is wrong")["output"] == "re [1] is wrong"
    monkeypatch.setenv("BATCHRUN_FOLLOW_UPS", "Well, no")
    assert one()["output"] == "re Well, no"


def test_an_edited_follow_up_runs_again(run, server):
    run([JOB], out="out")
    write_jobs([JOB | {"follow_ups": ["four"]}])
    assert "changed (follow_ups)" in cli("run", "jobs.jsonl", "-o", "out", "--resume").stderr
    assert column(rows_of(), "output") == ["re four"]


@pytest.mark.parametrize("when", ["run", "resume", "score"])
def test_the_judge_and_scorers_see_the_conversation(run, server, when):
    seen = []

    def look(answer, row):
        seen.append((row["prompt"], column(row["conversation"], "content")))
        return True

    rules = {"expect_rubric": "polite", "judge_model": "openai:judge", "scorers": [look]}
    done = run([JOB], out="out", **(rules if when == "run" else {}))
    if when == "resume":
        run([JOB], out="out", resume=True, **rules)
    elif when == "score":
        done.score(**rules)
    assert (column(rows_of(), "passed"), len(server.requests)) == ([True], 4)
    assert seen == [("three", TOLD)]
    asked = server.requests[-1].prompt
    assert "assistant: re one\n\nuser: two\n\nassistant: re two\n\nuser: three\n</task" in asked


def test_the_judge_does_not_rule_on_half_a_conversation(run, server):
    done, rules = run([JOB], out="out"), {"expect_rubric": "polite", "judge_model": "openai:judge"}
    trace = Path("out", rows_of()[0]["trace"])
    trace.write_text("".join(trace.read_text().splitlines(keepends=True)[:4]))
    (row,) = done.score(**rules).results()
    assert (row["reason"], len(server.requests)) == ("check_error", 3)
    (row,) = run([JOB], out="out", retry_failed=True, **rules).results()
    assert (row["passed"], len(server.requests)) == (True, 7)


def test_an_estimate_counts_every_turn():
    def cost(follow_ups):
        jobs = write_jobs([JOB | {"follow_ups": follow_ups, "tools": [], "max_tokens": 10}])
        found = cli_json("check", jobs, "--price", "0,1000000")["estimate"]
        return found["min_usd"], found["max_usd"]

    assert (cost([]), cost(["two", "three"])) == ((1, 10), (3, 30))
