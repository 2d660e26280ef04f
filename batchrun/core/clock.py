"""An attempt's allowance of time, which passes only while the attempt is at work.

Waiting for a rate limit, an outage or a free command slot happens outside `running`.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from batchrun.core.errors import JobFailed
from batchrun.core.result import Reason


class Clock:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.left_s = timeout_s

    @contextmanager
    def running(self) -> Iterator[None]:
        """Charge the block to the attempt, and cut it short when the allowance ends."""
        if self.left_s > 0:
            began = time.monotonic()
            try:
                with anyio.move_on_after(self.left_s):
                    yield
                    return
            finally:
                self.left_s -= time.monotonic() - began
        raise JobFailed(
            Reason.TIMEOUT, f"The job did not end within {self.timeout_s:g} s. Raise timeout."
        )
