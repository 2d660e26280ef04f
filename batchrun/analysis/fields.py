"""The fields of a row by their dotted names, and what the answers' fields hold."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from batchrun.analysis.confusion import MAX_LABEL_CHARS, MAX_LABELS, NONE, as_label
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Result

MAX_FIELDS = 200
_FEW_NUMBERS = 12
_TO_GROUP_BY = ("passed", "status", "reason", "model", "variant", "output")


def spread(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """An object's fields, such as data.source.site. Any other value is its own."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from spread(item, f"{name}.{key}")
    else:
        yield name, value


def label_of(row: Result, field: str) -> str:
    """For --by. The input's own columns come before batchrun's."""
    value = _at(row.metadata, field.removeprefix("metadata."))
    if value is None and field.partition(".")[0] == "data":
        value = _at({"data": row.data}, field)
    elif field in _TO_GROUP_BY and field not in row.metadata:
        value = getattr(row, field)
    return as_label(value)[:200]


def check_groups(labels: Iterable[str], field: str | None) -> None:
    """Raises UsageError if the *labels* that `label_of` gave show that no row has *field*."""
    if list(labels) == [NONE]:
        raise UsageError(
            f"No row has {field!r}. Name a column of the input, or one such as data.team."
        )


def _at(value: Any, path: str) -> Any:
    if not isinstance(value, dict) or path in value:
        return value[path] if isinstance(value, dict) else None
    first, _, rest = path.partition(".")
    return _at(value.get(first), rest) if rest else None


class _Field:
    def __init__(self) -> None:
        self.rows = self.numbers = 0
        self.total = 0.0
        self.counts: Counter[str] | None = Counter()

    def add(self, value: Any) -> None:
        self.rows += 1
        if type(value) in (int, float) and abs(value) < 1e300:
            self.numbers += 1
            self.total += value
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            self.counts = None
        if self.counts is not None:
            labels = set(map(as_label, value)) if isinstance(value, list) else [as_label(value)]
            self.counts.update(labels)
            if len(self.counts) > MAX_LABELS or any(len(n) > MAX_LABEL_CHARS for n in labels):
                self.counts = None

    def figures(self) -> Json:
        counts = self.counts or Counter()
        most = _FEW_NUMBERS if self.numbers else max(_FEW_NUMBERS, counts.total() / 2)
        return {
            "rows": self.rows,
            "counts": dict(counts.most_common()) if 0 < len(counts) <= most else None,
            "mean": self.total / self.numbers if self.numbers else None,
        }


class Fields:
    """How often each label was given, and each number's mean. A list counts for all its labels."""

    def __init__(self) -> None:
        self._fields: dict[str, _Field] = {}

    def add(self, row: Result) -> None:
        for name, value in () if row.data is None else spread(row.data, "data"):
            if name not in self._fields and len(self._fields) < MAX_FIELDS:
                self._fields[name] = _Field()
            if field := self._fields.get(name):
                field.add(value)

    def figures(self) -> Json:
        return {name: field.figures() for name, field in self._fields.items()}
