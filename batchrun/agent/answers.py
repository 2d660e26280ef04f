"""Judging a final answer: is it one, does it meet the schema, does it hold what was expected."""

import functools
import json
import re
from typing import Any

from batchrun.core import jsontext
from batchrun.core.job import Job
from batchrun.core.messages import Reply
from batchrun.core.outcome import Outcome
from batchrun.core.result import Reason

_CALL_AS_TEXT = re.compile(r'"(?:name|tool|function)"\s{0,20}:\s{0,20}"([\w-]{1,64})"')


def system_prompt(job: Job) -> str | None:
    """The job's own, and the schema: constrained output alone does not tell a model its fields."""
    if job.schema is None or job.batch_line:
        return job.system
    schema = jsontext.as_text(job.schema)
    # The schema does not come last, or a small model answers with a copy of it.
    rule = (
        f"Your final answer must be valid under this JSON Schema: {schema}\n"
        "Reply with the JSON data alone. Do not repeat the schema."
    )
    return f"{job.system}\n\n{rule}" if job.system else rule


def correction(miss: str) -> str:
    return f"That answer does not meet the schema: {miss}. Reply with only the corrected JSON."


def accept(reply: Reply, job: Job, outcome: Outcome) -> str | None:
    """Settle *outcome* with a final reply, or return how the reply misses the schema."""
    text = reply.text
    if not text.strip():
        cause = "only thought" if reply.thinking else "said nothing"
        outcome.fail(Reason.EMPTY_ANSWER, f"The model {cause}. Reword the job, or change --think.")
        return None
    if job.tools and (name := _call_in(text, job)):
        outcome.warn(
            f"The answer holds a call to {name} written as text, which was not run. "
            "The model or its template may not support tools."
        )
    if job.schema is None:
        return None
    try:
        data = _parse(text)
    except ValueError as exc:
        return f"it is not JSON ({exc})"
    if miss := _first_miss(job.schema, data):
        return miss
    outcome.data = data
    return None


def _call_in(text: str, job: Job) -> str | None:
    if '"arguments"' in text or '"parameters"' in text:
        return next((name for name in _CALL_AS_TEXT.findall(text) if name in job.tools), None)
    return None


def _parse(text: str) -> Any:
    try:
        return jsontext.parse(text)
    except ValueError:
        blocks = re.split(r"^[ \t]*```", text, flags=re.MULTILINE)
        blocks = blocks if len(blocks) > 2 else text.split("```")
        if len(blocks) < 3:
            raise
        return jsontext.parse(re.sub(r"(?i)^json", "", blocks[1:-1:2][-1]))


def _first_miss(schema: dict[str, Any], data: Any) -> str | None:
    from jsonschema.exceptions import best_match

    error = best_match(_validator(jsontext.encode(schema)).iter_errors(data))
    return error and f"at {error.json_path}, {jsontext.shorten(error.message)}"


@functools.lru_cache(maxsize=64)
def _validator(text: bytes) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(text)
    # An empty registry is what keeps a remote $ref from being fetched.
    return validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())
