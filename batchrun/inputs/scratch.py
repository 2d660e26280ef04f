"""Room on disk for what grows with the rows while they are read."""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterator


@contextlib.contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    try:
        # A database with no name is a file that is gone however the process ends.
        with contextlib.closing(sqlite3.connect("")) as database:
            yield database
    except sqlite3.OperationalError as exc:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from exc
