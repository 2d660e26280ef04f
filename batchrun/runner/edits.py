"""Telling the user, before anything is paid for, what a resume will do with finished jobs."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial

from batchrun.core import jsontext
from batchrun.core.job import Job
from batchrun.core.messages import Json
from batchrun.runner.earlier import why_none_goes_on
from batchrun.runner.plan import Plan, RunReason
from batchrun.settings.declarations import Shapes, job_fields
from batchrun.store.reader import StoredRun

_SHOWN = ("model", "system", "messages", "tools")
_SETTINGS = (*job_fields(shapes=Shapes.REQUEST), *job_fields(shapes=Shapes.SCORE))
_SUMMED = (*(name for name in _SETTINGS if name not in _SHOWN), "batch_line")
_LABELS = {"messages": "prompt or messages", "batch_line": "the request's body"}
_canonical = partial(jsontext.encode, encoder=jsontext.SORTED)


def describe(job: Job) -> Json:
    """The job's fields for its trace. Of those that jobs.jsonl or a request holds, a checksum."""
    sums = {name: zlib.crc32(_canonical(value)) for name, value in job.settings(_SUMMED).items()}
    more: Json = {"follow_ups": job.query.follow_ups} if job.query.follow_ups else {}
    if job.query.attached:
        more["attached"] = [each.described for each in job.query.attached]
        sums["attach"] = zlib.crc32(_canonical(more["attached"]))
    more |= {"agent": job.query.agent} if job.query.agent else {}
    more |= {"image": job.environment.image_digest} if job.environment.from_image else {}
    more |= {"commit": job.environment.commit} if job.environment.from_repo else {}
    return {name: job.setting(name) for name in _SHOWN} | more | {"checksums": sums}


def changed_fields(edits: Iterable[tuple[Job, str]], run: StoredRun, settings: Json) -> list[str]:
    """The fields that differ between jobs and their old traces."""
    changed: dict[str, None] = {}
    for job, trace in edits:
        before = next((event for event in run.events(trace) if event["kind"] == "job"), {})
        names = list(_differences(describe(job), before))
        if not names and "checksums" not in before:
            names = [n for n in _SETTINGS if _differ(settings[n], run.manifest.settings.get(n))]
        changed |= dict.fromkeys(names or (["inputs"] if job.environment.inputs else []))
    return list(changed)


def _differences(now: Json, before: Json) -> Iterator[str]:
    yield from (name for name in _SHOWN if name in before and _differ(now[name], before[name]))
    if (sums := before.get("checksums")) is not None:
        yield from (name for name in _SUMMED if sums.get(name) != now["checksums"].get(name))


def _differ(one: object, other: object) -> bool:
    return _canonical(one) != _canonical(other)


def notices(plan: Plan, changed: list[str]) -> Iterator[str]:
    fields = ", ".join(_LABELS.get(name, name) for name in changed) or "a field of the line"
    if plan.again:
        causes = {
            RunReason.EDITED: f"changed ({fields})",
            RunReason.FAILED: "had failed",
            RunReason.RERUN: "by --rerun",
            RunReason.LIMIT_RAISED: "had met a limit that is now higher",
        }
        parts = ", ".join(f"{count:,} {causes[why]}" for why, count in sorted(plan.again.items()))
        yield f"{plan.again.total():,} finished job(s) will run again: {parts}."
    if plan.marked_again:
        yield (
            f"{plan.marked_again:,} of them were reviewed. A mark stays only if both the prompt "
            "and the answer stay the same. The others are kept in superseded.jsonl."
        )
    if plan.going_on and not why_none_goes_on(plan.settings):
        yield f"{plan.going_on:,} job(s) will go on from their last finished step."
    if plan.begun_and_edited:
        count = plan.begun_and_edited
        yield f"{count:,} unfinished job(s) have changed ({fields}), and start afresh."
    if plan.outdated:
        yield f"{plan.outdated:,} job(s) have changed and are not selected, so their old rows stay."
    if count := plan.why.count(RunReason.SCORING):
        yield f"{count:,} answer(s) will be scored again, with no request to their model."
    if plan.gone:
        yield f"{plan.gone:,} finished job(s) are no longer in the file. Their rows are set aside."
    if plan.restored:
        yield f"{plan.restored:,} superseded row(s) come back, with no request."
