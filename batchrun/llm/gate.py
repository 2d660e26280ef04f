"""One server's gate, which every request to it passes. `Pace` says when; this waits."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import anyio

from batchrun.core.errors import Dropped, RateLimited, RunStopped, Unavailable
from batchrun.llm.breaker import Breaker, Failure, Tries
from batchrun.llm.pace import Pace
from batchrun.llm.quotas import Cost, Quota, Sent, announced
from batchrun.llm.tokens import ASSUMED_TOKENS

_NOTABLE_PAUSE_S = 5.0
_SHORT_REPLY = 256


class Ticket:
    """One request, over all its tries."""

    def __init__(self, tries: Tries, model: str, guess: int, cap: int | None) -> None:
        self.tries, self.model = tries, model
        self.guess = guess  # of its input tokens
        self.cap, self.max_tokens = cap, cap or ASSUMED_TOKENS
        self.reserved = 0.0
        self.sent: Sent  # its latest try


class Gate:
    def __init__(
        self, pace: Pace, breaker: Breaker, longest_pause_s: float, say: Callable[[str], None]
    ) -> None:
        self.breaker = breaker
        self.shut_by: RunStopped | None = None
        # Told of a job that found it shut. Returns whether that may wait while others finish.
        self.on_shut: Callable[[int, RunStopped], bool] = lambda index, cause: False
        self._pace, self._longest_pause_s, self._say = pace, longest_pause_s, say
        self._queue = anyio.Lock(fast_acquire=True)
        self._waiting = 0
        self._quotas: dict[str, Quota] = defaultdict(Quota)  # vendors' limits are by model
        self._changed: anyio.Event | None = None

    async def enter(self, ticket: Ticket) -> None:
        """Wait for the try's turn. `leave` must follow."""
        if self._waiting or self._ready_at(ticket) > time.monotonic():
            self._waiting += 1
            try:
                async with self._queue:
                    while (wait_s := self._ready_at(ticket) - time.monotonic()) > 0:
                        if wait_s >= _NOTABLE_PAUSE_S and self._pace.ready_at < time.monotonic():
                            self._say(f"Waiting {wait_s:.0f} s for {ticket.model}'s rate limit.")
                        self._changed = anyio.Event()
                        with anyio.move_on_after(wait_s):
                            await self._changed.wait()
            finally:
                self._waiting -= 1
        if self.shut_by:
            raise RunStopped(self.shut_by.reason, str(self.shut_by))
        ticket.reserved = self._pace.sent(time.monotonic(), ticket.guess, ticket.max_tokens)
        ticket.sent = self._quotas[ticket.model].send(self._cost(ticket), time.monotonic())
        self.breaker.sent(ticket.tries)

    def _ready_at(self, ticket: Ticket) -> float:
        if not (quota := self._quotas[ticket.model]).is_known:
            return self._pace.ready_at
        return max(self._pace.ready_at, quota.ready_at(self._cost(ticket)))

    def _cost(self, ticket: Ticket) -> Cost:
        """OpenAI counts the whole of a cap."""
        return Cost(1, ticket.guess, ticket.cap or max(0, self._pace.rates.surplus(_SHORT_REPLY)))

    def hear(self, ticket: Ticket, headers: Mapping[str, str]) -> None:
        limits = announced(headers, time.time())
        self._quotas[ticket.model].hear(limits, time.monotonic(), ticket.sent)
        if self._changed:
            self._changed.set()

    def leave(self, ticket: Ticket, tokens: int) -> None:
        self._pace.ended(ticket.reserved, ticket.guess, tokens)
        self._quotas[ticket.model].end(ticket.sent)
        self.breaker.ended()
        if self._changed:
            self._changed.set()

    def answered(self, ticket: Ticket, ends_turn: bool) -> None:
        self._pace.answered(time.monotonic())
        self.breaker.answered(ticket.tries, ends_turn)

    def slow_down(self, error: Failure) -> None:
        """As far as *error* asks it of everyone."""
        if isinstance(error, RateLimited | Unavailable | Dropped):
            now, pause_s = time.monotonic(), error.retry_after_s or 0.0
            if pause_s > self._longest_pause_s:  # which stops the run instead
                return
            if pause_s >= _NOTABLE_PAUSE_S and now >= self._pace.paused_until:
                self._say(f"{self.breaker.place} asks for a pause of {pause_s:.0f} s.")
            (self._pace.limited if isinstance(error, RateLimited) else self._pace.pause)(
                now, pause_s
            )

    def shut(self, index: int, cause: RunStopped) -> bool:
        """Let no more requests pass. Returns whether that job is to wait for the run to stop."""
        is_news, self.shut_by = not self.shut_by, self.shut_by or cause
        may_wait = self.on_shut(index, self.shut_by)
        if is_news and may_wait:
            self._say(f"Giving up on {self.breaker.place}, while other endpoints finish. {cause}")
        return may_wait
