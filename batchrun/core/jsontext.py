"""JSON as people and models write it, made safe to store.

Whatever `repair` returns can be encoded as UTF-8 and as strict JSON.
"""

import json
import math
from typing import Any

import msgspec

MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"

_AS_GIVEN = msgspec.json.Encoder()
SORTED = msgspec.json.Encoder(order="sorted")


def encode(value: object, encoder: msgspec.json.Encoder = _AS_GIVEN) -> bytes:
    # Out of memory, this raises MemoryError, where msgspec's `encode` crashes the process.
    encoder.encode_into(value, encoded := bytearray())
    return bytes(encoded)


def as_text(value: object) -> str:
    return encode(value).decode()


def repair_text(text: str) -> str:
    """Join surrogate pairs that arrived apart, and replace lone ones with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def repair(value: Any, depth: int = 0) -> tuple[Any, bool]:
    """Return *value* with NaN as null and text repaired, and whether a character was lost."""
    if isinstance(value, str):
        text = repair_text(value)
        return text, text != value and text.count("\ufffd") > value.count("\ufffd")
    if isinstance(value, float) and not math.isfinite(value):
        return None, False
    if not isinstance(value, dict | list):
        return value, False
    if depth >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, list):
        pairs = [repair(item, depth + 1) for item in value]
        return [item for item, _ in pairs], any(lost for _, lost in pairs)
    keys, key_lost = repair(list(value), depth)
    items, item_lost = repair(list(value.values()), depth)
    return dict(zip(keys, items, strict=True)), key_lost or item_lost


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


_decode = json.JSONDecoder(parse_constant=_refuse_constant, strict=False).decode


def parse(text: str) -> Any:
    """Parse JSON that a model wrote, raw line breaks in strings included. Raises ValueError."""
    try:
        return repair(_decode(text))[0]
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def shorten(text: str, limit: int = 300) -> str:
    """One line of at most *limit* characters, for a message."""
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"
