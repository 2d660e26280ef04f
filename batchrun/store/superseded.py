"""The files of superseded rows, which wait under superseded/ in case their job comes back.

Earlier versions left them in place. There, a later row's events follow in the same trace, and its
artifacts replace the earlier ones.
"""

from datetime import datetime, timedelta

from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.core.result import Result
from batchrun.store.change import Change
from batchrun.store.folder import SHELVES, Place
from batchrun.store.manifest import new_run_id
from batchrun.store.reader import StoredRun


def is_left_in_place(row: Result) -> bool:
    return row.trace is not None and not Place.of(row.trace).shelf


def has_its_artifacts(row: Result, run: StoredRun) -> bool:
    """Whether a superseded row can come back whole."""
    if not all((run.path / artifact).is_file() for artifact in row.artifacts):
        return False
    return not (row.artifacts and is_left_in_place(row)) or _own_events(row, run)[1]


class Shelf:
    """Where one resume puts the files of the rows that it supersedes."""

    def __init__(self, change: Change) -> None:
        self._change = change
        self._path = f"{SHELVES}/{new_run_id()}/"
        self._adopted = 0

    def put(self, row: Result) -> None:
        if row.trace:
            old = Place.of(row.trace)
            new = Place(old.name, self._path)
            for source, target in zip(old.paths, new.paths, strict=True):
                self._change.move_away(source, target)
            new.assign(row)

    def take(self, row: Result, name: str) -> None:
        if row.trace:
            for source, target in zip(Place.of(row.trace).paths, Place(name).paths, strict=True):
                self._change.move_back(source, target)
            Place(name).assign(row)

    def adopt(self, row: Result, run: StoredRun) -> None:
        """Shelve what is still its own of a superseded row whose files were left in place."""
        assert row.trace
        self._adopted += 1
        old = Place.of(row.trace)
        new = Place(f"{old.name}.{self._adopted}", self._path)
        events, is_last = _own_events(row, run)
        if events:
            self._change.add(new.trace, b"".join(jsontext.encode(e) + b"\n" for e in events))
        if is_last:
            for source, target in zip(old.kept, new.kept, strict=True):
                self._change.move_away(source, target)
        new.assign(row)


def _own_events(row: Result, run: StoredRun) -> tuple[list[Json], bool]:
    """A row's part of a shared trace, and whether no job has started there since."""
    if row.started_at is None:
        return [], False
    start = datetime.fromisoformat(row.started_at)
    end = start + timedelta(seconds=(row.duration_s or 0) + 0.002)
    own: list[Json] = []
    for event in run.all_events(row.trace):
        is_start = event["kind"] == "job" and event["attempt"] <= 1
        if own and is_start:
            return own, False
        if own or (
            is_start
            and event["fingerprint"] == row.fingerprint
            and start <= datetime.fromisoformat(event["at"]) <= end
        ):
            own.append(event)
    return own, bool(own)
