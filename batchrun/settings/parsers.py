"""Parsers of setting values, which arrive typed (JSON, TOML, Python) or as text (flags).

Each returns the value or raises ValueError with a phrase that follows the setting's name.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from batchrun.core import jsontext, modelname
from batchrun.core.schemas import schema_of

Parser = Callable[[Any], Any]

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
BOOLEANS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
OPPOSITES = dict(zip(_YES + _NO, _NO + _YES, strict=True))
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_OWNED_FIELDS = ("model", "messages", "input", "tools", "stream", "stream_options")
_YEAR_S = 365 * 86400


def _wrong(wanted: str, value: object) -> ValueError:
    return ValueError(f"must be {wanted}, not {jsontext.shorten(repr(value), 60)}")


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _wrong("text", value)
    return str(value)


def filled_text(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("is empty; give it a value or leave it out")
    return text(value)


def label(value: Any) -> str:
    return jsontext.as_text(value) if isinstance(value, bool) else filled_text(value)


def boolean(value: Any) -> bool:
    if (parsed := BOOLEANS.get(str(value).strip().lower())) is None:
        raise _wrong("true or false", value)
    return parsed


def _float(value: Any) -> float:
    """The number in *value*, or NaN, which fails every range check."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number(value: Any) -> float:
    if not 0 <= _float(value) < math.inf:
        raise _wrong("a number from 0 up, such as 0.7", value)
    return _float(value)


def positive(value: Any) -> float:
    if not 0 < _float(value) < math.inf:
        raise _wrong("a number above 0", value)
    return _float(value)


def whole(least: int) -> Parser:
    def parse(value: Any) -> int:
        if not (_float(value).is_integer() and least <= _float(value) <= 2**63):
            raise _wrong(f"a whole number from {least} up", value)
        try:
            return int(value)
        except ValueError:
            return int(_float(value))

    return parse


def rate(value: Any) -> float:
    is_percent = isinstance(value, str) and value.endswith("%")
    share = _float(value[:-1]) / 100 if is_percent else _float(value)
    if not 0 <= share <= 1:
        raise _wrong("a share from 0 to 1, such as 0.05 or 5%", value)
    return share


def duration(value: Any) -> float:
    seconds = _float(value)
    if isinstance(value, str) and re.fullmatch(r"([\d.]+ ?(ms|[smhd]) ?)+", value.strip().lower()):
        parts = re.findall(r"([\d.]+) ?([a-z]+)", value.lower())
        seconds = sum(_float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 < seconds <= _YEAR_S:
        raise _wrong("a time above 0 and within a year, such as 90, 90s, 10m or 2h", value)
    return seconds


def size(value: Any) -> int:
    match = re.fullmatch(r"([\d.]+) ?(?:([kmgt])i?)?b?", str(value).strip().lower())
    amount = _float(match[1]) * _BYTES.get(match[2], 1) if match else math.nan
    if not 1 <= amount < 2**62:
        raise _wrong("a size such as 4096, 16K, 500M or 2G", value)
    return int(amount)


def one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if str(value).lower() not in choices:
            raise _wrong("one of " + ", ".join(choices), value)
        return str(value).lower()

    return parse


def several(parse: Parser) -> Parser:
    """One value as it is, and more as a tuple, in which a blank one is None."""

    def parse_each(value: Any) -> Any:
        if len(values := each(value)) == 1 and values[0] is not None:
            return parse(values[0])
        return tuple(None if is_blank(item) else parse(item) for item in values)

    return parse_each


def criteria(value: Any) -> Any:
    """NAME=TEXT, several of them, or a table of the same."""
    if isinstance(value, Mapping):
        value = [f"{name}={text(said)}" for name, said in value.items()]
    return several(_criterion)(value)


def _criterion(value: Any) -> str:
    name, _, said = map(str.strip, text(value).partition("="))
    if not (re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) and said):
        raise _wrong("NAME=TEXT with a plain name, as in 'tone=It is polite.'", value)
    return f"{name}={said}"


def each(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def texts(value: Any) -> tuple[str, ...]:
    return tuple(map(filled_text, each(value)))


def hosts(value: Any) -> tuple[str, ...]:
    from batchrun_sandbox.hosts import Grant

    grants = []
    for entry in (part for listing in texts(value) for part in listing.split(",")):
        try:
            grants.append(grant := Grant.parse(entry))
        except ValueError:
            raise _wrong("a host such as example.org, *.example.org or lab:8080", entry) from None
        if grant.loopbacks and not grant.port:
            raise ValueError(f"needs a port with a loopback address, as in {grant}:8080")
    return tuple(dict.fromkeys(map(str, grants)))


def listed(value: Any) -> tuple[str, ...]:
    """Texts, which a table's cell can hold only as JSON."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        with contextlib.suppress(ValueError):
            value = jsontext.parse(value)
    return tuple(map(jsontext.repair_text, texts(value)))


def mapping(value: Any) -> dict[str, Any]:
    try:
        parsed = jsontext.parse(value if isinstance(value, str) else jsontext.as_text(value))
    except (TypeError, ValueError) as exc:
        raise _wrong(f"a JSON object ({exc})", value) from exc
    if not isinstance(parsed, dict):
        raise _wrong("a JSON object", value)
    return parsed


def schema(value: Any) -> dict[str, Any]:
    try:
        return schema_of(value) if isinstance(value, type) else mapping(value)
    except TypeError as exc:
        raise ValueError(f"cannot be made: {exc}") from exc


def pairs(value: Any) -> list[tuple[str, Any]]:
    """From a table, or from items of NAME=VALUE."""
    if isinstance(value, Mapping):
        return [(str(name), item) for name, item in value.items()]
    if wrong := [item for item in texts(value) if "=" not in item]:
        raise _wrong("written as NAME=VALUE", wrong[0])
    return [item.partition("=")[::2] for item in texts(value)]


def mapping_or_template(value: Any) -> dict[str, Any] | str:
    try:
        return mapping(value)
    except ValueError:
        if isinstance(value, str) and ("{{" in value or "{%" in value):
            return value
        raise


def answer_from(value: Any) -> str:
    if text(value).startswith("re:"):
        return "re:" + regex(value[3:])
    if text(value).lower() not in ("code", "boxed", "last_line"):
        raise _wrong("code, boxed, last_line or re:PATTERN", value)
    return text(value).lower()


def model(value: Any) -> str:
    return modelname.tidy(filled_text(value))


def tools(value: Any) -> tuple[str, ...]:
    names = [name.strip() for item in texts(value) for name in item.split(",")]
    return tuple(dict.fromkeys(name for name in names if name and name.lower() != "none"))


def think(value: Any) -> bool | str:
    word = str(value).strip().lower()
    if word not in _EFFORTS and word not in BOOLEANS:
        raise _wrong("true, false or one of " + ", ".join(_EFFORTS), value)
    return BOOLEANS.get(word, word)


def regex(value: Any) -> str:
    try:
        re.compile(filled_text(value))
    except (re.error, RecursionError, OverflowError) as exc:
        raise _wrong(f"a regular expression ({exc})", value) from exc
    return text(value)


def params(value: Any) -> dict[str, Any]:
    fields = mapping(value)
    if owned := [name for name in fields if name.lower() in _OWNED_FIELDS]:
        raise ValueError(f"cannot set {owned[0]!r}, which batchrun sends itself; remove it")
    return fields


def relative_path(value: Any) -> str:
    parts = [part for part in text(value).split("/") if part not in ("", ".")]
    if value.startswith("/") or ".." in parts or "\0" in value or not parts:
        raise _wrong("a relative path without '..', such as data/notes.txt", value)
    if any(len(part.encode()) > 255 for part in parts):
        raise _wrong("a path whose parts have at most 255 bytes", value)
    return "/".join(parts)


def globs(value: Any) -> tuple[str, ...]:
    return tuple(map(relative_path, texts(value)))


def choice_of_files(value: Any) -> tuple[str, ...]:
    """Globs, of which those that begin with ! take files out again."""
    written = () if value == "" else texts(value)
    if all(glob.startswith("!") for glob in written):
        raise _wrong('a glob that takes files in, as in "src" or ["**", "!tests"]', value)
    return tuple("!" * (g[0] == "!") + relative_path(g.removeprefix("!")) for g in written)


def files(value: Any) -> dict[str, str]:
    contents = {relative_path(name): content for name, content in mapping(value).items()}
    for name, content in contents.items():
        if not isinstance(content, str):
            raise _wrong(f"text for the file {name!r}", content)
        folder = name
        while folder := folder.rpartition("/")[0]:
            if folder in contents:
                raise ValueError(f"uses {folder!r} as both a file and a folder; rename one")
    return contents


def price(value: Any) -> tuple[float, ...]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    if len(parts) not in (2, 3):
        raise _wrong("dollars a million tokens as IN,OUT or IN,OUT,CACHED", value)
    return tuple(map(number, parts))


def shard(value: Any) -> tuple[int, int]:
    written = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", written.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise _wrong("I/N with I from 0 to N-1, such as 0/4", value)
    return int(match[1]), int(match[2])


def encoding(value: Any) -> str:
    try:
        "".encode(name := filled_text(value))
    except (LookupError, ValueError) as exc:
        raise ValueError("must be one that Python knows, such as cp1252 or shift_jis") from exc
    return name


def names(value: Any) -> tuple[str, ...]:
    found = tuple(
        name.strip() for name in (value.split(",") if isinstance(value, str) else texts(value))
    )
    if not all(found) or len(set(found)) < len(found):
        raise ValueError("must be different names, with commas between them")
    return found
