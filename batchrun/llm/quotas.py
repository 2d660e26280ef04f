"""The rate limits that a server announces in its headers. Nothing here waits or reads a clock.

Each is a bucket. A header says what was left in it when that request came, so what has been sent
since is taken off. Guesses at tokens need hold only until the next header.
"""

import contextlib
import email.utils
import math
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

_NAME = re.compile(
    r"x-ratelimit-(?P<part>limit|remaining|reset)(?:-(?P<of>[a-z-]+))?"
    r"|anthropic-ratelimit-(?P<of_>[a-z-]+)-(?P<part_>limit|remaining|reset)"
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_USUAL_WINDOW_S = 60.0
_LONGEST_WAIT_S = 65.0  # a limit for the day is left to stop the run
_MARGIN = 0.02  # since counts are rounded
_ON_THE_WAY_S = 1.0
_MOST_BEFORE_NEWS = 1000  # bounds what is kept for a server that announces nothing
_MAX_BUCKETS = 12


class Announced(NamedTuple):
    name: str
    limit: float | None
    remaining: float
    reset_s: float | None  # until it is full


class Cost(NamedTuple):
    """What requests may use."""

    requests: int = 0
    read: float = 0.0
    written: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def of(self, bucket: str) -> float:
        if "tokens" not in bucket:
            return self.requests
        return self.read * ("output" not in bucket) + self.written * ("input" not in bucket)


def announced(headers: Mapping[str, str], now: float) -> Iterator[Announced]:
    """*now* is by the calendar. Azure sends -1 and 0 for what it does not know."""
    parts: dict[str, dict[str, str]] = {}
    for header, value in headers.items():
        if "ratelimit" in header and (found := _NAME.fullmatch(header)):
            name = found["of"] or found["of_"] or "requests"
            parts.setdefault(name, {})[found["part"] or found["part_"]] = value.strip()[:40]
    for name, said in parts.items():
        limit, remaining = _number(said.get("limit")), _number(said.get("remaining"))
        if remaining is not None and (limit or "limit" not in said):
            yield Announced(name, limit, remaining, _reset_s(said.get("reset", ""), headers, now))


def _number(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return value if 0 <= (value := float(text or "")) < 2**53 else None
    return None


def _reset_s(text: str, headers: Mapping[str, str], now: float) -> float | None:
    """A duration such as 6m0s, seconds, a time in RFC 3339, or one since the epoch."""
    if re.fullmatch(r"(\d+(\.\d+)?(ms|[smh]))+", text):
        return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+)([a-z]+)", text))
    if (at := _number(text)) is not None and at < 1e9:
        return at
    try:
        at = (
            datetime.fromisoformat(text).timestamp()
            if at is None
            else at / (1000 if at > 1e12 else 1)
        )
    except (ValueError, OverflowError):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        theirs = email.utils.parsedate_to_datetime(headers.get("date", "")).timestamp()
        now = theirs if abs(theirs - now) > 2 else now  # one of the clocks is wrong
    return max(0.0, at - now)


class _Bucket:
    def __init__(self) -> None:
        self.limit = self.remaining = self.heard_at = self.full_at = 0.0
        self.sent_then = -math.inf
        self._refill = self._longest_s = 0.0

    def hear(self, said: Announced, now: float, sent_then: float) -> None:
        if sent_then < self.sent_then:
            # A later request has overtaken this one. Its count is news, unless of a past window.
            if 2 * (said.reset_s or 0) > self.full_at - now:
                self.remaining = min(self.remaining, said.remaining)
            return
        self.limit = said.limit or max(self.limit, said.remaining)
        used = max(0.0, self.limit - said.remaining)
        reset_s = said.reset_s
        if reset_s is None:
            reset_s = _USUAL_WINDOW_S * used / (self.limit or 1)
        # A bucket that refills steadily shows its rate best when it is emptiest. If far more is
        # used and the wait is no longer, it is filled all at once instead.
        if reset_s > self._longest_s:
            self._longest_s, self._refill = reset_s, used / reset_s
        elif used > 2 * self._refill * self._longest_s:
            self._refill = 0.0
        self.remaining, self.heard_at, self.sent_then = said.remaining, now, sent_then
        self.full_at = now + reset_s

    def ready_at(self, cost: float, sent: float) -> float:
        if self._longest_s > _LONGEST_WAIT_S:
            return 0.0
        unheard = sent - self.sent_then
        if (lacking := unheard + cost + _MARGIN * self.limit - self.remaining) <= 0:
            return 0.0
        refilled_at = self.heard_at + lacking / self._refill if self._refill else math.inf
        if unheard and unheard + cost > self.limit:  # more than it holds, so wait for news
            return min(max(refilled_at, self.full_at), self.full_at + _USUAL_WINDOW_S)
        return min(refilled_at, self.full_at)


class Quota:
    """One model's."""

    def __init__(self) -> None:
        self.sent = Cost()
        self._buckets: dict[str, _Bucket] = {}
        self._on_the_way: dict[int, tuple[float, Cost]] = {}  # by number: when sent, and its cost
        self._last_heard = 0

    def send(self, cost: Cost, now: float) -> Cost:
        self.sent = self.sent.plus(cost)
        if self._buckets or self.sent.requests < _MOST_BEFORE_NEWS:
            self._on_the_way[self.sent.requests] = now, cost
        return self.sent

    def hear(self, limits: Iterator[Announced], now: float, sent_then: Cost) -> None:
        """*sent_then* is `sent` as it was with the request that these headers answer."""
        self._on_the_way.pop(sent_then.requests, None)
        self._last_heard = max(self._last_heard, sent_then.requests)
        for said in limits:
            if said.name in self._buckets or len(self._buckets) < _MAX_BUCKETS:
                self._buckets.setdefault(said.name, _Bucket()).hear(
                    said, now, sent_then.of(said.name)
                )

    def ready_at(self, cost: Cost, now: float) -> float:
        # A header may not count the requests that its own has overtaken.
        for number, (at, earlier) in list(takewhile(self._is_earlier, self._on_the_way.items())):
            if now - at > _ON_THE_WAY_S:
                del self._on_the_way[number]
            else:
                cost = cost.plus(earlier)
        times = (
            b.ready_at(cost.of(n), self.sent.of(n)) for n, b in self._buckets.items() if b.limit
        )
        return max(times, default=0.0)

    def _is_earlier(self, item: tuple[int, object]) -> bool:
        return item[0] < self._last_heard

    @property
    def is_known(self) -> bool:
        return bool(self._buckets)
