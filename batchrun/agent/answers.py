"""Judging a final answer: is it one, and does it meet the schema."""

import re
from typing import NamedTuple

from batchrun.core import answer_json, jsontext
from batchrun.core.job import Query
from batchrun.core.matcher import Matcher
from batchrun.core.messages import Json, Reply
from batchrun.core.result import Outcome, Reason
from batchrun.core.threads import LONG_CHARS

_CALL_AS_TEXT = re.compile(r'"(?:name|tool|function)"\s{0,20}:\s{0,20}"([\w-]{1,64})"')
# How the templates of Qwen, Llama, Mistral, Kimi, DeepSeek, GLM, Gemma and others begin a call.
_CALL_IN_MARKUP = re.compile(
    r"(?:<function=|<function name=|invoke name=|\bto=|tool▁sep｜>|tool▁call▁begin｜>|"  # noqa: RUF001
    r"\[TOOL_CALLS\]|<\|?(?:tool_call|tool_call_begin|tool_call_start|python_tag)\|?>|```tool_code)"
    r"[\s\[\"']{0,20}(?:print\()?(?:functions\.|default_api\.|call:)?([\w-]{1,64})"
)
# An answer may also quote a call, and then it begins with words.
_IS_ONLY_A_CALL = re.compile(r"\s*(```tool_code|(```\w*\s*)?([\[{<]|to=))")


def system_prompt(query: Query) -> str | None:
    return (
        query.system if query.follow_ups or query.batch_line else _with_schema(query.system, query)
    )


def follow_ups(query: Query) -> list[str]:
    """As they are sent. In the system prompt, the schema would shape the earlier answers too."""
    return [
        *query.follow_ups[:-1],
        *(_with_schema(last, query) or last for last in query.follow_ups[-1:]),
    ]


def _with_schema(text: str | None, query: Query) -> str | None:
    """Constrained output alone does not tell a model its fields."""
    if query.schema is None:
        return text
    schema = jsontext.as_text(query.schema)
    # The schema does not come last, or a small model answers with a copy of it.
    rule = (
        f"Your final answer must be valid under this JSON Schema: {schema}\n"
        "Reply with the JSON data alone. Do not repeat the schema."
    )
    return f"{text}\n\n{rule}" if text else rule


class Miss(NamedTuple):
    """Why a reply is no answer yet."""

    correction: str  # for the model
    cause: str  # for the row, once corrections are used up
    fix: str


def _of_the_schema(how: str) -> Miss:
    return Miss(
        f"That answer does not meet the schema: {how}. Reply with only the corrected JSON.",
        f"The answer does not meet the schema: {how}.",
        "Simplify it, or the task.",
    )


async def accept(
    reply: Reply, query: Query, schema: Json | None, outcome: Outcome, matcher: Matcher
) -> Miss | None:
    """Settle *outcome* with a turn's last reply, or return how the reply misses."""
    text = reply.text
    if not text.strip():
        cause = "only thought" if reply.thinking else "said nothing"
        outcome.fail(Reason.EMPTY_ANSWER, f"The model {cause}. Reword the job, or change --think.")
        return None
    if query.tools and (name := _call_in(query, text)):
        said = f"a call to {name} written as text, which was not run"
        why = "The model or its template may not support tools."
        if schema is None and _IS_ONLY_A_CALL.match(text):
            correction = f"That was {said}. Make it a real tool call, or answer without it."
            return Miss(correction, f"The reply is {said}.", why)
        outcome.warn(f"The answer holds {said}. {why}")
    if schema is None:
        return None
    try:
        data = await answer_json.read(text)
    except ValueError as exc:
        return _of_the_schema(f"it is not JSON ({exc})")
    if miss := await matcher.first_miss(schema, data, text):
        return _of_the_schema(miss)
    outcome.data = data
    return None


def _call_in(query: Query, text: str) -> str | None:
    if len(text) > LONG_CHARS:  # a search holds the interpreter, even from a thread
        text = text[: LONG_CHARS // 2] + text[-LONG_CHARS // 2 :]
    if not any(name in text for name in query.tools):
        return None
    patterns = [_CALL_IN_MARKUP]
    if any(f'"{key}"' in text for key in ("arguments", "parameters", "args", "input")):
        patterns.append(_CALL_AS_TEXT)
    names = (found[1] for pattern in patterns for found in pattern.finditer(text))
    return next((name for name in names if name in query.tools), None)
