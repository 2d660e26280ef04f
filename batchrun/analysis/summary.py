"""A run's figures, from one pass over its rows."""

import heapq
from collections import Counter, defaultdict
from typing import Any

import msgspec

from batchrun.analysis.statistics import Group, pass_statistics
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Status
from batchrun.store.folder import RunFolder
from batchrun.store.reader import StoredRun
from batchrun.store.writer import read_spent

TOP = 5
MAX_GROUPS = 1000
MAX_TRACES_READ = 2000
_MAX_DISTINCT_TEXTS = 5000


class _Commonest:
    """Counts texts, each with the first job that had it."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str | None, str]] = Counter()
        self._examples: dict[tuple[str | None, str], str] = {}

    def add(self, reason: str | None, text: str, job_id: str) -> None:
        key = reason, text[:500]
        if key not in self._counts and len(self._counts) >= _MAX_DISTINCT_TEXTS:
            key = reason, "(other texts)"
        self._counts[key] += 1
        self._examples.setdefault(key, job_id)

    def top(self, name: str) -> list[Json]:
        return [
            {"reason": key[0], name: key[1], "count": count, "example": self._examples[key]}
            for key, count in self._counts.most_common(TOP)
        ]


def summarize(run: StoredRun, by: str | None = None) -> Json:
    state = run.state
    whole, errors, warnings = Group(), _Commonest(), _Commonest()
    models: dict[str, Group] = defaultdict(Group)
    groups: dict[str, Group] = defaultdict(Group)
    samples: dict[str, tuple[int, int]] = {}
    counts = dict.fromkeys(("steps", "tool_calls", "retries", "attempts", "unpriced"), 0)
    slowest: list[tuple[float, str]] = []
    dearest: list[tuple[float, int, str]] = []
    traces: list[str | None] = []
    for row in run.rows():
        whole.add(row)
        models[row.model or "(none)"].add(row)
        if by is not None:
            label = _label(row.metadata, by.removeprefix("metadata."))
            groups[label if label in groups or len(groups) < MAX_GROUPS else "(other)"].add(row)
        if row.status is Status.FAILED:
            errors.add(row.reason, row.error or "", row.id)
        for warning in row.warnings:
            warnings.add(None, warning, row.id)
        if row.passed is not None:
            passed, checked = samples.get(row.source_id, (0, 0))
            samples[row.source_id] = passed + row.passed, checked + 1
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
            traces.append(row.trace)
    if by is not None and list(groups) == ["(none)"]:
        raise UsageError(f"No row has {by!r} in its metadata. Check the name.")

    manifest = run.manifest
    figures = whole.figures()
    without_row = max(0, manifest.jobs - figures["jobs"])
    has_samples = any(checked > 1 for _, checked in samples.values())
    return {
        "run_id": manifest.run_id,
        "path": jsontext.repair_text(str(run.path)),
        "state": state,
        "stop_reason": manifest.stop_reason,
        "stop_message": manifest.stop_message,
        **msgspec.structs.asdict(manifest.times),
        **figures,
        "jobs": figures["jobs"] + without_row,
        "pending": figures["pending"] + without_row,
        **pass_statistics(Counter(samples.values())),
        "per_job": {
            job: {"passed": passed, "checked": checked}
            for job, (passed, checked) in (samples.items() if has_samples else ())
        },
        **counts,
        "spent": msgspec.structs.asdict(read_spent(RunFolder(run.path), manifest)),
        "errors": errors.top("error"),
        "warnings": warnings.top("warning"),
        "run_warnings": manifest.warnings,
        "tools": _tool_use(run, traces[:MAX_TRACES_READ]),
        "tools_are_sampled": len(traces) > MAX_TRACES_READ,
        "slowest": [{"id": job, "duration_s": s} for s, job in sorted(slowest, reverse=True)],
        "dearest": [
            {"id": job, "cost_usd": cost or None, "tokens": tokens}
            for cost, tokens, job in sorted(dearest, reverse=True)
            if cost or tokens
        ],
        "by_model": {name: group.figures() for name, group in sorted(models.items())},
        "by": by,
        "groups": {name: group.figures() for name, group in sorted(groups.items())},
    }


def _keep_top(heap: list[Any], item: tuple[Any, ...]) -> None:
    (heapq.heappush if len(heap) < TOP else heapq.heappushpop)(heap, item)


def _label(metadata: Json, field: str) -> str:
    value: Any = metadata.get(field)
    if value is None and "." in field:
        value = metadata
        for part in field.split("."):
            value = value.get(part) if isinstance(value, dict) else None
    if value is None:
        return "(none)"
    return (value if isinstance(value, str) else jsontext.as_text(value))[:200]


def _tool_use(run: StoredRun, traces: list[str | None]) -> Json:
    tools: dict[str, Counter[str]] = defaultdict(Counter)
    for trace in traces:
        for event in run.last_attempt(trace):
            if event["kind"] == "tool":
                tools[event["name"][:64]].update(calls=1, errors=int(event["is_error"]))
    ranked = sorted(tools.items(), key=lambda item: -item[1]["calls"])
    return {name: dict(counts) for name, counts in ranked[:20]}
