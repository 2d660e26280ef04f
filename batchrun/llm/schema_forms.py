"""The form in which a server gets a schema. Answers are validated here whatever it is."""

import re
from typing import Any, NamedTuple

from batchrun.core.messages import Json
from batchrun.llm.request import Request

_MAX_DEPTH = 30
_LOCAL = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_RANGES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEPT = ("type", "enum", "const", "required", "title", "description", "pattern")
_SPARED = frozenset(
    {*_RANGES, "minItems", "maxItems", "uniqueItems", "minLength", "maxLength", "format"}
    | {"$schema", "$id", "$comment", "default", "examples", "deprecated", "readOnly", "writeOnly"}
)


class Subset(NamedTuple):
    bounds: tuple[str, ...]
    is_rigid: bool  # the root is an object, and no key is optional


OPENAI = Subset((*_RANGES, "minItems", "maxItems"), is_rigid=True)
ANTHROPIC = Subset((), is_rigid=False)


class Misfit(Exception):
    """Says what in the schema cannot be enforced."""


def fit(schema: Json, subset: Subset) -> Json:
    if subset.is_rigid and schema.get("type") != "object":
        raise Misfit("its root is not an object")
    try:
        return _fit(schema, subset, 0)
    except (AttributeError, TypeError) as exc:  # nothing has checked a request line's schema
        raise Misfit("it is not well formed") from exc


def _fit(node: Any, subset: Subset, depth: int) -> Json:
    if depth > _MAX_DEPTH:
        raise Misfit("it is nested too deeply")
    if not isinstance(node, dict):
        raise Misfit("a value has no type")
    fitted: Json = {}
    for key, value in node.items():
        if key in ("properties", "$defs", "definitions"):
            fitted[key] = {name: _fit(each, subset, depth + 1) for name, each in value.items()}
        elif key in ("anyOf", "oneOf") and "anyOf" not in fitted:
            fitted["anyOf"] = [_fit(each, subset, depth + 1) for each in value]
        elif key == "items":
            fitted[key] = _fit(value, subset, depth + 1)
        elif (
            key in _KEPT
            or key in subset.bounds
            or (key == "format" and value in _FORMATS)
            or (key == "$ref" and _LOCAL.fullmatch(value))
        ):
            fitted[key] = value
        elif key not in _SPARED and (key, value) != ("additionalProperties", False):
            raise Misfit(f"it uses {key[:40]}")
    return _closed(fitted, subset)


def _closed(node: Json, subset: Subset) -> Json:
    if "$ref" in node or "anyOf" in node:
        if len(node.keys() - {"title", "description", "$defs", "definitions"}) > 1:
            raise Misfit("it has rules beside a $ref or a choice")
        return {"$ref": node["$ref"]} if "$ref" in node and subset.is_rigid else node
    if "type" not in node:
        if not all(isinstance(each, str) for each in node.get("enum", [node.get("const")])):
            raise Misfit("a value has no type")
        node["type"] = "string"
    kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
    if "array" in kinds and "items" not in node:
        raise Misfit("an array's items have no type")
    if "object" in kinds:
        named, required = set(node.get("properties", ())), set(node.get("required", ()))
        if not named or required - named:
            raise Misfit("an object does not name its keys")
        if subset.is_rigid and named - required:
            raise Misfit(f"{min(named - required)[:40]} is optional")
        node["additionalProperties"] = False
    return node


class SchemaForm(NamedTuple):
    schema: Json | None = None  # None, if nothing is sent
    is_strict: bool = False
    is_json_object: bool = False
    shortfall: str = ""  # why the server does not enforce it


_NONE = SchemaForm()


def schema_form(request: Request) -> SchemaForm:
    conversation, terms = request.conversation, request.terms
    schema, style = conversation.schema, request.profile.schemas
    if schema is None:
        return _NONE
    if conversation.tools and not (conversation.answer_now or request.profile.schema_with_tools):
        return SchemaForm(shortfall="here it would keep the model from calling tools")
    refused = SchemaForm(shortfall="the server refuses it")
    if request.schema_refusals > 1:
        return refused
    protocol = request.endpoint.protocol(request.query)
    if protocol == "chat" and (style == "json_object" or terms.only_json_object):
        shortfall = "the server takes no schema"
        if schema.get("type") != "object" or request.schema_refusals:
            return SchemaForm(shortfall=shortfall)
        return SchemaForm(schema, is_json_object=True, shortfall=f"{shortfall}, only JSON mode")
    if protocol != "anthropic" and style != "strict":
        return refused if request.schema_refusals else SchemaForm(schema)
    # Messages has only the strict form.
    subset, loose = (ANTHROPIC, None) if protocol == "anthropic" else (OPENAI, schema)
    try:
        fitted = fit(schema, subset)
    except Misfit as exc:
        return refused if request.schema_refusals else SchemaForm(loose, shortfall=str(exc))
    return refused._replace(schema=loose) if request.schema_refusals else SchemaForm(fitted, True)


def offered_tools(request: Request, form: SchemaForm) -> list[Json]:
    is_given_up = form.schema is not None and not request.profile.schema_with_tools
    return [] if is_given_up else list(request.conversation.tools)
