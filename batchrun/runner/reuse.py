"""--reuse: the lookup in other runs' ledgers, and bringing over what it finds."""

import os
from array import array
from collections.abc import Callable, Iterator
from itertools import compress
from pathlib import Path

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import Job
from batchrun.core.result import timestamp
from batchrun.environment.progress import hand_over
from batchrun.runner import ledgers
from batchrun.runner.earlier import Earlier, why_none_goes_on
from batchrun.runner.marks import Marks
from batchrun.runner.plan import (
    ASKING,
    Plan,
    RunReason,
    goes_on,
    has_its_artifacts,
    is_within_limits,
    why_ask_again,
)
from batchrun.settings.sources import Config
from batchrun.store import format1
from batchrun.store.finding import run_folders
from batchrun.store.folder import KEPT_AREAS, Place, RunFolder
from batchrun.store.ledger import decode_answer, decode_score
from batchrun.store.lookup import Action
from batchrun.store.manifest import read_manifest
from batchrun.store.reader import StoredRun
from batchrun.store.records import Record
from batchrun.store.writer import RunWriter
from batchrun_sandbox.workspace import Workspaces

_AT_ONCE = 500


class Reuse:
    def __init__(self, config: Config, plan: Plan, workspaces: Workspaces) -> None:
        self._workspaces = workspaces
        self._config, self._plan, self._ledger = config, plan, plan.lookup.ledger
        self._runs: list[StoredRun] = []
        self.to_score = bytearray(plan.jobs.count)  # which answers come without their verdicts
        self.going_on: dict[str, int] = {}  # the turns that come unfinished, with their steps
        self._taken = 0
        self.marks = Marks()

    def find(self, own: Path, warn: Callable[[str], None]) -> None:
        """Mark in the plan the jobs that need not be asked. The newest run wins. This blocks."""
        plan, jobs = self._plan, self._plan.jobs
        self._runs = _runs_in(self._config.settings.reuse, own, warn)
        if not (self._runs and any(plan.having(*ASKING))):
            return
        # Jobs that are not selected have their turn too, so that no two shards share an answer.
        is_seeking = (
            (why in ASKING and not is_submitted) if is_selected else action < Action.KEEP
            for why, is_submitted, is_selected, action in zip(
                plan.why, plan.is_submitted, jobs.selected, plan.actions, strict=True
            )
        )
        plan.lookup.seek(compress(range(jobs.count), is_seeking))
        self._ledger.run("CREATE TEMP TABLE taken (position, run, trace, uid, answer, score)")
        offers = [(number, True) for number in range(len(self._runs))]
        if not why_none_goes_on(plan.settings):  # or a job longer than a night would never end
            offers += [(n, False) for n, run in enumerate(self._runs) if _has_other_turns(run)]
        for number, is_whole in offers:
            run = self._runs[number]
            if next(plan.lookup.sought(), None) is None:
                break
            try:
                sought = map(jobs.at, plan.checked(plan.lookup.sought()))
                if ledgers.has_ledger(run) or format1.may_answer_any(run, sought, jobs.input_files):
                    with ledgers.readable(run, self._config, jobs, is_whole) as uri:
                        self._take_from(number, uri, is_whole)
            except (UsageError, OSError) as exc:
                warn(f"--reuse passes over {run.path}: {getattr(exc, 'strerror', None) or exc}")
        for run in self._runs:
            self.marks.gather(self._ledger, run, self._config)

    def _take_from(self, number: int, uri: str, is_whole: bool) -> None:
        plan, run, served = self._plan, self._runs[number], array("I")

        def taken() -> Iterator[tuple[object, ...]]:
            # Each shard would hand out what is left over in its own way.
            in_turn = is_whole and not plan.settings.shard
            for position, record in plan.lookup.other_pairs(is_whole, in_turn):
                job, why = plan.jobs.at(position), None
                if plan.jobs.selected[position]:
                    why = (self._why_score if is_whole else self._why_go_on)(job, record, run)
                # Of unfinished turns only the latest counts, or its calls would be made again.
                if why is not None or not (is_whole and plan.jobs.selected[position]):
                    served.append(position)
                if why is not None:
                    plan.reuse(position, RunReason.REUSED if is_whole else RunReason.PENDING)
                    self._taken += 1
                    self.to_score[position] = why is RunReason.SCORING
                    score = record.score if why is RunReason.NOT else None
                    bodies = jsontext.encode(record.answer), score and jsontext.encode(score)
                    yield position, number, record.place.trace, record.uid, *bodies

        with self._ledger.attached(uri), self._ledger.change():
            self._ledger.run_each("INSERT INTO taken VALUES (?, ?, ?, ?, ?, ?)", taken())
            plan.lookup.end_other(served)

    def _why_score(self, job: Job, record: Record, run: StoredRun) -> RunReason | None:
        """Whether the answer must be scored. None if it does not serve the job."""
        answer, provenance = record.answer, self._plan.provenance
        if not (
            answer
            and provenance.is_same_server(job, answer)
            and provenance.is_made_alike(job, answer)
            and is_within_limits(job, answer)
            and record.trace != ""
            and os.path.isfile(f"{run.path}/{record.place.trace}")
            and has_its_artifacts(record, run)
        ):
            return None
        why = self._plan.why_score(job, record, run)
        is_undecided = why is RunReason.NOT and record.score and record.score.undecided
        return None if why in ASKING or is_undecided else why

    def _why_go_on(self, job: Job, record: Record, run: StoredRun) -> RunReason | None:
        answer, plan = record.answer, self._plan
        if not answer or job.index in plan.begun or record.trace == "":
            return None
        provenance, is_known = plan.provenance, answer.attempts  # a kill leaves only a trace
        if is_known and not (
            provenance.is_same_server(job, answer) and provenance.is_made_alike(job, answer)
        ):
            return None
        why = (
            why_ask_again(job, record, answer, plan.settings)
            if answer.has_ended
            else RunReason.PENDING
        )
        if not goes_on(job, record, answer, why, run, plan.settings):
            return None
        self.going_on[job.id] = Earlier(run, record).recording.steps
        return RunReason.PENDING

    async def bring(self, folder: RunFolder, writer: RunWriter) -> None:
        """Give each reused job its answer. One whose answer has gone meanwhile is asked."""
        plan = self._plan
        for start in range(0, self._taken, _AT_ONCE):
            for record in await writer.between_writes(self._bring_files, folder, start):
                writer.add_answer(record)
                writer.add_score(record)
                if record.is_finished:
                    writer.add_row(record)
                    continue
                plan.actions[record.index] = Action.KEEP
                if plan.why[record.index] == RunReason.REUSED:
                    plan.why[record.index] = RunReason.SCORING
            await writer.written()

    def _bring_files(self, folder: RunFolder, start: int) -> list[Record]:
        plan, by_run = self._plan, dict[int, list[Record]]()
        query = "SELECT * FROM taken WHERE rowid > ? LIMIT ?"
        rows = list(self._ledger.rows(query, start, _AT_ONCE))
        has_kept = {
            number: any((self._runs[number].path / area).exists() for area in KEPT_AREAS)
            for number in {row[1] for row in rows}
        }
        for position, number, trace, uid, answer, score in rows:
            run = self._runs[number]
            record = Record.of(plan.jobs.at(position), plan.lookup.first + position)
            record.uid, record.score = uid, score and decode_score(score)
            record.answer = answer = decode_answer(answer)
            if answer.is_whole:
                answer.reused_from, answer.run_id = run.manifest.run_id, None
                answer.started_at = timestamp()
                self.marks.put_on(record)
            else:
                record.uid, record.answer = None, answer.reopened()
            try:
                folder.bring(run.path, Place.of(trace), record.place, has_kept[number])
                by_run.setdefault(number, []).append(record)
                if not answer.is_whole and (
                    turn := Earlier(StoredRun(folder.path), record).recording.turn
                ):
                    inodes = run.path.stat().st_ino, folder.path.stat().st_ino
                    hand_over(turn, self._workspaces, run.manifest.run_id, *inodes)
            except FileNotFoundError:
                plan.why[position] = RunReason.NEW
        for number in list(by_run):
            if _was_resumed(self._runs[number]):  # so its files may be other rows' by now
                for record in by_run.pop(number):
                    folder.clear(record.place)
                    plan.why[record.index] = RunReason.NEW
        return [record for records in by_run.values() for record in records]


def _has_other_turns(run: StoredRun) -> bool:
    """Than those with a whole answer. A live run is still at work on its own."""
    state, totals = run.state, run.manifest.totals
    has_any = state != "finished" or bool(totals and totals.failed)
    return has_any and state != "running" and ledgers.has_ledger(run)


def _was_resumed(run: StoredRun) -> bool:
    try:
        return read_manifest(run.path).times.resumed_at != run.manifest.times.resumed_at
    except UsageError:
        return True


def _serving(run: StoredRun, own: Path) -> list[StoredRun]:
    """Of a pipeline, the stage of this name if it has one. A second opinion must stay one."""
    if not run.manifest.stages:
        return [run]
    stages = {} if run.path == own.parent else run.stages
    if own.name in run.manifest.stages:
        return [stage for name, stage in stages.items() if name == own.name]
    return list(stages.values())


def _runs_in(paths: tuple[str, ...], own: Path, warn: Callable[[str], None]) -> list[StoredRun]:
    folders: set[Path] = set()
    for path in map(Path, paths):
        if not (found := run_folders(path, 2)):
            warn(f"--reuse {path} holds no run yet, so nothing comes from it.")
        folders.update(each.resolve() for each in found)
    runs = []
    for folder in sorted(folders - {own.resolve()}):
        try:
            runs += _serving(StoredRun(folder, as_whole=True), own.resolve())
        except UsageError as exc:
            warn(f"--reuse passes over a run: {exc}")
    return sorted(runs, key=lambda run: run.manifest.times.started_at, reverse=True)
