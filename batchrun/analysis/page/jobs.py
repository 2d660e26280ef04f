"""Each job in full, in chunks: its row as it was written, and its conversation and files."""

from array import array
from collections import Counter
from typing import Any

import msgspec

from batchrun.analysis.conversation import Passage, passages
from batchrun.analysis.fields import spread
from batchrun.analysis.page.files import Files
from batchrun.analysis.page.index import outcome_of
from batchrun.analysis.page.parts import Parts
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Result, Status
from batchrun.store.reader import StoredRun, decode_object

CHUNK_ROWS = 1000
CHUNK_BYTES = 2**21
EARLY_ROWS = 50
EARLY_BYTES = 2**20
MAX_FIELDS = 1000
MAX_FACETS = 20  # of the metadata, and of the answers' data
MAX_FACET_VALUES = 100
_MAX_FACET_CHARS = 100
_COMPARING = ("expect_exact", "expect_number", "expect_data")
_SPREAD = ("data", "metadata", "scores", "expected", "review")
_SIDES = ("passed", "score", "expected", "got", "note")


class _Facet:
    """A column with few values, which the index holds so that it can be drawn at once."""

    def __init__(self) -> None:
        self.values: dict[tuple[type | None, Any], int] = {(None, None): 0}
        self.codes = array("I")
        self.is_of_numbers = True

    def add(self, at: int, value: Any) -> bool:
        """Whether it is still one."""
        kind = type(value)
        if kind is list or (kind is int and abs(value) >= 2**53):  # as the script has them
            kind, value = str, jsontext.as_text(value)
        if (code := self.values.get((kind, value))) is None:
            code = self.values[kind, value] = len(self.values)
            self.is_of_numbers &= kind in (int, float)
            if kind is str and len(value) > _MAX_FACET_CHARS:
                return False
        if len(self.codes) < at:
            self.codes.extend([0] * (at - len(self.codes)))
        self.codes.append(code)
        return len(self.values) <= MAX_FACET_VALUES


class Jobs:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._files = parts, Files(parts)
        self._lines: list[bytes] = []
        self._stories: list[msgspec.Raw] = []
        self._starts, self._bytes = [0], 0
        self._fields: dict[str, None] = {}
        self._rules: set[tuple[str, bool | None]] = set()
        self._facets: dict[str, _Facet | None] = {}
        self._room = {"data": MAX_FACETS, "metadata": MAX_FACETS, "model": 1, "stage": 1}
        self._count = 0
        self._early: dict[int, str] = {}
        self._early_room = EARLY_BYTES
        self._seen: Counter[str] = Counter()

    def add(
        self, run: StoredRun, row: Result, line: bytes, trace: bytes | None, stage: str | None
    ) -> None:
        self._note_fields(row, line, stage)
        story = jsontext.encode(self._story(run, row, trace))
        self._lines.append(line)
        self._stories.append(msgspec.Raw(story))
        self._bytes += len(line) + len(story)
        if row.status is not Status.OK or row.passed is False:
            self._note_early(row, line)
        self._count += 1
        if len(self._lines) >= CHUNK_ROWS or self._bytes >= CHUNK_BYTES:
            self._flush()

    def _note_fields(self, row: Result, line: bytes, stage: str | None) -> None:
        """The names that the script gives a row's values, for its menus."""
        fields = self._fields
        if not self._count:
            fields |= dict.fromkeys(name for name in decode_object(line) if name not in _SPREAD)
        own = dict(spread(row.metadata, "metadata"), model=row.model, stage=stage)
        own.update(spread(row.data, "data"))
        for name, value in own.items():
            if value is None:
                continue
            if name not in self._facets and len(fields) <= MAX_FIELDS:
                self._room[top := name.partition(".")[0]] -= 1
                fields[name], self._facets[name] = None, _Facet() if self._room[top] >= 0 else None
            if (facet := self._facets.get(name)) and not facet.add(self._count, value):
                is_measure = facet.is_of_numbers and name.startswith("data")
                self._facets[name] = facet if is_measure else None
        for verdict in row.scores:
            if (verdict.name, verdict.passed) not in self._rules and len(fields) <= MAX_FIELDS:
                self._rules.add((verdict.name, verdict.passed))
                is_mistake = verdict.passed is False and verdict.name in _COMPARING
                sides = (*_SIDES, *["mistake"] * is_mistake)
                fields |= dict.fromkeys(f"scores.{verdict.name}.{side}" for side in sides)
        if row.review:
            fields |= dict.fromkeys(("reviewed", "review.mark.note"))

    def _note_early(self, row: Result, line: bytes) -> None:
        """The table opens on the worst rows, which could each be in another chunk."""
        self._seen[outcome := outcome_of(row)] += 1
        if self._seen[outcome] <= EARLY_ROWS and len(line) <= self._early_room:
            self._early[self._count] = line.decode()
            self._early_room -= len(line)

    def _suggestion(self, facets: dict[str, _Facet], jobs: int) -> str | None:
        """The column that the page is first sliced by."""
        sizes = {
            name: len(facet.values) - (len(facet.codes) == self._count and 0 not in facet.codes)
            for name, facet in facets.items()
            if not name.startswith("data")
        }
        for name in sorted(sizes, key=lambda name: (name != "stage", name == "model", sizes[name])):
            # Samples and variants repeat a job's metadata, which makes it no more of a group.
            if 1 < sizes[name] <= (self._count if name == "model" else jobs) / 2:
                return name
        return None

    def _flush(self) -> None:
        self._parts.add(f"rows-{len(self._starts) - 1}", b"".join(self._lines).decode())
        self._parts.add(f"stories-{len(self._starts) - 1}", self._stories)
        self._starts.append(self._count)
        self._lines, self._stories, self._bytes = [], [], 0

    def finish(self, jobs: int) -> Json:
        if self._lines:
            self._flush()
        facets = {name: facet for name, facet in self._facets.items() if facet}
        suggested = self._suggestion(facets, jobs)
        return {
            "suggested": suggested,
            "facets": [
                {
                    "name": name,
                    "values": [v for _, v in facet.values],
                    "codes": facet.codes.tolist(),
                }
                for name, facet in facets.items()
                if name.startswith("data") or name in (suggested, "stage")
            ],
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
