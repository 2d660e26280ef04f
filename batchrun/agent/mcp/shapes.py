"""From MCP's shapes to a model's: a tool's schema, and a call's result."""

import contextlib
import json
from typing import Any

from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.core.pictures import Picture, picture_of

_MAX_REFERENCES = 2000
_MAX_PICTURES = 8
_UNREAD = ("$schema", "$id", "$defs", "definitions")


def parameters_of(schema: Json) -> Json:
    """A schema that vendors take: a plain object at the top, and no references, as Ollama needs.

    It may allow more than the original. The server has the last word.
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
            left -= 1
            target = _target(schema, reference)
            if reference in within or left < 0:
                target = {key: target[key] for key in ("type", "description") if key in target}
            return inline(target | node, (*within, reference))
        if node.get("type") == "array":
            node.setdefault("items", {})
        return {key: inline(value, within, key == "properties") for key, value in node.items()}

    root = inline(schema, ())
    properties: Json = {}
    for key in ("anyOf", "oneOf", "allOf"):
        for choice in root.get(key) or ():
            properties |= choice.get("properties", {}) if isinstance(choice, dict) else {}
    properties |= root.get("properties") or {}
    parameters = {
        "type": "object",
        "properties": properties,
        "required": root.get("required") or [],
    }
    return parameters | {key: root[key] for key in ("additionalProperties",) if key in root}


def _target(schema: Json, reference: str) -> Json:
    node: Any = schema if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        step = step.replace("~1", "/").replace("~0", "~")
        node = node.get(step) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def read_result(result: Json) -> tuple[str, tuple[Picture, ...]]:
    """Its text, which notes whatever is not text, and its pictures."""
    texts: list[str] = []
    pictures: list[Picture] = []
    for block in result.get("content", ()):
        match block:
            case {"text": str(text)} | {"resource": {"text": str(text)}}:
                texts.append(text)
            case {"type": "resource_link"}:
                texts.append(f"[{block['name']}: {block['uri']}]")
            case {"data": str(data)} | {"resource": {"blob": str(data)}}:
                kind = block.get("resource", block).get("mimeType") or "data"
                note = f"{jsontext.shorten(kind, 60)}, {len(data.rstrip('=')) * 3 // 4:,} bytes"
                has_room = kind.startswith("image/") and len(pictures) < _MAX_PICTURES
                if picture := has_room and picture_of(data):
                    pictures.append(picture)
                texts.append(f"[{note}]" if picture else f"[{note}, not shown]")
    structured = result.get("structuredContent")
    if structured is not None and not _is_told(structured, texts):
        texts.append(jsontext.as_text(structured))
    return "\n".join(texts), tuple(pictures)


def _is_told(data: Any, texts: list[str]) -> bool:
    """Most servers send structured content as text too, which the model need not read twice."""
    if texts and isinstance(data, dict) and list(data) == ["result"]:  # a wrapped plain value
        return True
    for text in texts:
        with contextlib.suppress(ValueError, RecursionError):
            if json.loads(text) == data:
                return True
    return isinstance(data, dict) and list(data.values()) == texts
