"""The arithmetic of a summary and a comparison."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec

from batchrun.core.messages import Json
from batchrun.core.result import Mark, Result, Status, Tally, Verdict

T = TypeVar("T")

_Z = 1.959963984540054  # 95% of a normal distribution lies within this many deviations


class _Rule(msgspec.Struct):
    """The totals of one rule's verdicts."""

    checked: int = 0
    passed: int = 0
    undecided: int = 0
    unread: int = 0
    scored: int = 0
    score: float = 0.0

    def add(self, verdict: Verdict) -> None:
        if verdict.is_undecided:
            self.undecided += 1
            return
        self.scored += 1
        self.score += bool(verdict.passed) if verdict.score is None else verdict.score
        if verdict.passed is not None:
            self.checked += 1
            self.unread += verdict.unread
            self.passed += verdict.passed

    def figures(self) -> Json:
        return {
            "checked": self.checked,
            "passed": self.passed,
            "undecided": self.undecided,
            "unread": self.unread,
            "pass_rate": self.passed / self.checked if self.checked else None,
            "mean_score": self.score / self.scored if self.scored else None,
        }


class Agreement:
    """How far each rule's verdicts are those of people."""

    def __init__(self) -> None:
        self._pairs: dict[str, Counter[tuple[bool, bool]]] = defaultdict(Counter)
        self._overruled = Counter[str]()

    def add(self, mark: Mark, verdicts: Iterable[Verdict]) -> None:
        for verdict in verdicts:
            if mark.passed is not None and verdict.passed is not None:
                self._overruled[verdict.name] += mark.passed != verdict.passed
                # Changes alone would make any rule seem always wrong.
                if not mark.only_changes:
                    self._pairs[verdict.name][mark.passed, verdict.passed] += 1

    def figures(self) -> Json:
        return {name: self._of(self._pairs[name], n) for name, n in self._overruled.items()}

    @staticmethod
    def _of(pairs: Counter[tuple[bool, bool]], overruled: int) -> Json:
        marked, agreed = pairs.total(), pairs[True, True] + pairs[False, False]
        return {
            "marked": marked,
            "agreed": agreed,
            "rate": agreed / marked if marked else None,
            "interval": interval(agreed, marked),
            "kappa": kappa(pairs),
            "false_passes": pairs[False, True],
            "false_misses": pairs[True, False],
            "overruled": overruled,
        }


class Group:
    """The totals of some rows."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.durations = array("d")
        self.first_index = math.inf  # a live run's rows are in any order
        self._scored, self._score, self._unread = 0, 0.0, 0
        self._rules: dict[str, _Rule] = defaultdict(_Rule)

    def add(self, row: Result) -> None:
        self.tally.add(row)
        self.first_index = min(self.first_index, row.index)
        if row.status is Status.PENDING:
            return
        if row.duration_s is not None and row.attempts:
            self.durations.append(row.duration_s)
        if (score := score_of(row)) is not None:
            self._scored += 1
            self._score += score
        for verdict in row.scores:
            self._rules[verdict.name].add(verdict)
        self._unread += row.passed is False and any(verdict.unread for verdict in row.scores)

    def figures(self) -> Json:
        tally = self.tally
        return {
            "jobs": tally.jobs,
            **msgspec.structs.asdict(tally),
            "cost_usd": None if tally.cost_usd is None else round(tally.cost_usd, 10),
            "reasons": dict(Counter(tally.reasons).most_common()),
            "pass_rate": tally.pass_rate,
            "undecided": tally.undecided,
            "unread": self._unread,
            "mean_score": self._score / self._scored if self._scored else None,
            "rules": {name: rule.figures() for name, rule in self._rules.items()},
            "latency_s": latency(self.durations),
        }


def score_of(row: Result) -> float | None:
    """None if the row has no verdict. A failed job, or a row of version 0.1, goes by `passed`."""
    return float(row.passed) if row.score is None and row.passed is not None else row.score


def kappa(pairs: Mapping[tuple[T, T], int]) -> float | None:
    """Cohen's, from how often each pair of labels was given. None if all are one and the same."""
    firsts, seconds, total = Counter[T](), Counter[T](), sum(pairs.values())
    for (first, second), n in pairs.items():
        firsts[first] += n
        seconds[second] += n
    agreed = total * sum(n for (first, second), n in pairs.items() if first == second)
    by_chance = sum(n * seconds[label] for label, n in firsts.items())
    return (agreed - by_chance) / (total**2 - by_chance) if by_chance < total**2 else None


def interval(passed: float, jobs: int) -> list[float] | None:
    """Wilson's 95% interval, which keeps a width when all jobs pass or none does."""
    if not jobs:
        return None
    centre = passed + _Z**2 / 2
    reach = _Z * math.sqrt(passed * (jobs - passed) / jobs + _Z**2 / 4)
    return [abs(round((centre + side * reach) / (jobs + _Z**2), 10)) for side in (-1, 1)]


def sign_test(wins: int, losses: int) -> float:
    """The chance of a split this uneven, either way, from a fair coin: McNemar's exact test."""
    n, fewer = wins + losses, min(wins, losses)
    if n <= 1000:
        return min(1.0, 2 * sum(math.comb(n, k) for k in range(fewer + 1)) / (1 << n))
    # Whole numbers of n bits would take quadratic time.
    scale = math.lgamma(n + 1) - n * math.log(2)
    logs = (scale - math.lgamma(k + 1) - math.lgamma(n - k + 1) for k in range(fewer + 1))
    return min(1.0, 2 * math.fsum(map(math.exp, logs)))


def latency(durations: Iterable[float]) -> Json:
    ordered = sorted(durations)
    figures = {f"p{rank}": percentile(ordered, rank) for rank in (50, 90, 95, 99)}
    mean = round(sum(ordered) / len(ordered), 4) if ordered else None
    return {"mean": mean, **figures, "max": percentile(ordered, 100)}


def percentile(ordered: Sequence[float], rank: float) -> float | None:
    """By nearest rank, so it is always a value that occurred."""
    return ordered[max(0, math.ceil(len(ordered) * rank / 100) - 1)] if ordered else None


def standard_error(jobs: Mapping[tuple[int, int], int]) -> float | None:
    """*jobs* counts the jobs that had each (passed, checked) number of rows.

    The rows of one job are not independent, so the error is over jobs.
    """
    if (total := sum(jobs.values())) < 2:
        return None
    mean = sum(passed / checked * n for (passed, checked), n in jobs.items()) / total
    squares = sum((passed / checked - mean) ** 2 * n for (passed, checked), n in jobs.items())
    return math.sqrt(squares / (total - 1) / total)


def pass_at_k(jobs: Mapping[tuple[int, int], int]) -> dict[str, float]:
    most = max((checked for _, checked in jobs), default=0)
    ks = [k for k in range(1, most + 1) if k <= 10 or k == most or k in (20, 50, 100)]
    return {str(k): _pass_at(k, jobs) for k in ks}


def _pass_at(k: int, jobs: Mapping[tuple[int, int], int]) -> float:
    """The chance that one of k samples passes, over the jobs that have k samples."""
    chances = Counter[float]()
    for (passed, checked), n in jobs.items():
        if checked >= k:
            chances[1 - math.comb(checked - passed, k) / math.comb(checked, k)] += n
    return sum(chance * n for chance, n in chances.items()) / chances.total()
