"""Which folder a run uses, and the locks that keep two runs apart.

The kernel drops a lock when its process dies, so there is never a stale one.
"""

import contextlib
import fcntl
import glob
import hashlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from batchrun.core.errors import LockedError, UsageError
from batchrun.store import format1
from batchrun.store.folder import (
    JOBS,
    KEPT_AREAS,
    LEDGER,
    LOCK,
    MANIFEST,
    RESULTS,
    TRACES,
    RunFolder,
)
from batchrun.store.manifest import Manifest, read_manifest
from batchrun.store.series import LATEST, RUNS, newest_first
from batchrun.store.submitted import may_have_open_batch

_PLACEHOLDERS = re.compile(r"\{date\}|\{time\}")


class FolderClaim:
    """A run's folder, with its locks once `acquire` has been called."""

    def __init__(
        self,
        stem: str,
        out: str | None,
        *,
        shared: bool,
        resume: bool,
        reopen: Callable[[Path], bool],
        has_replies: Callable[[Path], bool] = lambda path: False,
        own_runs: Callable[[list[Path]], list[Path]] = list,
        is_pipeline: bool = False,
    ) -> None:
        """With no *out*, *resume* chooses among the series' *own_runs*.

        It takes the newest run with an open batch. Failing that, the newest of all, if it is
        unfinished or *reopen* says so. Failing that, the newest that *has_replies* for these jobs.
        """
        self._has_replies, self._own_runs = has_replies, own_runs
        self._out, self._shared, self._resume, self._reopen = out, shared, resume, reopen
        self._is_pipeline = is_pipeline
        self._locks: list[int] = []
        self._series = series = (RUNS / stem).absolute()
        self._now = datetime.now(UTC)
        self._series_lock: Path | None = series.with_name(f".{stem}{LOCK}")
        self._path = None
        if out is not None:
            named = Path(out).absolute()
            self._path = named_by(out, stem if resume else None)
            if _PLACEHOLDERS.search(str(named)):
                fixed = next(p for p in named.parents if not _PLACEHOLDERS.search(str(p)))
                pattern = os.fsencode(named.relative_to(fixed))
                self._series_lock = fixed / f".{hashlib.sha256(pattern).hexdigest()[:12]}{LOCK}"
            elif self._path.resolve().parent != series.resolve():
                self._series_lock = None
            if self._path.is_symlink():
                self._path = self._path.resolve()

    @classmethod
    def of_run(cls, path: Path, manifest: Manifest) -> "FolderClaim":
        """To change a run that exists, whatever its state."""
        is_shared = bool(manifest.settings.get("shared"))
        return cls(manifest.source, str(path), shared=is_shared, resume=True, reopen=bool)

    def find(self) -> tuple[RunFolder, Manifest | None]:
        """The folder, and the run that it already holds. Changes nothing."""
        folder = RunFolder(self._path or self._choose_in_series(), self._shared)
        if not (folder.path / MANIFEST).exists():
            check_is_free(folder.path)
            return folder, None
        if not self._resume:
            raise UsageError(
                f"{folder.path} already holds a run. Pass --resume to continue it, "
                "or name another folder with --out."
            )
        if bool((manifest := read_manifest(folder.path)).stages) != self._is_pipeline:
            what = "a pipeline" if manifest.stages else "a run that is no pipeline"
            raise UsageError(f"{folder.path} holds {what}. Name another folder with --out.")
        return folder, manifest

    def check_unlocked(self) -> None:
        for lock in (self._series_lock, self._path and self._path / LOCK):
            if lock and is_locked(lock):
                raise _locked(self._path or self._series)

    def acquire(self) -> tuple[RunFolder, Manifest | None]:
        maker = RunFolder(self._series, self._shared)
        if self._series_lock:
            self._lock(self._series_lock, maker)
        self._path = path = self._path or self._choose_in_series()
        if not (path / MANIFEST).exists():
            check_is_free(path)
            if path.is_dir() and not any(path.iterdir()) and not self._shared:
                with contextlib.suppress(PermissionError):  # a mount point may not be ours
                    path.chmod(0o700)
        self._lock(path / LOCK, maker)
        if self._resume:
            format1.finish_change(path)
        return self.find()

    def close(self) -> None:
        while self._locks:
            # Closing alone would leave it with a child that the caller forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(self._locks[-1], fcntl.LOCK_UN)
            os.close(self._locks.pop())

    def point_latest(self, folder: Path) -> None:
        if folder.resolve().parent == self._series.resolve():
            draft = self._series.with_name(f".{self._series.name}.latest.new")
            draft.unlink(missing_ok=True)
            draft.symlink_to(Path(self._series.name, folder.name))
            draft.rename(self._series.with_name(f"{self._series.name}{LATEST}"))

    def _choose_in_series(self) -> Path:
        if self._resume and (earlier := self._run_to_continue()):
            return earlier
        stamp = f"{self._now:%Y%m%dT%H%M%SZ}"
        names = itertools.chain([stamp], (f"{stamp}-{n}" for n in itertools.count(2)))
        return next(path for name in names if not (path := self._series / name).exists())

    def _run_to_continue(self) -> Path | None:
        runs = self._own_runs(newest_first(self._series))
        if with_batch := next(filter(may_have_open_batch, runs), None):
            return with_batch
        if runs and (read_manifest(runs[0]).state != "finished" or self._reopen(runs[0])):
            return runs[0]
        return next(filter(self._has_replies, runs), None)

    def _lock(self, path: Path, maker: RunFolder) -> None:
        maker.make_folder(path.parent)
        self._locks.append(os.open(path, os.O_RDWR | os.O_CREAT, maker.file_mode))
        # A reader holds the lock for an instant, to see whether the run is live.
        for _ in range(10):
            try:
                return fcntl.flock(self._locks[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
        raise _locked(self._out or self._series)


def named_by(out: str, resumed: str | None) -> Path:
    """The folder of --out. For a resume of the input *resumed*, an earlier day's open batch."""
    now, path = datetime.now(UTC), str(Path(out).absolute())
    if resumed and _PLACEHOLDERS.search(path):
        pattern = _PLACEHOLDERS.sub("[0-9]*[0-9]", glob.escape(path))
        for run in filter(may_have_open_batch, map(Path, sorted(glob.glob(pattern)))):
            if read_manifest(run).source == resumed:
                return run
    return Path(path.replace("{date}", f"{now:%Y-%m-%d}").replace("{time}", f"{now:%H%M%S}"))


@contextlib.contextmanager
def holding_lock(run: Path) -> Iterator[None]:
    with (run / LOCK).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _locked(run) from None
        yield


def _locked(what: object) -> LockedError:
    return LockedError(f"Another run holds the lock on {what}. Wait for it, or use another --out.")


def check_is_free(path: Path) -> None:
    """Refuse a folder in which a new run would overwrite someone's files."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. --out names a folder, which gets {RESULTS}.")
    # With our lock beside it, a ledger is that of a run which ended before it had begun.
    ledger = [] if (path / LOCK).exists() else [LEDGER]
    for name in (MANIFEST, RESULTS, JOBS, TRACES, *KEPT_AREAS, *ledger):
        if os.path.lexists(path / name):
            raise UsageError(f"{path} already has {name}. Name a new folder with --out.")


def is_locked(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as exc:
        return isinstance(exc, BlockingIOError)
    return False
