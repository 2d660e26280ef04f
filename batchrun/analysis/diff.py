"""What changed between two runs, by job id."""

from array import array

import msgspec

from batchrun import jsontext
from batchrun.analysis.statistics import percentile
from batchrun.messages import Json
from batchrun.result import Result, Status, Tally
from batchrun.store.reader import StoredRun, decode_row, read_lines, row_at

KINDS = ("regressions", "fixes", "changed", "new", "missing", "not_compared")
EXAMPLES = 10


class _Seen(msgspec.Struct, gc=False):
    """As much of an old row as a comparison needs."""

    offset: int
    status: Status
    passed: bool | None
    answer: int


class _Totals:
    def __init__(self) -> None:
        self._tally = Tally()
        self._durations = array("d")

    def add(self, row: Result) -> None:
        self._tally.add(row)
        if row.duration_s is not None and row.attempts and row.status is not Status.PENDING:
            self._durations.append(row.duration_s)

    def figures(self) -> dict[str, float | None]:
        ordered = sorted(self._durations)
        return {
            "cost_usd": self._tally.cost_usd,
            "tokens": self._tally.tokens,
            "latency_p50_s": percentile(ordered, 50),
            "latency_p95_s": percentile(ordered, 95),
        }


def compare(old: StoredRun, new: StoredRun) -> Json:
    """Ids under each of KINDS, details of the first few, and the change in the totals."""
    ids: dict[str, list[str]] = {kind: [] for kind in KINDS}
    examples: dict[str, list[Json]] = {kind: [] for kind in KINDS[:3]}
    before, after = _Totals(), _Totals()
    unchanged = 0
    with old.open_results() as file:
        seen = {}
        for offset, row in read_lines(file, decode_row):
            before.add(row)
            seen[row.id] = _Seen(offset, row.status, row.passed, _answer(row))
        for row in new.rows():
            after.add(row)
            earlier = seen.pop(row.id, None)
            if (kind := _change(earlier, row)) is None:
                unchanged += 1
                continue
            ids[kind].append(row.id)
            if earlier and kind in examples and len(examples[kind]) < EXAMPLES:
                was = row_at(file, earlier.offset)
                sides = {"old": _brief(was), "new": _brief(row)}
                examples[kind].append(
                    {"id": row.id, "edited": was.fingerprint != row.fingerprint, **sides}
                )
    ids["missing"] = list(seen)
    totals = {}
    for (name, then), now in zip(before.figures().items(), after.figures().values(), strict=True):
        change = None if then is None or now is None else round(now - then, 10)
        totals[name] = {"old": then, "new": now, "change": change}
    return {
        "old_run": {"path": jsontext.repair_text(str(old.path)), "state": old.state},
        "new_run": {"path": jsontext.repair_text(str(new.path)), "state": new.state},
        **ids,
        "unchanged": unchanged,
        **totals,
        "examples": examples,
    }


def _change(old: _Seen | None, new: Result) -> str | None:
    if old is None:
        return "new"
    if Status.PENDING in (old.status, new.status):
        return "not_compared"
    status, passed = (old.status, new.status), (old.passed, new.passed)
    if status == (Status.OK, Status.FAILED) or passed == (True, False):
        return "regressions"
    if status == (Status.FAILED, Status.OK) or passed == (False, True):
        return "fixes"
    return "changed" if new.status is Status.OK and old.answer != _answer(new) else None


def _answer(row: Result) -> int:
    """Structured answers are compared by value, whatever their spacing and order of keys."""
    return hash(row.output if row.data is None else msgspec.json.encode(row.data, order="sorted"))


def _brief(row: Result) -> Json:
    output = row.output and jsontext.shorten(row.output, 200)
    return {"status": row.status, "reason": row.reason, "passed": row.passed, "output": output}
