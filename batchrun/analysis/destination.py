"""Writing a file that the user named: whole or not at all, and never over another kind."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from batchrun.core.controls import escape_json
from batchrun.core.errors import UsageError
from batchrun.core.sink import Sink
from batchrun.store import folder as layout
from batchrun.store.reader import StoredRun

_OWN = (layout.RESULTS, layout.MANIFEST, layout.JOBS, layout.SUPERSEDED, layout.TRACES)
# The endings that a format's files have, and how they begin. Jobs and results are .jsonl too.
_SIGNS = {
    "html": ((".html", ".htm"), rb"\s*<(!doctype )?html"),
    "csv": ((".csv",), rb"id,index,"),
    "xlsx": ((".xlsx",), rb"PK\x03\x04.{26}\[Content_Types]"),
    "parquet": ((".parquet",), rb"PAR1"),
    "junit": ((".xml",), rb"(<\?xml[^>]*>\s*)?<testsuite"),
    "openai-batch": ((), rb'\{"id":"[^"]*","custom_id":'),
    "messages": ((), rb'\{"id":"(\\.|[^"\\])*","messages":'),
}


@contextlib.contextmanager
def writing(to: Path, run: StoredRun, kind: str) -> Iterator[BinaryIO]:
    try:
        if str(to) == "-" or (to.exists() and not to.is_file()):
            with open(os.dup(1) if str(to) == "-" else to, "wb") as file:
                yield _escaping(file) if file.isatty() else file
            return
        path = to.resolve()
        if any(path.is_relative_to(run.path / name) for name in _OWN):
            raise UsageError(f"{to} is one of the run's own files. Name another with --to.")
        if _is_input(path, run):
            raise UsageError(f"{to} is the run's own input. Name another file with --to.")
        if path.exists() and not _may_replace(path, kind):
            what = "a page" if kind == "html" else f"an export as {kind}"
            raise UsageError(
                f"{to} exists and is not {what}. Name another file with --to, or remove it first."
            )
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


def _is_input(path: Path, run: StoredRun) -> bool:
    """Once its folder has moved, the name is all that is left to go by."""
    given = Path(run.manifest.jobs_folder or "", run.manifest.jobs_file or "")
    has_moved = not given.parent.exists()
    return path == given.resolve() or (has_moved and path.name == given.name and path.exists())


def _may_replace(path: Path, kind: str) -> bool:
    endings, start = _SIGNS[kind]
    if path.suffix.lower() in endings:
        return True
    with path.open("rb") as file:
        line = file.readline(2**26).removeprefix(codecs.BOM_UTF8)
        head = line + file.read(200)
    if kind == "messages" and line.rfind(b'"role":"user"') > line.rfind(b'"role":"assistant"'):
        return False  # a job that waits for its answer
    return not head.strip() or bool(re.match(start, head, re.IGNORECASE | re.DOTALL))


def _escaping(terminal: BinaryIO) -> BinaryIO:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def show(data: bytes) -> None:
        terminal.write(escape_json(decode(data).replace("\r\n", "\n")).encode())

    return cast(BinaryIO, Sink(terminal.fileno(), show))
