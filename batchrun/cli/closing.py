"""Carrying out `run` or `score`, and its last lines and exit code."""

import contextlib
import shlex
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from msgspec.structs import replace

from batchrun import api
from batchrun.analysis import wording
from batchrun.cli import terminal
from batchrun.cli.display import SilentDisplay
from batchrun.cli.invoke import carry_out
from batchrun.cli.resuming import program
from batchrun.cli.streams import OutputError
from batchrun.cli.terminal import Exit, exit_for
from batchrun.core import jsontext
from batchrun.core.result import Tally
from batchrun.runner.invocation import Invocation
from batchrun.settings.declarations import Settings
from batchrun.store.folder import RESULTS
from batchrun.store.manifest import read_manifest
from batchrun.store.reader import StoredRun

if TYPE_CHECKING:
    from batchrun.runner.invocation import Ending


def conclude(
    work: Callable[[Invocation], Awaitable["Ending"]],
    invocation: Invocation,
    display: SilentDisplay,
    as_json: bool,
    how_to_go_on: Callable[[Path], list[str]] = lambda path: [],
) -> None:
    settings = invocation.config.settings
    code: int = Exit.BUG
    try:
        ending = carry_out(work, invocation)
        complaint = _complaint(ending, settings)
        code = Exit.OUTSIDE_LIMITS if complaint else Exit.OK
        code = exit_for(ending.stopped_by) if ending.stopped_by else code
    finally:
        display.close(is_success=code == Exit.OK)
    if (
        code == Exit.OK
        and settings.quiet
        and ending.is_idle
        and settings.resume
        and not settings.out
    ):
        terminal.say(f"Nothing was left to do in {ending.path}. For a new run, drop --resume.")
    if code != Exit.OK or not settings.quiet:
        lines = _closing_lines(ending)
        if ending.stopped_by:
            lines.append(f"Stopped ({ending.stopped_by.reason}): {ending.stopped_by}")
            lines += how_to_go_on(ending.path)
        else:
            steps = _next_commands(ending, settings, is_outside_limits=bool(complaint))
            lines += [*filter(None, [complaint]), "Next: " + "\n      ".join(steps)]
        terminal.say("\n".join(lines))
        try:
            if as_json:
                terminal.out_json(api.load(ending.path).summary)
            else:
                terminal.out_path(ending.path / RESULTS)
        except OutputError as exc:  # the exit code is about the run
            terminal.say(str(exc))
    raise typer.Exit(code)


def _next_commands(ending: "Ending", settings: Settings, is_outside_limits: bool) -> list[str]:
    tally, commands = ending.tally, [["summary"]]
    if tally.failed or is_outside_limits:
        commands = [["report"]]  # it has the causes, and the variants too
    elif settings.vary and not ending.stages and _has_several_variants(ending.path):
        commands = [["compare"]]
    elif tally.passed < tally.checked:
        commands = [["report"]]
    if not ending.stages and (to := _table_name(ending.path, settings)):
        commands.append(["export", "--table", "--to", to])
    path = ending.path
    with contextlib.suppress(ValueError, OSError):
        path = path.relative_to(Path.cwd())
    where = f"./{path}" if str(path).startswith("-") else str(path)
    return [shlex.join([program(), name, where, *rest]) for name, *rest in commands]


def _table_name(run: Path, settings: Settings) -> str | None:
    """For the input given back with its answers, if it was a table."""
    manifest = read_manifest(run)
    kind = {"tsv": "csv"}.get(manifest.source_format, manifest.source_format)
    if kind not in ("csv", "xlsx", "parquet"):
        kind = "csv" if settings.template else ""
    return f"{manifest.source.lstrip('-')}-results.{kind}" if kind else None


def _has_several_variants(path: Path) -> bool:
    """By the rows, since --limit or --shard may have left only one."""
    variants = (row.variant for row in StoredRun(path).rows())
    first = next(variants, None)
    return any(variant != first for variant in variants)


def _complaint(ending: "Ending", settings: Settings) -> str | None:
    """Each stage answers for itself. A --fail-under for all is for those that have rules."""
    if not ending.stages:
        return _outside_limits(ending.tally, settings)
    is_any_scored = ending.tally.checked or ending.tally.undecided
    for name, own, stage in ending.stages:
        is_scored = stage.tally.checked or stage.tally.undecided
        if is_any_scored and not is_scored and own.fail_under == settings.fail_under:
            own = replace(own, fail_under=None)
        if complaint := _outside_limits(stage.tally, own):
            return f"In stage {name}, {complaint}"
    return None


def _outside_limits(tally: Tally, settings: Settings) -> str | None:
    if tally.failed and tally.failed / tally.jobs > settings.max_failed:
        share = wording.percent(tally.failed / tally.jobs)
        return f"{share} of the jobs failed; --max-failed allows {settings.max_failed * 100:g}%."
    if not (settings.fail_under and tally.jobs):
        return None
    asked, scored = f"{settings.fail_under * 100:g}%", tally.checked + tally.undecided
    if not scored:
        return "--fail-under has nothing to judge: no job has a rule, such as expect or check."
    if tally.pass_rate is not None and tally.pass_rate < settings.fail_under:
        share = wording.percent(tally.pass_rate)
        return f"{share} of the checked jobs passed; --fail-under asks {asked}."
    # A broken judge or check must not turn a bad night into exit 0.
    if tally.passed / scored < settings.fail_under:
        return (
            f"Whether {asked} passed, as --fail-under asks, depends on "
            f"{wording.several(tally.undecided, 'undecided job')}. Fix the cause, then --resume."
        )
    return None


def _closing_lines(ending: "Ending") -> list[str]:
    if ending.stages:
        return [f"{name}: {line}" for name, _, end in ending.stages for line in _closing_lines(end)]
    tally = ending.tally
    facts = [f"{tally.ok:,} ok", f"{tally.failed:,} failed"]
    facts += [f"{tally.pending:,} pending"] if tally.pending else []
    facts += [f"{tally.passed:,} of {tally.checked:,} passed"] if tally.checked else []
    if tally.undecided:
        least = wording.percent(tally.passed / (tally.checked + tally.undecided))
        facts += [
            f"{tally.undecided:,} undecided" + f" (as misses, {least} passed)" * bool(tally.passed)
        ]
    facts += [f"{tally.warned:,} with warnings"] if tally.warned else []
    if not ending.is_idle:
        facts += [f"{tally.tokens:,} tokens"] if tally.tokens else []
        facts += [wording.dollars(tally.cost_usd)] if tally.cost_usd else []
    lines = [f"{', '.join(facts)} in {wording.seconds(ending.duration_s)}"]
    if tally.reused:
        lines.append(
            f"Reused: {wording.savings(tally.reused, tally.saved_tokens, tally.saved_usd)}."
        )
    if ending.judged.tokens:
        cost = f" and {wording.dollars(usd)}" if (usd := ending.judged.cost_usd) else ""
        lines.append(f"The judge used another {ending.judged.tokens:,} tokens{cost} this time.")
    if ending.commonest_failure:
        row, count = ending.commonest_failure
        example = f"{jsontext.shorten(row.id, 60)}: {jsontext.shorten(row.error or '', 500)}"
        lines.append(f"Commonest failure: {row.reason} ({count:,}), as in job {example}")
    return lines
