"""What every reader is given, and what it gives."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple, TextIO

import msgspec

from batchrun.core.schemas import schema_of
from batchrun.settings.declarations import Settings


class Row(NamedTuple):
    number: int  # as the user's own program shows it
    line: bytes
    fault: str | None = None  # why it is bad. Its line must then be bad as JSONL too.


class Reading(msgspec.Struct, frozen=True):
    settings: Settings
    tmpdir: str
    warn: Callable[[str], None]


class Unreadable(ValueError):
    """The file cannot be read on from here, so skipping rows would not help."""

    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.number = number


def as_json(value: Any) -> Any:
    """What tables, data frames and databases hand out besides JSON's own types."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type):
        return schema_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # how pandas says null
        return None
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return msgspec.to_builtins(value)


_encode = json.JSONEncoder(default=as_json, ensure_ascii=False, allow_nan=False).encode


def line_of(value: object) -> bytes:
    """Strict JSON, in which NaN is null."""
    try:
        text = _encode(value)
    except ValueError:
        text = _encode(
            json.loads(json.dumps(value, default=as_json), parse_constant=lambda _: None)
        )
    # A lone surrogate can only be within a string, where its backslash form is JSON's too.
    return text.encode(errors="backslashreplace")


@contextlib.contextmanager
def decoded(file: IO[bytes]) -> Iterator[TextIO]:
    """Every line ending reads as LF, and a byte that is not UTF-8 as a lone surrogate."""
    encoding = json.detect_encoding(file.peek(4)[:4])  # type: ignore[attr-defined]
    text = io.TextIOWrapper(file, encoding, "surrogateescape")
    try:
        yield text
    except UnicodeError as exc:
        raise Unreadable(f"the file is not valid {encoding}. Save it again as UTF-8.") from exc
    finally:
        if not file.closed:
            text.detach()
