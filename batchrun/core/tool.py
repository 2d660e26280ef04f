"""Tools: a typed function, described to a model by its signature and docstring."""

import inspect
import re
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from batchrun.core.errors import ToolError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

MARK, SCORER_MARK = "_batchrun_tool", "_batchrun_scorer"


def tool(function: F) -> F:
    """Make a tool of a typed function, sync or async. It runs outside the sandbox.

    The docstring describes it to the model, and an `Args:` section describes its arguments.
    A parameter named `workspace` receives the job's folder as a `pathlib.Path`.
    """
    setattr(function, MARK, True)
    return function


def scorer(function: F) -> F:
    """Make a scorer of `function(answer: str, row: dict)`. It runs outside the sandbox.

    It returns true or false, a number from 0 to 1 (1 passes), or either in a pair with a note.
    """
    setattr(function, SCORER_MARK, True)
    return function


class Tool:
    """A function with its schema. The parameter named *context* is hidden from the model."""

    def __init__(self, function: Function, context: str = "workspace") -> None:
        self.function = function
        self.name: str = function.__name__
        parameters = dict(inspect.signature(function).parameters)
        self.wants_context = parameters.pop(context, None) is not None
        hints = typing.get_type_hints(function, include_extras=True)
        self._arguments = msgspec.defstruct(
            self.name,
            [_field(parameter, hints) for parameter in parameters.values()],
            kw_only=True,
            forbid_unknown_fields=True,
        )
        description, notes = _read_docstring(inspect.getdoc(function) or "")
        _, definitions = msgspec.json.schema_components([self._arguments], ref_template="{name}")
        schema = _inline(definitions[self.name], definitions)
        for name, entry in schema["properties"].items():
            if name in notes:
                entry["description"] = notes[name]
        self.spec: dict[str, Any] = {
            "name": self.name,
            "description": description,
            "parameters": {key: schema[key] for key in ("type", "properties", "required")},
        }

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert a model's arguments to the declared types."""
        # Models write null for an argument that they mean to leave out.
        required = self.spec["parameters"]["required"]
        given = {k: v for k, v in arguments.items() if v is not None or k in required}
        try:
            return msgspec.structs.asdict(msgspec.convert(given, self._arguments, strict=False))
        except msgspec.ValidationError as exc:
            names = ", ".join(self.spec["parameters"]["properties"]) or "no arguments"
            raise ToolError(f"bad arguments: {exc}. {self.name} takes {names}.") from exc


def _field(parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"the parameter {parameter.name} cannot be passed by name")
    if parameter.name not in hints:
        raise TypeError(f"the parameter {parameter.name} has no type annotation")
    field = (parameter.name, hints[parameter.name])
    return field if parameter.default is parameter.empty else (*field, parameter.default)


def _read_docstring(doc: str) -> tuple[str, dict[str, str]]:
    description, _, rest = doc.partition("Args:\n")
    section = inspect.cleandoc("\n" + re.split(r"\n(?=\S)", rest)[0])
    entries = re.findall(r"^(\w+)(?: \(.*?\))?:(.*(?:\n +.*)*)", section, re.MULTILINE)
    return description.strip(), {name: " ".join(note.split()) for name, note in entries}


def _inline(node: Any, definitions: dict[str, Any]) -> Any:
    """Replace references by their targets, since Ollama drops them from a tool's schema."""
    if isinstance(node, list):
        return [_inline(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("$ref"), str):
        node = node | definitions[node["$ref"]]
    if node.get("type") == "array" and not node.get("items"):  # OpenAI and Gemini insist on them
        node = node | {"items": {"anyOf": node["prefixItems"]} if node.get("prefixItems") else {}}
    return {key: _inline(value, definitions) for key, value in node.items() if key != "$ref"}
