"""Which jobs of several runs are the same job.

An id that a line gave is believed. One that is only a position moves when a line is added, so such
a job goes by its line in the run's jobs.jsonl. Unlike a fingerprint, that is the same under
another model or template.
"""

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Iterator

from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.store.folder import JOBS
from batchrun.store.reader import StoredRun

Key = str | int  # an id, or the number of a task
_TASK_FIELDS = ("prompt", "messages", "follow_ups", "attach", "files", "inputs")
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode
_canonical = json.JSONEncoder(sort_keys=True).encode


class Pairing:
    """Gives a job the same key in every run. The keys are good in this process only."""

    def __init__(self) -> None:
        self._by_line: dict[int, int] = {}
        self._by_task: dict[int, int] = {}

    def keys_of(self, run: StoredRun) -> "Keys":
        return Keys(self, run)

    def number(self, run: StoredRun) -> list[int | None]:
        """The key of each line of *run* that has no id."""
        found = list(_lines_and_tasks(run))
        keys: list[int | None] = [None] * len(found)
        taken: set[int | None] = {None}
        tasks, cells = (_only_once([each[at] for each in found]) for at in (1, 2))
        # A line whose rules, settings or metadata were edited still sets the same task.
        for offers in (
            (self._by_line.get(line) for line, *_ in found),
            map(self._by_task.get, tasks),
            map(self._by_task.get, cells),
            (hash((line, len(self._by_line))) if line else None for line, *_ in found),
        ):
            for at, key in enumerate(offers):
                if keys[at] is None and key not in taken:
                    keys[at] = key
                    taken.add(key)
        for (line, *_), key, *asked in zip(found, keys, tasks, cells, strict=True):
            if key is not None:
                self._by_line[line] = key
                self._by_task |= dict.fromkeys(filter(None, asked), key)
        return keys


class Keys:
    """One run's keys, by `source_id`. Its lines are read only if an id could be a position."""

    def __init__(self, pairing: Pairing, run: StoredRun) -> None:
        self._pairing, self._run = pairing, run

    @functools.cached_property
    def _lines(self) -> list[int | None]:
        return self._pairing.number(self._run)

    def __getitem__(self, source_id: str) -> Key:
        if not (source_id.isascii() and source_id.isdigit()) or source_id.startswith("0"):
            return source_id
        position = int(source_id)
        return (position <= len(self._lines) and self._lines[position - 1]) or source_id

    def is_moved_in(self, other: "Keys") -> bool:
        """Whether a line with no id is at another position in *other*."""
        places = {key: at for at, key in enumerate(self._lines) if key is not None}
        return bool(places) and any(
            key is not None and places.get(key, at) != at for at, key in enumerate(other._lines)
        )


def _only_once(hashes: list[int]) -> list[int]:
    uses = Counter(hashes)
    return [each if uses[each] == 1 else 0 for each in hashes]


def _in_templates(settings: Json) -> str:
    """The code of the templates that make a row into a task, in lower case."""
    fills = (settings.get("fill") or {}).items()
    templates = [settings.get("template"), (settings.get("vary") or {}).get("template")]
    templates += [text for name, text in fills if name.partition(".")[0] in _TASK_FIELDS]
    code = re.findall(r"\{[{%].*?[%}]\}", jsontext.as_text(templates))
    return re.sub(r"\\[nrt]", " ", " ".join(code)).lower()


def _lines_and_tasks(run: StoredRun) -> Iterator[tuple[int, int, int]]:
    """Hashes of each line with no id, of what it asks, and of its cells that a template names.

    Each is 0 where there is none.
    """
    code = _in_templates(run.manifest.settings)

    @functools.lru_cache(1000)
    def is_named(name: str) -> bool:
        return bool(name and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code))

    id_field = str(run.manifest.settings.get("id_field", "id")).strip().lower()
    repeats: Counter[int] = Counter()
    with run.open(JOBS) as file:
        for text in file:
            fields = _fields(text.decode(errors="replace"))
            task = [fields.get(name) for name in _TASK_FIELDS]
            is_request = not any(task) and ("body" in fields or "params" in fields)
            if fields.get(id_field) is not None or (is_request and "custom_id" in fields):
                yield 0, 0, 0
                continue
            repeats[line := hash(_canonical(fields))] += 1
            cells = {name: fields[name] for name in filter(is_named, fields)} if code else {}
            yield (
                hash((line, repeats[line])),
                hash(_canonical(task)) if any(task) else 0,
                hash(_canonical(cells)) if cells else 0,
            )


def _fields(line: str) -> Json:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(row := _decode(line), dict):
            return {name.strip().lower(): value for name, value in row.items()}
    return {"": line}  # kept by --skip-invalid
