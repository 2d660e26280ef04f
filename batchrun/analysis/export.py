"""A run's rows in other formats. Each writer streams, and counts any rows left out by cause."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from batchrun.analysis.atif import trajectory
from batchrun.analysis.batch_output import output_lines
from batchrun.analysis.branches import patch_of
from batchrun.analysis.frames import declared
from batchrun.analysis.junit import write_junit
from batchrun.analysis.table import for_review, table_of
from batchrun.analysis.training import is_whole, training_example
from batchrun.analysis.workbook import write_xlsx
from batchrun.core import jsontext
from batchrun.core.errors import JobFailed, UsageError, needing
from batchrun.core.messages import Json
from batchrun.core.result import REVIEW_KEY, REVIEW_NOTE, Result, Review, Status, Verdict
from batchrun.store.reader import StoredRun, decode_row, read_lines

MAX_FIELD_COLUMNS = 200
_COLUMNS = Result.__struct_fields__
_PARTS = Verdict.__struct_fields__[1:]
_NO_VERDICT = Verdict("")
_is_negative_number = re.compile(
    r" *-((\d+|\d{1,3}(,\d{3})+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?%?\s*", re.ASCII
).fullmatch
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_BATCH_ROWS = 2000
_BATCH_BYTES = 2**23


def write_csv(run: StoredRun, target: BinaryIO) -> None:
    with run.open_results() as file:
        data: dict[str, None] = {}
        metadata: dict[str, None] = {}
        rules: dict[str, None] = {}
        count = 0
        for _, row in read_lines(file, decode_row):
            count += 1
            for names, fields in ((data, row.data), (metadata, row.metadata)):
                if isinstance(fields, dict) and len(names) < MAX_FIELD_COLUMNS:
                    names |= dict.fromkeys(itertools.islice(fields, MAX_FIELD_COLUMNS))
            if row.scores and len(rules) < MAX_FIELD_COLUMNS:
                rules |= {verdict.name: None for verdict in row.scores}
        file.seek(0)
        extra = [*(f"data.{n}" for n in data), *(f"metadata.{n}" for n in metadata)]
        flat = [f"scores.{rule}.{part}" for rule in rules for part in _PARTS]
        titles = [*_COLUMNS, *extra, *flat, *[REVIEW_NOTE, REVIEW_KEY] * bool(run.sample)]
        # A live run may have grown since the columns were gathered.
        rows = (row for _, row in itertools.islice(read_lines(file, decode_row), count))
        lines = (
            _values(row, data, metadata, rules)
            + ([*for_review(row).values()] if run.sample else [])
            for row in rows
        )
        _write_cells(target, titles, lines)


def write_csv_table(run: StoredRun, target: BinaryIO) -> None:
    with table_of(run) as table:
        _write_cells(target, table.titles, table)


def _write_cells(target: BinaryIO, titles: list[str], lines: Iterable[list[Any]]) -> None:
    # Excel needs the mark to read a file as UTF-8. A program behind a pipe would trip on it.
    target.write(codecs.BOM_UTF8 if target.seekable() else b"")
    text = io.TextIOWrapper(target, encoding="utf-8", newline="")
    csv.writer(text).writerows(map(_cell, values) for values in itertools.chain([titles], lines))
    text.detach()


def _values(
    row: Result, data: Iterable[str], metadata: Iterable[str], rules: Iterable[str]
) -> list[Any]:
    fields = row.data if isinstance(row.data, dict) else {}
    values = [
        *msgspec.structs.astuple(row),
        *map(fields.get, data),
        *map(row.metadata.get, metadata),
    ]
    verdicts = {verdict.name: verdict for verdict in row.scores}
    for rule in rules:
        values += msgspec.structs.astuple(verdicts.get(rule, _NO_VERDICT))[1:]
    return values


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula and not _is_negative_number(value) else value
    return jsontext.as_text(value) if isinstance(value, (dict, list, bool, Review)) else value


def write_parquet(run: StoredRun, target: BinaryIO) -> None:
    with needing("parquet"):
        import pyarrow as pa
    plain = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    types = {name: plain[kind] for name, kind in declared(Result).items()}
    types |= dict.fromkeys(("artifacts", "warnings", "parents"), pa.list_(pa.string()))
    types["started_at"] = pa.timestamp("ms", tz="UTC")
    verdict = [(name, plain[kind]) for name, kind in declared(Verdict).items()]
    types["scores"] = pa.list_(pa.struct(verdict))
    schema = pa.schema([(name, types.get(name, pa.string())) for name in _COLUMNS])
    _write_batches(target, schema, map(_for_parquet, run.rows()))


def _for_parquet(row: Result) -> Json:
    fields = msgspec.structs.asdict(row)
    for name in ("data", "metadata", "expected", "review"):
        fields[name] = None if fields[name] is None else jsontext.as_text(fields[name])
    fields["scores"] = msgspec.to_builtins(row.scores)
    fields["started_at"] = row.started_at and datetime.fromisoformat(row.started_at)
    return fields


def write_parquet_table(run: StoredRun, target: BinaryIO) -> None:
    """A column of one plain type keeps it. In any other, what is not text is JSON."""
    with needing("parquet"):
        import pyarrow as pa
    plain = {(bool,): pa.bool_(), (int,): pa.int64(), (float,): pa.float64()}
    plain |= dict.fromkeys([(int, float), (float, int)], pa.float64())  # type: ignore[list-item]
    with table_of(run) as table:
        found: list[dict[type, None]] = [{} for _ in table.titles]
        for values in table:
            for kinds, value in zip(found, values, strict=True):
                if value is not None:
                    kinds[str if type(value) is int and abs(value) >= 2**63 else type(value)] = None
        types = [plain.get(tuple(kinds), pa.string()) for kinds in found]  # type: ignore[arg-type]
        is_text = [each == pa.string() for each in types]
        rows = (
            {
                title: jsontext.as_text(value)
                if as_text and not isinstance(value, str | None)
                else value
                for title, value, as_text in zip(table.titles, values, is_text, strict=True)
            }
            for values in table
        )
        _write_batches(target, pa.schema(zip(table.titles, types, strict=True)), rows)


def _write_batches(target: BinaryIO, schema: Any, rows: Iterator[Json]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetWriter(target, schema) as writer:
        batch, size = [], 0
        for row in rows:
            batch.append(row)
            size += len(jsontext.encode(row))
            if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
                writer.write_table(pa.Table.from_pylist(batch, schema))
                batch, size = [], 0
        writer.write_table(pa.Table.from_pylist(batch, schema))


def write_jsonl_table(run: StoredRun, target: BinaryIO) -> None:
    with table_of(run) as table:
        for values in table:
            target.write(jsontext.encode(dict(zip(table.titles, values, strict=True))) + b"\n")


def write_jsonl(run: StoredRun, target: BinaryIO) -> None:
    for row in run.row_dicts():
        target.write(jsontext.encode(row) + b"\n")


def write_openai_batch(run: StoredRun, target: BinaryIO) -> None:
    for line in output_lines(run):
        target.write(jsontext.encode(line) + b"\n")


def write_messages(run: StoredRun, target: BinaryIO) -> Counter[str]:
    """Neither an incomplete conversation nor a wrong answer is an example to train on."""
    left_out = Counter[str]()
    for row in run.rows():
        if row.status is not Status.OK or not is_whole(events := run.events(row.trace), row):
            left_out["not ok, or with an incomplete trace"] += 1
        elif row.passed is False and not run.where:
            left_out["they did not pass. --where picks others"] += 1
        else:
            try:
                example = training_example(events, Path(run.manifest.jobs_folder or ""))
            except JobFailed:
                left_out["an attached file has changed, or is gone"] += 1
            else:
                target.write(jsontext.encode({"id": row.id, **example}) + b"\n")
    return left_out


def write_atif(run: StoredRun, target: BinaryIO) -> Counter[str]:
    left_out = Counter[str]()
    for row in run.rows():
        events = run.last_attempt(row.trace)
        has_all = sum(event["kind"] == "response" for event in events) >= row.steps
        if row.status is Status.PENDING or not (events and events[0].get("messages") and has_all):
            left_out["pending, never begun, or with an incomplete trace"] += 1
        else:
            target.write(jsontext.encode(trajectory(row, events)) + b"\n")
    return left_out


def write_swebench(run: StoredRun, target: BinaryIO) -> Counter[str]:
    """A job that left no patch predicts an empty one, so that it counts as unresolved."""
    left_out, seen = Counter[str](), set[str]()
    for row in run.rows():
        if row.status is Status.PENDING:
            left_out["pending"] += 1
            continue
        if row.source_id in seen:
            raise UsageError(
                f"{jsontext.shorten(row.source_id, 60)} has several rows, and SWE-bench takes one. "
                "Pick it with --where, by its sample or variant."
            )
        seen.add(row.source_id)
        try:
            text = path.read_bytes().decode() if (path := patch_of(run, row)) else ""
        except UnicodeDecodeError:
            left_out["with a patch that is not UTF-8, which JSON cannot hold"] += 1
            continue
        named = {"instance_id": row.source_id, "model_name_or_path": row.model or "none"}
        target.write(jsontext.encode(named | {"model_patch": text}) + b"\n")
    return left_out


Writer = Callable[[StoredRun, BinaryIO], Counter[str] | None]
TABLE_WRITERS: dict[str, Writer] = {
    "jsonl": write_jsonl_table,
    "csv": write_csv_table,
    "xlsx": write_xlsx,
    "parquet": write_parquet_table,
}
WRITERS: dict[str, Writer] = {
    "jsonl": write_jsonl,
    "csv": write_csv,
    "xlsx": write_xlsx,
    "parquet": write_parquet,
    "junit": write_junit,
    "openai-batch": write_openai_batch,
    "messages": write_messages,
    "atif": write_atif,
    "swebench": write_swebench,
}
