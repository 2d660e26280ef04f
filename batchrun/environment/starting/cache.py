"""What the cache's entries hold, and keeping it within its size. These functions block."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec

from batchrun.core import jsontext
from batchrun.core.slots import Slot, slots_in
from batchrun.environment.changes import Folder
from batchrun_sandbox import tree

_FORMAT = 1  # of what is cached


def key_of(*parts: object) -> str:
    return hashlib.sha256(jsontext.encode([_FORMAT, *parts], jsontext.SORTED)).hexdigest()[:32]


class CacheRecord(msgspec.Struct, kw_only=True):
    kind: str  # "image", "step", "workdir", "checkout", "setup" or "weights"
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


def seal(slot: Slot, draft: str, record: CacheRecord) -> None:
    record.folder = os.path.basename(draft)
    record.files, record.content_bytes, record.disk_bytes = _measure(draft)
    slot.seal(record)


def is_intact(folder: str, record: CacheRecord) -> bool:
    """A power cut or a cleaner of old files may have been at it."""
    return _measure(folder)[:2] == (record.files, record.content_bytes)


def _measure(folder: str) -> tuple[int, int, int]:
    found = [(info.st_size, tree.on_disk(info)) for _, info in Folder(folder).scan()]
    return len(found), sum(size for size, _ in found), sum(size for _, size in found)


def entries(cache: Path) -> list[Listed]:
    """Those that are whole, the last used first."""
    found = []
    for slot in slots_in(cache):
        with contextlib.suppress(FileNotFoundError):
            if it := slot.record(CacheRecord):
                found.append(Listed(slot.key, it.kind, it.source, it.disk_bytes, slot.used_at()))
    return sorted(found, key=lambda entry: -entry.used_at)


def trim(cache: Path, max_bytes: int) -> None:
    """Remove what was left half built, and the longest unused. What is in use stays."""
    for slot in slots_in(cache):
        if not slot.record(CacheRecord) and slot.lock(is_exclusive=True):
            slot.unlock() if slot.record(CacheRecord) else slot.remove()
    whole = entries(cache)
    total = sum(entry.bytes for entry in whole)
    for entry in reversed(whole):
        is_due = total > max_bytes or not max_bytes
        if is_due and (slot := Slot(cache, entry.key)).lock(is_exclusive=True):
            slot.remove()
            total -= entry.bytes
