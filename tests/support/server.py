"""A model server on loopback that does what a test's script tells it to."""

import contextlib
import json
import socket
import struct
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from batchrun.llm import health
from tests.support import wire
from tests.support.wire import Say


@dataclass
class Raw:
    """A reply given byte for byte. A body that is not bytes is sent as JSON."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Unfinished:
    """A reply without its end marker. `then` is "end", "reset", "stall" or an error frame."""

    say: Say
    then: object = "end"


@dataclass
class Chunks:
    """A body sent piece by piece, `pause` seconds apart, until the client hangs up."""

    pieces: object
    content_type: str = "text/event-stream"
    pause: float = 0
    then: str = "end"  # or "reset"


RESET, STALL = "reset", "stall"


@dataclass
class Request:
    path: str
    headers: dict
    data: bytes
    at: float
    tries: int = 0  # how often this step of this prompt has been asked, this time included

    def __post_init__(self):
        self.body = json.loads(self.data)
        given = self.body.get("messages") or self.body["input"]
        self.messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self.prompt = next(m["content"] for m in self.messages if m.get("role") == "user")
        self.results = []
        for message in self.messages:
            if message.get("role") == "tool" or message.get("type") == "function_call_output":
                self.results.append(message.get("content", message.get("output")))
            elif isinstance(message.get("content"), list):
                blocks = message["content"]
                self.results += [b["content"] for b in blocks if b["type"] == "tool_result"]


def steps(*actions):
    """A script that takes one action for each tool result so far, and repeats the last."""
    return lambda request: actions[min(len(request.results), len(actions) - 1)]


def tries(*actions):
    """A script that takes one action for each try of a request, and repeats the last."""
    return lambda request: actions[min(request.tries, len(actions)) - 1]


class Server:
    def __init__(self, tls=None):
        self.script = lambda request: Say(f"echo: {request.prompt}")
        self.listing = Raw(body={"data": [{"id": "m"}], "models": [{"name": "m:latest"}]})
        self.shown = Raw(body={"capabilities": ["completion", "vision"]})
        self.requests = []
        # Apart, since whether a run needs one depends on the order in which replies reach it.
        self.controls = []
        self.in_flight = self.peak = self.port = 0
        self.mutex = threading.Lock()
        self.tries = Counter()
        self.connections = []
        self._tls = tls
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def prompts(self):
        return [request.prompt for request in self.requests]

    def act_on(self, request):
        try:
            return self.script(request)
        except (LookupError, ValueError, AttributeError):
            if request.prompt != health.PROMPT:
                raise
            return Say("OK")  # the script knows only its own jobs' prompts

    def start(self):
        self.stopped = threading.Event()
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.owner, self.port = self, self._http.server_address[1]
        if self._tls:
            self._http.socket = self._tls.wrap_socket(self._http.socket, server_side=True)
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def setup(self):
        super().setup()
        self.owner = self.server.owner
        self.owner.connections.append(self.connection)

    def do_GET(self):
        self._send_raw(self.owner.listing)

    def do_POST(self):
        owner = self.owner
        data = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/api/show":
            return self._send_raw(owner.shown)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, data, time.monotonic())
        with owner.mutex:
            key = str(request.prompt), len(request.messages)
            owner.tries[key] += 1
            request.tries = owner.tries[key]
            (owner.controls if request.prompt == health.PROMPT else owner.requests).append(request)
            owner.in_flight += 1
            owner.peak = max(owner.peak, owner.in_flight)
        try:
            action = owner.act_on(request)
            owner.stopped.wait(getattr(action, "delay", 0))
        finally:
            with owner.mutex:
                owner.in_flight -= 1
        if isinstance(action, Raw):
            self._send_raw(action)
        elif isinstance(action, Chunks):
            self._send_chunks(action)
        elif isinstance(action, str):
            self._break_off(action)
        else:
            self._send_reply(action, request.body.get("stream"))
        return None

    def _send_raw(self, raw):
        body = raw.body if isinstance(raw.body, bytes) else json.dumps(raw.body).encode()
        self.send_response(raw.status)
        headers = {"content-type": "application/json", "content-length": len(body), **raw.headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _send_chunks(self, action):
        self.send_response(200)
        self.send_header("content-type", action.content_type)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in action.pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            if self.owner.stopped.wait(action.pause):
                return None
        return self._break_off(RESET) if action.then == RESET else self.wfile.write(b"0\r\n\r\n")

    def _send_reply(self, action, is_streamed):
        is_whole = isinstance(action, Say)
        frames, whole = wire.BY_PATH[self.path](action if is_whole else action.say)
        if not is_streamed:
            body = json.dumps(whole).encode()
            return self._send_raw(Raw(body=body if is_whole else body[:-9]))
        ending = "end" if is_whole else action.then
        frames = frames if is_whole else frames[:-1] + [ending] * isinstance(ending, dict)
        self.send_response(200)
        kind = "application/x-ndjson" if self.path == "/api/chat" else "text/event-stream"
        self.send_header("content-type", kind)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        chunks = [wire.frame_bytes(self.path, frame) for frame in frames]
        chunks += [b"data: [DONE]\n\n"] * (self.path == "/v1/chat/completions")
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        if ending in (RESET, STALL):
            return self._break_off(ending)
        return self.wfile.write(b"0\r\n\r\n")

    def _break_off(self, how):
        if how == STALL:
            self.owner.stopped.wait(60)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
