"""A server's circuit breaker, which decides what follows a request that failed.

A job fails only once the server is known to be well: a request that was sent after the failure
has been answered. If no other request shows that, a health check does. While that fails, the
circuit is open, and the jobs wait without using a retry. So one bad prompt never stops a run,
and an outage fails no job.
"""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import anyio

from batchrun.core.errors import (
    Dropped,
    RateLimited,
    Refused,
    RunStopped,
    TransientModelError,
    Unavailable,
    Unreachable,
)
from batchrun.core.result import StopReason
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.pace import backoff_s

Failure = TransientModelError | Refused
# Sends a health check, and returns how it failed.
HealthCheck = Callable[[], Awaitable[Failure | None]]

FIRST_CONTACT_S = 10.0
TRIPS_AT = 4  # failures in a row
FEW_JOBS = 3
_MOST_OUTAGES = 4  # that one request meets. One that brings the server down meets them all.
_LONGEST_BACKOFF_S = 8.0
_LONGEST_GAP_S = 5.0
_LEAST_STARVATION_S = 60.0


@dataclass(eq=False, slots=True)
class Tries:
    """One request's, so far."""

    is_later_step: bool = False
    number: int = 0  # of the latest, among all that were sent to the server
    count: int = 0
    charged: int = 0  # to its retries
    outages: int = 0
    first_failure: int = 0  # the last number that had been given then
    failing_since: float = 0.0
    is_suspect: bool = False  # the server was well between its first failure and its latest try


class Retry(NamedTuple):
    wait_s: float = 0.0
    is_charged: bool = False


class Breaker:
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        retries: int,
        outage_timeout_s: float,
        say: Callable[[str], None],
    ) -> None:
        self.jobs: float = math.inf  # that the run has for this server
        self.has_worked = False  # for this run folder
        self.place = " or ".join(endpoint.address for endpoint in endpoints)
        self._endpoint, self._say = endpoints[0], say
        self._retries, self._outage_timeout_s = retries, outage_timeout_s
        self._sent = self._in_flight = self._in_a_row = self._failed_checks = self._checks = 0
        # The newest try that was answered, and the newest that got past its job's first step:
        # a server may take every first request, and refuse every tool result.
        self._answered = [0, 0]
        self._answered_at = -math.inf
        self._trouble_since: float | None = None
        self._limited: set[Tries] = set()  # since the last answer
        self._has_spoken = self._is_open = self._is_checking = False
        self._stop: RunStopped | None = None
        self._changed: anyio.Event | None = None

    def sent(self, tries: Tries) -> None:
        """`ended` must follow."""
        self._sent = tries.number = self._sent + 1
        self._in_flight += 1
        tries.count += 1
        tries.is_suspect = 0 < tries.first_failure < self._answered[tries.is_later_step]

    def ended(self) -> None:
        self._in_flight -= 1
        self._wake()

    def answered(self, tries: Tries, ends_turn: bool) -> None:
        self.has_worked = True
        self._got_through(tries.number, ends_turn or tries.is_later_step)

    async def after(self, tries: Tries, error: Failure, check: HealthCheck) -> Retry | None:
        """Whether the request is tried again, or fails its job. Raises RunStopped."""
        self._failed(error)
        if not tries.first_failure:
            tries.first_failure, tries.failing_since = self._sent, anyio.current_time()
        if isinstance(error, RateLimited | Unreachable):
            return await self._wait_out(tries, error, check)
        is_spent = isinstance(error, Refused) or tries.charged >= self._retries
        if (is_spent or self._in_a_row >= TRIPS_AT) and not self._is_a_trial(error):
            if not await self._was_well(tries, error, check):
                tries.charged, tries.outages = 0, tries.outages + 1
                return Retry() if tries.outages <= max(_MOST_OUTAGES, self._retries) else None
            if is_spent and isinstance(error, Unavailable | Dropped) and not tries.is_suspect:
                return Retry()  # all its tries may have met an outage that has just ended
        if is_spent:
            return None
        asked_s = min(_pause_s(error), self._outage_timeout_s)
        tries.charged += 1
        return Retry(max(asked_s, backoff_s(tries.charged - 1, _LONGEST_BACKOFF_S)), True)

    def _is_a_trial(self, error: Failure) -> bool:
        """Who tries a few jobs is better served by each one's own error."""
        is_shared = (
            error.if_shared if isinstance(error, Refused) else isinstance(error, Unavailable)
        )
        return self.jobs <= FEW_JOBS and not (self.has_worked or is_shared)

    async def _wait_out(self, tries: Tries, error: Failure, check: HealthCheck) -> Retry | None:
        """Such a try costs nothing, so the request itself finds out when the server is back."""
        now, left_s = anyio.current_time(), self._patience_s(error) - self._waited_s()
        if isinstance(error, Unreachable):
            if not self._in_flight:
                self._open(error)
            if left_s <= 0:
                raise self._give_up(error)
            return Retry(min(backoff_s(tries.count - 1, _LONGEST_GAP_S), left_s))
        # A limit on tokens can refuse one large prompt for ever.
        span_s = max(self._outage_timeout_s, _LEAST_STARVATION_S)
        if now - tries.failing_since >= span_s and now - self._answered_at < span_s / 2:
            return None
        self._limited.add(tries)
        if left_s <= 0:
            if len(self._limited) > FEW_JOBS:
                raise self._give_up(error)
            await self._was_well(tries, error, check)
            return None
        return Retry(backoff_s(tries.count - 3, _LONGEST_BACKOFF_S) if tries.count > 2 else 0.0)

    async def _was_well(self, tries: Tries, error: Failure, check: HealthCheck) -> bool:
        """Wait until the server is known to be well. Returns whether it has been all along."""
        last, failed_checks, was_open = self._sent, self._failed_checks, self._is_open
        while self._answered[tries.is_later_step] <= last:
            if self._stop:
                raise RunStopped(self._stop.reason, str(self._stop))
            if self._in_flight or self._is_checking:
                self._changed = self._changed or anyio.Event()
                await self._changed.wait()
                continue
            self._is_checking = True
            try:
                await self._check(tries, error, check)
            finally:
                self._is_checking = False
                self._wake()
        return failed_checks == self._failed_checks and not was_open

    async def _check(self, tries: Tries, error: Failure, check: HealthCheck) -> None:
        number, failure = self._sent + 1, await check()
        # A refusal in other words is about the check, so the server does tell requests apart.
        is_plain = isinstance(failure, Refused) and not failure.if_shared
        if failure is None or (is_plain and _likeness(failure) != _likeness(error)):
            return self._got_through(number, tries.is_later_step)
        self._failed(failure)
        self._failed_checks, self._checks = self._failed_checks + 1, self._checks + 1
        left_s = self._patience_s(failure) - self._waited_s()
        if isinstance(failure, Refused) or left_s <= 0:
            raise self._give_up(failure)
        self._open(failure)
        # A check that breaks off may be paid for, so they grow rarer as the outage lasts.
        gap_s = backoff_s(self._checks, max(_LONGEST_GAP_S, self._waited_s() / 20))
        return await anyio.sleep(min(gap_s, left_s))

    def _failed(self, error: Failure) -> None:
        self._has_spoken |= not isinstance(error, Unreachable)
        self._in_a_row += not isinstance(error, RateLimited | Refused)
        if self._trouble_since is None:
            self._trouble_since = anyio.current_time()
        is_announced = isinstance(error, RateLimited | Unavailable)
        if is_announced and _pause_s(error) > self._outage_timeout_s:
            raise self._give_up(error)

    def _got_through(self, number: int, is_later_step: bool) -> None:
        for depth in range(1 + is_later_step):
            self._answered[depth] = max(self._answered[depth], number)
        self._answered_at, self._trouble_since = anyio.current_time(), None
        self._has_spoken, self._in_a_row, self._checks = True, 0, 0
        self._limited.clear()
        if self._is_open:
            self._is_open = False
            self._say(f"{self.place} is answering again.")
        self._wake()

    def _open(self, error: Failure) -> None:
        if not self._is_open:
            self._is_open = True
            self._say(f"Waiting for {self.place}. {error}")

    def _wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def _waited_s(self) -> float:
        return 0.0 if self._trouble_since is None else anyio.current_time() - self._trouble_since

    def _patience_s(self, error: Failure) -> float:
        """How long an outage may last. A server that has never worked is likely the wrong one."""
        is_broken = not isinstance(error, RateLimited | Unreachable | Unavailable | Dropped)
        is_wrong = not self._has_spoken or (is_broken and not self.has_worked)
        return min(self._outage_timeout_s, FIRST_CONTACT_S if is_wrong else math.inf)

    def _give_up(self, error: Failure) -> RunStopped:
        self._stop = self._stop or self._as_a_stop(error)
        self._wake()
        return RunStopped(self._stop.reason, str(self._stop))

    def _as_a_stop(self, error: Failure) -> RunStopped:
        if isinstance(error, Refused):
            message = f"{self.place} refuses the jobs, and a simple request too. {error}"
            return error.if_shared or RunStopped(StopReason.UNSUPPORTED, message)
        if not self._has_spoken:
            return RunStopped(
                StopReason.SERVER_DOWN, f"{error} {self._endpoint.how_to_reach(error)}"
            )
        is_limited = isinstance(error, RateLimited)
        cause = f"has served no request for {self._patience_s(error):g} s"
        fix = f"{'Try later' if is_limited else 'Check the server'}, or raise --outage-timeout."
        if _pause_s(error) > self._outage_timeout_s:
            cause = f"asks for a pause of {_pause_s(error):.0f} s"
        elif self._patience_s(error) < self._outage_timeout_s:
            cause, fix = "fails every request", "Check the server's log."
        reason = StopReason.RATE_LIMITED if is_limited else StopReason.SERVER_DOWN
        return RunStopped(reason, f"{self.place} {cause}. {error} {fix}")


def _pause_s(error: Failure) -> float:
    return 0.0 if isinstance(error, Refused) else error.retry_after_s or 0.0


def _likeness(error: Failure) -> str:
    """What failures with one cause have in common: not their ids, numbers or quoted prompts."""
    return re.sub(r"\S*\d\S*|(?<!\w)(['\"]).{20,}?(\1|$)", "", str(error))[:80]
