"""The rate limits that a server announces in its headers. Nothing here waits or reads a clock.

Each is a bucket. A header says what was left in it when that request came. Requests and replies
overtake each other, so the lowest of the recent readings holds, less what is still unanswered.
Guesses at tokens need hold only until the next header.
"""

import contextlib
import email.utils
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

_NAME = re.compile(
    r"x-ratelimit-(?P<part>limit|remaining|reset)(?:-(?P<of>[a-z-]+))?"
    r"|anthropic-ratelimit-(?P<of_>[a-z-]+)-(?P<part_>limit|remaining|reset)"
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_USUAL_WINDOW_S = 60.0
_LONGEST_WAIT_S = 65.0  # a limit for the day is left to stop the run
_TOKEN_MARGIN = 0.02  # since tokens are guessed, and their counts rounded
_ON_THE_WAY_S = 1.0  # the most by which one request is taken to overtake another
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

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(
            self[0] + times * other[0], self[1] + times * other[1], self[2] + times * other[2]
        )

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


class Sent(NamedTuple):
    number: int
    at: float
    cost: Cost


class _Reading(NamedTuple):
    remaining: float
    heard_at: float
    full_at: float


class _Bucket:
    def __init__(self, name: str) -> None:
        self._margin = _TOKEN_MARGIN if "tokens" in name else 0.0
        self.limit = self._refill = self._longest_s = 0.0
        self._readings: list[_Reading] = []

    def hear(self, said: Announced, now: float, sent_at: float) -> None:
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
        new = _Reading(said.remaining, now, now + reset_s)
        # What was heard before this request left is certainly older.
        recent = [r for r in self._readings if r.heard_at > sent_at and not self._is_below(new, r)]
        self._readings = recent if any(self._is_below(r, new) for r in recent) else [*recent, new]

    def take(self, cost: float) -> None:
        later_s = cost / self._refill if self._refill else 0.0
        self._readings = [
            _Reading(remaining - cost, heard_at, min(full_at + later_s, heard_at + _LONGEST_WAIT_S))
            for remaining, heard_at, full_at in self._readings
        ]

    def _is_below(self, one: _Reading, other: _Reading) -> bool:
        """Now and later."""
        refilled = self._refill * (other.heard_at - one.heard_at)
        return one.remaining + refilled <= other.remaining and one.full_at >= other.full_at

    def ready_at(self, cost: float, unheard: float) -> float:
        if self._longest_s > _LONGEST_WAIT_S or not self.limit:
            return 0.0
        return max(self._has_room_at(each, cost, unheard) for each in self._readings)

    def _has_room_at(self, last: _Reading, cost: float, unheard: float) -> float:
        if (lacking := unheard + cost + self._margin * self.limit - last.remaining) <= 0:
            return 0.0
        refilled_at = last.heard_at + lacking / self._refill if self._refill else math.inf
        if unheard and unheard + cost > self.limit:  # more than it holds, so wait for news
            return min(max(refilled_at, last.full_at), last.full_at + _USUAL_WINDOW_S)
        return min(refilled_at, last.full_at)


class Quota:
    """One model's."""

    def __init__(self) -> None:
        self._buckets: dict[str, _Bucket] = {}
        self._numbers = itertools.count()
        self._unheard: dict[int, Sent] = {}  # which no header is known to count
        self._unheard_cost = Cost()

    def send(self, cost: Cost, now: float) -> Sent:
        """`end` must follow."""
        sent = Sent(next(self._numbers), now, cost)
        self._unheard[sent.number], self._unheard_cost = sent, self._unheard_cost.plus(cost)
        return sent

    def end(self, sent: Sent) -> None:
        """One that has failed may bring no header, and count all the same."""
        if self._forget(sent):
            for name, bucket in self._buckets.items():
                bucket.take(sent.cost.of(name))

    def _forget(self, sent: Sent) -> bool:
        if is_unheard := bool(self._unheard.pop(sent.number, None)):
            self._unheard_cost = self._unheard_cost.plus(sent.cost, -1) if self._unheard else Cost()
        return is_unheard

    def hear(self, said_now: Iterable[Announced], now: float, sent: Sent) -> None:
        if not (limits := list(said_now)):
            return
        counted = itertools.takewhile(
            lambda it: it.at < sent.at - _ON_THE_WAY_S, self._unheard.values()
        )
        for each in [sent, *counted]:
            self._forget(each)
        for said in limits:
            if said.name in self._buckets or len(self._buckets) < _MAX_BUCKETS:
                self._buckets.setdefault(said.name, _Bucket(said.name)).hear(said, now, sent.at)

    def ready_at(self, cost: Cost) -> float:
        unheard = self._unheard_cost
        times = (each.ready_at(cost.of(n), unheard.of(n)) for n, each in self._buckets.items())
        return max(times, default=0.0)

    @property
    def is_known(self) -> bool:
        return bool(self._buckets)
