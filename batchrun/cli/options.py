"""Arguments that commands share, and a flag for each setting."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from batchrun.settings import parsers
from batchrun.settings.declarations import OPTIONS, Settings, Shapes, flag

JobsArgument = Annotated[
    str,
    typer.Argument(
        metavar="JOBS",
        help="A JSONL, CSV, TSV, xlsx, Parquet or JSON file, a folder of files, a run, "
        "a pipeline's .toml, or - for standard input.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SummaryFlag = Annotated[bool, typer.Option("--json", help="Print the summary, not the path.")]
WhereOption = Annotated[
    str | None, typer.Option(metavar="EXPR", help="Only the rows for which this Jinja is true.")
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


def with_settings(
    command: Callable[..., None], names: Iterable[str] = OPTIONS
) -> Callable[..., None]:
    """Show typer an option for each setting, in place of the command's `**settings`."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    command.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*own, *map(_parameter, names)]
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
    is_of_scoring = option.shapes is Shapes.SCORE or name in ("judge_model", "scorers_from")
    declaration = typer.Option(
        None,
        *filter(None, (spelling, option.short)),
        metavar=option.metavar or None,
        help=option.help + (f" Default: {default}." if default else ""),
        show_default=False,
        rich_help_panel="Scoring" if is_of_scoring else option.group.value,
    )
    kind = bool if is_switch else list[str] if option.repeats else str
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=declaration, annotation=kind
    )
