"""Which of a job's fields come from a row of data, and in what form."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jinja2

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import RULE_FIELDS
from batchrun.core.messages import Json
from batchrun.inputs import quoting
from batchrun.inputs.jinja import Template
from batchrun.inputs.readers.grid import texts_in
from batchrun.inputs.variants import variants_of
from batchrun.settings import parsers
from batchrun.settings.declarations import (
    OPTIONS,
    Settings,
    Untrusted,
    flag,
    job_fields,
)

Filler = Callable[[Json], Any]

# The run's values that are templates once rows are data.
FILLED = ("system", "answer", *(name for name in RULE_FIELDS if name != "check"))
_MAY_BE_BLANK = (*RULE_FIELDS, "answer")
_PATHS = ("attach", "inputs", "check_inputs")
_OF_TEXT = (parsers.text, parsers.filled_text, parsers.model)


class Templates:
    """The templates among *settings*, none of which is required. Raises UsageError."""

    def __init__(self, settings: Settings, fillers: dict[bytes, Filler] | None = None) -> None:
        """*fillers* is a cache, for settings that have templates in common."""
        fillers = {} if fillers is None else fillers
        self._fillers: list[tuple[str, str, str, Filler]] = []
        self.warnings: dict[str, None] = {}
        self._asking: list[tuple[str, Template]] = []
        self._was_filled: dict[tuple[str, int], bool] = {}  # by each rule's name and place
        for where, target, source in _sources(settings):
            name, _, key = target.partition(".")
            if (cached := jsontext.encode((target, source))) not in fillers:
                try:
                    fillers[cached] = _filler(name, key, source, settings.untrusted)
                except jinja2.TemplateSyntaxError as exc:
                    raise UsageError(
                        f"{where}, line {exc.lineno}: {str(exc.message).rstrip('.')}. "
                        "Write a field as {{ name }}, or as {{ row['any name'] }}."
                    ) from exc
                except RecursionError as exc:
                    raise UsageError(f"{where} is nested too deeply. Simplify it.") from exc
            self._fillers.append((where, name, key, fillers[cached]))
            if name not in _MAY_BE_BLANK and isinstance(source, str) and _is_text(name, key):
                self._asking.append((where, Template(source)))

    def render(self, row: Json) -> Json:
        """The job fields for *row*, as a line would give them. Raises ValueError."""
        fields: Json = {}
        for where, name, key, fill in self._fillers:
            try:
                value = fill(row)
                if name == "messages" and isinstance(value, str):
                    value = jsontext.parse(value)
                if key:
                    fields[name] = parsers.mapping(fields.get(name, {})) | {key: value}
            except Exception as exc:
                known = jsontext.shorten(", ".join(row), 200)
                raise ValueError(
                    f"{where} failed: {jsontext.shorten(str(exc))}. "
                    f"Correct it or the row, which has: {known}."
                ) from exc
            if name in _MAY_BE_BLANK:
                self._note_blanks(where, {key: value} if key else value)
            if key:
                continue
            is_blank = parsers.is_blank(value)
            if name in _MAY_BE_BLANK:
                fields[name] = (() if name in RULE_FIELDS else "") if is_blank else value
                continue
            if is_blank and name != "system" and _is_text(name, key):
                nulls = [
                    n for place, each in self._asking if place == where for n in each.nulls(row)
                ]
                why = f", in which {nulls[0]} is null" if nulls else ""
                raise ValueError(f"{where} gives no text for this row{why}. Fill in its fields.")
            if not is_blank or (name in ("system", "tools", "check_from") and value is not None):
                fields[name] = value
        for where, template in self._asking:
            for name in template.nulls(row):
                self.warnings[f"{where} prints {name}, which is null in some rows, as nothing."] = (
                    None
                )
        return fields

    def _note_blanks(self, where: str, filled: Any) -> None:
        for place, value in enumerate(parsers.each(filled)):
            if not self._was_filled.get((where, place)):
                items = value.values() if isinstance(value, dict) and value else [value]
                self._was_filled[where, place] = not all(map(parsers.is_blank, items))

    def check_rules_were_filled(self) -> None:
        """A blank value means that a rule does not apply. One that never does is a mistake."""
        for (where, _), was_filled in self._was_filled.items():
            if not was_filled:
                raise UsageError(f"{where} is blank in every row. Check the column that it names.")


def templates_in(settings: Settings) -> Iterator[tuple[str, str, Template]]:
    """Each one's name for the user and its field, under every variant. Raises UsageError."""
    variants = [each.settings for each in variants_of(settings)] if settings.vary else [settings]
    fillers: dict[bytes, Filler] = {}
    seen: set[tuple[str, str]] = set()
    for each in variants:
        if not each.rows_are_data:
            continue
        Templates(each, fillers)
        for where, target, source in _sources(each):
            for text in {(where, text) for text in texts_in(source)} - seen:
                seen.add(text)
                with contextlib.suppress(jinja2.TemplateSyntaxError):  # JSON, of which parts are
                    yield where, target.partition(".")[0], Template(text[1])


def unfilled(settings: Settings) -> Iterator[str]:
    """A warning for each command that looks like a template, and is not one."""
    for name in job_fields(is_command=True):
        if re.search(r"\{\{ *\w", str(getattr(settings, name))):
            yield f"{flag(name)} is not filled from the row. For that, use --fill '{name}=…'."


def _sources(settings: Settings) -> Iterator[tuple[str, str, Any]]:
    """Each template's name for the user, its target and its source. Whole fields come first."""
    fill = settings.fill or {}
    if settings.template is not None:
        if twice := fill.keys() & {"prompt", "messages"}:
            raise UsageError(f"--template and --fill {twice.pop()} both give the prompt. Keep one.")
        yield "--template", "prompt", settings.template
    for name in FILLED:
        if (source := getattr(settings, name)) is not None and name not in fill:
            yield flag(name), name, source
    for target in sorted(fill, key=lambda target: "." in target):
        option = OPTIONS.get(name := target.partition(".")[0])
        is_refused = option and option.untrusted is Untrusted.REFUSED and not option.is_command
        if settings.untrusted and is_refused:
            raise UsageError(f"--untrusted does not let a row set {name}. Use {flag(name)}.")
        yield f"--fill {target}", target, fill[target]


def _is_text(name: str, key: str) -> bool:
    if name not in OPTIONS:
        return name == "prompt"
    if name in RULE_FIELDS:
        return name != "expect_data"
    return OPTIONS[name].parse is parsers.files if key else OPTIONS[name].parse in _OF_TEXT


def _filler(name: str, key: str, source: Any, untrusted: bool) -> Filler:
    if name in RULE_FIELDS and not key and isinstance(source, list | tuple):
        rules = [_filler(name, key, each, untrusted) for each in source]
        return lambda row: [fill(row) for fill in rules]
    if not isinstance(source, str):
        return _tree(source)
    if name in OPTIONS and OPTIONS[name].is_command:
        template = Template(source)
        if untrusted and template.has_unmarked_values:
            raise UsageError(f"--untrusted does not let a row write {name}. Remove `| safe`.")
        text = template.marking()
        return lambda row: quoting.command(functools.partial(text, row))
    if _is_text(name, key):
        template = Template(source, keeps_last_newline=bool(key))
        if name in _MAY_BE_BLANK:
            return lambda row: None if template.has_only_blanks(row) else template.text(row)
        return template.text
    # Filling the parts of JSON, and not its text, keeps a row's quotes from breaking it.
    if key or source.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return _tree(jsontext.parse(source))
    if name in _PATHS and re.search(r"/\{\{[^/]*$", source):
        return functools.partial(_whole_path, Template(source).value)
    return Template(source).value


def _whole_path(fill: Filler, row: Json) -> Any:
    """An empty cell in `photos/{{ file }}` would name every other row's photo."""
    if isinstance(path := fill(row), str) and path.rstrip().endswith("/"):
        raise ValueError(f"it gives {path.strip()}, with no name at its end")
    return path


def _tree(source: Any) -> Filler:
    """Fills every text within a JSON value."""
    if isinstance(source, str):
        return Template(source).value
    if isinstance(source, dict):
        by_key = {key: _tree(item) for key, item in source.items()}
        return lambda row: {key: fill(row) for key, fill in by_key.items()}
    if isinstance(source, list | tuple):
        items = list(map(_tree, source))
        return lambda row: [fill(row) for fill in items]
    return lambda row: source
