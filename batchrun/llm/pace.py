"""When the next request may go to a server. Nothing here waits or reads a clock."""

import math
import random

_LONGEST_PAUSE_S = 5.0
_LONGEST_HOLD_S = 60.0
_FIRST_REPLY_TOKENS = 4096  # assumed until one has come, since a cap may be far above any reply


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

    def surplus(self, cap: int) -> float:
        return min(cap, _FIRST_REPLY_TOKENS) if self._surplus is None else self._surplus

    def reserve(self, now: float, guess: int, cap: int) -> float:
        tokens = max(1.0, guess + self.surplus(cap))
        self._next_request = now + self._request_s
        self._next_tokens = now + tokens * self._token_s
        return tokens

    def settle(self, reserved: float, guess: int, used: int) -> None:
        self._next_tokens += (used - reserved) * self._token_s
        if used:
            latest = used - guess
            self._surplus = latest if self._surplus is None else 0.8 * self._surplus + 0.2 * latest


class Pace:
    """The window, the rates and the pauses that the server asks for, taken together."""

    def __init__(self, widest: int, rpm: float | None, tpm: float | None) -> None:
        self.in_flight = 0
        self.paused_until = 0.0
        self._window = Window(widest)
        self.rates = Rates(rpm, tpm)
        self._pauses = 0

    @property
    def ready_at(self) -> float:
        if self.in_flight >= self._window.size:
            return math.inf
        return max(self.paused_until, self.rates.ready_at)

    def sent(self, now: float, guess: int, cap: int) -> float:
        """Returns the tokens that are reserved for the request."""
        self.in_flight += 1
        self._window.peak = max(self._window.peak, self.in_flight)
        return self.rates.reserve(now, guess, cap)

    def ended(self, reserved: float, guess: int, used: int) -> None:
        self.in_flight -= 1
        self.rates.settle(reserved, guess, used)

    def answered(self, now: float) -> None:
        self._pauses = 0
        self._window.grow(now)

    def limited(self, now: float, pause_s: float) -> None:
        if self._window.shrink(now, pause_s) and not self.in_flight and not pause_s:
            pause_s = backoff_s(self._pauses, _LONGEST_PAUSE_S)
            self._pauses += 1
        self.pause(now, pause_s)

    def pause(self, now: float, pause_s: float) -> None:
        self.paused_until = max(self.paused_until, now + pause_s)
