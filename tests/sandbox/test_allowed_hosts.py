"""--allow-host. Every name is answered by a stand-in resolver, and leads to a server made here."""

import asyncio
import contextlib
import io
import json
import os
import shutil
import socket
import ssl
import subprocess
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme
import uv

from batchrun_sandbox.hosts import Grant
from tests.support.helpers import cli, missing, wait_until, write_jobs
from tests.support.server import steps
from tests.support.wire import Say, call


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """What each name resolves to. Nothing is sent to any address but 127.0.0.1."""
    if not (shutil.which("bwrap") and shutil.which("curl")):
        missing("bwrap and curl")
    known, resolve, connect = {"tried": []}, socket.getaddrinfo, asyncio.open_connection

    def stand_in(host, port, *rest, **options):
        found = known.get(host, ["127.0.0.1"])
        return [entry for ip in found for entry in resolve(ip, port, *rest, **options)]

    def guarded(host=None, port=None, **options):
        if host not in (None, "127.0.0.1"):
            known["tried"].append(host)
            raise ConnectionRefusedError
        return connect(host, port, **options)

    monkeypatch.setattr(socket, "getaddrinfo", stand_in)
    monkeypatch.setattr(asyncio, "open_connection", guarded)
    return known


@contextlib.contextmanager
def serving(tls=None):
    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *arguments):
            http.seen.append((self.path, self.headers["host"]))

        def do_POST(self):
            size = len(self.rfile.read(int(self.headers["content-length"])))
            self.send_error(418, f"got {size}")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.seen, http.port = [], http.server_address[1]
        if tls:
            http.socket = tls.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()


@pytest.fixture
def site():
    Path("page").write_text("the page\n")
    with serving() as http:
        yield http


@pytest.fixture
def bash(server, one):
    def run_command(command, hosts, settings=None, **fields):
        server.script = steps(call("bash", command=command), Say("done"))
        row = one({"allow_host": hosts, **(settings or {})}, tools=["bash"], **fields)
        assert row["status"] == "ok", row
        return server.requests[-1].results[0]

    return run_command


def test_only_the_listed_host_and_port_are_reached(bash, site):
    allowed = f"mirror.test:{site.port}"
    with serving() as unlisted:
        said = bash(
            f"""curl -s {allowed}/page; curl -sp {allowed}/page
            head -c 3M /dev/zero | curl -si --data-binary @- {allowed} | grep -c 'HTTP.*got 3145728'
            curl -s -o /dev/null -o /dev/null {allowed}/page other.test:{site.port}/page
            curl -s https://mirror.test:{unlisted.port}/
            curl -s --noproxy '' 127.0.0.1:{unlisted.port} >/dev/null
            curl -s 127.0.0.1:{site.port}/page; echo $?""",
            allowed,
            {"out": "out"},
        )
    refused = f"other.test:{site.port}", f"mirror.test:{unlisted.port}"
    notes = [
        f"[{host} was refused: --allow-host does not list it]"
        for host in (*refused, f"127.0.0.1:{unlisted.port}")
    ]
    assert said.splitlines() == ["the page", "the page", "1", "7", *notes, "[exit code 0]"]
    assert ({host for _, host in site.seen}, unlisted.seen) == ({allowed}, [])
    (trace,) = Path("out/traces").iterdir()
    assert notes[0] in trace.read_text()


def test_a_loopback_mirror_keeps_its_address_and_other_ports_are_the_jobs(server, one, site):
    own = f"python3 -m http.server -b 127.0.0.1 {server.port} &>/dev/null &"
    fetch = f"until curl -s localhost:{server.port}/mine; do sleep 0.05; done"
    server.script = steps(call("bash", command=f"echo own >mine; {own} {fetch}"), Say("done"))
    check = f"curl -s 127.0.0.1:{site.port}/page localhost:{site.port}/page | grep -c page | grep 2"
    commands = {
        "setup_command": f"curl -sO localhost:{site.port}/page",
        "check": f"ls page && {check}",
    }
    row = one({"allow_host": f"localhost:{site.port}"}, tools=["bash"], **commands)
    assert (row["passed"], server.requests[-1].results) == (True, ["own\n[exit code 0]"])


def test_a_wildcard_leads_to_no_local_address(bash, names):
    local = ["127.0.0.1", "127.8.8.8", "169.254.0.7", "0.0.0.0", "::1", "fe80::7", "::ffff:7f00:1"]
    names |= {f"n{n}.wild.test": ["192.0.2.1", ip] for n, ip in enumerate(local)}
    names["a.far.wild.test"] = ["192.0.2.2"]
    command = "curl -s n{0..6}.wild.test a.far.wild.test wild.test notwild.test >/dev/null"
    said = bash(command, "*.wild.test")
    assert said.count("a wildcard may not lead to a local address") == len(local)
    assert said.count("does not list it") == 2
    assert names["tried"] == ["192.0.2.2"]


def publish(url):
    """A wheel, an npm package and a git repository, as a static mirror has them."""
    Path("simple/tiny").mkdir(parents=True)
    wheel = "tiny-1.0-py3-none-any.whl"
    Path("simple/tiny/index.html").write_text(f'<a href="/{wheel}">{wheel}</a>')
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "")
        about = "tiny-1.0.dist-info"
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{about}/RECORD", "")
    package = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{url}/tiny.tgz"}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": package}}
    Path("tiny").write_text(json.dumps(listing))
    with tarfile.open("tiny.tgz", "w:gz") as archive:
        entry, data = tarfile.TarInfo("package/package.json"), json.dumps(package).encode()
        entry.size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    git = "git init -q r; cd r; touch f; git add f; git -c user.name=n -c user.email=e commit -qm m"
    subprocess.run(["bash", "-ec", f"{git}; git update-server-info"], check=True)


CLIENTS = {
    "git": "GIT_SSL_CAINFO=$PWD/ca git clone -q $URL/r/.git r && ls r/f",
    "npm": "npm i --cafile ca --registry $URL --no-audit --no-update-notifier tiny && ls */tiny",
    "pip": "python3 -m pip install --disable-pip-version-check --cert ca -i $URL/simple -t t tiny",
    "uv": "SSL_CERT_FILE=ca $UV pip install --default-index $URL/simple --target t tiny",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_package_managers_work_over_tls(bash, client):
    probe = "python3 -c 'import pip'" if client == "pip" else f"type {client}"
    bare = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
    program = os.path.realpath(uv.find_uv_bin()) if client == "uv" else ""
    if (
        not program
        and subprocess.run(["bash", "-c", probe], env=bare, capture_output=True).returncode
    ):
        missing(f"{client} among the system's programs")
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("mirror.test").configure_cert(tls)
    with serving(tls) as mirror:
        publish(url := f"https://mirror.test:{mirror.port}")
        said = bash(
            f"URL={url} UV='{program}'; {CLIENTS[client]}",
            f"mirror.test:{mirror.port}",
            {"allow_read": program} if program else None,
            files={"ca": authority.cert_pem.bytes().decode()},
        )
    assert (said[-13:], "refused" in said) == ("[exit code 0]", False), said
    assert len(mirror.seen) >= 2


def test_no_descriptor_is_left_open(bash, site):
    job = f"exec 3<>/dev/tcp/127.0.0.1/{site.port}; sleep 9 &", f"localhost:{site.port}"
    bash(*job)
    before = len(os.listdir("/proc/self/fd"))
    bash(*job)
    # The servers' ends are this process's too, and their threads close them.
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before)


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--sandbox landlock", "--sandbox bwrap"),
        ("--sandbox none", "--sandbox bwrap"),
        ("--allow-network", "Pass only one"),
        ("--allow-host https://a.test/simple", "must be a host such as"),
        ("--allow-host localhost", "localhost:8080"),
    ],
)
def test_a_list_that_cannot_hold_is_refused_before_any_request(server, flags, fix):
    words = "run", write_jobs(["a"]), "--tools", "bash", "--allow-host", "a.test", *flags.split()
    assert fix in " ".join(cli(*words, expect=2).stderr.split())
    assert server.requests == []


def test_a_config_file_that_was_merely_found_grants_nothing(server):
    Path("batchrun.toml").write_text('allow_host = ["a.test"]')
    assert "allow_host" in cli("run", write_jobs(["a"]), expect=2).stderr


@pytest.mark.parametrize(
    "text", ["*", "*.", "a.*.test", "*.1", "0x7f.1", "2130706433", "a:0", "a:65536", "a b", "[a]"]
)
def test_what_is_no_host(text):
    with pytest.raises(ValueError):
        Grant.parse(text)
