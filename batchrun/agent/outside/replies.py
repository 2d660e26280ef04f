"""A whole reply as an outside agent gets it: in the server's own frames, or else built as chat."""

import json
import secrets
import time
from typing import Any

from batchrun.core import jsontext
from batchrun.core.job import BatchLine
from batchrun.core.messages import Finish, Json, Reply

JSON, EVENTS = "application/json", "text/event-stream"
_FINISHES = {Finish.LENGTH: "length", Finish.OVERFLOW: "length", Finish.REFUSED: "content_filter"}


def write(line: BatchLine, reply: Reply, model: str) -> tuple[str, bytes]:
    """The content type and the body."""
    frames, wants_stream = list(reply.frames), bool(line.body.get("stream"))
    if line.protocol == "chat" and (not frames or _is_stream(frames) != wants_stream):
        frames = list(map(jsontext.encode, _as_chat(reply, model, wants_stream)))
    if not _is_stream(frames):
        return JSON, frames[0]
    if line.protocol != "chat":
        return EVENTS, b"".join(_event(frame, _parsed(frame).get("type")) for frame in frames)
    match line.body:
        case {"stream_options": {"include_usage": True}}:
            pass
        case _:  # such a client may take each chunk's first choice unchecked
            frames = [f for f in frames if b'"usage"' not in f or _parsed(f).get("choices")]
    return EVENTS, b"".join(map(_event, [*frames, b"[DONE]"]))


def error(message: str, kind: str) -> bytes:
    """In a shape that the clients of all three protocols read."""
    fields = {"type": kind, "code": kind, "message": f"batchrun: {message}"}
    return jsontext.encode({"type": "error", "error": fields})


def _parsed(frame: bytes) -> Any:
    return json.loads(frame.decode(errors="replace"))


def _is_stream(frames: list[bytes]) -> bool:
    match len(frames) > 1 or _parsed(frames[0]):
        case True | {"choices": [{"delta": _}, *_]} | {"response": _}:
            return True
    return False


def _event(frame: bytes, name: object = None) -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + frame.strip().replace(b"\n", b"\ndata: ") + b"\n\n"


def _as_chat(reply: Reply, model: str, is_stream: bool) -> list[Json]:
    message: Json = {"role": "assistant", "content": reply.text}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    for index, call in enumerate(reply.tool_calls):
        arguments = call.unparsed or jsontext.as_text(call.arguments)
        function = {"name": call.name, "arguments": arguments}
        made = {"id": call.id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append({"index": index, **made} if is_stream else made)
    finish = _FINISHES.get(reply.finish, "tool_calls" if reply.tool_calls else "stop")
    usage = {
        "prompt_tokens": reply.usage.input_tokens or 0,
        "completion_tokens": reply.usage.output_tokens or 0,
        "total_tokens": reply.usage.tokens,
    }
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    if not is_stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return [{**head, "object": "chat.completion", "choices": [choice], "usage": usage}]
    head["object"] = "chat.completion.chunk"
    return [
        {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {**head, "choices": [], "usage": usage},
    ]
