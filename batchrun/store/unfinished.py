"""The run folder's room for what a turn needs to go on: a checkpoint, and its tools' pictures."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from batchrun.core.result import MAY_GO_ON
from batchrun.store.folder import ARCHIVE, UNFINISHED, Place, RunFolder
from batchrun.store.ledger import CURRENT, SUPERSEDED, WHOLE, Ledger
from batchrun.store.records import Record

MAX_JOB_BYTES, MAX_RUN_BYTES = 2**30, 10 * 2**30
_SHARE_OF_FREE = 0.5
_MAY_COME_BACK = f"""state = {SUPERSEDED} AND outcome < {WHOLE} AND id NOT IN (
    SELECT id FROM jobs JOIN answers USING (answer) WHERE state = {CURRENT} AND outcome = {WHOLE}
)"""


class UnfinishedArea:
    """Its methods block."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.top = folder, folder.path / UNFINISHED
        self.inode = folder.path.stat().st_ino
        self._mutex = threading.Lock()
        self.survey()

    def survey(self) -> None:
        self._sizes = {path.name: _size(path) for path in self.top.glob("*")}  # by job
        set_aside = self.folder.path.glob(f"{ARCHIVE}/*/{UNFINISHED}/*")
        self._total = sum(self._sizes.values()) + sum(map(_size, set_aside))

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def room_for(self, name: str) -> int:
        free = shutil.disk_usage(self.folder.path).free
        own = self._sizes.get(name, 0)
        return int(min(MAX_JOB_BYTES - own, MAX_RUN_BYTES - self._total, free * _SHARE_OF_FREE))

    def measure(self, name: str) -> None:
        size = _size(self.top / name)
        with self._mutex:
            self._total += size - self._sizes.get(name, 0)
            self._sizes[name] = size

    def forget(self, name: str) -> None:
        shutil.rmtree(self.top / name, ignore_errors=True)
        with self._mutex:
            self._total -= self._sizes.pop(name, 0)

    def settle(self, record: Record) -> None:
        """Free the room of a job that has no more use for it."""
        may_go_on = not record.is_finished or (record.answer and record.answer.reason in MAY_GO_ON)
        if not (may_go_on or (record.score and record.score.undecided)):
            self.forget(record.place.name)

    def sweep(self, ledger: Ledger) -> bool:
        """Remove what kills and edits have left. Returns whether a superseded turn may yet go on.

        One may until its job has another answer: a mistyped model must lose nothing.
        """
        for record in ledger.current() if self._sizes else ():
            if record.place.name in self:
                self.settle(record)
        waiting = {record.place.unfinished for record in ledger.records(_MAY_COME_BACK)}
        for path in self.folder.path.glob(f"{ARCHIVE}/*/{UNFINISHED}/*"):
            if str(path.relative_to(self.folder.path)) not in waiting:
                shutil.rmtree(path, ignore_errors=True)
        for path in (*self.top.glob("*"), self.top):
            with contextlib.suppress(OSError):
                path.rmdir()
        return bool(waiting)


class JobsUnfinished(NamedTuple):
    area: UnfinishedArea
    place: Place

    def path(self, name: str) -> Path:
        return self.area.folder.path / self.place.unfinished / os.path.basename(name)

    def identity(self) -> int:
        return self.area.inode

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        """Only its owner may read it, also in a shared run: a job's HOME may hold secrets."""
        path, draft = self.path(name), self.path("draft")
        self.area.folder.make_folder(path.parent)
        try:
            for outdated in path.parent.glob("*.zip") if path.suffix == ".zip" else ():
                outdated.unlink()
            self.area.measure(self.place.name)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                yield file, self.area.room_for(self.place.name)
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)
            self.area.measure(self.place.name)


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.glob("*"))
