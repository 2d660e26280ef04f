"""What a job has changed in its workspace. These functions block.

A service of the job's may swap a folder for a link at any moment. So whatever reads a file's
content or changes it goes down from the root without following one.
"""

import contextlib
import errno
import io
import os
import stat
import time
from collections.abc import Iterator
from typing import BinaryIO

from batchrun.core import jsontext
from batchrun.core.entries import GONE, LINK, Entry, mode_of
from batchrun.core.messages import Json
from batchrun_sandbox import tree
from batchrun_sandbox.workspace import MAX_PATH_PARTS, Workspace

Changes = dict[str, int]  # each path's new mode
_Stamp = tuple[int, ...]
_MAX_FOLDER_BYTES = os.pathconf("/", "PC_PATH_MAX") - 258  # which leaves room for a name
_CHUNK_BYTES = 2**20
_MAX_EMPTY = 1000
_TICK_NS = 10**7  # by which the clock that dates files may be behind
_HAS_MOVED = (FileNotFoundError, NotADirectoryError)


class Folder:
    """A tree, as it is when each part is first looked at."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.too_deep: list[str] = []
        self.found_empty: set[str] = set()  # by `scan`
        self._is_folder = {"": True}

    def look(self, path: str) -> os.stat_result | None:
        # The count keeps a very deep path from using up the stack.
        if path.count("/") < MAX_PATH_PARTS and self.has_folder(path.rpartition("/")[0]):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return self._lstat(path)
        return None

    def has_folder(self, path: str) -> bool:
        if path not in self._is_folder:
            is_folder = (info := self.look(path)) is not None and stat.S_ISDIR(info.st_mode)
            self._is_folder[path] = is_folder and not self._is_too_deep(path)
        return self._is_folder[path]

    def is_empty(self, folder: str) -> bool:
        with os.scandir(f"{self.root}/{folder}") as entries:
            return next(entries, None) is None

    def names_in(self, path: str) -> list[str]:
        """The paths of what a folder holds."""
        if not self.has_folder(path):
            return []
        try:
            names = self._list(path)
        except PermissionError:
            self._unlock(path)
            names = self._list(path)
        return [f"{path}/{name}" for name in names] if path else names

    def scan(self, top: str = "") -> Iterator[tuple[str, os.stat_result]]:
        """All that is no folder, at or below *top*."""
        waiting = [top] if self.look(top) else []
        while waiting:
            if (info := self.look(path := waiting.pop())) is None:
                continue
            if stat.S_ISDIR(info.st_mode):
                waiting += (inside := self.names_in(path))
                if not inside:
                    self.found_empty.add(path)
            else:
                yield path, info

    def open(self, path: str, mode: int) -> BinaryIO:
        """A file that a service has just removed or replaced is empty."""
        if mode == GONE:
            return io.BytesIO()
        try:
            with self.above(path) as (parent, name):
                if mode == LINK:
                    return io.BytesIO(os.readlink(os.fsencode(name), dir_fd=parent))
                return _open_in(parent, name)
        except OSError as exc:
            if exc.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.EISDIR):
                return io.BytesIO()
            raise

    def target_of(self, link: str) -> str:
        return os.fsdecode(self.open(link, LINK).read())

    def remove(self, path: str) -> None:
        """Whatever is there, if anything."""
        if self.look(path):
            with contextlib.suppress(*_HAS_MOVED), self.above(path) as (parent, name):
                if self.has_folder(path):
                    tree.remove(name, parent)
                else:
                    os.unlink(name, dir_fd=parent)

    @contextlib.contextmanager
    def above(self, path: str) -> Iterator[tuple[int, str]]:
        """The descriptor of the folder that holds *path*, and its name in there."""
        *folders, name = path.split("/")
        here = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for folder in folders:
                here, left = os.open(folder, tree.FOLDER_FLAGS, dir_fd=here), here
                os.close(left)
            yield here, name
        finally:
            os.close(here)

    def entries(self, changes: Changes) -> Iterator[Entry]:
        """Deletions come first, since they make room."""
        for path, mode in sorted(changes.items(), key=lambda item: item[1] != GONE):
            yield Entry(path, mode, self.open(path, mode))

    def _lstat(self, path: str) -> os.stat_result:
        try:
            return os.lstat(f"{self.root}/{path}")
        except PermissionError:
            self._unlock(path.rpartition("/")[0])
            return os.lstat(f"{self.root}/{path}")

    def _unlock(self, folder: str) -> None:
        if not folder:
            return tree.keep_usable(self.root)
        with self.above(folder) as (parent, name):
            return tree.chmod(name, stat.S_IRWXU, parent)

    def _list(self, path: str) -> list[str]:
        try:
            with self.above(f"{path}/." if path else ".") as (folder, _):
                return os.listdir(folder)
        except _HAS_MOVED:
            return []

    def _is_too_deep(self, path: str) -> bool:
        is_short = len(os.fsencode(f"{self.root}/{path}")) < _MAX_FOLDER_BYTES
        if is_short and path.count("/") + 1 < MAX_PATH_PARTS:
            return False
        self.too_deep.append(path)
        return True


def _open_in(parent: int, name: str) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)

    try:
        return open(name, "rb", opener=opener)
    except PermissionError:
        old = stat.S_IMODE(os.lstat(name, dir_fd=parent).st_mode)
        tree.chmod(name, old | stat.S_IRUSR, parent)
        try:
            return open(name, "rb", opener=opener)
        finally:
            tree.chmod(name, old, parent)


class Baseline:
    """A workspace as its turn begins. *base* is the folder that it was laid out from."""

    def __init__(self, workspace: Workspace, base: str | None, noted: Json | None = None) -> None:
        """*noted* is the `note` of an earlier process."""
        self._workspace = workspace
        self._base = Folder(base) if base else None
        self.too_deep: list[str] = []
        self.not_files: list[str] = []  # pipes and the like, as of the last `changes`
        self._empty: set[str] = set()
        if noted:
            self._stamps = {path: tuple(stamp) for path, stamp in noted["stamps"].items()}
            self._empty_at_start, self.began_ns = set(noted["empty"]), int(noted["began_ns"])
        else:
            self._stamps = self._survey()
            self._empty_at_start, self.began_ns = self._empty, time.time_ns() - _TICK_NS

    @property
    def note(self) -> Json:
        seen = {"stamps": self._stamps, "empty": list(self._empty_at_start)}
        return {"base": self._base and self._base.root, "began_ns": self.began_ns, **seen}

    def anew(self) -> "Baseline":
        """The workspace as it is now."""
        return Baseline(self._workspace, self._base.root if self._base else None)

    def changes(self) -> Changes:
        before, now = self._stamps, self._survey()
        self.not_files = [path for path, stamp in now.items() if stamp[0] == GONE]
        changes = {}
        for path in sorted(before.keys() | now.keys()):
            if before.get(path) != (stamp := now.get(path)):
                mode = stamp[0] if stamp else GONE
                if (mode or self.at_start(path)) and not self._is_only_touched(path, mode):
                    changes[path] = mode
        return changes

    @property
    def emptied(self) -> list[str]:
        """The folders that the job made or left empty, as of the last `changes`."""
        names = self._empty - self._empty_at_start - {"", *self.too_deep}
        return sorted(name for name in names if jsontext.repair_text(name) == name)[:_MAX_EMPTY]

    def at_start(self, path: str) -> _Stamp | None:
        """The file's `outline` when the turn began."""
        if path in self._stamps:
            return self._stamps[path][:3] if self._stamps[path][0] else None
        return outline(self._base.look(path)) if self._base else None

    def had_folder(self, path: str) -> bool:
        in_base = self._base is not None and self._base.has_folder(path)
        return in_base or any(name.startswith(f"{path}/") for name in self._stamps)

    def _survey(self) -> dict[str, _Stamp]:
        """A stamp for at least each file that differs from the base."""
        if not self._workspace.folders:
            return {}
        view = Folder(self._workspace.root)
        self.too_deep, self._empty = view.too_deep, view.found_empty
        if self._base is None or (hints := self._workspace.changed()) is None:
            return {path: _stamp(info) for path, info in view.scan()}
        stamps, folders = {}, set()
        for path in hints:
            if view.has_folder(path):
                folders.add(path)
            else:
                stamps[path] = _stamp(view.look(path))
            # An overlay names a folder that was deleted or replaced, but not what it held.
            for old, _ in self._base.scan(path):
                if not mode_of(view.look(old)):
                    stamps[old] = _stamp(None)
        folders |= {os.path.dirname(path) for path, stamp in stamps.items() if stamp[0] == GONE}
        for folder in filter(view.has_folder, folders):
            with contextlib.suppress(PermissionError):
                if view.is_empty(folder):
                    self._empty.add(folder)
        return stamps

    def _is_only_touched(self, path: str, mode: int) -> bool:
        old = outline(self._base.look(path)) if self._base else None
        if not (self._base and old and old[0] == mode and old == self.at_start(path)):
            return False
        with (
            self._base.open(path, mode) as one,
            Folder(self._workspace.root).open(path, mode) as two,
        ):
            while (chunk := one.read(_CHUNK_BYTES)) == two.read(_CHUNK_BYTES):
                if not chunk:
                    return True
        return False


def outline(info: os.stat_result | None) -> _Stamp | None:
    """What a faithful copy of a file has in common with it."""
    return _stamp(info)[:3] if mode_of(info) else None


def _stamp(info: os.stat_result | None) -> _Stamp:
    if info is None or not (mode := mode_of(info)):
        return (GONE,)
    # A command can set the first time back, but not the second.
    return mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino
