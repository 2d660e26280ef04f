"""A pipeline file's own keys: its source, and its stages. The rest are settings."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from batchrun.core import modelname
from batchrun.core.errors import UsageError
from batchrun.settings.declarations import EXPRESSIONS, Settings

STAGE_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,63}$"
# What a row has from a run, or from an operator.
OF_A_RUN = ("id", "output", "data", "passed", "score", "artifacts", "metadata", "patch")
OF_OPERATORS = ("item", "key", "rows")
_TAKEN = (*OF_A_RUN, *OF_OPERATORS, "row", "traces", "superseded", "workspaces", "unfinished")
_OF_THE_WHOLE = (
    *("out", "resume", "deadline", "budget_usd", "budget_tokens", "quiet", "shard", "config"),
    *("env_file", "forget", "trust", "retry_failed", "rerun", "only", "cancel", "shared"),
)
_OF_A_FILE = ("id_field", "sheet", "encoding", "columns", "limit")
_OF_THE_FIRST = (*EXPRESSIONS, "group_size", "keep_unmatched", "only", "rerun")
_OF_A_PROVIDER = ("base_url", "api_key_env", "header")


class Stage(msgspec.Struct, frozen=True):
    name: str
    source: str | Path  # an earlier stage, or a file or folder
    values: Mapping[str, Any]

    def over(self, shared: Settings, is_first: bool) -> Settings:
        """Its own values win over those for all, as a line's do over a run's."""
        dropped = [] if is_first else [*_OF_THE_FIRST, *_OF_A_FILE]
        if (model := self.values.get("model")) and shared.model and model != shared.model:
            is_same = modelname.endpoint_of(model) == modelname.endpoint_of(shared.model)
            dropped += ["price", *(() if is_same else _OF_A_PROVIDER)]
        usual = Settings()
        changes = {name: getattr(usual, name) for name in dropped} | dict(self.values)
        return msgspec.structs.replace(shared, **changes)


def is_pipeline(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".toml"


def take_stages(
    table: dict[str, Any], path: Path, parse: Callable[[str, Any, str], Any]
) -> tuple[Stage, ...]:
    """Take them out of *table*. *parse* is given a setting's name, value and place."""
    source, tables = table.pop("source", None), table.pop("stage", None)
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
