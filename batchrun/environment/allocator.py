"""The room in TMPDIR, which attempts share, and whose fault it is when it runs out.

An attempt is blamed at once only if it holds nearly all that workspaces hold, and much of what was
free when the run began. Any other may be a neighbour's victim, so it gets a second try, alone.
"""

import contextlib
import errno
import os
from collections.abc import AsyncIterator

import anyio

from batchrun.core.errors import WorkerLost
from batchrun.core.job import Job
from batchrun.core.result import Outcome, Reason
from batchrun.core.stopping import cannot_write
from batchrun.core.threads import Disk
from batchrun_sandbox import tree
from batchrun_sandbox.workspace import Workspace, Workspaces

_AMPLE_BYTES = 16 * 2**20
_WAIT_S = 1.0
_POLL_S = 0.02


class DiskFull(OSError):
    """TMPDIR was full while an attempt worked in it."""


class Allocator:
    def __init__(self, workspaces: Workspaces, disk: Disk) -> None:
        self._workspaces = workspaces
        self._disk = disk
        self._in_use: set[Workspace] = set()
        self._crowded_out: set[int] = set()  # jobs whose next attempt is to be alone
        self._exclusive = anyio.Lock(fast_acquire=True)
        free, total = workspaces.space()
        # With less than this, the disk is too full to be fair to any job.
        self._enough = min(_AMPLE_BYTES, total // 4)
        self._too_much = max(self._enough, free // 2)

    @contextlib.asynccontextmanager
    async def allocate(
        self, job: Job, outcome: Outcome, name: str | None
    ) -> AsyncIterator[Workspace]:
        """A workspace, removed afterwards. DiskFull becomes a failure, WorkerLost or RunStopped."""
        workspace = self._workspaces.new(name)
        if not job.needs_folder:
            yield workspace  # which is never made
            return
        if is_alone := job.index in self._crowded_out:
            self._crowded_out.remove(job.index)
            outcome.warn("TMPDIR filled up, so the job started again.")
        times_full = self._workspaces.times_full
        async with self._emptied() if is_alone else self._shared(), self._using(workspace):
            try:
                yield workspace
                return
            except DiskFull as exc:
                is_to_blame = await self._disk.run(self._is_filled_by, workspace)
                # Under a quota the disk always seems to have room, whoever used it up.
                was_full = exc.errno == errno.ENOSPC and self._workspaces.times_full > times_full
                error = exc
        if not is_to_blame:
            if not self.has_enough():
                async with self._emptied():
                    pass
            if not is_alone:
                self._crowded_out.add(job.index)
                raise WorkerLost("TMPDIR was full.")
            if not was_full:
                raise cannot_write(error, self._workspaces.tmpdir)
        outcome.fail(Reason.DISK_LIMIT, "The job filled TMPDIR. Set TMPDIR to a larger disk.")

    @contextlib.asynccontextmanager
    async def _shared(self) -> AsyncIterator[None]:
        if self._exclusive.locked():
            async with self._exclusive:
                pass
        yield

    @contextlib.asynccontextmanager
    async def _emptied(self) -> AsyncIterator[None]:
        """Keep other attempts out, once they have left. Stops the run if that makes no room."""
        async with self._exclusive:
            while self._in_use:
                await anyio.sleep(_POLL_S)
            # Under Ray, the filler may be another worker's, and about to be removed.
            with anyio.move_on_after(_WAIT_S):
                while not self.has_enough():
                    await anyio.sleep(_POLL_S)
            if not self.has_enough():
                error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                raise cannot_write(error, self._workspaces.tmpdir)
            yield

    @contextlib.asynccontextmanager
    async def _using(self, workspace: Workspace) -> AsyncIterator[None]:
        self._in_use.add(workspace)
        try:
            yield
        finally:
            try:
                if workspace.session:
                    await workspace.session.end()
                if workspace.folders:
                    await self._disk.run(workspace.remove)
            finally:
                self._in_use.remove(workspace)

    def has_enough(self) -> bool:
        return self._workspaces.space()[0] >= self._enough

    def _is_filled_by(self, workspace: Workspace) -> bool:
        own = _size(workspace) + workspace.refused_bytes
        others = sum(map(_size, self._in_use.copy() - {workspace}))
        # Measured last: what is free now was held by someone who has left since.
        others += self._workspaces.space()[0] - workspace.refused_bytes
        return own >= self._too_much and others <= own // 8


def _size(workspace: Workspace) -> int:
    return sum(tree.size(folder, tree.on_disk) for folder in workspace.folders.copy())
