"""Each job in full, in chunks: its fields, and the story of its conversation and files."""

from collections import Counter
from typing import Any, NamedTuple

import msgspec

from batchrun.analysis.conversation import Passage, passages
from batchrun.analysis.page.files import Files
from batchrun.analysis.page.index import outcome_of
from batchrun.analysis.page.parts import Parts
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Result, Status
from batchrun.store.reader import StoredRun

CHUNK_ROWS = 1000
CHUNK_BYTES = 2**21
EARLY_ROWS = 50
EARLY_BYTES = 2**20
MAX_FIELDS = 1000
MAX_FACET_VALUES = 100
_COMPARING = ("expect_exact", "expect_number", "expect_data")
_LISTS = ("warnings", "artifacts", "parents")


class _Facet(NamedTuple):
    values: dict[Any, int]
    codes: bytearray


class Jobs:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._files = parts, Files(parts)
        self._rows: list[msgspec.Raw] = []
        self._stories: list[msgspec.Raw] = []
        self._starts, self._bytes = [0], 0
        self._fields: dict[str, None] = {}
        self._facets: dict[str, _Facet] = {}
        self._count = 0
        self._early: dict[int, msgspec.Raw] = {}
        self._early_room = EARLY_BYTES
        self._seen: Counter[str] = Counter()

    def add(self, run: StoredRun, row: Result, columns: Json, trace: bytes | None) -> None:
        """*columns* is the row as it was written, with any that this version does not know."""
        fields: Json = {}
        columns.pop("scores", None)
        _spread(columns, "", fields)
        for verdict in row.scores:
            for side in ("passed", "score", "expected", "got", "note"):
                if (value := getattr(verdict, side)) is not None:
                    fields[f"scores.{verdict.name}.{side}"] = value
            if verdict.passed is False and verdict.name in _COMPARING:
                sides = (
                    jsontext.shorten(s or "(none)", 100) for s in (verdict.expected, verdict.got)
                )
                fields[f"scores.{verdict.name}.mistake"] = "expected {}, got {}".format(*sides)
        if len(self._fields) <= MAX_FIELDS and not fields.keys() <= self._fields.keys():
            self._fields |= dict.fromkeys(fields)
        self._note_facets(fields)
        flat, story = jsontext.encode(fields), jsontext.encode(self._story(run, row, trace))
        self._rows.append(msgspec.Raw(flat))
        self._stories.append(msgspec.Raw(story))
        self._bytes += len(flat) + len(story)
        if row.status is not Status.OK or row.passed is False:
            self._note_early(row)
        if len(self._rows) >= CHUNK_ROWS or self._bytes >= CHUNK_BYTES:
            self._flush()

    def _note_facets(self, fields: Json) -> None:
        if not self._count:
            names = [name for name in fields if name.startswith("metadata.")]
            self._facets = {
                name: _Facet({}, bytearray()) for name in [*names[:20], "model", "stage"]
            }
        self._count += 1
        for name, (values, codes) in list(self._facets.items()):
            codes.append(values.setdefault(fields.get(name), len(values)))
            if len(values) > MAX_FACET_VALUES:
                del self._facets[name]

    def _note_early(self, row: Result) -> None:
        """The table opens on the worst rows, which could each be in another chunk."""
        self._seen[outcome := outcome_of(row)] += 1
        if self._seen[outcome] <= EARLY_ROWS and len(self._rows[-1]) <= self._early_room:
            self._early[self._count - 1] = self._rows[-1]
            self._early_room -= len(self._rows[-1])

    def _suggestion(self, jobs: int) -> Json | None:
        """The column that the page is first sliced by. It is in the index, to be drawn at once."""
        facets = sorted(
            self._facets.items(), key=lambda f: (f[0] != "stage", f[0] == "model", len(f[1].values))
        )
        for name, (values, codes) in facets:
            # Samples and variants repeat a job's metadata, which makes it no more of a group.
            most = (self._count if name == "model" else jobs) / 2
            if 1 < len(values) <= most and all(len(str(v)) <= 60 for v in values):
                return {"name": name, "values": list(values), "codes": list(codes)}
        return None

    def _flush(self) -> None:
        self._parts.add(f"rows-{len(self._starts) - 1}", self._rows)
        self._parts.add(f"stories-{len(self._starts) - 1}", self._stories)
        self._starts.append(self._starts[-1] + len(self._rows))
        self._rows, self._stories, self._bytes = [], [], 0

    def finish(self, jobs: int) -> Json:
        if self._rows:
            self._flush()
        return {
            "suggested": self._suggestion(jobs),
            "early": self._early,
            "starts": self._starts,
            "fields": list(self._fields)[:MAX_FIELDS],
            "has_more_fields": len(self._fields) > MAX_FIELDS,
        }

    def _story(self, run: StoredRun, row: Result, trace: bytes | None) -> Json:
        files = [self._files.kept(run, path) for path in row.artifacts]
        try:
            events = run.events(row.trace, trace)
        except (UsageError, OSError) as exc:
            problem = Passage("problem", "The trace cannot be read", jsontext.repair_text(str(exc)))
            return {"passages": [problem], "files": files}
        if events and "attached" in events[0]:
            files[:0] = (self._files.attached(run, file) for file in events[0]["attached"])
        # The row has the ending and the verdicts, as they are now.
        said = [each for event in events if event["kind"] != "end" for each in passages(event)]
        return {"passages": said, "files": files}


def _spread(values: Json, prefix: str, fields: Json) -> None:
    """An object's fields become columns, such as metadata.source.site."""
    for name, value in values.items():
        if value is None:
            continue
        kind = type(value)
        if kind is str:
            pass
        elif kind is int:
            value = value if -(2**53) < value < 2**53 else str(value)  # a browser would round it
        elif kind is dict:
            _spread(value, f"{prefix}{name}.", fields)
            continue
        elif kind is list:
            is_lines = not prefix and name in _LISTS
            if is_lines and not value:
                continue
            value = "\n".join(value) if is_lines else jsontext.as_text(value)
        fields[prefix + name] = value
