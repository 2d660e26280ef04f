"""A reply, written the way each protocol writes it."""

import json
from dataclasses import dataclass, field


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    thinking: str = ""
    is_cut: bool = False  # by the token cap
    tokens: tuple = (10, 5)
    cached: int = 0
    delay: float = 0


def call(name, **arguments):
    return Say(calls=[(name, arguments)])


def _text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def ollama(say):
    calls = [
        {"id": f"c{n}", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    end = {
        "done": True,
        "done_reason": "length" if say.is_cut else "stop",
        "prompt_eval_count": say.tokens[0],
        "eval_count": say.tokens[1],
        "prompt_eval_cached_count": say.cached,
    }
    parts = [{"thinking": say.thinking}, *({"content": h} for h in _halves(say.text))]
    frames = [{"message": part, "done": False} for part in [*parts, {"tool_calls": calls}]]
    whole = {"content": say.text, "thinking": say.thinking, "tool_calls": calls}
    return [*frames, {"message": {}, **end}], {"message": whole, **end}


def chat(say):
    calls = [
        {"index": n, "id": f"c{n}", "function": {"name": name, "arguments": _text(arguments)}}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    finish = "length" if say.is_cut else "stop"  # also with calls, as some servers have it
    usage = {
        "prompt_tokens": say.tokens[0],
        "completion_tokens": say.tokens[1],
        "prompt_tokens_details": {"cached_tokens": say.cached},
    }
    thought = {"reasoning_content": say.thinking} if say.thinking else {}
    deltas = [thought, *({"content": half} for half in _halves(say.text)), {"tool_calls": calls}]
    frames = [{"choices": [{"delta": delta}]} for delta in deltas]
    frames.append({"choices": [{"delta": {}, "finish_reason": finish}], "usage": usage})
    message = {"content": say.text, "tool_calls": calls, **thought}
    return frames, {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}


def anthropic(say):
    blocks, frames = [], []

    def add(block, start, deltas):
        index = len(blocks)
        blocks.append(block)
        frames.append({"type": "content_block_start", "index": index, "content_block": start})
        frames.extend({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)

    if say.thinking:
        deltas = [
            {"type": "thinking_delta", "thinking": say.thinking},
            {"type": "signature_delta", "signature": "signed"},
        ]
        block = {"type": "thinking", "thinking": say.thinking, "signature": "signed"}
        add(block, {"type": "thinking", "thinking": ""}, deltas)
    deltas = [{"type": "text_delta", "text": half} for half in _halves(say.text)]
    add({"type": "text", "text": say.text}, {"type": "text", "text": ""}, deltas)
    for n, (name, arguments) in enumerate(say.calls):
        start = {"type": "tool_use", "id": f"c{n}", "name": name, "input": {}}
        deltas = [
            {"type": "input_json_delta", "partial_json": h} for h in _halves(_text(arguments))
        ]
        add({**start, "input": arguments}, start, deltas)
    stop = {"stop_reason": "max_tokens" if say.is_cut else "end_turn"}
    used = {"input_tokens": say.tokens[0] - say.cached, "cache_read_input_tokens": say.cached}
    written = {"output_tokens": say.tokens[1]}
    return [
        {
            "type": "message_start",
            "message": {"content": [], "usage": {**used, "output_tokens": 1}},
        },
        *frames,
        {"type": "message_delta", "delta": stop, "usage": written},
        {"type": "message_stop"},
    ], {"type": "message", "content": blocks, **stop, "usage": used | written}


def responses(say):
    items = []
    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}]
        items.append({"type": "reasoning", "summary": summary, "encrypted_content": "signed"})
    if say.text:
        content = [{"type": "output_text", "text": say.text}]
        items.append({"type": "message", "role": "assistant", "content": content})
    for n, (name, arguments) in enumerate(say.calls):
        fields = {"call_id": f"c{n}", "name": name, "arguments": _text(arguments)}
        items.append({"type": "function_call", **fields})
    whole = {
        "status": "incomplete" if say.is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if say.is_cut else None,
        "error": None,
        "output": items,
        "usage": {
            "input_tokens": say.tokens[0],
            "output_tokens": say.tokens[1],
            "input_tokens_details": {"cached_tokens": say.cached},
        },
    }
    frames = [{"type": "response.output_text.delta", "delta": h} for h in _halves(say.text)]
    frames += [{"type": "response.output_item.done", "item": item} for item in items]
    return [*frames, {"type": f"response.{whole['status']}", "response": whole}], whole


BY_PATH = {
    "/api/chat": ollama,
    "/v1/chat/completions": chat,
    "/v1/messages": anthropic,
    "/v1/responses": responses,
}


def frame_bytes(path, frame):
    text = json.dumps(frame)
    return (f"{text}\n" if path == "/api/chat" else f"data: {text}\n\n").encode()
