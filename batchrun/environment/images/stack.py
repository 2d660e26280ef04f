"""Layers, read as an overlay would show them, and copying between them. These functions block.

Links are followed as if the stack were the root, so nothing outside it is read or written.
"""

import contextlib
import fnmatch
import glob
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence

from batchrun.core.entries import Entry
from batchrun.environment.images import layers
from batchrun_sandbox import tree
from batchrun_sandbox.root import OPAQUE
from batchrun_sandbox.workspace import MAX_PATH_PARTS

NAMED = "./"  # before the name of a file that was itself a source, and not within one


class Stack:
    """Paths start with a slash, and the root itself is ""."""

    def __init__(
        self, folders: Sequence[str], is_hidden: Callable[[str, str], bool] = lambda *_: False
    ) -> None:
        """The lowest comes first. *is_hidden* is given a path, and the real one."""
        self._folders, self._is_hidden = folders, is_hidden

    def resolve(self, path: str) -> str:
        return layers.resolve(path, self.real)

    def real(self, path: str) -> str | None:
        """Of a path whose folder is resolved."""
        return next(iter(self._holders(path)), None)

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(_mode(self.real(path)))

    def entries(self, patterns: Iterable[str]) -> Iterator[Entry]:
        """What COPY takes: each file that matches, and what is in each folder. Raises ValueError.

        An entry's mode is the file's own.
        """
        for pattern in patterns:
            found = [(path, self.resolve(path)) for path in self._matching(pattern)]
            found = [(path, to) for path, to in found if self.real(to)]
            if not found and pattern == glob.escape(pattern):
                raise ValueError(f"there is no {pattern[:200]}, or it is ignored or outside")
            for path, to in found:
                if self.is_folder(to):
                    yield from self._below(to, "")
                else:
                    yield from self._entry(to, NAMED + path.rpartition("/")[2])

    def _matching(self, pattern: str) -> list[str]:
        paths = [""]
        for part in filter(None, pattern.split("/")):
            if part == glob.escape(part):
                paths = [f"{path}/{part}" for path in paths]
            else:
                inside = ((path, self._names_in(self.resolve(path))) for path in paths)
                paths = [
                    f"{path}/{n}" for path, names in inside for n in fnmatch.filter(names, part)
                ]
        return paths

    def _below(self, folder: str, prefix: str) -> Iterator[Entry]:
        if prefix.count("/") >= MAX_PATH_PARTS:
            raise ValueError(f"{prefix[:200]} is nested too deep")
        for name in self._names_in(folder):
            yield from self._entry(path := f"{folder}/{name}", prefix + name)
            if self.is_folder(path):
                yield from self._below(path, f"{prefix}{name}/")

    def _entry(self, path: str, name: str) -> Iterator[Entry]:
        mode = _mode(real := self.real(path))
        if real and stat.S_ISREG(mode):
            yield Entry(name, mode, open(real, "rb"))  # noqa: SIM115
        elif real and stat.S_ISLNK(mode):
            yield Entry(name, mode, io.BytesIO(os.fsencode(os.readlink(real))))
        elif stat.S_ISDIR(mode):
            yield Entry(name, mode, io.BytesIO())

    def _names_in(self, folder: str) -> list[str]:
        holders = self._holders(folder) if self.is_folder(folder) else ()
        return sorted({name for real in holders for name in os.listdir(real)})

    def _holders(self, path: str) -> list[str]:
        """The real paths that make it up, the top one first. Only a folder has several."""
        holders, so_far = list(reversed(self._folders)), ""
        for part in filter(None, path.split("/")):
            above, holders, so_far = holders, [], f"{so_far}/{part}"
            for real in (f"{each}/{part}" for each in above if stat.S_ISDIR(_mode(each))):
                if not (mode := _mode(real)) or self._is_hidden(so_far, real):
                    continue
                if stat.S_ISDIR(mode) or not (holders or stat.S_ISCHR(mode)):
                    holders.append(real)
                if not stat.S_ISDIR(mode) or _is_opaque(real):
                    break
        return holders


def add(
    below: Sequence[str], layer: str, entries: Iterable[Entry], to: str, mode: int | None = None
) -> None:
    """Write *entries* into the new *layer*, as COPY would. *to* ends in / if it is a folder."""
    stack = Stack([*below, layer])

    def make_folder(path: str) -> None:
        if path and not stat.S_ISDIR(_mode(layer + path)):
            make_folder(path.rpartition("/")[0])
            if (old := _mode(stack.real(path))) and not stat.S_ISDIR(old):
                raise ValueError(f"{path[:200]} is a file, where a folder is needed")
            os.mkdir(layer + path)
            os.chmod(layer + path, stat.S_IMODE(old) or 0o755)

    if is_into := to.endswith("/") or stack.is_folder(stack.resolve(to)):
        make_folder(stack.resolve(to))
    for name, own, file in entries:
        with file:
            path = to if name.startswith(NAMED) and not is_into else f"{to}/{name}"
            if stat.S_ISDIR(own):
                make_folder(path := stack.resolve(path))
                os.chmod(layer + path, (mode or own) & 0o1777 | stat.S_IRWXU)
                continue
            folder, _, last = path.rpartition("/")
            make_folder(folder := stack.resolve(folder))
            if stat.S_ISDIR(_mode(real := f"{layer}{folder}/{last}")):
                tree.remove(real)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(real)
            if stat.S_ISLNK(own):
                os.symlink(os.fsdecode(file.read()), real)
                continue
            with open(real, "xb") as copy:
                shutil.copyfileobj(file, copy)
            os.chmod(real, (mode or own) & 0o777 | stat.S_IRUSR | stat.S_IWUSR)
            with contextlib.suppress(io.UnsupportedOperation):  # for make, which goes by times
                info = os.fstat(file.fileno())
                os.utime(real, ns=(info.st_atime_ns, info.st_mtime_ns))


def _mode(real: str | None) -> int:
    try:
        return os.lstat(real).st_mode if real else 0
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _is_opaque(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return OPAQUE in os.listxattr(folder)
    return False
