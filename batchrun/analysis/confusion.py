"""Which label was given for which, by a rule that compares labels or by people."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from batchrun.analysis.statistics import kappa
from batchrun.core import jsontext
from batchrun.core.job import field_of
from batchrun.core.messages import Json
from batchrun.core.result import Result, Review, Verdict
from batchrun.settings.parsers import BOOLEANS, OPPOSITES

MAX_LABELS = 200
MAX_LABEL_CHARS = 100
MAX_TABLES = 50
NONE, OTHER, UNREAD = "(none)", "(other)", "(unread)"
ANOTHER = "(another)"  # than was given, and nobody has said which
_FEW_LABELS = 10
_MAX_STRAYS_KNOWN = 1000
_MAX_STRAYS_SHOWN = 5
_ON_LABELS = ("expect_exact", "expect_choice")


class Table(NamedTuple):
    rule: str
    field: str | None
    cells: Iterator[tuple[int, str, str]]  # a row's number, its expected label and its answer


class _Column:
    """A wrong answer may be any text, so it is kept as a hash until all labels are known."""

    def __init__(self) -> None:
        self._labels: dict[int, str] = {}
        self._strays: dict[int, str] = {}
        self._rows, self._expected, self._got = array("I"), array("q"), array("q")
        self._has_labels = True

    def add(self, at: int, expected: str | None, got: str, is_right: bool) -> None:
        if not self._has_labels or expected is None or len(expected) > MAX_LABEL_CHARS:
            self._has_labels = False
            return
        self._labels.setdefault(label := hash(_folded(expected)), expected)
        if got == expected:  # of a sheet's spellings, the one that answers have too
            self._labels[label] = got
        self._has_labels = len(self._labels) <= MAX_LABELS
        given = label if is_right else hash(_folded(got))
        self._rows.append(at)
        self._expected.append(label)
        self._got.append(given)
        if not is_right and len(self._strays) < _MAX_STRAYS_KNOWN and len(got) <= MAX_LABEL_CHARS:
            self._strays.setdefault(given, got)

    @property
    def is_of_labels(self) -> bool:
        """Whether the expected values are few, or recur."""
        return self._has_labels and len(self._labels) <= max(_FEW_LABELS, len(self._rows) / 2)

    def cells(self) -> Iterator[tuple[int, str, str]]:
        strays = self._strays.keys() - self._labels.keys()
        uses = Counter(filter(strays.__contains__, self._got))
        names = {got: self._strays[got] for got, _ in uses.most_common(_MAX_STRAYS_SHOWN)}
        names |= {hash(UNREAD): UNREAD} | self._labels
        for at, label, got in zip(self._rows, self._expected, self._got, strict=True):
            yield at, names[label], names.get(got, OTHER)


class Confusion:
    """A table for each rule on labels, each key of `expect_data`, and each that people reviewed."""

    def __init__(self) -> None:
        self._columns: dict[tuple[str, str | None], _Column] = {}

    def add(self, at: int, row: Result) -> None:
        for verdict in row.scores:
            self._add(at, verdict.name, _comparisons(verdict))
        if row.expected:  # no answer is a wrong answer
            for name, expected in row.expected.items():
                self._add(at, name, _comparisons(Verdict(name, False, 0, expected, unread=True)))
        if row.review:
            self._add(at, "review", _corrections(row, row.review))

    def _add(self, at: int, rule: str, comparisons: Iterator[tuple[Any, ...]]) -> None:
        for field, *comparison in comparisons:
            if (rule, field) not in self._columns and len(self._columns) < MAX_TABLES:
                self._columns[rule, field] = _Column()
            if column := self._columns.get((rule, field)):
                column.add(at, *comparison)

    def tables(self) -> list[Table]:
        return [
            Table(*key, each.cells()) for key, each in self._columns.items() if each.is_of_labels
        ]

    def measures(
        self, part_of: Callable[[int], tuple[Hashable, str | None]]
    ) -> dict[Any, list[Json]]:
        """Those of each slice. *part_of* gives a row's slice and variant."""
        found: dict[Any, list[Json]] = defaultdict(list)
        for rule, field, cells in self.tables():
            parts: dict[Any, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
            for at, expected, got in cells:
                parts[part_of(at)][expected][got] += 1
            for (group, variant), counts in parts.items():
                found[group].append(
                    {"rule": rule, "field": field, "variant": variant} | _measures(counts)
                )
        return found


def _measures(counts: Mapping[str, Counter[str]]) -> Json:
    """Over the expected labels. An answer that is none of them lowers only the recall."""
    given, labels = sum(counts.values(), Counter[str]()), {}
    for label in sorted(counts.keys() - {ANOTHER}):
        right, support = counts[label][label], counts[label].total()
        labels[label] = {
            "precision": right / given[label] if right else 0.0,
            "recall": right / support,
            "f1": 2 * right / (given[label] + support),
            "support": support,
        }
    return {
        "counts": {label: dict(counts[label].most_common()) for label in sorted(counts)},
        "labels": labels,
        "macro_f1": sum(each["f1"] for each in labels.values()) / max(1, len(labels)),
        "kappa": kappa({(a, b): n for a, own in counts.items() for b, n in own.items()}),
    }


def _corrections(row: Result, review: Review) -> Iterator[tuple[Any, ...]]:
    """An answer that is called wrong and not corrected should have had some other label."""
    mark, before = review.mark, review.data if isinstance(review.data, dict) else {}
    if (
        isinstance(row.data, dict)
        and (mark.data or mark.passed is not None)
        and not mark.only_changes
    ):
        for field, value in row.data.items():
            label = _label(value) if mark.data or mark.passed else ANOTHER
            got = _label(before[field]) or OTHER if field in before else UNREAD
            yield field, _label(value) and label, got, _folded(label or "") == _folded(got)


def _comparisons(verdict: Verdict) -> Iterator[tuple[Any, ...]]:
    """The field, what was expected (None if no label), the answer, and whether it is right."""
    if verdict.passed is None or verdict.expected is None:
        return
    if (rule := field_of(verdict.name)) in _ON_LABELS:
        got = UNREAD if verdict.unread else verdict.got or NONE
        yield None, verdict.expected, got, verdict.passed
    elif rule == "expect_data":
        try:
            wanted, given = jsontext.parse(verdict.expected), jsontext.parse(verdict.got or "{}")
        except ValueError:  # too long for a verdict, and so cut
            return
        for field, value in wanted.items():
            label, found = _label(value), _label(given.get(field))
            if isinstance(given.get(field), str) and not isinstance(value, str):
                found = jsontext.as_text(given[field])  # "3" is not 3
            elif isinstance(given.get(field), bool) and (word := _folded(label or "")) in BOOLEANS:
                found = label if BOOLEANS[word] is given[field] else OPPOSITES[word]  # as "yes"
            is_right = verdict.passed or (label == found and field in given)
            yield field, label, UNREAD if verdict.unread else found or OTHER, is_right


def _folded(label: str) -> str:
    return label.strip().casefold()


def _label(value: Any) -> str | None:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else None
    if isinstance(value, dict | list):
        return None
    return as_label(value)


def as_label(value: Any) -> str:
    return NONE if value is None else value if isinstance(value, str) else jsontext.as_text(value)
