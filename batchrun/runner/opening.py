"""Making a run's folder ready: which folder, what is to be done in it, and its manifest.

These functions block. A stop breaks them off, and so does the caller's cancellation.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import anyio.from_thread
import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import Note, UsageError
from batchrun.core.result import Result, timestamp
from batchrun.core.stopping import Stop, cannot_write, is_disk_full
from batchrun.inputs.reader import JobFile
from batchrun.runner import edits, ledgers
from batchrun.runner.invocation import Invocation
from batchrun.runner.plan import ASKING, Plan
from batchrun.runner.preflight import Prepared
from batchrun.runner.reuse import Reuse
from batchrun.runner.same_input import Input, recorded_as
from batchrun.settings.declarations import Settings
from batchrun.settings.remembered import Remembered
from batchrun.settings.servers import public_endpoints, public_headers, public_url
from batchrun.store import publish
from batchrun.store.claim import FolderClaim
from batchrun.store.folder import TRACES, RunFolder
from batchrun.store.ledger import CURRENT, Ledger
from batchrun.store.manifest import Manifest, Times, new_run_id
from batchrun.store.reader import StoredRun
from batchrun.store.submitted import submitted_requests
from batchrun.store.writer import read_spent


def claim_for(invocation: Invocation, jobs: JobFile) -> FolderClaim:
    settings, given = invocation.config.settings, Input(invocation, jobs)
    if settings.out and Path(settings.out).resolve() in invocation.config.earlier.values():
        raise UsageError(f"The rows come from {settings.out}. Name another folder with --out.")
    return FolderClaim(
        invocation.source.stem,
        settings.out,
        shared=settings.shared,
        resume=settings.resume,
        reopen=lambda path: (
            settings.retry_failed or settings.rerun or given.still_has_jobs_of(path)
        ),
        has_replies=lambda path: _has_replies(path, jobs),
        own_runs=given.own_runs,
    )


def _has_replies(path: Path, jobs: JobFile) -> bool:
    """Whether the run keeps a batch's reply to something that *jobs* asks."""
    kept = set(submitted_requests(path))
    return bool(kept) and any(job.request_key in kept for job in jobs.where(jobs.selected))


def checking(stop: Stop) -> Callable[[], None]:
    def check() -> None:
        stop.check()
        anyio.from_thread.check_cancelled()

    return check


def make_plan(
    invocation: Invocation,
    prepared: Prepared,
    ledger: Ledger,
    folder: RunFolder,
    earlier: StoredRun | None,
) -> tuple[Plan, Reuse, list[str]]:
    """What would run, what is reused, and the fields that have changed. Says so, and no more."""
    config, settings, jobs = invocation.config, invocation.config.settings, prepared.jobs
    check, changed = checking(invocation.stop), []

    def warn(message: str) -> None:
        anyio.from_thread.run_sync(invocation.observer.warn, message)

    if settings.resume and settings.out is None:
        found = earlier.manifest if earlier else None
        if doubt := Input(invocation, jobs).doubt(folder.path, found):
            warn(doubt)
    with ledger.breaking_off(check):
        plan = Plan(ledger, jobs, settings, prepared.provenance, check)
        if earlier:
            plan.compare(earlier, config.gives_rules)
            changed = edits.changed_fields(plan.edits, earlier, _without_secrets(settings))
        plan.set_apart()
        reuse = Reuse(config, plan, prepared.host.workspaces)
        if earlier:
            reuse.marks.gather(ledger, earlier, config, is_own=True)
        if not settings.rerun:
            reuse.find(folder.path, warn)
    if earlier and settings.only and not plan.counts():
        warn("The selected jobs have their rows, so none runs. To run them again, add --rerun.")
    for model, was in plan.moved.items() if any(plan.having(*ASKING)) else ():
        now = prepared.servers.by_model[model].endpoint.address
        warn(f"{model} was asked at {was}, and is now asked at {now}.")
    for notice in edits.notices(plan, changed):
        warn(Note(notice))
    return plan, reuse, changed


def open_folder(
    invocation: Invocation,
    prepared: Prepared,
    folder: RunFolder,
    earlier: StoredRun | None,
    plan: Plan,
    on_row: Callable[[Result], None],
) -> Manifest:
    """Carry out the plan, as far as that takes no job. *on_row* gets the rows that stand."""
    jobs, ledger = prepared.jobs, plan.lookup.ledger
    manifest = _new_manifest(invocation, prepared, folder, earlier.manifest if earlier else None)
    manifest.note_earlier(invocation.config.earlier, folder)
    if earlier and plan.keeps_scores:
        manifest.scored_with = earlier.manifest.scored_with
        manifest.score_flags = earlier.manifest.score_flags
    with folder.synced(publish.NEXT_JOBS) as copy:
        jobs.copy.seek(0)
        shutil.copyfileobj(jobs.copy, copy)
    ledgers.save_manifest(folder, manifest)
    plan.lookup.commit(plan.actions, jobs.selected, jobs.at)
    publish.settle(ledger, folder, manifest.run_id, on_row)
    folder.make_folder(folder.path / TRACES)
    count = ledger.value(f"SELECT count(*) FROM jobs WHERE state = {CURRENT}")
    if (count, jobs.count - count) != (manifest.jobs, 0):
        manifest.jobs, manifest.unselected = count, jobs.count - count
        manifest.save(folder)
    return manifest


def _new_manifest(
    invocation: Invocation, prepared: Prepared, folder: RunFolder, earlier: Manifest | None
) -> Manifest:
    times = Times(started_at=timestamp())
    if earlier:
        times = msgspec.structs.replace(earlier.times, resumed_at=timestamp(), finished_at=None)
    settings = _without_secrets(invocation.config.settings)
    jobs_file, jobs_folder = recorded_as(invocation)
    return Manifest(
        run_id=earlier.run_id if earlier else new_run_id(),
        source=invocation.source.stem,
        source_format=prepared.jobs.format,
        jobs_file=jobs_file,
        jobs_folder=jobs_folder,
        jobs=prepared.jobs.selected_count,
        settings=settings | {"concurrency": prepared.concurrency},
        remembered=to_remember(invocation, invocation.config.remembered, folder),
        tools=list(prepared.host.own_tools),
        commits=prepared.jobs.commits,
        sandbox=prepared.sandbox,
        times=times,
        spent=read_spent(folder, earlier),
        warnings=[each for each in prepared.warnings if not isinstance(each, Note)],
        flow=prepared.jobs.flow
        or (earlier.flow if earlier and invocation.source.is_copy else None),
        stage=invocation.config.stage,
        is_trial=earlier is None or earlier.was_only_tried,
    )


def to_remember(
    invocation: Invocation, given: Remembered | None, folder: RunFolder
) -> Remembered | None:
    if given is None:
        return None
    run = jsontext.repair_text(str(folder.path.resolve()))
    scorers = tuple(getattr(each, "__name__", type(each).__name__) for each in invocation.scorers)
    given = msgspec.structs.replace(given, run=run, scorers=scorers)
    return given.sealed(invocation.config.environ)


def _without_secrets(settings: Settings) -> dict[str, object]:
    return msgspec.structs.asdict(settings) | {
        "base_url": settings.base_url and public_url(settings.base_url),
        "header": settings.header and public_headers(settings.header),
        "endpoints": settings.endpoints and public_endpoints(settings.endpoints),
        "env": [entry.partition("=")[0] for entry in settings.env],
    }


@contextlib.contextmanager
def writing_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as exc:
        where = exc.filename or "the run folder"
        if is_disk_full(exc):
            raise cannot_write(exc, where) from exc
        raise UsageError(f"Cannot write to {where}: {exc.strerror}. Choose another --out.") from exc
