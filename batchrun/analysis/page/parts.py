"""Pieces of JSON that the page reads when it needs them: inside it, or in files beside it.

Side files carry the stamp of their page, so a page never shows another's, and the page that is
being replaced stays whole until the new one is in place.
"""

import contextlib
import os
import re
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
    def __init__(self, spool: BinaryIO, page: Path | None) -> None:
        self._spool = spool
        self._folder = page and page.with_name(page.name + ".files")
        self._stamp = os.urandom(6).hex()
        self.sizes: dict[str, int] = {}

    def add(self, name: str, value: object) -> None:
        self.sizes[name] = self._spool.write(jsontext.encode(value))

    @property
    def side_folder(self) -> Path | None:
        return self._folder if sum(self.sizes.values()) > ONE_FILE_BYTES else None

    def address(self) -> Json:
        folder = self.side_folder
        return {"side": folder and f"{quote(os.fsencode(folder.name))}/{self._stamp}-"}

    def write(self, page: BinaryIO) -> None:
        self._spool.seek(0)
        pieces = ((name, self._spool.read(size)) for name, size in self.sizes.items())
        if self.side_folder:
            # As private as the page is.
            folder = RunFolder(self.side_folder, bool(os.fstat(page.fileno()).st_mode & 0o077))
            folder.make_folder(folder.path)
            for name, data in pieces:
                with folder.create(f"{self._stamp}-{name}.js") as file:
                    # A browser parses JSON much faster than the same value as a script.
                    text = data.replace(b"\\", b"\\\\").replace(b"'", b"\\'")
                    file.write(b"document.currentScript.data = '%b';\n" % text)
        else:
            for name, data in pieces:
                page.write(element(name, data))

    def remove_stale(self) -> None:
        with contextlib.suppress(OSError):
            if self._folder:
                for path in self._folder.iterdir():
                    if _is_side_file(path.name) and not path.name.startswith(self._stamp):
                        path.unlink()
                self._folder.rmdir()  # only if it is empty
