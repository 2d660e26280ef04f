"""Getting at a run's ledger: to change it, to try things on a copy, or only to read it.

A run that has none is imported first, with the help of its jobs. These functions block.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from batchrun.core.errors import RunStopped
from batchrun.core.result import Result, StopReason, Tally
from batchrun.inputs.reader import JobFile
from batchrun.runner.history import recalled, tools_of
from batchrun.runner.job_runner import pending_because
from batchrun.settings.sources import Config
from batchrun.store import format1, publish
from batchrun.store.folder import LEDGER, RESULTS, RunFolder
from batchrun.store.ledger import Ledger, copy_of, snapshot
from batchrun.store.manifest import FORMAT, Manifest
from batchrun.store.reader import StoredRun

_DRAFT = f".{LEDGER}.new"


def has_ledger(run: StoredRun) -> bool:
    return run.manifest.format == FORMAT and (run.path / LEDGER).exists()


def open_own(
    folder: RunFolder, run: StoredRun | None, config: Config, jobs: JobFile | None
) -> Ledger:
    """For the holder of the lock. `save_manifest` must come before any change to it."""
    if not (run and has_ledger(run)):
        for name in (f"{_DRAFT}-wal", _DRAFT, f"{LEDGER}-wal", LEDGER):
            (folder.path / name).unlink(missing_ok=True)
    if run and not has_ledger(run):
        with contextlib.closing(Ledger.open(folder, _DRAFT)) as draft:
            _import(run, draft, config, jobs)
            draft.run("PRAGMA wal_checkpoint")  # which closing would fail at in silence
        os.rename(folder.path / _DRAFT, folder.path / LEDGER)
    ledger = Ledger.open(folder)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(ledger.close)
        if run:
            if publish.is_moving(ledger):
                publish.settle(ledger, folder, run.manifest.run_id)
            publish.catch_up(ledger, folder, run.manifest.state == "finished")
        on_failure.pop_all()
    return ledger


def save_manifest(folder: RunFolder, manifest: Manifest) -> None:
    manifest.save(folder)
    format1.remove_leftovers(folder.path)


def rewrite_rows(
    folder: RunFolder,
    ledger: Ledger,
    manifest: Manifest,
    on_row: Callable[[Result], None] = lambda row: None,
) -> None:
    """After a change to the ledger of a run that is not live."""
    ledger.sync()
    manifest.totals = totals = Tally()

    def count(row: Result) -> None:
        totals.add(row)
        on_row(row)

    reason = StopReason(manifest.stop_reason or StopReason.INTERRUPTED)
    why = pending_because(RunStopped(reason, manifest.stop_message or "The run was killed."))
    rows = (record.row(manifest.run_id, *why) for record in ledger.current())
    publish.write_rows(folder, RESULTS, rows, count)
    if manifest.state != "finished" and not totals.pending:
        manifest.end()
    manifest.save(folder)


def upgraded(run: StoredRun) -> Manifest:
    """The run's manifest, once it has a ledger."""
    run.manifest.tools, run.manifest.format = tools_of(run), FORMAT
    return run.manifest


@contextlib.contextmanager
def private(run: StoredRun | None, config: Config, jobs: JobFile | None) -> Iterator[Ledger]:
    """A copy of the run's ledger, or with no *run* an empty one."""
    with contextlib.ExitStack() as stack:
        if run and has_ledger(run):
            path = stack.enter_context(copy_of(run.path / LEDGER))
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), LEDGER)
        ledger = stack.enter_context(contextlib.closing(Ledger(path, is_temporary=True)))
        if run and not has_ledger(run):
            _import(run, ledger, config, jobs)
        if run:
            publish.catch_up(ledger, RunFolder(run.path), run.manifest.state == "finished")
        yield ledger


@contextlib.contextmanager
def readable(
    run: StoredRun, config: Config, jobs: JobFile | None, as_is: bool = True
) -> Iterator[str]:
    """A URI for `Ledger.attached`. Unless *as_is*, it also has the turns that a kill cut off."""
    if has_ledger(run) and (as_is or run.manifest.state != "running"):
        with snapshot(run.path / LEDGER) as uri:
            yield uri
    else:
        with private(run, config, jobs) as ledger:
            ledger.close()
            yield ledger.path.as_uri()


def _import(run: StoredRun, ledger: Ledger, config: Config, now: JobFile | None) -> None:
    with recalled(run, config) as then:
        format1.convert(run, ledger, then, now)
