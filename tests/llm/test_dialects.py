"""What servers really send: thinking, tool calls, endings and usage in their many forms."""

import json

import pytest

from tests.support import wire
from tests.support.helpers import column, read_lines
from tests.support.server import Raw, steps
from tests.support.wire import Say

MODELS = ["openai:m", "openai-responses:m", "anthropic:m", "ollama:m"]
A, B, READ = '{"path": "a"}', '{"path": "b"}', "read_file"


def events(*frames):
    body = b"".join(wire.frame_bytes("", frame) for frame in frames)
    return Raw(body=body, headers={"content-type": "text/event-stream"})


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def piece(arguments, name=None, **labels):
    return chunk(tool_calls=[{**labels, "function": {"name": name, "arguments": arguments}}])


def response(*output, **fields):
    return {"type": "response.completed", "response": {"output": output, **fields}}


def message(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


@pytest.fixture
def each(run, server):
    """One run with a job for each named reply. After tool calls, the answer is their results."""

    def run_each(replies, settings=None, **fields):
        server.script = lambda r: Say("+".join(r.results)) if r.results else replies[r.prompt]
        jobs = [{"id": name, "prompt": name, **fields} for name in replies]
        return {row["id"]: row for row in run(jobs, **{"retries": 0, **(settings or {})}).results()}

    return run_each


def only(rows, name):
    return {key: row[name] for key, row in rows.items()}


THOUGHT_FIRST = [
    "<think>Maybe Lima.</think>Quito",
    "\n<think>\nMaybe Lima.\n</think>\n\nQuito",
    "Maybe Lima.</think>Quito",
    "Maybe Lima\n</think>\n\nQuito",
    "Maybe Lima </think> Quito",
    'Is it "Lima? ```\n</think>\nQuito',
    "<think>Lima, and `</think>` ends this.</think>Quito",
    '<think>Lima, 5" off</think>Quito<think>"Yes."</think>',
    "<think>Lima?</think>Or Lima.</think>Quito",
    "<think>Lima?</think>\n<think>Lima!</think>Quito",
    "Quito<think>Or Lima?</think>",
    "<thinking>Lima</thinking>\nQuito",
    "<thought>Lima</thought>Quito",
    "<seed:think>Lima</seed:think>Quito",
    "[THINK]Lima[/THINK]Quito",
    "◁think▷Lima◁/think▷Quito",
    "<|channel>thought\nLima<channel|>Quito",
    "<|START_THINKING|>Lima<|END_THINKING|><|START_RESPONSE|>Quito<|END_RESPONSE|>",
    "<|channel|>analysis<|message|>Lima<|end|><|start|>assistant<|channel|>final<|message|>Quito",
    "Lima<|end|><|start|>assistant<|channel|>final<|message|>Quito<|return|>",
    "analysisMaybe Lima.assistantfinalQuito",
]
ONLY_THOUGHT = [
    "<think>Maybe Lima.",
    "<think>Maybe Lima.</think>\n",
    "Lima\n<think>or not",
    "Maybe Lima.\n</think>",
    "<|channel|>analysis<|message|>Lima",
    "<|channel|>commentary to=functions.read_file <|constrain|>json<|message|>{}<|call|>",
]
MENTIONS = [
    "Models wrap it in <think> and </think> tags.",
    "They write <think>this</think> first.",
    "Close it with </think> at the end.",
    "The closing tag is </think>.",
    "`</think>` ends it, and `<think>` begins it.",
    "Split on \"</think>\" or on '</think>'.",
    "Like so:\n```\n<think>\nhm\n</think>\n```\nDone.",
    '{"text": "a\\"</think>b"}',
    "Harmony has `<|channel|>final<|message|>` in it.",
    "An essay.\n<reasoning>Mine.</reasoning>",
]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_thinking_in_the_text_is_never_the_answer(run, server, model, stream):
    texts = [*THOUGHT_FIRST, *ONLY_THOUGHT, *MENTIONS]
    server.script = lambda request: Say(texts[int(request.prompt)])
    jobs = [{"prompt": str(n), "expect": "Lima"} for n in range(len(texts))]
    done = run(jobs, model=model, stream=stream)
    rows = dict(zip(texts, done.results(), strict=True))
    assert only(rows, "output") == {
        **dict.fromkeys(THOUGHT_FIRST, "Quito"),
        **dict.fromkeys(ONLY_THOUGHT),
        **{text: text for text in MENTIONS},
    }
    assert {rows[text]["reason"] for text in ONLY_THOUGHT} == {"empty_answer"}
    assert not any(column(rows.values(), "passed"))
    for text in THOUGHT_FIRST:
        assert "Lima" in read_lines(done.path / rows[text]["trace"])[-2]["thinking"]


def test_a_tag_that_the_job_names_may_open_the_answer(each):
    texts = {
        "Use <reasoning> tags": "<reasoning>So.</reasoning> 4",
        "What is <think>?": "<think> is a tag.",
        "And <think>?": "<think>\nHm.\n</think>\nA tag.",
    }
    rows = each({prompt: Say(text) for prompt, text in texts.items()})
    assert only(rows, "output") == texts | {"And <think>?": "A tag."}


def test_thinking_in_pieces_and_parts(each):
    mistral = {"type": "thinking", "thinking": [{"type": "text", "text": "Lima"}]}
    texts = ("<thi", "nk>Maybe Lima.</think>", "Quito")
    whole = {"choices": [{"delta": {}, "message": {"content": "Quito"}, "finish_reason": "stop"}]}
    replies = {
        "split": events(*(chunk(content=text) for text in texts), chunk("stop")),
        "parts": events(chunk("stop", content=[mistral, {"type": "text", "text": "Quito"}])),
        "typed": events(
            chunk(content=[{"type": "reasoning", "text": "Lima"}]), chunk("stop", content="Quito")
        ),
        "said again": events(chunk(content="Quito"), whole),
    }
    assert only(each(replies), "output") == dict.fromkeys(replies, "Quito")


def test_commentary_is_not_the_answer(each):
    aside = message("Lima?", phase="commentary")
    opened = {"type": "response.output_item.added", "item": {**aside, "content": []}}
    delta = {"type": "response.output_text.delta", "delta": "Lima?"}
    replies = {
        "both": events(opened, delta, response(aside, message("Quito", phase="final_answer"))),
        "alone": events(opened, delta, response(aside)),
        "in deltas": events(opened, delta, response()),
    }
    rows = each(replies, model="openai-responses:m").values()
    assert column(rows, "output") == ["Quito", None, None]
    assert column(rows, "reason") == [None, "empty_answer", "empty_answer"]


THIRDS = (A[:4], A[4:9], A[9:])
ONE_CALL = {
    "new ids": [piece(t, None if n else READ, id=f"c{n}", index=0) for n, t in enumerate(THIRDS)],
    "new ids and the name": [piece(t, READ, id=f"c{n}") for n, t in enumerate(["", *THIRDS, ""])],
    "new indexes": [piece(t, None if n else READ, index=n) for n, t in enumerate(THIRDS)],
    "the name each time": [piece(t, READ, id="c", index=0) for t in ("", *THIRDS, "")],
    "the name in pieces": [piece("", "read_", index=0), piece("", "file", index=0), piece(A)],
    "the name last": [piece(A, id="c", index=0), piece("", READ, index=0)],
    "whole once more": [piece("", READ, id="c"), *map(piece, THIRDS), piece(A)],
    "whole with its labels": [piece("", READ, id="c"), *map(piece, THIRDS), piece(A, READ, id="c")],
    "whole under a new id": [piece("", READ, id="c"), *map(piece, THIRDS), piece(A, READ, id="d")],
    "growing": [piece(A[:n], READ, id="c") for n in (4, 9, 99)],
    "empty first": [piece("{}", READ, id="c"), piece(A)],
    "empty first, labelled": [piece("{}", READ, id="c"), piece(A, READ, id="c")],
    "empty last": [piece(A, READ, id="c"), piece("{}")],
    "sent twice": [piece(A, READ, id="c", index=0), piece(A, READ, id="c", index=1)],
    "encoded twice": [piece(json.dumps(A), READ)],
    "fenced": [piece(f"```json\n{A}\n```", READ)],
    "in a list": [piece(f"[{A}]", READ)],
    "wrapped": [piece(json.dumps({"arguments": A}), READ)],
    "wrapped with its name": [piece(f'{{"name": "{READ}", "parameters": {A}}}', READ)],
    "prefixed": [piece(A, f"functions.{READ}<|channel|>commentary")],
    "legacy": [chunk(function_call={"name": READ}), chunk(function_call={"arguments": A})],
}
TWO_CALLS = {
    "one id": [piece(A, READ, id="c", index=0), piece(B, READ, id="c", index=1)],
    "one id and index": [piece(A, READ, id="c", index=0), piece(B, READ, id="c", index=0)],
    "name, then arguments": [piece("", READ), piece(A), piece("", READ), piece(B)],
    "new ids for two": [
        piece(text, READ, id=f"c{n}", index=n // 3)
        for n, text in enumerate([*THIRDS, B[:4], B[4:]])
    ],
}


def test_calls_however_they_are_cut_labelled_doubled_or_wrapped(each, server):
    replies = {k: events(*v, chunk("tool_calls")) for k, v in (ONE_CALL | TWO_CALLS).items()}
    rows = each(replies, files={"a": "A", "b": "B"})
    assert only(rows, "output") == dict.fromkeys(ONE_CALL, "A") | dict.fromkeys(TWO_CALLS, "A+B")
    for request in (r for r in server.requests if r.results):
        assert len(set(column(request.messages[1]["tool_calls"], "id"))) == len(request.results)


def test_arguments_that_disagree_are_not_guessed_at(each):
    rows = each({"x": events(piece(A + B, READ), chunk("stop"))}, files={"a": "A", "b": "B"})
    assert "JSON" in rows["x"]["output"]


@pytest.mark.parametrize("model", MODELS)
def test_doubled_arguments_run_under_any_protocol(each, model):
    replies = {"twice": Say(calls=[(READ, A + A)]), "encoded": Say(calls=[(READ, json.dumps(A))])}
    assert only(each(replies, model=model, files={"a": "A"}), "output") == dict.fromkeys(
        replies, "A"
    )


def test_a_call_that_responses_gives_only_in_deltas(each):
    item = {"type": "function_call", "id": "i", "call_id": "c", "name": READ, "arguments": ""}
    reply = events(
        {"type": "response.output_item.added", "item": item},
        {"type": "response.function_call_arguments.delta", "item_id": "i", "delta": A},
        response(message("Let me look.")),
    )
    assert each({"x": reply}, model="openai-responses:m", files={"a": "A"})["x"]["output"] == "A"


def test_calls_written_into_the_text_are_noticed(each):
    written = [
        f"<function={READ}><parameter=path>a</parameter></function>",
        f'<tool_call>{{"name": "{READ}", "arguments": {A}}}</tool_call>',
        f"<tool_call>{READ}\n<arg_key>path</arg_key>",
        f"[TOOL_CALLS]{READ}[ARGS]{A}",
        f'<invoke name="{READ}">',
        f"<|tool_call_begin|>functions.{READ}:0",
        f"<|tool_call>call:{READ}{{path:a}}",
        f"```tool_code\nprint(default_api.{READ}(path='a'))```",
    ]
    plain = [f"I used {READ}.", "<function=other>"]
    errors = only(each({text: Say(text) for text in written + plain}, max_steps=1), "error")
    assert [text for text in errors if f"{READ} written as text" in str(errors[text])] == written


def test_reasoning_details_go_back_merged(one, server):
    def detail(kind, index, **fields):
        return {"type": f"reasoning.{kind}", "index": index, **fields}

    sealed = [detail("encrypted", 1, data="x"), detail("encrypted", 1, data="y")]
    sent = [
        detail("text", 0, text="Let", signature=""),
        detail("text", 0, text=" me."),
        detail("text", 0, signature="s"),
        detail("summary", 1, summary="In "),
        detail("summary", 1, summary="short."),
        *sealed,
    ]
    frames = [chunk(reasoning_details=[one]) for one in sent]
    server.script = steps(events(*frames, piece("", "list_files"), chunk("stop")), Say("done"))
    one()
    assert server.requests[1].messages[1]["reasoning_details"] == [
        detail("text", 0, text="Let me.", signature="s"),
        detail("summary", 1, summary="In short."),
        *sealed,
    ]


def test_the_vendors_own_ending_counts_behind_openrouters(each):
    def ended(native):
        choice = {"delta": {"content": "a"}, "finish_reason": "stop"}
        return events({"choices": [{**choice, "native_finish_reason": native}]})

    rows = each({word: ended(word) for word in ("STOP", "novel", "MAX_TOKENS")})
    assert column(rows.values(), "reason") == [None, None, "truncated"]


def test_the_cap_in_params_is_the_cap(each):
    thought = {"output_tokens": 32_000, "output_tokens_details": {"reasoning_tokens": 32_000}}
    replies = {
        "below": Say("fine", tokens=(10, 9000)),
        "at": Say("so far", tokens=(10, 32_000)),
        "thought": events(response(usage=thought)),
    }
    rows = each(replies, model="openai-responses:m", params={"max_output_tokens": 32_000})
    assert column(rows.values(), "reason") == [None, "truncated", "truncated"]
    assert "cut at 32000 tokens. Raise params.max_output_tokens" in rows["at"]["error"]
    assert "Thinking used up" in rows["thought"]["error"]


@pytest.mark.parametrize("model", MODELS)
def test_thinking_that_used_up_the_cap_is_named(one, server, model):
    server.script = steps(Say("<think>Hm", is_cut=True))
    assert "Thinking used up the cap of 5" in one(model=model, max_tokens=5)["error"]


def test_usage_and_cost_wherever_they_are(each):
    def reporting(*reports):
        return events(chunk("stop", content="fine"), *reports)

    counts = {"prompt_tokens": 100, "completion_tokens": 10}
    upstream = {**counts, "cost_details": {"upstream_inference_cost": 0.25}}
    cached = {**counts, "cache_read_input_tokens": 900, "total_tokens": 1010}
    cases = {
        "gemini": ({"usage": {**counts, "total_tokens": 5110}}, 100, 5010, 5110e-6),
        "cache apart": ({"usage": cached}, 1000, 10, 1010e-6),
        "byok": ({"usage": {**upstream, "cost": 0, "is_byok": True}}, 100, 10, 0.25),
        "byok fee": ({"usage": {**upstream, "cost": 0.01, "is_byok": True}}, 100, 10, 0.26),
        "not byok": ({"usage": {**upstream, "cost": 0.25}}, 100, 10, 0.25),
        "groq": ({"x_groq": {"usage": counts}}, 100, 10, 110e-6),
        "moonshot": ({"choices": [{"usage": counts}]}, 100, 10, 110e-6),
        "llama": ({"timings": {"prompt_n": 60, "cache_n": 40, "predicted_n": 10}}, 100, 10, 110e-6),
        "xai": ({"usage": {**counts, "cost_in_usd_ticks": 5 * 10**9}}, 100, 10, 0.5),
        "perplexity": ({"usage": {**counts, "cost": {"total_cost": 0.5}}}, 100, 10, 0.5),
        "deepinfra": ({"usage": {**counts, "estimated_cost": 0.5}}, 100, 10, 0.5),
    }
    zeros = {"usage": dict.fromkeys(counts, 0)}
    rows = each({name: reporting(case[0], zeros) for name, case in cases.items()}, {"price": "1,1"})
    found = {k: (r["input_tokens"], r["output_tokens"], r["cost_usd"]) for k, r in rows.items()}
    assert found == {name: case[1:] for name, case in cases.items()}


def test_service_tiers_and_cache_writes_are_priced(each):
    def costs(model, reply):
        replies = {tier: events(reply(tier)) for tier in ("default", "flex", "priority")}
        return column(each(replies, {"model": model}).values(), "cost_usd")

    def over_chat(tier):
        return {
            **chunk("stop", content="a"),
            "usage": {"prompt_tokens": 10**5},
            "service_tier": tier,
        }

    def over_responses(tier, **details):
        usage = {"input_tokens": 10**5, "input_tokens_details": details}
        return response(message("a"), usage=usage, service_tier=tier)

    # $1.25 for a million tokens in. Flex is half of that, and priority twice.
    assert costs("openai-chat:gpt-5", over_chat) == [0.125, 0.0625, 0.25]
    assert costs("openai-responses:gpt-5", over_responses) == [0.125, 0.0625, 0.25]
    # $1 for a million, and a quarter more to write them to the cache.
    model = "openai-responses:claude-haiku-4-5"
    assert costs(model, lambda tier: over_responses(tier, cache_write_tokens=10**5))[0] == 0.125


@pytest.mark.parametrize("line", [b'error: {"message": "boom"}', b'{"error": {"message": "boom"}}'])
def test_an_error_outside_a_stream_s_data_is_heard(each, line):
    start, end = events(chunk(content="half")), events(chunk("stop"))
    row = each({"a": Raw(body=start.body + line + b"\n\n" + end.body, headers=end.headers)})["a"]
    assert (row["reason"], "boom" in row["error"]) == ("server_error", True)


def test_a_message_that_begins_again_is_not_joined_to_its_first_part(each):
    frames, _ = wire.anthropic(Say("whole"))
    replies = {"early": events(frames[0], *frames), "late": events(*frames[:-3], *frames)}
    rows = each(replies, model="anthropic:m")
    assert (rows["early"]["output"], rows["late"]["reason"]) == ("whole", "server_error")


def test_an_imitator_of_ollama_with_no_counts_has_none(each):
    row = each({"a": Raw(body={"message": {"content": "a"}, "done": True})}, model="ollama:m")["a"]
    assert (row["status"], row["input_tokens"], row["output_tokens"]) == ("ok", None, None)
