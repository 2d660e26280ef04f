"""An image as the lowest layer of a starting state."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import anyio.from_thread
import anyio.to_thread

from batchrun.core import jsontext
from batchrun.core.entries import Entry
from batchrun.core.errors import JobFailed, NotNow, UsageError
from batchrun.core.result import Reason
from batchrun.environment.changes import Folder
from batchrun.environment.host import Host
from batchrun.environment.starting.cache import CacheRecord, key_of
from batchrun.settings.declarations import Settings
from batchrun_sandbox.errors import NotStarted, SandboxError
from batchrun_sandbox.root import Root
from batchrun_sandbox.workspace import Workspace

_TRIAL_TIMEOUT_S = 60.0


class Image(NamedTuple):
    """As a job has it."""

    layers: list[str]
    env: Mapping[str, str]
    working_dir: str
    work: str | None  # a folder with the files that are there, if there are any
    has_own_tmp: bool = False
    start: str | None = None


class Images:
    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._max_bytes = host, settings.max_cache_size
        self._readable = {
            Path(way(path))
            for path in settings.allow_read
            for way in (os.path.abspath, os.path.realpath)
        }
        self._is_possible = False
        self._faults: dict[str, str] = {}  # so that each job does not unpack a bad one again

    async def require(self) -> None:
        """Raises UsageError unless commands can run in an image here."""
        if self._is_possible:
            return
        from batchrun_sandbox.bwrap import Bubblewrap

        if not isinstance(backend := self._host.commands.backend, Bubblewrap):
            raise UsageError(
                f"from_image cannot work with the sandbox {backend.name}. It takes --sandbox "
                "bwrap, on Linux: install bubblewrap, and allow user namespaces."
            )
        workspace = self._host.workspaces.new()
        try:
            await self._host.disk.run(backend.try_an_image, workspace)
        except SandboxError as exc:
            raise UsageError(
                f"from_image needs an overlay, and none can be mounted here ({exc}). It takes "
                "Linux 5.11 or later, and a TMPDIR on a local disk such as ext4 or XFS."
            ) from exc
        finally:
            await self._host.disk.run(workspace.remove)
        self._is_possible = True

    def root(self, image: Image, changes: Sequence[str] = ()) -> Root:
        work = Path(image.working_dir)
        for path in self._readable:
            if path.is_relative_to(work) or work.is_relative_to(path):
                raise _failed(
                    f"--allow-read {path} overlaps its working folder, {work}. Move that."
                )
        return Root(
            [*image.layers, *changes], image.env, image.working_dir, image.has_own_tmp, image.start
        )

    async def build(
        self, pinned: str, parts: Iterable[Entry], folder: str, spare: Workspace, runs: bool
    ) -> CacheRecord:
        """Fill the empty *folder*, and see that a command starts in it. Raises JobFailed."""
        from batchrun.environment.images.unpack import unpack

        if pinned not in self._faults:
            record = CacheRecord(kind="image", source=pinned.rpartition("@")[0])
            try:
                record.env, record.working_dir = await anyio.to_thread.run_sync(
                    unpack, folder, parts, self._max_bytes, anyio.from_thread.check_cancelled, runs
                )
                if runs:
                    spare.image = self.root(Image([folder], record.env, record.working_dir, None))
                    await self._try(spare)
            except NotNow as exc:  # which a resume tries again
                raise JobFailed(
                    Reason.SETUP_ERROR, f"The image could not be pulled: {exc}"
                ) from exc
            except ValueError as exc:
                self._faults[pinned] = str(exc)
            else:
                return record
        raise _failed(self._faults[pinned])

    async def _try(self, workspace: Workspace) -> None:
        try:
            done = await self._host.commands.session(workspace).run("true", _TRIAL_TIMEOUT_S)
            if done.exit_code == 0:
                return
            said = done.stopped or done.output
        except NotStarted as exc:
            said = str(exc)
        raise ValueError(f"its bash does not start ({jsontext.shorten(said)}). Fix the image.")


def key_for(pinned: str, runs: bool = True) -> str:
    return key_of(pinned.rpartition("@")[2], *["only its files"] * (not runs))


def own_work(image: str, record: CacheRecord) -> str | None:
    """The image's working folder, if it has anything in it."""
    view, work = Folder(image), record.working_dir.removeprefix("/")
    return f"{image}/{work}" if view.has_folder(work) and not view.is_empty(work) else None


def _failed(cause: str) -> JobFailed:
    return JobFailed(
        Reason.INVALID_JOB, jsontext.repair_text(f"from_image cannot be used: {cause}")
    )
