"""A job's changes as one zip file: those to its workspace, its HOME, and its image's root.

These functions block.
"""

import contextlib
import errno
import io
import json
import os
import shutil
import stat
import time
import zipfile
from collections.abc import Callable
from typing import BinaryIO, NamedTuple, cast

from batchrun.core.entries import FILE, FOLDER, GONE, LINK, Entry, mode_of
from batchrun.environment import staging
from batchrun.environment.changes import Baseline, Folder
from batchrun_sandbox import tree
from batchrun_sandbox.root import OPAQUE
from batchrun_sandbox.workspace import Workspace

_INDEX = "index.json"  # the members are numbered, since a path need not be text
_WORK = ""
_TICK_S = 0.01  # of the clock that dates files


class _Item(NamedTuple):
    part: str  # _WORK, or the suffix of a folder beside it
    path: str
    mode: int  # 0 for a file that is gone
    size: int = 0
    mtime_ns: int = 0
    is_opaque: bool = False


def save(workspace: Workspace, baseline: Baseline, file: BinaryIO, max_bytes: int) -> None:
    """Raises OSError, with EFBIG for changes that are too large or nested too deep."""
    views = {_WORK: Folder(workspace.root)}
    for part in ("tmp", "root"):
        if (path := f"{workspace.path}.{part}") in workspace.folders:
            views[part] = Folder(path)
    changes = baseline.changes()
    paths = {part: _all_in(view) for part, view in views.items() if part != _WORK}
    paths[_WORK] = _with_parents(
        [*filter(changes.get, changes), *baseline.emptied, *baseline.not_files]
    )
    items = [_Item(_WORK, path, GONE) for path, mode in changes.items() if not mode]
    found = (_item(part, views[part], path) for part in views for path in paths[part])
    items += sorted(filter(None, found), key=lambda item: item.mtime_ns)
    is_too_deep = baseline.too_deep or any(view.too_deep for view in views.values())
    if is_too_deep or sum(item.size + 200 for item in items) > max_bytes:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_INDEX, json.dumps([baseline.began_ns, items]))
        for number, item in enumerate(items):
            if (mode := _entry_mode(item)) == LINK or stat.S_ISREG(item.mode):
                with (
                    views[item.part].open(item.path, mode) as source,
                    archive.open(str(number), "w") as target,
                ):
                    shutil.copyfileobj(source, target)


def is_whole(path: str | os.PathLike[str]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None and _INDEX in archive.namelist()
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
        return False


def restore(workspace: Workspace, file: BinaryIO, check: Callable[[], None]) -> None:
    """Over the starting state. Raises SandboxError or ValueError."""
    with file, zipfile.ZipFile(file) as archive:
        began_ns, listed = json.loads(archive.read(_INDEX))
        items = [_Item(*each) for each in listed]
        views = {_WORK: workspace, "tmp": workspace.home()}
        views |= {"root": workspace.view("root")} if workspace.image else {}
        if not {item.part for item in items} <= views.keys():
            raise ValueError("the checkpoint is of another job")
        for number, item in enumerate(items):
            mode = _entry_mode(item)
            has_content = mode == LINK or stat.S_ISREG(item.mode)
            source = archive.open(str(number)) if has_content else io.BytesIO()
            staging.apply(views[item.part], [Entry(item.path, mode, cast(BinaryIO, source))], check)
    # The starting state may have been built since, and make must still find the job's edits newer.
    now_ns = time.time_ns()
    dated = [
        item._replace(mtime_ns=now_ns + 1000 * number) if item.mtime_ns >= began_ns else item
        for number, item in enumerate(items)
    ]
    for item in sorted(dated, key=lambda item: item.path, reverse=True):
        if item.mode:
            _finish(Folder(views[item.part].root), item)
    time.sleep(len(items) / 1e6 + _TICK_S)  # so that what is written next is newer still


def _all_in(view: Folder) -> list[str]:
    paths = view.names_in("")
    for path in paths:
        paths += view.names_in(path)
    return paths


def _with_parents(paths: list[str]) -> list[str]:
    found = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return sorted(found)


def _item(part: str, view: Folder, path: str) -> _Item | None:
    """None for a socket, or for what a service has just removed."""
    if not (info := view.look(path)) or stat.S_ISSOCK(info.st_mode):
        return None
    is_opaque = False
    if part == "root" and stat.S_ISDIR(info.st_mode):
        with contextlib.suppress(PermissionError):
            is_opaque = OPAQUE in os.listxattr(f"{view.root}/{path}", follow_symlinks=False)
    size = info.st_size if mode_of(info) else 0
    return _Item(part, path, info.st_mode, size, info.st_mtime_ns, is_opaque)


def _entry_mode(item: _Item) -> int:
    """A special file starts as an empty one, which clears its way."""
    kinds = {0: GONE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
    return kinds.get(stat.S_IFMT(item.mode), FILE)


def _finish(view: Folder, item: _Item) -> None:
    with view.above(item.path) as (parent, name):
        if stat.S_ISFIFO(item.mode) or stat.S_ISCHR(item.mode):  # an overlay's mark of a deletion
            os.unlink(name, dir_fd=parent)
            os.mknod(name, stat.S_IFMT(item.mode), 0, dir_fd=parent)
        if item.is_opaque:
            os.setxattr(f"/proc/self/fd/{parent}/{name}", OPAQUE, b"y", follow_symlinks=False)
        os.utime(name, ns=(item.mtime_ns, item.mtime_ns), dir_fd=parent, follow_symlinks=False)
        tree.chmod(name, item.mode & 0o1777, parent)
