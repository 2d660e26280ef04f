"""A run as a pandas or polars frame, in the input's order."""

import typing
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import needing
from batchrun.core.result import Result, Verdict
from batchrun.store.joined import joined
from batchrun.store.reader import StoredRun

MAX_FIELD_COLUMNS = 1000
_SPREAD = ("data", "metadata")


def declared(struct: type[msgspec.Struct]) -> dict[str, Any]:
    """The fields of one plain type, which their columns have even if every row is null."""
    return {
        name: kind
        for name, hint in typing.get_type_hints(struct).items()
        for kind in (bool, int, float, str)
        if hint in (kind, kind | None)
    }


class _Table(NamedTuple):
    columns: dict[str, list[Any]]
    kinds: dict[str, type]  # of the columns that have one plain type
    lines: list[Any]  # each row's place in the first input, or None for a group


def _table(run: StoredRun) -> _Table:
    own: dict[str, list[Any]] = {name: [] for name in Result.__struct_fields__}
    ids, lines = [], []
    with joined(run) as rows:
        for line, row, origin in rows.with_origins():
            lines.append(origin.get("position"))
            ids.append(rows.written_id(line))
            fields = msgspec.structs.asdict(row)
            fields |= {"status": row.status.value, "scores": msgspec.to_builtins(row.scores)}
            fields["review"] = msgspec.to_builtins(row.review)
            for name, value in fields.items():
                own[name].append(value)
    columns: dict[str, list[Any]] = {}
    for name, values in own.items():
        columns |= _spread(name, values) if name in _SPREAD else {name: values}
    kinds = declared(Result)
    # A join needs ids of the type that the input has.
    if ids and all(isinstance(each, int | float) and abs(each) < 2**63 for each in ids):
        for name in ("id", "source_id"):
            if columns[name] == [str(int(each)) for each in ids]:
                columns[name], kinds[name] = list(map(int, ids)), int
    if rows.id_field not in columns:
        columns = {rows.id_field: columns["source_id"], **columns}
    for name, values in columns.items():
        if name not in kinds:
            columns[name], kind = _of_one_kind(values)
            kinds |= {name: kind} if kind else {}
    return _Table(columns, kinds, lines)


def _spread(name: str, values: list[Any]) -> dict[str, list[Any]]:
    """A column for each key. The column itself stays only if those do not hold it all."""
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(values))
    is_whole = True
    for at, value in enumerate(values):
        is_whole = is_whole and isinstance(value, dict | None)
        for key, item in value.items() if isinstance(value, dict) else ():
            if (title := f"{name}.{key}") in columns or len(columns) < MAX_FIELD_COLUMNS:
                columns[title][at] = item
            else:
                is_whole = False
    return dict(columns) if is_whole else {name: values, **columns}


def _of_one_kind(values: list[Any]) -> tuple[list[Any], type | None]:
    found = {type(value) for value in values if value is not None and value != ""} or {str}
    if int in found and any(isinstance(v, int) and abs(v) >= 2**63 for v in values):
        return values, None
    if found == {str}:
        return values, str
    if found in ({bool}, {int}, {float}, {int, float}):
        # Among numbers, "" is a workbook's empty cell.
        return [None if v == "" else v for v in values], float if float in found else found.pop()
    return values, None


def to_pandas(run: StoredRun, index: Any = None) -> Any:
    """*index* is that of the frame that was run."""
    with needing("pandas"):
        import pandas as pd
    table = _table(run)
    with_gaps = {bool: "boolean", int: "Int64"}
    columns = {}
    for name, values in table.columns.items():
        kind = table.kinds.get(name, object)
        dtype = with_gaps.get(kind, kind) if None in values else kind
        # Left to choose, each version of pandas has a type for text that keeps nulls.
        columns[name] = pd.Series(values, dtype=None if kind is str else dtype)
    frame = pd.DataFrame(columns)
    if None in table.lines:
        return frame
    if index is None and run.manifest.flow:
        frame.index = pd.Index(table.lines)
    if index is not None and max(table.lines, default=0) < len(index):
        # A name that is also a column's would make a merge on it ambiguous.
        names = [None if name in columns else name for name in index.names]
        frame.index = index.take(table.lines).set_names(names)
    return frame


def to_polars(run: StoredRun) -> Any:
    with needing("polars"):
        import polars as pl
    table = _table(run)
    kinds: dict[str, Any] = table.kinds | dict.fromkeys(
        ("artifacts", "warnings", "parents"), pl.List(str)
    )
    kinds["scores"] = pl.List(pl.Struct(declared(Verdict)))

    def series(name: str, values: list[Any]) -> Any:
        if name in kinds:
            return pl.Series(name, values, kinds[name])
        # polars may fit unlike values to one type by dropping some, so its work is checked.
        try:
            nested = pl.from_dicts([{name: v} for v in values], infer_schema_length=None)[name]
            if _without_nulls(nested.to_list()) == _without_nulls(values):
                return nested
        except (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError):
            pass
        texts = [v if isinstance(v, str | None) else jsontext.as_text(v) for v in values]
        return pl.Series(name, texts, pl.String)

    return pl.DataFrame([series(name, values) for name, values in table.columns.items()])


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
