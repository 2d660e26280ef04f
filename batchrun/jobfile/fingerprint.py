"""What makes two jobs the same work.

Changing any job's fingerprint makes every user pay for that job again. So fields that are not
set are left out, which lets new ones be added, and a golden test pins the rest.
"""

import hashlib
import json

from batchrun.core.job import Job
from batchrun.settings.declarations import Shapes, job_fields

VERSION = "v1"
_FIELDS = ("messages", *job_fields(shapes=Shapes.REQUEST), *job_fields(shapes=Shapes.SCORE))
# Not job.CAP_FIELDS: a name added there must not change any fingerprint.
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def of_job(job: Job, inputs_digest: str | None) -> str:
    content = {
        name: value
        for name in _FIELDS
        if (value := getattr(job, name)) is not None
        and (value or name == "schema" or isinstance(value, int | float))
    }
    if job.tools:
        content["tools"] = sorted(job.tools)
    if job.inputs:
        content["inputs"] = inputs_digest
    if job.batch_line:
        content["request"] = {k: v for k, v in job.batch_line.body.items() if k not in _CAPS}
    return of_bytes(_canonical(content).encode())


def of_bytes(content: bytes) -> str:
    return f"{VERSION}:{hashlib.sha256(content).hexdigest()[:32]}"
