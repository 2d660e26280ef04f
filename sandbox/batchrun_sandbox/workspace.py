"""A job's folder, and file access that cannot leave it.

Paths are opened one component at a time, relative to a descriptor and refusing links, so a
command that rearranges the folder meanwhile cannot redirect them. Only regular files are
opened. Nothing here bounds the folder's total size.
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

from batchrun_sandbox import tree
from batchrun_sandbox.errors import SandboxError

if TYPE_CHECKING:
    from batchrun_sandbox.command import Session
    from batchrun_sandbox.overlay import Overlay
    from batchrun_sandbox.root import Root

MOUNT_POINT = "/workspace"  # where bubblewrap shows the folder to commands
MAX_PATH_PARTS = 64
_PREFIX = "batchrun-workspaces-"
_LASTING_PREFIX = "batchrun-jobs-"
_LASTING_S = 7 * 86_400
_NOT_THE_JOBS = (".io", ".work")
_NEARLY_FULL_BYTES = 2**20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Workspaces:
    """The two parents of a run's workspaces, locked while it lives and made on first use.

    One belongs to the process. The other has the named workspaces, which a resume finds again.
    """

    def __init__(self, tmpdir: str, max_file_bytes: int) -> None:
        self.tmpdir = os.path.realpath(tmpdir)
        self.max_file_bytes = max_file_bytes
        self.times_full = 0  # a change tells each running command that its writes may have failed
        self._numbers = itertools.count(1)
        self._mutex = threading.Lock()
        self._held: tuple[str, int] | None = None
        self.lasting: str | None = None
        self._lasting_lock: int | None = None

    def new(self, name: str | None = None) -> "Workspace":
        return Workspace(self, name)

    def belong_to(self, run_id: str) -> None:
        self.lasting = self.lasting_of(run_id)

    def lasting_of(self, run_id: str) -> str:
        digest = hashlib.sha256(f"{os.geteuid()} {run_id}".encode()).hexdigest()
        return f"{self.tmpdir}/{_LASTING_PREFIX}{digest[:16]}"

    def take_from(self, run_id: str, name: str) -> None:
        """Move here what another run has left under *name*, unless that run is live."""
        if lock := _lock_own(theirs := self.lasting_of(run_id)):
            with contextlib.suppress(OSError):
                for each in os.listdir(theirs):
                    if each.partition(".")[0] == name:
                        os.rename(f"{theirs}/{each}", f"{self.lasting_folder()}/{each}")
                os.rmdir(theirs)
            os.close(lock)

    def space(self) -> tuple[int, int]:
        """Bytes that are free on the disk, and its size. Both are 0 if it does not say."""
        try:
            disk = os.statvfs(self.tmpdir)
        except OSError:
            return 0, 0
        has_inodes = disk.f_favail or not disk.f_files
        return disk.f_bavail * disk.f_frsize if has_inodes else 0, disk.f_blocks * disk.f_frsize

    def note_if_full(self) -> int:
        """Returns the bytes that are free."""
        # Only a write tells: root has a reserve, and some disks are full before they say so.
        if (free := self.space()[0]) < _NEARLY_FULL_BYTES:
            try:
                with tempfile.TemporaryFile(dir=self.tmpdir) as file:
                    file.write(bytes(4096))
            except OSError as exc:
                self.times_full += exc.errno in NO_ROOM
        return free

    def folder(self) -> str:
        with self._mutex:
            while self._held is None or not os.path.isdir(self._held[0]):
                # Another run's sweep may take the folder before it is locked.
                path = tempfile.mkdtemp(prefix=_PREFIX, dir=self.tmpdir)
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    self._held = path, _lock(path)
            return self._held[0]

    def lasting_folder(self) -> str:
        """If it is someone else's, or a copy of the run has it, the process's own must do."""
        with self._mutex:
            if self.lasting and not (self._lasting_lock and os.path.isdir(self.lasting)):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self.lasting, 0o700)
                self._lasting_lock = _lock_own(self.lasting)
                if self._lasting_lock:
                    os.utime(self._lasting_lock)
                else:
                    self.lasting = None
        return self.lasting or self.folder()

    def make_folder(self, name: str | None = None) -> str:
        parent = self.lasting_folder() if name else self.folder()
        os.mkdir(path := f"{parent}/{name or next(self._numbers)}", 0o700)
        return path

    def sweep(self) -> None:
        """Remove what killed runs of this user left behind, once no resume is likely to come."""
        with contextlib.suppress(OSError), os.scandir(self.tmpdir) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    is_lasting = entry.name.startswith(_LASTING_PREFIX)
                    is_old = is_lasting and entry.stat().st_mtime < time.time() - _LASTING_S
                    if entry.name.startswith(_PREFIX) or (is_old and entry.path != self.lasting):
                        _remove_own(entry.path)

    def forget_lasting(self) -> None:
        """When no job of the run can go on."""
        if self.lasting and self._lasting_lock:
            tree.remove(self.lasting)
        elif self.lasting:
            _remove_own(self.lasting)

    def close(self) -> None:
        if self._held:
            (path, lock), self._held = self._held, None
            tree.remove(path)
            os.close(lock)
        if self.lasting and self._lasting_lock:
            with contextlib.suppress(OSError):
                os.rmdir(self.lasting)
            os.close(self._lasting_lock)
            self._lasting_lock = None


def _remove_own(folder: str) -> None:
    if lock := _lock_own(folder):
        tree.remove(folder)
        os.close(lock)


def _lock_own(folder: str) -> int | None:
    try:
        lock = _lock(folder)
    except (BlockingIOError, PermissionError, NotADirectoryError, FileNotFoundError):
        return None
    if os.fstat(lock).st_uid == os.geteuid():
        return lock
    os.close(lock)
    return None


def _lock(folder: str) -> int:
    descriptor = os.open(folder, tree.FOLDER_FLAGS)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Workspace:
    """One attempt's folder. It does not exist until something needs it."""

    def __init__(self, parent: Workspaces, name: str | None = None) -> None:
        self.parent, self.name = parent, name
        self.is_left = False  # its files stay, for a resume
        self.folders: list[str] = []
        self.overlay: Overlay | None = None
        self.image: Root | None = None  # what its commands have in place of the system's files
        self.session: Session | None = None  # its sandbox, once it has had a command
        self.copied_bytes = 0  # the size of its base, which the job is not charged for
        self.refused_bytes = 0  # what a write had taken, and gave back, when the disk filled

    @property
    def path(self) -> str:
        if not self.folders:
            self.folders.append(self.parent.make_folder(self.name))
        return self.folders[0]

    @property
    def root(self) -> str:
        """Where this process sees the files as commands do."""
        return self.overlay.root if self.overlay else self.path

    @property
    def written(self) -> list[str]:
        """The folders that hold what the job has written."""
        return [folder for folder in self.folders if not folder.endswith(_NOT_THE_JOBS)]

    def copy_from(self, base: str) -> None:
        self.copied_bytes = tree.copy(base, self.path)

    def overlay_on(self, base: str) -> bool:
        """Like `copy_from`, with nothing copied. Returns False if the system does not allow it."""
        from batchrun_sandbox.overlay import mount

        self.overlay = mount(base, self.path, self.add_folder("upper"), self.add_folder("work"))
        return self.overlay is not None

    def changed(self) -> Iterator[str] | None:
        """The paths that may differ from the base, or None if only a walk can tell."""
        return self.overlay.changed() if self.overlay else None

    @property
    def scratch(self) -> str:
        """The HOME and TMPDIR of commands, apart from the job's files."""
        return self.add_folder("tmp")

    @property
    def has_processes(self) -> bool:
        return bool(self.session and self.session.has_processes)

    def view(self, suffix: str) -> "Workspace":
        """The same confined access, to a folder beside it."""
        view = Workspace(self.parent)
        view.folders.append(self.add_folder(suffix))
        return view

    def home(self) -> "Workspace":
        return self.view("tmp")

    def find(self) -> None:
        """Take over the folders that an earlier process left under its name."""
        parent = self.parent.lasting_folder()
        names = sorted(name for name in os.listdir(parent) if name.partition(".")[0] == self.name)
        for path in (f"{parent}/{name}" for name in names):
            if path.endswith(_NOT_THE_JOBS):  # pipes, and what a volatile mount has used
                tree.remove(path)
            elif stat.S_ISDIR(os.lstat(path).st_mode):
                self.folders.append(path)

    def add_folder(self, suffix: str) -> str:
        """A folder beside the workspace, made once and removed with it."""
        if (path := f"{self.path}.{suffix}") not in self.folders:
            os.mkdir(path, 0o700)
            self.folders.append(path)
        return path

    def remove(self) -> None:
        """End its processes, and delete its files unless they are to be left."""
        if self.session:
            self.session.close()
        if self.overlay:
            self.overlay.close()
        self.session = self.overlay = None
        while self.folders and not self.is_left:
            tree.remove(self.folders.pop())

    def open(self, path: str) -> BinaryIO:
        """Open a regular file for reading."""
        *folders, name = self._split(path) or ["."]
        with self._descend(path, folders) as parent:
            # Without O_NONBLOCK, opening a FIFO would wait for a writer.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            descriptor = os.open(name, flags, dir_fd=parent)
        info = os.fstat(descriptor)
        if stat.S_ISREG(info.st_mode):
            return open(descriptor, "rb")
        os.close(descriptor)
        kind = "a folder" if stat.S_ISDIR(info.st_mode) else "a special file"
        raise SandboxError(f"{path} is {kind}, not a regular file.")

    def write(self, path: str, chunks: Iterable[bytes], executable: bool = False) -> None:
        """Replace or create a file, whole or not at all, with the folders above it.

        A file that is replaced keeps its mode.
        """
        if not (parts := self._split(path)):
            raise SandboxError(f"{path!r} names no file.")
        *folders, name = parts
        with self._descend(path, folders, new_mode=0o700) as parent:
            mode = None
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG(old := os.lstat(name, dir_fd=parent).st_mode):
                    mode = old & 0o777 | (stat.S_IXUSR if executable else 0)
            draft = f".{os.urandom(8).hex()}.part"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            descriptor = os.open(draft, flags, 0o700 if executable else 0o600, dir_fd=parent)
            try:
                self._fill(path, descriptor, chunks)
                if mode is not None:
                    os.fchmod(descriptor, mode)
                os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException as exc:
                if isinstance(exc, OSError) and exc.errno in NO_ROOM:
                    self.refused_bytes = os.fstat(descriptor).st_size
                    self.parent.times_full += 1
                os.unlink(draft, dir_fd=parent)
                raise
            finally:
                os.close(descriptor)

    def make_folders(self, path: str) -> None:
        """As `mkdir -p` would."""
        with self._descend(path, self._split(path), new_mode=0o777):
            pass

    def _fill(self, path: str, descriptor: int, chunks: Iterable[bytes]) -> None:
        limit, written = self.parent.max_file_bytes, 0
        for chunk in chunks:
            if (written := written + len(chunk)) > limit:
                raise SandboxError(f"{path} would pass the limit of {limit} bytes for one file.")
            while chunk:
                chunk = chunk[os.write(descriptor, chunk) :]

    def entries(self, path: str, limit: int) -> list[str]:
        """Up to *limit* names in a folder, sorted, with a slash after each folder."""
        with self._descend(path, self._split(path)) as folder, os.scandir(folder) as found:
            return sorted(
                entry.name + ("/" if entry.is_dir(follow_symlinks=False) else "")
                for entry in itertools.islice(found, limit)
            )

    def files(self) -> Iterator[str]:
        """The path of every regular file that is not nested too deep to open."""
        if self.folders:
            for _, folders, name, info in tree.walk(self.root):
                if stat.S_ISREG(info.st_mode) and len(folders) < MAX_PATH_PARTS:
                    yield "/".join([*folders, name])

    def _split(self, path: str) -> list[str]:
        inside = path
        for root in (*self.folders[:1], self.image.work if self.image else MOUNT_POINT):
            if f"{path}/".startswith(f"{root}/"):
                inside = path[len(root) + 1 :]
                break
        parts = [part for part in inside.split("/") if part not in ("", ".")]
        if inside.startswith("/") or ".." in parts or "\0" in path:
            raise SandboxError(
                f"{path} is outside the workspace. Use a relative path without '..'."
            )
        if len(parts) > MAX_PATH_PARTS:
            raise SandboxError(f"The path has more than {MAX_PATH_PARTS} parts.")
        return parts

    @contextlib.contextmanager
    def _descend(self, path: str, folders: list[str], new_mode: int = 0) -> Iterator[int]:
        """Yield the descriptor of a folder, and turn the path's own faults into SandboxError.

        With *new_mode*, folders that are missing are made.
        """
        top, here = self.root, None
        try:
            here = os.open(top, tree.FOLDER_FLAGS)
            for name in folders:
                if new_mode:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, new_mode, dir_fd=here)
                here, left = os.open(name, tree.FOLDER_FLAGS, dir_fd=here), here
                os.close(left)
            yield here
        except OSError as exc:
            if exc.errno in (*NO_ROOM, errno.EMFILE, errno.ENFILE, errno.EIO):
                raise
            is_link = exc.errno in (errno.ELOOP, errno.ENOTDIR)
            hint = " (symbolic links are not followed)" if is_link else ""
            raise SandboxError(f"{path}: {exc.strerror}{hint}.") from exc
        finally:
            if here is not None:
                os.close(here)
