"""A pipeline file's own keys: its source, and its stages. The rest are settings."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from batchrun.core.errors import UsageError
from batchrun.core.job import RULE_FIELDS
from batchrun.settings.declarations import EXPRESSIONS, JOB_FIELDS, Settings, Shapes, job_fields
from batchrun.settings.servers import void_under

STAGE_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,63}$"
# What a row has from a run, or from an operator.
OF_A_RUN = ("id", "output", "data", "passed", "score", "artifacts", "metadata", "patch")
OF_OPERATORS = ("item", "key", "rows")
_TAKEN = (*OF_A_RUN, *OF_OPERATORS, "row", "traces", "superseded", "workspaces", "unfinished")
_OF_THE_WHOLE = (
    *("out", "resume", "deadline", "budget_usd", "budget_tokens", "quiet", "shard", "config"),
    *("env_file", "forget", "trust", "retry_failed", "rerun", "only", "cancel", "shared"),
)
_OF_A_FILE = ("id_field", "sheet", "encoding", "columns")
_OF_THE_FIRST = (*EXPRESSIONS, "group_size", "keep_unmatched", "limit", "only", "rerun")
_OF_A_MODEL = ("model", "params", "think", "num_ctx")


class Stage(msgspec.Struct, frozen=True):
    name: str
    source: str | Path  # an earlier stage, or a file or folder
    values: Mapping[str, Any]

    def over(self, shared: Settings, is_first: bool) -> Settings:
        """Its own values win over those for all, as a line's do over a run's."""
        dropped = [] if is_first else list(_OF_THE_FIRST)
        dropped += _OF_A_FILE if isinstance(self.source, str) else ()
        if (model := self.values.get("model")) and shared.model:
            dropped += void_under(model, shared.model)
        usual = Settings()
        changes = {name: getattr(usual, name) for name in dropped} | dict(self.values)
        return msgspec.structs.replace(shared, **changes)


def as_before(settings: Settings, earlier: Mapping[str, Any]) -> Settings | None:
    """With what shaped the *earlier* run's jobs, where nothing else is given.

    None if they have a prompt of their own, and so make other jobs.
    """
    if (
        settings.template
        or settings.answer
        or {"template", "prompt", "messages"}
        & {
            *(settings.vary or ()),
            *(settings.fill or ()),
        }
    ):
        return None
    if settings.each or settings.group_by or settings.untrusted:
        return None
    usual, rules = Settings(), job_fields(shapes=Shapes.SCORE)
    skipped = (
        *_OF_A_MODEL,
        *(rules if any(getattr(settings, name) for name in RULE_FIELDS) else ()),
    )
    names = [name for name in (*JOB_FIELDS, "template", "judge_model") if name not in skipped]
    taken = {
        n: earlier[n] for n in names if n in earlier and getattr(settings, n) == getattr(usual, n)
    }
    fill = {
        k: v for k, v in (earlier.get("fill") or {}).items() if k.partition(".")[0] not in skipped
    }
    before = msgspec.convert(msgspec.to_builtins(taken), Settings)
    taken = {name: getattr(before, name) for name in taken}
    return msgspec.structs.replace(settings, **taken, fill=fill | (settings.fill or {}) or None)


def is_pipeline(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".toml"


def take_stages(
    table: dict[str, Any], path: Path, parse: Callable[[str, Any, str], Any]
) -> tuple[Stage, ...]:
    """Take them out of *table*. *parse* is given a setting's name, value and place."""
    source, tables = table.pop("source", None), table.pop("stage", None)
    if "stages" in table:
        raise UsageError(f"{path}: write [stage.NAME], and not [stages.NAME].")
    if not (isinstance(tables, dict) and tables):
        raise UsageError(f"{path} has no stages. Give each a table, as in [stage.answers].")
    stages: dict[str, Stage] = {}
    for name, keys in tables.items():
        where = f"{path}: stage.{name}"
        if not isinstance(keys, dict):
            raise UsageError(f"{where} is no table. Write [stage.NAME], and its settings below.")
        is_taken = name.lower() in (*_TAKEN, *map(str.lower, stages))
        if is_taken or not re.fullmatch(STAGE_NAME, name):
            why = "is taken" if is_taken else "must be ASCII letters, digits, _ and -"
            raise UsageError(f"{where}: that name {why}. Choose another.")
        source = keys.pop("source", source)
        values = {}
        for key, value in keys.items():
            if (setting := key.lower().replace("-", "_")) in _OF_THE_WHOLE:
                raise UsageError(f"{where}.{key} is for the whole run. Move it above the stages.")
            values[setting] = parse(setting, value, f"{where}.{key}")
        stages[name] = Stage(name, _source(source, stages, tables, path, where), values)
        source = name
    return tuple(stages.values())


def _source(
    source: Any, earlier: Mapping[str, Stage], every: Mapping[str, Any], path: Path, where: str
) -> str | Path:
    if not (source and isinstance(source, str)):
        raise UsageError(f'{where} has no source. Name a file or folder: source = "rows.csv".')
    if source in earlier:
        return source
    if (named := path.absolute().parent / Path(source).expanduser()).exists():
        return named
    if source in every:
        raise UsageError(f"{where}: its source, {source}, does not come before it. Move it up.")
    near = difflib.get_close_matches(source, earlier, n=1)
    fix = f"Did you mean {near[0]}?" if near else f"Paths are relative to {path.absolute().parent}."
    raise UsageError(f"{where}: its source, {source}, is no earlier stage, file or folder. {fix}")
