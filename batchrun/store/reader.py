"""Reading a run that is finished, stopped, live or killed, wherever it has been moved."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.recording import last_attempt
from batchrun.core.result import Result
from batchrun.store import format1
from batchrun.store.claim import is_locked
from batchrun.store.folder import LOCK, MANIFEST, RESULTS, Place, name_for, trace_path
from batchrun.store.manifest import read_manifest

T = TypeVar("T")
_AHEAD_BYTES = 2**17

decode_row = msgspec.json.Decoder(Result).decode
decode_object = msgspec.json.Decoder(Json).decode
_decode_objects = msgspec.json.Decoder(Json).decode_lines


def read_lines(file: BinaryIO, decode: Callable[[bytes], T]) -> Iterator[tuple[int, T]]:
    """Yield each whole line's offset and value."""
    offset = 0
    for number, line in enumerate(file, 1):
        # NULs are blocks that a power cut kept from being written.
        if line.endswith(b"\n") and b"\0" not in line and not line.isspace():
            try:
                yield offset, decode(line)
            except ValueError as exc:
                raise UsageError(
                    f"{file.name}:{number}: this line is damaged ({exc}). Correct or remove it."
                ) from exc
        offset += len(line)


def row_at(file: BinaryIO, offset: int) -> Result:
    file.seek(offset)
    return decode_row(file.readline())


class StoredRun:
    def __init__(self, path: str | os.PathLike[str], as_whole: bool = False) -> None:
        """A pipeline stands for its last stage, unless it is wanted *as_whole*."""
        given = Path(path)
        for each in (given, given := given.resolve()):  # a pipeline's results.jsonl is a link
            if each.name in (RESULTS, MANIFEST) and each.with_name(MANIFEST).is_file():
                given = each.parent.resolve()
                break
        self.path = given
        self.manifest = read_manifest(self.path)
        if (names := self.manifest.stages) and not as_whole:
            if not (self.path / names[-1] / MANIFEST).exists():
                raise UsageError(
                    f"The last stage of {self.path} has not begun. Resume the run, or name the "
                    f"folder of a stage, such as {self.path / names[0]}."
                )
            self.path /= names[-1]
            self.manifest = read_manifest(self.path)
        self.where: Callable[[Json], bool] | None = None  # which rows its readers get
        self.sample: set[str] | None = None  # and of those, the ids that were drawn

    @property
    def stages(self) -> "dict[str, StoredRun]":
        """Those of a whole pipeline that have begun."""
        paths = {name: self.path / name for name in self.manifest.stages}
        runs = {name: StoredRun(path) for name, path in paths.items() if (path / MANIFEST).exists()}
        for run in runs.values():
            run.where = self.where
        return runs

    @property
    def parts(self) -> "list[StoredRun]":
        """The runs that have its rows."""
        return list(self.stages.values()) if self.manifest.stages else [self]

    @property
    def earlier(self) -> dict[str, Path]:
        """The runs that its rows came through. They may be gone."""
        return {name: (self.path / path).resolve() for name, path in self.manifest.earlier.items()}

    @property
    def source(self) -> "StoredRun | None":
        path = self.earlier.get("")
        return StoredRun(path) if path and (path / MANIFEST).is_file() else None

    @property
    def is_live(self) -> bool:
        return is_locked(self.path / LOCK)

    @property
    def state(self) -> str:
        """running, finished, stopped or killed."""
        if self.manifest.state != "running" or self.is_live:
            return self.manifest.state
        self.manifest = read_manifest(self.path)  # it may just have ended
        return "killed" if self.manifest.state == "running" else self.manifest.state

    def open(self, name: str) -> BinaryIO:
        """A file of the run, which is empty if there is none."""
        return open(self.path / name if (self.path / name).exists() else os.devnull, "rb")

    def open_results(self) -> BinaryIO:
        is_old = self.manifest.format == 1
        if not (self.where or is_old or self.sample is not None):
            return self.open(RESULTS)
        chosen = tempfile.TemporaryFile()  # noqa: SIM115
        rows = self.rows_in(RESULTS)
        for row in filter(self._is_chosen, map(format1.upgraded, rows) if is_old else rows):
            chosen.write(jsontext.encode(row) + b"\n")
        chosen.seek(0)
        return chosen

    def _is_chosen(self, row: Result) -> bool:
        if self.sample is not None:
            return row.id in self.sample
        return self.where is None or self.where(self.fields_of(row))

    @staticmethod
    def fields_of(row: Result) -> Json:
        """For an expression or a template."""
        fields: Json = row.metadata | msgspec.to_builtins(row)
        return fields | {"scores": {verdict["name"]: verdict for verdict in fields["scores"]}}

    def rows_in(self, name: str) -> Iterator[Result]:
        """All of a file's rows, as they were written."""
        with self.open(name) as file:
            yield from (row for _, row in read_lines(file, decode_row))

    def rows(self) -> Iterator[Result]:
        with self.open_results() as file:
            yield from (row for _, row in read_lines(file, decode_row))

    def row_dicts(self) -> Iterator[Json]:
        with self.open_results() as file:
            yield from (row for _, row in read_lines(file, decode_object))

    def traced_rows(self) -> Iterator[tuple[Result, bytes, bytes | None]]:
        """Each row, its line, and its trace's text for `events`; None if that cannot be read.

        A few are read ahead, since system calls between rows slow all the work on them.
        """
        ahead, size = [], 0
        with self.open_results() as file:
            for _, (row, line) in read_lines(file, lambda line: (decode_row(line), line)):
                try:
                    text = self._trace_text(row.trace)
                except OSError:
                    text = None
                ahead.append((row, line, text))
                if (size := size + len(line) + len(text or b"")) > _AHEAD_BYTES:
                    yield from ahead
                    ahead, size = [], 0
        yield from ahead

    def events(self, trace: str | None, text: bytes | None = None) -> list[Json]:
        """The events of a row's `trace`, without those of other work that had its name before."""
        text = self._trace_text(trace) if text is None else text
        try:
            events = _decode_objects(text[: text.rfind(b"\n") + 1])
        except ValueError:  # line by line, to pass over what may be, and to name what may not
            events = list(self.all_events(trace))
        start, work = 0, None
        for at, event in enumerate(events):
            if (
                event["kind"] == "job"
                and (key := event.get("request_key") or event["fingerprint"]) != work
            ):
                start, work = at, key
        return events[start:]

    def _trace_text(self, trace: str | None) -> bytes:
        """A Path and a file object would cost several times what reading a short trace does."""
        if trace is None:
            return b""
        try:
            descriptor = os.open(f"{self.path}/{Place.of(trace).trace}", os.O_RDONLY)
        except FileNotFoundError:
            return b""
        try:
            blocks = [os.read(descriptor, 2**16)]
            while len(blocks[-1]) == 2**16:
                blocks.append(os.read(descriptor, 2**16))
            return b"".join(blocks)
        finally:
            os.close(descriptor)

    def all_events(self, trace: str | None) -> Iterator[Json]:
        if trace is not None:
            with contextlib.suppress(FileNotFoundError), self.trace_file(trace).open("rb") as file:
                yield from (event for _, event in read_lines(file, decode_object))

    def last_attempt(self, trace: str | None) -> list[Json]:
        """The events that the job's row came from."""
        return last_attempt(self.events(trace))

    def follow(self, job_id: str, trace: str) -> Iterator[Json]:
        """A trace's events as they are written, until the job has its row or the run is over."""
        offset, has_ended = 0, False
        while True:
            is_over = not self.is_live or (has_ended and self.find(job_id)[0] is not None)
            with contextlib.suppress(FileNotFoundError), self.trace_file(trace).open("rb") as file:
                file.seek(offset)
                for _, event in read_lines(file, decode_object):
                    offset, has_ended = file.tell(), event["kind"] == "end"
                    yield event
            if is_over:
                return
            time.sleep(0.2)

    def trace_file(self, trace: str) -> Path:
        return self.path / Place.of(trace).trace

    def find(self, job_id: str) -> tuple[Result | None, str | None]:
        """A job's row and trace. One that is running has only the second."""
        for row in self.rows():
            if row.id == job_id:
                return row, row.trace
        trace = trace_path(name_for(job_id))
        return None, trace if self.trace_file(trace).exists() else None
