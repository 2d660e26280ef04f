"""Jinja as batchrun uses it: sandboxed, bounded in work and size, and reading rows as JSON data."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.settings import parsers

MAX_STEPS = 1_000_000
MAX_CHARS = 32 * 2**20
_MAX_BITS = 100_000
_DEFAULTS = ("default", "d")
_OF_TEXT = re.compile(
    "capitalize|center|e|escape|forceescape|format|indent|join|lower|replace|string|striptags"
    "|title|trim|truncate|upper|urlencode|wordcount|wordwrap"
)
_BREAKS = ("\n\n", "\n", ". ", "? ", "! ", "\u3002", "; ", ", ", " ")
_SPACE = re.compile(r"\s")
_TOO_LONG = "its text is over 32 MiB"


def as_text(value: Any) -> str:
    if value is None:  # as an empty cell of a sheet
        return ""
    return jsontext.as_text(value) if isinstance(value, dict | list | bool) else str(value)


def _without_nulls(value: Any) -> Any:
    """Python would spell them out."""
    if isinstance(value, list | Iterator):
        return ["" if item is None else item for item in value]
    return "" if value is None else value


def _plain(value: Any) -> Any:
    """JSON's form of what a filter may return."""
    if isinstance(value, jinja2.Undefined):
        str(value)  # raises, naming what is missing
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not data")


def _to_json(value: Any, indent: int | None = None) -> str:
    if indent is not None and not 0 <= indent <= 100:
        raise ValueError("the indent of tojson must be from 0 to 100")
    return json.dumps(value, ensure_ascii=False, indent=indent, sort_keys=True, default=_plain)


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    is_absent = value is None or isinstance(value, jinja2.Undefined)
    return default_value if is_absent or (boolean and not value) else value


def chunks(text: Any, size: int, overlap: int = 0) -> list[str]:
    """Pieces of at most *size* characters, cut at the strongest break in their second half."""
    if not 0 <= 2 * overlap <= size or size < 1:
        raise ValueError("chunks takes a size, and an overlap of at most half of that")
    text, pieces, start = as_text(text), [], 0
    while len(text) - start > size:
        low, end = start + size // 2 + 1, start + size
        found = (at + len(mark) for mark in _BREAKS if (at := text.rfind(mark, low, end)) >= 0)
        pieces.append(text[start : (end := next(found, end))])
        # The overlap begins with a whole word, where there are words.
        start = word.end() if (word := _SPACE.search(text, end - overlap, end)) else end - overlap
    return [piece for piece in map(str.strip, [*pieces, text[start:]]) if piece]


class _Bounded(ImmutableSandboxedEnvironment):
    """Jinja's sandbox limits one `range`, but not loops within loops, recursion or arithmetic."""

    intercepted_binops = frozenset(("*", "**"))
    steps = 0
    in_any_case = False  # whether keys need not match in case

    def __init__(self, keeps_last_newline: bool) -> None:
        super().__init__(
            undefined=jinja2.StrictUndefined,
            finalize=as_text,
            keep_trailing_newline=keeps_last_newline,
        )
        self.filters |= {
            "_counted": self._counted,
            "_without_nulls": _without_nulls,
            "_method": super().getattr,
            "regex_escape": lambda value: re.escape(as_text(value)),
            "tojson": _to_json,
            "chunks": chunks,
            **dict.fromkeys(_DEFAULTS, _default),
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A row's key comes before a method of the same name, such as `items`."""
        if not isinstance(obj, dict):
            return super().getattr(obj, attribute)
        if self.in_any_case and attribute not in obj:
            attribute = next((k for k in obj if k.lower() == attribute.lower()), attribute)
        return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, dict) and isinstance(argument, str):
            return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = (abs(left) // 2).bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_BITS:
                raise OverflowError("a number in it is too large")
        for items, times in ((left, right), (right, left)):
            if (
                isinstance(items, Sized)
                and isinstance(times, int)
                and len(items) * times > MAX_CHARS
            ):
                raise OverflowError(_TOO_LONG)
        return super().call_binop(context, operator, left, right)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise OverflowError(f"it takes over {MAX_STEPS:,} loop rounds and calls")


def _filtered(node: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


class Template:
    """One template. Raises TemplateSyntaxError when made, and anything at all when filled."""

    def __init__(self, source: str, keeps_last_newline: bool = False) -> None:
        self._environment = _Bounded(keeps_last_newline)
        self._tree = tree = self._environment.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "_counted")
        for joined in list(tree.find_all(nodes.Concat)):
            joined.nodes = [_filtered(node, "_without_nulls") for node in joined.nodes]
        for each in list(tree.find_all(nodes.Filter)):
            if _OF_TEXT.fullmatch(each.name) and each.node:
                each.node = _filtered(each.node, "_without_nulls")
                if each.name in ("format", "replace"):
                    each.args = [_filtered(node, "_without_nulls") for node in each.args]
        calls = list(tree.find_all(nodes.Call))
        # A function such as `range` must not stand in for a column that a row lacks.
        in_calls = {name.name for call in calls for name in call.find_all(nodes.Name)}
        for name in self._environment.globals.keys() - in_calls:
            del self._environment.globals[name]
        for call in calls:
            if isinstance(callee := call.node, nodes.Getattr):
                call.node = _filtered(callee.node, "_method", nodes.Const(callee.attr))
        self._parts: list[nodes.Expr] = []
        if len(tree.body) == 1 and isinstance(tree.body[0], nodes.Output):
            self._parts = tree.body[0].nodes
        self._compiled = self._compile(tree)
        self._is_simple = bool(self._parts) and all(
            isinstance(part, nodes.TemplateData | nodes.Name) for part in self._parts
        )
        self._names = {part.name for part in self._parts if isinstance(part, nodes.Name)}
        self.is_expression = len(self._parts) == 1 and not isinstance(
            self._parts[0], nodes.TemplateData
        )

    def text(self, row: Json) -> str:
        if not (self._is_simple and row.keys() >= self._names):
            return self._generate(self._compiled, _context(row))
        return _joined(
            as_text(row[part.name]) if isinstance(part, nodes.Name) else part.data  # type: ignore[attr-defined]
            for part in self._parts
        )

    def nulls(self, row: Json) -> list[str]:
        """The fields that it prints, and that are null in *row*."""
        return [name for name, part in self._printed.items() if _looked_up(part, row) is None]

    @functools.cached_property
    def _printed(self) -> dict[str, nodes.Node]:
        return {name: part for part in self._parts if (name := _name_of(part))}

    def has_only_blanks(self, row: Json) -> bool:
        """Whether it prints values from *row*, and each is blank or null."""
        printed = [part for part in self._parts if not isinstance(part, nodes.TemplateData)]
        return bool(printed) and all(parsers.is_blank(_looked_up(part, row)) for part in printed)

    def value(self, row: Json) -> Any:
        """What a template that is one expression gives, as JSON data. Otherwise its text."""
        if not self.is_expression:
            return self.text(row)
        if isinstance(part := self._parts[0], nodes.Name) and part.name in row:
            return row[part.name]
        return jsontext.parse(self._generate(self._as_json, _context(row)))

    def _compile(self, tree: nodes.Template) -> jinja2.Template:
        tree.set_environment(self._environment)
        compiled = self._environment.from_string(tree)
        # Jinja copies these for each row, and its own ChainMap takes longer than the filling.
        compiled.globals = dict(compiled.globals)
        return compiled

    @functools.cached_property
    def _as_json(self) -> jinja2.Template:
        self._environment.filters["_json"] = functools.partial(json.dumps, default=_plain)
        return self._compile(nodes.Template([nodes.Output([_filtered(self._parts[0], "_json")])]))

    def _generate(self, template: jinja2.Template, context: Json) -> str:
        self._environment.steps, self._environment.in_any_case = 0, False
        try:
            return _joined(template.generate(context))
        except jinja2.UndefinedError:
            # Only now, so that a name that has a default goes on getting it.
            self._environment.in_any_case = True
            return _joined(template.generate(context))

    def marking(self) -> Callable[[Json, Callable[[str], str]], str]:
        """A `text` that prints `mark(value)` for each value that does not end in `safe`."""
        self._environment.filters["_marked"] = jinja2.pass_context(
            lambda context, value: context[" mark"](as_text(value))
        )
        compiled = self._compile(_Marking().visit(self._tree))
        return lambda row, mark: self._generate(compiled, _context(row) | {" mark": mark})

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        """The columns that it reads, in lower case."""
        names = meta.find_undeclared_variables(self._tree) - {"row"}
        if not any(n.name == "row" and n.ctx != "load" for n in self._tree.find_all(nodes.Name)):
            names |= {key for outer, key in self._keys() if outer == "row"}
        return frozenset(name.lower() for name in names)

    @property
    def names(self) -> frozenset[str]:
        """Its variables, and all that may be a key of one."""
        texts = (node.value for node in self._tree.find_all(nodes.Const))
        keys = (*(key for _, key in self._keys()), *texts)
        return self.variables | {key.lower() for key in keys if isinstance(key, str)}

    @property
    def required(self) -> frozenset[str]:
        """Those of its variables that it has no way round."""
        return self.variables - self._guarded()

    @property
    def required_of_rows(self) -> frozenset[str]:
        """The same, of what it reads of each member as in `{% for row in rows %}`."""
        loops = (
            loop for loop in self._tree.find_all(nodes.For) if isinstance(loop.iter, nodes.Filter)
        )
        members = {
            getattr(loop.target, "name", "")
            for loop in loops
            if getattr(getattr(loop.iter, "node", None), "name", "") == "rows"
        }
        return (
            frozenset(key.lower() for outer, key in self._keys() if outer in members)
            - self._guarded()
        )

    def _guarded(self) -> set[str]:
        guards = (
            node
            for node in self._tree.find_all((nodes.Filter, nodes.Test))
            if getattr(node, "name", "") in (*_DEFAULTS, "defined", "undefined")
        )
        inside = (each for guard in guards for each in guard.find_all(nodes.Expr))
        return {
            str(getattr(n, field, "")).lower()
            for n in inside
            for field in ("name", "attr", "value")
        }

    def _keys(self) -> Iterator[tuple[str | None, str]]:
        for node in self._tree.find_all((nodes.Getattr, nodes.Getitem)):
            key = getattr(node, "attr", None) or getattr(getattr(node, "arg", None), "value", None)
            if isinstance(key, str):
                yield getattr(getattr(node, "node", None), "name", None), key

    @property
    def has_unmarked_values(self) -> bool:
        return any(node.name == "safe" for node in self._tree.find_all(nodes.Filter))


class _Marking(NodeTransformer):
    def visit_Output(self, output: nodes.Output) -> nodes.Output:
        output.nodes = [
            part
            if isinstance(part, nodes.TemplateData)
            or (isinstance(part, nodes.Filter) and part.name == "safe")
            else _filtered(part, "_marked")
            for part in output.nodes
        ]
        return output

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        # What these capture is a value itself, and is marked once it is printed.
        if isinstance(node, nodes.Macro | nodes.AssignBlock):
            return node
        if isinstance(node, nodes.FilterBlock | nodes.CallBlock):
            raise jinja2.TemplateSyntaxError(
                "a command cannot hold a filter or call block.", node.lineno
            )
        return super().generic_visit(node, *args, **kwargs)


class Expression:
    """That of an operator. Making one raises UsageError, and using it ValueError."""

    def __init__(self, source: str, where: str) -> None:
        self._where = where
        text = found[1] if (found := re.fullmatch(r"\s*\{\{(.*)\}\}\s*", source, re.S)) else source
        try:
            self.template = Template(f"{{{{ ({text}) }}}}")
            self._test = Template(f"{{{{ 1 if ({text}) else '' }}}}")
        except (jinja2.TemplateSyntaxError, RecursionError) as exc:
            example = "\"passed and team == 'a'\"" if where.endswith("where") else "data.name"
            raise UsageError(f"{where}: {str(exc).rstrip('.')}. Write it as in {example}.") from exc

    def value(self, row: Json) -> Any:
        try:
            return self.template.value(row)
        except Exception as exc:
            raise self._failure(exc, row, "Correct it") from exc

    def holds(self, row: Json) -> bool:
        try:
            return bool(self._test.text(row))
        except Exception as exc:
            if isinstance(exc, TypeError) and "NoneType" in str(exc):  # as in SQL
                return False
            fix = "Write (name | int) for a table's cell, and (name | default(0)) if rows lack it"
            raise self._failure(exc, row, fix) from exc

    def _failure(self, error: Exception, row: Json, fix: str) -> ValueError:
        said, known = jsontext.shorten(str(error)), jsontext.shorten(", ".join(row), 200)
        return ValueError(f"{self._where} failed: {said}. {fix}. The row has: {known}.")


def condition(source: str) -> Callable[[Json], bool]:
    """For a run's own rows. Both it and this raise UsageError."""
    test = Expression(source, "--where")

    def holds(row: Json) -> bool:
        try:
            return test.holds(row)
        except ValueError as exc:
            raise UsageError(f"Job {jsontext.shorten(str(row.get('id')), 60)}: {exc}") from exc

    return holds


def naming(source: str, where: str) -> Callable[[Json], str]:
    """A template for a run's own rows. Both it and this raise UsageError."""

    def name(row: Json) -> str:
        try:
            return Template(source).text(row)
        except Exception as exc:
            raise UsageError(f"{where} failed: {jsontext.shorten(str(exc))}. Correct it.") from exc

    return name


def _name_of(node: nodes.Node) -> str:
    match node:
        case nodes.Name():
            return node.name
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            return (outer := _name_of(node.node)) and f"{outer}.{key}".removeprefix("row.")
    return ""


def _looked_up(node: nodes.Node, row: Json) -> Any:
    """The value that *node* names, as in `gold` or `row['gold label']`. False if it names none."""
    if isinstance(node, nodes.Name):
        return row[node.name] if node.name in row else _context(row).get(node.name, False)
    if isinstance(node, nodes.Filter) and node.node and node.name not in _DEFAULTS:
        return None if parsers.is_blank(_looked_up(node.node, row)) else False
    if not isinstance(node, nodes.Getattr | nodes.Getitem):
        return False
    outer = _looked_up(node.node, row)
    if isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Const):
        return None if parsers.is_blank(_looked_up(node.arg, row)) else False  # 'ABCD'[gold]
    key = node.attr if isinstance(node, nodes.Getattr) else node.arg.as_const()
    if isinstance(outer, dict):
        return outer.get(key, False)
    return None if outer is None else False


def _context(row: Json) -> Json:
    """Names match as written, or in lower case."""
    return {"row": row} | {name.strip().lower(): value for name, value in row.items()} | row


def _joined(parts: Iterable[str]) -> str:
    chars, kept = 0, []
    for part in parts:
        if (chars := chars + len(part)) > MAX_CHARS:
            raise OverflowError(_TOO_LONG)
        kept.append(part)
    return "".join(kept)
