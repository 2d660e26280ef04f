"""Pieces of JSON that the page reads when it needs them: inside it, or in files beside it.

Side files carry the stamp of their page, so a page never shows another's, and the page that is
being replaced stays whole until the new one is in place.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.store.folder import RunFolder

ONE_FILE_BYTES = 24 * 2**20
_is_side_file = re.compile(r"[0-9a-f]{12}-(rows|stories|file)-\w+\.js").fullmatch


def element(name: str, data: bytes) -> bytes:
    # Inside a script element, only "<" can end the text early.
    text = data.replace(b"<", b"\\u003c")
    return b'<script type="application/json" id="part-%b">%b</script>\n' % (name.encode(), text)


class Parts:
    def __init__(self, spool: BinaryIO, page: BinaryIO, path: Path | None) -> None:
        """*path* is where *page* will be, if files can stand beside it."""
        self._spool, self._page = spool, page
        self._folder = path and path.with_name(path.name + ".files")
        self._side: RunFolder | None = None
        self._stamp = os.urandom(6).hex()
        self.sizes: dict[str, int] = {}

    def add(self, name: str, value: object) -> None:
        data = jsontext.encode(value)
        self.sizes[name] = len(data)
        if self._side:
            self._put_beside(self._side, name, data)
            return
        self._spool.write(data)
        if self._folder and self._spool.tell() > ONE_FILE_BYTES:
            # As private as the page is.
            self._side = RunFolder(
                self._folder, bool(os.fstat(self._page.fileno()).st_mode & 0o077)
            )
            self._side.make_folder(self._folder)
            for piece in self._spooled():
                self._put_beside(self._side, *piece)

    def _spooled(self) -> Iterator[tuple[str, bytes]]:
        self._spool.seek(0)
        return ((name, self._spool.read(size)) for name, size in self.sizes.items())

    def _put_beside(self, folder: RunFolder, name: str, data: bytes) -> None:
        with folder.create(f"{self._stamp}-{name}.js") as file:
            # A browser parses JSON much faster than the same value as a script.
            text = data.replace(b"\\", b"\\\\").replace(b"'", b"\\'")
            file.writelines((b"document.currentScript.data = '", text, b"';\n"))

    @property
    def side_folder(self) -> Path | None:
        return self._side.path if self._side else None

    def address(self) -> Json:
        folder = self.side_folder
        return {"side": folder and f"{quote(os.fsencode(folder.name))}/{self._stamp}-"}

    def write_inside(self) -> None:
        for name, data in () if self._side else self._spooled():
            self._page.write(element(name, data))

    def remove_stale(self) -> None:
        with contextlib.suppress(OSError):
            if self._folder:
                for path in self._folder.iterdir():
                    if _is_side_file(path.name) and not path.name.startswith(self._stamp):
                        path.unlink()
                self._folder.rmdir()  # only if it is empty
