"""batchrun show"""

import difflib
import itertools
import textwrap
from collections.abc import Iterable
from typing import Annotated

import typer

from batchrun.analysis import lineage
from batchrun.analysis.conversation import Passage, story, verdicts
from batchrun.analysis.page.index import outcome_of
from batchrun.cli import terminal
from batchrun.cli.options import RunArgument
from batchrun.cli.runs import open_run
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.request_log import rebuild
from batchrun.core.result import Result
from batchrun.store.folder import TRACES, name_for, trace_path
from batchrun.store.reader import StoredRun

_MAX_KIN = 10
_COLOURS = {"user": "blue", "assistant": "green", "call": "yellow", "problem": "red"}


def command(
    run: RunArgument,
    job_id: Annotated[str, typer.Argument(metavar="ID", help="The job's id.")],
    request: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Print the Nth request's body instead.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Watch until the job ends.")
    ] = False,
) -> None:
    """One job's conversation, and why it did not pass."""
    stored, job_id = _stage_with(open_run(run, as_whole=True), jsontext.repair_text(job_id))
    row, trace = stored.find(job_id)
    if row is None and trace is None and (kin := _rows_of(stored, job_id)):
        if len(kin) > 1:
            listing = f"Job {job_id!r} has {len(kin):,} rows. Name one, in quotes:\n{_list(kin)}"
            if request is not None:
                raise UsageError(listing)
            terminal.out(listing)
            return None
        job_id = kin[0][0]
        row, trace = stored.find(job_id)
    if row is None and trace is None:
        message = f"No job {job_id!r} has started in {run}.{_suggestion(stored, job_id)}"
        if not (follow and stored.is_live):
            raise UsageError(message)
        terminal.say(f"{message} Waiting for it.")
        trace = trace_path(name_for(job_id))
    if request is not None:
        return _print_request(stored, trace, request)
    terminal.out(f"job {job_id}", "bold")
    if row and trace is None:
        terminal.out(f"{row.status}, {row.reason}: {row.error}")
    elif follow and trace and not row:
        if not _print(story(stored.follow(job_id, trace), None)):
            return None
        row, _ = stored.find(job_id)
        _print(verdicts(row) if row else ())
    elif not _print(story(stored.events(trace), row)):
        return None
    for warning in row.warnings if row else ():
        terminal.out(f"warning: {warning}", "yellow")
    for artifact in row.artifacts if row else ():
        terminal.out(f"artifact: {artifact}")
    if row:
        _print_kin("from", lineage.ancestors(stored, row))
        _print_kin("led to", lineage.children(stored, row))
    return None


def _stage_with(run: StoredRun, job_id: str) -> tuple[StoredRun, str]:
    """Of a pipeline, the stage that "STAGE: ID" names, or else the last that has the id."""
    if not (stages := run.stages):
        return run, job_id
    name, _, rest = job_id.partition(": ")
    if name in stages and rest:
        return stages[name], rest
    having = (stage for stage in reversed(stages.values()) if any(stage.find(job_id)))
    return next(having, list(stages.values())[-1]), job_id


def _print_kin(title: str, found: Iterable[tuple[StoredRun, list[Result]]]) -> None:
    for run, rows in found:
        where = f"stage {run.manifest.stage}" if run.manifest.stage else run.path
        terminal.out(f"\n[{title} {len(rows):,} row(s) of {where}]", "dim")
        for row in rows[:_MAX_KIN]:
            terminal.out(f"  {row.id}: {jsontext.shorten(row.error or row.output or '', 200)}")
        if title == "from" and not run.manifest.earlier:
            ids = dict.fromkeys(each for row in rows for each in row.parents or [row.source_id])
            terminal.out(f"\n[from {run.manifest.jobs_file}]", "dim")
            terminal.out(f"  {jsontext.shorten(', '.join(ids))}")


def _rows_of(run: StoredRun, job_id: str) -> list[tuple[str, str]]:
    """The id and outcome of each variant and sample of a job, or each sample of a variant."""
    rows = (
        (row.index, row.id, ", ".join(filter(None, (outcome_of(row), row.reason))))
        for row in run.rows()
        if job_id in (row.source_id, row.id.removesuffix(f"#{row.sample}"))
    )
    return [(row_id, outcome) for _, row_id, outcome in sorted(rows)]


def _list(rows: list[tuple[str, str]]) -> str:
    return terminal.table(rows, left=2, widest=max(len(cell) for row in rows for cell in row))


def _print(passages: Iterable[Passage]) -> bool:
    """Returns whether the reader is still there."""
    for passage in passages:
        if not terminal.out(f"\n[{passage.title}]", _COLOURS.get(passage.style, "dim")):
            return False
        if passage.text:
            style = "dim" if passage.style == "thinking" else ""
            terminal.out(textwrap.indent(passage.text.rstrip("\n"), "  "), style)
    return True


def _print_request(run: StoredRun, trace: str | None, number: int) -> None:
    sent = 0
    for sent, body in enumerate(rebuild(run.events(trace)), 1):
        if sent == number:
            return terminal.out_json(body)
    raise UsageError(f"The job sent {sent} request(s), so there is no request {number}.")


def _suggestion(run: StoredRun, job_id: str) -> str:
    running = (path.stem for path in (run.path / TRACES).glob("*.jsonl") if "." not in path.stem)
    ids = itertools.chain((row.id for row in run.rows()), running if run.is_live else ())
    known = {known.lower(): known for known in ids}
    near = [known[text] for text in difflib.get_close_matches(job_id.lower(), known, n=3)]
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
