"""Applying layers to a folder, one after another.

A link on the way to an entry is followed as if the folder were `/`, and the entry's own name
never is. Nothing else writes there meanwhile, so no entry can land outside.
"""

import contextlib
import errno
import gzip
import hashlib
import os
import stat
import sys
import tarfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from batchrun.environment.images import formats
from batchrun_sandbox import tree
from batchrun_sandbox.workspace import MAX_PATH_PARTS

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_CHUNK_BYTES = 2**20
_BLOCK_BYTES = 4096
_MAX_LINKS = 40
_UNREADABLE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError)
_THE_ENTRYS_FAULT = (errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ENAMETOOLONG, errno.EMLINK)


class _Stream:
    """A layer's tar, decompressed, hashed and counted. It only goes forward."""

    def __init__(self, file: BinaryIO, algorithm: str, note: Callable[[int], None]) -> None:
        magic = file.read(4)
        file.seek(0)
        unpacked: Any = file
        if magic.startswith(b"\x1f\x8b"):
            unpacked = gzip.GzipFile(fileobj=file, mode="rb")
        elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # or a frame to skip
            unpacked = zstd.ZstdFile(file)
        self._read: Callable[[int], bytes] = unpacked.read
        self.is_empty = not self._read(1)
        unpacked.seek(0)
        self.hashed, self._note, self._at = hashlib.new(algorithm), note, 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 2 * _CHUNK_BYTES:  # tarfile reads a header whole
            raise tarfile.ReadError("a header is too long")
        self.hashed.update(data := self._read(size))
        self._at += len(data)
        self._note(len(data))
        return data

    def tell(self) -> int:
        return self._at

    def seek(self, place: int) -> None:
        if place < self._at:
            raise tarfile.ReadError("its entries overlap")
        while self.read(min(place - self._at, _CHUNK_BYTES)):
            pass

    def seekable(self) -> bool:
        return True


def _next_in(tar: tarfile.TarFile, stream: _Stream) -> tarfile.TarInfo | None:
    """Some writers leave out the padding after the last file, and Docker takes that."""
    if tar.firstmember is None:  # type: ignore[attr-defined]
        stream.seek(max(tar.offset, stream.tell()))
        if stream.tell() < tar.offset:
            return None
    return tar.next()


def resolve(path: str, real: Callable[[str], str | None]) -> str:
    """Follow links as if the image were the root. *real* finds what has a resolved folder."""
    waiting, found, links = path.split("/")[::-1], "", 0
    while waiting:
        if (part := waiting.pop()) == "..":
            found = found.rpartition("/")[0]
        elif part in ("", "."):
            continue
        elif not ((at := real(f"{found}/{part}")) and os.path.islink(at)):
            found += f"/{part}"
        else:
            links += 1
            waiting += (target := os.readlink(at)).split("/")[::-1]
            found = "" if target.startswith("/") else found
        if links > _MAX_LINKS or found.count("/") >= MAX_PATH_PARTS - 1:
            raise formats.damaged(f"{path[:200]!r} is too deep, or behind a loop of links")
    return found


class Tree:
    """Paths are relative to the root, and start with a slash. The root itself is ""."""

    def __init__(self, root: str, max_bytes: int, check: Callable[[], None]) -> None:
        self._root, self._max_bytes, self._check = root, max_bytes, check
        self._read_bytes = self._written_bytes = 0
        self._own: set[str] = set()  # what this layer has made, which its whiteouts spare

    def apply(self, layer: BinaryIO, digest: str) -> None:
        """*digest* is that of the decompressed layer, or "" if it has none."""
        self._own = {""}
        algorithm = digest.partition(":")[0] or "sha256"
        try:
            stream = _Stream(layer, algorithm, self._note_read)
            if not stream.is_empty:
                with tarfile.TarFile(fileobj=cast("BinaryIO", stream)) as tar:
                    while entry := _next_in(tar, stream):
                        self._place(entry, tar)
                        tar.members.clear()  # type: ignore[attr-defined]
            stream.seek(sys.maxsize)
        except (*_UNREADABLE, RecursionError) as exc:
            raise formats.damaged(f"a layer is not a whole tar, gzip or zstd file ({exc})") from exc
        if digest and digest != f"{algorithm}:{stream.hashed.hexdigest()}":
            raise formats.damaged(f"the layer {digest[:19]} does not match its digest")

    def resolve(self, path: str) -> str:
        """Where *path* leads inside the image. No part of the result is a link."""
        return resolve(path, lambda inside: self._root + inside)

    def mode(self, path: str) -> int:
        """Of a path whose folder is resolved. 0 if there is nothing."""
        try:
            return os.lstat(self._root + path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def make_way(self, name: str) -> str:
        """The real path for a new file, with its folder made and its place empty."""
        folder, _, last = name.rpartition("/")
        self._make_folders(folder := self.resolve(folder))
        self._remove(f"{folder}/{last}")
        return f"{self._root}{folder}/{last}"

    def _place(self, entry: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        try:
            self._spend(entry.size)
            if path := self._path_of(entry.name):
                self._add(path, entry, tar)
        except (OSError, OverflowError) as exc:
            if isinstance(exc, OSError) and exc.errno not in _THE_ENTRYS_FAULT:
                raise
            cause = getattr(exc, "strerror", exc)
            raise formats.damaged(f"{entry.name[:200]!r} cannot be unpacked ({cause})") from exc

    def _path_of(self, name: str) -> str:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts or "\0" in name:
            raise formats.damaged(f"a layer names {name[:200]!r}, which is outside the image")
        return f"{self.resolve('/'.join(parts[:-1]))}/{parts[-1]}" if parts else ""

    def _add(self, path: str, entry: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        folder, _, name = path.rpartition("/")
        self._make_folders(folder)
        if name == _OPAQUE:
            return self._hide(folder)
        if name.startswith(_WHITEOUT):
            if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
                raise formats.damaged(f"the whiteout {entry.name[:200]!r} names no file")
            return self._hide(f"{folder}/{hidden}")
        real, source = self._root + path, self._path_of(entry.linkname) if entry.islnk() else None
        self._own.add(path)
        if source == path:
            return None
        if entry.isdir():
            if not stat.S_ISDIR(self.mode(path)):
                self._remove(path)
                os.mkdir(real)
            # The owner's rights stand in for root's. No file runs as its owner.
            return os.chmod(real, entry.mode & 0o1777 | stat.S_IRWXU)
        self._remove(path)
        if source is not None:
            # Resolved again, since the removal may have changed the way there.
            if stat.S_ISDIR(self.mode(source := self._path_of(entry.linkname))):
                raise formats.damaged(f"{entry.name[:200]!r} is a hard link to a folder")
            os.link(self._root + source, real, follow_symlinks=False)
        elif entry.issym():
            os.symlink(entry.linkname, real)
        elif entry.isreg() and (content := tar.extractfile(entry)):
            with content, open(real, "xb") as file:
                while chunk := content.read(_CHUNK_BYTES):
                    self._check()
                    file.write(chunk)
            os.chmod(real, entry.mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)
            os.utime(real, (entry.mtime, entry.mtime))
        return None  # devices and FIFOs are left out

    def _make_folders(self, folder: str) -> None:
        if not stat.S_ISDIR(self.mode(folder)):
            self._make_folders(folder.rpartition("/")[0])
            self._spend(0)
            os.mkdir(self._root + folder)
            os.chmod(self._root + folder, 0o755)
        while folder not in self._own:
            self._own.add(folder)
            folder = folder.rpartition("/")[0]

    def _hide(self, path: str) -> None:
        """Remove what lower layers have at *path*, wherever in this layer the whiteout stands."""
        if path not in self._own:
            self._remove(path)
        elif stat.S_ISDIR(self.mode(path)):
            for name in os.listdir(self._root + path):
                self._hide(f"{path}/{name}")

    def _remove(self, path: str) -> None:
        if stat.S_ISDIR(self.mode(path)):
            tree.remove(self._root + path)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._root + path)

    def _spend(self, size: int) -> None:
        self._written_bytes += max(size, _BLOCK_BYTES)
        self._note_read(0)

    def _note_read(self, size: int) -> None:
        self._check()
        self._read_bytes += size
        if max(self._read_bytes, self._written_bytes) > self._max_bytes:
            raise formats.too_large(self._max_bytes)
