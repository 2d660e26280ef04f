"""The runs in a folder: their figures, and deleting the older ones."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from batchrun.core import jsontext
from batchrun.core.errors import LockedError, UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Tally
from batchrun.store import folder as layout
from batchrun.store import format1
from batchrun.store.claim import holding_lock
from batchrun.store.manifest import read_manifest
from batchrun.store.reader import StoredRun
from batchrun.store.submitted import may_have_open_batch
from batchrun.store.writer import spent_by

# The manifest goes first, so that a run which is half deleted is no run.
_OWN = (*layout.OWN, "report.html", layout.LOCK)


def runs_below(top: Path, warn: Callable[[str], None]) -> list[StoredRun]:
    """Down to two levels, oldest first. No link is followed, and no run is looked into."""
    if not top.is_dir():
        raise UsageError(f"{top} is no folder. Name the one that holds your runs.")
    runs, level = [], [top]
    for _ in range(3):
        found = {folder for folder in level if os.path.exists(folder / layout.MANIFEST)}
        for folder in found:
            try:
                runs.append(StoredRun(folder, as_whole=True))
            except UsageError as exc:
                warn(f"warning: {exc}")
        inside = (path for folder in level if folder not in found for path in folder.glob("*"))
        level = [path for path in inside if path.is_dir() and not path.is_symlink()]
    return sorted(runs, key=lambda run: run.manifest.times.started_at)


def describe(run: StoredRun) -> Json:
    state, tally = run.state, run.manifest.totals
    if tally is None or state in ("running", "killed"):
        tally = Tally()
        for part in run.parts:
            for row in part.rows():
                tally.add(row)
    spent = spent_by(run)
    size, jobs = 0, max(run.manifest.jobs, tally.jobs)
    for parent, _, names in os.walk(run.path):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += os.lstat(f"{parent}/{name}").st_size
    return {
        "path": jsontext.repair_text(os.path.relpath(run.path)),
        "run_id": run.manifest.run_id,
        "started_at": run.manifest.times.started_at,
        "state": state,
        "jobs": jobs,
        "ok": tally.ok,
        "failed": tally.failed,
        "pending": jobs - tally.ok - tally.failed,
        "pass_rate": tally.pass_rate,
        "cost_usd": spent.usd or (None if spent.tokens else tally.cost_usd),
        "bytes": size,
    }


def _work_of(run: StoredRun) -> bytes:
    """A run replaces an older one only of the same input, and the same part of it."""
    manifest = run.manifest
    names = ("shard", "limit", "only") if manifest.was_only_tried else ("shard",)
    part = [manifest.settings.get(name) or None for name in names]
    return jsontext.encode([manifest.jobs_folder, manifest.jobs_file, part])


def prune(runs: list[StoredRun], keep: int) -> Iterator[Path]:
    """A person's files at the top of a run's folder stay, and then so does the folder."""
    newer = Counter[tuple[Path, bytes]]()
    for path, source in ((run.path, _work_of(run)) for run in reversed(runs)):
        try:
            with holding_lock(path):
                if read_manifest(path).state != "finished" or may_have_open_batch(path):
                    if newer[path.parent, source] >= max(keep, 1):  # later runs have done its work
                        for part in StoredRun(path, as_whole=True).parts:
                            layout.remove(part.path / layout.UNFINISHED)
                    continue
                newer[path.parent, source] += 1
                if newer[path.parent, source] <= keep:
                    continue
                stages = [each.parent for each in path.glob(f"*/{layout.MANIFEST}")]
                for folder in (path, *(stages if read_manifest(path).stages else ())):
                    for name in _OWN:
                        layout.remove(folder / name)
                    with contextlib.suppress(OSError):
                        folder.rmdir()
                format1.remove_leftovers(path)
        except LockedError:
            continue
        except OSError as exc:
            raise UsageError(f"Cannot delete {path}: {exc.strerror}. Check its owner.") from exc
        with contextlib.suppress(OSError):
            path.rmdir()
        yield path
