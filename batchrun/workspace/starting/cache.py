"""Folders that are kept between runs. These functions block.

An entry is whole once its record is there, and never changes after that. Its lock is shared
while it is in use, and exclusive to build or remove it, so a kill leaves nothing held.
"""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from batchrun.workspace.changes import Folder
from batchrun_sandbox import tree

_RECORD = "record.json"
_is_lock = re.compile(r"[0-9a-f]{32}\.lock").fullmatch


class Record(msgspec.Struct, kw_only=True):
    kind: str  # "image", "checkout" or "setup"
    source: str
    notes: list[str] = []  # for each job that starts from it
    crlf: list[str] = []  # files whose line ends the checkout has converted
    records_path: bool = False
    env: dict[str, str] = {}  # an image's, as is the next
    working_dir: str = ""
    folder: str = ""
    files: int = 0
    content_bytes: int = 0
    disk_bytes: int = 0


class Listed(msgspec.Struct):
    key: str
    kind: str
    source: str
    bytes: int
    used_at: float


def location(given: str | None, environ: Mapping[str, str]) -> Path:
    usual = environ.get("XDG_CACHE_HOME", "")
    usual = usual if os.path.isabs(usual) else os.path.expanduser("~/.cache")
    return Path(os.path.realpath(given or f"{usual}/batchrun"))


class Slot:
    """One entry's place, and this process's lock on it."""

    def __init__(self, cache: "Cache", key: str) -> None:
        self._top, self._lock_path = cache.top / key, cache.top / f"{key}.lock"
        self._lock: int | None = None

    def lock(self, is_exclusive: bool) -> bool:
        self.unlock()
        self._lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            kind = fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH
            fcntl.flock(self._lock, kind | fcntl.LOCK_NB)
            # Whoever removes an entry removes its lock too.
            if os.path.samestat(os.fstat(self._lock), self._lock_path.stat()):
                return True
        self.unlock()
        return False

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def record(self) -> Record | None:
        try:
            return msgspec.json.decode((self._top / _RECORD).read_bytes(), type=Record)
        except (FileNotFoundError, ValueError):
            return None

    def path_of(self, record: Record) -> str:
        return str(self._top / record.folder)

    def is_intact(self, record: Record) -> bool:
        """A power cut or a cleaner of old files may have been at it."""
        return _measure(self.path_of(record))[:2] == (record.files, record.content_bytes)

    def note_use(self) -> None:
        os.utime(self._top / _RECORD)

    def used_at(self) -> float:
        return (self._top / _RECORD).stat().st_mtime

    def draft(self) -> str:
        """An empty folder. Its name is new, since a killed run's git may still be writing."""
        self._empty()
        self._top.mkdir(0o700, exist_ok=True)
        return tempfile.mkdtemp(prefix="", dir=self._top)

    def seal(self, draft: str, record: Record) -> None:
        assert self._lock is not None
        record.folder = os.path.basename(draft)
        record.files, record.content_bytes, record.disk_bytes = _measure(draft)
        (new := self._top / f"{_RECORD}.new").write_bytes(msgspec.json.encode(record))
        new.rename(self._top / _RECORD)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def remove(self) -> None:
        self._empty()
        self._lock_path.unlink(missing_ok=True)
        self.unlock()

    def _empty(self) -> None:
        (self._top / _RECORD).unlink(missing_ok=True)
        tree.remove(str(self._top))


def _measure(folder: str) -> tuple[int, int, int]:
    found = [(info.st_size, tree.on_disk(info)) for _, info in Folder(folder).scan()]
    return len(found), sum(size for size, _ in found), sum(size for _, size in found)


class Cache:
    def __init__(self, folder: Path) -> None:
        self.top = folder / "states"

    def make(self) -> None:
        self.top.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.top).close()

    def entries(self) -> list[Listed]:
        """Those that are whole, the last used first."""
        found = []
        for key, slot in self._slots():
            with contextlib.suppress(FileNotFoundError):
                if it := slot.record():
                    found.append(Listed(key, it.kind, it.source, it.disk_bytes, slot.used_at()))
        return sorted(found, key=lambda entry: -entry.used_at)

    def trim(self, max_bytes: int) -> None:
        """Remove what was left half built, and the longest unused. What is in use stays."""
        for _, slot in self._slots():
            if not slot.record() and slot.lock(is_exclusive=True):
                slot.unlock() if slot.record() else slot.remove()
        entries = self.entries()
        total = sum(entry.bytes for entry in entries)
        for entry in reversed(entries):
            is_due = total > max_bytes or not max_bytes
            if is_due and (slot := Slot(self, entry.key)).lock(is_exclusive=True):
                slot.remove()
                total -= entry.bytes

    def _slots(self) -> Iterator[tuple[str, Slot]]:
        for name in filter(_is_lock, os.listdir(self.top) if self.top.is_dir() else ()):
            yield (key := name.removesuffix(".lock")), Slot(self, key)
