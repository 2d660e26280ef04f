"""Files into a workspace and out of it, while none of its processes is alive.

The functions block, so they run in a thread.
"""

import contextlib
import hashlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import BinaryIO, Protocol

from batchrun.core import jsontext
from batchrun.core.entries import EXECUTABLE, FILE, FOLDER, LINK, Entry, mode_of, stays_inside
from batchrun.core.result import Outcome
from batchrun.environment.changes import Changes, Folder
from batchrun_sandbox import tree
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.workspace import Workspace

MAX_KEPT_FILES = 10_000
_CHUNK_BYTES = 2**20
_MAX_NAME_BYTES = 255
# Of the longest path that the system takes, this leaves some for the run folder's own.
_MAX_PATH_BYTES = 3000 if sys.platform == "linux" else 700

# "repo" is one git pack. "checkpoint", "kept" and "patch" are what an earlier turn changed.
# Before the patch itself come the files that went back to the commit, as gone, and empty folders.
# "image NAME" is an image's config, then its layers. "recipe" is a Dockerfile's steps, and
# "context KEY" what one of them copies. "tests" and "solution" are a task's folders.
Part = str


class Transfer(Protocol):
    """Where an attempt's files come from, and where those that it keeps go."""

    async def fetch(self, part: Part) -> Iterable[Entry]:
        """Going through the result blocks. Both steps may raise ValueError."""

    def keep(self, area: str, entry: Entry) -> str:
        """Store a file under "artifacts" or "workspaces". Returns its path in the run."""


def texts(files: Mapping[str, str]) -> Iterator[Entry]:
    return (Entry(name, FILE, io.BytesIO(text.encode())) for name, text in files.items())


def put(workspace: Workspace, entries: Iterable[Entry], check: Callable[[], None]) -> None:
    """Add files. Raises SandboxError if a folder or a link is in the way."""
    for name, mode, file in entries:
        with file:
            workspace.write(name, () if mode == LINK else _chunks(file, check), mode == EXECUTABLE)
            if mode == LINK:
                with Folder(workspace.root).above(name) as (parent, last):
                    os.unlink(last, dir_fd=parent)
                    os.symlink(file.read(), os.fsencode(last), dir_fd=parent)


def apply(workspace: Workspace, entries: Iterable[Entry], check: Callable[[], None]) -> None:
    """Make each path as its entry says, whatever is in the way."""
    for entry in entries:
        parts = entry.name.split("/")
        if {"", ".", ".."}.intersection(parts):
            raise SandboxError(f"{entry.name} is outside the workspace.")
        view = Folder(workspace.root)
        *above, _ = paths = ["/".join(parts[: n + 1]) for n in range(len(parts))]
        if view.has_folder(entry.name) and entry.mode != FOLDER:
            view.remove(entry.name)
        for path in paths if entry.mode else paths[-1:]:
            if not view.has_folder(path):
                view.remove(path)
        if entry.mode == FOLDER:
            workspace.make_folders(entry.name)
        elif entry.mode:
            workspace.make_folders("/".join(parts[:-1]))
            put(workspace, [entry], check)
            if entry.mode != LINK:
                with view.above(entry.name) as (parent, name):
                    tree.chmod(name, stat.S_IMODE(entry.mode), parent)
        else:
            with contextlib.suppress(OSError):  # as with git, no folder is left empty
                for path in filter(view.has_folder, reversed(above)):
                    with view.above(path) as (parent, name):
                        os.rmdir(name, dir_fd=parent)


def _chunks(file: BinaryIO, check: Callable[[], None]) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        check()
        yield chunk


def find(view: Folder, globs: Sequence[str]) -> Changes:
    """The files and links that *globs* match. Folders that none can reach are not read."""
    found: Changes = {}
    for glob in globs:
        tops = [""]
        for pattern in glob.partition("**")[0].split("/")[: -1 if "**" in glob else None]:
            names = (path for top in tops for path in view.names_in(top))
            tops = [path for path in names if _part_matches(pattern, path.rpartition("/")[2])]
        for path, info in (item for top in tops for item in view.scan(top)):
            if (mode := mode_of(info)) and matches(glob, path):
                found[path] = mode
    return found


def keep(
    view: Folder, files: Changes, area: str, transfer: Transfer, max_bytes: int, outcome: Outcome
) -> dict[str, str]:
    """Store *files*, but no link that leads elsewhere. Returns each one's path in the run."""
    kept: dict[str, str] = {}
    for name in (name for name, mode in files.items() if mode != LINK):
        max_bytes -= info.st_size if (info := view.look(name)) else 0
        if max_bytes < 0 or len(kept) == MAX_KEPT_FILES:
            outcome.warn(f"Not all {area} were kept: there are too many, or too large.")
            break
        with view.open(name, files[name]) as file:
            kept[name] = transfer.keep(area, Entry(_storable(name), files[name], file))
        if not keeps_its_name(name):
            outcome.warn(f"Some {area} were renamed: a name was too long, or not UTF-8.")
    links = {n: view.target_of(n) for n, mode in files.items() if mode == LINK}
    for name, target in _links_among(list(filter(keeps_its_name, kept)), links):
        file = io.BytesIO(os.fsencode(target))
        kept[name] = transfer.keep(area, Entry(name, LINK, file))
    if lost := sorted(links.keys() - kept.keys()):
        outcome.warn(f"Links to files that are not in {area}/ were not kept: {listed(lost)}.")
    return kept


def _links_among(files: list[str], links: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """In the run folder, a link that dangles or leaves would be a trap for whoever reads it."""
    known = set(files)
    for name in files if links else ():
        while (name := name.rpartition("/")[0]) and name not in known:
            known.add(name)
    for _ in range(8):  # links to links
        for name, target in links.items():
            if name in known or len(known) > 2 * MAX_KEPT_FILES or not keeps_its_name(name):
                continue
            goal = os.path.normpath(os.path.join(os.path.dirname(name), target))
            if goal in known and stays_inside(target, name.count("/")):
                known.add(name)
                yield name, target


def listed(names: Sequence[str]) -> str:
    """The first few of *names*, for a message."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(jsontext.shorten(jsontext.repair_text(n), 80) for n in names[:3]) + more


def keeps_its_name(name: str) -> bool:
    return _storable(name) == name


def _storable(name: str) -> str:
    """*name*, or if a row or the run folder cannot hold it, a like one that no other file gets."""
    parts = name.split("/")
    path = "/".join(part if _fits(part) else _stand_in(part, part) for part in parts)
    return _stand_in(parts[-1], name) if len(path.encode()) > _MAX_PATH_BYTES else path


def _fits(part: str) -> bool:
    return jsontext.repair_text(part) == part and len(part.encode()) <= _MAX_NAME_BYTES


def _stand_in(part: str, unique: str) -> str:
    stem, ending = os.path.splitext(jsontext.repair_text(part))
    return f"{stem[:40]}.{hashlib.sha256(os.fsencode(unique)).hexdigest()[:16]}{ending[:12]}"


def matches(glob: str, name: str) -> bool:
    """Whether *glob* matches the file or a folder above it. `**` spans folders; `*` does not."""
    parts = name.split("/")
    reached = {0}
    for pattern in glob.split("/"):
        if pattern == "**":
            reached = set(range(min(reached), len(parts)))
        else:
            reached = {
                at + 1 for at in reached if at < len(parts) and _part_matches(pattern, parts[at])
            }
        if not reached:
            return False
    return True


def _part_matches(pattern: str, part: str) -> bool:
    return part == pattern or fnmatchcase(part, pattern)
