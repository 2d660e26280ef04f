"""Writing a file that the user named: whole or not at all, and never over the run's own."""

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from batchrun.core.controls import escape_json
from batchrun.core.errors import UsageError
from batchrun.core.sink import Sink
from batchrun.store import folder as layout
from batchrun.store.reader import StoredRun

_OWN = (layout.RESULTS, layout.MANIFEST, layout.JOBS, layout.SUPERSEDED, layout.TRACES)


@contextlib.contextmanager
def writing(to: Path, run: StoredRun) -> Iterator[BinaryIO]:
    try:
        if str(to) == "-" or (to.exists() and not to.is_file()):
            with open(os.dup(1) if str(to) == "-" else to, "wb") as file:
                yield _escaping(file) if file.isatty() else file
            return
        path = to.resolve()
        if any(path.is_relative_to(run.path / name) for name in _OWN):
            raise UsageError(f"{to} is one of the run's own files. Name another with --to.")
        if path == Path(run.manifest.jobs_folder or "", run.manifest.jobs_file or "").resolve():
            raise UsageError(f"{to} is the run's own input. Name another file with --to.")
        is_private = path.is_relative_to(run.path) and not run.manifest.settings.get("shared")
        folder = layout.RunFolder(path.parent, shared=not is_private)
        folder.make_folder(path.parent)
        with folder.replacing(path.name) as file:
            yield file
    except BrokenPipeError:
        pass  # the reader, such as head, has seen enough
    except OSError as exc:
        name = "to standard output" if str(to) == "-" else to
        raise UsageError(
            f"Cannot write {name}: {exc.strerror}. Name another file with --to."
        ) from exc


def _escaping(terminal: BinaryIO) -> BinaryIO:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def show(data: bytes) -> None:
        terminal.write(escape_json(decode(data).replace("\r\n", "\n")).encode())

    return cast(BinaryIO, Sink(terminal.fileno(), show))
