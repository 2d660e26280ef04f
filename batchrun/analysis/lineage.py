"""How rows flow through a pipeline: the funnel, and each row's way back to its source."""

import contextlib
from collections.abc import Iterator

import msgspec

from batchrun.analysis import wording
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Result, Tally
from batchrun.store.manifest import Flow
from batchrun.store.reader import StoredRun

_MAX_DEPTH = 100


def funnel(run: StoredRun) -> list[Json]:
    """Each stage of a whole pipeline. A run whose rows passed an operator is its one stage."""
    if not run.manifest.stages:
        return [_figures(run.manifest.stage or run.manifest.source, run)] * bool(run.manifest.flow)
    begun = run.stages
    return [_figures(name, begun.get(name)) for name in run.manifest.stages]


def has_losses(stage: Json) -> bool:
    return any(stage[name] for name in ("not_ok", "filtered", "duplicates"))


def _figures(name: str, run: StoredRun | None) -> Json:
    if run is None:
        blank = dict.fromkeys(("jobs", "ok", "failed", "pending", "passed", "checked", "tokens"), 0)
        named = {"name": name, "state": "not begun", "source": None}
        return named | msgspec.structs.asdict(Flow()) | blank | {"cost_usd": None}
    state, manifest, tally = run.state, run.manifest, run.manifest.totals
    if tally is None or state in ("running", "killed"):
        tally = Tally()
        for row in StoredRun(run.path).rows():
            tally.add(row)
    jobs = max(manifest.jobs, tally.jobs)
    source = run.source
    return {
        "name": name,
        "state": state,
        "source": (source and source.manifest.stage) or manifest.jobs_file,
        **msgspec.structs.asdict(manifest.flow or Flow()),
        "jobs": jobs,
        "ok": tally.ok,
        "failed": tally.failed,
        "pending": jobs - tally.ok - tally.failed,
        "passed": tally.passed,
        "checked": tally.checked,
        "tokens": tally.tokens,
        "cost_usd": (tally.cost_usd or None) if tally.tokens else tally.cost_usd,
    }


def as_of_stage(row: Result, stage: StoredRun) -> Result:
    """Under an id that no other stage has."""
    row.id, row.source_id = f"{stage.path.name}: {row.id}", f"{stage.path.name}: {row.source_id}"
    return row


def ancestors(run: StoredRun, row: Result) -> Iterator[tuple[StoredRun, list[Result]]]:
    """The rows that it came from in each earlier run, the nearest first."""
    rows = [row]
    for _ in range(_MAX_DEPTH):
        if not (wanted := {each for row in rows for each in row.parents}):
            return
        if not (source := run.source):
            return
        run, rows = source, [each for each in source.rows() if each.id in wanted]
        yield run, rows


def children(run: StoredRun, row: Result) -> Iterator[tuple[StoredRun, list[Result]]]:
    """Those that came from it, in the other stages of its pipeline."""
    with contextlib.suppress(UsageError):
        stages = StoredRun(run.path.parent, as_whole=True).parts if run.manifest.stage else ()
        for stage in stages:
            if stage.earlier.get("") == run.path:
                yield stage, [each for each in stage.rows() if row.id in each.parents]


def table(stages: list[Json]) -> list[dict[str, str]]:
    """The funnel to read."""
    return [
        {
            "stage": each["name"],
            "state": each["state"],
            "rows in": wording.count(each["rows_in"]),
            "filtered": wording.count(each["filtered"]),
            "duplicates": wording.count(each["duplicates"]),
            **{name: wording.count(each[name]) for name in ("jobs", "failed", "pending")},
            "rows out": wording.count(each["ok"]),
            "passed": f"{each['passed']:,} of {each['checked']:,}" if each["checked"] else "",
            "tokens": wording.count(each["tokens"]),
            "cost": wording.dollars(each["cost_usd"]),
        }
        for each in stages
    ]
