"""Settings that are written NAME=VALUE, or as a table, and whose names are fields of a job."""

import contextlib
import difflib
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from batchrun.core import jsontext
from batchrun.core.job import RULE_FIELDS
from batchrun.settings import parsers
from batchrun.settings.declarations import JOB_FIELDS, OPTIONS

# Given a setting's name and a value: the text of the file that the value names, or else the value.
Reader = Callable[[str, Any], Any]

_KEYED = tuple(name for name in JOB_FIELDS if OPTIONS[name].merges or name == "expect_data")
_ADVICE = {
    "id": "Use --id-field.",
    "template": "Did you mean prompt?",
    "prompt": "Did you mean template?",
}
# No @ or #, which set a variant apart within an id, and no comma, which sets its values apart.
_PLAIN_LABEL = re.compile(r"(?! )[\w.:/+\- ]{0,80}(?<! )")


def fill(pairs: list[tuple[str, Any]], read: Reader) -> dict[str, Any]:
    """Each target, such as `check` or `files.a.txt`, and its template."""
    templates: dict[str, Any] = {}
    for target, value in _targets(pairs, (*JOB_FIELDS, "prompt", "messages")):
        source = _as_data(target, read("template", value))
        if target in templates and target not in RULE_FIELDS:
            raise ValueError(f"sets {target} twice; keep one")
        templates[target] = (
            [*parsers.each(templates[target]), source] if target in templates else source
        )
    return templates


def vary(pairs: list[tuple[str, Any]], read: Reader) -> dict[str, dict[str, Any]]:
    """Each target, and its values by their labels. One key's value is an object with that key."""
    axes: dict[str, dict[str, Any]] = {}
    for target, given in _targets(pairs, (*JOB_FIELDS, "template", "agent")):
        values = axes.setdefault(target, {})
        for written in given if isinstance(given, list | tuple) else [given]:
            label, value = _labelled(target, written, read)
            if values.setdefault(label, value) != value:
                raise ValueError(f"has two values of {target} that are called {label}; rename one")
        if not values:
            raise ValueError(f"has no value for {target}; give some, or leave it out")
    return axes


def _labelled(target: str, written: Any, read: Reader) -> tuple[str, Any]:
    name, _, key = target.partition(".")
    content = read("schema" if name == "schema" else "template", written)
    is_from_file, content = content is not written, _as_data(target, content)
    if key and isinstance(content, str) and OPTIONS[name].parse is not parsers.files:
        with contextlib.suppress(ValueError):
            content = jsontext.parse(content)
    # As in a line, a model may leave out the run's provider, and then keeps its case.
    parse = parsers.filled_text if name == "model" else OPTIONS[name].parse
    try:
        value = parse({key: content} if key else content)
    except ValueError as exc:
        raise ValueError(f"{target} {exc}") from exc
    if is_from_file:
        return _label(jsontext.repair_text(os.fspath(written).removeprefix("@"))), value
    return _label(content if key else value), value


def _label(value: Any) -> str:
    """The value itself if it is short and plain. Otherwise its first words, and a digest."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, tuple) and all(isinstance(item, str) for item in value):
        value = "+".join(value) or "none"
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if _PLAIN_LABEL.fullmatch(text):
        return text
    words = " ".join(re.findall(r"[\w.:/+-]+", text[:200]))[:32].rstrip()
    return f"{words}~{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _targets(pairs: list[tuple[str, Any]], known: Collection[str]) -> Iterator[tuple[str, Any]]:
    for written, value in pairs:
        name, dot, key = written.strip().partition(".")
        name = name.lower().replace("-", "_")
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {near[0]}?" if near else f"It takes {', '.join(known)}."
            raise ValueError(f"cannot set {name[:60]!r}. {_ADVICE.get(name, advice)}")
        if dot and not (key and name in _KEYED):
            raise ValueError(f"cannot set {written[:60]!r}: only {', '.join(_KEYED)} take a key")
        is_file = name in _KEYED and OPTIONS[name].parse is parsers.files
        # TOML reads files.a.txt as tables within tables.
        if isinstance(value, Mapping) and (is_file or (name in _KEYED and not key)):
            yield from _targets([(f"{name}{dot}{key}.{k}", v) for k, v in value.items()], known)
        else:
            yield name + dot + key, value


def _as_data(target: str, value: Any) -> Any:
    try:
        return jsontext.parse(jsontext.as_text(jsontext.repair(value)[0]))
    except (TypeError, ValueError) as exc:
        raise ValueError(f"{target} must be text or JSON data ({exc})") from exc
