"""Writing a file that the user named: whole or not at all, and never over a person's work."""

import codecs
import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from batchrun.core.errors import UsageError
from batchrun.core.escaping import Sink, escape_json
from batchrun.core.slots import state_folder
from batchrun.store import folder as layout
from batchrun.store.reader import StoredRun

# Nobody edits these by hand, so a file with such an ending is taken for an earlier one.
_NEVER_EDITED = {"html": (".html", ".htm"), "junit": (".xml",), "parquet": (".parquet",)}


@contextlib.contextmanager
def writing(to: Path, run: StoredRun, kind: str, force: bool = False) -> Iterator[BinaryIO]:
    try:
        if str(to) == "-" or (to.exists() and not to.is_file()):
            with open(os.dup(1) if str(to) == "-" else to, "wb") as file:
                yield _escaping(file) if file.isatty() else file
            return
        path = to.resolve()
        if any(
            path.is_relative_to(run.path / name)
            for name in layout.OWN
            if name not in layout.RESULT_AREAS
        ):
            raise UsageError(f"{to} is one of the run's own files. Name another with --to.")
        if _is_input(path, run):
            raise UsageError(f"{to} is the run's own input. Name another file with --to.")
        if path.exists() and not force and not _may_replace(path, kind):
            fix = "remove it first" if kind == "html" else "pass --force"
            raise UsageError(
                f"{to} exists, and is not as batchrun last wrote it. "
                f"Name another file with --to, or {fix}."
            )
        is_private = path.is_relative_to(run.path) and not run.manifest.settings.get("shared")
        folder = layout.RunFolder(path.parent, shared=not is_private)
        folder.make_folder(path.parent)
        with folder.replacing(path.name) as file:
            yield file
        with contextlib.suppress(OSError):  # then the next export needs --force
            (receipt := _receipt(path)).parent.mkdir(0o700, parents=True, exist_ok=True)
            receipt.write_text(_checksum(path))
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
    if path.suffix.lower() in _NEVER_EDITED.get(kind, ()) or not path.stat().st_size:
        return True
    try:
        return _receipt(path).read_text() == _checksum(path)
    except OSError:
        return False


def _receipt(path: Path) -> Path:
    """Where the checksum of the last export to *path* is kept."""
    return state_folder(os.environ) / "exports" / hashlib.sha256(bytes(path)).hexdigest()[:32]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _escaping(terminal: BinaryIO) -> BinaryIO:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def show(data: bytes) -> None:
        terminal.write(escape_json(decode(data).replace("\r\n", "\n")).encode())

    return cast(BinaryIO, Sink(terminal.fileno(), show))
