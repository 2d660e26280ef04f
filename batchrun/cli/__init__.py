"""The `batchrun` command: the only code that prints, draws progress or picks an exit code."""

import gc
import sys
import traceback
from typing import Annotated

import typer

from batchrun.cli import check, diff, export, merge, report, run, show, summary, terminal
from batchrun.cli.exits import Exit, exit_for
from batchrun.core.errors import BatchrunError
from batchrun.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (run, check, summary, show, report, diff, export, merge):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        terminal.out(f"batchrun {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run a JSONL file of prompts as bounded, sandboxed agent turns."""


def main() -> None:
    terminal.occupy_standard_streams()
    # A run makes few cycles, and with many jobs in flight frequent collections show.
    gc.set_threshold(50_000, 20, 100)
    # httpx loads a command line of its own wherever click is installed, which takes a while.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        app(prog_name="batchrun")
    except BatchrunError as exc:
        terminal.say(f"error: {exc}")
        sys.exit(exit_for(exc))
    except Exception:  # noqa: BLE001
        terminal.say(f"{traceback.format_exc()}This is a bug in batchrun. Please report it.")
        sys.exit(Exit.BUG)
    finally:
        gc.freeze()  # spares the collection at exit
