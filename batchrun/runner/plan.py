"""Deciding what each job needs, given the answer that the lookup found for it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import TypeVar

from batchrun.core.job import Job
from batchrun.core.result import MISHAPS, Reason
from batchrun.inputs.reader import JobFile
from batchrun.runner.earlier import Earlier, why_none_goes_on
from batchrun.runner.provenance import Provenance
from batchrun.runner.recheck import can_score, can_score_for_free, is_scorable
from batchrun.settings.declarations import Settings
from batchrun.store.ledger import Ledger
from batchrun.store.lookup import Action, Lookup
from batchrun.store.reader import StoredRun
from batchrun.store.records import LIMIT_BEHIND, Answer, Record

T = TypeVar("T")

MAX_EDITS_SHOWN = 200
_TRANSIENT = (Reason.TIMEOUT, Reason.SERVER_ERROR, Reason.INTERNAL_ERROR, Reason.SETUP_ERROR)


class RunReason(IntEnum):
    """Why a job runs."""

    NOT = 0
    NEW = 1
    EDITED = 2
    PENDING = 3
    FAILED = 4
    LIMIT_RAISED = 5
    RERUN = 6
    SCORING = 7  # it has its answer, and only the rules are applied
    REUSED = 8  # another run has its answer
    KEPT = 9  # the run that its row is from has, by --keep-unmatched


ASKING = range(RunReason.NEW, RunReason.SCORING)


class Plan:
    """A few bytes for each job, by its position. Making and comparing one block."""

    def __init__(
        self,
        ledger: Ledger,
        jobs: JobFile,
        settings: Settings,
        provenance: Provenance,
        check: Callable[[], None],
    ) -> None:
        """*check* is called often, and raises to break off."""
        self.jobs, self.settings, self.provenance, self.check = jobs, settings, provenance, check
        self.lookup = Lookup(ledger, jobs)
        self.why = bytearray(jobs.selected)  # with no earlier run, every selected job is new
        self.actions = bytearray(jobs.count)
        self.is_submitted = bytearray(jobs.count)  # a batch has its request, or its reply
        self.begun: set[int] = set()  # the jobs that have a turn of this run's to go on with
        self.keeps_scores = False  # those that `score` made
        # For the user:
        self.again = Counter[RunReason]()  # finished jobs that run again
        self.edits: list[tuple[Job, str]] = []  # the first of them, with the old trace
        self.gone = self.restored = self.going_on = self.begun_and_edited = self.outdated = 0
        self.marked_again = 0
        self.moved: dict[str, str] = {}  # the old address of each model that has a new one

    def counts(self) -> Counter[RunReason]:
        return Counter({why: self.why.count(why) for why in RunReason if why and why in self.why})

    def having(self, *whys: int) -> bytearray:
        """Which jobs run for one of these reasons."""
        return self.why.translate(bytes(why in whys for why in range(256)))

    def checked(self, items: Iterable[T]) -> Iterator[T]:
        for number, item in enumerate(items):
            if not number % 256:
                self.check()
            yield item

    def compare(self, run: StoredRun, gives_rules: bool) -> None:
        """Pair the jobs with what their own run has."""
        lookup = self.lookup
        lookup.pair_own()
        self.gone = lookup.count_gone()
        if run.manifest.scored_with and not gives_rules:
            self.keeps_scores = not lookup.has_edited_rules()
        for position, record, is_superseded, is_submitted in lookup.own_pairs(self.keeps_scores):
            if is_superseded and not has_its_artifacts(record, run):
                action = Action.REPLACE
            elif self.why[position]:
                action = self._decide(self.jobs.at(position), record, run, is_submitted)
            else:
                action = Action.KEEP_AS_IS if record.answer or is_submitted else Action.SUPERSEDE
                if record.answer and not self.settings.shard:
                    self.outdated += record.request_key != self.jobs.at(position).request_key
            self.actions[position] = action
            if record.answer and action >= Action.KEEP and self.why[position] in ASKING:
                self.begun.add(position)
            self.restored += is_superseded and action >= Action.KEEP and record.answer is not None

    def set_apart(self) -> None:
        """The jobs that ask nothing, whatever they had."""
        for position in self.jobs.waiting:
            self.reuse(position, RunReason.NOT)
        for position in self.jobs.keeping:
            if self.why[position] in ASKING:
                self.reuse(position, RunReason.KEPT)

    def reuse(self, position: int, why: RunReason) -> None:
        if self.again:
            self.again -= Counter([RunReason(self.why[position])])
        self.why[position] = why
        if self.actions[position] in (Action.KEEP, Action.REOPEN):  # a turn that would go on
            self.actions[position] = Action.REPLACE

    def why_score(self, job: Job, record: Record, run: StoredRun) -> RunReason:
        """What it takes for an answer that stands to have its score under the job's rules."""
        score, provenance = record.score, self.provenance
        if not (record.answer and is_scorable(job, record.answer)):
            return RunReason.NOT
        if score is None or provenance.is_void(job, score):
            if can_score(run, job, record, provenance):
                return RunReason.SCORING
            if score and provenance.has_raised_limits(job, score):
                return RunReason.LIMIT_RAISED
            is_cut_off = score is None and record.score_key == job.score_key
            return RunReason.PENDING if is_cut_off else RunReason.EDITED
        if score.undecided:
            if can_score(run, job, record, provenance):
                return RunReason.SCORING
            return (
                RunReason.FAILED
                if score.was_cut_off or self.settings.retry_failed
                else RunReason.NOT
            )
        is_outdated = score.made_with != provenance.of_score(job)
        is_due = is_outdated and can_score_for_free(run, job, record, provenance)
        return RunReason.SCORING if is_due else RunReason.NOT

    def _decide(self, job: Job, record: Record, run: StoredRun, is_submitted: bool) -> Action:
        answer, is_same = record.answer, record.request_key == job.request_key
        self.is_submitted[job.index] = is_submitted and is_same
        if not (answer and answer.has_ended):
            self.why[job.index] = RunReason.PENDING
            if answer and not is_same:
                self.begun_and_edited += 1
                self._note_edit(job, record)
            if answer and is_same and self.settings.rerun:
                return Action.REPLACE
            self.going_on += bool(answer and answer.steps and is_same)
            return Action.KEEP if is_same else Action.SUPERSEDE
        is_as_scored = self.keeps_scores and (record.score or not record.score_key)
        why = self._why_ask(job, record, answer) if is_same else RunReason.EDITED
        is_replaced = why in (RunReason.FAILED, RunReason.LIMIT_RAISED, RunReason.RERUN)
        if not (why or is_as_scored):
            why = self.why_score(job, record, run)
        self.why[job.index] = why
        if why in ASKING:
            if why is not RunReason.PENDING:
                self.again[why] += 1
                self.marked_again += bool(answer.mark)
            if why is RunReason.EDITED:
                self._note_edit(job, record)
            if goes_on(job, record, answer, why, run, self.settings):
                self.going_on += 1
                return Action.REOPEN
            return Action.REPLACE if is_replaced else Action.SUPERSEDE
        if answer.address and not self.provenance.is_same_server(job, answer):
            self.moved[job.query.model] = answer.address
        if why is RunReason.SCORING:
            return Action.RESCORE
        if is_as_scored:
            return Action.KEEP_AS_IS
        return Action.KEEP_UNCHECKED if job.score_key and not record.score else Action.KEEP

    def _note_edit(self, job: Job, record: Record) -> None:
        if len(self.edits) < MAX_EDITS_SHOWN:
            self.edits.append((job, record.place.trace))

    def _why_ask(self, job: Job, record: Record, answer: Answer) -> RunReason:
        if self.settings.rerun:
            return RunReason.RERUN
        if record.variant != (job.variant or "") and not is_within_limits(job, answer):
            return RunReason.EDITED  # variants may differ in their limits alone
        return why_ask_again(job, record, answer, self.settings)


def why_ask_again(job: Job, record: Record, answer: Answer, settings: Settings) -> RunReason:
    """For a turn of this very job that has ended."""
    if answer.is_whole or (record.score and record.score.passed):
        return RunReason.NOT
    if _is_raised(job, answer):
        return RunReason.LIMIT_RAISED
    # A task's time is part of the task, and another try would favour the slow.
    is_final = job.environment.task and answer.reason == Reason.TIMEOUT
    is_due = settings.retry_failed or (answer.reason in _TRANSIENT and not is_final)
    return RunReason.FAILED if is_due else RunReason.NOT


def goes_on(
    job: Job, record: Record, answer: Answer, why: RunReason, run: StoredRun, settings: Settings
) -> bool:
    """Whether a turn that had ended is taken up again, and not replaced by a new one."""
    has_met_it = why is RunReason.LIMIT_RAISED and _is_raised(job, answer)
    is_retry = why is RunReason.FAILED and answer.reason in MISHAPS
    is_due = has_met_it or is_retry or why is RunReason.PENDING
    if not is_due or answer.reused_from or why_none_goes_on(settings):
        return False
    recording = Earlier(run, record).recording
    # Its own history may be what it fails on.
    may_be_stuck = is_retry and (settings.retry_failed or answer.reason == Reason.INTERNAL_ERROR)
    return recording.can_go_on and not (may_be_stuck and recording.is_stuck)


def _is_raised(job: Job, answer: Answer) -> bool:
    """Whether the limit that the turn met is higher now."""
    if not (name := LIMIT_BEHIND.get(answer.reason)):
        return False
    before, now = answer.limit, job.setting(name)
    now = before if now is None and answer.is_default_limit else now
    # With no max_tokens, it was the server's own cap that cut the reply.
    return bool(now != before and (now is None or before is None or now > before))


def is_within_limits(job: Job, answer: Answer) -> bool:
    replies = answer.steps * (max(answer.attempts, 1) + answer.retries)
    return (
        answer.steps <= job.limits.max_steps
        and answer.tool_calls <= job.limits.max_tool_calls
        and (not (cap := job.query.max_tokens) or (answer.output_tokens or 0) <= cap * replies)
    )


def has_its_artifacts(record: Record, run: StoredRun) -> bool:
    names = record.answer.artifacts if record.answer else ()
    return all((run.path / record.place.artifact(name)).is_file() for name in names)
