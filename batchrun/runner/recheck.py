"""Scoring an earlier answer again. A check needs the workspace, rebuilt as the turn left it."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import anyio.to_thread
import msgspec

from batchrun.core.clock import Clock
from batchrun.core.errors import WorkerLost
from batchrun.core.job import Job
from batchrun.core.messages import Conversation, Json, Recorder, Reply
from batchrun.core.outcome import Outcome
from batchrun.core.result import NO_VERDICT, Result, Verdict
from batchrun.core.verdicts import has_answer
from batchrun.jobfile.fingerprint import check_key
from batchrun.runner.scoring import Scoring, known_in, remember
from batchrun.store.folder import Place
from batchrun.store.reader import StoredRun
from batchrun.workspace.context import Engine
from batchrun.workspace.staging import Transfer

_READ_ONLY = ("read_file", "list_files", "get_current_time")


class _Kept(msgspec.Struct, frozen=True):
    """A kept workspace, as the inputs of another."""

    folder: Path | None
    event: Json  # empty in a run of version 0.1

    def inputs(self) -> Iterator[tuple[str, bool, BinaryIO]]:
        if self.folder is None:
            return
        added = set(self.event.get("added_by_check", ()))
        executable = set(self.event.get("executable", ()))
        for parent, _, names in os.walk(self.folder):
            for path in (Path(parent, name) for name in names):
                name = str(path.relative_to(self.folder))
                if name not in added and not path.is_symlink():
                    yield name, name in executable, path.open("rb")

    def keep(self, area: str, name: str, file: BinaryIO) -> str:
        raise AssertionError("a check that is repeated keeps nothing")


NO_INPUTS = _Kept(None, {})


class _NoModel:
    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        raise AssertionError("a job that is answered takes no turn")


class Past:
    """What a row's trace and files allow. Making one blocks."""

    def __init__(self, run: StoredRun, row: Result) -> None:
        self._row = row
        self.events = events = run.last_attempt(row.trace)
        self.known = known_in(events)
        # By the row's own count, since a power cut can take the end of a trace.
        reads = sum(e["kind"] == "tool" and e["name"] in _READ_ONLY for e in events)
        self.is_untouched = reads == row.tool_calls
        event = next((e for e in events if e["kind"] == "workspace"), {})
        folder = run.path / Place.of(row.trace or "").kept[1]
        self._kept = _Kept(folder if folder.is_dir() else None, event)

    @property
    def earlier_answers(self) -> tuple[str, ...]:
        said = (event for event in self.events if event["kind"] in ("response", "follow_up"))
        pairs = itertools.pairwise(said)
        return tuple(reply["text"] for reply, then in pairs if then["kind"] == "follow_up")

    def is_kept_for(self, job: Job) -> bool:
        event = self._kept.event
        if not event and self.events and "request_key" in self.events[0]:
            return False  # killed while its files were being kept
        spoiled = set(event.get("changed_by_check", ())) - job.check_files.keys()
        return event.get("is_whole", True) and not spoiled and self._kept.folder is not None

    async def check(
        self, job: Job, engine: Engine, start: Transfer | None, record: Recorder
    ) -> Verdict | None:
        """The check's verdict, if there can be one. *start* has the job's inputs, if known."""
        row, key = self._row, check_key(job)
        job = msgspec.structs.replace(job, answered=(row.output or "", row.data), outputs=())
        if not (self.is_untouched and start):
            if not self.is_kept_for(job):
                return self.known.get(key)
            job, start = msgspec.structs.replace(job, files={}, inputs=("kept",)), self._kept
        for _ in range(3):
            try:
                await engine(job, _NoModel(), record, start, outcome := Outcome())
                break
            except WorkerLost as exc:
                outcome.error = str(exc)
        row.warnings = [w for w in row.warnings if not w.startswith("The check ")]
        row.warnings += outcome.warnings
        verdict = outcome.check or Verdict("check", note=f"{NO_VERDICT} {outcome.error}")
        remember(record, key, verdict)
        return verdict


def can_score(run: StoredRun, job: Job, row: Result) -> bool:
    """Whether all of the job's rules can be applied to the row's answer, with no new turn."""
    if not has_answer(row):
        return False
    turns = len(job.follow_ups) if job.judge_model else 0
    if turns and len(Past(run, row).earlier_answers) < turns:
        return False
    if job.check is None or not row.tool_calls:
        return True
    past = Past(run, row)
    return past.is_untouched or past.is_kept_for(job) or check_key(job) in past.known


async def score_again(
    scoring: Scoring,
    engine: Engine,
    run: StoredRun,
    job: Job,
    row: Result,
    start: Transfer | None,
    record: Recorder,
) -> None:
    known, check = {}, None
    if job.check or job.judge_model or job.follow_ups:
        past = await anyio.to_thread.run_sync(Past, run, row)
        known = past.known
        job = msgspec.structs.replace(job, earlier_answers=past.earlier_answers)
        check = await past.check(job, engine, start, record) if job.check else None
    await scoring.score(job, row, record, known, check)
