"""A model's quantized weights, kept between runs.

They count only while their record matches the engine's version, the model's files and their own
checksum, so nothing half written or damaged is loaded. An entry has the layout and the locks of
the cache's other entries: shared to read it, exclusive to build or remove it.
"""

import contextlib
import errno
import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import tempfile
import zlib
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from batchrun.core import jsontext
from batchrun.settings.sources import Config

_POLL_S = 0.2
_MOST_WAIT_S = 1800
_SHARE_OF_SOURCE = 0.3  # 4.5 bits for each 16


class _Record(msgspec.Struct):
    kind: str
    source: str
    folder: str
    disk_bytes: int
    made_from: str
    checksum: int


class Weights:
    """One model's entry. What `hold` gives stays as it is until `release`."""

    def __init__(self, config: Config, name: str, original: Path) -> None:
        usual = config.environ.get("XDG_CACHE_HOME", "")
        usual = usual if os.path.isabs(usual) else os.path.expanduser("~/.cache")
        self.cache = Path(os.path.realpath(config.settings.cache_dir or f"{usual}/batchrun"))
        self._max_bytes = config.settings.max_cache_size
        self._source = os.path.realpath(name) if os.path.isdir(name) else name
        self._original = original
        self._top = self.cache / "states" / _digest(["weights", self._source])
        self._record, self._lock_path = self._top / "record.json", self._top.with_suffix(".lock")
        self._lock: int | None = None

    async def hold(
        self, size: int, quantize: Callable[[Path], Awaitable[None]], on_wait: Callable[[], None]
    ) -> Path:
        """*quantize* fills an empty folder. OSError says why nothing can be kept."""
        self._top.parent.mkdir(0o700, parents=True, exist_ok=True)
        for turn in range(int(_MOST_WAIT_S / _POLL_S)):
            if self._take(fcntl.LOCK_SH):
                if found := await anyio.to_thread.run_sync(self._find):
                    return found
                if self._take(fcntl.LOCK_EX):
                    # Another run may have built it between the two locks.
                    found = await anyio.to_thread.run_sync(self._find)
                    return found or await self._build(size, quantize)
            if turn == 1:
                on_wait()
            await anyio.sleep(_POLL_S)
        raise OSError(errno.EBUSY, "another run holds them")

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def discard(self) -> None:
        """Without its record, an entry is rebuilt or swept away."""
        with contextlib.suppress(OSError):
            self._record.unlink()

    def _take(self, kind: int) -> bool:
        self.release()
        # A read-only cache still gives what it has.
        mode = os.O_RDWR if kind == fcntl.LOCK_EX else os.O_RDONLY
        self._lock = os.open(self._lock_path, mode | os.O_CREAT, 0o600)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(self._lock, kind | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._lock), self._lock_path.stat()):  # not cleared since
                return True
        self.release()
        return False

    def _find(self) -> Path | None:
        try:
            record = msgspec.json.decode(self._record.read_bytes(), type=_Record)
            folder = self._top / record.folder
            if record.made_from != self._made_from() or record.checksum != _checksum(folder):
                return None
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            self._record.touch()
        return folder

    async def _build(self, size: int, quantize: Callable[[Path], Awaitable[None]]) -> Path:
        shutil.rmtree(self._top, ignore_errors=True)
        try:
            if (needed := size * _SHARE_OF_SOURCE) > self._max_bytes:
                raise OSError(errno.EFBIG, "they would exceed --max-cache-size")
            if needed > shutil.disk_usage(self._top.parent).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._top.mkdir(0o700, exist_ok=True)
            # The name is new, since a killed run's engine may still be writing.
            folder, made_from = Path(tempfile.mkdtemp(dir=self._top)), self._made_from()
            await quantize(folder)
            record = _Record(
                kind="weights",
                source=jsontext.repair_text(self._source),
                folder=folder.name,
                disk_bytes=sum(path.stat().st_size for path in _files(folder)),
                made_from=made_from,
                checksum=await anyio.to_thread.run_sync(_checksum, folder),
            )
            self._record.write_bytes(msgspec.json.encode(record))
        except BaseException:
            shutil.rmtree(self._top, ignore_errors=True)
            raise
        return folder

    def _made_from(self) -> str:
        files = [(path.name, path.stat()) for path in _files(self._original)]
        stamps = [(name, info.st_size, info.st_mtime_ns) for name, info in files]
        return _digest([importlib.metadata.version("mistralrs"), stamps])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file())


def _checksum(folder: Path) -> int:
    total = 0
    for path in _files(folder):
        with path.open("rb") as file:
            while block := file.read(2**20):
                total = zlib.crc32(block, total)
    return total
