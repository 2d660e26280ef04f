"""Joining runs, such as the shards of one file, into a new run folder."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.result import Result, Spent, Status, StopReason, Tally, timestamp
from batchrun.store import folder as layout
from batchrun.store.claim import check_is_free
from batchrun.store.folder import RunFolder
from batchrun.store.manifest import Manifest, Times, new_run_id
from batchrun.store.reader import StoredRun, decode_row, read_lines, row_at
from batchrun.store.writer import read_spent

_RANK = {Status.OK: 0, Status.FAILED: 1, Status.PENDING: 2}

# Among rows of equal rank, that of the run named later wins.
_CHOICES = """
SELECT run, offset, row_number() OVER (PARTITION BY id ORDER BY rank, run DESC) = 1 AS is_chosen
FROM rows ORDER BY position, run
"""


def merge(runs: Sequence[StoredRun], out: Path) -> None:
    check_is_free(out)
    folder = RunFolder(out, shared=all(run.manifest.settings.get("shared") for run in runs))
    with contextlib.closing(sqlite3.connect("")) as db, contextlib.ExitStack() as stack:
        files = [stack.enter_context(run.open_results()) for run in runs]
        _index(db, files)
        # Shards share one numbering. Runs of different files do not, and get a new one.
        (is_one_file,) = db.execute(
            "SELECT count(DISTINCT position) = count(*) AND count(DISTINCT id) = count(*) "
            "FROM (SELECT DISTINCT id, position FROM rows)"
        ).fetchone()
        folder.make_folder(out / layout.TRACES)
        totals = Tally()
        with folder.replacing(layout.RESULTS) as results, folder.create(layout.SUPERSEDED) as rest:
            for number, offset, is_chosen in db.execute(_CHOICES):
                row = row_at(files[number], offset)
                if is_chosen:
                    row.index = row.index if is_one_file else totals.jobs
                    _bring_files(row, runs[number], folder)
                    totals.add(row)
                (results if is_chosen else rest).write(jsontext.encode(row) + b"\n")
            _join(runs, layout.SUPERSEDED, rest)
    with folder.create(layout.JOBS) as jobs:
        _join(runs, layout.JOBS, jobs)
    _describe(runs, totals).save(folder)


def _index(db: sqlite3.Connection, files: Sequence[BinaryIO]) -> None:
    db.execute("CREATE TABLE rows (id, fingerprint, rank, position, run, offset)")
    db.executemany(
        "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)",
        (
            (row.id, row.fingerprint, _RANK[row.status], row.index, number, offset)
            for number, file in enumerate(files)
            for offset, row in read_lines(file, decode_row)
        ),
    )
    conflicts = "SELECT id FROM rows GROUP BY id HAVING min(fingerprint) != max(fingerprint)"
    if conflict := db.execute(conflicts).fetchone():
        raise UsageError(
            f"The runs hold different jobs under the id {conflict[0]!r}: their fingerprints "
            "differ. Merge only runs made with the same jobs and settings."
        )


def _bring_files(row: Result, run: StoredRun, folder: RunFolder) -> None:
    if row.trace is None:
        return
    old, new = layout.name_in(row.trace), layout.name_for(row.id)
    row.trace = layout.trace_path(new)
    row.artifacts = [f"artifacts/{new}/{path.split('/', 2)[-1]}" for path in row.artifacts]
    copies = {run.trace_file(old): row.trace}
    for area in layout.KEPT_AREAS:
        top = run.path / area / layout.name_in(old)
        for parent, _, names in os.walk(top):
            for path in (Path(parent, name) for name in names):
                copies[path] = f"{area}/{new}/{path.relative_to(top)}"
    for path, relative in copies.items():
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                folder.keep(relative, file)


def _join(runs: Sequence[StoredRun], name: str, target: BinaryIO) -> None:
    """Write the whole lines of each run's file *name*, once for files that are the same."""
    seen = set()
    for run in runs:
        with contextlib.suppress(FileNotFoundError), (run.path / name).open("rb") as file:
            if (digest := hashlib.file_digest(file, "sha256").digest()) not in seen:
                seen.add(digest)
                file.seek(0)
                target.writelines(line for line in file if line.endswith(b"\n"))


def _describe(runs: Sequence[StoredRun], totals: Tally) -> Manifest:
    manifests = [run.manifest for run in runs]
    # A killed shard has fewer rows than jobs. Runs of one shard overlap; different shards do not.
    jobs_by_shard: dict[str, int] = {}
    for manifest in sorted(manifests, key=lambda manifest: manifest.jobs):
        jobs_by_shard[str(manifest.settings.get("shard"))] = manifest.jobs
    jobs = max(totals.jobs, jobs_by_shard.get("None") or sum(jobs_by_shard.values()))
    is_whole = totals.ok + totals.failed == jobs
    reasons = (manifest.stop_reason for manifest in manifests if manifest.stop_reason)
    spent = [read_spent(RunFolder(run.path), run.manifest) for run in runs]
    return Manifest(
        run_id=new_run_id(),
        state="finished" if is_whole else "stopped",
        stop_reason=None if is_whole else next(reasons, StopReason.INTERRUPTED),
        source=manifests[0].source,
        jobs=jobs,
        settings=manifests[0].settings | {"shard": None},
        sandbox=next((manifest.sandbox for manifest in manifests if manifest.sandbox), None),
        times=Times(
            started_at=min(manifest.times.started_at for manifest in manifests),
            finished_at=timestamp(),
            duration_s=max(manifest.times.duration_s for manifest in manifests),
        ),
        totals=totals,
        spent=Spent(sum(part.tokens for part in spent), sum(part.usd for part in spent)),
        merged_from=[manifest.run_id for manifest in manifests],
    )
