"""Passing settings on as they were typed, since each has a parser of its own.

Typer would check every one with pydantic, and loading that takes a third of the start-up.
"""

from functools import partial
from typing import Any

from typer.core import TyperGroup


class AsTyped:
    """Goes before typer's class of command."""

    def parse_args(self: Any, ctx: Any, args: list[str]) -> Any:
        for each in self.get_params(ctx):
            each.process_value = partial(_process, each)
        return super().parse_args(ctx, args)  # type: ignore[misc]


class Group(AsTyped, TyperGroup):
    pass


def _process(parameter: Any, ctx: Any, value: Any) -> Any:
    is_ours = parameter.name == "jobs" or isinstance(getattr(parameter, "rich_help_panel", 0), str)
    if value is None:
        if not parameter.required and (is_ours or parameter.name == "help"):
            return None
    elif is_ours and isinstance(value, str | bool | list):
        return value
    return type(parameter).process_value(parameter, ctx, value)
