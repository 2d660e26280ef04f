"""The pairs of answers that a judge chooses between, and what its choices come to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from batchrun.analysis.compare import tested
from batchrun.analysis.pairing import Key, Pairing
from batchrun.core.messages import Json, text_of
from batchrun.core.result import Reason, Result, Status
from batchrun.store.reader import StoredRun, decode_row, read_lines, row_at


class Pair(NamedTuple):
    id: str
    conversations: list[list[Json]]  # of each, up to its answer
    ours: str
    theirs: str  # that of the group that ours is held against


class Preferences:
    """For the groups of a comparison. A job wins if more of its samples do than lose."""

    def __init__(self, groups: list[Json]) -> None:
        self._groups = groups
        self._leads: list[dict[str, int]] = [defaultdict(int) for _ in groups]  # by job
        self._asked: dict[str, tuple[int, str]] = {}  # each pair's group and job

    def pairs(self) -> Iterator[Pair]:
        """Those that need a judge. A whole answer beats none, and equal answers tie."""
        pairing = Pairing()
        runs = {group["path"]: StoredRun(group["path"]) for group in self._groups}
        keys = {path: pairing.keys_of(run) for path, run in runs.items()}
        for number, group in enumerate(self._groups[1:], 1):
            base = next(each for each in self._groups if each["name"] == group["against"])
            run, other = runs[group["path"]], runs[base["path"]]
            with other.open_results() as file:
                places: dict[tuple[Key, int], int] = {
                    (keys[base["path"]][row.source_id], row.sample): offset
                    for offset, row in read_lines(file, decode_row)
                    if row.variant == base["variant"] and row.status is not Status.PENDING
                }
                for row in run.rows():
                    if row.variant != group["variant"] or row.status is Status.PENDING:
                        continue
                    if (at := places.get((keys[group["path"]][row.source_id], row.sample))) is None:
                        continue
                    ours, theirs = _answer(row), _answer(rival := row_at(file, at))
                    self._leads[number][row.source_id] += bool(ours) - bool(theirs)
                    if ours and theirs and ours != theirs:
                        self._asked[name := f"{number}:{row.id}"[:990]] = number, row.source_id
                        yield Pair(name, [_said(run, row), _said(other, rival)], ours, theirs)

    def count(self, choices: Iterable[tuple[str, int]]) -> None:
        """Put the judge's figures in the groups. A choice is a pair's id, and 1, 0 or -1."""
        for name, sign in choices:
            number, job = self._asked.pop(name)
            self._leads[number][job] += sign
        unjudged = set(self._asked.values())
        for number, group in enumerate(self._groups[1:], 1):
            leads = (n for job, n in self._leads[number].items() if (number, job) not in unjudged)
            group |= tested(Counter((n > 0) - (n < 0) for n in leads))
            group["unjudged"] = sum(at == number for at, _ in unjudged)


def _answer(row: Result) -> str:
    return (row.output or "").strip() if row.reason in (None, Reason.CHECK_ERROR) else ""


def _said(run: StoredRun, row: Result) -> list[Json]:
    """Without the system prompt, as for any judge."""
    turns: list[Json] = []
    last = ""
    for event in run.last_attempt(row.trace):
        if event["kind"] == "job":
            given = (each for each in event["messages"] if each["role"] in ("user", "assistant"))
            turns = [{"role": m["role"], "content": text_of(m.get("content"))} for m in given]
        elif event["kind"] == "response":
            last = event["text"]
        elif event["kind"] == "follow_up":
            turns.append({"role": "assistant", "content": last})
            turns.append({"role": "user", "content": event["text"]})
    return turns
