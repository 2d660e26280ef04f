"""A run's rows in the input's order, each beside the line that it came from."""

import contextlib
import functools
import json
import math
from array import array
from collections.abc import Iterator
from typing import Any, BinaryIO

from batchrun.core import jsontext
from batchrun.core.job import ORIGIN
from batchrun.core.messages import Json
from batchrun.core.result import Reason, Result
from batchrun.settings.stages import OF_A_RUN
from batchrun.store.folder import JOBS
from batchrun.store.reader import StoredRun, decode_object, decode_row, read_lines, row_at


@contextlib.contextmanager
def joined(run: StoredRun, names_earlier_answers: bool = False) -> Iterator["Joined"]:
    """With *names_earlier_answers*, what a line has from an earlier run is as `earlier.output`,
    and what it has from a stage as `STAGE.output`.
    """
    said = set(OF_A_RUN) - {"id"} if names_earlier_answers and run.manifest.earlier else set()
    with run.open_results() as results, run.open(JOBS) as jobs:
        stages = set(run.manifest.earlier) - {""} if said else set()
        yield Joined(run.manifest.settings, results, jobs, said, stages)


class Joined:
    """Each pass gives the same rows, even of a run that is still growing."""

    def __init__(
        self, settings: Json, results: BinaryIO, jobs: BinaryIO, said: set[str], stages: set[str]
    ) -> None:
        self._said, self._stages = said, stages
        self.id_field = str(settings.get("id_field", "id"))
        variants = math.prod(map(len, (settings.get("vary") or {}).values()))
        self.jobs_a_line = int(settings.get("samples", 1)) * variants
        self._results, self._jobs = results, jobs
        self._offsets = array("q")  # by index, and -1 for a job with no row
        for offset, row in read_lines(results, decode_row):
            self._offsets.extend([-1] * (row.index + 1 - len(self._offsets)))
            self._offsets[row.index] = offset
        self._lines = array("q", [0])
        for line in jobs:
            self._lines.append(self._lines[-1] + len(line))
        self._lines.pop()

    def __len__(self) -> int:
        return len(self._offsets) - self._offsets.count(-1)

    def __iter__(self) -> Iterator[tuple[Json, Result]]:
        return ((line, row) for line, row, _ in self.with_origins())

    def with_origins(self) -> Iterator[tuple[Json, Result, Json]]:
        """A line that batchrun did not make has only its `position`."""
        for row in self.results():
            origin = (line := self._line_of(row)).pop(ORIGIN, None)
            if self._said:
                line = dict(self._named(line))
            is_made = isinstance(origin, dict) and origin.get("id") == row.source_id
            yield line, row, origin if is_made else {"position": row.index // self.jobs_a_line}

    def _named(self, line: Json) -> Iterator[tuple[str, Any]]:
        for name, value in line.items():
            if name in self._stages and isinstance(value, dict):
                data = value["data"] if isinstance(value.get("data"), dict) else {}
                yield f"{name}.output", value.get("output")
                yield from ((f"{name}.data.{key}", item) for key, item in data.items())
                yield from (
                    [(f"{name}.passed", value["passed"])] if value.get("passed") is not None else ()
                )
            elif name == "rows" and "key" in line:
                continue  # a group's members, which would fill a cell with whole documents
            elif name not in self._said:
                yield name, value
            elif self._stages.isdisjoint(line):
                yield f"earlier.{name}", value

    def results(self) -> Iterator[Result]:
        return (row_at(self._results, offset) for offset in self._offsets if offset >= 0)

    def is_id(self, name: str) -> bool:
        return name.strip().lower() == self.id_field.lower()

    def written_id(self, line: Json) -> Any:
        if self.id_field in line:
            return line[self.id_field]
        return next((line[name] for name in line if self.is_id(name)), None)

    def _line_of(self, row: Result) -> Json:
        if (at := row.index // self.jobs_a_line) < len(self._lines):
            line = self._line(at)
            if self._id(line, at) == row.source_id:
                return line
            is_by_position = row.source_id == str(at + 1) or row.source_id.startswith("bad-line-")
            if row.reason == Reason.INVALID_JOB and is_by_position:
                return line
        # Runs of different files are numbered anew when they are merged.
        if (found := self._by_id.get(row.source_id)) is not None:
            return self._line(found)
        return {self.id_field: row.source_id, **row.metadata}

    @functools.cached_property
    def _by_id(self) -> dict[str, int]:
        return {self._id(self._line(at), at): at for at in range(len(self._lines))}

    def _id(self, line: Json, at: int) -> str:
        origin = line.get(ORIGIN)
        written = origin.get("id") if isinstance(origin, dict) else self.written_id(line)
        if written is None and line.keys() & {"body", "params"}:
            written = line.get("custom_id")
        if isinstance(written, float) and written.is_integer():
            written = int(written)
        return str(at + 1 if written is None else written)

    def _line(self, at: int) -> Json:
        self._jobs.seek(self._lines[at])
        text = self._jobs.readline()
        with contextlib.suppress(ValueError, RecursionError):
            return decode_object(text)
        with contextlib.suppress(ValueError, RecursionError):  # with NaN or half a character
            if isinstance(line := jsontext.repair(json.loads(text))[0], dict):
                return line
        return {}  # kept by --skip-invalid
