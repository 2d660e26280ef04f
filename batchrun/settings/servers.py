"""The settings that describe a server: headers, and the user's own [endpoints].

A header's value is a secret, so no message here repeats one.
"""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from batchrun.core import modelname
from batchrun.settings import parsers as p

GIVEN_WITH_A_MODEL = frozenset(("base_url", "api_key_env", "header", "price"))
PROTOCOLS = {
    "openai-chat": "chat",
    "openai-responses": "responses",
    "anthropic": "anthropic",
    "ollama": "ollama",
}
VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#%&'*+.^_`|~-]+")
_SET_BY_HTTP = ("content-length", "transfer-encoding", "connection")
_RESERVED = ("local", "openai-chat", "openai-responses")


def headers(value: Any) -> dict[str, str]:
    """From a table, or from lines of `Name: value`."""
    if isinstance(value, Mapping):
        pairs = [[name, text] for name, text in value.items()]
    else:
        pairs = []
        for line in value if isinstance(value, list | tuple) else [value]:
            name, colon, text = str(line).partition(":")
            if not (colon and _HEADER_NAME.fullmatch(name.strip())):
                raise ValueError("must be written as 'Name: value'")
            pairs.append([name.strip(), text])
    for name, text in pairs:
        if not _HEADER_NAME.fullmatch(str(name)):
            raise ValueError("has a name that HTTP does not allow; use letters, digits and -")
        if name.lower() in _SET_BY_HTTP:
            raise ValueError(f"cannot set {name}, which batchrun sends itself; remove it")
        if isinstance(text, bool) or not isinstance(text, str | int):
            raise ValueError(f"must give text for {name}")
    return {name.lower(): str(text).strip() for name, text in pairs}


def _addresses(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    if not listed or not all(isinstance(url, str) and url.strip() for url in listed):
        raise ValueError('must be an address such as "http://gpu:8000/v1", or a list of them')
    return tuple(dict.fromkeys(url.strip() for url in listed))


def _variable_name(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z_]\w*", value)):
        raise ValueError("must be the name of a variable, such as LAB_KEY, and not the key itself")
    return value


_KEYS: Mapping[str, p.Parser] = {
    "protocol": p.one_of(*PROTOCOLS),
    "base_url": _addresses,
    "api_key_env": _variable_name,
    "headers": headers,
    "concurrency": p.whole(1),
    "rpm": p.positive,
    "tpm": p.positive,
    "price": p.price,
    "params": p.params,
}


def endpoints(value: Any) -> dict[str, dict[str, Any]]:
    """An error that starts with a dot continues the setting's name."""
    try:
        tables = p.mapping(value)
    except ValueError:
        raise ValueError("must hold a table for each name, as [endpoints.lab] does") from None
    if isinstance(value, Mapping):  # as JSON, a nan or an inf has become null
        for name, table in value.items():
            if isinstance(table, Mapping) and name in tables:
                tables[name] |= {k: v for k, v in table.items() if isinstance(v, float)}
    return {name.lower(): _row(name, table) for name, table in tables.items()}


def _row(name: str, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f".{name} must be a table; put its keys under [endpoints.NAME]")
    if not re.fullmatch(r"\w[\w.-]*", name) or name.lower() in _RESERVED:
        raise ValueError(f".{name} needs another name, of letters, digits, - and _")
    row = {}
    for written, item in table.items():
        if (key := written.lower().replace("-", "_")) not in _KEYS:
            near = difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.5)
            fix = f"Did you mean {near[0]}?" if near else f"It takes {', '.join(_KEYS)}"
            raise ValueError(f".{name}.{written} is not a key of an endpoint. {fix}")
        try:
            row[key] = _KEYS[key](item)
        except ValueError as exc:
            raise ValueError(f".{name}.{written} {exc}") from None
    return row


def public_url(url: str) -> str:
    scheme, separator, rest = url.partition("?")[0].rpartition("://")
    return scheme + separator + rest.rpartition("@")[2]


def is_public(header_value: str) -> bool:
    return VARIABLE.sub("", header_value).strip() in ("", "Bearer", "Basic")


def public_headers(given: Mapping[str, str]) -> dict[str, str]:
    """Each value as a variable: the one that it names, or else one for the user to set."""
    return {
        name: text if is_public(text) else "$" + re.sub(r"\W", "_", name).upper()
        for name, text in given.items()
    }


def public_endpoints(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: _public_row(row) for name, row in rows.items()}


def _public_row(row: Mapping[str, Any]) -> dict[str, Any]:
    shown = dict(row)
    if "headers" in row:
        shown["headers"] = public_headers(row["headers"])
    if "base_url" in row:
        shown["base_url"] = list(map(public_url, row["base_url"]))
    return shown


def void_under(model: str | None, given_with: str | None) -> Collection[str]:
    """Those of the settings that were given with one model which do not hold for *model*."""
    if model == given_with:
        return ()
    is_same_provider = (
        model and given_with and modelname.endpoint_of(model) == modelname.endpoint_of(given_with)
    )
    return ("price",) if is_same_provider else GIVEN_WITH_A_MODEL
