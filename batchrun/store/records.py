"""What the ledger holds for one job, and the row that is made of it."""

from typing import Any

import msgspec

from batchrun import keys
from batchrun.core import jsontext
from batchrun.core.job import TEXT_RULES, Job
from batchrun.core.result import LIMITS, Mark, Reason, Result, Review, Status, Verdict
from batchrun.store.folder import Place, name_for

# The setting that a turn met, by its reason.
LIMIT_BEHIND: dict[str | None, str] = {
    Reason.STEP_LIMIT: "max_steps",
    Reason.TOOL_LIMIT: "max_tool_calls",
    Reason.TOKEN_LIMIT: "max_total_tokens",
    Reason.TRUNCATED: "max_tokens",
    Reason.TIMEOUT: "timeout",
}
_MAX_EXPECTED_CHARS = 2000


class Answer(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """What came of asking. No rule has a say in it."""

    has_ended: bool = True  # or else a stop or a kill cut the turn off
    reason: str | None = None
    error: str | None = None
    limit: int | float | None = None  # the value of the setting behind `reason`
    is_default_limit: bool = False  # of an earlier release. An upgrade alone asks nothing again.
    output: str | None = None
    data: Any = None
    steps: int = 0
    tool_calls: int = 0
    attempts: int = 0
    retries: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    cache_saved_usd: float | None = None
    started_at: str | None = None
    duration_s: float | None = None
    artifacts: list[str] = []  # below the job's own folder
    repo: str | None = None
    base_commit: str | None = None
    warnings: list[str] = []
    address: str | None = None
    endpoint: str | None = None  # its name, if the user has given it one
    made_with: dict[str, str] = {}  # digests of what shaped it, and is no part of the request
    run_id: str | None = None  # of the run that it was merged from
    reused_from: str | None = None
    mark: Mark | None = None

    @property
    def is_whole(self) -> bool:
        return self.has_ended and self.reason is None

    def reopened(self) -> "Answer":
        """As a turn that was cut off, so that it goes on."""
        ending: dict[str, Any] = {"reason": None, "error": None, "limit": None, "artifacts": []}
        return msgspec.structs.replace(self, has_ended=False, run_id=None, mark=None, **ending)


class Score(msgspec.Struct, omit_defaults=True, gc=False):
    """What one set of rules made of an answer."""

    verdicts: list[Verdict] = []
    warnings: list[str] = []
    was_cut_off: bool = False
    made_with: str | None = None  # a digest of what may have swayed it, other than the rules
    scripts: str | None = None  # the job's `check_scripts`
    limits: list[float] = []  # under which a check missed
    # Of a job that failed, and so has no verdicts to say these:
    expected: dict[str, str] = {}
    only_rates: bool = False

    @classmethod
    def without_answer(cls, job: Job) -> "Score":
        rules = (rule for rule in job.rules.all if rule.field in TEXT_RULES)
        texts = {n: v if isinstance(v, str) else jsontext.as_text(v) for n, _, v in rules}
        expected = {name: text[:_MAX_EXPECTED_CHARS] for name, text in texts.items()}
        return cls(expected=expected, only_rates=job.rules.only_rate)

    @property
    def undecided(self) -> Verdict | None:
        return next((verdict for verdict in self.verdicts if verdict.is_undecided), None)

    @property
    def passed(self) -> bool | None:
        """None if no rule could pass or fail it."""
        decided = [each.passed for each in self.verdicts if each.passed is not None]
        if not decided and (self.verdicts or self.only_rates):
            return None
        return bool(decided) and all(decided)


class Record(msgspec.Struct, gc=False):
    """A job with its answer and score, as far as it has them."""

    number: int  # of its answer, also before there is one
    index: int
    id: str
    source_id: str
    sample: int
    variant: str
    model: str
    request_key: str
    score_key: str | None
    metadata: dict[str, Any]
    warnings: tuple[str, ...]
    parents: tuple[str, ...]
    trace: str | None = None  # where that is not the usual place for its id. Empty for none.
    uid: int | None = None  # the answer's, in every run that has it
    answer: Answer | None = None
    score: Score | None = None

    @classmethod
    def of(cls, job: Job, number: int) -> "Record":
        named = job.index, job.id, job.source_id, job.sample, job.variant or "", job.query.model
        about = job.metadata, job.warnings, job.parents
        return cls(number, *named, job.request_key, job.score_key, *about)

    @property
    def place(self) -> Place:
        return Place.of(self.trace) if self.trace else Place(name_for(self.id))

    @property
    def is_finished(self) -> bool:
        if not (self.answer and self.answer.has_ended):
            return False
        may_be_scored = self.score_key and self.answer.reason in (None, *LIMITS)
        return self.score is not None or not may_be_scored

    def row(self, run_id: str, reason: str | None = None, error: str | None = None) -> Result:
        """*reason* and *error* say why the job is pending, if it is."""
        answer, score = self.answer or _NONE, self.score or _UNSCORED
        place = self.place if self.answer and self.trace != "" else None
        row = Result(
            id=self.id,
            index=self.index,
            run_id=answer.run_id or run_id,
            source_id=self.source_id,
            sample=self.sample,
            status=Status.FAILED if answer.reason else Status.OK,
            reason=answer.reason,
            error=answer.error,
            output=answer.output,
            data=answer.data,
            model=self.model or None,
            steps=answer.steps,
            tool_calls=answer.tool_calls,
            started_at=answer.started_at,
            trace=place and place.trace,
            artifacts=[place.artifact(name) for name in answer.artifacts] if place else [],
            warnings=[*self.warnings, *answer.warnings, *score.warnings],
            fingerprint=keys.fingerprint(self.request_key, self.score_key),
            metadata=self.metadata,
            scores=score.verdicts,
            variant=self.variant or None,
            request_key=self.request_key,
            score_key=self.score_key,
            reused_from=answer.reused_from,
            address=answer.address,
            parents=list(self.parents),
            repo=answer.repo,
            base_commit=answer.base_commit,
        )
        usage = answer.input_tokens, answer.output_tokens, answer.cost_usd
        if answer.reused_from:
            row.saved_input_tokens, row.saved_output_tokens, row.saved_usd = usage
            row.input_tokens, row.output_tokens, row.cost_usd = 0, 0, 0.0
        else:
            row.input_tokens, row.output_tokens, row.cost_usd = usage
            row.attempts, row.retries = answer.attempts, answer.retries
            row.cached_tokens, row.duration_s = answer.cached_tokens, answer.duration_s
            row.cache_saved_usd = answer.cache_saved_usd
        if not self.is_finished:
            # A limit stays in the row, so that it is never taken for a whole answer.
            row.status, row.reason, row.error = Status.PENDING, row.reason or reason, error
            return row
        if self.score_key:
            _add_verdict(row, score)
        if answer.mark:
            _add_mark(row, answer.mark)
        return row


_NONE, _UNSCORED = Answer(has_ended=False), Score()


def _add_verdict(row: Result, score: Score) -> None:
    if undecided := score.undecided:
        if not row.reason:
            row.status, row.reason, row.error = Status.FAILED, Reason.CHECK_ERROR, undecided.note
    elif verdicts := score.verdicts:
        row.score = sum(verdict.score or 0.0 for verdict in verdicts) / len(verdicts)
    row.passed = None if row.reason == Reason.CHECK_ERROR else score.passed
    row.expected = score.expected or None


def _add_mark(row: Result, mark: Mark) -> None:
    row.review = Review(row.passed, row.data, mark)
    if mark.data:
        row.data = (row.data if isinstance(row.data, dict) else {}) | mark.data
    if mark.passed is not None:
        row.passed = mark.passed
        if row.reason == Reason.CHECK_ERROR:  # a person has decided what a rule could not
            row.status, row.reason, row.error = Status.OK, None, None
