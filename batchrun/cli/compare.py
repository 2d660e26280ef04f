"""batchrun compare"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from batchrun.analysis.wording import UNKNOWN, count, dollars, fraction, percent, seconds
from batchrun.cli import terminal
from batchrun.cli.options import JsonFlag, with_settings
from batchrun.cli.report import DATA_ENDINGS, announce
from batchrun.cli.runs import warn_if_outdated
from batchrun.cli.terminal import Exit, exit_for
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.settings.declarations import PREFER_SETTINGS, flag

_HEADINGS = ("", "jobs", "rows", "passed", "95% interval", "score", "failed", "cost", "p50")
_MAX_FLAKY = 20


def _command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders of runs.")
    ],
    as_json: JsonFlag = False,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write an HTML page instead. - is standard output."),
    ] = None,
    prefer: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Have --judge-model choose between answers by this."),
    ] = None,
    **given: Any,
) -> None:
    """Variants, runs or nights side by side, with paired tests."""
    from batchrun.analysis.compare import compare, runs_at

    for run in runs:
        warn_if_outdated(run)
    if prefer is None and (name := next((n for n, value in given.items() if value), None)):
        raise UsageError(f"{flag(name)} is for the judge of --prefer. Give that too.")
    if to is not None:
        from batchrun.analysis.report import write_page

        if as_json or prefer is not None:
            other = "--json" if as_json else "--prefer"
            raise UsageError(f"--to writes a page and {other} prints figures. Give one of them.")
        if to.suffix.lower() in DATA_ENDINGS:
            raise UsageError(
                f"--to writes an HTML page, not {to.suffix}. End its name in .html, or use --json."
            )
        announce(to, write_page(runs_at(runs), to))
        return
    comparison = compare(runs)
    code = Exit.OK if prefer is None else _judge(comparison, prefer, given)
    if as_json:
        terminal.out_json(comparison)
    else:
        _print(comparison)
    raise typer.Exit(code)


command = with_settings(_command, PREFER_SETTINGS)


def _judge(comparison: Json, criterion: str, given: Json) -> int:
    from batchrun.api import judge
    from batchrun.cli.invoke import carry_out, make_invocation

    invocation, display = make_invocation(comparison["groups"][-1]["path"], given, PREFER_SETTINGS)
    code: int = Exit.BUG
    try:
        ending = carry_out(partial(judge, comparison, criterion), invocation)
        code = Exit.OUTSIDE_LIMITS if ending.tally.failed else Exit.OK
        code = exit_for(ending.stopped_by) if ending.stopped_by else code
    finally:
        display.close(is_success=code == Exit.OK)
    if cause := ending.stopped_by or (
        ending.commonest_failure and ending.commonest_failure[0].error
    ):
        terminal.say(f"The judge did not finish: {cause} Repeating this asks only for the rest.")
    if not invocation.config.settings.quiet:
        cost = f" and {dollars(usd)}" if (usd := ending.tally.cost_usd) else ""
        taken = f"{ending.tally.tokens:,} tokens{cost}"
        terminal.say(f"The judge has taken {taken} in all. Its reasons: {ending.path}")
    return code


def _print(comparison: Json) -> None:
    groups, flaky = comparison["groups"], comparison["flaky"]
    terminal.out(_table(groups))
    for path, state in {g["path"]: g["state"] for g in groups if g["state"] != "finished"}.items():
        terminal.out(f"{path}: the run is {state}, so its figures are partial.", "yellow")
    for group in groups:
        if notes := _notes(group, "preferences" in comparison):
            terminal.out(f"{group['name']}: {'; '.join(notes)}.", "yellow")
    if flaky:
        terminal.out(f"\nFlaky jobs ({len(flaky):,})", "bold")
        for job_id in flaky[:_MAX_FLAKY]:
            terminal.out(f"  {jsontext.shorten(job_id, 100)}")
        if (rest := len(flaky) - _MAX_FLAKY) > 0:
            terminal.out(f"  and {rest:,} more; see --json")


def _table(groups: list[Json]) -> str:
    rows = [[*_HEADINGS, "wins", "losses", "ties", "p"], *(list(_row(g)) for g in groups)]
    if all(g["rows"] == g["jobs"] for g in groups):
        for row in rows:
            del row[_HEADINGS.index("rows")]
    if all(g["against"] == groups[0]["name"] for g in groups[1:]):
        return terminal.table(rows, widest=200)
    # Names are long, so a group is pointed to by its line.
    lines = {g["name"]: f"#{at}" for at, g in reversed(list(enumerate(groups, 1)))}
    numbered = [["", *rows[0], "against"]]
    for at, g in enumerate(groups, 1):
        numbered.append([f"#{at}", *rows[at], lines.get(g["against"], UNKNOWN)])
    return terminal.table(numbered, left=2, widest=200)


def _row(g: Json) -> tuple[str, ...]:
    span = " to ".join(map(percent, g["interval"])) if g["interval"] else UNKNOWN
    quality = (percent(g["pass_rate"]), span, fraction(g["mean_score"]), count(g["failed"]))
    price = (dollars(g["cost_usd"]), seconds(g["latency_s"]["p50"]))
    p = g["p_value"]
    test = (
        count(g["wins"]),
        count(g["losses"]),
        count(g["ties"]),
        "<0.001" if p is not None and p < 0.001 else fraction(p),
    )
    return (g["name"], count(g["jobs"]), count(g["rows"]), *quality, *price, *test)


def _notes(g: Json, is_judged: bool) -> list[str]:
    """Why a line of the table may not mean what it seems to."""
    is_partly_paired = g["paired"] is not None and g["paired"] < g["checked"]
    notes = (
        (g["pending"], f"{g['pending']:,} pending"),
        (g["undecided"], f"{g['undecided']:,} left out, as a rule could not decide"),
        (g["ok"] and g["mean_score"] is None and not is_judged, "no job was scored"),
        (g.get("unjudged"), f"{count(g.get('unjudged'))} left out, as the judge gave no choice"),
        (is_partly_paired, f"{count(g['paired'])} of its scored jobs pair with {g['against']}"),
    )
    return [text for applies, text in notes if applies]
