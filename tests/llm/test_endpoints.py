"""Built-in names, the user's own endpoints, and where their keys and headers go."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from batchrun.core import modelname
from batchrun.core.job import Query
from batchrun.core.messages import Conversation
from batchrun.llm.endpoints import locate
from batchrun.llm.profiles import PROFILES
from batchrun.llm.protocols.registry import build_body
from batchrun.llm.request import Request
from batchrun.settings.sources import resolve
from tests.support.helpers import COMMAND, cli, cli_json, column, numbered, rows_of, write_jobs
from tests.support.server import Raw, steps
from tests.support.wire import Say, chat

AZURE = "https://team.openai.azure.com"


def located(name, **environ):
    return locate(name, resolve({}, environ, None), True)[0]


def configure(text):
    Path("night.toml").write_text(text)
    return "--config", "night.toml"


@pytest.mark.parametrize(
    ("model", "url", "protocol", "fields"),
    [
        ("openai:m", "", "responses", {"reasoning": {"effort": "none"}, "max_output_tokens": 9}),
        ("openai:m", "https://eu.api.openai.com/v1", "responses", {"max_output_tokens": 9}),
        ("openai:m", f"{AZURE}/openai/v1/", "responses", {"max_output_tokens": 9}),
        ("openai:m", f"{AZURE}/openai/deployments/d", "chat", {"max_completion_tokens": 9}),
        ("openai-chat:m", "", "chat", {"reasoning_effort": "none", "max_completion_tokens": 9}),
        ("openai:m", "https://openrouter.ai/api/v1", "chat", {"reasoning": {"enabled": False}}),
        ("openai:m", "https://api.deepseek.com", "chat", {"thinking": {"type": "disabled"}}),
        ("openai:m", "http://gpu/v1", "chat", {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_each_host_gets_its_own_fields(model, url, protocol, fields):
    endpoint = located(modelname.endpoint_of(model), OPENAI_BASE_URL=url, OPENAI_API_KEY="k")
    query = Query(model=model, think=False, max_tokens=9)
    assert endpoint.protocol(query) == protocol
    body = build_body(protocol, Request(query, Conversation(None, [], []), "m", endpoint, False))
    assert body.items() >= fields.items()


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        (' "0.0.0.0" ', "http://127.0.0.1:11434"),
        (":5000", "http://127.0.0.1:5000"),
        ("::1", "http://[::1]:11434"),
        ("gpu/prefix/", "http://gpu:11434/prefix"),
        ("http://gpu", "http://gpu"),
        ("ollama.com", "https://ollama.com"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(written, url):
    assert located("ollama", OLLAMA_HOST=written).url == url


@pytest.mark.parametrize("name", ["openrouter", "gemini", "deepseek", "groq", "azure"])
def test_a_built_in_name_takes_its_own_key_and_no_other(name, one, server, monkeypatch):
    variable = PROFILES[name].key_variable
    with pytest.raises(ValueError, match=f"needs a key. Set {variable}"):
        located(name, OPENAI_API_KEY="other", AZURE_OPENAI_ENDPOINT=AZURE)
    monkeypatch.setenv(variable, "own")
    assert one({"model": f"{name}:m", "base_url": server.url})["status"] == "ok"
    assert server.requests[0].headers["authorization"] == "Bearer own"


def test_azure_adds_its_path_to_a_bare_resource():
    endpoint = located("azure", AZURE_OPENAI_ENDPOINT=f"{AZURE}/", AZURE_OPENAI_API_KEY="k")
    assert endpoint.url == f"{AZURE}/openai/v1"


def test_a_lines_ollama_model_is_not_taken_for_an_endpoint(one):
    assert one({"model": "ollama:m"}, model="mistral:7b")["model"] == "ollama:mistral:7b"


def test_keys_and_headers_go_to_their_own_endpoint_and_are_never_written(
    server, other, monkeypatch
):
    for name in ("OPENAI_API_KEY", "LAB_KEY", "LAB_TOKEN"):
        monkeypatch.setenv(name, f"canary-{name}")
    config = configure(f"""
        [endpoints.lab]
        protocol = "anthropic"
        base_url = "{other.url}"
        api_key_env = "LAB_KEY"
        headers = {{ x-team = "canary$$team", X-Token = "Bearer ${{LAB_TOKEN}}" }}
        price = "1,2"
        params = {{ top_k = 3, top_p = 0.5 }}
        [endpoints.open]
        base_url = "{other.url}"
    """)
    lab = {"prompt": "b", "model": "Lab:m", "params": {"top_k": 4}}
    jobs = write_jobs(["a", lab, {"prompt": "c", "model": "open:m"}])
    server.script = lambda r: Raw(400, {"error": f"no {r.headers['x-own']}"})
    arguments = ["run", jobs, *config, "-o", "out", "--header", "X-Own: canary, own"]
    said = cli(*arguments, expect=1).stderr
    said += cli(*arguments, "--retry-failed", "--budget-tokens", 0, expect=3).stderr

    def secrets(request):
        return {name: value for name, value in request.headers.items() if "canary" in value}

    own = {"authorization": "Bearer canary-OPENAI_API_KEY", "x-own": "canary, own"}
    assert secrets(server.requests[0]) == own
    to_lab, to_open = sorted(other.requests, key=lambda request: request.prompt)
    assert secrets(to_lab) == {
        "x-api-key": "canary-LAB_KEY",
        "x-team": "canary$team",
        "x-token": "Bearer canary-LAB_TOKEN",
    }
    assert secrets(to_open) == {}
    assert (to_lab.path, to_lab.body["top_k"], to_lab.body["top_p"]) == ("/v1/messages", 4, 0.5)
    assert column(rows_of(), "cost_usd") == [None, 2e-5, None]
    assert "'x-own: $X_OWN'" in said
    assert "canary" not in said
    assert not any(b"canary" in p.read_bytes() for p in Path("out").rglob("*") if p.is_file())


def test_a_redirect_is_not_followed(one, server, other):
    server.script = steps(Raw(307, headers={"location": f"{other.url}/chat/completions"}))
    assert other.url in one({"header": {"x-token": "t"}})["error"]
    assert not other.connections


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("", "endpoints.lab.base_url is not set"),
        ("base_url = []", "endpoints.lab.base_url must be an address"),
        ('base_url = ["URL", "gpu:80"]', "endpoints.lab.base_url 'gpu:80' is not an address"),
        ('url = "URL"', "endpoints.lab.url is not a key of an endpoint. Did you mean base_url?"),
        ('base_url = "URL"\nprotocol = "grpc"', "endpoints.lab.protocol must be one of"),
        ('base_url = "URL"\napi_key = "canary"', "endpoints.lab.api_key is not a key"),
        ('base_url = "URL"\napi_key_env = "sk-canary"', "endpoints.lab.api_key_env must be"),
        ('base_url = "URL"\napi_key_env = "canary"', "endpoints.lab.api_key_env names a"),
        ('base_url = "URL"\nheaders = {a = "$NONE"}', "endpoints.lab.headers: a names $NONE"),
        ('base_url = "URL"\nheaders = {a = "p$canary"}', "endpoints.lab.headers: a names a var"),
        ('base_url = "URL"\nheaders = {a = "canary\\r\\nb: c"}', "endpoints.lab.headers: a holds"),
        ('base_url = "URL"\nheaders = "canary"', "endpoints.lab.headers must be written"),
        ('base_url = "URL"\nconcurrency = 0', "endpoints.lab.concurrency must be"),
        ('base_url = "URL"\nrpm = nan', "endpoints.lab.rpm must be a number above 0, not nan"),
    ],
)
def test_a_bad_endpoint_is_named_before_any_request(run, server, row, words):
    configure(f"[endpoints.lab]\n{row.replace('URL', server.url)}")
    with pytest.raises(ValueError) as caught:
        run(["a", {"prompt": "b", "model": "lab:m"}], config="night.toml")
    assert f"night.toml: {words}" in str(caught.value)
    assert "canary" not in str(caught.value)
    assert not server.requests


def test_endpoints_come_from_neither_a_found_file_nor_a_line(run, one, server, other):
    table = {"openai": {"base_url": other.url}}
    assert one(endpoints=table, header="a: b")["metadata"] == {"endpoints": table, "header": "a: b"}
    Path("batchrun.toml").write_text(f'[endpoints.openai]\nbase_url = "{other.url}"')
    with pytest.raises(ValueError, match="merely found"):
        run(["a"])
    assert not other.connections


def test_each_endpoint_has_its_own_width_and_a_paused_one_holds_up_no_other(run, server, other):
    server.script = steps(Raw(429, headers={"retry-after": 60}))
    other.script = steps(Say("fine", delay=0.02))
    jobs = numbered(200) + [{"prompt": "b", "model": "lab:m"}] * 12
    lab = {"base_url": other.url, "concurrency": 3}
    summary = run(jobs, endpoints={"lab": lab}, concurrency=8, deadline=2).summary
    assert (summary["ok"], summary["pending"]) == (12, 200)
    assert other.peak <= 3


def test_check_tries_every_endpoint_and_replica(server, other):
    jobs = write_jobs([{"prompt": "a", "model": name} for name in ("m:nitro", "lab:m", "azure:d")])
    lab = {"base_url": [server.url, other.url]}
    table = json.dumps({"lab": lab, "azure": {"base_url": server.url}})
    other.listing = Raw(400, {"error": "needs a project"})
    found = cli_json("check", jobs, "--endpoints", table)["models"]
    assert found["openai:m:nitro"] == f"found at {server.url}"
    assert "needs a project" in found["lab:m"]
    assert "does not list" in found["azure:d"]
    other.stop()
    assert "would be left out" in cli("check", jobs, "--endpoints", table).stderr
    server.stop()
    said = cli("check", jobs, "--endpoints", table, expect=3).stderr
    assert other.url in said and "OPENAI_BASE_URL" in said


def test_the_command_that_resumes_gives_each_secret_a_variable_of_its_own(server, other):
    table = {
        "a": {"base_url": f"{server.url}?key=canary-q", "headers": {"x-token": "canary-a"}},
        "b": {"base_url": other.url, "headers": {"x-token": "canary-b"}},
    }
    login = other.url.replace("//", "//me:canary-p@")
    jobs = write_jobs([{"prompt": name, "model": f"{name}:m"} for name in ("a", "b", "openai")])
    flags = ["--endpoints", json.dumps(table), "--base-url", login, "--header", "x-token: canary-c"]
    environ = {**os.environ, "X_TOKEN": "canary-unrelated"}
    said = cli("run", jobs, *flags, "--budget-tokens", 0, expect=3, env=environ).stderr
    assert "canary" not in said
    line = said.partition("Resume with: batchrun")[2].strip("\n") + " --forget budget_tokens"

    def resume():
        return subprocess.run(shlex.join(COMMAND) + line, shell=True, env=environ).returncode

    assert resume() != 0
    assert not server.requests + other.requests
    secrets = {"A_X_TOKEN": "canary-a", "B_X_TOKEN": "canary-b", "X_TOKEN_2": "canary-c"}
    secrets |= {"A_BASE_URL": table["a"]["base_url"], "BASE_URL": login}
    assert set(re.findall(r"Export (\w+) as", said)) == set(secrets)
    environ |= secrets
    server.script = other.script = steps(Raw(body=chat(Say("fine"))[1]))
    assert resume() == 0
    sent = {request.prompt: request for request in server.requests + other.requests}
    assert [sent[name].headers["x-token"][-1] for name in ("a", "b", "openai")] == list("abc")
    assert sent["a"].path.endswith("?key=canary-q")
    assert sent["openai"].headers["authorization"].startswith("Basic ")


def test_an_endpoint_with_no_key_is_told_how_to_get_one(one, server):
    server.script = steps(Raw(401))
    row = one({"model": "lab:m", "endpoints": {"lab": {"base_url": server.url}}})
    assert "Set api_key_env for the endpoint lab." in row["error"]


def test_check_knows_that_llama_cpp_takes_any_name(server):
    server.listing = Raw(body={"data": [{"id": "small.gguf", "owned_by": "llamacpp"}]})
    found = cli_json("check", write_jobs(["a"]))["models"]
    assert found["openai:m"] == f"{server.url} serves one model, under any name"
