"""Bytes to the standard streams.

Standard error never holds the command up: what it does not take is dropped. Standard output is
waited for, and raises when it fails, except that its reader may leave early.
"""

import contextlib
import io
import math
import os
import select
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from batchrun.core.errors import UsageError
from batchrun.core.escaping import Sink

_FULL_PIPE_WAIT_S = 0.2
_LAST_WAIT_S = 1.0
_output_deadline = math.inf


class OutputError(UsageError):
    """Standard output cannot be written."""


def occupy() -> None:
    """If one is closed, the next file opened would get its number, and messages with it."""
    for descriptor, mode in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            # Writing to standard output goes on failing.
            os.set_inheritable(os.open(os.devnull, mode), True)


def give_up_output_at(moment: float) -> None:
    """Wait for a reader no later than this `time.monotonic`, though for a moment in any case."""
    global _output_deadline
    _output_deadline = moment


def _write(descriptor: int, data: bytes, wait_s: Callable[[], float | None]) -> bool:
    rest = memoryview(data)
    # A pipe that is ready takes PIPE_BUF bytes without blocking.
    while rest and select.select([], [descriptor], [], wait_s())[1]:
        with contextlib.suppress(BlockingIOError):
            rest = rest[os.write(descriptor, rest[: select.PIPE_BUF]) :]
    return not rest


def write_error(data: bytes, wait_s: float = _FULL_PIPE_WAIT_S) -> None:
    with contextlib.suppress(OSError):
        _write(2, data, lambda: wait_s)


def write_output(data: bytes) -> bool:
    """Returns whether the reader is still there."""
    end = max(_output_deadline, time.monotonic() + _LAST_WAIT_S)
    try:
        if _write(1, data, lambda: None if end == math.inf else max(0, end - time.monotonic())):
            return True
    except BrokenPipeError:
        return False
    except OSError as exc:
        raise OutputError(f"Cannot write to standard output: {exc.strerror}.") from exc
    raise OutputError("Cannot write to standard output: nothing reads it.")


def as_file(descriptor: int, write: Callable[[bytes], object]) -> TextIO:
    """For code that prints by itself."""
    return io.TextIOWrapper(
        Sink(descriptor, write),  # type: ignore[type-var]
        encoding="utf-8",
        errors="backslashreplace",
        line_buffering=True,
    )


@contextlib.contextmanager
def output_set_aside(is_quiet: bool) -> Iterator[None]:
    """What the user's tools and their programs print goes to standard error, or nowhere."""
    saved = os.dup(1)
    with open(os.devnull, "w") as nowhere, as_file(2, write_error) as errors:
        aside = nowhere if is_quiet else errors
        os.dup2(aside.fileno(), 1)
        try:
            with contextlib.redirect_stdout(aside), contextlib.redirect_stderr(errors):
                yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
