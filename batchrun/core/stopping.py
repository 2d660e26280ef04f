"""Stopping a run early. The first cause stands."""

import errno
import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from batchrun.core.errors import RunStopped
from batchrun.core.result import StopReason

# When the money runs out, replies that are already paid for get a moment to arrive.
_GRACE_S = {StopReason.BUDGET: 1.2, StopReason.QUOTA: 1.2}


class Stop:
    def __init__(self) -> None:
        self.cause: RunStopped | None = None
        self.is_interrupted = False  # whether first or not
        self._deadline = math.inf
        self._scope: anyio.CancelScope | None = None

    def request(self, cause: RunStopped) -> None:
        self.cause = self.cause or cause
        self.is_interrupted |= cause.reason is StopReason.INTERRUPTED
        self._deadline = min(self._deadline, anyio.current_time() + _GRACE_S.get(cause.reason, 0))
        if self._scope:
            self._scope.deadline = self._deadline

    def check(self) -> None:
        if self.cause:
            raise RunStopped(self.cause.reason, str(self.cause), self.cause.signal)

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Cut the block short when the run stops."""
        with anyio.CancelScope(deadline=self._deadline) as self._scope:
            yield

    async def after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.request(RunStopped(StopReason.DEADLINE, f"The deadline of {seconds:g} s has passed."))


def interruption(by: str, signal: int = 0) -> RunStopped:
    return RunStopped(StopReason.INTERRUPTED, f"The run was interrupted by {by}.", signal)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cannot_write(error: OSError, place: object) -> RunStopped:
    fix = "Free some disk space." if is_disk_full(error) else "Check the disk and the folder."
    return RunStopped(StopReason.DISK_FULL, f"Cannot write to {place}: {error.strerror}. {fix}")
