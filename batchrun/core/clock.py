"""An attempt's allowance of time, which passes only while the attempt is at work.

Waiting for a rate limit, an outage or a free command slot happens outside `running`.
"""

import asyncio
from typing import Any

import anyio

from batchrun.core.errors import JobFailed
from batchrun.core.result import Reason


class Clock:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.left_s = timeout_s

    @property
    def used_s(self) -> float:
        return round(self.timeout_s - self.left_s, 4)

    def running(self) -> "_Running":
        """Charge a `with` block to the attempt, and cut it short when the allowance ends."""
        return _Running(self)

    def timeout(self) -> JobFailed:
        message = f"The job did not end within {self.timeout_s:g} s. Raise timeout."
        return JobFailed(Reason.TIMEOUT, message)


class _Running:
    """A class, since a generator would cost each request a few percent."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def __enter__(self) -> None:
        if self._clock.left_s <= 0:
            raise self._clock.timeout()
        self._began = asyncio.get_running_loop().time()
        self._scope = anyio.CancelScope(deadline=self._began + self._clock.left_s).__enter__()

    def __exit__(self, *error: Any) -> None:
        self._clock.left_s -= asyncio.get_running_loop().time() - self._began
        if self._scope.__exit__(*error):
            raise self._clock.timeout() from None
