"""From a command line to an invocation, carried out on a loop that hears signals."""

import os
import signal
import time
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import anyio

from batchrun.cli import display, streams
from batchrun.core.errors import UsageError
from batchrun.core.stopping import Stop, interruption
from batchrun.runner import configuring
from batchrun.runner.invocation import Invocation, Source

T = TypeVar("T")


def make_invocation(
    target: str,
    given: dict[str, Any],
    of_run: Collection[str] = (),
    is_resumed: bool = False,
) -> tuple[Invocation, display.SilentDisplay]:
    """*target* is the jobs, or a run: one to resume, or one that takes the settings *of_run*."""
    given = {name: value for name, value in given.items() if value not in ([], (), None)}
    path, environ = Path(target), dict(os.environ)
    source = Source.of_path(path)
    if is_resumed:
        source, config = configuring.for_resume(given, environ, path)
    elif of_run:
        config = configuring.for_run(given, environ, path, of_run)
    elif target != "-":
        source, config = configuring.for_path(given, environ, path)
    elif os.isatty(0):
        raise UsageError("- reads standard input, which is a terminal. Pipe the jobs in.")
    else:
        source = Source("stdin", "stdin", lambda: open(0, "rb", closefd=False))  # noqa: SIM115
        config = configuring.for_jobs(given, environ, None, source)
    if config.settings.env_file:
        os.environ.update(config.environ)  # for the user's own tools
    observer = display.choose(config.settings.quiet)
    return Invocation(source, config, observer, Stop()), observer


def carry_out(work: Callable[[Invocation], Awaitable[T]], invocation: Invocation) -> T:
    settings = invocation.config.settings
    if settings.deadline is not None:
        streams.give_up_output_at(time.monotonic() + settings.deadline)
    with streams.output_set_aside(settings.quiet):
        result = anyio.run(_hearing_signals, work, invocation, backend_options={"use_uvloop": True})
    if isinstance(result, Exception):
        raise result
    return result


async def _hearing_signals(
    work: Callable[[Invocation], Awaitable[T]], invocation: Invocation
) -> T | Exception:
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signals.append(signal.SIGHUP)
    with anyio.open_signal_receiver(*signals) as received:

        async def listen() -> None:
            async for number in received:
                streams.give_up_output_at(time.monotonic())
                invocation.stop.request(interruption(signal.Signals(number).name, number))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listen)
            try:
                result: T | Exception = await work(invocation)
            except Exception as exc:  # noqa: BLE001
                result = exc  # raised here, the task group would wrap it
            tasks.cancel_scope.cancel()
    return result
