"""Walking a folder that a command may be changing.

No link is followed, depth costs neither stack nor descriptors, and a walk never leaves its
folder. A walk that races with a rename may end early.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_BLOCK_BYTES = 4096

# A folder's descriptor, its path below the top, and one entry's name and status.
Entry = tuple[int, list[str], str, os.stat_result]


def unlock(name: str, parent: int | None = None) -> None:
    """Give the owner back the use of a folder."""
    # The last two errors mean that it has just been swapped for a link.
    with contextlib.suppress(OSError, NotImplementedError, ValueError):
        os.chmod(name, stat.S_IRWXU, dir_fd=parent, follow_symlinks=False)


def walk(top: str, needs: int = stat.S_IRUSR | stat.S_IXUSR) -> Iterator[Entry]:
    """Yield everything below *top*, each folder after its content.

    Folders that lack the permissions *needs* are unlocked, so that nothing can hide in them.
    """
    if os.lstat(top).st_mode & needs != needs:
        unlock(top)
    here = os.open(top, FOLDER_FLAGS)
    try:
        path: list[str] = []
        levels = [(os.fstat(here), os.listdir(here))]
        while True:
            if names := levels[-1][1]:
                name = names.pop()
                try:
                    info = os.lstat(name, dir_fd=here)
                    below = _enter(here, name, info, needs) if stat.S_ISDIR(info.st_mode) else None
                except OSError:
                    continue
                if below is None:
                    yield here, path, name, info
                    continue
                here, left = below, here
                os.close(left)
                path.append(name)
                levels.append((os.fstat(here), os.listdir(here)))
            elif path:
                info, _ = levels.pop()
                here, left = os.open("..", FOLDER_FLAGS, dir_fd=here), here
                os.close(left)
                if not os.path.samestat(os.fstat(here), levels[-1][0]):
                    return
                name = path.pop()
                yield here, path, name, info
            else:
                return
    finally:
        os.close(here)


def _enter(parent: int, name: str, info: os.stat_result, needs: int) -> int:
    if info.st_mode & needs != needs:
        unlock(name, parent)
    return os.open(name, FOLDER_FLAGS, dir_fd=parent)


def remove(top: str) -> None:
    """Delete *top* and all below it, as far as that is possible."""
    with contextlib.suppress(OSError):
        for parent, _, name, info in walk(top, needs=stat.S_IRWXU):
            with contextlib.suppress(OSError):
                (os.rmdir if stat.S_ISDIR(info.st_mode) else os.unlink)(name, dir_fd=parent)
        os.rmdir(top)


def copy(source: str, target: str) -> None:
    """Fill the empty *target* from *source*, which nobody changes, as `cp -a` would."""
    linked: dict[int, str] = {}
    folders = [""]
    for folder in folders:
        with os.scandir(source + folder) as entries:
            for entry in entries:
                info, new = entry.stat(follow_symlinks=False), f"{target}{folder}/{entry.name}"
                if stat.S_ISDIR(info.st_mode):
                    os.mkdir(new, 0o700)
                    folders.append(f"{folder}/{entry.name}")
                elif info.st_nlink > 1 and linked.setdefault(info.st_ino, new) != new:
                    os.link(linked[info.st_ino], new, follow_symlinks=False)
                else:
                    _copy_file(entry.path, new, info)
    for folder in reversed(folders[1:]):
        _copy_status(target + folder, os.lstat(source + folder))


def _copy_file(old: str, new: str, info: os.stat_result) -> None:
    if stat.S_ISREG(info.st_mode):
        shutil.copyfile(old, new)
    elif stat.S_ISLNK(info.st_mode):
        os.symlink(os.readlink(old), new)
    elif stat.S_ISFIFO(info.st_mode):
        os.mkfifo(new)
    else:
        return  # a socket that nothing listens on
    _copy_status(new, info)


def _copy_status(path: str, info: os.stat_result) -> None:
    if not stat.S_ISLNK(info.st_mode):
        os.chmod(path, stat.S_IMODE(info.st_mode))
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns), follow_symlinks=False)


def on_disk(info: os.stat_result) -> int:
    """Empty files count as a block, since they too can fill a disk."""
    return max(info.st_blocks * 512, _BLOCK_BYTES)


def _when_copied(info: os.stat_result) -> int:
    return max(info.st_size, on_disk(info))


def size(top: str, measure: Callable[[os.stat_result], int] = _when_copied) -> int:
    """Bytes that *top* holds."""
    total = 0
    with contextlib.suppress(OSError):
        for _, _, _, info in walk(top):
            total += measure(info)
    return total
