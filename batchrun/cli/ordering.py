"""What `run` and `check` share: a flag for each setting, and a loop that hears signals."""

import contextlib
import inspect
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio
import msgspec
import typer

from batchrun import config, parsers
from batchrun.cli import display
from batchrun.errors import UsageError
from batchrun.runner.setup import Order, Source
from batchrun.runner.stopping import Stop, interruption
from batchrun.settings import OPTIONS, Settings, flag

T = TypeVar("T")

JobsArgument = Annotated[
    str, typer.Argument(metavar="JOBS.jsonl", help="The jobs file, or - for standard input.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer an option for each setting, in place of the command's `**settings`."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    command.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*own, *map(_parameter, OPTIONS)]
    )
    return command


def default_text(name: str) -> str:
    value, parse = msgspec.structs.asdict(Settings())[name], OPTIONS[name].parse
    if value is None or value is False or value == ():
        return ""
    if parse is parsers.size:
        unit = next(power for power in (3, 2, 1) if value % 1024**power == 0)
        return f"{value // 1024**unit}{' KMG'[unit]}"
    if isinstance(value, float):
        return f"{value:g}s" if parse is parsers.duration else f"{value:g}"
    return "on" if value is True else str(value)


def _parameter(name: str) -> inspect.Parameter:
    option = OPTIONS[name]
    is_switch = option.parse is parsers.boolean
    spelling = f"{flag(name)}/--no-{flag(name)[2:]}" if is_switch else flag(name)
    default = default_text(name)
    declaration = typer.Option(
        None,
        *filter(None, (spelling, option.short)),
        metavar=option.metavar or None,
        help=option.help + (f" Default: {default}." if default else ""),
        show_default=False,
        rich_help_panel=option.group.value,
    )
    kind = bool if is_switch else list[str] if option.repeats else str
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=declaration, annotation=kind
    )


def make_order(jobs: str, given: dict[str, Any]) -> tuple[Order, display.Quiet]:
    path = None if jobs == "-" else Path(jobs)
    if path is None and os.isatty(0):
        raise UsageError("- reads standard input, which is a terminal. Pipe the jobs in.")
    given = {name: value for name, value in given.items() if value not in ([], ())}
    resolved = config.resolve(given, dict(os.environ), path)
    if resolved.settings.env_file:
        os.environ.update(resolved.environ)  # for the user's own tools
    stdin = Source("stdin", "stdin", lambda: open(0, "rb", closefd=False))  # noqa: SIM115
    observer = display.choose(resolved.settings.quiet)
    return Order(Source.of_path(path) if path else stdin, resolved, observer, Stop()), observer


def carry_out(work: Callable[[Order], Awaitable[T]], order: Order) -> T:
    # What the user's tools print must not join the one line of standard output.
    is_quiet = order.config.settings.quiet
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere if is_quiet else sys.stderr),
    ):
        result = anyio.run(_hearing_signals, work, order, backend_options={"use_uvloop": True})
    if isinstance(result, Exception):
        raise result
    return result


async def _hearing_signals(work: Callable[[Order], Awaitable[T]], order: Order) -> T | Exception:
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signals.append(signal.SIGHUP)
    with anyio.open_signal_receiver(*signals) as received:

        async def listen() -> None:
            async for number in received:
                order.stop.request(interruption(signal.Signals(number).name, number))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listen)
            try:
                result: T | Exception = await work(order)
            except Exception as exc:  # noqa: BLE001
                result = exc  # raised here, the task group would wrap it
            tasks.cancel_scope.cancel()
    return result
