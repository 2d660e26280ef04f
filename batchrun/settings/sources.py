"""Resolving settings: the caller's value wins, then the variable, then the config file."""

import difflib
import io
import os
import tomllib
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import RULE_FIELDS
from batchrun.settings import assignments
from batchrun.settings.declarations import OPTIONS, Section, Settings, flag, variable
from batchrun.settings.remembered import Given, Remembered
from batchrun.settings.stages import Stage, is_pipeline, take_stages

CONFIG_NAME = "batchrun.toml"
_WITH_COMMAS = ("header", "fill", "vary", "follow_ups", "must_pass")


class Config(msgspec.Struct, frozen=True):
    settings: Settings
    environ: Mapping[str, str]  # with the env file's variables added
    base: Path  # the folder that `inputs` are relative to
    secret_files: tuple[Path, ...]  # never allowed as inputs
    warnings: tuple[str, ...] = ()
    origins: Mapping[str, str] = {}  # of the settings that no flag gave
    remembered: Remembered | None = None  # for the run folder
    gives_rules: bool = False  # by a flag of this very invocation
    stages: tuple[Stage, ...] = ()  # of a pipeline, for which the settings are those for all
    stage: str | None = None  # which of them this is, or else which one the selection is for
    earlier: Mapping[str, Path] = {}  # the runs that its rows come through, as in a manifest
    repeats_its_source: bool = False  # a run, whose jobs it asks as they were
    source_folders: tuple[Path, ...] = ()  # whose files its rows may name
    given: frozenset[str] = frozenset()  # by the user, though perhaps with the default's value
    later_names: frozenset[str] = frozenset()  # that the templates of later stages use
    commits_of: Path | None = None  # the run whose commits its repositories stay on

    @property
    def tmpdir(self) -> str:
        return self.environ.get("TMPDIR") or "/tmp"

    def where(self, name: str) -> str:
        """How the user wrote a setting, for a message about it."""
        return self.origins.get(name, flag(name))


def resolve(
    given: Mapping[str, Any],
    environ: Mapping[str, str],
    jobs: Path | None,
    earlier_flags: Mapping[str, Given] | None = None,
    earlier_variables: Mapping[str, Given] | None = None,
    earlier_files: Mapping[str, Any] | None = None,
) -> Config:
    """Combine every source of settings. A `batchrun.toml` is looked for only beside *jobs*."""
    base = jobs.absolute().parent if jobs else Path.cwd()
    fallbacks = _recalled(earlier_variables)
    flags = _recalled(earlier_flags) | {
        name: _parse(name, value, flag(name)) for name, value in given.items() if value is not None
    }
    # The env file comes first, since it has a say in which config file is read.
    env_file = (fallbacks | _from_variables(environ) | flags).get("env_file")
    environ = _with_env_file(environ, env_file)
    values = fallbacks | _from_variables(environ) | flags
    warnings = []

    found = "config" not in values
    path = base / CONFIG_NAME if found else Path(values["config"]).expanduser()
    from_file = dict(earlier_files or {})
    if not found or (jobs and path.exists()):
        if found and values.get("untrusted"):
            warnings.append(f"--untrusted ignores {path}. Name it with --config if it is yours.")
        else:
            from_file = _from_table(_table(path), path, found)
    origins = {name: f"{path}: {name}" for name in from_file}
    stages: tuple[Stage, ...] = ()
    if jobs and is_pipeline(jobs):
        stages = take_stages(table := _table(jobs), jobs, partial(_parse, folder=base))
        from_file |= (for_all := _from_table(table, jobs, False))
        origins |= {name: f"{jobs}: {name}" for name in for_all}
    if not env_file:
        environ = _with_env_file(environ, env_file := from_file.get("env_file"))
    values = from_file | fallbacks | _from_variables(environ) | flags

    secret_files = [
        Path(file).resolve() for file in (path, env_file, *values.get("mcp", ())) if file
    ]
    for stage in stages:
        secret_files += [
            Path(file).resolve() for file in (jobs, *stage.values.get("mcp", ())) if file
        ]
    if values.get("cancel") and not (values.get("batch") or stages):
        raise UsageError("--cancel gives up a run's batches. Pass --batch with it.")
    if values.get("rerun") and not values.get("only"):
        raise UsageError("--rerun needs --only ID, so that no whole run is paid for twice.")
    if any(map(values.get, ("retry_failed", "cancel", "rerun"))):
        values["resume"] = True
    origins |= {name: variable(name) for name in OPTIONS if environ.get(variable(name))}
    origins = {name: where for name, where in origins.items() if name not in flags}
    told = tuple(secret_files), tuple(warnings), origins
    return Config(Settings(**values), environ, base, *told, stages=stages, given=frozenset(values))


def in_file(path: Path, names: Collection[str], found: bool, stage: str = "") -> dict[str, Any]:
    """Only these of a config file's settings, or of one stage's in a pipeline's file."""
    table = _table(path)
    if stage:
        match table.get("stage"):
            case dict(stages) if isinstance(stages.get(stage), dict):
                table = stages[stage]
            case _:
                return {}
    wanted = {key: each for key, each in table.items() if key.lower().replace("-", "_") in names}
    return _from_table(wanted, path, found)


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as exc:
        raise UsageError(f"Cannot read {what} {path}: {exc.strerror}. Check the path.") from exc
    except UnicodeDecodeError as exc:
        raise UsageError(f"{path} is not UTF-8. Save it again as UTF-8.") from exc


def variables_in(environ: Mapping[str, str]) -> dict[str, Any]:
    """The settings' variables, as flags would give them."""
    values: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        if text := environ.get(variable(name)):
            is_list = option.repeats and name not in RULE_FIELDS
            values[name] = text.split("\n" if name in _WITH_COMMAS else ",") if is_list else text
    return values


def _from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: _parse(name, text, variable(name)) for name, text in variables_in(environ).items()
    }


def _recalled(earlier: Mapping[str, Given] | None) -> dict[str, Any]:
    return {
        name: _parse(
            name, value, f"The run's earlier {flag(name)}", Path(folder * (folder != os.getcwd()))
        )
        for name, (value, folder, _) in (earlier or {}).items()
    }


def _table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "the config file"))
    except tomllib.TOMLDecodeError as exc:
        raise UsageError(f"{path} is not valid TOML: {exc}. Correct that line.") from exc
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply. Flatten it.") from None


def _from_table(table: Mapping[str, Any], path: Path, found: bool) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if found and name in OPTIONS and OPTIONS[name].trusted:
            raise UsageError(
                f"{path}: {key} is not taken from a file that was merely found. "
                f"Pass {flag(name)}, or trust the file with --config {path}."
            )
        values[name] = _parse(name, value, f"{path}: {key}", path.absolute().parent, found)
    return values


def _parse(name: str, value: Any, where: str, folder: Path = Path(), found: bool = False) -> Any:
    if name not in OPTIONS:
        near = difflib.get_close_matches(name, OPTIONS, n=1)
        fix = f"Did you mean {near[0]}?" if near else "`batchrun run --help` lists them."
        raise UsageError(f"{where} is not a setting. {fix}")
    option = OPTIONS[name]

    def read(kind: str, value: Any) -> Any:
        if not (file_name := _file_named(kind, value)):
            return value
        path = folder / os.path.expanduser(file_name)
        real, home = path.resolve(), folder.resolve()
        if found and (not real.is_relative_to(home) or real.name.startswith(".env")):
            raise UsageError(f"{where} names a file that only --config may name: {path}.")
        return read_text(path, f"the {kind} file")

    try:
        parsed = option.parse(read(name, value))
        if name == "fill":
            parsed = assignments.fill(parsed, read) or None
        elif name == "image_map":
            parsed = {key.strip(): _image_in(folder, str(source)) for key, source in parsed} or None
        elif name == "vary":
            parsed = assignments.vary(parsed, read) or None
    except UsageError:
        raise
    except ValueError as exc:
        phrase = str(exc) if str(exc).endswith("?") else str(exc).rstrip(".") + "."
        raise UsageError(where + ("" if phrase.startswith(".") else " ") + phrase) from exc
    if option.is_path and option.repeats:
        return tuple(str(folder / os.path.expanduser(item)) for item in parsed)
    if option.is_path:
        return str(folder / os.path.expanduser(parsed))
    if isinstance(parsed, str) and (option.group is Section.JOB or name in ("template", "answer")):
        return jsontext.repair_text(parsed)
    if name in RULE_FIELDS and isinstance(parsed, tuple):
        return tuple(jsontext.repair(list(parsed))[0])
    return parsed


def _image_in(folder: Path, source: str) -> str:
    """With its path made absolute, if it has one."""
    kind, path = ("oci:", source[4:]) if source.startswith("oci:") else ("", source)
    is_local = kind or os.path.exists(folder / os.path.expanduser(path))
    return kind + os.path.abspath(folder / os.path.expanduser(path)) if is_local else source


def _file_named(name: str, value: Any) -> str | None:
    """The file that holds the value, for the two settings that may be given as one."""
    if name in ("schema", "template") and isinstance(value, os.PathLike):
        return str(value)
    if not isinstance(value, str):
        return None
    if name == "schema" and not value.lstrip().startswith("{"):
        return value.removeprefix("@")
    return value[1:] if name == "template" and value.startswith("@") else None


def _with_env_file(environ: Mapping[str, str], path: str | None) -> Mapping[str, str]:
    if not path:
        return environ
    from dotenv import dotenv_values

    values = dotenv_values(stream=io.StringIO(read_text(Path(path), "the env file")))
    # A setting's variable that is empty is not set, so it does not hide the file's.
    unset = {name for name in map(variable, OPTIONS) if not environ.get(name)}
    return dict(environ) | {
        name: value
        for name, value in values.items()
        if value is not None and (name in unset or name not in environ)
    }
