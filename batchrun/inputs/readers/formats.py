"""Which reader a file needs. Its first bytes decide where they can, and else its name."""

import codecs
import contextlib
import json
import re
import tempfile
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import PurePath
from typing import IO

from batchrun.inputs import lines
from batchrun.inputs.readers.rows import Reading, Row, Unreadable

_GZIP = b"\x1f\x8b"
_BINARY = {
    "xlsx": re.compile(rb"PK\x03\x04").match,
    "parquet": re.compile(rb"PAR1[^ -~\t\r\n]").match,  # and not a column of that name
}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an .xls workbook, or has a password. Save it as a plain .xlsx.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it first.",
    b"BZh91AY": "is compressed with bzip2. Unpack it first.",
    b"ARROW1": "is in Arrow's own format. Save it as Parquet.",
}
_is_json_line = re.compile(rb'\s*\{\s*"').match
_is_wrapped_array = re.compile(rb"(```|//|/\*|#).*\n\s*\[").match


def unpacked_name(name: str) -> PurePath:
    path = PurePath(name)
    return PurePath(path.stem) if path.suffix.lower() == ".gz" else path


@contextlib.contextmanager
def opened(file: IO[bytes], name: str, reading: Reading) -> Iterator[tuple[str, Iterator[Row]]]:
    """The file's format and its rows. Both steps raise Unreadable."""
    with contextlib.ExitStack() as stack:
        if _start(file).startswith(_GZIP):
            from batchrun.inputs.readers import packing

            file = stack.enter_context(packing.gunzipped(file, reading.tmpdir))
        suffix, encoding = unpacked_name(name).suffix.lower(), reading.settings.encoding
        if encoding and not any(begins(_start(file)) for begins in _BINARY.values()):
            file = stack.enter_context(_in_utf8(file, encoding, reading.tmpdir))
        kind = _format(_start(file), suffix)
        if kind == "jsonl" and suffix == ".json":
            from batchrun.inputs.readers import array, packing

            file = stack.enter_context(packing.seekable(file, reading.tmpdir))
            kind = "json" if array.has_rows_under_a_key(file) else kind
        if reading.settings.columns and kind not in ("csv", "tsv", "xlsx"):
            reading.warn("--columns is ignored, since the file is not a table.")
        if reading.settings.sheet and kind != "xlsx":
            reading.warn("--sheet is ignored, since the file is not a workbook.")
        if kind not in ("jsonl", "json"):
            from batchrun.inputs.readers import packing

            file = stack.enter_context(packing.seekable(file, reading.tmpdir))
        yield kind, stack.enter_context(contextlib.closing(_rows(kind, file, reading)))


@contextlib.contextmanager
def _in_utf8(file: IO[bytes], encoding: str, tmpdir: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(dir=tmpdir) as copy:
        try:
            for text in codecs.iterdecode(iter(partial(file.read, 2**16), b""), encoding):
                copy.write(text.encode())
        except UnicodeError as exc:
            raise Unreadable(f"the file is not valid {encoding}. Check --encoding.") from exc
        copy.seek(0)
        yield copy


def _start(file: IO[bytes]) -> bytes:
    return bytes(file.peek(4096))  # type: ignore[attr-defined]


def _format(start: bytes, suffix: str) -> str:
    for magic, advice in _REFUSED.items():
        if start.startswith(magic):
            raise Unreadable(f"the file {advice}")
    for kind, begins in _BINARY.items():
        if begins(start):
            return kind
    # JSONL is JSONL under any name.
    if _is_json_line(start.removeprefix(codecs.BOM_UTF8)) or not start:
        return "jsonl"
    if suffix in (".xlsx", ".parquet"):
        raise Unreadable(f"the file is named {suffix}, but is not one. Rename it or save it again.")
    if (
        suffix == ".json"
        and start.decode(json.detect_encoding(start), "ignore").lstrip()[:1] == "["
    ):
        return "json"
    if suffix == ".json" and _is_wrapped_array(start):
        raise Unreadable("a comment or code fence comes before the array. Remove it.", 1)
    return suffix[1:] if suffix in (".csv", ".tsv") else "jsonl"


def _rows(kind: str, file: IO[bytes], reading: Reading) -> Generator[Row, None, None]:
    if kind == "jsonl":
        yield from (Row(number, line) for number, line in lines.split(file))
    elif kind == "json":
        from batchrun.inputs.readers import array

        yield from array.rows(file)
    elif kind == "xlsx":
        from batchrun.inputs.readers import workbook

        yield from workbook.rows(file, reading)
    elif kind == "parquet":
        from batchrun.inputs.readers import parquet

        yield from parquet.rows(file)
    else:
        from batchrun.inputs.readers import delimited

        yield from delimited.rows(file, "\t" if kind == "tsv" else ",", reading)
