"""The flags that a run was given, which apply again when it is resumed, scored or opened.

They are kept as they were typed, so a file that one names is read afresh. No secret is kept.
"""

import contextlib
import hmac
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import Note, UsageError
from batchrun.core.job import RULE_FIELDS
from batchrun.core.slots import state_folder
from batchrun.settings import parsers, servers
from batchrun.settings.declarations import OPTIONS, Shapes, flag, job_fields

# They select, act or shape the output, and so belong to one invocation.
NOT_REMEMBERED = (
    *("limit", "only", "shard", "rerun", "retry_failed", "cancel", "quiet"),
    *("resume", "out", "forget", "trust"),
)
OF_RULES = job_fields(shapes=Shapes.SCORE)
_MAY_NAME_FILES = ("template", "schema", "fill", "vary")


class Given(NamedTuple):
    value: Any  # None if it held a password, and so must be given again
    folder: str  # which its paths are relative to
    model: str | None = None  # that it was given with


class Remembered(msgspec.Struct, frozen=True, kw_only=True):
    flags: dict[str, Given] = {}
    variables: dict[str, Given] = {}  # BATCHRUN_*, which only `resume` falls back on
    model: str | None = None
    run: str = ""  # where the run folder was, which shows how its project has moved
    found_config: str | None = None  # the batchrun.toml beside the jobs
    scorers: tuple[str, ...] = ()  # that were given as functions
    seal: str = ""  # shows that this user's batchrun wrote the rest

    def sealed(self, environ: Mapping[str, str]) -> "Remembered":
        """Without a place for the key, it stays unsealed."""
        with contextlib.suppress(OSError):
            return msgspec.structs.replace(self, seal=self._signature(_key(environ, True)))
        return self

    def is_own(self, environ: Mapping[str, str]) -> bool:
        with contextlib.suppress(OSError):
            return hmac.compare_digest(self.seal.encode(), self._signature(_key(environ)).encode())
        return False

    def moved(self, path: str, run: Path) -> str:
        """Where *path* is now, if it has moved together with the run."""
        if os.path.exists(path) or not self.run:
            return path
        there = os.path.normpath(run.resolve() / os.path.relpath(path, self.run))
        return there if os.path.exists(there) else path

    def _signature(self, key: bytes) -> str:
        content = jsontext.encode(msgspec.structs.replace(self, seal=""), jsontext.SORTED)
        return hmac.new(key, content, "sha256").hexdigest()


def _key(environ: Mapping[str, str], may_make: bool = False) -> bytes:
    path = state_folder(environ) / "key"
    if may_make and not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
            draft.write(os.urandom(32))
            with contextlib.suppress(FileExistsError):  # another run was first
                os.link(draft.name, path)
    return path.read_bytes()


def to_keep(given: Mapping[str, Any]) -> dict[str, Given]:
    """Of settings that are known to be valid."""
    folder = jsontext.repair_text(os.getcwd())
    return {
        name: Given(jsontext.repair(_public(name, value))[0], folder)
        for name, value in given.items()
        if value is not None and name not in NOT_REMEMBERED
    }


def _public(name: str, value: Any) -> Any:
    def as_data(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return "@" * (name in _MAY_NAME_FILES) + os.fspath(item)
        if isinstance(item, Mapping):
            return {str(key): as_data(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(as_data, item))
        return item if isinstance(item, str | int | float | None) else str(item)

    match name:
        case "env":
            return [entry.partition("=")[0] for entry in parsers.texts(value)]
        case "header":
            return servers.public_headers(servers.headers(value))
        case "base_url":
            return value if servers.public_url(value) == value else None
        case "endpoints":
            rows = servers.endpoints(value)
            urls = [url for row in rows.values() for url in row.get("base_url", ())]
            is_public = all(servers.public_url(url) == url for url in urls)
            return as_data(servers.public_endpoints(rows)) if is_public else None
        case "config":
            return os.path.abspath(os.path.expanduser(value))
        case "schema" if isinstance(value, type):
            return parsers.schema(value)
    return as_data(value)


def gives_rules(given: Mapping[str, Any]) -> bool:
    filled = parsers.pairs(given.get("fill") or {})
    names = [name for name, value in given.items() if value is not None]
    return any(_field_in(name) in RULE_FIELDS for name in (*names, *dict(filled)))


def _field_in(target: str) -> str:
    return target.strip().partition(".")[0].lower().replace("-", "_")


def without_rules(earlier: Mapping[str, Given]) -> dict[str, Given]:
    kept = {name: each for name, each in earlier.items() if name not in OF_RULES}
    if fill := kept.pop("fill", None):
        others = {k: v for k, v in parsers.pairs(fill.value) if _field_in(k) not in OF_RULES}
        kept |= {"fill": fill._replace(value=others)} if others else {}
    return kept


def for_model(earlier: Mapping[str, Given], model: str | None) -> dict[str, Given]:
    """Those that apply. A new provider's key must never go to the old one's address."""
    return {
        n: each for n, each in earlier.items() if n not in servers.void_under(model, each.model)
    }


def require_usable(earlier: Mapping[str, Given], run: Path, is_trusted: bool) -> None:
    if unknown := earlier.keys() - OPTIONS.keys():
        raise UsageError(f"{run} was given {flag(min(unknown))}. Upgrade batchrun, or --forget it.")
    if secret := [name for name, each in earlier.items() if each.value is None]:
        raise UsageError(
            f"{run} was given {_listed(secret)} with a login or a query, which is not kept. "
            f"Give it again, or pass --forget {secret[0]}."
        )
    reaching = [name for name, each in earlier.items() if _reaches_out(name, each.value)]
    if reaching and not is_trusted:
        shown = ", ".join(f"{flag(n)} {jsontext.shorten(str(earlier[n].value))}" for n in reaching)
        raise UsageError(
            f"{run} was not written by your batchrun, and has settings that reach beyond a job: "
            f"{shown}. Give them yourself, drop each with --forget NAME, or pass --trust."
        )


def _reaches_out(name: str, value: Any) -> bool:
    text = jsontext.as_text(value)
    if name == "schema":  # which names its file without an @
        names_a_file = isinstance(value, str) and not value.lstrip().startswith("{")
    else:
        names_a_file = "schema" in text.lower()
    names_a_file = names_a_file or "@" in text
    option = OPTIONS[name]
    return option.trusted or option.is_path or (name in _MAY_NAME_FILES and names_a_file)


def notice(names: Collection[str]) -> str:
    return Note(f"As given before: {_listed(names)}. --forget NAME drops one.")


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(flag, names))
