"""Tools: a typed function, described to a model by its signature and docstring."""

import functools
import inspect
import re
import typing
import zlib
from collections.abc import Callable
from typing import Any, TypeVar, overload

import msgspec

from batchrun.core.errors import ToolError
from batchrun.core.schemas import schema_of, without_references

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

MARK, SCORER_MARK = "_batchrun_tool", "_batchrun_scorer"
_DESCRIPTION, _SCHEMA = "_batchrun_description", "_batchrun_schema"


@overload
def tool(
    function: F,
    *,
    name: str | None = None,
    description: str | None = None,
    schema: dict[str, Any] | type | None = None,
) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    schema: dict[str, Any] | type | None = None,
) -> Callable[[F], F]: ...
def tool(
    function: Function | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    schema: dict[str, Any] | type | None = None,
) -> Function:
    """Make a tool of a typed function, sync or async. It runs outside the sandbox.

    The docstring describes it to the model, and an `Args:` section describes its arguments.
    A parameter named `workspace` receives the job's folder as a `pathlib.Path`.
    *name*, *description* and *schema* replace what the function says for itself. *schema* is a
    JSON Schema of the arguments, a pydantic model or a dataclass.
    """
    if function is None:
        return functools.partial(tool, name=name, description=description, schema=schema)
    if not (callable(function) and all(isinstance(s, str | None) for s in (name, description))):
        raise TypeError('Write @tool, or @tool(name="...", description="...", schema={...}).')
    if (name, description, schema) != (None, None, None):
        function = _copy_of(function)  # since one function may serve as several tools
        function.__name__ = function.__name__ if name is None else name
        if description is not None:
            setattr(function, _DESCRIPTION, description)
        if schema is not None:
            setattr(function, _SCHEMA, schema_of(schema) if isinstance(schema, type) else schema)
    setattr(function, MARK, True)
    return function


def _copy_of(function: Function) -> Function:
    def blocking(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **named)

    async def awaited(*arguments: Any, **named: Any) -> Any:
        return await function(*arguments, **named)

    return functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else blocking)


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
        self.given_schema: dict[str, Any] | None = getattr(function, _SCHEMA, None)
        description, notes = _read_docstring(inspect.getdoc(function) or "")
        if self.given_schema is None:
            schema = self._from_signature(parameters, notes)
        else:
            schema = _from_schema(self.given_schema, list(parameters.values()), context)
        self.spec: dict[str, Any] = {
            "name": self.name,
            "description": getattr(function, _DESCRIPTION, description),
            "parameters": schema,
        }

    def _from_signature(
        self, parameters: dict[str, inspect.Parameter], notes: dict[str, str]
    ) -> dict[str, Any]:
        hints = typing.get_type_hints(self.function, include_extras=True)
        self._arguments = msgspec.defstruct(
            self.name,
            [_field(parameter, hints) for parameter in parameters.values()],
            kw_only=True,
            forbid_unknown_fields=True,
        )
        _, definitions = msgspec.json.schema_components([self._arguments])
        schema = without_references(definitions[self.name] | {"$defs": definitions}, is_exact=True)
        for name, entry in schema["properties"].items():
            if name in notes:
                entry["description"] = notes[name]
        return {key: schema[key] for key in ("type", "properties", "required")}

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert a model's arguments to the declared types. `given_schema` is not applied here."""
        # Models write null for an argument that they mean to leave out.
        schema = self.spec["parameters"]
        required = schema["required"]
        given = {k: v for k, v in arguments.items() if v is not None or k in required}
        if self.given_schema is not None:
            # Or a model could set a parameter that the schema leaves out on purpose.
            is_open = schema.get("additionalProperties") or schema.get("patternProperties")
            if not is_open and (unknown := given.keys() - schema["properties"].keys()):
                raise self.refusal(f"there is no {min(unknown)[:60]!r}")
            return given
        try:
            return msgspec.structs.asdict(msgspec.convert(given, self._arguments, strict=False))
        except msgspec.ValidationError as exc:
            raise self.refusal(str(exc)) from exc

    def refusal(self, cause: str) -> ToolError:
        names = ", ".join(self.spec["parameters"]["properties"]) or "no arguments"
        return ToolError(f"bad arguments: {cause}. {self.name} takes {names}.")


def _from_schema(given: Any, parameters: list[inspect.Parameter], context: str) -> dict[str, Any]:
    if not isinstance(given, dict) or given.get("type") != "object":
        raise TypeError('its schema must have "type": "object"')
    schema: dict[str, Any] = {"properties": {}, "required": []} | given
    if context in schema["properties"]:
        raise TypeError(f"the name {context} is kept for the job's folder")
    try:
        inspect.Signature(parameters).bind(**schema["properties"])
    except TypeError as exc:
        raise TypeError(f"the function does not fit its schema ({exc})") from exc
    return without_references(schema, is_exact=True)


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


SEPARATOR = "__"
_MAX_CHARS, _MAX_SERVER_CHARS = 64, 30


def prefix_of(server: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9-]+", "_", server).strip("_")
    if not plain[:1].isalpha():  # Gemini refuses a leading digit
        plain = f"mcp{plain}"
    if len(plain) > _MAX_SERVER_CHARS:
        plain = _marked(plain, server, _MAX_SERVER_CHARS)
    return plain + SEPARATOR


def names_of(server: str, tools: list[str]) -> dict[str, str]:
    """The name of each of a server's *tools*, whatever order they are listed in."""
    prefix = prefix_of(server)
    names: dict[str, str] = {}
    taken = {prefix + tool for tool in tools}
    for tool in sorted(set(tools)):
        name = prefix + re.sub(r"[^A-Za-z0-9_-]", "_", tool)
        if len(name) > _MAX_CHARS or (name != prefix + tool and name in taken):
            name = _marked(name, tool, _MAX_CHARS)
        names[tool] = name
        taken.add(name)
    return names


def _marked(name: str, original: str, most: int) -> str:
    return f"{name[: most - 9]}-{zlib.crc32(original.encode(errors='replace')):08x}"
