"""`check_from`: a check on a fresh starting state, which gets only the named files of the job's."""

import re

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import JobFailed
from batchrun.core.messages import Recorder
from batchrun.core.outcome import Outcome
from batchrun.core.result import Verdict
from batchrun.scoring.answer import Answer, verdict
from batchrun.scoring.check import no_verdict, run_check
from batchrun.workspace.changes import Baseline, Folder
from batchrun.workspace.context import AttemptContext
from batchrun.workspace.staging import listed, matches
from batchrun.workspace.starting.start import Start
from batchrun_sandbox.errors import SandboxError

# What Python or pytest loads unasked, from any folder that it looks in.
_is_loaded_unasked = re.compile(
    r"(^|/)(conftest\.py|(site|user)customize(\.\w+)*|[^/]*\.(pth|dist-info|egg-info))($|/)"
).search
_is_never_taken = re.compile(r"(^|/)(\.git|__pycache__)($|/)").search


async def run_check_apart(
    context: AttemptContext,
    start: Start,
    baseline: Baseline,
    record: Recorder,
    outcome: Outcome,
    answer: Answer,
) -> Verdict:
    globs, changes = context.job.check_from, await context.host.disk.run(baseline.changes)
    matching = [path for path in changes if _is_chosen(path, globs) and not _is_never_taken(path)]
    withheld = [path for path in matching if _is_loaded_unasked(path) and path not in globs]
    if withheld:
        outcome.warn(
            f"The check did not get {listed(withheld)}, which check_from must name in full."
        )
    taken = {path: changes[path] for path in set(matching).difference(withheld)}
    async with start.spare() as workspace:
        try:
            fresh = await start.lay_out(workspace)
            if taken:
                await start.apply(workspace, Folder(context.workspace.root).entries(taken))
        except JobFailed as exc:
            raise no_verdict(str(exc)) from exc
        except SandboxError as exc:
            note = jsontext.repair_text(f"A file of the job's cannot be taken over: {exc}")
            return verdict("check", False, context.job.check, note=note)
        there = replace(context, workspace=workspace)
        return await run_check(there, start, fresh, record, outcome, answer)


def _is_chosen(path: str, globs: tuple[str, ...]) -> bool:
    """A glob that begins with ! takes files out again."""
    hits = [glob for glob in globs if matches(glob.removeprefix("!"), path)]
    return bool(hits) and not any(glob.startswith("!") for glob in hits)
