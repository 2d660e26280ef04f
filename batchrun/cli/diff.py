"""batchrun diff"""

from pathlib import Path
from typing import Annotated

import typer

from batchrun.analysis import wording
from batchrun.cli import terminal
from batchrun.cli.options import JsonFlag
from batchrun.cli.runs import open_run
from batchrun.cli.terminal import Exit
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.store.finding import run_before

_TITLES = {
    "regressions": ("Regressions", "red"),
    "fixes": ("Fixes", "green"),
    "undecided": ("Undecided in one run, so neither better nor worse", "yellow"),
    "rules_differ": ("Other verdicts, but the rules differ. `score` both runs alike", "yellow"),
    "changed": ("Changed answers", "yellow"),
    "new": ("New jobs", "bold"),
    "missing": ("Missing jobs", "bold"),
    "not_compared": ("Pending in one run", "bold"),
}


def command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="[OLD] NEW", help="OLD defaults to the run before NEW.")
    ],
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit 1 if any job got worse.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """What changed between two runs, job by job."""
    from batchrun.analysis.diff import compare

    if len(runs) > 2:
        raise UsageError("diff takes one or two run folders: [OLD] NEW.")
    new = open_run(runs[-1])
    changes = compare(open_run(runs[0]) if len(runs) == 2 else run_before(new), new)
    if as_json:
        terminal.out_json(changes)
    else:
        _print(changes)
    if fail_on_regression and changes["regressions"]:
        raise typer.Exit(Exit.OUTSIDE_LIMITS)


def _print(changes: Json) -> None:
    for side in ("old", "new"):
        terminal.out("{}  {path} ({state})".format(side, **changes[f"{side}_run"]))
    kinds = (kind for kind in _TITLES if changes[kind] or kind not in ("undecided", "rules_differ"))
    counts = [f"{len(changes[kind]):,} {kind.replace('_', ' ')}" for kind in kinds]
    terminal.out(f"{', '.join(counts)}, {changes['unchanged']:,} unchanged\n")
    totals = (
        ("cost", changes["cost_usd"], wording.dollars),
        ("tokens", changes["tokens"], wording.count),
        ("latency p50", changes["latency_p50_s"], wording.seconds),
        ("latency p95", changes["latency_p95_s"], wording.seconds),
    )
    rows = [(name, show(t["old"]), show(t["new"]), _growth(t)) for name, t, show in totals]
    terminal.out(terminal.table([("", "old", "new", "change"), *rows]))
    for kind, (title, style) in _TITLES.items():
        if ids := changes[kind]:
            terminal.out(f"\n{title} ({len(ids):,})", style)
            lines = [_example(example) for example in changes["examples"].get(kind, ())]
            lines = lines or [f"  {jsontext.shorten(job_id, 100)}" for job_id in ids[:10]]
            rest = len(ids) - len(lines)
            terminal.out("\n".join(lines) + (f"\n  and {rest:,} more; see --json" if rest else ""))


def _growth(total: Json) -> str:
    return f"{total['change'] / total['old']:+.0%}" if total["old"] and total["new"] else "-"


def _example(example: Json) -> str:
    lines = [
        f"  {jsontext.shorten(example['id'], 100)}"
        + (" (another request or rule)" if example["edited"] else "")
    ]
    if example["old_id"] != example["id"]:
        lines[0] += f" (was {jsontext.shorten(example['old_id'], 100)})"
    for side in ("old", "new"):
        row = example[side]
        verdict = row["reason"] or ("ok" if row["passed"] is None else "did not pass")
        verdict = "passed" if row["passed"] else verdict
        lines.append(f"    {side}, {verdict}: {row['output'] or ''}")
    return "\n".join(lines)
