"""A file on its way into or out of a workspace."""

import os
import stat
from typing import BinaryIO, NamedTuple

# Git's modes, since a patch has no others.
GONE, FILE, EXECUTABLE, LINK = 0, 0o100644, 0o100755, 0o120000
FOLDER = 0o040000  # an empty one, and only on its way in


class Entry(NamedTuple):
    name: str
    mode: int
    file: BinaryIO  # open, and for whoever takes the entry to close. A link's holds its target.


def mode_of(info: os.stat_result | None) -> int:
    """GONE for a folder or a special file."""
    if info and stat.S_ISREG(info.st_mode):
        return EXECUTABLE if info.st_mode & stat.S_IXUSR else FILE
    return LINK if info and stat.S_ISLNK(info.st_mode) else GONE


def stays_inside(target: str, depth: int) -> bool:
    """Whether a link *depth* folders down cannot leave a tree whose other links cannot."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    # After a name, which may be a link, `..` could lead anywhere.
    ups = parts.count("..")
    return not target.startswith("/") and ups <= depth and set(parts[:ups]) <= {".."}
