"""For `batchrun check`: build each starting state, and look for the programs of each check."""

from collections.abc import Iterable

import anyio.lowlevel
import msgspec
from msgspec.structs import replace

from batchrun import keys
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import Environment, Job, Rules
from batchrun.runner.job_files import JobFiles
from batchrun.runner.observer import Observer
from batchrun.runner.preflight import Prepared
from batchrun.runner.recheck import without_a_turn
from batchrun.scoring.missing import probe_for
from batchrun.store.folder import RunFolder

_MAX_PROBLEMS = 20


async def rehearse(
    jobs: Iterable[Job], prepared: Prepared, folder: RunFolder, observer: Observer
) -> None:
    """Raises UsageError with what would fail."""
    seen, warned, problems = set[str](), set[str](), dict[str, str]()
    for job in jobs:
        if not (job.rules.check or job.environment.is_built):
            continue
        await anyio.lowlevel.checkpoint()
        trial = _trial_of(job)
        parts = msgspec.to_builtins([trial.environment, trial.rules])
        if (
            not (trial.rules.check or trial.environment.is_built)
            or (key := keys.of_value(parts)) in seen
        ):
            continue
        seen.add(key)
        name = jsontext.shorten(job.id, 60)
        if job.environment.setup_command:
            observer.status(f"Setting up job {name}")
        files = JobFiles(trial, "", prepared.jobs.inputs, folder)
        outcome = await without_a_turn(prepared.engine, trial, files, lambda *_: None)
        for warning in sorted({*outcome.warnings, *outcome.check_warnings} - warned):
            warned.add(warning)
            observer.warn(f"Job {name}: {warning}")
        if outcome.error:
            problems.setdefault(outcome.error, name)
        elif outcome.check and outcome.check.note:
            lacks = f"Its check needs {', '.join(outcome.check.note.split())}"
            fix = (
                "Install that, or provide it with setup_command, --venv, or --allow-read and --env."
            )
            problems.setdefault(f"{lacks}, which the sandbox does not have. {fix}", name)
        if len(problems) == _MAX_PROBLEMS:
            break
    if problems:
        raise UsageError("\n".join(f"Job {name}: {problem}" for problem, name in problems.items()))


def _trial_of(job: Job) -> Job:
    """*job* with no turn, and with a search for its check's programs in place of that."""
    where = job.environment
    bare = Environment(from_image=where.from_image, from_repo=where.from_repo)
    probe = "\n".join(filter(None, map(probe_for, job.rules.check)))
    return Job(
        id=job.id,
        index=job.index,
        source_id=job.source_id,
        limits=job.limits,
        environment=replace(where, outputs=()) if where.setup_command else bare,
        rules=Rules(check=(probe,) if probe else ()),
    )
