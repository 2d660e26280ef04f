"""The makers' own SDKs read each stream too, and must find in it what batchrun finds."""

import json

import ollama
import pytest

from tests.support import wire
from tests.support.helpers import FIXTURES, read_lines
from tests.support.server import Raw
from tests.support.wire import Say

ASK = {"model": "m", "messages": [{"role": "user", "content": "sdk"}]}
RICH = Say(
    'Línea\u2028 "two" 🙂\n',
    calls=[("read_file", {"path": 'a "b" {é}\\'}), ("list_files", {})],
    thinking="Hm.",
    tokens=(100, 7),
    cached=40,
)


def by_chat(url):
    import openai

    client = openai.DefaultHttpxClient(trust_env=False)
    with (
        openai.OpenAI(base_url=url, api_key="k", http_client=client) as sdk,
        sdk.chat.completions.stream(**ASK) as stream,
    ):
        list(stream)
        whole = stream.current_completion_snapshot
    said = whole.choices[0].message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in said.tool_calls or ()]
    thought = getattr(said, "reasoning_content", None) or getattr(said, "reasoning", None)
    counts = whole.usage.prompt_tokens, whole.usage.completion_tokens
    return said.content or "", thought or "", calls, counts, whole.choices[0].finish_reason


def by_responses(url):
    import openai

    client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="k", http_client=client) as sdk:
        whole = list(sdk.responses.create(model="m", input="sdk", stream=True))[-1].response
    items = whole.output
    calls = [(i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"]
    thought = "".join(part.text for i in items if i.type == "reasoning" for part in i.summary)
    counts = whole.usage.input_tokens, whole.usage.output_tokens
    return whole.output_text, thought, calls, counts, whole.status


def by_anthropic(url):
    import anthropic

    client, root = anthropic.DefaultHttpxClient(trust_env=False), url.removesuffix("/v1")
    with (
        anthropic.Anthropic(base_url=root, api_key="k", http_client=client) as sdk,
        sdk.messages.stream(max_tokens=9, **ASK) as stream,
    ):
        whole = stream.get_final_message()
    text, thought = (
        "".join(getattr(block, kind) for block in whole.content if block.type == kind)
        for kind in ("text", "thinking")
    )
    calls = [(block.name, block.input) for block in whole.content if block.type == "tool_use"]
    used = whole.usage
    cached = (used.cache_read_input_tokens or 0) + (used.cache_creation_input_tokens or 0)
    counts = used.input_tokens + cached, used.output_tokens
    return text, thought, calls, counts, whole.stop_reason


def by_ollama(url):
    sdk = ollama.Client(url.removesuffix("/v1"), trust_env=False)
    with sdk._client:  # older releases offer no other way to close it
        parts = list(sdk.chat(stream=True, **ASK))
    said, last = [part.message for part in parts], parts[-1]
    calls = [(c.function.name, c.function.arguments) for m in said for c in m.tool_calls or ()]
    text, thought = ("".join(m.get(kind) or "" for m in said) for kind in ("content", "thinking"))
    return text, thought, calls, (last.prompt_eval_count, last.eval_count), last.done_reason


SDKS = {
    "/v1/chat/completions": ("openai-chat:m", by_chat),
    "/v1/responses": ("openai-responses:m", by_responses),
    "/v1/messages": ("anthropic:m", by_anthropic),
    "/api/chat": ("ollama:m", by_ollama),
}


def in_full(path, frame):
    """A scripted frame with the fields that only the SDKs insist on."""
    if path == "/api/chat":
        return wire.frame_bytes(
            path, {**frame, "message": {"role": "assistant", **frame["message"]}}
        )
    if "choices" in frame:
        (choice,) = frame["choices"]
        named = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        return wire.frame_bytes(path, {**frame, **named, "choices": [{"index": 0, **choice}]})
    if frame["type"] == "message_start":
        frame["message"] |= {"id": "m", "role": "assistant", "content": []}
    return f"event: {frame['type']}\n".encode() + wire.frame_bytes(path, frame)


STREAMS = {
    f"{file.stem}:{capture['name']}": (capture["path"], capture["body"].encode())
    for file in sorted(FIXTURES.glob("captures/*.jsonl"))
    for capture in read_lines(file)
    if capture["status"] == 200 and capture["name"].endswith("-stream")
} | {
    f"scripted:{path}": (path, b"".join(in_full(path, frame) for frame in write(RICH)[0]))
    for path, write in wire.BY_PATH.items()
}


@pytest.mark.parametrize("path", SDKS)
def test_the_sdk_reads_each_stream_as_we_do(run, server, path):
    bodies = {name: body for name, (its_path, body) in STREAMS.items() if its_path == path}
    assert len(bodies) > 1
    kind = {"content-type": "application/x-ndjson" if path == "/api/chat" else "text/event-stream"}
    model, by_sdk = SDKS[path]
    server.script = lambda request: Raw(body=bodies[request.prompt], headers=kind)
    done = run(list(bodies), model=model, max_steps=1)
    for name, body in bodies.items():
        (ours,) = (event for event in done.trace(name) if event["kind"] == "response")
        calls = [(call["name"], call["arguments"]) for call in ours["tool_calls"]]
        counts = ours["usage"]["input_tokens"], ours["usage"]["output_tokens"]
        server.script = lambda request, body=body: Raw(body=body, headers=kind)
        found = ours["text"], ours["thinking"], calls, counts, ours["finish_reason"]
        assert found == by_sdk(server.url), name
