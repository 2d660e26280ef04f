"""A deadline that a slow start cannot use up."""

import threading

import anyio

from batchrun.core.stopping import Stop


def count_deadline_from(monkeypatch, has_begun):
    """Start the clock of a run in this process once *has_begun*. The event is set as it ends."""
    after, has_passed = Stop.after, threading.Event()

    async def later(stop, seconds):
        while not has_begun():
            await anyio.sleep(0.01)
        await after(stop, seconds)
        has_passed.set()

    monkeypatch.setattr(Stop, "after", later)
    return has_passed
