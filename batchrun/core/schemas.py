"""JSON Schemas: of a class, and without references."""

import dataclasses
import functools
import importlib
from typing import Any

import msgspec

from batchrun.core import jsontext

_MAX_REFERENCES = 2000
_UNREAD = ("$schema", "$id", "$defs", "definitions")


def schema_of(cls: type) -> dict[str, Any]:
    """Raises TypeError."""
    return dict(jsontext.parse(_schema_text(cls)))


@functools.lru_cache(maxsize=64)
def _schema_text(cls: type) -> str:
    is_pydantic = hasattr(cls, "__pydantic_core_schema__")
    if not (is_pydantic or dataclasses.is_dataclass(cls)):
        raise TypeError(f"{cls.__name__} is neither a pydantic 2 model nor a dataclass")
    try:
        if is_pydantic:
            schema = importlib.import_module("pydantic").TypeAdapter(cls).json_schema()
        else:
            schema = msgspec.json.schema(cls)
    except (TypeError, NameError, RuntimeError) as exc:
        raise TypeError(f"{cls.__name__} has no JSON form: {jsontext.shorten(str(exc))}") from exc
    if reference := schema.get("$ref"):  # servers want to find an object at the top
        definitions, name = schema["$defs"], reference.rpartition("/")[2]
        schema = definitions[name]
        if jsontext.as_text(reference) not in jsontext.as_text(definitions):
            del definitions[name]
        schema = schema | ({"$defs": definitions} if definitions else {})
    return jsontext.as_text(schema)


def without_references(schema: dict[str, Any], is_exact: bool = False) -> dict[str, Any]:
    """A tool's schema as every server takes it. Ollama drops references.

    One that leads nowhere, or back to itself, allows anything. If *is_exact*, it is a TypeError.
    """
    left = _MAX_REFERENCES

    def inline(node: Any, within: tuple[str, ...], holds_names: bool = False) -> Any:
        nonlocal left
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        if holds_names:
            return {name: inline(value, within) for name, value in node.items()}
        node = {key: value for key, value in node.items() if key not in _UNREAD}
        if isinstance(reference := node.pop("$ref", None), str):
            left, target = left - 1, _target(schema, reference)
            if target is None or reference in within or left < 0:
                if is_exact:
                    raise TypeError("each $ref must name an entry of $defs, and not lead to itself")
                target = {k: v for k, v in (target or {}).items() if k in ("type", "description")}
            return inline(target | node, (*within, reference))
        if isinstance(node.get("items"), list):  # a tuple, as draft 7 writes one
            node["prefixItems"], node["items"] = node["items"], None
            node.pop("additionalItems", None)
        # OpenAI and Gemini insist on an array's items.
        if (node.get("type") == "array" or "prefixItems" in node) and not node.get("items"):
            node["items"] = {"anyOf": node["prefixItems"]} if node.get("prefixItems") else {}
        return {key: inline(value, within, key == "properties") for key, value in node.items()}

    return dict(inline(schema, ()))


def _target(schema: dict[str, Any], reference: str) -> dict[str, Any] | None:
    node: Any = schema if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        step = step.replace("~1", "/").replace("~0", "~")
        node = node.get(step) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None
