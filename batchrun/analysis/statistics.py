"""The arithmetic of a summary."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from batchrun.core.messages import Json
from batchrun.core.result import Result, Status, Tally


class Group:
    """The totals of some rows."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.durations = array("d")

    def add(self, row: Result) -> None:
        self.tally.add(row)
        if row.duration_s is not None and row.attempts and row.status is not Status.PENDING:
            self.durations.append(row.duration_s)

    def figures(self) -> Json:
        tally = self.tally
        return {
            "jobs": tally.jobs,
            **msgspec.structs.asdict(tally),
            "cost_usd": None if tally.cost_usd is None else round(tally.cost_usd, 10),
            "reasons": dict(Counter(tally.reasons).most_common()),
            "pass_rate": tally.passed / tally.checked if tally.checked else None,
            "latency_s": latency(self.durations),
        }


def latency(durations: Iterable[float]) -> Json:
    ordered = sorted(durations)
    figures = {f"p{rank}": percentile(ordered, rank) for rank in (50, 90, 95, 99)}
    mean = round(sum(ordered) / len(ordered), 4) if ordered else None
    return {"mean": mean, **figures, "max": percentile(ordered, 100)}


def percentile(ordered: Sequence[float], rank: float) -> float | None:
    """By nearest rank, so it is always a value that occurred."""
    return ordered[max(0, math.ceil(len(ordered) * rank / 100) - 1)] if ordered else None


def pass_statistics(jobs: Mapping[tuple[int, int], int]) -> Json:
    """*jobs* counts the jobs that had each (passed, checked) number of samples."""
    total = sum(jobs.values())
    if not total:
        return {"standard_error": None, "pass_at_k": {}}
    # Samples of one job are not independent, so the error is over jobs.
    mean = sum(passed / checked * n for (passed, checked), n in jobs.items()) / total
    squares = sum((passed / checked - mean) ** 2 * n for (passed, checked), n in jobs.items())
    error = math.sqrt(squares / (total - 1) / total) if total > 1 else None
    most = max(checked for _, checked in jobs)
    ks = [k for k in range(1, most + 1) if k <= 10 or k == most or k in (20, 50, 100)]
    return {"standard_error": error, "pass_at_k": {str(k): _pass_at(k, jobs) for k in ks}}


def _pass_at(k: int, jobs: Mapping[tuple[int, int], int]) -> float:
    """The chance that one of k samples passes, over the jobs that have k samples."""
    chances = Counter[float]()
    for (passed, checked), n in jobs.items():
        if checked >= k:
            chances[1 - math.comb(checked - passed, k) / math.comb(checked, k)] += n
    return sum(chance * n for chance, n in chances.items()) / chances.total()
