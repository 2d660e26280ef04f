"""Finding the runs in a folder."""

import contextlib
import os
from pathlib import Path

from batchrun.core.errors import UsageError
from batchrun.store.folder import MANIFEST
from batchrun.store.reader import StoredRun
from batchrun.store.series import LATEST, behind_link


def run_folders(path: Path, depth: int) -> list[Path]:
    """The run that *path* names, or else the nearest ones up to *depth* levels below it."""
    if os.path.isfile(path) or os.path.exists(path / MANIFEST):
        return [path]
    for level in range(1, depth + 1):
        found = (manifest.parent for manifest in path.glob("*/" * level + MANIFEST))
        # A link to the latest run would hide the others, which lie a level further down.
        folders = {f.resolve(): f for f in found if f.suffix != LATEST or not f.is_symlink()}
        if folders:
            return sorted(folders.values())
    return []


def runs_in(path: Path) -> list[StoredRun]:
    """The run at *path*, or else the runs directly inside it, oldest first."""
    folders = run_folders(path, 1)
    if not folders and (deeper := run_folders(path, 2)):
        raise UsageError(
            f"{path} has no run directly in it. Name a folder that has, such as {deeper[0].parent}."
        )
    return sorted(map(StoredRun, folders or [path]), key=lambda run: run.manifest.times.started_at)


def hidden_by_link(path: Path) -> StoredRun | None:
    """If *path* is a `latest` link, the newest run that began after that one and never ended."""

    def began(run: StoredRun) -> str:
        return run.manifest.times.resumed_at or run.manifest.times.started_at

    unended = []
    for folder in behind_link(path):
        with contextlib.suppress(UsageError):
            if (run := StoredRun(folder, as_whole=True)).state in ("running", "killed"):
                unended.append(run)
    newest = max(unended, key=began, default=None)
    return newest if newest and began(newest) > began(StoredRun(path, as_whole=True)) else None


def run_before(run: StoredRun) -> StoredRun:
    """The last to start before *run* in its folder. One of the same jobs file comes first.

    For a stage, it is that stage of an earlier pipeline.
    """
    earlier, stage = [], run.manifest.stage
    series = run.path.parents[1] if stage else run.path.parent
    for manifest in series.glob(f"*/{stage}/{MANIFEST}" if stage else f"*/{MANIFEST}"):
        with contextlib.suppress(UsageError):
            other = StoredRun(manifest)
            if other.manifest.times.started_at < run.manifest.times.started_at:
                earlier.append(other)
    if not earlier:
        raise UsageError(f"{series} holds no earlier run. Name both OLD and NEW.")
    source = run.manifest.source
    return max(earlier, key=lambda r: (r.manifest.source == source, r.manifest.times.started_at))
