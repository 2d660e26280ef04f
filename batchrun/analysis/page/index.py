"""The few numbers for each row that the page's figures need, and the verdict at its head."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from batchrun.analysis import lineage, wording
from batchrun.analysis.causes import Causes, telling_line
from batchrun.analysis.compare import names_of
from batchrun.analysis.confusion import Confusion, Table
from batchrun.analysis.page.files import patch_size
from batchrun.analysis.pairing import Key, Pairing
from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.core.result import Reason, Result, Status, Verdict
from batchrun.store.reader import StoredRun

# What needs attention comes first. The script has the same list.
OUTCOMES = ("failed", "undecided", "did not pass", "pending", "passed at a limit", "passed", "ok")
_COLUMNS = ("id", "job", "group", "outcome", "cause", "verdict", "rules")
_MEASURES = ("cost_usd", "tokens", "duration_s", "ended")


def outcome_of(row: Result) -> str:
    if row.status is Status.OK:
        return {True: "passed", False: "did not pass", None: "ok"}[row.passed]
    if row.passed:  # under check_always
        return "passed at a limit"
    return "undecided" if row.reason == Reason.CHECK_ERROR else row.status.value


def _pattern(verdict: Verdict) -> tuple[object, ...]:
    rating = verdict.score if verdict.passed is None else None
    return verdict.name, verdict.passed, verdict.unread, rating


class Index:
    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._runs, self._names = runs, names_of(runs)
        self._states = [run.state for run in runs]
        self._starts = [datetime.fromisoformat(run.manifest.times.started_at) for run in runs]
        pairing = Pairing()
        self._keys = [pairing.keys_of(run) for run in runs]
        self._columns: dict[str, list[Any]] = {name: [] for name in (*_COLUMNS, *_MEASURES)}
        self._jobs: dict[Key, int] = {}
        self._groups: dict[tuple[int, str | None], int] = {}
        self._first_index: dict[int, int] = {}
        self._rules: dict[tuple[object, ...], int] = {}
        self._causes, self._warnings = Causes(), Causes()
        self._warned: dict[int, list[int]] = defaultdict(list)
        self._patches: list[tuple[int, ...]] = []
        self._scored: Counter[int] = Counter()
        self._counts: dict[int, Counter[str]] = defaultdict(Counter)
        self._models: dict[str | None, None] = {}
        self._verdicts: dict[int, bool | None] = {}
        self._flaky: set[int] = set()
        self._reused: list[int] = []
        self._places: dict[tuple[str, str], int] = {}
        self._links: list[tuple[int, int]] = []
        self._confusion = Confusion()

    def link(self, stage: StoredRun, row: Result) -> None:
        """Before a row of a pipeline is added."""
        at, source = (
            len(self._columns["id"]),
            stage.manifest.earlier.get("", "").removeprefix("../"),
        )
        self._places[stage.path.name, row.id] = at
        known = (self._places.get((source, parent)) for parent in row.parents)
        self._links += [(parent, at) for parent in known if parent is not None]

    def add(self, run: int, part: StoredRun, row: Result) -> None:
        key = self._keys[run][row.source_id] if len(self._runs) > 1 else row.source_id
        job = self._jobs.setdefault(key, len(self._jobs))
        group = self._groups.setdefault((run, row.variant), len(self._groups))
        self._first_index[group] = min(row.index, self._first_index.get(group, row.index))
        self._counts[run][outcome := outcome_of(row)] += 1
        self._models[row.model] = None
        if row.passed is not None:
            self._scored[run] += 1
            # Among its samples, or from run to run while the job stayed the same.
            for alike in ((job, group), (job, row.variant, row.fingerprint)):
                if self._verdicts.setdefault(hash(alike), row.passed) != row.passed:
                    self._flaky.add(job)
        self._confusion.add(at := len(self._columns["id"]), row)
        if row.reused_from or row.warnings or row.artifacts:
            self._note_rare(part, row, at)
        has_ended = outcome != "pending"
        rules = tuple(map(_pattern, row.scores)) if has_ended else ()
        duration = row.duration_s if has_ended and row.attempts else None
        ended = None
        if duration is not None and row.started_at:
            began = datetime.fromisoformat(row.started_at) - self._starts[run]
            ended = round(began.total_seconds() + duration, 3)
        is_counted = row.input_tokens is not None or row.output_tokens is not None
        values = (
            row.id,
            job,
            group,
            OUTCOMES.index(outcome),
            self._cause(row, outcome),
            -1 if row.passed is None else int(row.passed),
            self._rules.setdefault(rules, len(self._rules)),
            row.cost_usd,
            (row.input_tokens or 0) + (row.output_tokens or 0) if is_counted else None,
            duration,
            ended,
        )
        for column, value in zip(self._columns.values(), values, strict=True):
            column.append(value)

    def _note_rare(self, run: StoredRun, row: Result, at: int) -> None:
        """What only some rows have is listed by row, and is no column."""
        if row.reused_from:
            self._reused.append(at)
        for number in {self._warnings.add(None, text, row.id).number for text in row.warnings}:
            self._warned[number].append(at)
        if size := patch_size(run, row):
            self._patches.append((at, *size))

    def _cause(self, row: Result, outcome: str) -> int:
        if outcome in ("failed", "undecided"):
            return self._causes.add(row.reason, row.error or "", row.id).number
        if outcome != "did not pass":
            return -1
        if row.review and row.review.passed is not False:
            return self._causes.add("review", "", row.id).number
        missed = {verdict.name: verdict for verdict in row.scores if verdict.passed is False}
        text = "unread" if any(verdict.unread for verdict in missed.values()) else ""
        if check := missed.get("check"):
            got = check.got or ""
            text = got if got.startswith("stopped") else telling_line(check.note or "")
        # The names are the reason, where a digit does not make two rules one.
        return self._causes.add(", ".join(missed) or "expect or check", text, row.id).number

    def _without_row(self, run: int) -> int:
        return max(
            0, sum(part.manifest.jobs for part in self._runs[run].parts) - self._counts[run].total()
        )

    def finish(self) -> Json:
        # A live run's rows are in any order, and its variants are to stand as they were given.
        groups = sorted(self._groups.items(), key=lambda g: (g[0][0], self._first_index[g[1]]))
        places = {number: place for place, (_, number) in enumerate(groups)}
        self._columns["group"] = [places[number] for number in self._columns["group"]]
        return {
            **self._columns,
            "jobs": len(self._jobs),
            "reused": self._reused,
            "links": self._links,
            "patches": self._patches,
            "warnings": [
                {"text": warning.text, "rows": self._warned[warning.number]}
                for warning in self._warnings.found.values()
            ],
            "flaky": sorted(self._flaky),
            "groups": [{"run": run, "variant": variant} for (run, variant), _ in groups],
            "runs": [
                {
                    "name": name,
                    "id": self._runs[run].manifest.run_id,
                    "path": jsontext.repair_text(str(self._runs[run].path)),
                    "state": self._states[run],
                    "without_row": self._without_row(run),
                }
                for run, name in enumerate(self._names)
            ],
            "causes": [{"reason": c.reason, "text": c.text} for c in self._causes.found.values()],
            "patterns": list(self._rules),
            "labels": list(map(self._labels, self._confusion.tables())),
        }

    def _labels(self, table: Table) -> Json:
        pairs: dict[tuple[str, str], int] = {}
        codes = [-1] * len(self._columns["id"])
        for at, expected, got in table.cells:
            codes[at] = pairs.setdefault((expected, got), len(pairs))
        name = ", ".join(filter(None, (table.rule, table.field)))
        return {"name": name, "pairs": list(pairs), "codes": codes}

    def heading(self) -> Json:
        """What is said without the script. Of several runs, the verdict is on the last."""
        last, is_alone = len(self._runs) - 1, len(self._runs) == 1
        manifest = self._runs[last].manifest
        counts = self._counts[last] + Counter(pending=self._without_row(last))
        times, models = manifest.times, list(filter(None, self._models))
        facts = [
            None if is_alone else f"{len(self._runs)} runs; the last is {self._names[last]}",
            f"{times.started_at[:16].replace('T', ' ')} UTC",
            f"ran {wording.seconds(times.duration_s)}" if times.finished_at else None,
            ", ".join(models[:4]) + ", …" * (len(models) > 4),
            f"run {manifest.run_id}" if is_alone else None,
        ]
        worst = next((outcome for outcome in OUTCOMES if counts[outcome]), "pending")
        return {
            "name": manifest.source,
            "verdict": ("" if is_alone else "Last run: ") + _verdict(counts, self._scored[last]),
            "tone": worst.replace(" ", "-"),
            "facts": list(filter(None, facts)),
            "funnel": lineage.table(lineage.funnel(self._runs[last])) if is_alone else [],
            "notices": _notices(self._runs[last], self._states[last]),
        }


def _verdict(counts: Counter[str], scored: int) -> str:
    if not (total := counts.total()):
        return "No job has ended"
    good = "passed" if scored else "ok"
    at_a_limit = counts["passed at a limit"]
    # A fraction reads as the pass rate, so it is given only where it is that.
    of_all = f" of {total:,}" if scored in (0, total) else ""
    lead = f"{counts[good] + at_a_limit:,}{of_all} {good}"
    lead += f" ({at_a_limit:,} at a limit)" if at_a_limit else ""
    others = (o for o in OUTCOMES if counts[o] and not o.startswith(good))
    return ", ".join([lead, *(f"{counts[o]:,} {'not scored' if o == 'ok' else o}" for o in others)])


def _notices(run: StoredRun, state: str) -> list[str]:
    said = {
        "running": "The run was still going when this page was made.",
        "killed": "The run was killed before it ended. Continue it with --resume.",
        "stopped": f"The run stopped early ({run.manifest.stop_reason}). "
        + (run.manifest.stop_message or "Continue it with --resume."),
    }
    return [
        *filter(None, [said.get(state)]),
        *(text for part in run.parts for text in part.manifest.warnings),
    ]
