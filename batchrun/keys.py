"""What makes two jobs the same work: a key of what is asked, and one of how it is scored.

Changing a job's request key makes every user pay for that job again. So fields that are not
set are left out, which lets new ones be added, and a test pins the rest.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from batchrun.core.job import Job
from batchrun.core.messages import Json
from batchrun.settings.declarations import Shapes, job_fields

_ASKED = ("messages", *job_fields(shapes=Shapes.REQUEST))
RULES = (*job_fields(shapes=Shapes.SCORE), "check_inputs_digest", "judge_model", "scorers")
_OF_THE_CHECK = (
    *(name for name in RULES if name.startswith(("check", "answer_from", "must"))),
    "check_scripts",
)
# Not job.CAP_FIELDS: a name added there must not change any key.
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def with_keys(job: Job) -> Job:
    return replace(job, request_key=of_value(asked(job)), score_key=score_key(job))


def asked(job: Job) -> Json:
    fields = set_fields(job, _ASKED)
    if job.query.tools:
        fields["tools"] = sorted(job.query.tools)
    if job.query.agent:
        fields["agent"] = job.query.agent
    if job.query.answer is not None:
        fields["answer"] = job.query.answer
    if job.environment.inputs:
        fields["inputs"] = job.environment.inputs_digest
    if job.query.attach:
        fields["attach"] = [each.part(each.sha256) for each in job.query.attached]
    if job.environment.from_image:
        fields["from_image"] = job.environment.image_digest
    if task := job.environment.task:
        solution = task.solution_digest and [task.solution_digest, task.solution_variables]
        fields["task"] = [task.workdir, task.variables, task.hosts, solution]
    if job.environment.from_repo:
        fields["from_repo"] = job.environment.commit
    if job.query.batch_line:
        fields["request"] = {k: v for k, v in job.query.batch_line.body.items() if k not in _CAPS}
    return fields


def score_key(job: Job) -> str | None:
    if not job.is_scored:
        return None
    return of_value(set_fields(job, (*RULES, "metadata") if job.rules.read_the_row else RULES))


def check_key(job: Job) -> str:
    """What decides the check's verdict on one answer and workspace."""
    names = (*_OF_THE_CHECK, "metadata") if job.rules.read_the_row else _OF_THE_CHECK
    return of_value(set_fields(job, names))


def fingerprint(request_key: str, score_key: str | None) -> str:
    return of_bytes(f"{request_key}{score_key}".encode()) if score_key else request_key


def of_grants(settings: Mapping[str, Any]) -> str:
    """What commands may reach."""
    names = ("venv", "allow_network", "allow_host", "allow_read")
    return of_value([settings.get(name) or None for name in names])


def of_order(schema: Json) -> str:
    """A request key ignores the order of a schema's fields. A model writes them in that order."""
    return of_bytes(json.dumps(schema).encode())


def set_fields(job: Job, names: tuple[str, ...]) -> Json:
    return {name: value for name, value in job.settings(names).items() if value != ""}


def of_value(value: object) -> str:
    return of_bytes(_canonical(value).encode())


def of_bytes(content: bytes) -> str:
    return f"v1:{hashlib.sha256(content).hexdigest()[:32]}"
