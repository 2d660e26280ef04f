"""--agent. The tests marked `agents` run the real programs, against a scripted model."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import wire
from tests.support.helpers import cli, missing, read_lines, rows_of, write_jobs
from tests.support.images import Store, layer, system
from tests.support.server import Chunks
from tests.support.wire import Say, call

COMMAND = "echo $((6 * 7)) > answer; cat answer"
# Each one's program and model, and its call that runs COMMAND.
AGENTS = {
    "claude-code": ("claude", "anthropic:claude-m", call("Bash", command=COMMAND)),
    "codex": ("codex", "openai:m", call("exec_command", cmd=COMMAND)),
    "opencode": ("opencode", "openai:m", call("bash", command=COMMAND, description="answer")),
    "mini-swe-agent": ("mini", "openai:m", call("bash", command=COMMAND)),
}
SUBMIT = call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo done")


@pytest.fixture(autouse=True)
def bubblewrap():
    if not shutil.which("bwrap"):
        missing("bwrap")


def in_full(request, say, custom=None):
    """With the fields and events that only the vendors' own clients insist on."""
    frames, whole = wire.BY_PATH[request.path](say)
    number = len(request.messages)
    whole |= {"id": f"r{number}", "model": "m", "role": "assistant", "created_at": 1, "created": 1}
    if request.path == "/v1/responses":
        whole["output"] += [custom] if custom else []
        whole["usage"] |= {"total_tokens": 15, "output_tokens_details": {"reasoning_tokens": 0}}
        whole |= {"object": "response"}
        frames = [{"type": "response.created", "response": whole | {"output": []}}]
        for index, item in enumerate(whole["output"]):
            item |= {"id": f"i{number}", "status": "completed"}
            item |= {"call_id": f"c{number}"} if "call_id" in item else {}
            at = {"output_index": index, "item_id": item["id"], "item": item}
            frames.append({"type": "response.output_item.added", **at})
            for part in item.get("content", ()):
                part["annotations"] = []
                frames.append({"type": "response.output_text.delta", "delta": part["text"], **at})
            frames.append({"type": "response.output_item.done", **at})
        frames.append({"type": "response.completed", "response": whole})
    elif request.path == "/v1/messages":
        frames[0]["message"] = whole | frames[0]["message"] | {"stop_reason": None}
        frames[-2]["delta"]["stop_reason"] = "tool_use" if say.calls else "end_turn"
        frames[-2:-2] = [
            {"type": "content_block_stop", "index": index} for index in range(len(whole["content"]))
        ]
    if not request.body.get("stream"):
        return Chunks(
            [json.dumps(whole).replace('"c0"', f'"c{number}"').encode()], "application/json"
        )
    sent = b"".join(wire.frame_bytes(request.path, frame) for frame in frames)
    ending = b"data: [DONE]\n\n" * (request.path == "/v1/chat/completions")
    return Chunks([sent.replace(b'"c0"', b'"c%d"' % number) + ending])


def run_agent(name, *words, model=None, expect=0):
    program, usual, _ = AGENTS[name]
    if not shutil.which(program):
        missing(program)
    job = {"prompt": "Write the answer.", "check": "[[ $(<answer) = 42 ]]"}
    words = "--agent", name, "-m", model or usual, "-o", "out", *words
    cli("run", write_jobs([job]), *words, expect=expect)
    [row] = rows_of()
    return row, read_lines(Path("out", row["trace"]))


def doing_it(name):
    last = SUBMIT if name == "mini-swe-agent" else Say("done")
    return lambda request: in_full(request, last if request.results else AGENTS[name][2])


def image_with_libraries():
    """Bash, and the C libraries that any distribution has."""
    names = "libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1 libutil.so.1 libgcc_s.so.1 libz.so.1"
    names += " libstdc++.so.6 libssl.so.3 libcrypto.so.3 libffi.so.8 libbz2.so.1.0 liblzma.so.5"
    names += " libsqlite3.so.0"
    listed = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True).splitlines()
    paths = [line.split()[-1] for line in listed if line.split()[0] in names.split()]
    files = {path[1:]: Path(path).read_bytes() for path in paths}
    (store := Store()).image(system(), layer(files | {"bin/sh": Path("/bin/bash").read_bytes()}))
    return store.layout()


@pytest.mark.agents
@pytest.mark.parametrize("place", ["host", "image"])
@pytest.mark.parametrize("name", AGENTS)
def test_its_calls_are_run_traced_and_counted(server, name, place):
    server.script = doing_it(name)
    row, trace = run_agent(name, *["--from-image", image_with_libraries()] * (place == "image"))
    assert (row["passed"], row["output"].strip(), row["warnings"]) == (True, "done", [])
    calls = 2 if name == "mini-swe-agent" else 1
    assert (row["steps"], row["tool_calls"], row["input_tokens"]) == (2, calls, 20)
    told = [m for e in trace if e["kind"] == "agent_messages" for m in e["messages"]]
    assert ["42" in each["content"] for each in told if each["role"] == "tool"] == [True]
    if name == "claude-code":
        assert "claude-code-" in server.requests[0].headers["anthropic-beta"]


@pytest.mark.agents
@pytest.mark.parametrize("name", AGENTS)
def test_it_is_bounded(server, name):
    server.script = lambda request: in_full(request, AGENTS[name][2])
    row, _ = run_agent(name, "--max-tool-calls", 1, expect=1)
    assert (row["reason"], len(server.requests)) == ("tool_limit", 2)


@pytest.mark.agents
@pytest.mark.parametrize("model", ["openai-responses:m", "anthropic:claude-m"])
@pytest.mark.parametrize("name", ["opencode", "mini-swe-agent"])
def test_it_speaks_the_models_protocol(server, name, model):
    server.script = doing_it(name)
    assert run_agent(name, model=model)[0]["passed"]
    assert server.requests[0].path == ("/v1/messages" if "claude" in model else "/v1/responses")


@pytest.mark.agents
def test_codex_runs_code_as_a_custom_tool_on_a_current_model(server):
    code = f"text((await tools.exec_command({json.dumps({'cmd': COMMAND})})).output)"
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": code}

    def model(request):
        is_done = request.messages[-1]["type"] == "custom_tool_call_output"
        return in_full(request, Say("done")) if is_done else in_full(request, Say(), dict(custom))

    server.script = model
    row, _ = run_agent("codex", model="openai:gpt-6-sol")
    assert (row["passed"], row["tool_calls"], row["warnings"]) == (True, 1, [])
    assert server.requests[0].messages[0]["type"] == "additional_tools"
    assert "42" in cli("show", "out", row["id"]).stdout


def install(name, content=None):
    (folder := Path("bin").absolute()).mkdir(exist_ok=True)
    (folder / name).write_bytes(content or Path("/bin/echo").read_bytes())
    (folder / name).chmod(0o755)
    return folder


def test_only_the_program_is_shown_and_another_version_is_not_reused(server, monkeypatch):
    monkeypatch.setenv("PATH", f"{install('opencode')}:{os.environ['PATH']}")
    Path("bin/canary").write_text("alive")
    job = {"prompt": "x", "check": f"! cat {Path('bin/canary').absolute()}"}
    words = "run", write_jobs([job]), "--agent", "opencode", "-o"
    cli(*words, "a")
    cli(*words, "b", "--reuse", "a")
    install("opencode", Path("/bin/echo").read_bytes() + b"newer")
    cli(*words, "c", "--reuse", "a")
    rows = [rows_of(folder)[0] for folder in "abc"]
    assert [(row["passed"], bool(row["reused_from"])) for row in rows] == [
        (True, False),
        (True, True),
        (True, False),
    ]
    limits = read_lines(Path("a", rows[0]["trace"]))[0]["limits"]
    assert (limits["max_steps"], rows[0]["output"].split()[0]) == (200, "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("opencode", "opencode is not on PATH. Run `npm install"),
        ("mini-swe-agent", "is a script that needs more"),
        ("claude-code -m openai:m", "cannot speak to openai:m. Name an anthropic: model"),
        ("codex -m ollama:m", "cannot speak to ollama:m"),
        ("codex -m openai-chat:m", "cannot speak to openai-chat:m"),
        ("codex --agent-command true", "Keep one"),
    ],
)
def test_what_is_refused_before_the_run(server, monkeypatch, words, message):
    for program in ("claude", "codex"):
        install(program)
    monkeypatch.setenv("PATH", str(install("mini", b"#!/bin/sh\n")))
    said = cli("run", write_jobs([{"prompt": "x"}]), "--agent", *words.split(), expect=2).stderr
    assert (message in said, server.requests) == (True, []), said
