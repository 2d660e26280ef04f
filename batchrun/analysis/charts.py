"""The geometry of the report's charts. Lengths are percentages of the plot."""

import bisect
import math
from collections.abc import Sequence

from batchrun.analysis import wording
from batchrun.core.messages import Json

_BINS = 28
_POINTS = 120


def histogram(durations: Sequence[float]) -> Json | None:
    """Durations on a logarithmic axis, since a few slow jobs would flatten a linear one."""
    if not durations:
        return None
    low = max(min(durations), 0.001)
    ratio = max(max(durations) / low, 2.0)
    counts = [0] * _BINS
    for duration in durations:
        position = math.log(max(duration, low) / low, ratio)
        counts[min(_BINS - 1, int(position * _BINS))] += 1
    edges = [wording.seconds(low * ratio ** (step / _BINS)) for step in range(_BINS + 1)]
    return {
        "bars": [
            {"height": 100 * n / max(counts), "label": f"{n:,} from {edges[at]} to {edges[at + 1]}"}
            for at, n in enumerate(counts)
        ],
        "top": max(counts),
        "ticks": [edges[0], edges[_BINS // 2], edges[-1]],
    }


def progress(start: float, ended: Sequence[float], bad: Sequence[float], jobs: int) -> Json | None:
    """How many jobs had ended, and how many of those badly, at each moment."""
    if not ended:
        return None
    span = max(max(ended) - start, 0.001)

    def line(times: Sequence[float]) -> str:
        ordered = sorted(times)
        steps = range(_POINTS + 1)
        counts = (bisect.bisect(ordered, start + span * s / _POINTS + 1e-6) for s in steps)
        return " ".join(
            f"{100 * step / _POINTS:.2f},{100 - 100 * count / jobs:.2f}"
            for step, count in enumerate(counts)
        )

    return {
        "ended": line(ended),
        "bad": line(bad) if bad else None,
        "top": jobs,
        "ticks": ["start", wording.seconds(span / 2), wording.seconds(span)],
    }
