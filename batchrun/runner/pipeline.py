"""A pipeline: ordinary runs in turn, in one folder, under one lock, budget and deadline."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio.to_thread
from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import RunStopped, UsageError
from batchrun.core.messages import Usage
from batchrun.core.result import Spent, StopReason, Tally, timestamp
from batchrun.core.stopping import interruption
from batchrun.runner.dryrun import Forecast
from batchrun.runner.invocation import Ending, Invocation
from batchrun.runner.opening import to_remember, writing_the_folder
from batchrun.runner.preflight import in_time, prepare
from batchrun.runner.same_input import recorded_as, runs_of_file
from batchrun.runner.stages import Stages, naming
from batchrun.settings.declarations import Settings
from batchrun.store.claim import FolderClaim
from batchrun.store.folder import MANIFEST, RESULTS, RunFolder
from batchrun.store.manifest import Manifest, Times, new_run_id, read_manifest
from batchrun.store.reader import StoredRun
from batchrun.store.writer import spent_by

Run = Callable[[Invocation], Awaitable[Ending]]


def claim_for(invocation: Invocation) -> FolderClaim:
    settings, source = invocation.config.settings, invocation.source

    def own_runs(runs: list[Path]) -> list[Path]:
        """Or else those of a file of its name that is gone, as after a move."""
        return runs_of_file(source, invocation.config.base) or list(
            filter(_has_lost_its_file, runs)
        )

    return FolderClaim(
        source.stem,
        settings.out,
        shared=settings.shared,
        resume=settings.resume,
        reopen=lambda path: True,
        own_runs=own_runs,
        is_pipeline=True,
    )


def _has_lost_its_file(run: Path) -> bool:
    manifest = read_manifest(run)
    file = Path(manifest.jobs_folder or "", manifest.jobs_file or "")
    return bool(manifest.stages) and not file.exists()


async def run_pipeline(invocation: Invocation, run: Run) -> Ending:
    started, stages = time.monotonic(), Stages(invocation)
    async with in_time(invocation) as stack:
        claim = stack.enter_context(contextlib.closing(claim_for(invocation)))
        claim.check_unlocked()
        await stages.try_out(claim.find()[0].path, _only_prepare)
        with writing_the_folder():
            folder, earlier = await anyio.to_thread.run_sync(claim.acquire)
            manifest = _begin(invocation, folder, earlier)
        endings: list[tuple[str, Settings, Ending]] = []
        cause: RunStopped | None = interruption("the caller")
        try:
            cause = await _run_in_turn(stages, folder, run, endings)
        except UsageError as exc:
            cause = RunStopped(StopReason.INTERRUPTED, str(exc))
            raise
        finally:
            with writing_the_folder():
                _end(manifest, folder, cause, time.monotonic() - started)
                claim.point_latest(folder.path)
        tally = manifest.totals or Tally()
        is_idle = all(ending.is_idle for *_, ending in endings)
        took_s = time.monotonic() - started
        return Ending(folder.path, tally, cause, None, took_s, Usage(), is_idle, tuple(endings))


async def _only_prepare(invocation: Invocation) -> set[str]:
    async with prepare(invocation) as prepared:
        return prepared.jobs.columns


async def _run_in_turn(
    stages: Stages, folder: RunFolder, run: Run, endings: list[tuple[str, Settings, Ending]]
) -> RunStopped | None:
    """Groups that wait do not keep the other rows from flowing on. Any other stop ends it."""
    waiting = None
    for name in stages.names:
        invocation = stages.invocation(name, folder.path, _spent(folder, but=name))
        try:
            with naming(name):
                ending = await run(invocation)
            endings.append((name, invocation.config.settings, ending))
            cause = ending.stopped_by
        except RunStopped as exc:
            cause = exc
        if cause:
            said = str(cause)
            if cause.reason is StopReason.BUDGET:  # of which the stage knew only its share
                said = stages.over_budget(_spent(folder))
            cause = RunStopped(cause.reason, f"In stage {name}: {said}", cause.signal)
            if cause.reason is not StopReason.INCOMPLETE_GROUP:
                return cause
            waiting = waiting or cause
    return waiting


def _spent(folder: RunFolder, but: str | None = None) -> Spent:
    total = spent_by(StoredRun(folder.path, as_whole=True))
    if but and (folder.path / but / MANIFEST).exists():
        own = spent_by(StoredRun(folder.path / but))
        return Spent(total.tokens - own.tokens, total.usd - own.usd)
    return total


def _begin(invocation: Invocation, folder: RunFolder, earlier: Manifest | None) -> Manifest:
    config, times = invocation.config, Times(started_at=timestamp())
    if earlier:
        times = replace(earlier.times, resumed_at=timestamp(), finished_at=None)
    jobs_file, jobs_folder = recorded_as(invocation)
    manifest = Manifest(
        run_id=earlier.run_id if earlier else new_run_id(),
        source=invocation.source.stem,
        source_format="toml",
        jobs_file=jobs_file,
        jobs_folder=jobs_folder,
        settings={name: getattr(config.settings, name) for name in ("limit", "only", "shared")},
        remembered=to_remember(invocation, config.remembered, folder),
        times=times,
        is_trial=earlier is None or earlier.was_only_tried,
        stages=[stage.name for stage in config.stages],
    )
    manifest.save(folder)
    (draft := folder.path / f".{RESULTS}.new").unlink(missing_ok=True)
    draft.symlink_to(Path(manifest.stages[-1], RESULTS))
    draft.rename(folder.path / RESULTS)
    return manifest


def _end(manifest: Manifest, folder: RunFolder, cause: RunStopped | None, took_s: float) -> None:
    runs = StoredRun(folder.path, as_whole=True).stages.values()
    manifest.totals, manifest.spent = Tally(), _spent(folder)
    for run in runs:
        manifest.totals.include(run.manifest.totals or Tally())
    manifest.jobs = manifest.totals.jobs
    unfinished = next((run.manifest for run in runs if run.manifest.state != "finished"), None)
    if cause:
        manifest.end(cause.reason, jsontext.repair_text(str(cause)))
    elif unfinished:  # by jobs that were not selected
        manifest.end(unfinished.stop_reason, unfinished.stop_message)
    else:
        manifest.end()
    manifest.times.duration_s = round(manifest.times.duration_s + took_s, 3)
    manifest.save(folder)


async def check_pipeline(
    invocation: Invocation, check: Callable[[Invocation], Awaitable[Forecast]]
) -> dict[str, Forecast]:
    """A stage whose rows are yet to come has the forecast of one made-up job, with no `jobs`."""
    stages, claim = Stages(invocation), claim_for(invocation)
    claim.check_unlocked()
    top = claim.find()[0].path
    await stages.try_out(top, _only_prepare)
    found: dict[str, Forecast] = {}
    for name in stages.names:
        before = found.get(str(source := stages.source_of(name)))
        is_settled = before and before.jobs is not None and before.resumes and not before.to_run
        with naming(name):
            if isinstance(source, Path) or is_settled:
                found[name] = await check(stages.invocation(name, top, Spent()))
            else:
                found[name] = replace(await check(stages.stand_in(name, top)), jobs=None)
    return found
