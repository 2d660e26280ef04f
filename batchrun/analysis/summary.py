"""A run's figures, from one pass over its rows."""

import heapq
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from batchrun.analysis.causes import Causes
from batchrun.analysis.confusion import OTHER, Confusion
from batchrun.analysis.fields import Fields, check_groups, label_of
from batchrun.analysis.lineage import as_of_stage, funnel
from batchrun.analysis.statistics import Agreement, Group, pass_at_k, standard_error
from batchrun.core import jsontext
from batchrun.core.messages import BYTES_PER_TOKEN, Json
from batchrun.core.result import Result, Status
from batchrun.store.folder import SUPERSEDED, name_for, trace_path
from batchrun.store.reader import StoredRun
from batchrun.store.writer import read_running, spent_by

TOP = 5
MAX_GROUPS = 1000
MAX_TRACES_READ = 2000


class _Passes:
    """How many of each job's rows passed, and were checked. A variant is not a sample."""

    def __init__(self) -> None:
        self._variants: dict[str | None, dict[str, tuple[int, int]]] = defaultdict(dict)

    def add(self, row: Result) -> None:
        if row.passed is not None:
            jobs = self._variants[row.variant]
            passed, checked = jobs.get(row.source_id, (0, 0))
            jobs[row.source_id] = passed + row.passed, checked + 1

    def of_variant(self, variant: str) -> Json:
        jobs = Counter(self._variants[variant].values())
        return {"standard_error": standard_error(jobs), "pass_at_k": pass_at_k(jobs)}

    def figures(self) -> Json:
        samples = Counter(n for jobs in self._variants.values() for n in jobs.values())
        has_samples = any(checked > 1 for _, checked in samples)
        return {
            "standard_error": standard_error(
                self._joined() if len(self._variants) > 1 else samples
            ),
            "pass_at_k": pass_at_k(samples),
            "per_job": {
                f"{job} {variant}" if variant else job: {"passed": passed, "checked": checked}
                for variant, jobs in (self._variants.items() if has_samples else ())
                for job, (passed, checked) in jobs.items()
            },
        }

    def _joined(self) -> Counter[tuple[int, int]]:
        joined: dict[str, tuple[int, int]] = {}
        for jobs in self._variants.values():
            for job, (passed, checked) in jobs.items():
                so_far = joined.get(job, (0, 0))
                joined[job] = so_far[0] + passed, so_far[1] + checked
        return Counter(joined.values())


class _Labels:
    """The measures and the counts of labels, for all rows and for each group of --by."""

    def __init__(self) -> None:
        self._confusion, self._fields = Confusion(), Fields()
        self._groups: dict[str, Fields] = defaultdict(Fields)
        self._parts: dict[tuple[str | None, str | None], int] = {}
        self._part_of = array("I")

    def add(self, row: Result, group: str | None) -> None:
        self._confusion.add(len(self._part_of), row)
        self._part_of.append(self._parts.setdefault((group, row.variant), len(self._parts)))
        self._fields.add(row)
        if group is not None:
            self._groups[group].add(row)

    def of_all(self) -> Json:
        parts = [(None, variant) for _, variant in self._parts]
        tables = self._confusion.measures(lambda at: parts[self._part_of[at]])
        return {"confusion": tables[None], "fields": self._fields.figures()}

    def of_groups(self) -> Iterator[tuple[str, Json]]:
        parts = list(self._parts)
        tables = (
            self._confusion.measures(lambda at: parts[self._part_of[at]]) if self._groups else {}
        )
        for name, fields in sorted(self._groups.items()):
            yield name, {"confusion": tables[name], "fields": fields.figures()}


def summarize(run: StoredRun, by: str | None = None) -> Json:
    state = run.state
    whole, errors, warnings = Group(), Causes(), Causes()
    models: dict[str, Group] = defaultdict(Group)
    groups: dict[str, Group] = defaultdict(Group)
    variants: dict[str, Group] = defaultdict(Group)
    passes, labels, idle, agreement = _Passes(), _Labels(), IdleTools(), Agreement()
    counts = dict.fromkeys(("steps", "tool_calls", "retries", "attempts", "unpriced"), 0)
    counts["reviewed"], has_uncounted = 0, False
    slowest: list[tuple[float, str]] = []
    dearest: list[tuple[float, int, str]] = []
    traces: list[tuple[StoredRun, str | None]] = []
    for part, row in _rows_of(run):
        whole.add(row)
        models[row.model or "(none)"].add(row)
        label = None if by is None else label_of(row, by)
        if label is not None:
            groups[label := label if label in groups or len(groups) < MAX_GROUPS else OTHER].add(
                row
            )
        labels.add(row, label)
        if row.status is Status.FAILED:
            errors.add(row.reason, row.error or "", row.id)
        for warning in row.warnings:
            warnings.add(None, warning, row.id)
        if row.variant is not None:
            variants[row.variant].add(row)
        passes.add(row)
        if part is run:
            idle.add(row)
        if row.review:
            agreement.add(row.review.mark, row.scores)
            counts["reviewed"] += 1
        has_uncounted = has_uncounted or (row.steps > 0 and row.output_tokens is None)
        counts["steps"] += row.steps
        counts["tool_calls"] += row.tool_calls
        counts["retries"] += row.retries
        counts["attempts"] += row.attempts
        counts["unpriced"] += bool(row.steps) and row.cost_usd is None
        if row.attempts:
            _keep_top(slowest, (row.duration_s or 0.0, row.id))
            tokens = (row.input_tokens or 0) + (row.output_tokens or 0)
            _keep_top(dearest, (row.cost_usd or 0.0, tokens, row.id))
        if row.tool_calls and len(traces) <= MAX_TRACES_READ:
            traces.append((part, row.trace))
    check_groups(groups, by)

    manifest, parts = run.manifest, run.parts
    figures = whole.figures()
    without_row = (
        0 if run.where else max(0, sum(part.manifest.jobs for part in parts) - figures["jobs"])
    )
    return {
        "run_id": manifest.run_id,
        "path": jsontext.repair_text(str(run.path)),
        "state": state,
        "stages": funnel(run),
        "running": [job for part in parts if part.state == "running" for job in _running(part)],
        "stop_reason": manifest.stop_reason,
        "stop_message": manifest.stop_message,
        **msgspec.structs.asdict(manifest.times),
        **figures,
        "jobs": figures["jobs"] + without_row,
        "pending": figures["pending"] + without_row,
        **passes.figures(),
        **labels.of_all(),
        "agreement": agreement.figures(),
        **counts,
        "spent": msgspec.structs.asdict(spent_by(run)),
        "spent_elsewhere": _spent_elsewhere(run, has_uncounted, counts["retries"] > 0),
        "errors": errors.top("error", TOP),
        "warnings": warnings.top("warning", TOP),
        "run_warnings": [warning for part in parts for warning in part.manifest.warnings],
        "tools": _tool_use(traces[:MAX_TRACES_READ]),
        "idle_tools": idle.figures(run),
        "tools_are_sampled": len(traces) > MAX_TRACES_READ,
        "slowest": [{"id": job, "duration_s": s} for s, job in sorted(slowest, reverse=True)],
        "dearest": [
            {"id": job, "cost_usd": cost or None, "tokens": tokens}
            for cost, tokens, job in sorted(dearest, reverse=True)
            if cost or tokens
        ],
        "by_model": {name: group.figures() for name, group in sorted(models.items())},
        "by_variant": {
            name: group.figures() | passes.of_variant(name)
            for name, group in sorted(variants.items(), key=lambda item: item[1].first_index)
        },
        "by": by,
        "groups": {name: groups[name].figures() | own for name, own in labels.of_groups()},
    }


def _spent_elsewhere(run: StoredRun, has_uncounted: bool, has_retries: bool) -> list[str]:
    """What may have used tokens that no row shows."""
    manifests = [part.manifest for part in run.parts]
    causes = {
        "rows that --where leaves out": run.where,
        "a judge": any((m.scored_with or m.settings).get("judge_model") for m in manifests),
        "answers that were replaced": any((part.path / SUPERSEDED).exists() for part in run.parts),
        "jobs that were cut off": run.state != "finished"
        or any(m.times.resumed_at for m in manifests),
        "replies that broke off": has_retries,
        "replies that the server gave no count for, estimated by their size": has_uncounted,
    }
    return [cause for cause, applies in causes.items() if applies]


def _rows_of(run: StoredRun) -> Iterator[tuple[StoredRun, Result]]:
    for part in run.parts:
        for row in part.rows():
            yield part, row if part is run else as_of_stage(row, part)


def _running(run: StoredRun) -> Iterator[Json]:
    for job, since in read_running(run.path).items():
        events = run.last_attempt(trace_path(name_for(job)))
        if events and events[-1]["kind"] == "end" and events[-1]["status"] != Status.PENDING:
            continue
        replies = [event for event in events if event["kind"] == "response"]
        counts = (
            e["usage"][name] or 0 for e in replies for name in ("input_tokens", "output_tokens")
        )
        yield {
            "id": job,
            "step": len(replies),
            "tokens": sum(counts),
            "age_s": round(time.time() - since, 1),
            "last_command": _last_command(events, replies),
        }


def _last_command(events: list[Json], replies: list[Json]) -> str | None:
    """Of the last call that began: its command, or else its tool and arguments."""
    begun = next((e["id"] for e in events[::-1] if e["kind"] in ("call", "tool")), None)
    calls = (call for reply in replies[::-1] for call in reply["tool_calls"] if call["id"] == begun)
    if not (call := next(calls, None)):
        return None
    command = call["arguments"].get("command") if call["name"] == "bash" else None
    return jsontext.shorten(str(command or f"{call['name']} {jsontext.as_text(call['arguments'])}"))


def _keep_top(heap: list[Any], item: tuple[Any, ...]) -> None:
    (heapq.heappush if len(heap) < TOP else heapq.heappushpop)(heap, item)


def _tool_use(traces: list[tuple[StoredRun, str | None]]) -> Json:
    tools: dict[str, Counter[str]] = defaultdict(Counter)
    for run, trace in traces:
        for event in run.last_attempt(trace):
            if event["kind"] == "tool":
                tools[event["name"][:64]].update(calls=1, errors=int(event["is_error"]))
    ranked = sorted(tools.items(), key=lambda item: -item[1]["calls"])
    return {name: dict(counts) for name, counts in ranked[:20]}


_LEAST_JOBS = 100


class IdleTools:
    def __init__(self) -> None:
        self._asked = self._steps = self._calls = self._input_tokens = 0
        self._traces: list[str | None] = []

    def add(self, row: Result) -> None:
        self._calls += row.tool_calls
        if row.steps and not row.reused_from:
            self._asked += 1
            self._steps += row.steps
            self._input_tokens += row.input_tokens or 0
            if self._asked.bit_count() == 1:  # a few, from early and late
                self._traces.append(row.trace)

    def figures(self, run: StoredRun) -> Json | None:
        """By the definitions' size, so it is an estimate."""
        if self._calls or self._asked < _LEAST_JOBS or run.manifest.settings.get("tools"):
            return None
        sizes = [_size_of_tools(run, trace) for trace in self._traces]
        if not (tokens := sum(sizes) * self._steps // len(sizes) // BYTES_PER_TOKEN):
            return None
        if not self._input_tokens:
            return {"tokens": tokens, "share_of_input": None}
        tokens = min(tokens, self._input_tokens)
        return {"tokens": tokens, "share_of_input": tokens / self._input_tokens}


def _size_of_tools(run: StoredRun, trace: str | None) -> int:
    events = run.last_attempt(trace)
    if events and events[0].get("tools"):  # a vendor's request line has none of ours
        for event in events:
            if event["kind"] == "request" and (tools := event.get("body", {}).get("tools")):
                return len(jsontext.encode(tools))
    return 0
