"""The standard streams. Text stays text, and a stream that is closed or full harms no run."""

import contextlib
import os
import re
import select
from collections.abc import Iterable, Sequence

from batchrun.core import jsontext

_FULL_PIPE_WAIT_S = 0.2
# Control characters but for tab and newline, and those that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "blue": "34"}


def occupy_standard_streams() -> None:
    """If one is closed, the next file opened would get its number, and messages with it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write_error(text: str, wait_s: float = _FULL_PIPE_WAIT_S) -> None:
    """Write to standard error, or drop the text if nobody is reading."""
    data = text.encode(errors="replace")
    with contextlib.suppress(OSError):
        while data and select.select([], [2], [], wait_s)[1]:
            data = data[os.write(2, data[: select.PIPE_BUF]) :]


def say(text: str) -> None:
    write_error(safe(text) + "\n")


def write_output(data: bytes) -> bool:
    """Returns whether standard output still takes data."""
    try:
        with open(1, "wb", closefd=False) as file:
            file.write(data)
    except OSError as exc:
        if not isinstance(exc, BrokenPipeError):
            say(f"Cannot write to standard output: {exc.strerror}.")
        return False
    return True


def out(text: str, style: str = "") -> bool:
    text = safe(text)
    if style and os.isatty(1) and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    return write_output(text.encode(errors="replace") + b"\n")


def out_json(value: object) -> None:
    # JSON escapes only the first 32 control characters by itself.
    text = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", jsontext.as_text(value))
    write_output(text.encode() + b"\n")


def table(rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Aligned columns: the first *left* to the left, and the rest to the right."""
    cells = [[safe(jsontext.shorten(str(cell), 60)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  "
        + "  ".join(
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
