"""--each, --where, --unique and --group-by, over a stream of rows. What they hold is on disk."""

import hashlib
import itertools
import unicodedata
from collections import Counter
from collections.abc import Generator, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import ORIGIN, Origin
from batchrun.core.result import Status
from batchrun.inputs.jinja import Expression
from batchrun.inputs.lines import MAX_LINE_BYTES
from batchrun.inputs.readers.rows import Row
from batchrun.inputs.scratch import scratch_database
from batchrun.inputs.sources import Item
from batchrun.inputs.template import templates_in
from batchrun.settings.declarations import EXPRESSIONS
from batchrun.settings.sources import Config
from batchrun.store.manifest import Flow

MAX_ITEMS = 10_000
_MAX_KEY_CHARS = 200
Items = Iterable[Item]


class Operators:
    """Making one checks the settings, and raises UsageError."""

    def __init__(self, config: Config, is_of_a_run: bool) -> None:
        self._config, self._settings = config, (settings := config.settings)
        self.flow, source = Flow(), config.earlier.get("")
        self._source_stage = max(
            (n for n, path in config.earlier.items() if path == source), default=""
        )
        self.expressions = {
            name: Expression(source, config.where(name))
            for name in EXPRESSIONS
            if (source := getattr(settings, name))
        }
        self.templates = list(templates_in(settings))
        used = [template for *_, template in self.templates]
        used += [each.template for name, each in self.expressions.items() if name != "each"]
        self._needed = config.later_names.union(*(template.names for template in used))
        self.names = self._needed.union(*(e.template.names for e in self.expressions.values()))
        self._is_data = settings.rows_are_data and not config.repeats_its_source
        own = (*used, *(each.template for each in self.expressions.values()))
        self.needs_text = any("text" in template.required for template in own)
        for name in {"each", "group_by"} & self.expressions.keys() if not self._is_data else ():
            what = "{{ item }}" if name == "each" else "{{ key }} and {{ rows }}"
            raise UsageError(f"{config.where(name)} needs a template, which can use {what}.")
        if settings.group_size and not settings.group_by:
            raise UsageError(f"{config.where('group_size')} splits groups. Give group_by too.")
        is_one_to_one = not (settings.each or settings.group_by or settings.vary)
        if settings.keep_unmatched and not (
            is_of_a_run and settings.where and is_one_to_one and settings.samples == 1
        ):
            raise UsageError(
                f"{config.where('keep_unmatched')} takes where, and a run as the source. It does "
                "not go with each, group_by, samples or vary."
            )

    def rows(self, items: Items) -> Generator[Row, None, None]:
        steps = self._each, self._where, self._unique, self._group
        with scratch_database() as self._db:
            for name, step in zip(EXPRESSIONS, steps, strict=True):
                items = step(items, self.expressions[name]) if name in self.expressions else items
            yield from (self._row(item) for item in items if not item.is_missing)

    def _row(self, item: Item) -> Row:
        fields, kept = item.fields, None
        if item.line is not None and not self._is_data:  # the job as it was, for this run's model
            drops = ("model",) if self._settings.model else ()
            fields = {k: v for k, v in item.line.items() if k.strip().lower() not in drops}
            if stage := self._source_stage:
                fields[stage] = item.fields[stage]
        if item.row and item.keeps:
            kept = replace(item.row, metadata={}, scores=[], parents=[])
        task = None if item.row and self._is_data else item.task  # another job is no task
        marks = item.fault, item.is_forgiven, item.waits, item.warning, task, kept, item.position
        if self._settings.id_field.lower() == "id":
            written = (item.line or fields).get("id")  # which may be a number
            own = written if str(written) == item.id else item.id
            fields = {"id": own} | {k: v for k, v in fields.items() if k.lower() != "id"}
        line = jsontext.encode(fields | {ORIGIN: Origin(item.id, item.parents, *marks)})
        if len(line) > MAX_LINE_BYTES:
            fix = "Pass --group-size" if self._settings.group_by else "Split it with --each"
            fault = f"the row is over 32 MiB. {fix}."
            return self._row(Item(item.number, item.id, {}, fault=fault, is_forgiven=True))
        return Row(item.number, line)

    def _each(self, items: Items, expression: Expression) -> Items:
        # What the list is made of would be stored once for each element.
        bulk = {*expression.template.variables, "output", "data"} - self._needed | {"item"}
        bulk |= {self._source_stage.lower()} - self._needed
        for item in items:
            if item.is_missing or item.fault:
                item.fields.pop("item", None)
                yield item
                continue
            try:
                elements = expression.value(item.fields)
            except ValueError as exc:
                yield replace(item, fault=str(exc))
                continue
            fields = {k: v for k, v in item.fields.items() if k.lower() not in bulk}
            if fault := _why_no_list(elements):
                said = f"{self._config.where('each')} gives {fault}"
                is_forgiven = isinstance(elements, list) or bool(item.row)
                yield replace(item, fields=fields, fault=said, is_forgiven=is_forgiven)
                continue
            self.flow.filtered += not elements
            for number, element in enumerate(elements or (), 1):
                own = f"{item.id}/{number}"
                of_it = fields | {"id": own, "item": element}
                yield Item(item.number, own, of_it, (item.id,), item.position, warning=item.warning)

    def _where(self, items: Items, expression: Expression) -> Items:
        for item in items:
            has_failed = item.row and item.row.status is not Status.OK
            if has_failed or ((item.fault or item.is_missing) and not _can_tell(expression, item)):
                yield item
                continue
            try:
                holds = expression.holds(item.fields)
            except ValueError as exc:
                yield replace(item, fault=str(exc))
                continue
            if holds or self._settings.keep_unmatched:
                yield item if holds else replace(item, keeps=True)
            elif not item.is_missing:
                self.flow.filtered += 1

    def _unique(self, items: Items, expression: Expression) -> Items:
        self._db.execute("CREATE TABLE seen (digest PRIMARY KEY) WITHOUT ROWID")
        for item in items:
            if not (item.is_missing or item.fault or item.keeps):
                try:
                    text = unicodedata.normalize("NFC", _as_text(expression.value(item.fields)))
                except ValueError as exc:
                    yield replace(item, fault=str(exc))
                    continue
                digest = hashlib.blake2s(
                    " ".join(text.casefold().split()).encode(), digest_size=16
                ).digest()
                if not self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [digest]).rowcount:
                    self.flow.duplicates += 1
                    continue
            yield item

    def _group(self, items: Items, expression: Expression) -> Items:
        db, lacking = self._db, _Lacking()
        db.execute("CREATE TABLE groups (id PRIMARY KEY, number, key)")
        db.execute("CREATE TABLE members (id, parent, fields)")
        for item in items:
            key, name = None, None
            if not (item.is_missing or item.fault) or _can_tell(expression, item):
                try:
                    name = _id_for(key := expression.value(item.fields))
                    values = name, item.number, jsontext.encode(key)
                    db.execute("INSERT OR IGNORE INTO groups VALUES (?, ?, ?)", values)
                except ValueError as exc:
                    item.fault = item.fault or str(exc)
            lacking.add(name, item)
            if item.fault and not item.is_missing:
                yield replace(item, id=f"bad-row-{item.id}")
            elif not item.is_missing:
                parent = item.parents[0] if item.parents else item.id
                member = name, parent, jsontext.encode(item.fields | {"id": item.id})
                db.execute("INSERT INTO members VALUES (?, ?, ?)", member)
        db.execute("CREATE INDEX by_id ON members (id)")
        for name, number, key in db.execute("SELECT * FROM groups ORDER BY rowid"):
            fields = {"key": msgspec.json.decode(key)}
            if (column := (self._settings.group_by or "").strip()).isidentifier():
                fields[column] = fields["key"]
            group = lacking.mark(Item(number, name, fields), self._settings.max_failed)
            yield from self._parts(group)

    def _parts(self, group: Item) -> Items:
        query = "FROM members WHERE id = ?"
        [[count]] = self._db.execute(f"SELECT count(*) {query}", [group.id])
        members = self._db.execute(f"SELECT parent, fields {query} ORDER BY rowid", [group.id])
        size = self._settings.group_size or count or 1
        for number in range(-(-count // size) or group.waits):
            parents, rows, length = dict[str, None](), [], 0
            for parent, fields in itertools.islice(members, size):
                parents[parent] = None
                if length <= MAX_LINE_BYTES and not group.waits:
                    rows.append(msgspec.Raw(fields))
                    length += len(fields)
            own = f"{group.id}/{number + 1}" if count > size else group.id
            yield replace(
                group, id=own, fields=group.fields | {"rows": rows}, parents=tuple(parents)
            )


class _Lacking:
    """The rows that each group may be without. None stands for any group."""

    def __init__(self) -> None:
        self._counts = {kind: Counter[str | None]() for kind in ("barred", "tolerated", "own")}
        self._warnings: dict[str | None, str] = {}  # from earlier groups, and trials
        self._rows = 0

    def add(self, group: str | None, item: Item) -> None:
        self._rows += not item.is_missing
        if item.warning and (item.is_tolerated or not item.is_missing):
            self._warnings[group] = item.warning
        elif item.is_missing:
            self._counts["tolerated" if item.is_tolerated else "barred"][group] += 1
        if item.fault and not item.is_missing:
            self._counts["own"][group] += 1

    def mark(self, group: Item, max_failed: float) -> Item:
        barred, tolerated, own = (each[group.id] + each[None] for each in self._counts.values())
        if barred or (own and self._counts["own"].total() > max_failed * self._rows):
            fault = "The group may lack rows that failed or are pending at an earlier step."
            return replace(group, fault=fault, is_forgiven=True, waits=True)
        if tolerated or own:
            warning = f"The group may lack {tolerated + own:,} row(s) that failed earlier."
            return replace(group, warning=warning)
        return replace(group, warning=self._warnings.get(group.id) or self._warnings.get(None))


def _can_tell(expression: Expression, item: Item) -> bool:
    """Whether a row that has only some of its columns has all that matter."""
    names = expression.template.variables
    return bool(names) and names <= {name.lower() for name in item.fields}


def _why_no_list(value: Any) -> str | None:
    if value is not None and not isinstance(value, list):
        return f"no list, but {jsontext.shorten(jsontext.as_text(value), 60)}. Correct it."
    if len(value or ()) > MAX_ITEMS:
        return f"over {MAX_ITEMS:,} items. Make them larger, or split the row."
    return None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.encode(value, jsontext.SORTED).decode()


def _id_for(key: Any) -> str:
    text = unicodedata.normalize("NFC", _as_text(key)).strip() or "(blank)"
    if len(text) <= _MAX_KEY_CHARS:
        return text
    return f"{text[:_MAX_KEY_CHARS]}.{hashlib.sha256(text.encode()).hexdigest()[:16]}"
