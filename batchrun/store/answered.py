"""A short list of the requests that a run has answers to, so that --reuse can pass it by unread."""

import contextlib
import sys
from array import array

from batchrun.store.folder import RunFolder
from batchrun.store.reader import StoredRun

_NAME = f".answered-{sys.byteorder}"
_LEAST_ROWS = 200  # fewer are read as quickly


def number_of(request_key: str) -> int:
    return int(request_key[-15:], 16)


def forget(folder: RunFolder) -> None:
    (folder.path / _NAME).unlink(missing_ok=True)


def save(folder: RunFolder, numbers: "array[int]") -> None:
    if len(numbers) >= _LEAST_ROWS:
        with contextlib.suppress(OSError), folder.replacing(_NAME) as file:
            numbers.tofile(file)


def may_have_any(run: StoredRun, wanted: set[int]) -> bool:
    try:
        return not wanted.isdisjoint(array("q", (run.path / _NAME).read_bytes()))
    except (OSError, ValueError):
        return True
