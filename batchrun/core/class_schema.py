"""The JSON Schema of a pydantic model or a dataclass."""

import dataclasses
import functools
import importlib
from typing import Any

import msgspec

from batchrun.core import jsontext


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
