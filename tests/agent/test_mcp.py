import json
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import uvicorn
from hypothesis import given
from hypothesis import strategies as st

from batchrun.core import tool
from tests.support import mcp_server
from tests.support.helpers import (
    cli,
    column,
    numbered,
    processes_with,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.server import Raw, steps
from tests.support.wire import Say, call

SECRET = "canary-5ecret-value"
ODD = st.text("a1._é -", max_size=80)


def lab(*words, name="lab", **fields):
    """Write mcp.json. The test's folder is among the arguments, to find the processes by."""
    entry = {"command": sys.executable, "args": ["-S", mcp_server.__file__, marker(), *words]}
    env = {"STARTS": "starts", "TOKEN": SECRET, **fields.pop("env", {})}
    return listing({name: entry | {"env": env} | fields})


def listing(servers):
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return {"mcp": "mcp.json"}


def marker():
    return f"{Path.cwd()}/marker"


def starts():
    return len(Path("starts").read_text().split())


def offered(request):
    return column(column(request.body["tools"], "function"), "name")


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def then_repeat(*actions):
    """A script that takes these steps, and answers with their results."""

    def script(request):
        done = len(request.results)
        return actions[done] if done < len(actions) else Say(json.dumps(request.results))

    return script


@pytest.fixture
def results(one, server):
    """What these calls give."""

    def results_of(settings, *actions, **fields):
        server.script = then_repeat(*actions)
        return json.loads(one(settings, **fields)["output"])

    return results_of


def test_every_page_of_tools_is_offered_under_names_that_vendors_take(run, server):
    run([{"prompt": "a"}, {"prompt": "b", "tools": ["My lab.v2"]}], **lab(name="My lab.v2"))
    usual, whole = map(offered, sorted(server.requests, key=lambda request: request.prompt))
    assert usual == ["read_file", "write_file", "edit_file", "list_files", *whole]
    assert len(set(whole)) == len(mcp_server.NAMES)
    assert all(re.fullmatch(r"My_lab_v2__[\w-]{1,53}", name) for name in whole)
    assert (starts(), processes_with(marker())) == (1, [])


@given(ODD, st.lists(ODD))
def test_any_names_become_plain_and_distinct(server_name, tools):
    names = tool.names_of(server_name, tools)
    assert names == tool.names_of(server_name, tools[::-1])
    assert len(set(names.values())) == len(set(tools))
    for name in names.values():
        assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name)
        assert name.split("__")[0] + "__" == tool.prefix_of(server_name)


def test_a_renamed_tool_is_called_by_its_own_name(results):
    names = tool.names_of("lab", mcp_server.NAMES)
    odd = ["a.b", "a_b", "long" * 20]
    assert results(lab(), *(call(names[name]) for name in odd)) == odd


def test_a_server_serves_a_job_that_has_a_starting_state(results):
    said = call("lab__give", content=[{"type": "text", "text": "a"}])
    assert results(lab(), said, setup_command="touch f") == ["a"]


def test_a_schema_reaches_the_model_without_references(one, server):
    one(lab(), tools=["lab__tree"])
    (tool,) = server.requests[0].body["tools"]
    node = {"type": "object", "properties": {"next": {"type": "object"}}}
    properties = {"root": node, "$ref": {"type": "string"}}
    assert tool["function"]["parameters"] == {
        "type": "object",
        "properties": properties,
        "required": [],
    }


def test_results_of_each_kind_become_text(results):
    def give(*content, **fields):
        return call("lab__give", content=list(content), **fields)

    def text(words):
        return {"type": "text", "text": words}

    cases = {
        "a\nb": give(text("a"), text("b")),
        "(no output)": give(),
        '{"n":1}': give(structuredContent={"n": 1}),
        '{"n": 2}': give(text('{"n": 2}'), structuredContent={"n": 2}),
        'Found.\n{"n":3}': give(text("Found."), structuredContent={"n": 3}),
        "Error: bad": give(text("bad"), isError=True),
        "Error: no such city": call("lab__refuse"),
        "inside": give({"type": "resource", "resource": {"uri": "a:b", "text": "inside"}}),
        "[n: a:b]": give({"type": "resource_link", "name": "n", "uri": "a:b"}),
        "[image/png, 3 bytes, not shown]": give(
            {"type": "image", "mimeType": "image/png", "data": "AAAA"}
        ),
        "[audio/wav, 3 bytes, not shown]": give(
            {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}
        ),
    }
    *told, long, odd = results(lab(), *cases.values(), give(text("x" * 10**6)), give(5))
    assert told == list(cases)
    assert len(long) < 17_000
    assert odd.startswith("Error: ")


NOTE, URL = "[image/png, 67 bytes]", f"data:image/png;base64,{mcp_server.PIXEL}"
SOURCE = {"type": "base64", "media_type": "image/png", "data": mcp_server.PIXEL}


@pytest.mark.parametrize(
    ("model", "at", "key", "last_part"),
    [
        ("openai:m", -1, "content", {"type": "image_url", "image_url": {"url": URL}}),
        (
            "openai-responses:m",
            -2,
            "output",
            {"type": "input_image", "image_url": URL, "detail": "auto"},
        ),
        ("anthropic:m", 0, "content", {"type": "image", "source": SOURCE}),
        ("ollama:m", -2, "images", mcp_server.PIXEL),
    ],
)
def test_a_picture_reaches_the_model_and_not_the_trace(one, server, model, at, key, last_part):
    server.script = steps(Say(calls=[("lab__draw", {}), ("lab__a_b", {})]), Say("seen"))
    row = one(lab(), model=model)
    messages = server.requests[-1].messages
    holders = messages[-1]["content"] if model == "anthropic:m" else messages
    assert (holders[at][key][-1], row["output"], row["warnings"]) == (last_part, "seen", [])
    if model == "openai:m":
        assert column(messages, "role") == ["user", "assistant", "tool", "tool", "user"]
    written = everything_in("run0").decode(errors="replace")
    assert NOTE in written and mcp_server.PIXEL not in written


@pytest.mark.parametrize("model", ["openai:m", "ollama:m"])
def test_a_model_without_vision_is_told_of_the_picture_and_goes_on(one, server, model):
    def script(request):
        if mcp_server.PIXEL.encode() in request.data:
            return Raw(400, {"error": {"message": "unknown variant `image_url`"}})
        return then_repeat(call("lab__draw"), call("lab__draw"))(request)

    server.script, server.shown = script, Raw(body={"capabilities": ["completion"]})
    row = one(lab(), model=model)
    assert json.loads(row["output"]) == [f"{NOTE}\n[These pictures cannot be shown to you.]"] * 2
    assert "did not take a tool's pictures" in row["warnings"][0]
    sent = sum(mcp_server.PIXEL.encode() in request.data for request in server.requests)
    assert sent == (model == "openai:m")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"command": "no-such-program"}, "did not start: no-such-program: No such file"),
        ({"cwd": "nowhere"}, "nowhere: No such file"),
        (
            {"args": ["-c", "import os; exit('bad token ' + os.environ['TOKEN'])"]},
            "it exited with code 1. It last wrote: bad token ***",
        ),
        ({"args": [mcp_server.__file__, "mute"], "start_timeout": 0.3}, "within 0.3 s"),
        ({"args": "one"}, "Expected `array`, got `str` - at `$.args`"),
        ({"url": "http://127.0.0.1/"}, "either a command or a url"),
        ({"env": {"A": "${NOT_SET}"}}, "the variable NOT_SET is not set"),
        ({"name": "bash"}, "named like the tool bash"),
    ],
)
def test_a_server_that_cannot_start_stops_the_run_before_any_request(run, server, fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        run(["a"], **lab(**fields))
    assert not server.requests and not Path("run0").exists()


@pytest.mark.parametrize(
    ("content", "message"), [("{,", "is not JSON"), ("[]", "lists no servers"), (None, "No such")]
)
def test_a_bad_file_is_named(run, content, message):
    if content:
        Path("mcp.json").write_text(content)
    with pytest.raises(ValueError, match=f"mcp.json.* {message}"):
        run(["a"], mcp="mcp.json")


def test_check_starts_the_servers_too(server):
    lab(command="no-such-program")
    done = cli("check", write_jobs(["a"]), "--mcp", "mcp.json", expect=2)
    assert "The MCP server lab did not start" in done.stderr


def test_a_file_from_another_program_works_as_it_is(results, monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/etc/office.pem")
    settings = lab(env={"A": "${GIVEN}", "B": "${env:NONE:-no}", "C": 80}, autoApprove=[])
    servers = json.loads(Path("mcp.json").read_text())["mcpServers"]
    servers["off"] = {"command": "no-such-program", "disabled": True}
    Path("mcp.json").write_text(json.dumps({"servers": servers}), encoding="utf-8-sig")
    env = json.loads(results(settings, call("lab__env"))[0])
    assert [env[name] for name in "ABC"] == ["yes", "no", "80"]
    assert (env["NODE_EXTRA_CA_CERTS"], "GIVEN" in env) == ("/etc/office.pem", False)


def test_no_secret_is_written_no_key_is_passed_and_no_noise_is_printed(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-model-key")
    server.script = then_repeat(call("lab__env"), call("lab__die"))
    lab()
    done = cli("run", write_jobs(["a"]), "--mcp", "mcp.json", "-o", "out", "-q")
    assert done.stdout + done.stderr == ""
    env, death = server.requests[-1].results
    assert json.loads(env)["TOKEN"] == "***" and "sk-model-key" not in env
    assert death.endswith("last words ***")
    assert SECRET.encode() not in everything_in("out")


def test_the_file_is_no_input_and_no_line_or_found_config_names_one(run):
    with pytest.raises(ValueError, match=r"mcp\.json"):
        run([{"prompt": "a", "inputs": "mcp.json"}], **lab())
    Path("starts").unlink()
    (row,) = run([{"prompt": "a", "mcp": "mcp.json"}]).results()
    assert row["metadata"] == {"mcp": "mcp.json"}
    Path("batchrun.toml").write_text('mcp = "mcp.json"')
    with pytest.raises(ValueError, match="--config"):
        run(["a"])
    assert not Path("starts").exists()


def test_untrusted_lines_get_no_tool_that_the_run_withholds(one, server):
    row = one(lab() | {"untrusted": True, "tools": "lab__pid"}, tools=["lab"])
    assert offered(server.requests[0]) == ["lab__pid"]
    assert "The run does not allow lab__give" in row["warnings"][0]


def test_a_server_that_dies_fails_that_call_and_is_started_again(one, server):
    server.script = then_repeat(call("lab__pid"), call("lab__die"), call("lab__pid"))
    row = one(lab("stubborn"))  # whose child holds its pipes open
    before, death, after = json.loads(row["output"])
    assert death.startswith(
        "Error: The MCP server lab stopped during a call: it exited with code 3"
    )
    assert int(before) != int(after)
    assert "The MCP server lab stopped" in row["warnings"][0]
    wait_until(lambda: not processes_with(marker()))  # the child is killed, but not waited for


def test_a_slow_call_times_out_and_the_server_keeps_its_state(results):
    calls = call("lab__pid"), call("lab__nap", seconds=60), call("lab__pid")
    before, slow, after = results(lab(), *calls, tool_timeout=1)
    assert slow == "Error: The MCP server lab did not answer a call to nap within 1 s."
    assert before == after


def test_a_server_that_answers_no_call_is_started_again(results):
    results(lab(), *[call("lab__nap", seconds=60)] * 4, tool_timeout=0.1)
    assert starts() == 2


@pytest.mark.parametrize("limit", ["tool_timeout", "timeout"])
def test_a_hung_server_costs_other_jobs_no_call_and_no_time(run, server, limit):
    def script(request):
        if request.results:
            return Say(request.results[0])
        if request.prompt == "hang":
            return call("lab__nap", seconds=60, mark="hung")
        wait_until(Path("hung").exists)
        return call("lab__a_b")

    server.script = script
    others = [{"prompt": "other", "timeout": 3.5}] * 4
    _, *rows = run([{"prompt": "hang", limit: 2}, *others], **lab("serial")).results()
    assert [(row["output"], row["warnings"]) for row in rows] == [("a_b", [])] * 4
    assert starts() == 2


def test_calls_of_several_jobs_run_at_once_in_one_process(run, server):
    meet = "touch $$.here; until [ $(ls *.here | wc -l) = 6 ]; do sleep 0.02; done; echo met"
    server.script = then_repeat(call("lab__shell", command=meet))
    rows = run(numbered(6), tool_timeout=20, **lab()).results()
    assert (column(rows, "output"), starts()) == (['["met"]'] * 6, 1)


def test_no_server_outlives_a_runner_that_is_killed(server, start):
    server.script = steps(call("lab__nap", seconds=60, mark="hung"))
    lab("stubborn", "serial")
    runner = start("run", write_jobs(["a"]), "--mcp", "mcp.json")
    wait_until(lambda: Path("hung").exists() or runner.poll() is not None, 300)
    assert runner.poll() is None, runner.stderr.read()
    assert len(processes_with(marker())) == 2
    runner.kill()
    runner.wait()
    wait_until(lambda: not processes_with(marker()))


def confined(*words, **fields):
    """A sandboxed server, with what it must be allowed to read."""
    folders = [sys.base_prefix, str(Path(mcp_server.__file__).parent)]
    python, env = str(Path(sys.executable).resolve()), {"STARTS": "/dev/null", "ODD": "it's $x"}
    return lab(*words, command=python, sandbox=True, env=env, **fields) | {"allow_read": folders}


@pytest.mark.parametrize("sandbox", ["bwrap", "landlock"])
def test_a_sandboxed_server_sees_only_its_own_jobs_files(run, server, sandbox):
    (canary := Path("canary").absolute()).write_text("canary")
    look = call("lab__shell", command=f"cat mine {canary} 2>/dev/null; echo $ODD; echo made >made")
    server.script = then_repeat(look, call("lab__die"), call("lab__a_b"))
    jobs = [{"prompt": name, "files": {"mine": name}} for name in "ab"]
    settings = confined("stubborn") | {"sandbox": sandbox, "check": "grep made made"}
    for name, row in zip("ab", run(jobs, **settings).results(), strict=True):
        seen, death, after = json.loads(row["output"])
        assert (seen, after, row["passed"]) == (f"{name}it's $x", "a_b", True)
        assert "stopped during a call: it exited with code 3" in death
    assert processes_with(marker()) == []


def test_a_sandboxed_server_outlasts_commands_and_is_ended_when_it_hangs(results):
    before, _, same, _, after, left = results(
        confined("serial"),
        call("lab__pid"),
        call("bash", command="sleep 60"),
        call("lab__pid"),
        call("lab__nap", seconds=60),
        call("lab__pid"),
        call("bash", command="grep -l 'mcp_server[.]py' /proc/[0-9]*/cmdline | wc -l"),
        tools=["lab", "bash"],
        tool_timeout=1,
    )
    assert int(before) == int(same) != int(after)
    assert left == "1\n[exit code 0]"


def test_a_sandboxed_server_that_is_out_of_reach_is_refused_with_the_fix(run, server):
    with pytest.raises(ValueError, match=r"(?s)lab did not start.*No such file.*--allow-read"):
        run(["a"], mcp=confined()["mcp"])
    assert not server.requests


def test_resume_runs_again_only_jobs_whose_list_of_tools_has_changed(run, server):
    jobs = [{"id": name, "prompt": name, "tools": [name]} for name in ("lab", "lab__pid")]
    run(jobs, out="out", **lab())
    run(jobs, out="out", resume=True, **lab(env={"VERSION": "2"}))
    assert len(server.requests) == 2
    run(jobs, out="out", resume=True, **lab("more"))
    assert server.prompts[2:] == ["lab"]


def test_answers_are_reused_until_the_server_changes(run, server):
    run(["a"], out="first", **lab())
    run(["a"], reuse="first", **lab(env={"TOKEN": "renewed"}))
    assert len(server.requests) == 1
    run(["a"], reuse="first", **lab(env={"VERSION": "2"}))
    run(["a"], reuse="first", **lab("serial"))
    assert len(server.requests) == 3


def test_score_needs_neither_the_server_nor_its_file(run):
    Path("given").write_text("text")
    run([{"prompt": "a", "tools": ["lab"], "inputs": "given"}], out="out", **lab())
    Path("mcp.json").unlink()
    cli("score", "out", "--check", "grep text given")
    assert (column(rows_of(), "passed"), starts()) == ([True], 1)


def test_a_plain_run_does_not_import_the_sdk(server):
    code = f"import batchrun, sys; batchrun.run({write_jobs(['a'])!r}); exit('mcp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(server.requests) == 1


class Remote:
    """The SDK's own server on loopback, behind a token."""

    def __init__(self, kind):
        # Bound throughout, so that nothing else is given the port during an outage.
        self.held = socket.socket()
        self.held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.held.bind(("127.0.0.1", 0))
        self._kind, self.port = kind, self.held.getsockname()[1]
        self.start()

    def start(self):
        from mcp.server import MCPServer

        sdk = MCPServer("remote", log_level="CRITICAL")

        @sdk.tool()
        def add(a: int, b: int = 1) -> int:
            return a + b

        inner = sdk.sse_app() if self._kind == "sse" else sdk.streamable_http_app()

        async def app(scope, receive, send):
            headers = dict(scope.get("headers", ()))
            status = 0
            if self._kind == "sessions" and headers.get(b"mcp-method") == b"server/discover":
                status = 400
            if headers and headers.get(b"authorization") != f"Bearer {SECRET}".encode():
                status = 401
            if not status:
                return await inner(scope, receive, send)
            await send({"type": "http.response.start", "status": status, "headers": []})
            return await send({"type": "http.response.body"})

        listener = socket.create_server(("127.0.0.1", self.port))
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()
        wait_until(lambda: self._server.started)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def settings(self, token):
        url = f"http://127.0.0.1:{self.port}/{'sse' if self._kind == 'sse' else 'mcp'}"
        return listing({"far": {"url": url, "headers": {"Authorization": f"Bearer {token}"}}})


@pytest.fixture(params=["stateless", "sessions", "sse"])
def remote(request):
    remote = Remote(request.param)
    yield remote
    remote.stop()
    remote.held.close()


def test_an_http_server_serves_calls_before_and_after_an_outage(one, server, remote):
    def script(request):
        done = len(request.results)
        if done in (1, 2):
            remote.stop() if done == 1 else remote.start()
        return call("far__add", a=done, b=None) if done < 3 else Say("done")

    server.script = script
    row = one(remote.settings(SECRET))
    before, during, after = server.requests[-1].results
    assert (before, after) == ("1", "3")
    assert during.startswith("Error: The MCP server far ")
    events = read_lines(Path("run0", row["trace"]))
    assert [event["is_error"] for event in events if "is_error" in event] == [False, True, False]
    assert SECRET.encode() not in everything_in("run0")


def test_a_refused_token_is_reported_with_its_status(run, remote):
    with pytest.raises(ValueError, match=r"far did not start.*HTTP 401"):
        run(["a"], **remote.settings("wrong"))


def test_an_old_server_with_a_tuple_nulls_and_a_summary(one, server):
    summary = {
        "content": [{"type": "text", "text": "Two."}],
        "structuredContent": {"result": [7, 8]},
    }
    items = summary | {"content": [{"type": "text", "text": text} for text in "78"]}
    calls = [
        ("lab__a_b", {"maybe": None, "text": None}),
        ("lab__give", summary),
        ("lab__give", items),
    ]
    server.script = steps(Say(calls=calls), Say("done"))
    assert (one(lab("old"))["status"], starts()) == ("ok", 2)
    assert server.requests[1].results == ['{"maybe": null}', 'Two.\n{"result":[7,8]}', "7\n8"]
    (tool,) = (
        each["function"]
        for each in server.requests[0].body["tools"]
        if each["function"]["name"] == "lab__a_b"
    )
    kinds = [{"type": "number"}, {"type": "string"}]
    assert tool["parameters"]["properties"]["pair"] == {
        "type": "array",
        "items": {"anyOf": kinds},
        "prefixItems": kinds,
    }
