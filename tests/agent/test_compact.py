import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.helpers import cli, read_lines, rows_of, write_jobs
from tests.support.server import Raw
from tests.support.wire import Say, call

CONTEXT = 1000
TASK = "Read every page."
TOO_LONG = Raw(400, {"error": {"message": "This model's maximum context length is 1000 tokens."}})
MODELS = ["openai:m", "openai-responses:m", "anthropic:m", "ollama:m"]


def tokens(messages):
    return len(re.findall(r"\w+", json.dumps(messages)))


def pages(*sizes):
    return {f"p{n}": f"page{n} {'word ' * size}end{n}" for n, size in enumerate(sizes)}


class Reader:
    """A model that reads each page in turn, and then says what it last saw.

    When the request is too long, its server `refuses`, `cuts` the reply, or `drops` old messages.
    """

    def __init__(self, count, when_full):
        self.count, self.when_full = count, when_full

    def __call__(self, request):
        seen = list(request.messages)
        if tokens(seen) > CONTEXT and self.when_full == "refuses":
            return TOO_LONG
        if tokens(seen) > CONTEXT and self.when_full == "cuts":
            return Say("So the", is_cut=True, tokens=(CONTEXT - 2, 2))
        while tokens(seen) > CONTEXT:
            del seen[0]
        last = re.search(r"page(\d+).*end\1", str(request.results[-1:]))
        following = int(last[1]) + 1 if last else 0
        say = call("read_file", path=f"p{following}")
        if TASK not in json.dumps(seen):
            say = Say("What was the question?")
        elif following == self.count:
            say = Say(f"read {following}")
        say.tokens = (tokens(seen), 5)
        return say


def shape(request):
    """A letter for each message: user, call, result or answer."""
    kinds = {"user": "u", "tool": "r"}
    return "".join(
        kinds.get(message["role"], "c" if message.get("tool_calls") else "a")
        for message in request.messages
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("when_full", ["refuses", "cuts", "drops"])
def test_a_job_goes_on_past_a_full_context(one, server, model, when_full):
    server.script = Reader(10, when_full)
    row = one(prompt=TASK, files=pages(*[200] * 10), model=model, compact=True)
    assert (row["status"], row["output"], row["tool_calls"]) == ("ok", "read 10", 10)
    assert any("(compact)" in warning for warning in row["warnings"])
    assert server.prompts == [TASK] * len(server.requests)


def test_without_it_the_job_fails_and_a_retry_with_it_repeats_no_other(run, server):
    server.script = Reader(6, "refuses")
    jobs = [{"prompt": TASK, "files": pages(*[size] * 6)} for size in (1, 200)]
    short, long = run(jobs, out="out").results()
    assert (short["status"], long["reason"]) == ("ok", "context_overflow")
    rows = list(run(jobs, out="out", compact=True, retry_failed=True).results())
    assert (rows[0], rows[1]["output"]) == (short, "read 6")


def test_a_known_context_is_never_overrun_and_an_untrusted_line_may_ask_for_that(one, server):
    server.script = Reader(12, "drops")
    fields = {"files": pages(*[150] * 12), "num_ctx": CONTEXT, "compact": True}
    row = one({"untrusted": True}, prompt=TASK, **fields)
    assert (row["output"], row["steps"]) == ("read 12", 13)
    assert max(tokens(request.messages) for request in server.requests) <= CONTEXT


def test_a_history_that_fits_is_left_alone(one, server):
    server.script = Reader(3, "refuses")
    row = one(prompt=TASK, files=pages(200, 200, 200), compact=True)
    assert row["warnings"] == []
    assert server.requests[-1].results == list(pages(200, 200, 200).values())


def test_a_template_that_leaves_out_the_tools_after_a_result_has_dropped_nothing(one, server):
    def script(request):
        say = Reader(3, "refuses")(request)
        say.tokens = (say.tokens[0] + (0 if request.results else 600), 5)
        return say

    server.script = script
    row = one(prompt=TASK, files=pages(260, 200, 200), compact=True)
    assert (row["output"], row["warnings"]) == ("read 3", [])


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([0, 20, 300, 700, 2500]), min_size=1, max_size=25))
def test_whatever_the_sizes_the_task_stays_and_no_call_loses_its_result(one, server, sizes):
    server.requests.clear()
    server.script = Reader(len(sizes), "refuses")
    row = one(prompt=TASK, files=pages(*sizes), compact=True, max_steps=30)
    assert row["output"] == f"read {len(sizes)}"
    assert all(re.fullmatch("u(cr)*", shape(request)) for request in server.requests)


def test_calls_made_together_go_together(one, server):
    def script(request):
        if tokens(request.messages) > 200:
            return TOO_LONG
        return Say(calls=[("list_files", {})] * 2) if len(server.requests) < 15 else Say("done")

    server.script = script
    assert one(compact=True)["output"] == "done"
    assert all(re.fullmatch("u(crr)*", shape(request)) for request in server.requests)
    assert server.requests[-1].results[0].startswith("[Earlier steps were removed")


def test_a_long_conversation_keeps_its_first_and_latest_words(one, server):
    server.script = lambda r: TOO_LONG if tokens(r.messages) > CONTEXT else Say("word " * 300)
    row = one(prompt=TASK, follow_ups=[f"more {n}" for n in range(6)], compact=True)
    last = server.requests[-1]
    assert (row["status"], row["steps"], last.prompt) == ("ok", 7, TASK)
    assert last.messages[-1]["content"].endswith("more 5")
    assert re.fullmatch("u(au)+", shape(last))


def test_a_task_that_never_fits_fails_at_once(one, server):
    server.script = Reader(1, "refuses")
    row = one(prompt="word " * 2000, compact=True)
    assert (row["reason"], row["warnings"], len(server.requests)) == ("context_overflow", [], 1)


def test_the_trace_keeps_every_result_and_an_export_no_reply_that_was_taken_back(server):
    server.script = Reader(8, "cuts")
    files = pages(*[200] * 8)
    jobs = write_jobs([{"id": "a", "prompt": TASK, "files": files}])
    cli("run", jobs, "--compact", "-o", "out")
    events = read_lines(Path("out", rows_of()[0]["trace"]))
    assert [event["output"] for event in events if event["kind"] == "tool"] == list(files.values())
    assert "the history was shortened" in cli("show", "out", "a").stdout
    sent = cli("show", "out", "a", "--request", len(server.requests)).stdout
    assert json.loads(sent) == server.requests[-1].body
    cli("export", "out", "--format", "messages", "--to", "examples.jsonl")
    example = Path("examples.jsonl").read_text()
    assert "So the" not in example and all(page in example for page in files.values())


def test_signed_thinking_is_left_out_from_an_edit_on(one, server):
    def script(request):
        if sum(len(result) for result in request.results) > 2500:
            return Raw(400, {"error": {"message": "prompt is too long"}})
        for at, message in enumerate(request.messages):
            for block in message["content"] if message["role"] == "assistant" else ():
                if block["type"] == "thinking" and block["thinking"] != str(
                    hash(str(request.messages[:at]))
                ):
                    return Raw(400, {"error": {"message": "bound to a different conversation"}})
        calls = [("read_file", {"path": "a"})] * (len(server.requests) < 8)
        return Say("done", calls, thinking=str(hash(str(request.messages))))

    server.script = script
    row = one(model="anthropic:m", compact=True, files={"a": "word " * 200})
    assert (row["status"], len(row["warnings"])) == ("ok", 1)
    assert any(b'"signature"' in request.data for request in server.requests[5:])
