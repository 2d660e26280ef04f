"""`review`: entering people's marks. Each stays with its answer, wherever that goes."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.result import Mark, Result, timestamp
from batchrun.inputs.marks import Line, number_in, read_lines
from batchrun.inputs.readers.rows import Reading
from batchrun.runner import ledgers
from batchrun.runner.opening import writing_the_folder
from batchrun.settings.sources import Config
from batchrun.store.claim import FolderClaim
from batchrun.store.joined import joined
from batchrun.store.reader import StoredRun, decode_row, row_at
from batchrun.store.reader import read_lines as read_rows

_AMBIGUOUS = -1


class Reviewed(msgspec.Struct):
    applied: int = 0
    unchanged: int = 0
    only_changes: bool = False
    refused: list[str] = []


def review_run(whole: StoredRun, file: Path, config: Config, confirm: bool | None) -> Reviewed:
    """*confirm* says whether rows with no change count as read. By default a sample's do."""
    done, last = Reviewed(), StoredRun(whole.path)
    with contextlib.ExitStack() as stack:
        parts = {part.path: _Part(part, stack) for part in whole.parts}
        with joined(last, names_earlier_answers=True) as rows:
            theirs = {name.strip().lower() for line, _ in rows for name in line}
        try:
            source = stack.enter_context(file.open("rb"))
        except OSError as exc:
            raise UsageError(f"Cannot read {file}: {exc.strerror}. Check the path.") from exc
        named = {
            name: f"{{{{ row['{name}'] }}}}" for name in ("passed", "output", "note", rows.id_field)
        }
        reading = Reading(replace(config.settings, fill=named), config.tmpdir, lambda _: None)
        for line in read_lines(source, str(file), reading, theirs, rows.id_field):
            if not (line.has_marks and (line.id or line.key)):
                done.refused.append(f"{file}:{line.number}: it needs an id, and passed or data.")
                continue
            stage, _, rest = line.id.partition(": ")  # as a pipeline's page has them
            part = parts.get(whole.path / stage) if rest else None
            confirms = line.is_read_whole if confirm is None else confirm
            done.only_changes |= not confirms
            try:
                is_new = (part or parts[last.path]).take(line, rest if part else line.id, confirms)
                done.unchanged += not is_new
            except ValueError as exc:
                done.refused.append(
                    f"{file}:{line.number}: {jsontext.shorten(line.id, 60)}: {exc}."
                )
        with writing_the_folder():
            done.applied = sum(part.commit(config) for part in parts.values())
    return done


class _Part:
    """One run that has rows, held from the first look at them."""

    def __init__(self, run: StoredRun, stack: contextlib.ExitStack) -> None:
        claim = FolderClaim.of_run(run.path, run.manifest)
        with writing_the_folder():
            self._folder, _ = stack.enter_context(contextlib.closing(claim)).acquire()
        self._run = StoredRun(run.path)
        self._results = stack.enter_context(self._run.open_results())
        self._marks: dict[str, Mark] = {}
        self._places: dict[str | float, int] = {}  # by key, by id, and by the number that an id is
        for offset, row in read_rows(self._results, decode_row):
            self._places[row.review_key] = self._places[f"id {row.id}"] = offset
            if math.isfinite(number := number_in(row.id)):
                self._places[number] = _AMBIGUOUS if number in self._places else offset

    def take(self, line: Line, job_id: str, confirms: bool) -> bool:
        """Whether it says anything new. Raises ValueError."""
        row = self._find((line.key, f"id {job_id}", number_in(job_id)))  # Excel makes 7 of 007
        schema = self._run.manifest.settings.get("schema") or {}
        if not (mark := line.mark_for(row, schema, confirms)):
            return False
        earlier = self._marks.setdefault(row.id, mark)
        if (earlier.passed, earlier.data) != (mark.passed, mark.data):
            raise ValueError("an earlier line marks it otherwise")
        return True

    def _find(self, names: Iterable[str | float]) -> Result:
        for name in names:
            if (offset := self._places.get(name, _AMBIGUOUS)) != _AMBIGUOUS:
                return row_at(self._results, offset)
        raise ValueError("the run has no job with this id")

    def commit(self, config: Config) -> int:
        if not self._marks:
            return 0
        with contextlib.closing(ledgers.open_own(self._folder, self._run, config, None)) as ledger:
            manifest = ledgers.upgraded(self._run)
            manifest.times.reviewed_at = timestamp()
            ledgers.save_manifest(self._folder, manifest)
            marked = [record for record in ledger.current() if record.id in self._marks]
            for record in marked:
                assert record.answer
                record.answer.mark = self._marks[record.id]
            with ledger.change():
                ledger.add_answers(marked)
            ledgers.rewrite_rows(self._folder, ledger, manifest)
        return len(marked)
