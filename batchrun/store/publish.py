"""Making a run's folder show what its ledger says: the rows, and each one's files in their place.

Files move after the commit that asks for it, in steps that can each be repeated. So whoever next
holds the run finishes what a kill cut short. Until then a row's files may be missing from their
place, but another row's are never there.
"""

import contextlib
import os
from collections.abc import Callable, Iterable

from batchrun.core import jsontext
from batchrun.core.result import Result, StopReason
from batchrun.store import folder as layout
from batchrun.store.folder import Place, RunFolder, sync_folder
from batchrun.store.ledger import CURRENT, SUPERSEDED, Ledger
from batchrun.store.records import Answer

NEXT_JOBS = ".jobs.next"  # takes the place of jobs.jsonl when the jobs are committed
_STEP, _AWAY, _BACK = "moving", "away", "back"
_IS_ANSWERED = "jobs.answer IN (SELECT answer FROM answers)"


def begin_moves(ledger: Ledger) -> None:
    ledger.note(_STEP, _AWAY)


def is_moving(ledger: Ledger) -> bool:
    return bool(ledger.fact(_STEP))


def settle(
    ledger: Ledger,
    folder: RunFolder,
    run_id: str,
    on_row: Callable[[Result], None] = lambda row: None,
) -> None:
    """Carry out the last commit of jobs. results.jsonl is left with the finished rows."""
    has_moves = ledger.value("SELECT 1 FROM moves")
    ledger.sync()
    if ledger.fact(_STEP) == _AWAY:
        for source, via in ledger.rows("SELECT source, via FROM moves WHERE source NOT NULL"):
            folder.move(Place.of(source), Place.of(via))
        for (target,) in ledger.rows("SELECT target FROM moves WHERE target NOT NULL"):
            folder.clear(Place.of(target))
        with contextlib.suppress(FileNotFoundError):
            os.rename(folder.path / NEXT_JOBS, folder.path / layout.JOBS)
    if has_moves:
        write_superseded(ledger, folder, run_id)
    rows = (record.row(run_id) for record in ledger.current() if record.is_finished)
    write_rows(folder, layout.RESULTS, rows, on_row)
    if has_moves:
        ledger.note(_STEP, _BACK)
        ledger.sync()
        for via, target in ledger.rows("SELECT via, target FROM moves WHERE target NOT NULL"):
            folder.move(Place.of(via), Place.of(target))
        _drop_empty_archives(folder)
        sync_folder(folder.path)
    with ledger.change():
        ledger.run("DELETE FROM moves")
        ledger.note(_STEP, None)


def write_rows(
    folder: RunFolder,
    name: str,
    rows: Iterable[Result],
    on_row: Callable[[Result], None] = lambda row: None,
) -> None:
    with folder.replacing(name) as file:
        for row in rows:
            on_row(row)
            file.write(jsontext.encode(row) + b"\n")


def write_superseded(ledger: Ledger, folder: RunFolder, run_id: str) -> None:
    where = f"state >= {SUPERSEDED} AND {_IS_ANSWERED}"
    if ledger.value(f"SELECT 1 FROM jobs WHERE {where}"):
        why = StopReason.INTERRUPTED, "The job was superseded before it had its row."
        rows = (each.row(run_id, *why) for each in ledger.records(f"{where} ORDER BY jobs.answer"))
        write_rows(folder, layout.SUPERSEDED, rows)
    else:
        (folder.path / layout.SUPERSEDED).unlink(missing_ok=True)


def catch_up(ledger: Ledger, folder: RunFolder, has_finished: bool) -> None:
    """Enter what has happened in the folder, and not in the ledger."""
    if is_moving(ledger):
        return
    with ledger.change():
        if not (folder.path / layout.SUPERSEDED).exists():  # which is how users free its space
            gone = f"SELECT answer FROM jobs WHERE state >= {SUPERSEDED}"
            ledger.run_script(f"""
                DELETE FROM answers WHERE answer IN ({gone});
                DELETE FROM scores WHERE answer IN ({gone});
                DELETE FROM jobs
                WHERE state >= {SUPERSEDED} AND answer NOT IN (SELECT answer FROM requests)
            """)
        if not has_finished:  # a turn that a kill cut off has left only its trace
            query = f"SELECT answer, id FROM jobs WHERE state = {CURRENT} AND NOT {_IS_ANSWERED}"
            begun = [
                (number, jsontext.encode(Answer(has_ended=False)))
                for number, job_id in ledger.rows(query)
                if os.path.lexists(f"{folder.path}/{layout.trace_path(layout.name_for(job_id))}")
            ]
            ledger.run_each("INSERT INTO answers VALUES (?, random(), 0, ?)", begun)


def _drop_empty_archives(folder: RunFolder) -> None:
    archive = folder.path / layout.ARCHIVE
    for path in (*archive.glob("*/*"), *archive.glob("*"), archive):
        with contextlib.suppress(OSError):
            path.rmdir()
