"""One server's gate, which every request to it passes: rates, push-back and outages."""

import math
import random
import time
from collections.abc import Callable

import anyio

from batchrun.core.errors import (
    Dropped,
    RateLimited,
    RunStopped,
    TransientModelError,
    Unavailable,
    Unreachable,
)
from batchrun.core.result import StopReason
from batchrun.providers.endpoints import Endpoint
from batchrun.traffic.rules import Rules

FIRST_CONTACT_S = 10.0
_LONGEST_PROBE_GAP_S = 5.0
_LONGEST_HOLD_S = 60.0


def backoff_s(failures: int, longest_s: float) -> float:
    """A delay that doubles from a quarter second, shortened at random so that workers spread."""
    return min(longest_s, 0.25 * 2.0 ** min(failures, 20)) * random.uniform(0.5, 1)


class Window:
    """How many requests may be in flight. It shrinks by one for each 429, and grows back."""

    def __init__(self, widest: int) -> None:
        self.size = self._widest = widest
        self.peak = 0  # most in flight since the last refusal
        self._successes = 0
        self._step = 1
        self._held_until = 0.0

    def shrink(self, now: float, pause_s: float) -> bool:
        """Returns whether the server is refusing everything, rather than just the excess."""
        room = min(self.size, self.peak) - 1
        self.size = self.peak = max(room, 1)
        self._successes, self._step = 0, 1
        # Each try at a wider window may cost everyone another pause, so tries are spaced out.
        self._held_until = now + min(15 * pause_s, _LONGEST_HOLD_S) if room > 0 else 0.0
        return room <= 0

    def grow(self, now: float) -> None:
        self._successes += 1
        if self.size < self._widest and self._successes >= self.size and now >= self._held_until:
            self.size = min(self._widest, self.size + self._step)
            self._successes, self._step = 0, self._step * 2


class Rates:
    """Spaces requests evenly, so that --rpm and --tpm hold over any stretch of time."""

    def __init__(self, rpm: float | None, tpm: float | None) -> None:
        self._request_s = 60 / rpm if rpm else 0.0
        self._token_s = 60 / tpm if tpm else 0.0
        self._next_request = self._next_tokens = 0.0
        self._surplus: float | None = None  # of real counts over the guess from a body's size

    @property
    def ready_at(self) -> float:
        return max(self._next_request, self._next_tokens)

    def reserve(self, now: float, guess: int, cap: int) -> float:
        tokens = max(1.0, guess + (cap if self._surplus is None else self._surplus))
        self._next_request = now + self._request_s
        self._next_tokens = now + tokens * self._token_s
        return tokens

    def settle(self, reserved: float, guess: int, used: int) -> None:
        self._next_tokens += (used - reserved) * self._token_s
        if used:
            latest = used - guess
            self._surplus = latest if self._surplus is None else 0.8 * self._surplus + 0.2 * latest


class Ticket:
    """One request, over all its tries."""

    def __init__(self, size_bytes: int, max_tokens: int) -> None:
        self.guess = size_bytes // 4
        self.max_tokens = max_tokens
        self.reserved = 0.0
        self.answers_at_failure: int | None = None
        self.is_suspect = False  # it failed while the server answered others


class Gate:
    def __init__(self, endpoint: Endpoint, rules: Rules, say: Callable[[str], None]) -> None:
        self._endpoint = endpoint
        self._outage_timeout_s = rules.outage_timeout_s
        self._say = say
        self._window = Window(rules.concurrency)
        self._rates = Rates(rules.rpm, rules.tpm)
        self._queue = anyio.Lock(fast_acquire=True)
        self._changed: anyio.Event | None = None
        self._waiting = self._in_flight = 0
        self._paused_until = 0.0
        self._answers = 0
        self._has_spoken = False
        self._trouble_since: float | None = None
        self._failing: set[Ticket] = set()  # since the last answer
        self._is_in_doubt = False
        self._is_down = False
        self._pauses = 0
        self._verdict: anyio.Event | None = None

    async def enter(self, ticket: Ticket) -> None:
        """Wait for the request's turn. `leave` must follow."""
        if self._waiting or self._wait_s() > 0:
            self._waiting += 1
            try:
                async with self._queue:
                    while (wait_s := self._wait_s()) > 0:
                        self._changed = anyio.Event()
                        with anyio.move_on_after(wait_s):
                            await self._changed.wait()
            finally:
                self._waiting -= 1
        self._in_flight += 1
        self._window.peak = max(self._window.peak, self._in_flight)
        ticket.reserved = self._rates.reserve(time.monotonic(), ticket.guess, ticket.max_tokens)

    def _wait_s(self) -> float:
        if self._in_flight >= (1 if self._is_down else self._window.size):
            return math.inf
        return max(self._paused_until, self._rates.ready_at) - time.monotonic()

    def leave(
        self, ticket: Ticket, tokens: int, is_answered: bool, error: TransientModelError | None
    ) -> None:
        now = time.monotonic()
        self._in_flight -= 1
        self._rates.settle(ticket.reserved, ticket.guess, tokens)
        if is_answered:
            self._recover(now)
        elif error:
            self._note(ticket, error, now)
        if self._is_in_doubt and not self._in_flight:
            # Nothing is left that could succeed. One request at a time now tries the server.
            if error and not self._is_down:
                self._say(f"Waiting for {self._endpoint.address}. {error}")
            self._is_in_doubt, self._is_down = False, True
            self._pause(now, None)
            self._announce_verdict()
        if self._changed:
            self._changed.set()

    async def is_own_fault(self, ticket: Ticket, error: TransientModelError) -> bool:
        """Whether a failure uses one of the job's retries. Raises RunStopped if hope is lost."""
        if not isinstance(error, RateLimited | Unavailable | Dropped):
            return True
        answers, before = self._answers, ticket.answers_at_failure
        ticket.answers_at_failure = answers
        if not isinstance(error, RateLimited):
            has_served_others = before is not None and before != answers
            ticket.is_suspect |= has_served_others
            is_alone = self._failing == {ticket}
            # The last answers before an outage make suspects of the requests beside them, so
            # a suspect is not blamed while a request with a clean record fails too.
            if all(other.is_suspect for other in self._failing):
                if has_served_others or isinstance(error, Dropped):
                    return True
                if is_alone and not isinstance(error, Unreachable):
                    return True
            elif is_alone and isinstance(error, Dropped):
                return True
        self._check_hope(error)
        if self._is_in_doubt and not isinstance(error, RateLimited):
            self._verdict = self._verdict or anyio.Event()
            await self._verdict.wait()
            ticket.is_suspect |= not self._is_down
            return not self._is_down
        return False

    def _recover(self, now: float) -> None:
        self._answers += 1
        self._has_spoken = True
        self._window.grow(now)
        if self._trouble_since is not None:
            if self._is_down:
                self._say(f"{self._endpoint.address} is answering again.")
            self._trouble_since, self._pauses = None, 0
            self._is_in_doubt = self._is_down = False
            self._failing.clear()
            self._announce_verdict()

    def _note(self, ticket: Ticket, error: TransientModelError, now: float) -> None:
        self._has_spoken |= not isinstance(error, Unreachable)
        if not isinstance(error, RateLimited | Unavailable | Dropped):
            return
        if self._trouble_since is None:
            self._trouble_since = now
        if error.retry_after_s:
            self._pause(now, error.retry_after_s)
        if isinstance(error, RateLimited):
            if self._window.shrink(now, error.retry_after_s or 0) and not self._in_flight:
                self._pause(now, error.retry_after_s or None)
        else:
            self._failing.add(ticket)
            # One prompt can crash its connection. Several that do point to the server.
            self._is_in_doubt |= isinstance(error, Unavailable) or len(self._failing) > 1

    def _pause(self, now: float, asked_s: float | None) -> None:
        if asked_s is None:
            until = min(now + backoff_s(self._pauses, _LONGEST_PROBE_GAP_S), self._give_up_at)
            self._pauses += 1
        else:
            until = now + asked_s
            if asked_s >= _LONGEST_PROBE_GAP_S and now >= self._paused_until:
                self._say(f"{self._endpoint.address} asks for a pause of {asked_s:.0f} s.")
        self._paused_until = max(self._paused_until, until)

    def _announce_verdict(self) -> None:
        if self._verdict:
            self._verdict.set()
            self._verdict = None

    @property
    def _patience_s(self) -> float:
        return min(self._outage_timeout_s, math.inf if self._has_spoken else FIRST_CONTACT_S)

    @property
    def _give_up_at(self) -> float:
        return (self._trouble_since or math.inf) + self._patience_s

    def _check_hope(self, error: TransientModelError) -> None:
        is_pause_too_long = (error.retry_after_s or 0) > self._outage_timeout_s
        if time.monotonic() < self._give_up_at and not is_pause_too_long:
            return
        if not self._has_spoken:
            raise RunStopped(StopReason.SERVER_DOWN, f"{error} {self._endpoint.how_to_start}")
        cause = f"has served no request for {self._patience_s:g} s"
        if is_pause_too_long:
            cause = f"asks for a pause of {error.retry_after_s:.0f} s"
        is_limited = isinstance(error, RateLimited)
        fix = "Try later" if is_limited else "Check the server"
        raise RunStopped(
            StopReason.RATE_LIMITED if is_limited else StopReason.SERVER_DOWN,
            f"{self._endpoint.address} {cause}. {error} {fix}, or raise --outage-timeout.",
        )
