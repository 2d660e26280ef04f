"""Finding each layer of a starting state in the cache, or building it there, once."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.to_thread

from batchrun.core.slots import Slot, location, prepare
from batchrun.core.stopping import cannot_write, is_disk_full
from batchrun.environment.host import Host, venv_digest
from batchrun.environment.starting import cache
from batchrun.environment.starting.cache import CacheRecord, key_of
from batchrun.environment.starting.images import Images
from batchrun.settings.declarations import Settings

_POLL_S = 0.1


class Layer(NamedTuple):
    """A whole tree, which stays as it is until `slot` is unlocked."""

    path: str
    record: CacheRecord
    slot: Slot


class States:
    """One machine's starting states, for one run."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        variables: Mapping[str, str],
        environ: Mapping[str, str],
    ) -> None:
        self.host, self.variables = host, variables
        self.venv_digest = venv_digest(settings.venv) if settings.venv else ""
        # All that a set-up can see, other than its workspace and the system.
        self._given = [
            os.uname().machine,
            dict(variables),
            sorted(map(os.path.realpath, settings.allow_read)),
        ]
        self.visible = [
            *self._given,
            settings.allow_network or settings.setup_network,
            sorted(settings.allow_host),
            settings.venv and os.path.realpath(settings.venv) + self.venv_digest,
            settings.sandbox == "none",
        ]
        self.failures: dict[tuple[str, float], str] = {}  # by a set-up's key and timeout
        self.warning: str | None = None
        self.images = Images(host, settings)
        self._folder = location(settings.cache_dir, environ)
        self.max_bytes = settings.max_cache_size
        self._is_open = False
        self._intact: set[str] = set()
        self._turns = weakref.WeakValueDictionary[str, anyio.Lock]()

    def close(self) -> None:
        if self._is_open:
            with contextlib.suppress(OSError):
                cache.trim(self._folder, self.max_bytes)

    def key_of_step(self, step: str) -> str:
        """Not by the grants of network, so that what was built with one needs it no more."""
        return key_of(step, self._given)

    def has(self, key: str) -> bool:
        return Slot(self._folder, key).record(CacheRecord) is not None

    async def hold(self, key: str, build: Callable[[str], Awaitable[CacheRecord]]) -> Layer:
        """*build* fills an empty folder. Another run that is already at it is waited for."""
        turn = self._turns.setdefault(key, anyio.Lock())
        async with turn:
            slot = Slot(self._open(), key)
            try:
                while not (record := await self._find(slot) or await self._build(slot, build)):
                    await anyio.sleep(_POLL_S)
            except BaseException:
                slot.unlock()
                raise
        return Layer(str(slot.top / record.folder), record, slot)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Around work in the cache, where a full disk is not TMPDIR."""
        try:
            yield
        except OSError as exc:
            if is_disk_full(exc):
                raise cannot_write(exc, f"the cache, {self._folder}") from exc
            raise

    def _open(self) -> Path:
        if not self._is_open:
            try:
                tempfile.TemporaryFile(dir=prepare(self._folder)).close()
            except OSError as exc:
                self.warning = (
                    f"The cache cannot be written ({exc.strerror}), so the starting state is "
                    "kept only for this run. Set --cache-dir."
                )
                self._folder = Path(self.host.workspaces.make_folder())
                prepare(self._folder)
            self._is_open = True
        return self._folder

    async def _find(self, slot: Slot) -> CacheRecord | None:
        with self.writing():
            return await self._whole(slot) if slot.lock(is_exclusive=False) else None

    async def _whole(self, slot: Slot) -> CacheRecord | None:
        if not (record := slot.record(CacheRecord)):
            return None
        if (path := str(slot.top / record.folder)) not in self._intact:
            if not await anyio.to_thread.run_sync(cache.is_intact, path, record):
                return None
            self._intact.add(path)
        slot.note_use()
        return record

    async def _build(
        self, slot: Slot, build: Callable[[str], Awaitable[CacheRecord]]
    ) -> CacheRecord | None:
        """None if it is for someone else to build, or they just have."""
        if not slot.lock(is_exclusive=True) or await self._whole(slot):
            slot.unlock()
            return None
        disk = self.host.disk
        try:
            with self.writing():
                draft = await disk.run(slot.draft)
            record = await build(draft)
            with self.writing():
                await disk.run(cache.seal, slot, draft, record)
        except BaseException:
            await disk.run(slot.remove)
            raise
        self._intact.add(draft)
        await disk.run(cache.trim, self._folder, self.max_bytes)
        return record
