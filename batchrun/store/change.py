"""Changing many files of a run folder as one step.

A change is prepared in a folder of its own, which one rename commits. Whoever next holds the
run finishes a committed change that a kill or a stop cut short. Until then a row's files may be
missing from their place, but another row's are never there.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from batchrun.core import jsontext
from batchrun.store.folder import MANIFEST, RunFolder, sync_folder

_DRAFT, _COMMITTED = ".change.new", ".change"
# The lists of moves. Each can be repeated until the next has begun.
_AWAY, _CLEAR, _BACK = ".away", ".clear", ".back"


class Change:
    """What is written to `draft` takes the place of the run's own file of that name."""

    def __init__(self, draft: RunFolder, lists: dict[str, BinaryIO]) -> None:
        self.draft = draft
        self._lists = lists

    def add(self, target: str, data: bytes) -> None:
        """Make a new file in a folder that the run may already have."""
        with self.draft.create(name := f".{hashlib.sha256(target.encode()).hexdigest()}") as file:
            file.write(data)
        self.move_away(f"{_COMMITTED}/{name}", target)

    def move_away(self, source: str, target: str) -> None:
        """Move a path, if it exists, while the old rows still stand."""
        self._lists[_AWAY].write(jsontext.encode((source, target)) + b"\n")

    def move_back(self, source: str, target: str) -> None:
        """Empty *target*, and move *source* there once the new rows stand."""
        self._lists[_CLEAR].write(jsontext.encode((target, None)) + b"\n")
        self._lists[_BACK].write(jsontext.encode((source, target)) + b"\n")


@contextlib.contextmanager
def changing(folder: RunFolder) -> Iterator[Change]:
    """Commit the change if the block ends well. `finish_change` must follow."""
    draft = RunFolder(folder.path / _DRAFT, folder.is_shared)
    shutil.rmtree(draft.path, ignore_errors=True)
    if not (folder.path / MANIFEST).exists():  # a run that was killed before it had begun
        shutil.rmtree(folder.path / _COMMITTED, ignore_errors=True)
    try:
        draft.make_folder(draft.path)
        with contextlib.ExitStack() as stack:
            names = (_AWAY, _CLEAR, _BACK)
            yield Change(draft, {n: stack.enter_context(draft.synced(n)) for n in names})
        sync_folder(draft.path)
        draft.path.rename(folder.path / _COMMITTED)
        sync_folder(folder.path)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def is_changing(path: Path) -> bool:
    return (path / _COMMITTED).exists()


def once_changed(path: Path, name: str) -> Path:
    """The file that will be the run's *name* when a committed change has been finished."""
    new = path / _COMMITTED / name
    return new if new.exists() else path / name


def finish_change(
    folder: RunFolder, check: Callable[[], None] = lambda: None, manifest_first: bool = True
) -> None:
    """Carry out the committed change, if there is one. *check* may raise to break off.

    A manifest that says "running" must come first, and one that says "finished" last.
    """
    committed = folder.path / _COMMITTED
    if not committed.exists():
        return
    if manifest_first:
        _move(folder, f"{_COMMITTED}/{MANIFEST}", MANIFEST)
    _move_all(folder, committed / _AWAY, check)
    _move_all(folder, committed / _CLEAR, check)
    for name in sorted(os.listdir(committed), key=lambda name: name == MANIFEST):
        if not name.startswith("."):
            _move(folder, f"{_COMMITTED}/{name}", name)
    _move_all(folder, committed / _BACK, check)
    # The change is forgotten last, so that a failed sync leaves it to be finished.
    sync_folder(committed)
    sync_folder(folder.path)
    shutil.rmtree(committed)


def _move_all(folder: RunFolder, listed: Path, check: Callable[[], None]) -> None:
    if listed.exists():
        with listed.open("rb") as file:
            for line in file:
                check()
                _move(folder, *msgspec.json.decode(line))
        listed.unlink()


def _move(folder: RunFolder, source: str, target: str | None) -> None:
    if not os.path.lexists(path := f"{folder.path}/{source}"):
        return
    if target:
        folder.make_folder((folder.path / target).parent)
        os.rename(path, f"{folder.path}/{target}")
    else:
        (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
