"""Scoring an earlier answer again. A check needs the workspace, rebuilt as the turn left it."""

import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from batchrun.core.entries import EXECUTABLE, FILE, FOLDER, GONE, LINK, Entry
from batchrun.core.errors import CheckCutOff, WorkerLost
from batchrun.core.job import JUDGED, READ_ONLY_TOOLS, Job
from batchrun.core.messages import Json, NoModel, Recorder
from batchrun.core.recording import recording_of
from batchrun.core.result import LIMITS, Outcome, Verdict
from batchrun.environment import checkpoint
from batchrun.environment.context import Engine
from batchrun.environment.progress import Progress
from batchrun.environment.staging import Part, Transfer, listed
from batchrun.environment.starting.patch import NAME as PATCH
from batchrun.runner.provenance import Provenance
from batchrun.scoring.isolation import is_chosen, is_isolated
from batchrun.scoring.stage import undecided
from batchrun.store.reader import StoredRun
from batchrun.store.records import Answer, Record

_KEPT_LOOSELY = (
    "The check ran on a workspace kept by version 0.1, which has no links, run bits or empty "
    "folders, and holds what the earlier check left."
)


class _Earlier(msgspec.Struct, frozen=True):
    """What a run folder has of a turn's work, beside the files that the job starts from."""

    start: Transfer
    patch: Path
    kept: Path
    checkpoint: Path
    event: Json  # of whichever is restored. A kept workspace of version 0.1 has none.
    is_all: bool  # whether to take the whole kept workspace, or only what the turn changed

    async def fetch(self, part: Part) -> Iterable[Entry]:
        if part == "checkpoint":
            return [Entry(part, FILE, self.checkpoint.open("rb"))]
        if part == "patch":
            patch = (Entry(PATCH, FILE, path.open("rb")) for path in [self.patch])
            return itertools.chain(
                self._named("reverted", GONE), self._named("emptied", FOLDER), patch
            )
        if part == "kept":
            return itertools.chain(self._kept_files(), self._named("emptied", FOLDER))
        return await self.start.fetch(part)

    def _named(self, field: str, mode: int) -> Iterator[Entry]:
        return (Entry(name, mode, io.BytesIO()) for name in self.event.get(field, ()))

    def _kept_files(self) -> Iterator[Entry]:
        event, links = self.event, self.event.get("links", {})
        executable = set(event.get("executable", ()))
        if self.is_all:
            paths = (Path(top, name) for top, _, names in os.walk(self.kept) for name in names)
            names = {*(str(path.relative_to(self.kept)) for path in paths), *links}
        else:
            names = set(event["written"])
            yield from self._named("deleted", GONE)
        for name in sorted(names.difference(event.get("added_by_check", ()))):
            path = self.kept / name
            if name in links:
                yield Entry(name, LINK, io.BytesIO(links[name].encode()))
            elif path.is_file() and path.resolve().is_relative_to(self.kept.resolve()):
                yield Entry(name, EXECUTABLE if name in executable else FILE, path.open("rb"))

    def keep(self, area: str, entry: Entry) -> str:
        raise AssertionError("a workspace that is rebuilt keeps nothing")


class PreviousAttempt:
    """What a row's trace and files allow. Making one blocks."""

    def __init__(self, run: StoredRun, record: Record) -> None:
        self._answer = answer = record.answer or Answer()
        self.events = events = run.last_attempt(None if record.trace == "" else record.place.trace)
        self._verdicts = {event["key"]: event for event in events if event["kind"] == "verdict"}
        self.known = {key: msgspec.convert(e, Verdict) for key, e in self._verdicts.items()}
        # By the row's own count, since a power cut can take the end of a trace.
        recording = recording_of(events)
        is_known = recording.turn and not recording.writes
        names = [event["name"] for event in events if event["kind"] == "tool"]
        reads = sum(bool(is_known) or name in READ_ONLY_TOOLS for name in names)
        fields = events[0].get("checksums", ()) if events else ()
        self.is_untouched = reads == answer.tool_calls and "agent_command" not in fields
        self._event = next((e for e in events if e["kind"] == "workspace"), {})
        self._of_patch = next((e for e in events if e["kind"] == "patch"), {})
        self._had_services = any(e["kind"] == "scoring" and "services" in e for e in events)
        kinds = {event["kind"] for event in events}
        self._was_cut_off = "check" in fields and "scoring" in kinds and "check" not in kinds
        artifacts, self._kept, unfinished = (run.path / path for path in record.place.kept)
        self._patch, self._checkpoint = artifacts / PATCH, unfinished / recording.checkpoint
        self._has_checkpoint = self._checkpoint.exists() and checkpoint.is_whole(self._checkpoint)

    @property
    def earlier_answers(self) -> tuple[str, ...]:
        said = (event for event in self.events if event["kind"] in ("response", "follow_up"))
        pairs = itertools.pairwise(said)
        return tuple(reply["text"] for reply, then in pairs if then["kind"] == "follow_up")

    def rebuilding(self, job: Job, has_start: bool = True) -> Job | None:
        """*job*, made to take no turn and to restore the workspace, if that can be done.

        *has_start* says that it has the repository, files and set-up that the row's job had.
        """
        event = self._event

        def restoring(**changes: Any) -> Job:
            return replace(job, environment=replace(job.environment, outputs=(), **changes))

        if has_start and self.is_untouched and not job.query.agent_command:
            return restoring()
        if has_start and self._has_checkpoint:
            return restoring(restore="checkpoint")
        if self._is_kept_for(job):
            if has_start and "written" in event:
                return restoring(restore="kept")
            if event.get("is_whole", True) and not is_isolated(job):
                return restoring(restore="all", files={}, inputs=())
        if has_start and job.environment.from_repo and self._patch.is_file():
            return restoring(restore="patch")
        return None

    def lacking(self, job: Job) -> str:
        """What the workspace that *job* restores is known to be without."""
        globs = job.rules.check_from
        names = [n for n in self._of_patch.get("left_out", ()) if is_chosen(n, globs)]
        names = list(dict.fromkeys(".git" if n.startswith(".git/") else n for n in names))
        names = [name for name in names if name != ".git" or not is_isolated(job)]
        return listed(names) if job.environment.restore == "patch" else ""

    def lost(self, job: Job) -> str | None:
        """What the check would have seen, and no run keeps."""
        if is_isolated(job) or not job.environment.restore:
            return None
        if job.environment.from_image and job.environment.restore != "checkpoint":
            return "changes outside its working folder"
        return "services" if self._had_services and job.checks_live else None

    def would_mislead(self, job: Job) -> bool:
        """Whether a check that was cut off would now see less of the work than it did then."""
        if not self._was_cut_off or is_isolated(job) or not (names := self.lacking(job)):
            return False
        return names != ".git" or bool(re.search(r"\bgit\b", "\n".join(job.rules.check)))

    def files(self, job: Job, start: Transfer) -> Transfer:
        event = self._of_patch if job.environment.restore == "patch" else self._event
        is_all = job.environment.restore == "all"
        return _Earlier(start, self._patch, self._kept, self._checkpoint, event, is_all)

    def _is_kept_for(self, job: Job) -> bool:
        if not self._event and self.events and "request_key" in self.events[0]:
            return False  # killed while its files were being kept
        spoiled = set(self._event.get("changed_by_check", ())) - job.rules.check_files.keys()
        return not spoiled and self._kept.is_dir()

    def earlier_check(self, keys: Sequence[str]) -> Outcome | None:
        """*keys* are those of `Provenance.check_keys`."""
        for key in filter(self.known.__contains__, keys):
            warnings = list(self._verdicts[key].get("warnings", ()))
            met_limit = key == keys[0]
            return Outcome(
                check=self.known[key], check_warnings=warnings, check_met_limit=met_limit
            )
        return None

    async def check(
        self,
        job: Job,
        earlier: Outcome | None,
        engine: Engine,
        start: Transfer,
        record: Recorder,
        has_start: bool,
    ) -> Outcome | None:
        """Run the check again, unless the *earlier* one has seen more of the work."""
        answer, again = self._answer, self.rebuilding(job, has_start)
        if again is None or self.would_mislead(again):
            return earlier
        if earlier and not is_isolated(again) and (self.lacking(again) or self.lost(again)):
            return earlier
        outcome = await without_a_turn(
            engine, again, self.files(again, start), record, answer.output or "", answer.data
        )
        if names := self.lacking(again):
            outcome.warn_of_check(
                f"The check ran on the patch, which lacks the job's changes to {names}."
            )
        if again.environment.restore == "all" and not self._event:
            outcome.warn_of_check(_KEPT_LOOSELY)
        if lost := self.lost(again):
            outcome.warn_of_check(f"The check ran without the job's {lost}.")
            if outcome.check and outcome.check.passed is False:
                outcome.check = None
                outcome.error = (
                    f"It missed, but without the job's {lost}. "
                    "Give this check to `batchrun resume`, which runs the job again."
                )
        outcome.check = outcome.check or undecided("check", CheckCutOff(str(outcome.error)))
        return outcome


async def without_a_turn(
    engine: Engine, job: Job, files: Transfer, record: Recorder, output: str = "", data: Any = None
) -> Outcome:
    """Only check a job that has its answer."""
    for _ in range(3):
        try:
            outcome = Outcome(output=output, data=data)
            await engine(job, NoModel(), record, files, outcome, Progress())
            break
        except WorkerLost as exc:
            outcome.error = str(exc)
    return outcome


def is_scorable(job: Job, answer: Answer) -> bool:
    """Whether any of the job's rules applies. To a turn that met a limit, only a check can."""
    return job.is_scored if answer.is_whole else job.checks_always and answer.reason in LIMITS


def can_score(run: StoredRun, job: Job, record: Record, provenance: Provenance) -> bool:
    """Whether the job's rules can be applied with no new turn."""
    turns = len(job.query.follow_ups) if job.rules.judge_model else 0
    has_worked = job.query.agent_command or (record.answer and record.answer.tool_calls)
    needs_work = job.rules.check and has_worked
    if not (turns or needs_work):
        return True
    previous = PreviousAttempt(run, record)
    if len(previous.earlier_answers) < turns:
        return False
    if not needs_work or previous.earlier_check(provenance.check_keys(job)):
        return True
    again = previous.rebuilding(job)
    return again is not None and not (previous.would_mislead(again) or previous.lost(again))


def can_score_for_free(run: StoredRun, job: Job, record: Record, provenance: Provenance) -> bool:
    """For an answer that was scored by these very rules. The judge's verdicts must still apply."""
    if job.rules.judge_model:
        saved = {verdict.name for verdict in PreviousAttempt(run, record).known.values()}
        rubrics = {rule.name for rule in job.rules.all if rule.field in JUDGED}
        if job.rules.answer_from == "code" or not rubrics <= saved:
            return False
    return can_score(run, job, record, provenance)
