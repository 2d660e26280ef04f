"""The files that a check runs on: the job's work, and all else as it was at the start."""

import io
import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.entries import GONE, Entry, mode_of
from batchrun.core.errors import CheckCutOff, JobFailed
from batchrun.core.git import GitError
from batchrun.core.job import Job
from batchrun.core.messages import Recorder
from batchrun.core.result import Outcome, Verdict
from batchrun.environment.changes import Baseline, Changes, Folder
from batchrun.environment.context import AttemptContext
from batchrun.environment.staging import listed, matches
from batchrun.environment.starting.patch import is_cache
from batchrun.environment.starting.start import Start
from batchrun.scoring.answer import Submission, verdict
from batchrun.scoring.check import run_check, run_tests
from batchrun.scoring.protected import Protection, lists_dependencies
from batchrun_sandbox.errors import SandboxError

_LONG_AGO = 946_684_800  # 2000, which a zip file can still hold
_is_never_taken = re.compile(r"(^|/)(\.git|__pycache__)($|/)").search
_is_compiled = re.compile(r"^(?!.*site-packages/)(.*/)?__pycache__/").match


def is_isolated(job: Job) -> bool:
    """Whether the check runs on a fresh starting state, and not in the job's own workspace."""
    return bool(job.rules.check_from or job.environment.from_repo) and not job.checks_live


async def check_the_work(
    context: AttemptContext,
    start: Start,
    baseline: Baseline,
    record: Recorder,
    outcome: Outcome,
    answer: Submission,
) -> Verdict:
    if context.job.rules.has_reward:
        return await run_tests(context, start, record, outcome, answer)
    try:
        if is_isolated(context.job):
            async with start.spare() as workspace:
                there = replace(context, workspace=workspace)
                fresh = await _take_over(context, there, start, baseline, outcome)
                return await run_check(there, start, fresh, record, outcome, answer)
        is_live = context.workspace.has_processes
        await _put_back(context, start, baseline, outcome)
        as_checked = await context.host.disk.run(baseline.anew) if is_live else None
        found = await run_check(context, start, baseline, record, outcome, answer)
        # A service could have rewritten the tests meanwhile. Now it has ended.
        if as_checked and found.passed and await _put_back(context, start, as_checked, outcome):
            found = await run_check(context, start, baseline, record, outcome, answer)
        return found
    except SandboxError as exc:
        note = jsontext.repair_text(f"The job's files cannot be put in place: {exc}")
        return verdict("check", False, "\n".join(context.job.rules.check), note=note)


async def _take_over(
    context: AttemptContext,
    there: AttemptContext,
    start: Start,
    baseline: Baseline,
    outcome: Outcome,
) -> Baseline:
    job, disk = context.job, context.host.disk
    wanted = await disk.run(_wanted, context, start, baseline, outcome)
    fresh = await _lay_out(start, there)
    if not wanted:
        return fresh
    before, after = Folder(there.workspace.root), Folder(context.workspace.root)
    undone = await disk.run(Protection(job).undo, wanted, before, after)
    _name(undone, outcome)
    taken = {path: mode for path, mode in wanted.items() if path not in undone}
    added = await disk.run(lambda: [path for path in taken if not before.look(path)])
    await start.apply(there.workspace, after.entries(taken))
    await disk.run(_backdate, Folder(there.workspace.root), added)
    await start.apply(there.workspace, _mended(undone, wanted))
    needs = [path for path in wanted if lists_dependencies(path) and undone.get(path, True)]
    if needs and job.environment.setup_command:
        try:
            await start.run_setup(there.workspace)
        except JobFailed as exc:
            outcome.warn_of_check(f"The check lacks what {listed(needs)} adds. {exc}")
    return fresh


def _backdate(view: Folder, paths: list[str]) -> None:
    """So that make builds again whatever the job has built, from the sources as they are now."""
    for path in filter(view.look, paths):
        with view.above(path) as (parent, name):
            os.utime(name, (_LONG_AGO, _LONG_AGO), dir_fd=parent, follow_symlinks=False)


async def _put_back(
    context: AttemptContext, start: Start, baseline: Baseline, outcome: Outcome
) -> bool:
    """In the job's own workspace. Returns whether anything had to be."""
    job, disk, protection = context.job, context.host.disk, Protection(context.job)
    changes, after = await disk.run(baseline.changes), Folder(context.workspace.root)
    # Python would take a compiled test in place of its source.
    compiled = {path: GONE for path in changes if _is_compiled(path)}
    hidden = job.rules.check_files
    changes = {p: m for p, m in changes.items() if not _is_never_taken(p) and p not in hidden}
    unchosen = [path for path in changes if not is_chosen(path, job.rules.check_from)]
    if compiled:
        await start.apply(context.workspace, after.entries(compiled))
    if not (unchosen or any(protection.may_cover(*change) for change in changes.items())):
        return False
    async with start.spare() as workspace:
        await _lay_out(start, replace(context, workspace=workspace))
        before = Folder(workspace.root)
        undone = await disk.run(protection.undo, changes, before, after)
        _name(undone, outcome)
        undone |= dict.fromkeys(unchosen)
        old = {path: mode_of(before.look(path)) for path, text in undone.items() if text is None}
        await start.apply(context.workspace, before.entries(old))
        await start.apply(context.workspace, _mended(undone, changes))
    return bool(undone)


async def _lay_out(start: Start, context: AttemptContext) -> Baseline:
    try:
        return await start.lay_out(context.workspace)
    except JobFailed as exc:
        raise CheckCutOff(str(exc)) from exc


def _mended(undone: dict[str, bytes | None], changes: Changes) -> Iterator[Entry]:
    return (
        Entry(path, changes[path], io.BytesIO(text))
        for path, text in undone.items()
        if text is not None
    )


def _name(undone: dict[str, bytes | None], outcome: Outcome) -> None:
    if undone:
        names = listed([p if text is None else f"part of {p}" for p, text in undone.items()])
        outcome.warn_of_check(
            f"The check ran with {names} put back as at the start. "
            "An exact path in check_from makes a file count as the job's work."
        )


def _wanted(context: AttemptContext, start: Start, baseline: Baseline, outcome: Outcome) -> Changes:
    """The job's changes that match, and that its patch holds if it has one. This blocks."""
    job = context.job
    changes = {path: mode for path, mode in baseline.changes().items() if not _is_never_taken(path)}
    wanted = {path: mode for path, mode in changes.items() if is_chosen(path, job.rules.check_from)}
    if changes and not wanted:
        names = listed(list(changes))
        outcome.warn_of_check(
            f"The check got none of the job's changes: check_from does not match {names}."
        )
    if wanted and job.environment.from_repo and job.environment.restore != "patch":
        try:
            held = start.patch_maker(context.workspace, baseline).holds(changes)
        except GitError as exc:
            raise CheckCutOff(jsontext.repair_text(f"Git failed: {exc}.")) from exc
        if lacking := [path for path in wanted if path not in held and not is_cache(path)]:
            outcome.warn_of_check(
                f"The check did not get {listed(lacking)}, which the patch leaves out."
            )
        return {path: mode for path, mode in wanted.items() if path in held}
    return wanted


def is_chosen(path: str, globs: tuple[str, ...]) -> bool:
    """With no globs, every file is. One that begins with ! takes files out again."""
    hits = [glob for glob in globs if matches(glob.removeprefix("!"), path)]
    return not globs or (bool(hits) and not any(glob.startswith("!") for glob in hits))
