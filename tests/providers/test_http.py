"""Connections, proxies and certificates."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading
from pathlib import Path

import pytest
import trustme

from batchrun.providers.endpoints import Endpoint
from batchrun.providers.http import MAX_REPLY_BYTES
from batchrun.providers.transport import proxy_for
from tests.support.helpers import cli, column, numbered, write_jobs
from tests.support.server import STALL, Raw, Server, Unfinished, steps, tries
from tests.support.wire import Say


@pytest.fixture(autouse=True)
def no_proxy_of_the_users(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def relay(near, port):
    with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
        while ready := select.select([far, near], [], [], 5)[0]:
            if not (data := ready[0].recv(65536)):
                return
            (near if ready[0] is far else far).sendall(data)


@contextlib.contextmanager
def proxy_of(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


@pytest.fixture
def tunnel(monkeypatch):
    """A TLS server that is known only to a proxy, as model.test."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("model.test").configure_cert(context)
    hidden = Server(tls=context)

    class Connect(socketserver.BaseRequestHandler):
        def handle(self):
            opening = self.request.recv(4096)
            assert opening.startswith(b"CONNECT model.test:443") and b"canary" not in opening
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            relay(self.request, hidden.port)

    with proxy_of(Connect) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
        yield hidden
    hidden.stop()


def test_https_goes_through_the_proxy_and_needs_a_trusted_certificate(tunnel, monkeypatch):
    arguments = ["run", write_jobs(["a"]), "-m", "openai:m", "--base-url", "https://model.test/v1"]
    assert "SSL_CERT_FILE" in cli(*arguments, "--outage-timeout", 0.3, expect=3).stderr
    assert not tunnel.requests

    monkeypatch.setenv("OPENAI_API_KEY", "canary")
    Path("vars").write_text("SSL_CERT_FILE=ca.pem")
    cli(*arguments, "--env-file", "vars")
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    cli(*arguments)
    assert tunnel.prompts == ["a", "a"]


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxy"),
    [
        ("a.test", "", "http://proxy:1"),
        ("a.test", "b.test, .test", None),
        ("a.test", "*", None),
        ("localhost", "", None),
        ("127.0.0.2", "", None),
    ],
)
def test_no_proxy_and_loopback_go_direct(host, no_proxy, proxy):
    environ = {"HTTP_PROXY": "proxy:1", "NO_PROXY": no_proxy}
    assert proxy_for(Endpoint("openai", f"http://{host}:8/v1", host), environ) == proxy


def test_the_pool_is_as_wide_as_the_concurrency(run, server):
    everyone = threading.Barrier(150, timeout=30)
    server.script = lambda request: Say(f"arrived {everyone.wait()}")
    assert run(numbered(150), concurrency=150, retries=0).summary["ok"] == 150


def test_connections_are_used_again(run, server):
    run(numbered(40), concurrency=1)
    assert len(server.connections) < 5


@pytest.mark.parametrize("stall", [STALL, Unfinished(Say("so far"), STALL)])
def test_silence_is_retried(one, server, stall):
    server.script = tries(stall, Say("fine"))
    row = one({"stall_timeout": 0.5})
    assert (row["output"], row["retries"]) == ("fine", 1)


def test_a_timeout_keeps_the_text_so_far(one, server):
    server.script = steps(Unfinished(Say("so far"), STALL))
    row = one(timeout=1)
    assert (row["reason"], row["output"]) == ("timeout", "so far")


def test_an_endless_reply_fails_its_job(run, server):
    flood = Raw(body=b" " * (MAX_REPLY_BYTES + 1))
    server.script = lambda request: flood if request.prompt == "a" else Say("fine")
    assert column(run(["a", "b"]).results(), "reason") == ["server_error", None]


def test_a_key_that_the_server_quotes_back_is_hidden(one, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-canary-123")
    server.script = steps(Raw(401, {"error": "bad key sk-canary-123"}))
    assert "bad key [hidden]" in one({"out": "out"})["error"]
    assert not any(b"canary" in p.read_bytes() for p in Path("out").rglob("*") if p.is_file())


def test_a_socks_proxy_is_used_and_looks_the_name_up(server, monkeypatch):
    class Socks(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(16)
            self.request.sendall(b"\5\0")
            assert b"model.test" in self.request.recv(512)
            self.request.sendall(b"\5\0\0\1" + bytes(6))
            relay(self.request, server.port)

    with proxy_of(Socks) as port:
        monkeypatch.setenv("ALL_PROXY", f"socks5h://127.0.0.1:{port}")
        cli("run", write_jobs(["a"]), "--base-url", "http://model.test/v1")
    assert server.prompts == ["a"]


def test_a_password_in_the_address_is_sent_as_a_login(one, server):
    one({"base_url": server.url.replace("//", "//me:p%40ss@")})
    assert server.requests[0].headers["authorization"] == "Basic bWU6cEBzcw=="


def test_a_large_request_arrives_whole(one, server):
    server.script = lambda request: Say(str(len(request.prompt)))
    assert one(prompt="x" * 3_000_000)["output"] == "3000000"


def test_a_server_that_does_not_speak_http_is_named(one, server):
    class Babble(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(65536)
            self.request.sendall(b"SSH-2.0-mock\r\n\r\n")

    with proxy_of(Babble) as port:
        row = one({"base_url": f"http://127.0.0.1:{port}", "retries": 0, "outage_timeout": 0.3})
    assert "not HTTP" in row["error"]
