"""The layout of a run folder, and the few ways in which files are made in it."""

import contextlib
import errno
import hashlib
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from batchrun.core.entries import EXECUTABLE, FILE, LINK, mode_of, stays_inside

RESULTS = "results.jsonl"
SUPERSEDED = "superseded.jsonl"
LEDGER = "ledger.sqlite"
ARCHIVE = "superseded"
JOBS = "jobs.jsonl"
MANIFEST = "run.json"
TRACES = "traces"
UNFINISHED = "unfinished"
PREFERENCES = "preferences"
RESULT_AREAS = ("artifacts", "workspaces")
KEPT_AREAS = (*RESULT_AREAS, UNFINISHED)
LOCK = ".batchrun-lock"
OWN = (MANIFEST, RESULTS, JOBS, SUPERSEDED, LEDGER, f"{LEDGER}-wal", TRACES, ARCHIVE, *KEPT_AREAS)

_is_plain = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}").fullmatch
_archive_in = re.compile(rf"{ARCHIVE}/[\w-]+/").match


def name_for(job_id: str) -> str:
    """A job's file name. No plain name has a dot, so none can equal a hashed one."""
    if _is_plain(job_id):
        return job_id
    slug = re.sub(r"[^a-z0-9]+", "-", job_id.lower())[:40].strip("-") or "job"
    return f"{slug}.{hashlib.sha256(job_id.encode()).hexdigest()[:16]}"


def trace_path(name: str) -> str:
    return f"{TRACES}/{name}.jsonl"


class Place(NamedTuple):
    """Where one row's files are: at the top of the run folder, or in an archive."""

    name: str
    archive: str = ""

    @classmethod
    def of(cls, trace: str) -> "Place":
        """The place that a row's `trace` names. It cannot lead outside the run folder."""
        archive, name = _archive_in(trace), trace.rpartition("/")[2].removesuffix(".jsonl")
        return cls(name if name.strip(".") else "_", archive[0] if archive else "")

    @property
    def trace(self) -> str:
        return self.archive + trace_path(self.name)

    @property
    def kept(self) -> list[str]:
        return [f"{self.archive}{area}/{self.name}" for area in KEPT_AREAS]

    @property
    def unfinished(self) -> str:
        return self.kept[-1]

    @property
    def paths(self) -> list[str]:
        return [self.trace, *self.kept]

    def artifact(self, name: str) -> str:
        return f"{self.archive}{KEPT_AREAS[0]}/{self.name}/{name}"


class RunFolder:
    def __init__(self, path: Path, shared: bool = False) -> None:
        self.path = path
        self.is_shared = shared
        self.file_mode = 0o666 if shared else 0o600
        self.folder_mode = 0o777 if shared else 0o700

    def make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self.make_folder(folder.parent)
            folder.mkdir(self.folder_mode, exist_ok=True)

    def descriptor(self, name: str, flags: int) -> int:
        return os.open(f"{self.path}/{name}", flags | os.O_CREAT, self.file_mode)

    def create(self, name: str) -> BinaryIO:
        return open(self.descriptor(name, os.O_WRONLY | os.O_TRUNC), "wb")

    @contextlib.contextmanager
    def synced(self, name: str) -> Iterator[BinaryIO]:
        """Write a file that is on disk when the block ends."""
        with self.create(name) as file:
            yield file
            file.flush()
            if file.tell():
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[BinaryIO]:
        """Write a file that takes the place of *name* whole and on disk, or not at all."""
        draft = f".{name}.new"
        try:
            with self.synced(draft) as file:
                yield file
            os.rename(self.path / draft, self.path / name)
        finally:
            (self.path / draft).unlink(missing_ok=True)
        sync_folder(self.path)

    def keep(self, relative: str, source: BinaryIO, mode: int = FILE) -> str:
        self.make_folder((path := self.path / relative).parent)
        if mode == LINK:
            path.unlink(missing_ok=True)
            path.symlink_to(os.fsdecode(source.read()))
            return relative
        with self.create(relative) as target:
            shutil.copyfileobj(source, target)
            if mode == EXECUTABLE:
                readers = os.fstat(target.fileno()).st_mode & 0o777
                with contextlib.suppress(PermissionError):  # on a disk that has no modes
                    os.fchmod(target.fileno(), readers | (readers & 0o444) >> 2)
        return relative

    def move(self, old: Place, new: Place) -> None:
        for source, target in zip(old.paths, new.paths, strict=True):
            if os.path.lexists(path := f"{self.path}/{source}"):
                self.make_folder((self.path / target).parent)
                os.rename(path, f"{self.path}/{target}")

    def clear(self, place: Place) -> None:
        for relative in place.paths:
            if os.path.lexists(path := f"{self.path}/{relative}"):
                remove(Path(path))

    def bring(self, run: Path, old: Place, new: Place, has_kept_files: bool = True) -> None:
        """Give a job the files that it has in another run. Raises FileNotFoundError.

        The trace is a hard link where it can be. Whoever adds to such a trace copies it first.
        """
        source, target = f"{run}/{old.trace}", f"{self.path}/{new.trace}"
        if not stat.S_ISREG((info := os.lstat(source)).st_mode):
            raise FileNotFoundError(errno.ENOENT, "Not a file", source)
        try:
            if info.st_uid != os.geteuid() or bool(info.st_mode & 0o077) != self.is_shared:
                raise PermissionError
            os.link(source, target)
        except OSError:
            (self.path / new.trace).unlink(missing_ok=True)
            with open(source, "rb") as file:
                self.keep(new.trace, file)
        for there, here in zip(old.kept, new.kept, strict=True) if has_kept_files else ():
            shutil.rmtree(self.path / here, ignore_errors=True)
            if here != new.unfinished:
                self._keep_all(run / there, here)
            elif (run / there).is_dir():  # which is its owner's alone, also in a shared run
                self.make_folder(self.path / here)
                with contextlib.suppress(PermissionError):
                    RunFolder(self.path)._keep_all(run / there, here)

    def _keep_all(self, source: Path, relative: str) -> None:
        for parent, folders, names in os.walk(source):
            for path in (Path(parent, name) for name in (*folders, *names)):
                mode, name = mode_of(path.lstat()), path.relative_to(source)
                if mode == LINK:
                    if stays_inside(target := os.readlink(path), len(name.parts) - 1):
                        self.keep(f"{relative}/{name}", io.BytesIO(os.fsencode(target)), LINK)
                elif mode:
                    with path.open("rb") as file:
                        self.keep(f"{relative}/{name}", file, mode)

    def forget_kept(self, name: str, areas: Sequence[str] = RESULT_AREAS) -> None:
        """Remove an earlier attempt's files, so that they do not pass for this one's."""
        for area in areas:
            shutil.rmtree(self.path / area / name, ignore_errors=True)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as exc:
        # Not every file system can sync a folder, and each refuses in its own way.
        if exc.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
    finally:
        os.close(descriptor)


def append(descriptor: int, data: bytes) -> None:
    """Add *data* to a file opened for appending: all of it, or on an error none."""
    written = 0
    try:
        while written < len(data):
            written += os.write(descriptor, data[written:])
    except OSError:
        if written:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
        raise


def trim(descriptor: int) -> None:
    """Cut off a last line that a killed run did not finish."""
    size = end = os.fstat(descriptor).st_size
    if size and os.pread(descriptor, 1, size - 1) == b"\n":
        return
    while end:
        start = max(0, end - 2**16)
        found = os.pread(descriptor, end - start, start).rfind(b"\n")
        end = start + found + 1
        if found >= 0:
            break
    if end < size:
        os.ftruncate(descriptor, end)
