"""Parquet, a few rows at a time."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from batchrun.core import jsontext
from batchrun.core.errors import needing
from batchrun.inputs.readers import packing
from batchrun.inputs.readers.rows import Row, Unreadable, line_of

with needing("parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_BATCH_ROWS = 128
_PANDAS_INDEX = "__index_level_"


def rows(file: IO[bytes]) -> Iterator[Row]:
    size = packing.size_of(file)
    try:
        numbered = itertools.starmap(Row, enumerate(map(line_of, _records(file, size)), 1))
        yield from packing.bounded(numbered, size)
    except (Unreadable, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError, KeyError) as exc:
        cause = jsontext.shorten(str(exc), 150)
        raise Unreadable(f"the Parquet cannot be read ({cause}). Write it again.") from exc


def _records(file: IO[bytes], size: int) -> Iterator[dict[str, Any]]:
    # Without a buffer's size, each column of a row group is read whole.
    table = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
    names = [name for name in table.schema_arrow.names if not name.startswith(_PANDAS_INDEX)]
    if doubled := [name for name, count in Counter(names).items() if count > 1]:
        raise Unreadable(f"two columns are named {doubled[0][:60]!r}. Rename one.")
    groups = [table.metadata.row_group(at) for at in range(table.num_row_groups)]
    keys = table.metadata.num_rows * len(line_of(dict.fromkeys(names, 0)))
    packing.check_size(max(keys, sum(group.total_byte_size for group in groups)), size)
    for at, group in enumerate(groups):
        for batch in table.iter_batches(_batch_rows(group), [at], use_threads=False):
            columns = [_values(batch.column(name)) for name in names]
            yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _batch_rows(group: Any) -> int:
    """Fewer where a column packs so well that it may be one huge value, stored once for all."""
    chunks = (group.column(at) for at in range(group.num_columns))
    sizes = [(chunk.total_uncompressed_size, chunk.total_compressed_size) for chunk in chunks]
    largest = max((whole for whole, packed in sizes if whole > 15 * packed), default=1)
    return int(max(1, min(_BATCH_ROWS, packing.ANY_RATIO_BYTES // largest)))


def _values(column: Any) -> list[Any]:
    kind = column.type
    if pa.types.is_float32(kind):
        column = column.cast(pa.string()).cast(pa.float64())  # or 0.1 would be 0.10000000149
    elif pa.types.is_timestamp(kind) and kind.unit == "ns":
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)  # as fine as Python's go
    elif pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        with contextlib.suppress(pa.ArrowInvalid):
            column = column.cast(pa.large_string())  # some writers do not mark their text
    return list(column.to_pylist(maps_as_pydicts="strict"))
