"""Variants and runs side by side.

Samples of one job are not independent, so everything is counted by job: a job counts as the share
of its samples that passed. Runs are read one at a time, and only the baselines' jobs are kept.
"""

import math
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchrun.analysis.pairing import Key, Pairing
from batchrun.analysis.statistics import Group, interval, score_of, sign_test
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Result
from batchrun.store.finding import runs_in
from batchrun.store.reader import StoredRun


class _Side:
    """The rows of one variant of one run. The arrays go by a job's number within the run."""

    def __init__(self) -> None:
        self.group = Group()
        self.has_row = bytearray()
        self.checked, self.passed, self.scored = array("I"), array("I"), array("I")
        self.score, self.work = array("d"), array("q")

    def add(self, job: int, row: Result) -> None:
        self.group.add(row)
        while len(self.has_row) <= job:
            for column in (
                self.has_row,
                self.checked,
                self.passed,
                self.scored,
                self.score,
                self.work,
            ):
                column.append(0)
        self.has_row[job] = 1
        self.work[job] ^= hash((row.fingerprint, row.variant, row.sample))
        if row.passed is not None:
            self.checked[job] += 1
            self.passed[job] += row.passed
        if (score := score_of(row)) is not None:
            self.scored[job] += 1
            self.score[job] += score

    def shares(self) -> Iterator[tuple[int, float]]:
        """Each job that has a verdict, and the share of its samples that passed."""
        return ((job, self.passed[job] / n) for job, n in enumerate(self.checked) if n)

    def figures(self) -> Json:
        checked = len(self.checked) - self.checked.count(0)
        passed = round(math.fsum(share for _, share in self.shares()), 10)
        scores = [self.score[job] / n for job, n in enumerate(self.scored) if n]
        rows = self.group.figures()
        return {
            "jobs": self.has_row.count(1),
            "checked": checked,
            "passed": int(passed) if passed.is_integer() else passed,
            "pass_rate": passed / checked if checked else None,
            "interval": interval(passed, checked),
            "mean_score": math.fsum(scores) / len(scores) if scores else None,
            "rows": rows["jobs"],
            **{name: rows[name] for name in ("ok", "failed", "pending", "undecided")},
            **{name: rows[name] for name in ("input_tokens", "output_tokens", "cost_usd")},
            "duration_s": round(math.fsum(self.group.durations), 3),
            "latency_s": rows["latency_s"],
            "rules": rows["rules"],
        }


class _Flaky:
    """Jobs that both passed and did not, when asked and scored in the same way."""

    def __init__(self, is_across_runs: bool) -> None:
        self.ids: dict[Key, str] = {}
        self._outcomes: dict[int, bool] | None = {} if is_across_runs else None

    def add(self, key: Key, job_id: str, work: int, share: float) -> None:
        is_flaky = key in self.ids or 0 < share < 1
        if not is_flaky and self._outcomes is not None:
            is_flaky = self._outcomes.setdefault(hash((key, work)), share == 1) != (share == 1)
        if is_flaky:
            self.ids[key] = job_id


def compare(paths: Sequence[str | os.PathLike[str]]) -> Json:
    """What `batchrun compare --json` prints."""
    runs = runs_at(paths)
    pairing, flaky = Pairing(), _Flaky(is_across_runs=len(runs) > 1)
    firsts: dict[str | None, tuple[str, dict[Key, float]]] = {}
    groups: list[Json] = []
    for run, run_name in zip(runs, names_of(runs), strict=True):
        keys, (ids, sides) = pairing.keys_of(run), _read(run)
        for variant, side in sides:
            parts = (run_name if len(runs) > 1 or variant is None else None, variant)
            name = " ".join(filter(None, parts))
            # A variant is held against itself in an earlier run, or else against the first group.
            against, base = firsts.get(variant) or next(iter(firsts.values()), (None, {}))
            shares: dict[Key, float] = {}
            signs: Counter[int] = Counter()
            for job, share in side.shares():
                flaky.add(key := keys[ids[job]], ids[job], side.work[job], share)
                shares[key] = share
                if (then := base.get(key)) is not None:
                    signs[(share > then) - (share < then)] += 1
            if not firsts or len(runs) > 1:
                firsts.setdefault(variant, (name, shares))
            groups.append(
                {
                    "name": name,
                    "path": jsontext.repair_text(str(run.path)),
                    "variant": variant,
                    "state": run.state,
                    **side.figures(),
                    "against": against,
                    **(tested(signs) if groups else dict.fromkeys(tested(signs))),
                }
            )
    return {"groups": groups, "flaky": list(flaky.ids.values())}


def tested(signs: Counter[int]) -> Json:
    paired, wins, losses = signs.total(), signs[1], signs[-1]
    p_value = sign_test(wins, losses) if paired else None
    return {"paired": paired, "wins": wins, "losses": losses, "ties": signs[0], "p_value": p_value}


def _read(run: StoredRun) -> tuple[list[str], list[tuple[str | None, _Side]]]:
    """The run's jobs, and its variants in the order that they were given."""
    numbers: dict[str, int] = {}
    sides: dict[str | None, _Side] = defaultdict(_Side)
    for row in run.rows():
        sides[row.variant].add(numbers.setdefault(row.source_id, len(numbers)), row)
    in_order = sorted(sides.items(), key=lambda item: item[1].group.first_index)
    return list(numbers), in_order or [(None, _Side())]


def runs_at(paths: Sequence[str | os.PathLike[str]]) -> list[StoredRun]:
    if not paths:
        raise UsageError("There is nothing to compare. Name a run folder, or a folder of runs.")
    return [run for path in paths for run in runs_in(Path(path))]


def names_of(runs: Sequence[StoredRun]) -> list[str]:
    """As few of each path's last parts as tell the runs apart."""
    paths, depth = {run.path for run in runs}, 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [jsontext.repair_text(str(Path(*run.path.parts[-depth:]))) for run in runs]
