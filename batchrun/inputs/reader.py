"""Checking a whole jobs file in one pass, and holding it on disk for the run.

Memory holds 13 bytes a job.
"""

import contextlib
import os
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, TypeVar

import msgspec
from msgspec.structs import replace

from batchrun import keys
from batchrun.core import jsontext
from batchrun.core.errors import JobFileError, Note, NotGranted, UsageError
from batchrun.core.job import ORIGIN, Job, Origin
from batchrun.inputs import lines
from batchrun.inputs.builder import JobBuilder
from batchrun.inputs.readers import formats
from batchrun.inputs.readers.rows import Reading, Row, Unreadable
from batchrun.inputs.scratch import scratch_database
from batchrun.inputs.shared_starts import SharedStarts
from batchrun.settings.declarations import EXPRESSIONS, Settings
from batchrun.store.manifest import Flow
from batchrun.store.reader import StoredRun, decode_object

T = TypeVar("T")

MAX_PROBLEMS = 20
_MAX_COLUMNS = 10_000
_UNITS = {"jsonl": "line", "json": "item"}
_REPLACED = "A lone surrogate in the job's line was replaced with U+FFFD."
_decode_job = msgspec.json.Decoder(Job).decode


class Selection:
    """--shard, then --only, then --limit, for jobs that are shown to it in order."""

    def __init__(self, shard: Sequence[int] | None, only: Iterable[str], limit: int | None) -> None:
        self._shard, self._only, self._limit = shard, frozenset(only), limit
        self.unmatched = set(self._only)
        self.count = 0

    def takes(self, job: Job) -> bool:
        is_selected = self._shard is None or job.index % self._shard[1] == self._shard[0]
        if self._only:
            all_samples = f"{job.source_id}@{job.variant}" if job.variant else job.id
            names = self._only.intersection((job.id, job.source_id, all_samples))
            self.unmatched -= names
            is_selected = is_selected and bool(names)
        is_selected = is_selected and (self._limit is None or self.count < self._limit)
        self.count += is_selected
        return is_selected


class JobFile:
    """The checked jobs of one file, which can be iterated one pass at a time."""

    def __init__(
        self,
        name: str,
        builder: JobBuilder,
        settings: Settings,
        tmpdir: str,
        row_name: Callable[[int], str] | None = None,
    ) -> None:
        """*row_name* is for lines that the user knows by something other than their number."""
        self.name = name
        self.format = "jsonl"
        self.warnings: dict[str, None] = {}
        self.inputs, self.commits = builder.inputs, builder.repos.commits
        self.copy = tempfile.TemporaryFile(dir=tmpdir)  # noqa: SIM115
        self.count = 0
        self.invalid = 0
        self.flow: Flow | None = None
        self.columns: set[str] = set()  # in lower case, and only for a pipeline
        self.waiting: list[int] = []  # the groups that may lack a member
        self.keeping = array("I")  # the jobs that have an earlier run's answer
        self.selected = bytearray()
        self.models: set[str] = set()  # of selected jobs, as is the next
        self.runs_commands = self.has_images = False
        # Each agent's name if it has one, its model, and whether it is in an image.
        self.agents: set[tuple[str | None, str, bool]] = set()
        self.model_numbers: dict[str, int] = {}  # a bad line's model is ""
        self.model_of = array("I")
        self._offsets = array("q", [0])
        self._spool = tempfile.TemporaryFile(dir=tmpdir)  # noqa: SIM115
        self._builder = builder
        self._starts = SharedStarts(self._spooled)
        self._tmpdir = tmpdir
        self._row_name = row_name
        self._settings = settings
        self._selection = Selection(settings.shard, settings.only, settings.limit)
        self._has_origins, self._decode_line = False, lines.decode
        self._nameless: dict[str, int] = {}  # position and line of bad lines with no usable id

    @property
    def selected_count(self) -> int:
        return self._selection.count

    def close(self) -> None:
        for file in (self.copy, self._spool):
            file.raw.close()  # without a flush, which a full disk would fail

    def __iter__(self) -> Iterator[Job]:
        return self.where(b"\1" * self.count)

    def where(self, wanted: bytes | bytearray) -> Iterator[Job]:
        """The jobs whose byte in *wanted* is set."""
        self._spool.seek(0)
        for is_wanted, line in zip(wanted, self._spool, strict=True):
            if is_wanted:
                yield self._decode(line)

    def at(self, index: int) -> Job:
        start, end = self._offsets[index : index + 2]
        return self._decode(os.pread(self._spool.fileno(), end - start, start))

    def _spooled(self, index: int) -> Job:
        self._spool.flush()
        return self.at(index)

    def input_files(self, names: Iterable[str]) -> Iterator[tuple[str, Path]]:
        return self.inputs.files(names)

    def _decode(self, line: bytes) -> Job:
        job = _decode_job(line)
        if self._starts.lengths and (shared := self._starts.of(job.query)):
            job = replace(job, query=replace(job.query, shared_start=shared))
        if job.problem and not job.has_id and job.source_id in self._nameless:
            name = f"bad-line-{self._nameless[job.source_id]}"
            job = replace(job, id=job.id.replace(job.source_id, name, 1), source_id=name)
        return job

    def read(self, source: IO[bytes] | Path, is_copy: bool = False) -> None:
        """Take in every row, or raise JobFileError with the first problems.

        A run's copy of its jobs is as the operators left it.
        """
        try:
            with contextlib.ExitStack() as stack:
                self._ids = stack.enter_context(scratch_database())
                self._ids.execute("CREATE TABLE ids (id PRIMARY KEY, line) WITHOUT ROWID")
                problems = self._add_rows(self._rows_of(source, is_copy, stack))
                # A bad line goes by its position, unless another job has that as its id.
                self._nameless = {
                    k: v for k, v in self._nameless.items() if self._line_of(k) is not None
                }
        except Unreadable as exc:
            where = f"{self.name}:{exc.number}" if exc.number else self.name
            raise JobFileError(jsontext.repair_text(f"{where}: {exc}")) from exc
        if problems:
            raise JobFileError("\n".join(problems))
        if self.flow and self.flow.not_ok:
            self._warn(f"{self.flow.not_ok:,} row(s) are not ok, and are left out.")
        may_be_empty = self._settings.allow_empty or is_copy or self.format == "run"
        if not (self.count or may_be_empty or (self.flow and self.flow.rows_in)):
            what = ": there are no files" if self.format == "folder" else ":1: there are no jobs"
            how = "allow_empty=True" if self.name == "jobs" else "--allow-empty"
            raise JobFileError(f"{self.name}{what}. Add one, or pass {how}.")
        for builder in self._builder.variants:
            builder.check_rules_were_filled()
        if unmatched := self._selection.unmatched:
            raise UsageError(f"--only: no job has the id {min(unmatched)!r}. Check it.")
        self.copy.flush()
        self._spool.flush()

    def _rows_of(
        self, source: IO[bytes] | Path, is_copy: bool, stack: contextlib.ExitStack
    ) -> Iterator[Row]:
        settings, config = self._settings, self._builder.config
        reading = Reading(settings, self._tmpdir, self._warn)
        names = (*EXPRESSIONS, "group_size", "keep_unmatched")
        self._has_origins = isinstance(source, Path) or any(getattr(settings, n) for n in names)
        if is_copy and not isinstance(source, Path):
            self._has_origins = True
            return (Row(number, line) for number, line in lines.split(source))
        if not isinstance(source, Path):
            self.format, rows = stack.enter_context(formats.opened(source, self.name, reading))
            if not self._has_origins:
                self.flow = Flow() if config.stage else None
                return _counted(rows, self.flow) if self.flow else rows
        from batchrun.inputs import sources
        from batchrun.inputs.operators import Operators

        operators = Operators(config, is_of_a_run=bool(config.earlier))
        self.flow = flow = operators.flow
        self._decode_line = lambda line: (decode_object(line), False)  # which we have just written
        if config.earlier:
            self.format, run = "run", StoredRun(config.earlier[""])
            items = sources.of_run(run, operators.names, settings, flow)
        elif isinstance(source, Path) and any(
            chain(source.glob("task.toml"), source.glob("*/task.toml"))
        ):
            from batchrun.inputs import tasks

            folders = tasks.folders_in(Path(os.path.abspath(source)))
            self.format, items = "tasks", _counted(tasks.items(folders, self.inputs), flow)
            self.columns.add("check")
        elif isinstance(source, Path):
            files = sources.of_folder(source, self.inputs, reading, operators.needs_text)
            self.format, items = "folder", _counted(files, flow)
        else:
            items = _counted(sources.of_file(rows, self._builder.read_id), flow)
        return stack.enter_context(contextlib.closing(operators.rows(items)))

    def _warn(self, warning: str) -> None:
        if len(self.warnings) < MAX_PROBLEMS:
            self.warnings[f"{self.name}: {warning}"] = None

    def _add_rows(self, rows: Iterator[Row]) -> list[str]:
        problems: list[str] = []
        is_any_good = False
        for position, (number, line, fault) in enumerate(rows, 1):
            problem, is_forgiven = self._add_line(line, number, str(position), fault)
            is_any_good |= is_forgiven or not problem
            if problem and not (is_forgiven or self._settings.skip_invalid):
                problems += [problem] * (len(problems) < MAX_PROBLEMS)
                is_enough = len(problems) == MAX_PROBLEMS or len(line) > lines.MAX_LINE_BYTES
                if is_enough and self.format != "run":
                    problems.append("The rest of the file was not checked.")
                    break
            self.copy.write((line.decode(errors="replace").encode() if problem else line) + b"\n")
        # One odd answer must not hold up the rest. If no row makes a job, a setting is wrong.
        if self.format == "run":
            return [] if is_any_good else problems[:3]
        # How the table was understood may be the cause, or a config file that was not read.
        unread = [each for each in self._builder.config.warnings if not isinstance(each, Note)]
        return problems and [*problems, *(f"note: {each}" for each in (*unread, *self.warnings))]

    def _called(self, number: int) -> str:
        if self._row_name:
            return self._row_name(number)
        return f"{_UNITS.get(self.format, 'row')} {number}"

    def _where(self, number: int, origin: Origin | None) -> str:
        if origin and self.format in ("run", "folder", "tasks"):
            return f"{self.name}: {jsontext.shorten(origin.id, 60)}"
        if self._row_name or self.format == "json":
            return f"{self.name}: {self._called(number)}"
        return f"{self.name}:{number}"

    def _add_line(
        self, line: bytes, number: int, position: str, fault: str | None
    ) -> tuple[str | None, bool]:
        """Add the line's jobs. Returns its first problem, and whether that is forgiven."""
        written, problem, origin = None, None, None
        try:
            row, was_repaired = self._decode_line(line)
            if self._has_origins and ORIGIN in row:
                origin = msgspec.convert(row.pop(ORIGIN), Origin)
            written = self._claim_id(
                origin.id if origin else self._builder.read_id(row), number, position
            )
            if self._builder.config.stage and len(self.columns) < _MAX_COLUMNS:
                self.columns.update(name.strip().lower() for name in row)
        except ValueError as exc:
            fault = fault or str(exc)
            self._nameless[position] = number
        job_id, has_id = written or position, written is not None
        for builder in self._builder.variants:
            try:
                if cause := fault or (origin and origin.fault):
                    raise ValueError(cause)
                if origin and origin.keeps:
                    jobs = [builder.keeping(row, job_id, self.count, origin.keeps)]
                else:
                    job = builder.build(
                        row, job_id, self.count, has_id, origin.task if origin else None
                    )
                    if was_repaired:
                        job = replace(job, warnings=(*job.warnings, _REPLACED))
                    if origin and origin.warning:
                        job = replace(job, warnings=(*job.warnings, origin.warning))
                    jobs = list(builder.samples(job))
            except UsageError:
                raise
            except ValueError as exc:
                if isinstance(exc, NotGranted) and self.format == "tasks":  # as most of them will
                    raise UsageError(f"{self._where(number, origin)}: {exc}") from exc
                under = f"under {builder.variant.name}, " if builder.variant and not cause else ""
                bad = Job(
                    id=job_id,
                    source_id=job_id,
                    index=self.count,
                    has_id=has_id,
                    limits=builder.limits,
                    metadata={} if fault else builder.data_in(row),
                    problem=jsontext.repair_text(f"{self._where(number, origin)}: {under}{exc}"),
                    request_key=keys.of_bytes(line),
                )
                problem, jobs = problem or bad.problem, list(builder.samples(bad))
            for job in jobs:
                self._add(replace(job, origin=origin) if origin else job)
        self.invalid += problem is not None and not (origin and origin.waits)
        return problem, bool(origin and origin.is_forgiven)

    def _line_of(self, job_id: str) -> int | None:
        found = self._ids.execute("SELECT line FROM ids WHERE id = ?", (job_id,))
        return next((line for (line,) in found), None)

    def _claim_id(self, written: str | None, number: int, position: str) -> str | None:
        claim = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
        if not self._ids.execute(claim, (written or position, number)).rowcount:
            first = self._line_of(written or position) or 0
            whose = "the id" if written else "this line has no id, and its position"
            raise ValueError(
                f"{whose} {(written or position)[:60]!r} is taken by {self._called(first)}. "
                "Give each job its own id."
            )
        return written

    def _add(self, job: Job) -> None:
        self._offsets.append(self._offsets[-1] + self._spool.write(jsontext.encode(job) + b"\n"))
        self.model_of.append(
            self.model_numbers.setdefault(job.query.model, len(self.model_numbers))
        )
        self.count += 1
        self.selected.append(is_selected := self._selection.takes(job))
        if is_selected and job.origin and job.origin.waits:
            self.waiting.append(job.index)
        if is_selected and not job.problem:
            if job.keeps:
                self.keeping.append(job.index)
            else:
                self._starts.add(job)
                self.models.update(filter(None, [job.query.model]))
            self.models.update(filter(None, [job.rules.judge_model]))
            self.runs_commands = self.runs_commands or job.runs_commands
            self.has_images = self.has_images or bool(job.environment.from_image)
            if job.query.agent_command and job.query.model:
                self.agents.add(
                    (job.query.agent, job.query.model, bool(job.environment.from_image))
                )


def _counted(items: Iterator[T], flow: Flow) -> Iterator[T]:
    for item in items:
        flow.rows_in += 1
        yield item
