"""A job's kept and attached files: as text, as a part of the page, or the reason for neither."""

import base64
import contextlib
import hashlib
from collections import Counter
from pathlib import Path
from typing import BinaryIO

from batchrun.analysis.page.parts import Parts
from batchrun.core.messages import Json
from batchrun.core.result import Result
from batchrun.store.reader import StoredRun

MAX_FILE_BYTES = 5 * 2**20
MAX_MEDIA_BYTES = 256 * 2**20
_PATCH = "changes.patch"
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFFWEBP": "image/webp",
    b"%PDF-": "application/pdf",
}


class Files:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._room = MAX_MEDIA_BYTES

    def kept(self, run: StoredRun, relative: str) -> Json:
        named = {"name": relative.split("/", 2)[-1]}
        if (data := _read(run.path / relative, within=run.path)) is None:
            return named | {"note": "It is no longer in the run folder, or cannot be read."}
        start = data[:4] + data[8:12] if data.startswith(b"RIFF") else data[:8]
        kind = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
        if kind:
            return named | self._media(kind, len(data), hashlib.sha256(data).hexdigest(), data)
        if b"\0" in data:
            return named | {"note": f"It is not text, a picture or a PDF. See {relative}."}
        cut = f"Only its first 5 MiB are shown and searched. See {relative}."
        note = cut if len(data) > MAX_FILE_BYTES else None
        return named | {"text": data[:MAX_FILE_BYTES].decode(errors="replace"), "note": note}

    def attached(self, run: StoredRun, file: Json) -> Json:
        """A trace holds only a reference. The original is shown if it is still what was sent."""
        name, size, digest = file["name"], file["size_bytes"], file["sha256"]
        data = None
        if self._fits(size) and f"file-{digest}" not in self._parts.sizes:
            # A name has lost any leading "..", or all but its last part if it was absolute.
            roots = [Path(root) for root in run.manifest.settings.get("allow_read") or ()]
            base = Path(run.manifest.jobs_folder or ".")
            found = (_read(folder / name) for folder in (base, Path(), *roots, *base.parents))
            data = next((d for d in found if d and hashlib.sha256(d).hexdigest() == digest), None)
        return {"name": f"Attached: {name}"} | self._media(file["media_type"], size, digest, data)

    def _fits(self, size: int) -> bool:
        return size <= min(MAX_FILE_BYTES, self._room)

    def _media(self, kind: str, size: int, digest: str, data: bytes | None) -> Json:
        """Equal files share one part."""
        if (part := f"file-{digest}") not in self._parts.sizes:
            if not self._fits(size):
                return {"note": "It is left out: a page takes files of 5 MiB, and 256 MiB in all."}
            if data is None:
                return {"note": "It is not shown, since the original has moved or changed."}
            self._parts.add(part, base64.b64encode(data).decode())
            self._room -= size
        return {"type": kind, "part": part}


def patch_size(run: StoredRun, row: Result) -> tuple[int, int, int] | None:
    """How many files the job's patch changes, and how many lines it adds and removes."""
    name = next((path for path in row.artifacts if path.split("/", 2)[-1] == _PATCH), None)
    if name is None or not (file := _open(run.path / name, within=run.path)):
        return None
    files, is_in_hunk, marks = 0, False, Counter[bytes]()
    with file:
        for line in file:
            if line.startswith(b"diff "):
                files, is_in_hunk = files + 1, False
            elif is_in_hunk := is_in_hunk or line.startswith(b"@@"):
                marks[line[:1]] += 1
    return files, marks[b"+"], marks[b"-"]


def _read(path: Path, within: Path | None = None) -> bytes | None:
    if file := _open(path, within):
        with file, contextlib.suppress(OSError):
            return file.read(MAX_FILE_BYTES + 1)
    return None


def _open(path: Path, within: Path | None) -> BinaryIO | None:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and (not within or path.resolve().is_relative_to(within)):
            return path.open("rb")
    return None
