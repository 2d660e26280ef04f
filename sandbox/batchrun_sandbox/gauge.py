"""A workspace's size, kept up to date at a small share of the cost of walking it.

A walk is repeated when that is cheap, when it is due, or when the disk has lost so much room
since the last one that the limit may have been passed.
"""

import itertools
import time

import anyio.to_thread

from batchrun_sandbox import tree
from batchrun_sandbox.workspace import Workspace

_FEW_ENTRIES = 50  # which take less time than the way to a thread and back
_CHEAP_S = 0.002
_REST_PER_WALK = 50
_UNLOCK_EVERY_S = 3.0


class Gauge:
    def __init__(self, workspace: Workspace, limit: int) -> None:
        self._workspace = workspace
        self._limit = limit
        self._size = 0
        self._allowed = limit
        self._free = workspace.parent.space()[0]
        self._unexplained = 0  # room that the disk has lost, to anyone
        self._is_small = True
        self._due = 0.0
        self._unlock_due = time.monotonic() + _UNLOCK_EVERY_S

    def forgive(self) -> None:
        """A workspace over the limit may not grow, but a command may still clean it up."""
        self._allowed = max(self._limit, self._size)

    async def is_over(self, is_at_rest: bool) -> bool:
        free, now = self._workspace.parent.note_if_full(), time.monotonic()
        self._unexplained += max(0, self._free - free)
        self._free = free
        is_suspect = self._size + self._unexplained > self._allowed or self._size > self._limit
        if is_suspect or now >= self._due:
            # A running command might notice that a locked folder is open for a moment.
            unlock = is_at_rest or is_suspect or now >= self._unlock_due
            size = self._walk(unlock, _FEW_ENTRIES) if self._is_small else None
            if size is None:
                self._is_small = False
                size = await anyio.to_thread.run_sync(self._walk, unlock, None)
            self._size = max(size or 0, 0 if unlock else self._size)
            if unlock:
                self._unexplained, self._unlock_due = 0, now + _UNLOCK_EVERY_S
        return self._size > self._allowed

    def _walk(self, unlock: bool, most: int | None) -> int | None:
        """None if there are more than *most* entries."""
        began, workspace = time.thread_time(), self._workspace
        found = itertools.chain(*(tree.sizes(top, unlock=unlock) for top in workspace.written))
        total = sum(itertools.islice(found, most))
        if next(found, None) is not None:
            return None
        cost_s = time.thread_time() - began
        self._due = time.monotonic() + _REST_PER_WALK * cost_s if cost_s > _CHEAP_S else 0
        return total - workspace.copied_bytes
