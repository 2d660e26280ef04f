"""Files into a workspace and out of it. These functions block, so they run in a thread."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import BinaryIO, Protocol

import anyio.from_thread

from batchrun.core import jsontext
from batchrun.core.outcome import Outcome
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.workspace import Workspace

MAX_KEPT_FILES = 10_000
_CHUNK_BYTES = 2**20
_MAX_NAME_BYTES = 255
_MAX_DEPTH = 100
# Of the longest path that the system takes, this leaves some for the run folder's own.
_MAX_PATH_BYTES = 3000 if sys.platform == "linux" else 700


class Transfer(Protocol):
    """Where an attempt's inputs come from, and where the files that it keeps go."""

    def inputs(self) -> Iterable[tuple[str, bool, BinaryIO]]:
        """Each input's name, whether it is executable, and its open file."""

    def keep(self, area: str, name: str, file: BinaryIO) -> str:
        """Store a file under "artifacts" or "workspaces". Returns its path in the run."""


def write_files(workspace: Workspace, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        workspace.write(name, [text.encode()])


def fill(workspace: Workspace, files: Mapping[str, str], transfer: Transfer) -> None:
    for name, is_executable, file in transfer.inputs():
        with file:
            workspace.write(name, _chunks(file), is_executable)
    write_files(workspace, files)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        anyio.from_thread.check_cancelled()
        yield chunk


def keep(
    workspace: Workspace,
    globs: Sequence[str],
    area: str,
    transfer: Transfer,
    max_bytes: int,
    outcome: Outcome,
) -> list[str]:
    """Store the regular files that *globs* match, and return their paths in the run."""
    kept: list[str] = []
    unmatched = dict.fromkeys(globs)
    for name in workspace.files():
        if not (matching := [glob for glob in globs if _matches(glob, name)]):
            continue
        for glob in matching:
            unmatched.pop(glob, None)
        safe_name = _storable(name)
        try:
            with workspace.open(name) as file:
                max_bytes -= os.fstat(file.fileno()).st_size
                if max_bytes < 0 or len(kept) == MAX_KEPT_FILES:
                    outcome.warn(f"Not all {area} were kept: there are too many, or too large.")
                    break
                kept.append(transfer.keep(area, safe_name, file))
            if safe_name != name:
                outcome.warn(f"Some {area} were renamed: a name was too long, or not UTF-8.")
        except SandboxError as exc:
            outcome.warn(jsontext.repair_text(f"Not kept: {exc}"))
    if area == "artifacts":
        for glob in unmatched:
            outcome.warn(f"outputs: no regular file matches {glob}.")
    return sorted(kept)


def keeps_its_name(name: str) -> bool:
    return _storable(name) == name


def _storable(name: str) -> str:
    """*name*, or if a row or the run folder cannot hold it, a like one that no other file gets."""
    parts = name.split("/")
    path = "/".join(part if _fits(part) else _stand_in(part, part) for part in parts)
    if len(parts) > _MAX_DEPTH or len(path.encode()) > _MAX_PATH_BYTES:
        return _stand_in(parts[-1], name)
    return path


def _fits(part: str) -> bool:
    return jsontext.repair_text(part) == part and len(part.encode()) <= _MAX_NAME_BYTES


def _stand_in(part: str, unique: str) -> str:
    stem, ending = os.path.splitext(jsontext.repair_text(part))
    return f"{stem[:40]}.{hashlib.sha256(os.fsencode(unique)).hexdigest()[:16]}{ending[:12]}"


def _matches(glob: str, name: str) -> bool:
    """Whether *glob* matches the file or a folder above it. `**` spans folders; `*` does not."""
    parts = name.split("/")
    reached = {0}
    for pattern in glob.split("/"):
        if pattern == "**":
            reached = set(range(min(reached), len(parts)))
        else:
            reached = {
                at + 1
                for at in reached
                if at < len(parts) and (parts[at] == pattern or fnmatchcase(parts[at], pattern))
            }
        if not reached:
            return False
    return True
