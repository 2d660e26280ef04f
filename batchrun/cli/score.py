"""batchrun score"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchrun.cli.closing import conclude
from batchrun.cli.invoke import make_invocation
from batchrun.cli.options import SummaryFlag, with_settings
from batchrun.cli.resuming import how_to_resume
from batchrun.cli.runs import warn_if_outdated
from batchrun.core.errors import UsageError
from batchrun.settings.declarations import ANSWER_SETTINGS, SCORE_SETTINGS, flag
from batchrun.store.folder import MANIFEST


def _command(
    target: Annotated[
        str,
        typer.Argument(metavar="RUN|FILE", help="A run folder, or with --answer a file of rows."),
    ],
    as_json: SummaryFlag = False,
    **given: Any,
) -> None:
    """Score a run by new rules, or answers made elsewhere."""
    from batchrun.runner.rescoring import score_run
    from batchrun.runner.session import run_jobs

    if given["answer"] is not None:
        invocation, display = make_invocation(target, given)
        conclude(
            run_jobs, invocation, display, as_json, lambda at: how_to_resume(at, invocation.config)
        )
    how = "Say where its answers are, as in --answer '{{ reply }}'."
    if name := next((name for name in ANSWER_SETTINGS if given[name] not in (None, [], ())), None):
        raise UsageError(f"{flag(name)} is for scoring a file. {how}")
    if (path := Path(target)).is_file() and not path.with_name(MANIFEST).exists():
        raise UsageError(f"{target} is a file, and no run. {how}")
    warn_if_outdated(path)
    conclude(score_run, *make_invocation(target, given, SCORE_SETTINGS), as_json)


command = with_settings(_command, (*SCORE_SETTINGS, *ANSWER_SETTINGS))
