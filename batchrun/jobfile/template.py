"""Turning a row of data into a job's text fields, with sandboxed Jinja."""

import re
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.settings.declarations import Settings, flag


def _as_text(value: Any) -> Any:
    if value is None:
        raise jinja2.UndefinedError("a field that it prints is null")
    return jsontext.as_text(value) if isinstance(value, dict | list | bool) else value


class Templates:
    def __init__(self, settings: Settings) -> None:
        environment = ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined, finalize=_as_text
        )
        environment.filters["regex_escape"] = lambda value: re.escape(str(_as_text(value)))
        self._templates = {}
        for name in ("template", "system", "expect", "expect_regex"):
            if (source := getattr(settings, name)) is not None:
                try:
                    self._templates[name] = environment.from_string(source)
                except jinja2.TemplateSyntaxError as exc:
                    raise UsageError(
                        f"{flag(name)}, line {exc.lineno}: {exc.message} "
                        "Write a field as {{ name }}, or as {{ row['any name'] }}."
                    ) from exc

    def render(self, row: Json) -> Json:
        """The job fields for *row*. Names match as written, or in lower case."""
        context = {"row": row} | {name.strip().lower(): value for name, value in row.items()} | row
        fields = {}
        for name, template in self._templates.items():
            try:
                text = template.render(context)
            except Exception as exc:
                known = jsontext.shorten(", ".join(row), 200)
                raise ValueError(
                    f"{flag(name)} failed: {exc}. Correct it or the row, which has: {known}."
                ) from exc
            if name != "system" and not text.strip():
                raise ValueError(f"{flag(name)} gives no text for this row. Fill in its fields.")
            fields["prompt" if name == "template" else name] = text
        return fields
