"""Blocking calls, kept from stalling the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import anyio

T = TypeVar("T")

LONG_CHARS = 100_000  # work on a longer text would hold the loop
_PATIENCE_S = 0.005


class Disk:
    """Runs file operations in threads, to their end even if the caller is cancelled.

    The loop waits a moment for each before it turns to other work. A thread that runs beside a
    busy loop must win back the GIL after every system call, which costs both more than the wait.
    """

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="batchrun-disk")
        self._overdue = 0

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        future = self._pool.submit(function, *arguments)
        try:
            future.exception(timeout=_PATIENCE_S / (1 + self._overdue))
        except TimeoutError:
            self._overdue += 1
            try:
                with anyio.CancelScope(shield=True):
                    await asyncio.shield(asyncio.wrap_future(future))
            finally:
                self._overdue -= 1
        return future.result()

    def close(self) -> None:
        self._pool.shutdown()


async def run_abandonable(function: Callable[[], T]) -> T:
    """Make a call that may never return, in a thread that is left behind on cancellation.

    A pool's thread would not do: left behind, it keeps the process from exiting.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except StopIteration as exc:  # which an asyncio future cannot hold
            future.set_exception(RuntimeError(repr(exc)))
        except BaseException as exc:  # noqa: BLE001
            future.set_exception(exc)

    threading.Thread(target=contextvars.copy_context().run, args=(call,), daemon=True).start()
    return await asyncio.wrap_future(future)
