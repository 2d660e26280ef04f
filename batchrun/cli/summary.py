"""batchrun summary"""

from collections.abc import Iterator
from typing import Annotated

import typer

from batchrun.analysis.wording import count, dollars, percent, seconds
from batchrun.cli import terminal
from batchrun.cli.options import JsonFlag, RunArgument
from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.store.reader import StoredRun

_MAX_TABLE_ROWS = 40


def command(
    run: RunArgument,
    by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Group on a metadata field.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Counts, reasons, pass rate, tokens, cost and latency."""
    from batchrun.analysis.summary import summarize

    summary = summarize(StoredRun(run), by)
    if as_json:
        terminal.out_json(summary)
        return
    terminal.out(f"{summary['path']}: {summary['state']}", "bold")
    if summary["stop_reason"]:
        terminal.out(f"{summary['stop_reason']}: {summary['stop_message'] or ''}", "yellow")
    for label, text in _headlines(summary):
        terminal.out(f"  {label:<9}{text}")
    for title, text in _sections(summary):
        if text:
            terminal.out(f"\n{title}", "bold")
            terminal.out(text)


def _headlines(s: Json) -> Iterator[tuple[str, str]]:
    yield "jobs", f"{s['jobs']:,}: {s['ok']:,} ok, {s['failed']:,} failed, {s['pending']:,} pending"
    if s["reasons"]:
        yield "reasons", ", ".join(f"{n:,} {reason}" for reason, n in s["reasons"].items())
    if s["checked"]:
        rate = f"{percent(s['pass_rate'])}, standard error {percent(s['standard_error'])}"
        yield "passed", f"{s['passed']:,} of {s['checked']:,} ({rate})"
    if s["per_job"]:
        yield "", ", ".join(f"pass@{k} {percent(share)}" for k, share in s["pass_at_k"].items())
    cached = f" ({s['cached_tokens']:,} cached)" if s["cached_tokens"] else ""
    yield "tokens", f"{count(s['input_tokens'])} in{cached}, {count(s['output_tokens'])} out"
    if s["cost_usd"] is not None:
        unpriced = f", without {s['unpriced']:,} jobs that have no price" if s["unpriced"] else ""
        yield "cost", dollars(s["cost_usd"]) + unpriced
    yield "latency", ", ".join(f"{name} {seconds(value)}" for name, value in s["latency_s"].items())
    yield (
        "work",
        f"{s['steps']:,} replies, {s['tool_calls']:,} tool calls, {s['retries']:,} retries",
    )
    yield (
        "started",
        s["started_at"] + (f", ran {seconds(s['duration_s'])}" if s["finished_at"] else ""),
    )


def _sections(s: Json) -> Iterator[tuple[str, str]]:
    for title, field in (("Commonest errors", "error"), ("Commonest warnings", "warning")):
        yield title, "\n".join(_commonest(entry, field) for entry in s[f"{field}s"])
    if len(s["by_model"]) > 1:
        yield "By model", _groups(s["by_model"])
    yield f"By {s['by']}", _groups(s["groups"])
    weakest = sorted(s["per_job"].items(), key=lambda job: job[1]["passed"] / job[1]["checked"])
    shares = [(job, f"{n['passed']}/{n['checked']}") for job, n in weakest[:_MAX_TABLE_ROWS]]
    yield "Samples passed, weakest jobs first", terminal.table(shares)
    tools = [
        (name, f"{n['calls']:,} calls", f"{n['errors']:,} errors") for name, n in s["tools"].items()
    ]
    yield (
        "Tools" + (", from the first jobs" if s["tools_are_sampled"] else ""),
        terminal.table(tools),
    )
    yield "Slowest", terminal.table((job["id"], seconds(job["duration_s"])) for job in s["slowest"])
    dearest = [(j["id"], f"{j['tokens']:,} tokens", dollars(j["cost_usd"])) for j in s["dearest"]]
    yield "Dearest", terminal.table(dearest)


def _commonest(entry: Json, field: str) -> str:
    reason = f"{entry['reason']}: " if entry["reason"] else ""
    example = jsontext.shorten(entry["example"], 60)
    return f"  {entry['count']:,} x {reason}{jsontext.shorten(entry[field])} (as in {example})"


def _groups(groups: Json) -> str:
    if not groups:
        return ""
    largest = sorted(groups.items(), key=lambda group: -group[1]["jobs"])[:_MAX_TABLE_ROWS]
    rows = [("", "jobs", "ok", "failed", "passed", "tokens", "cost", "p50")]
    for name, g in largest:
        tokens = count((g["input_tokens"] or 0) + (g["output_tokens"] or 0))
        figures = (percent(g["pass_rate"]), tokens, dollars(g["cost_usd"]))
        counts = (count(g["jobs"]), count(g["ok"]), count(g["failed"]))
        rows.append((name, *counts, *figures, seconds(g["latency_s"]["p50"])))
    rest = len(groups) - len(largest)
    return terminal.table(rows) + (f"\n  and {rest:,} more; --json has them" if rest else "")
