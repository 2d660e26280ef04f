"""Connections, proxies and certificates."""

import contextlib
import gzip
import json
import os
import select
import socket
import socketserver
import ssl
import threading
import time
import zlib
from pathlib import Path

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from batchrun.llm.endpoints import Endpoint
from batchrun.llm.response_reader import MAX_REPLY_BYTES
from batchrun.llm.route import proxy_for
from tests.support.helpers import cli, column, numbered, write_jobs
from tests.support.server import RESET, STALL, Raw, Server, Unfinished, steps, tries
from tests.support.wire import Say, chat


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
def proxy_of(handler, tls=None):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as proxy:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def certified(*names):
    """A server's side of TLS, signed by the authority in ca.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(*names).configure_cert(context)
    return context


@pytest.fixture(params=["http", "https"])
def tunnel(request, monkeypatch):
    """A TLS server that is known only to a proxy, as model.test."""
    context = certified("model.test", "127.0.0.1")
    hidden = Server(tls=context)

    class Connect(socketserver.BaseRequestHandler):
        def handle(self):
            opening = self.request.recv(4096)
            assert opening.startswith(b"CONNECT model.test:443") and b"canary" not in opening
            if b"Basic bWU6cEBzcw==" not in opening:
                return self.request.sendall(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\n\r\n")
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            return relay(self.request, hidden.port)

    with proxy_of(Connect, context if request.param == "https" else None) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"{request.param}://me:p%40ss@127.0.0.1:{port}")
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
    assert "proxy-authorization" not in tunnel.requests[0].headers

    monkeypatch.setenv("HTTPS_PROXY", os.environ["HTTPS_PROXY"].replace("me:", "other:"))
    said = cli(*arguments, "--outage-timeout", 0.3, expect=3).stderr
    assert "proxy answered HTTP 407. Check HTTPS_PROXY" in said


def test_tls_on_the_callers_own_loop_carries_large_requests_and_survives_a_reset(run, monkeypatch):
    secure = Server(tls=certified("127.0.0.1"))
    secure.script = lambda r: RESET if r.tries == 1 else Say(str(len(r.prompt)))
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    jobs = [{"id": "large", "prompt": "x" * 3_000_000}, "small"]
    rows = run(jobs, base_url=secure.url.replace("http", "https")).results()
    assert column(rows, "output") == ["3000000", "5"]
    secure.stop()


def test_a_certificate_for_another_name_is_refused(one, monkeypatch):
    secure = Server(tls=certified("other.test"))
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    row = one({"base_url": secure.url.replace("http", "https"), "outage_timeout": 0.3})
    secure.stop()
    assert (row["reason"], secure.requests) == ("server_down", [])
    assert "mismatch" in row["error"]


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxy"),
    [
        ("a.test", "", "http://proxy:1"),
        ("a.test", "b.test, .test", None),
        ("a.test", "*", None),
        ("a.corp", "*.corp", None),
        ("acorp", "corp", "http://proxy:1"),
        ("a.test", "b.test a.test:8", None),
        ("10.1.2.3", "10.0.0.0/8", None),
        ("11.1.2.3", "10.0.0.0/8", "http://proxy:1"),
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


BODY = json.dumps(chat(Say("fine"))[1]).encode()


def response(*headers, body=BODY, start=b"HTTP/1.1 200 OK"):
    return b"\r\n".join([start, *headers, b"", body])


def sized(*headers, body=BODY, **more):
    return response(b"Content-Length: %d" % len(body), *headers, body=body, **more)


def chunked(body, ending=b"0\r\n\r\n"):
    pieces = b"".join(b"%x;a=b\r\n%s\r\n" % (len(p), p) for p in (body[:9], body[9:]))
    return response(b"Transfer-Encoding: chunked", body=pieces + ending)


@contextlib.contextmanager
def answering(*pieces, heard=None):
    """The settings for a server that sends these bytes after one read, and hangs up."""

    class Bytes(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ([] if heard is None else heard).append(self.request.recv(65536))
            with contextlib.suppress(OSError):
                for piece in pieces:
                    self.request.sendall(piece)
                    time.sleep(0.001)
                self.request.shutdown(socket.SHUT_WR)
                while self.request.recv(65536):
                    pass

    with proxy_of(Bytes) as port:
        yield {"base_url": f"http://127.0.0.1:{port}", "retries": 0, "outage_timeout": 0.3}


WHOLE = {
    "sized": sized(),
    "ended by the close": response(start=b"HTTP/1.0 200 OK"),
    "chunked, with a trailer": chunked(BODY, b"0\r\ncontent-encoding: gzip\r\n\r\n"),
    "after hints": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hint\r\na: b\r\n\r\n" + sized(),
    "gzip": sized(b"Content-Encoding: GZIP", body=gzip.compress(BODY + b" " * 600_000) + b"x"),
    "deflate": sized(b"Content-Encoding: deflate", body=zlib.compress(BODY)),
    "odd headers": sized(b"Empty:", b"Latin: \xe9", b"Long: " + b"x" * 20_000),
    "followed by another": sized() + sized(body=b"other"),
}


@pytest.mark.parametrize("name", WHOLE)
@settings(max_examples=4)
@given(data=st.data())
def test_a_response_reads_the_same_however_it_is_framed_and_split(one, name, data):
    whole = WHOLE[name]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=5)))
    pieces = [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    with answering(*pieces) as options:
        assert one(options)["output"] == "fine"


BROKEN = {
    "not HTTP": b"SSH-2.0-mock\r\n\r\n",
    "gave no reply: the connection closed": b"HTTP/1.1 200 OK\r\nContent-",
    "closed before its end": sized(body=BODY + b" ")[:-1],
    "broke off: the connection": chunked(BODY, ending=b""),
    "is not HTTP": chunked(BODY, ending=b"zz\r\n"),
    "not compressed as it says": sized(b"Content-Encoding: gzip"),
    "what it sent": response(b"Long: " + b"x" * 2**21),
    "passed 64 MiB": lambda: sized(b"Content-Encoding: gzip", body=gzip.compress(bytes(2**27), 1)),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_response_is_named_and_never_an_answer(one, cause):
    with answering(BROKEN[cause]() if callable(BROKEN[cause]) else BROKEN[cause]) as options:
        row = one(options)
    assert row["status"] != "ok"
    assert cause in row["error"]


def test_a_refusal_is_heard_before_a_large_request_is_all_sent(one):
    with answering(sized(start=b"HTTP/1.1 413 Too Large", body=b"send less")) as options:
        assert "send less" in one(options, prompt="x" * 20_000_000)["error"]


def test_a_connection_that_is_to_close_is_not_used_again(run):
    with answering(sized(b"Connection: close")) as options:
        rows = list(run(numbered(5), concurrency=1, **options).results())
    assert (column(rows, "output"), column(rows, "retries")) == (["fine"] * 5, [0] * 5)


def test_without_tls_a_proxy_is_asked_for_the_whole_address(one, monkeypatch):
    heard = []
    with answering(sized(), heard=heard) as options:
        monkeypatch.setenv("HTTP_PROXY", options["base_url"].replace("//", "//me:p%40ss@"))
        assert one({"base_url": "http://bücher.test:81/é/v1?a=b"})["output"] == "fine"
    lines = heard[0].decode().splitlines()
    assert lines[0] == "POST http://xn--bcher-kva.test:81/%C3%A9/v1/chat/completions?a=b HTTP/1.1"
    headers = {"host: xn--bcher-kva.test:81", "proxy-authorization: basic bwu6cebzcw=="}
    assert headers < set(map(str.lower, lines))


def test_a_proxy_may_be_slower_to_connect_than_a_server(one, monkeypatch):
    monkeypatch.setattr("batchrun.llm.transport._CONNECT_TIMEOUT_S", 0.05)
    hidden = Server(tls=certified("model.test"))

    class Slow(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)
            time.sleep(0.3)
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            relay(self.request, hidden.port)

    with proxy_of(Slow) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{port}")
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        row = one({"base_url": "https://model.test/v1", "outage_timeout": 1})
    hidden.stop()
    assert (row["status"], row["retries"]) == ("ok", 0)


def test_a_kept_connection_that_the_server_drops_costs_no_retry(run, server):
    used = threading.local()  # each connection has its thread

    def script(request):
        was_used, used.before = hasattr(used, "before"), True
        return RESET if was_used else Say("fine")

    server.script = script
    summary = run(numbered(30), concurrency=4, retries=0).summary
    assert (summary["ok"], summary["retries"]) == (30, 0) and len(server.requests) > 30


def test_the_vendors_other_variables_are_used_as_their_sdks_do(one, server, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, name.lower())
    for model in ("openai:m", "anthropic:m", "ollama:m"):
        one(model=model)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    one(model="anthropic:m")
    names = ("openai-organization", "openai-project", "authorization", "x-api-key")
    assert [list(filter(None, map(r.headers.get, names))) for r in server.requests] == [
        ["openai_org_id", "openai_project_id"],
        ["Bearer anthropic_auth_token"],
        [],
        ["key"],
    ]
