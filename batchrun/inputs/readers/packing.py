"""Compressed files, and the limit on what a small one may unpack to."""

import contextlib
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, cast

from batchrun.inputs.readers.rows import Row, Unreadable

MAX_RATIO = 200
ANY_RATIO_BYTES = 256 * 2**20
_LINE_BYTES = 100  # what a line counts for, since even an empty one takes time


def check_size(unpacked: int, packed: int) -> None:
    if unpacked > max(ANY_RATIO_BYTES, packed * MAX_RATIO):
        raise Unreadable(
            f"the file unpacks to over {ANY_RATIO_BYTES >> 20} MiB or millions of lines or cells, "
            f"and over {MAX_RATIO} times its size. If that is right, give it as plain JSONL or CSV."
        )


def size_of(file: IO[bytes]) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def bounded(rows: Iterable[Row], packed: int) -> Iterator[Row]:
    """For formats that store a repeated value once, and so unpack to more than they declare."""
    unpacked = 0
    for row in rows:
        unpacked += len(row.line)
        check_size(unpacked, packed)
        yield row


@contextlib.contextmanager
def seekable(file: IO[bytes], tmpdir: str) -> Iterator[IO[bytes]]:
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile(dir=tmpdir) as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


@contextlib.contextmanager
def gunzipped(file: IO[bytes], tmpdir: str) -> Iterator[IO[bytes]]:
    """Unpacks it once just to measure it, which is quick beside reading its rows."""
    with seekable(file, tmpdir) as packed, gzip.GzipFile(fileobj=packed, mode="rb") as unpacked:
        try:
            lines = 0
            while block := unpacked.read(2**20):
                lines += max(block.count(b"\n"), block.count(b"\r"))
                check_size(unpacked.tell() + lines * _LINE_BYTES, packed.tell())
        except (EOFError, gzip.BadGzipFile, zlib.error) as exc:
            raise Unreadable(f"the gzip is damaged or cut short ({exc}). Copy it again.") from exc
        unpacked.seek(0)
        yield cast(IO[bytes], unpacked)
