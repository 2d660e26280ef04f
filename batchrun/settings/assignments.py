"""Settings that are written NAME=VALUE, or as a table, and whose names are fields of a job."""

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from batchrun.core import jsontext
from batchrun.settings import parsers
from batchrun.settings.declarations import JOB_FIELDS, OPTIONS

# Gives the text of the file that a value names as @FILE, and any other value as it is.
Reader = Callable[[Any], Any]

_KEYED = tuple(name for name in JOB_FIELDS if OPTIONS[name].merges or name == "expect_data")
_ADVICE = {"id": "Use --id-field.", "template": "Did you mean prompt?"}


def fill(pairs: list[tuple[str, Any]], read: Reader) -> dict[str, Any]:
    """Each target, such as `check` or `files.a.txt`, and its template."""
    templates = {}
    for target, value in _targets(pairs, (*JOB_FIELDS, "prompt", "messages")):
        if target in templates:
            raise ValueError(f"sets {target} twice; keep one")
        templates[target] = _as_data(target, read(value))
    return templates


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
