"""What an attempt comes to, and a job's row in results.jsonl."""

import functools
import time
import zlib
from collections import Counter
from enum import StrEnum
from typing import Any

import msgspec


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    PENDING = "pending"


class Reason(StrEnum):
    """Why a job failed."""

    STEP_LIMIT = "step_limit"
    TOOL_LIMIT = "tool_limit"
    TOKEN_LIMIT = "token_limit"
    TIMEOUT = "timeout"
    TRUNCATED = "truncated"
    CONTEXT_OVERFLOW = "context_overflow"
    REFUSED = "refused"
    EMPTY_ANSWER = "empty_answer"
    INVALID_OUTPUT = "invalid_output"
    CHECK_ERROR = "check_error"
    SETUP_ERROR = "setup_error"
    AGENT_ERROR = "agent_error"
    DISK_LIMIT = "disk_limit"
    BAD_REQUEST = "bad_request"
    SERVER_ERROR = "server_error"
    INVALID_JOB = "invalid_job"
    INTERNAL_ERROR = "internal_error"


# A turn that ends so has left work that `check_always` can judge.
LIMITS = (
    *(Reason.STEP_LIMIT, Reason.TOOL_LIMIT, Reason.TOKEN_LIMIT, Reason.TIMEOUT),
    *(Reason.TRUNCATED, Reason.CONTEXT_OVERFLOW, Reason.EMPTY_ANSWER, Reason.INVALID_OUTPUT),
    *(Reason.REFUSED, Reason.AGENT_ERROR),
)
# A turn that ends so can go on: with what failed, or else with a higher limit.
MISHAPS = (Reason.SERVER_ERROR, Reason.BAD_REQUEST, Reason.SETUP_ERROR, Reason.INTERNAL_ERROR)
MAY_GO_ON = (
    *MISHAPS,
    *(Reason.STEP_LIMIT, Reason.TOOL_LIMIT, Reason.TOKEN_LIMIT, Reason.TIMEOUT, Reason.TRUNCATED),
)


class StopReason(StrEnum):
    """Why a run ended early, and so why its remaining jobs are pending."""

    DEADLINE = "deadline"
    BUDGET = "budget"
    AUTH = "auth"
    QUOTA = "quota"
    UNKNOWN_MODEL = "unknown_model"
    UNSUPPORTED = "unsupported"
    RATE_LIMITED = "rate_limited"
    SERVER_DOWN = "server_down"
    DISK_FULL = "disk_full"
    SANDBOX_DOWN = "sandbox_down"
    INTERRUPTED = "interrupted"
    BATCH_OPEN = "batch_open"
    INCOMPLETE_GROUP = "incomplete_group"


class Verdict(msgspec.Struct, gc=False):
    """What one rule made of an answer. `passed` is None for a rating, or if it could not decide."""

    name: str
    passed: bool | None = None
    score: float | None = None
    expected: str | None = None
    got: str | None = None
    note: str | None = None
    unread: bool = False  # a miss, since the rule found nothing to read in the answer

    @property
    def is_undecided(self) -> bool:
        return self.passed is None and self.score is None


class CutOff(Verdict):
    """No verdict, through no fault of the rule's. It is worth a new turn to get one."""


REVIEW_KEY, REVIEW_NOTE = "review_key", "review.note"  # columns of a sheet that is reviewed


class Mark(msgspec.Struct, omit_defaults=True, gc=False):
    """What a person says of an answer."""

    at: str
    passed: bool | None = None
    data: dict[str, Any] = {}
    note: str | None = None
    only_changes: bool = False  # from a sheet whose other rows may never have been read

    @property
    def stamp(self) -> str:
        """By which a sheet shows that it was made after this."""
        return f"{zlib.crc32(self.at.encode()):08x}"


class Review(msgspec.Struct, gc=False):
    """What a row had before its mark took their place."""

    passed: bool | None
    data: Any
    mark: Mark


class Result(msgspec.Struct, kw_only=True, gc=False):
    id: str
    index: int
    run_id: str
    source_id: str
    sample: int = 1
    status: Status
    reason: str | None = None
    error: str | None = None
    output: str | None = None
    data: Any = None
    passed: bool | None = None  # None without rules, while pending, and with a check_error
    model: str | None = None
    steps: int = 0
    tool_calls: int = 0
    attempts: int = 0
    retries: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    started_at: str | None = None
    duration_s: float | None = None
    trace: str | None = None
    artifacts: list[str] = []
    warnings: list[str] = []
    fingerprint: str = ""
    metadata: dict[str, Any] = {}
    score: float | None = None
    scores: list[Verdict] = []
    variant: str | None = None
    request_key: str | None = None
    score_key: str | None = None
    reused_from: str | None = None
    saved_input_tokens: int | None = None
    saved_output_tokens: int | None = None
    saved_usd: float | None = None
    address: str | None = None
    parents: list[str] = []  # the ids of the rows that its job came from
    repo: str | None = None  # that its patch is for, unless that was in an image
    base_commit: str | None = None
    cache_saved_usd: float | None = None
    expected: dict[str, str] | None = None  # by each rule, if there was no answer to give it
    review: Review | None = None

    @property
    def review_key(self) -> str:
        """Names this very answer, in a form that no spreadsheet rewrites. The page has the same."""
        texts = self.id, f"{self.request_key or ''}{self.output or ''}"
        return "k" + "".join(f"{zlib.crc32(text.encode()):08x}" for text in texts)

    def is_from(self, job_event: dict[str, Any]) -> bool:
        """Whether a trace's `job` event began this row's work, however it was scored since."""
        return bool(self.request_key or job_event["fingerprint"] == self.fingerprint)


class Tally(msgspec.Struct):
    """Running totals over rows."""

    ok: int = 0
    failed: int = 0
    pending: int = 0
    checked: int = 0
    passed: int = 0
    warned: int = 0
    reused: int = 0
    saved_tokens: int = 0
    saved_usd: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    cache_saved_usd: float | None = None
    reasons: dict[str, int] = {}

    @property
    def jobs(self) -> int:
        return self.ok + self.failed + self.pending

    @property
    def undecided(self) -> int:
        """The failed rows on which a rule gave no verdict. They are not among `checked`."""
        return self.reasons.get(Reason.CHECK_ERROR, 0)

    @property
    def pass_rate(self) -> float | None:
        return self.passed / self.checked if self.checked else None

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    def include(self, other: "Tally") -> None:
        for name in self.__struct_fields__[:-1]:
            if (amount := getattr(other, name)) is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount)
        self.reasons = dict(Counter(self.reasons) + Counter(other.reasons))

    def add(self, row: Result) -> None:
        if row.status is Status.OK:
            self.ok += 1
        elif row.status is Status.FAILED:
            self.failed += 1
        else:
            self.pending += 1
        if row.reason:
            self.reasons[row.reason] = self.reasons.get(row.reason, 0) + 1
        if row.passed is not None:
            self.checked += 1
            self.passed += row.passed
        self.warned += bool(row.warnings)
        if row.reused_from:
            self.reused += 1
            self.saved_tokens += (row.saved_input_tokens or 0) + (row.saved_output_tokens or 0)
            if row.saved_usd is not None:
                self.saved_usd = (self.saved_usd or 0.0) + row.saved_usd
        if row.input_tokens is not None:
            self.input_tokens = (self.input_tokens or 0) + row.input_tokens
        if row.output_tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + row.output_tokens
        if row.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + row.cached_tokens
        if row.cache_saved_usd is not None:
            self.cache_saved_usd = (self.cache_saved_usd or 0.0) + row.cache_saved_usd
        if row.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + row.cost_usd


class Spent(msgspec.Struct):
    """Over the folder's whole life, replaced rows and killed runs included."""

    tokens: int = 0
    usd: float = 0.0


def timestamp() -> str:
    """The present in RFC 3339, always with milliseconds, so that every row parses alike."""
    return _written(time.time_ns() // 10**6)


@functools.lru_cache(maxsize=1)
def _written(milliseconds: int) -> str:
    second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(milliseconds // 1000))
    return f"{second}.{milliseconds % 1000:03}Z"


class Outcome(msgspec.Struct, gc=False):
    """What an attempt has come to. It is filled in as the attempt goes, so a cut one has it too."""

    reason: Reason | None = None
    error: str | None = None
    output: str | None = None
    data: Any = None
    earlier_answers: tuple[str, ...] = ()  # those that a follow-up came after
    check: Verdict | None = None
    steps: int = 0
    tool_calls: int = 0
    artifacts: list[str] = []
    base_commit: str | None = None  # of its patch
    warnings: list[str] = []  # about the turn
    check_warnings: list[str] = []  # which go when the check's verdict does
    check_met_limit: bool = False

    def fail(self, reason: Reason, error: str) -> None:
        self.reason, self.error = reason, error

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def warn_of_check(self, warning: str) -> None:
        if warning not in self.check_warnings:
            self.check_warnings.append(warning)
