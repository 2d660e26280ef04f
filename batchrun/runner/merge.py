"""Joining runs, such as the shards of one file, into a new run folder."""

import bisect
import contextlib
import hashlib
import operator
import os
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from batchrun.core.errors import UsageError
from batchrun.core.result import Spent, StopReason, Tally, timestamp
from batchrun.runner import ledgers
from batchrun.runner.history import tools_of
from batchrun.settings.declarations import Settings
from batchrun.settings.sources import Config
from batchrun.store import folder as layout
from batchrun.store import publish
from batchrun.store.claim import check_is_free
from batchrun.store.folder import Place, RunFolder
from batchrun.store.ledger import CURRENT, IS_MARKED, REPLACED, SUPERSEDED, Ledger
from batchrun.store.manifest import Manifest, Times, new_run_id
from batchrun.store.reader import StoredRun
from batchrun.store.submitted import may_have_open_batch
from batchrun.store.writer import read_spent

# It is there while the merge is unfinished, and becomes the manifest.
_DRAFT = ".merging"
_COLUMNS = """position, id, source, sample, variant, model, request, score_key, about, trace,
    occurrence, own_key"""
_ADD = f"""
INSERT INTO jobs SELECT answer + :base, {_COLUMNS}, state
FROM other.jobs WHERE answer IN (SELECT answer FROM other.answers);
INSERT INTO answers SELECT answer + :base, uid, outcome, body FROM other.answers;
INSERT INTO scores SELECT answer + :base, key, body FROM other.scores ORDER BY rowid;
INSERT OR IGNORE INTO unanswered SELECT id, answer + :base, {_COLUMNS} FROM other.jobs
WHERE state <= {CURRENT} AND answer NOT IN (SELECT answer FROM other.answers)
"""
# An edit can move a job to another shard, which then has the say.
_SET_STRAYS_ASIDE = f"""
UPDATE jobs SET state = {SUPERSEDED} WHERE state = {CURRENT} AND answer IN strays AND id IN (
    SELECT id FROM jobs WHERE state = {CURRENT} AND answer NOT IN strays
)
"""
# Of equally good answers, that of the run named later wins.
_CHOOSE = f"""
UPDATE jobs SET state = {REPLACED} WHERE answer IN (SELECT answer FROM (
    SELECT answer, row_number() OVER (
        PARTITION BY id ORDER BY outcome DESC, score_key IS NULL OR EXISTS (
            SELECT 1 FROM scores WHERE (answer, key) = (jobs.answer, score_key)
        ) DESC, {IS_MARKED} DESC, answer DESC
    ) AS place FROM jobs JOIN answers USING (answer) WHERE state = {CURRENT}
) WHERE place > 1);
UPDATE jobs SET state = {REPLACED} WHERE state = {SUPERSEDED} AND answer NOT IN (
    SELECT answer
    FROM (SELECT answer, min(state) FROM jobs JOIN answers USING (answer) GROUP BY uid)
);
INSERT INTO jobs SELECT answer, {_COLUMNS}, {CURRENT} FROM unanswered
WHERE id NOT IN (SELECT id FROM jobs WHERE state = {CURRENT});
CREATE INDEX by_request ON jobs (request)
"""
_RENUMBER = f"""
CREATE TEMP TABLE numbers (answer INTEGER PRIMARY KEY, n INT);
INSERT INTO numbers SELECT answer, row_number() OVER (ORDER BY run_of(answer), position) - 1
FROM jobs WHERE state = {CURRENT};
UPDATE jobs SET position = (SELECT n FROM numbers WHERE answer = jobs.answer)
WHERE state = {CURRENT}
"""
_PENDING = (
    StopReason.INTERRUPTED,
    "No merged run has answered it. Continue with --resume.",
)


def merge(runs: Sequence[StoredRun], out: Path, environ: Mapping[str, str]) -> Tally:
    """Make the new run whole, or leave *out* free for another try."""
    folder = RunFolder(out, shared=all(run.manifest.settings.get("shared") for run in runs))
    if paths := [str(run.path) for run in runs if may_have_open_batch(run.path)]:
        raise UsageError(
            f"A batch is still open in {', '.join(paths)}, and a merged run would submit its jobs "
            "again. Collect each first: repeat its command with --resume, or with --cancel to "
            "give it up."
        )
    _refuse_other_versions(runs)
    _clear_unfinished(out)
    check_is_free(out)
    folder.make_folder(out)
    folder.create(_DRAFT).close()
    try:
        with contextlib.closing(Ledger.open(folder)) as ledger:
            manifest = _fill(ledger, runs, folder, Config(Settings(), environ, Path.cwd(), ()))
            ledger.sync()
        with folder.synced(_DRAFT) as file:
            file.write(manifest.encode())
        layout.sync_folder(out)
        (out / _DRAFT).rename(out / layout.MANIFEST)
    finally:
        with contextlib.suppress(OSError):
            _clear_unfinished(out)
    assert manifest.totals
    return manifest.totals


def _refuse_other_versions(runs: Sequence[StoredRun]) -> None:
    """A file that has only grown is the same for the jobs that it had."""
    first: dict[tuple[str | None, int], StoredRun] = {}
    for run in sorted(runs, key=lambda run: -os.path.getsize(run.path / layout.JOBS)):
        if shard := run.manifest.settings.get("shard"):
            other = first.setdefault((run.manifest.jobs_file, shard[1]), run)
            is_another_part = shard != other.manifest.settings["shard"]
            if is_another_part and not _begin_alike(run, other):
                raise UsageError(
                    f"{other.path} and {run.path} are shards of different versions of their jobs "
                    "file. Resume each with the same one, and merge again."
                )


def _begin_alike(run: StoredRun, other: StoredRun) -> bool:
    with run.open(layout.JOBS) as ours, other.open(layout.JOBS) as theirs:
        return all(map(operator.eq, ours, theirs))


def _clear_unfinished(out: Path) -> None:
    if (out / _DRAFT).exists() and not (out / layout.MANIFEST).exists():
        for name in (*layout.OWN, _DRAFT):
            layout.remove(out / name)
        with contextlib.suppress(OSError):
            out.rmdir()


def _fill(ledger: Ledger, runs: Sequence[StoredRun], folder: RunFolder, config: Config) -> Manifest:
    ledger.run(f"CREATE TEMP TABLE unanswered (key PRIMARY KEY, answer, {_COLUMNS})")
    ledger.run("CREATE TEMP TABLE strays (answer INTEGER PRIMARY KEY)")
    bases = [0]  # each run's answers are numbered on from those of the one before
    for run in runs:
        with (
            ledgers.readable(run, config, None, as_is=False) as uri,
            ledger.attached(uri),
            ledger.change(),
        ):
            if ledger.value("SELECT 1 FROM other.moves"):
                raise UsageError(
                    f"{run.path} is in the middle of a resume. Let --resume finish it."
                )
            ledger.run_script(_ADD, base=bases[-1])
            if shard := run.manifest.settings.get("shard"):
                query = (
                    "INSERT INTO strays SELECT answer + ? FROM other.jobs WHERE position % ? != ?"
                )
                ledger.run(query, bases[-1], shard[1], shard[0])
            bases.append(
                bases[-1] + ledger.value("SELECT coalesce(max(answer), 0) FROM other.jobs")
            )
    ledger.run(_SET_STRAYS_ASIDE)
    _refuse_conflicts(ledger)
    ledger.db.create_function("run_of", 1, partial(bisect.bisect_left, bases))
    folder.make_folder(folder.path / layout.TRACES)
    with ledger.change():
        ledger.run_script(_CHOOSE)
        # Shards share one numbering. Runs of different files do not, and get a new one.
        query = f"SELECT count(DISTINCT position) = count(*) FROM jobs WHERE state = {CURRENT}"
        if not (is_one_file := ledger.value(query)):
            ledger.run_script(_RENUMBER)
        for number, run in enumerate(runs):
            _bring_files(ledger, run, folder, *bases[number : number + 2])
    copies = list({_digest_jobs(run): run.path / layout.JOBS for run in runs}.values())
    with folder.synced(layout.JOBS) as jobs:
        for path in [max(copies, key=os.path.getsize)] if is_one_file else copies:
            with path.open("rb") as file:
                shutil.copyfileobj(file, jobs)
    totals, run_id = Tally(), new_run_id()
    rows = (record.row(run_id, *_PENDING) for record in ledger.current())
    publish.write_rows(folder, layout.RESULTS, rows, totals.add)
    publish.write_superseded(ledger, folder, run_id)
    manifest = _describe(runs, run_id, totals)
    manifest.note_earlier(runs[0].earlier, folder)
    return manifest


def _refuse_conflicts(ledger: Ledger) -> None:
    if job_id := ledger.value(f"""
        SELECT id FROM jobs WHERE state = {CURRENT} GROUP BY id
        HAVING count(DISTINCT request || coalesce(own_key, '')) > 1
    """):
        raise UsageError(
            f"The runs hold different jobs under the id {job_id!r}: their fingerprints "
            "differ. Merge only runs made with the same jobs and settings."
        )


def _bring_files(ledger: Ledger, run: StoredRun, folder: RunFolder, base: int, last: int) -> None:
    has_kept = any((run.path / name).exists() for name in (*layout.KEPT_AREAS, layout.ARCHIVE))
    stamp = new_run_id()
    for is_current in (True, False):
        where = f"jobs.answer > ? AND jobs.answer <= ? AND (state = {CURRENT}) = ?"
        for record in ledger.records(f"{where} ORDER BY jobs.answer", base, last, is_current):
            if not record.answer:
                continue
            record.answer.run_id = record.answer.run_id or run.manifest.run_id
            ledger.add_answers([record])
            if record.trace != "":
                old = record.place
                archive = f"{layout.ARCHIVE}/{stamp}-{Path(old.archive).name}/"
                new = Place(layout.name_for(record.id), "" if is_current else archive)
                with contextlib.suppress(FileNotFoundError):
                    folder.bring(run.path, old, new, has_kept)
                trace = None if is_current else new.trace
                ledger.run("UPDATE jobs SET trace = ? WHERE answer = ?", trace, record.number)


def _digest_jobs(run: StoredRun) -> bytes:
    with (run.path / layout.JOBS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _holds(merged: Manifest, part: Manifest) -> bool:
    """Whether *merged* was made of *part* as that is now, and so has counted what it spent."""
    is_as_it_was = (part.times.resumed_at or "") < (merged.times.finished_at or "")
    return part.run_id in merged.merged_from and is_as_it_was


def _describe(runs: Sequence[StoredRun], run_id: str, totals: Tally) -> Manifest:
    manifests = [run.manifest for run in runs]
    is_whole = not totals.pending
    reasons = (manifest.stop_reason for manifest in manifests if manifest.stop_reason)
    counted = (run for run in runs if not any(_holds(each, run.manifest) for each in manifests))
    amounts = [
        (run.manifest.run_id, read_spent(RunFolder(run.path), run.manifest)) for run in counted
    ]
    # Of copies of one run, that which got furthest.
    spent = dict(sorted(amounts, key=lambda each: each[1].tokens)).values()
    scored = next((each for each in manifests if each.scored_with), manifests[0])
    return Manifest(
        run_id=run_id,
        state="finished" if is_whole else "stopped",
        stop_reason=None if is_whole else next(reasons, StopReason.INTERRUPTED),
        source=manifests[0].source,
        source_format=manifests[0].source_format,
        jobs_file=manifests[0].jobs_file,
        jobs_folder=manifests[0].jobs_folder,
        jobs=totals.jobs,
        settings=manifests[0].settings | {"shard": None, "only": [], "limit": None},
        scored_with=scored.scored_with,
        score_flags=scored.score_flags,
        remembered=manifests[0].remembered,
        tools=tools_of(runs[0]),
        commits={name: commit for each in manifests for name, commit in each.commits.items()},
        sandbox=next((manifest.sandbox for manifest in manifests if manifest.sandbox), None),
        times=Times(
            started_at=min(manifest.times.started_at for manifest in manifests),
            finished_at=timestamp(),
            reviewed_at=max(manifest.times.reviewed_at or "" for manifest in manifests) or None,
            duration_s=max(manifest.times.duration_s for manifest in manifests),
        ),
        totals=totals,
        spent=Spent(sum(part.tokens for part in spent), sum(part.usd for part in spent)),
        flow=manifests[0].flow,
        merged_from=[manifest.run_id for manifest in manifests],
    )
