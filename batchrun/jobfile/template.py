"""Turning a row of data into a job's text fields, with sandboxed Jinja."""

import re
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.settings.declarations import Settings, flag

MAX_STEPS = 1_000_000
MAX_CHARS = 32 * 2**20
_MAX_BITS = 100_000


def _as_text(value: Any) -> Any:
    if value is None:
        raise jinja2.UndefinedError("a field that it prints is null")
    return jsontext.as_text(value) if isinstance(value, dict | list | bool) else value


class _Bounded(ImmutableSandboxedEnvironment):
    """Jinja's sandbox limits one `range`, but not loops within loops, recursion or arithmetic."""

    intercepted_binops = frozenset(("*", "**"))
    _steps = 0

    def load(self, source: str) -> jinja2.Template:
        self.filters["_counted"] = self._counted
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_counted", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        return self.from_string(tree)

    def fill(self, template: jinja2.Template, context: Json) -> str:
        self._steps, chars, parts = 0, 0, []
        for part in template.generate(context):
            if (chars := chars + len(part)) > MAX_CHARS:
                raise OverflowError("its text is over 32 MiB")
            parts.append(part)
        return "".join(parts)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = (abs(left) // 2).bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_BITS:
                raise OverflowError("a number in it is too large")
        for items, times in ((left, right), (right, left)):
            if (
                isinstance(items, Sized)
                and isinstance(times, int)
                and len(items) * times > MAX_CHARS
            ):
                raise OverflowError("its text is over 32 MiB")
        return super().call_binop(context, operator, left, right)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise OverflowError(f"it takes over {MAX_STEPS:,} loop rounds and calls")


class Templates:
    def __init__(self, settings: Settings) -> None:
        environment = _Bounded(undefined=jinja2.StrictUndefined, finalize=_as_text)
        self._fill = environment.fill
        environment.filters["regex_escape"] = lambda value: re.escape(str(_as_text(value)))
        self._templates = {}
        for name in ("template", "system", "expect", "expect_regex"):
            if (source := getattr(settings, name)) is not None:
                try:
                    self._templates[name] = environment.load(source)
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
                text = self._fill(template, context)
            except Exception as exc:
                known = jsontext.shorten(", ".join(row), 200)
                raise ValueError(
                    f"{flag(name)} failed: {exc}. Correct it or the row, which has: {known}."
                ) from exc
            if name != "system" and not text.strip():
                raise ValueError(f"{flag(name)} gives no text for this row. Fill in its fields.")
            fields["prompt" if name == "template" else name] = text
        return fields
