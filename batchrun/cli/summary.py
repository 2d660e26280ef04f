"""batchrun summary"""

from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from batchrun.analysis.wording import (
    UNKNOWN,
    count,
    dollars,
    fraction,
    percent,
    savings,
    seconds,
    several,
)
from batchrun.cli import terminal
from batchrun.cli.options import JsonFlag, RunArgument, WhereOption
from batchrun.cli.runs import open_run
from batchrun.core import jsontext
from batchrun.core.messages import Json

_MAX_TABLE_ROWS = 40
_MAX_CONFUSION_TABLES = 8
_MAX_CONFUSION_COLUMNS = _MAX_LABELS_LISTED = 12


def command(
    run: RunArgument,
    by: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="Group on a column of the input, or on data.NAME."),
    ] = None,
    where: WhereOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Counts, reasons, pass rates, tokens, cost and latency."""
    from batchrun.analysis import lineage
    from batchrun.analysis.summary import summarize

    summary = summarize(open_run(run, where, as_whole=True), by)
    if as_json:
        terminal.out_json(summary)
        return
    terminal.out(f"{summary['path']}: {summary['state']}", "bold")
    if summary["stop_reason"]:
        terminal.out(f"{summary['stop_reason']}: {summary['stop_message'] or ''}", "yellow")
    if len(stages := summary["stages"]) > 1 or any(map(lineage.has_losses, stages)):
        terminal.out(_table(lineage.table(summary["stages"]), left=2) + "\n")
    for label, text in _headlines(summary):
        terminal.out(f"  {label:<9}{text}")
    for title, text in _sections(summary):
        if text:
            terminal.out(f"\n{title}", "bold")
            terminal.out(text)


def _unit(s: Json) -> str:
    """With variants or samples a job has several rows, and it is those that are counted."""
    return "rows" if s["by_variant"] or s["per_job"] else "jobs"


def _headlines(s: Json) -> Iterator[tuple[str, str]]:
    counts = f"{s['jobs']:,}: {s['ok']:,} ok, {s['failed']:,} failed, {s['pending']:,} pending"
    yield _unit(s), counts
    if s["reasons"]:
        yield "reasons", ", ".join(f"{n:,} {reason}" for reason, n in s["reasons"].items())
    if s["checked"]:
        rate = f"{percent(s['pass_rate'])}, standard error {percent(s['standard_error'])}"
        yield "passed", f"{s['passed']:,} of {s['checked']:,} ({rate})"
    if s["unread"]:
        yield "", f"{s['unread']:,} unread: misses in which a rule found nothing to read"
    if undecided := s["undecided"]:
        yield "", f"a rule could not decide on {undecided:,}, which no rate here includes"
        yield (
            "",
            f"with those as misses, {percent(s['passed'] / (s['checked'] + undecided))} passed",
        )
    if s["per_job"]:
        yield "", ", ".join(f"pass@{k} {percent(share)}" for k, share in s["pass_at_k"].items())
    if s["reviewed"]:
        yield "reviewed", f"{s['reviewed']:,}, whose marks stand in these figures"
    if s["rules"]:
        yield "score", fraction(s["mean_score"])
    cached = f" ({s['cached_tokens']:,} cached)" if s["cached_tokens"] else ""
    yield "tokens", f"{count(s['input_tokens'])} in{cached}, {count(s['output_tokens'])} out"
    if s["cost_usd"] is not None:
        unpriced = (
            f", without {several(s['unpriced'], _unit(s)[:-1])} with no price"
            if s["unpriced"]
            else ""
        )
        yield "cost", dollars(s["cost_usd"]) + unpriced
    if saved := s["cache_saved_usd"]:
        yield (
            "cache",
            f"saved {dollars(saved)}"
            if saved > 0
            else f"cost {dollars(-saved)} more than it saved",
        )
    if idle := s["idle_tools"]:
        share = f", {percent(idle['share_of_input'])} of the input" * bool(idle["share_of_input"])
        yield "", f"no tool was called: --tools none would save about {idle['tokens']:,}{share}"
    if (more := s["spent"]["tokens"] - (s["input_tokens"] or 0) - (s["output_tokens"] or 0)) > 0:
        money = f" and {dollars(s['spent']['usd'])}" * bool(s["spent"]["usd"])
        in_all = f"{s['spent']['tokens']:,} tokens{money} in all"
        whose = " or ".join(s["spent_elsewhere"]) or "an earlier judge or jobs that were cut off"
        yield "spent", f"{in_all}; {more:,} are in no row, and went to {whose}"
    if s["reused"]:
        yield "reused", savings(s["reused"], s["saved_tokens"], s["saved_usd"])
    yield "latency", ", ".join(f"{name} {seconds(value)}" for name, value in s["latency_s"].items())
    replies, calls = several(s["steps"], "reply", "replies"), several(s["tool_calls"], "tool call")
    yield "work", f"{replies}, {calls}, {several(s['retries'], 'retry', 'retries')}"
    yield (
        "started",
        s["started_at"] + (f", ran {seconds(s['duration_s'])}" if s["finished_at"] else ""),
    )


def _sections(s: Json) -> Iterator[tuple[str, str]]:
    yield (
        "Running",
        _table(
            {
                "": job["id"],
                "step": count(job["step"]),
                "tokens": count(job["tokens"]),
                "age": seconds(job["age_s"]),
                "last command": job["last_command"] and jsontext.shorten(job["last_command"], 60),
            }
            for job in s["running"]
        ),
    )
    for title, field in (("Commonest errors", "error"), ("Commonest warnings", "warning")):
        yield title, "\n".join(_commonest(entry, field) for entry in s[f"{field}s"])
    yield "By rule", _rules(s)
    yield "Agreement with people", _agreement(s["agreement"])
    yield "By variant", _groups(s["by_variant"], _unit(s), is_in_order=True)
    if len(s["by_model"]) > 1:
        yield "By model", _groups(s["by_model"], _unit(s))
    yield f"By {s['by']}", _groups(s["groups"], _unit(s))
    for table in s["confusion"][:_MAX_CONFUSION_TABLES]:
        yield f"Labels of {_title(table)}", f"{_measures(table)}\n\n{_confusion(table['counts'])}"
    yield f"Labels by {s['by']}", _measures_by_group(s["groups"])
    yield "More labels", _rest(len(s["confusion"]) - _MAX_CONFUSION_TABLES).lstrip("\n")
    yield "Fields of the answers", _fields(s["fields"])
    weakest = sorted(s["per_job"].items(), key=lambda job: job[1]["passed"] / job[1]["checked"])
    shares = [(job, f"{n['passed']}/{n['checked']}") for job, n in weakest[:_MAX_TABLE_ROWS]]
    yield (
        "Samples passed, weakest jobs first",
        terminal.table(shares, widest=200) + _rest(len(weakest) - len(shares)),
    )
    tools = [
        (name, several(n["calls"], "call"), several(n["errors"], "error"))
        for name, n in s["tools"].items()
    ]
    yield (
        "Tools" + (", from the first jobs" if s["tools_are_sampled"] else ""),
        terminal.table(tools),
    )
    yield "Slowest", terminal.table((job["id"], seconds(job["duration_s"])) for job in s["slowest"])
    dearest = [(j["id"], f"{j['tokens']:,} tokens", dollars(j["cost_usd"])) for j in s["dearest"]]
    yield "Most expensive", terminal.table(dearest)


def _commonest(entry: Json, field: str) -> str:
    reason = f"{entry['reason']}: " if entry["reason"] else ""
    example = jsontext.shorten(entry["example"], 60)
    return f"  {entry['count']:,} x {reason}{jsontext.shorten(entry[field])} (as in {example})"


def _groups(groups: Json, unit: str, is_in_order: bool = False) -> str:
    ranked = sorted(groups.items(), key=lambda group: 0 if is_in_order else -group[1]["jobs"])
    return _table(
        {
            "": name,
            unit: count(g["jobs"]),
            **{column: count(g[column]) for column in ("ok", "failed")},
            "passed": percent(g["pass_rate"]),
            "score": fraction(g["mean_score"]) if g["rules"] else None,
            "undecided": g["undecided"] or None,
            "tokens": count((g["input_tokens"] or 0) + (g["output_tokens"] or 0)),
            "cost": dollars(g["cost_usd"]),
            "p50": seconds(g["latency_s"]["p50"]),
        }
        for name, g in ranked
    )


def _rules(s: Json) -> str:
    groups = s["by_variant"] or {None: s}
    return _table(
        (
            {
                "": name,
                "variant": variant,
                "passed": f"{rule['passed']:,} of {rule['checked']:,}" if rule["checked"] else None,
                "rate": percent(rule["pass_rate"]),
                "score": fraction(rule["mean_score"]),
                "of 5": None
                if rule["checked"] or rule["mean_score"] is None
                else f"{1 + 4 * rule['mean_score']:.2f}",
                "undecided": rule["undecided"] or None,
                "unread": rule["unread"] or None,
            }
            for name in s["rules"]
            for variant, group in groups.items()
            if (rule := group["rules"].get(name))
        ),
        left=2 if s["by_variant"] else 1,
    )


def _agreement(rules: Json) -> str:
    rows = (
        {
            "": name,
            "agreed": f"{a['agreed']:,} of {a['marked']:,}",
            "rate": percent(a["rate"]),
            "95% interval": a["interval"] and " to ".join(map(percent, a["interval"])),
            "kappa": fraction(a["kappa"]),
            "false passes": count(a["false_passes"]),
            "false misses": count(a["false_misses"]),
            "overruled in all": count(a["overruled"])
            if a["overruled"] > a["marked"] - a["agreed"]
            else None,
        }
        for name, a in rules.items()
    )
    return _table(rows)


def _title(table: Json) -> str:
    return jsontext.shorten(
        ", ".join(filter(None, (table["rule"], table["field"], table["variant"])))
    )


def _overall(table: Json) -> Json:
    rows = sum(sum(given.values()) for given in table["counts"].values())
    right = sum(given.get(label, 0) for label, given in table["counts"].items())
    quality = {"macro F1": fraction(table["macro_f1"]), "kappa": fraction(table["kappa"])}
    return {"rows": count(rows), "right": percent(right / rows), **quality}


def _measures(table: Json) -> str:
    labels = (
        {
            "": label,
            **{n: fraction(each[n]) for n in ("precision", "recall", "f1")},
            "support": count(each["support"]),
        }
        for label, each in table["labels"].items()
    )
    overall = ", ".join(f"{name} {value}" for name, value in _overall(table).items())
    return f"  {overall}\n{_table(labels)}"


def _measures_by_group(groups: Json) -> str:
    tables = [(name, table) for name, group in groups.items() for table in group["confusion"]]
    tables.sort(key=lambda each: _title(each[1]))
    return _table(({"of": _title(table), "": name, **_overall(table)} for name, table in tables), 2)


def _fields(fields: Json) -> str:
    lines = []
    for name, field in fields.items():
        counts = [f"{n:,} {jsontext.shorten(k, 40)}" for k, n in (field["counts"] or {}).items()]
        mean = [f"mean {field['mean']:,.6g}"] if field["mean"] is not None else []
        if said := [
            *mean,
            *counts[:_MAX_LABELS_LISTED],
            *["…"] * (len(counts) > _MAX_LABELS_LISTED),
        ]:
            lines.append((name, ", ".join(said)))
    return terminal.table(lines[:_MAX_TABLE_ROWS], 2, 600) + _rest(len(lines) - _MAX_TABLE_ROWS)


def _confusion(counts: dict[str, dict[str, int]]) -> str:
    columns = dict.fromkeys([*counts, *(got for given in counts.values() for got in given)])
    if len(columns) <= _MAX_CONFUSION_COLUMNS:
        rows = [(label, *(count(n.get(got, 0)) for got in columns)) for label, n in counts.items()]
        return terminal.table([("expected \\ got", *columns), *rows], widest=24)
    cells = ((label, got, n) for label, given in counts.items() for got, n in given.items())
    mistakes = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    return _table(({"expected": e, "got": g, "times": count(n)} for e, g, n in mistakes), left=2)


def _table(rows: Iterable[Json], left: int = 1) -> str:
    """The first rows under their headings, without the columns that none of them fills."""
    if not (every := list(rows)):
        return ""
    shown = every[:_MAX_TABLE_ROWS]
    columns = [name for name in shown[0] if any(row[name] is not None for row in shown)]
    cells = [[UNKNOWN if row[name] is None else row[name] for name in columns] for row in shown]
    return terminal.table([columns, *cells], left, widest=200) + _rest(len(every) - len(shown))


def _rest(left_out: int) -> str:
    return f"\n  and {left_out:,} more; --json has them" if left_out > 0 else ""
