"""agent_command, with the vendors' own clients and with curl as the agents."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.helpers import (
    cli,
    cli_json,
    missing,
    processes_with,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.repos import make_repo
from tests.support.server import Chunks, Raw, Unfinished, steps, tries
from tests.support.wire import Say, call

HI = [{"role": "user", "content": "hi"}]
CURL = 'curl -s -H "authorization: Bearer $OPENAI_API_KEY"'


@pytest.fixture(autouse=True)
def programs():
    if not (shutil.which("bwrap") and shutil.which("curl")):
        missing("bwrap and curl")


def ask(path="chat/completions", **fields):
    body = {"model": "another", "input" if path == "responses" else "messages": HI, **fields}
    return f"{CURL} $OPENAI_BASE_URL/{path} -d '{json.dumps(body)}'"


def trace_of(row, folder="out"):
    return read_lines(Path(folder, row["trace"]))


def test_the_prompt_goes_in_and_all_of_standard_output_is_the_answer(one):
    command = "echo log >&2; cat; echo $BATCHRUN_MODEL >/dev/stdout; rm -rf ~/*; seq 100000"
    row = one({"out": "out"}, agent_command=command, system="be brief")
    numbers = "".join(f"{n}\n" for n in range(1, 100001))
    assert (row["status"], row["steps"], row["output"]) == ("ok", 0, f"be brief\n\ngom\n{numbers}")
    assert [e["output"] for e in trace_of(row) if e["kind"] == "agent"] == ["log\n"]


SDKS = """
import anthropic, openai, os
m, hi = os.environ["BATCHRUN_MODEL"], [{"role": "user", "content": "hi"}]
if m == "claude":
    messages = anthropic.Anthropic().messages
    print(messages.create(model=m, messages=hi, max_tokens=9).content[0].text)
    with messages.stream(model=m, messages=hi, max_tokens=9) as stream:
        print(stream.get_final_text())
    raise SystemExit
client = openai.OpenAI()
print(client.chat.completions.create(model=m, messages=hi).choices[0].message.content)
chunks = client.chat.completions.create(model=m, messages=hi, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
print(client.responses.create(model=m, input="hi").output_text)
print(list(client.responses.create(model=m, input="hi", stream=True))[-1].response.output_text)
"""


@pytest.mark.parametrize(("model", "count"), [("openai:m", 4), ("anthropic:claude", 2)])
def test_the_vendors_clients_work_streamed_or_not(server, one, with_python, model, count):
    server.listing = Raw(404)
    code = SDKS.replace("anthropic, openai", model.partition(":")[0])
    settings = with_python | {"price": "1,1"}
    row = one(settings, model=model, files={"a.py": code}, agent_command="python a.py")
    assert (row["error"], row["output"]) == (None, "echo: hi\n" * count)
    assert (row["steps"], row["input_tokens"]) == (count, 10 * count)
    assert row["cost_usd"] == pytest.approx(15e-6 * count)
    assert [request.body["stream"] for request in server.requests] == [False, True] * (count // 2)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_is_translated_for_ollama(server, one, stream):
    server.script = lambda request: call("look", at="x")
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    command = ask(stream=stream, tools=tools, temperature=0.5, max_tokens=7)
    row = one(model="ollama:m", agent_command=command)
    (sent,) = server.requests
    assert (sent.path, sent.body["options"]) == (
        "/api/chat",
        {"num_predict": 7, "temperature": 0.5},
    )
    assert sent.body["tools"][0]["function"]["name"] == "look"
    first, *rest = row["output"].replace("data: ", "").split("\n\n")
    (made,) = json.loads(first)["choices"][0]["delta" if stream else "message"]["tool_calls"]
    assert (made["function"]["name"], json.loads(made["function"]["arguments"])) == (
        "look",
        {"at": "x"},
    )
    assert (row["tool_calls"], rest[1:]) == (1, ["[DONE]", ""] if stream else [])


def test_the_agent_has_neither_the_key_nor_another_model_nor_the_server(server, one, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-real-key")
    beyond = {"models": ["dear"], "tools": [{"type": "web_search"}], "max_tokens": 10**6}
    command = f"""env; cat /proc/*/environ; {ask(**beyond, top_p=0.5)}; {ask("embeddings")}
        OPENAI_API_KEY=guess; {ask()}; curl -sf {server.url}/models || echo no way"""
    row = one(agent_command=command, max_tokens=50)
    (sent,) = server.requests
    assert sent.headers["authorization"] == "Bearer the-real-key"
    wanted = {"model": "m", "max_tokens": 50, "top_p": 0.5, "tools": None, "models": None}
    assert {name: sent.body.get(name) for name in wanted} == wanted
    assert ("the-real-key" in row["output"], len(row["warnings"])) == (False, 2)
    for words in ("does not serve POST /v1/embeddings", "key is not this attempt's", "no way"):
        assert words in row["output"]


@pytest.mark.parametrize(
    ("model", "path"),
    [("anthropic:m", "chat/completions"), ("openai:m", "messages"), ("ollama:m", "responses")],
)
def test_another_protocol_is_named_and_never_ok(server, one, model, path):
    row = one(model=model, agent_command=ask(path))
    assert (row["reason"], server.requests) == ("bad_request", [])
    assert row["error"].startswith("The agent speaks")
    assert row["error"] in json.loads(row["output"])["error"]["message"]


def test_a_broken_stream_is_tried_again_and_the_agent_gets_one_whole_reply(server, one):
    frames = [
        '{"choices": [{"delta": {"content": "whole"}, "finish_reason": "stop"}], "odd": 1}',
        '{"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}',
        "[DONE]",
    ]
    events = [f"data: {frame}\n\n" for frame in frames]
    server.script = tries(Unfinished(Say("half")), Chunks([each.encode() for each in events]))
    with_usage = ask(stream=True, stream_options={"include_usage": True})
    row = one(agent_command=f"{ask(stream=True)}; {with_usage}")
    assert row["output"] == "".join([events[0], events[2], *events])
    assert (row["steps"], row["retries"]) == (2, 1)


MANY = f"for n in $(seq 8); do {ask()} & done; wait; echo done"


@pytest.mark.parametrize(
    ("fields", "reply", "reason", "asked"),
    [
        ({"agent_command": MANY, "max_steps": 3}, Say("a"), "step_limit", 3),
        ({"agent_command": MANY, "max_total_tokens": 30}, Say("a"), "token_limit", 2),
        ({"agent_command": MANY, "max_tool_calls": 1}, call("f"), "tool_limit", 2),
        ({"agent_command": MANY.replace(ask(), f"{ask()}x")}, Say("a"), "bad_request", 0),
        ({"agent_command": ask()}, Say("a", is_cut=True), "truncated", 1),
        ({"agent_command": "echo half; sleep 60", "timeout": 1}, None, "timeout", 0),
        ({"agent_command": "echo half; exit 3"}, None, "agent_error", 0),
        ({"agent_command": "echo aside >&2"}, None, "empty_answer", 0),
        ({"agent_command": "yes | head -c 17M"}, None, "truncated", 0),
        ({"agent_command": "echo 1", "schema": {"type": "object"}}, None, "invalid_output", 0),
    ],
)
def test_what_is_never_ok(server, one, fields, reply, reason, asked):
    server.script = lambda request: reply
    row = one(**fields)
    assert (row["reason"], row["steps"], len(server.requests)) == (reason, asked, asked)


def test_an_agent_may_mend_a_request_that_overflowed(server, one):
    full = {"error": {"code": "context_length_exceeded", "message": "maximum context length"}}
    server.script = lambda request: Raw(400, full) if request.prompt == "long" else Say("a")
    long = ask(messages=[{"role": "user", "content": "long"}])
    command = f"{long} | grep -q context_length_exceeded && {ask()} >&2 && echo '{{\"a\": 1}}'"
    row = one(agent_command=command, schema={"type": "object"})
    assert (row["status"], row["data"], row["steps"]) == ("ok", {"a": 1}, 1)


def test_a_budget_or_a_signal_ends_the_agent_and_a_resume_runs_it_again(server, start, tmp_path):
    marker = f"agent-of-{tmp_path}"
    command = f"{ask()}; {ask()}; echo {marker}"
    words = "run", write_jobs([{"prompt": "go", "agent_command": command}]), "-o", "out"
    cli(*words, "--budget-tokens", 1, expect=3)
    assert (rows_of()[0]["reason"], len(server.requests)) == ("budget", 1)
    server.script = lambda request: Say("a", delay=60)
    process = start(*words, "--resume", "--forget", "budget_tokens")
    wait_until(lambda: len(server.requests) == 2)
    process.send_signal(signal.SIGTERM)
    process.wait(30)
    assert (rows_of()[0]["status"], processes_with(marker)) == ("pending", [])
    server.script = lambda request: Say("a")
    cli(*words, "--resume")
    assert (rows_of()[0]["status"], rows_of()[0]["steps"]) == ("ok", 2)


LOOP = """
import json, os, subprocess, sys, urllib.request as web
messages = [{"role": "system", "content": "my rules"}, {"role": "user", "content": input()}]
key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
while True:
    body = json.dumps({"messages": messages}).encode()
    reply = web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
    messages.append({"role": "assistant", **json.load(reply)["choices"][0]["message"]})
    if not messages[-1]["tool_calls"]:
        sys.exit(print(messages[-1]["content"]))
    for call in messages[-1]["tool_calls"]:
        said = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": said})
"""


def test_a_long_conversation_is_readable_and_its_trace_grows_in_step(server, one):
    server.script = steps(*[call("sh", command="echo res''ult")] * 15, Say("the end"))
    row = one({"out": "out"}, id="a", files={"loop.py": LOOP}, agent_command="python3 loop.py")
    assert (row["output"], row["steps"], row["tool_calls"]) == ("the end\n", 16, 15)
    assert Path("out", row["trace"]).read_text().count('"result"') == 2 * 15
    shown = cli("show", "out", "a").stdout
    assert (shown.count("result"), shown.count("my rules")) == (15, 1)
    cli("export", "out", "--format", "messages", "--to", "examples.jsonl")
    (example,) = read_lines("examples.jsonl")
    roles = ["system", "user", *["assistant", "tool"] * 15, "assistant"]
    assert [message["role"] for message in example["messages"]] == roles


def test_the_patch_and_checks_see_what_the_agent_did(server):
    make_repo(Path("repo"), {"f": "old\n"})
    job = {"prompt": "go", "from_repo": "repo", "agent_command": f"{ask()}; echo new >f"}
    jobs = write_jobs([job])
    cli("run", jobs, "-o", "out", "--check", "grep new f")
    (row,) = rows_of()
    assert (row["passed"], "+new" in Path("out", *row["artifacts"]).read_text()) == (True, True)
    cli("score", "out", "--check", "grep -x new f")
    cli("run", jobs, "-o", "again", "--reuse", "out", "--check", "! grep old f")
    assert [rows_of(name)[0]["passed"] for name in ("out", "again")] == [True, True]
    assert len(server.requests) == 1


def test_without_a_patch_a_new_check_runs_the_agent_again(server):
    words = "run", write_jobs(["a"]), "-o", "out", "--agent-command", f"{ask()} | tee f"
    cli(*words, "--check", "ls f")
    cli(*words, "--check", "test -s f", "--resume")
    assert (rows_of()[0]["passed"], len(server.requests)) == (True, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"sandbox": "none"},
        {"sandbox": "landlock", "allow_network": True},
        {"allow_host": "mirror.test"},
    ],
)
def test_the_gateway_is_reached_under_other_grants(one, settings):
    assert "echo: hi" in one(settings, agent_command=ask())["output"]


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--batch", "Run without --batch"),
        ("--untrusted", "does not allow a line to set agent_command"),
        ("--sandbox landlock", "Install bubblewrap"),
        ("--follow-ups more", "built-in loop"),
    ],
)
def test_what_is_refused_before_any_request(server, flags, fix):
    jobs = write_jobs([{"prompt": "go", "agent_command": ask()}])
    assert fix in " ".join(cli("run", jobs, *flags.split(), expect=2).stderr.split())
    assert server.requests == []


def test_the_estimate_allows_for_every_step(server):
    words = "check", write_jobs(["a"]), "--agent-command", "cat", "--price", "1,1", "--max-steps"
    one_step, five = (cli_json(*words, count)["estimate"]["max_usd"] for count in (1, 5))
    assert five > 5 * one_step > 0


def test_an_answer_that_misses_the_schema_says_how(one):
    row = one(agent_command="echo words", schema={"type": "object"})
    assert row["error"].startswith("The answer does not meet the schema: it is not JSON")


def test_calls_of_other_kinds_are_counted_and_only_hosted_tools_are_left_out(one, server):
    own = [{"type": "custom", "name": "exec"}, {"type": "tool_search", "execution": "client"}]
    offer = {"type": "additional_tools", "role": "developer"}
    given = [offer | {"tools": [*own, {"type": "tool_search"}, {"type": "mcp"}]}, *HI]
    given.append({"type": "custom_tool_call_output", "call_id": "a", "output": "its result"})
    calls = [{"type": "custom_tool_call", "call_id": n, "name": "exec", "input": n} for n in "bc"]
    server.script = lambda request: Raw(body={"status": "completed", "output": calls})
    row = one({"out": "out"}, agent_command=ask("responses", input=given), max_tool_calls=1)
    assert (row["reason"], len(row["warnings"])) == ("tool_limit", 2)
    assert server.requests[0].messages == [offer | {"tools": own}, *given[1:]]
    [told] = [event["messages"] for event in trace_of(row) if event["kind"] == "agent_messages"]
    assert [message["content"] for message in told] == ["hi", "its result"]


def test_the_names_of_betas_are_passed_on(one, server):
    command = ask("messages", max_tokens=9) + " -H 'anthropic-beta: a-1, b-2' -H 'x-other: c'"
    one({"header": "anthropic-beta: own", "model": "anthropic:claude"}, agent_command=command)
    headers = server.requests[0].headers
    assert (headers["anthropic-beta"], "x-other" in headers) == ("own,a-1,b-2", False)
