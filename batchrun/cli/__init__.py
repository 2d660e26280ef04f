"""The `batchrun` command: the only code that prints, draws progress or picks an exit code."""

import gc
import importlib
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from batchrun.cli import terminal
from batchrun.cli.help import EXAMPLES, Command, Commands
from batchrun.cli.terminal import Exit, exit_for
from batchrun.core.errors import BatchrunError, shortage
from batchrun.version import __version__

COMMANDS = tuple(EXAMPLES)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        terminal.out(f"batchrun {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run many prompts or agent jobs at once, and get exactly one row for each."""


def make_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    """Each command is the function `command` in the module of its name."""
    app = typer.Typer(
        cls=Commands,
        add_completion=False,
        rich_markup_mode=None,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in names:
        app.command(name, cls=Command)(importlib.import_module(f"{__name__}.{name}").command)
    return app


def main() -> None:
    terminal.take_over()
    # A run makes few cycles, and with many jobs in flight frequent collections show.
    gc.set_threshold(50_000, 20, 100)
    try:
        # Only the command that is asked for is imported, and has its options built.
        make_app([word for word in sys.argv[1:2] if word in COMMANDS] or COMMANDS)(
            prog_name="batchrun"
        )
    except BatchrunError as exc:
        terminal.say(f"error: {exc}")
        sys.exit(exit_for(exc))
    except Exception as exc:  # noqa: BLE001
        if message := shortage(exc):
            terminal.say(f"error: {message}")
            sys.exit(Exit.STOPPED)
        terminal.say(f"{traceback.format_exc()}This is a bug in batchrun. Please report it.")
        sys.exit(Exit.BUG)
    finally:
        gc.freeze()  # spares the collection at exit
