"""Replies recorded from Ollama 0.24.0 and llama.cpp b9222, cut at arbitrary places."""

import itertools

import anyio
import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchrun.core.errors import JobFailed, RunStopped, TransientModelError
from batchrun.core.job import Query
from batchrun.core.messages import Conversation
from batchrun.llm import framing
from batchrun.llm.connection import HttpConnection
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.protocols.registry import PROTOCOLS
from batchrun.llm.request import Request
from batchrun.llm.route import Route
from batchrun.llm.transport import Transport
from tests.support.helpers import FIXTURES, read_lines

CAPTURES = {
    f"{path.stem}:{capture['name']}": capture
    for path in sorted(FIXTURES.glob("captures/*.jsonl"))
    for capture in read_lines(path)
}
BY_PATH = {"chat": "ollama", "completions": "chat", "messages": "anthropic"}
KENYA = ("stop", "The capital of Kenya is Nairobi.", [], 8)
READ = ("stop", "", [("read_file", {"path": "notes.txt"})], 31)
CUT = ("length", "The capital of", [], 3)
PYTHON = "The code provided is a Python function that takes an integer `"
EXPECTED = {
    "text": KENYA,
    "tool": READ,
    "length": CUT,
    "schema": ("stop", '{ "city": "Nairobi" }', [], 10),
    "overflow-silently-cut": ("length", PYTHON, [], 12),
    "unknown-model": "unknown_model",
    "think-unsupported": "unsupported",
    "overflow-refused": "context_overflow",
    "overflow": "context_overflow",
    "tool-result-no-content": "bad_request",
}


def expected(name):
    if name == "llama-cpp:v1-unknown-model":
        return CUT  # with one model loaded, it answers to any name
    case = name.partition(":")[2].removesuffix("-stream")
    return EXPECTED[case.removeprefix("v1-").removeprefix("messages-").removeprefix("responses-")]


def pieces(data, cuts):
    return [data[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), len(data)])]


def replaying(endpoint, capture, chunks):
    async def body():
        for chunk in chunks:
            yield chunk

    def respond(request):
        headers = {"content-type": capture["content_type"]}
        return httpx.Response(capture["status"], headers=headers, content=body())

    class Replayed(Transport):
        def _open(self, keeps_connections):
            return httpx.MockTransport(respond)

    connection = HttpConnection(route := Route(endpoint, {}), 1)
    connection._opened = Replayed(route, 1)
    return connection


async def replay(capture, chunks):
    endpoint = Endpoint("openai", "http://127.0.0.1", "127.0.0.1")
    job = Query(max_tokens=60)
    dialect = PROTOCOLS[BY_PATH.get(capture["path"].rpartition("/")[2], "responses")]
    reader = dialect.reader(Request(job, Conversation(None, [], []), "m", endpoint, True))
    try:
        connection = replaying(endpoint, capture, chunks)
        reply = await connection.send("/", b"", reader)
    except (JobFailed, RunStopped) as error:
        return (getattr(error, "if_shared", None) or error).reason
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.finish, reply.text, calls, reply.usage.output_tokens


@pytest.mark.parametrize("name", CAPTURES)
@settings(max_examples=15)
@given(data=st.data())
def test_a_capture_reads_the_same_however_it_is_split_and_labelled(name, data):
    body = CAPTURES[name]["body"].encode()
    cuts = data.draw(st.just(range(len(body))) | st.lists(st.integers(0, len(body))))
    label = st.sampled_from([CAPTURES[name]["content_type"], "text/event-stream", "text/plain"])
    capture = {**CAPTURES[name], "content_type": data.draw(label)}
    assert anyio.run(replay, capture, pieces(body, cuts)) == expected(name)


@pytest.mark.anyio
@pytest.mark.parametrize("name", [name for name, c in CAPTURES.items() if c["status"] == 200])
async def test_no_start_of_a_capture_passes_for_another_reply(name):
    body, refused = CAPTURES[name]["body"].encode(), 0
    for end in range(0, len(body), 7):
        try:
            assert (await replay(CAPTURES[name], [body[:end]]))[:3] == expected(name)[:3]
        except TransientModelError:
            refused += 1
    assert refused > len(body) / 7 / 2


@given(
    st.lists(st.text("ab\u2028\u0085\x0b\x0c{:", min_size=1).map(lambda s: f"<{s}>".encode())),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.lists(st.integers(0, 200)),
)
def test_events_survive_any_line_ending_comment_and_split(frames, ending, cuts):
    lines = [[b": ping", b"event: x", b"data: " + frame, b"data:2", b""] for frame in frames]
    body = b"".join(line + ending for event in lines for line in event)
    events = framing.Events()
    found = [frame for chunk in pieces(body, cuts) for frame in events.feed(chunk)]
    assert [*found, *events.close()] == [frame + b"\n2" for frame in frames]
