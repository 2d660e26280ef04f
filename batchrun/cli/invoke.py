"""From a command line to an invocation, carried out on a loop that hears signals."""

import os
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import anyio

from batchrun.cli import display, streams
from batchrun.core.errors import UsageError
from batchrun.core.stopping import Stop, interruption
from batchrun.runner.invocation import Invocation, Source
from batchrun.settings import sources

T = TypeVar("T")


def make_invocation(
    jobs: str, given: dict[str, Any], is_run: bool = False
) -> tuple[Invocation, display.SilentDisplay]:
    """With *is_run*, *jobs* is a run folder, beside which no config file is looked for."""
    path = None if jobs == "-" and not is_run else Path(jobs)
    if path is None and os.isatty(0):
        raise UsageError("- reads standard input, which is a terminal. Pipe the jobs in.")
    given = {name: value for name, value in given.items() if value not in ([], ())}
    resolved = sources.resolve(given, dict(os.environ), None if is_run else path)
    if resolved.settings.env_file:
        os.environ.update(resolved.environ)  # for the user's own tools
    stdin = Source("stdin", "stdin", lambda: open(0, "rb", closefd=False))  # noqa: SIM115
    observer = display.choose(resolved.settings.quiet)
    return Invocation(Source.of_path(path) if path else stdin, resolved, observer, Stop()), observer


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
