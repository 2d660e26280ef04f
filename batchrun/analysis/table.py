"""A run as the table that it came from: the input's columns, and then what came of each row."""

import contextlib
import hashlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from batchrun.analysis.fields import check_groups, label_of
from batchrun.core.messages import Json
from batchrun.core.result import REVIEW_KEY, REVIEW_NOTE, Result, Status
from batchrun.store.joined import Joined, joined
from batchrun.store.reader import StoredRun

MAX_INPUT_COLUMNS = 15_000
MAX_FIELD_COLUMNS = 200


def sample(run: StoredRun, size: int, by: str | None, seed: int) -> set[str]:
    """The ids of rows that have ended. Each group gives one in turn, for as long as it has any."""
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for row in run.rows():
        if row.status is not Status.PENDING:
            rank = int.from_bytes(hashlib.sha256(f"{seed} {row.id}".encode()).digest()[:8])
            best = groups[label_of(row, by) if by else ""]
            (heapq.heappush if len(best) < size else heapq.heappushpop)(best, (rank, row.id))
    check_groups(groups, by)
    turns = itertools.zip_longest(*(sorted(best, reverse=True) for best in groups.values()))
    in_turn = (each for turn in turns for each in sorted(filter(None, turn), reverse=True))
    return {job_id for _, job_id in itertools.islice(in_turn, size)}


def for_review(row: Result) -> Json:
    """The cells that a sample gains."""
    if not row.review:
        return {REVIEW_NOTE: None, REVIEW_KEY: row.review_key}
    return {
        REVIEW_NOTE: row.review.mark.note,
        REVIEW_KEY: f"{row.review_key}-{row.review.mark.stamp}",
    }


@contextlib.contextmanager
def table_of(run: StoredRun) -> Iterator["Table"]:
    with joined(run, names_earlier_answers=True) as rows:
        yield Table(rows, is_sample=run.sample is not None)


class Table:
    """It can be read several times."""

    def __init__(self, rows: Joined, is_sample: bool) -> None:
        self.rows, self._is_sample = rows, is_sample
        inputs: dict[str, None] = {}
        found: dict[str, None] = {}
        has_verdicts, has_scores, needs_id = is_sample, False, False
        for line, row in rows:
            _note(inputs, line, MAX_INPUT_COLUMNS)
            _note(found, self._outcome(row), MAX_FIELD_COLUMNS)
            has_verdicts = has_verdicts or row.passed is not None
            has_scores = has_scores or row.score is not None
            needs_id = needs_id or row.id != row.source_id or rows.written_id(line) is None
        self.inputs = list(inputs)
        self._own = [
            "output",
            *([name for name in found if name.startswith("data")] or ["data.label"] * is_sample),
            *["passed"] * has_verdicts,
            *(name for name in found if name == REVIEW_NOTE),
            *["score"] * has_scores,
            *(name for name in found if name.startswith("scores")),
            *("status", "reason", "error"),
            *(("variant", "sample") if rows.jobs_a_line > 1 else ()),
            *["id"] * needs_id,
            *[REVIEW_KEY] * is_sample,
        ]
        self.titles = list(inputs)
        taken = {name.strip().lower() for name in inputs}
        for name in self._own:
            while name.lower() in taken:  # tickets have a status of their own
                name = f"batchrun.{name}"
            self.titles.append(name)

    def __iter__(self) -> Iterator[list[Any]]:
        for line, row in self.rows:
            cells = self._outcome(row)
            own = (cells[name] if name in cells else _column(row, name) for name in self._own)
            yield [*map(line.get, self.inputs), *own]

    def _outcome(self, row: Result) -> Json:
        cells = for_review(row) if self._is_sample else {}
        if isinstance(row.data, dict):
            cells |= {f"data.{name}": value for name, value in row.data.items()}
        elif row.data is not None:
            cells["data"] = row.data
        if row.review and row.review.mark.note:
            cells[REVIEW_NOTE] = row.review.mark.note
        for verdict in row.scores:
            if verdict.passed is None and verdict.score is not None:
                cells[f"scores.{verdict.name}.score"] = verdict.score
            elif len(row.scores) > 1:
                cells[f"scores.{verdict.name}.passed"] = verdict.passed
            if verdict.note:
                cells[f"scores.{verdict.name}.note"] = verdict.note
        return cells


def _column(row: Result, name: str) -> Any:
    return None if name == "data" else getattr(row, name, None)


def _note(names: dict[str, None], fields: Json, most: int) -> None:
    if not fields.keys() <= names.keys():
        new = (name for name in fields if name not in names)
        names |= dict.fromkeys(itertools.islice(new, most - len(names)))
