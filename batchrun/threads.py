"""Blocking calls that may never return, such as a user's tool or a read of standard input."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def run_abandonable(function: Callable[[], T]) -> T:
    """Call *function* in a thread that is left behind on cancellation.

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
