"""Harbor's task folders. Someone else wrote them, so they can ask for less and never for more."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from batchrun import keys
from batchrun.core import jsontext
from batchrun.core.entries import Entry
from batchrun.core.job import Task
from batchrun.core.messages import Json
from batchrun.environment.images.stack import Stack
from batchrun.environment.task_files import needed_by
from batchrun.inputs import images
from batchrun.inputs.dockerfile import digest_of
from batchrun.inputs.files import Inputs
from batchrun.inputs.sources import Item
from batchrun.settings import parsers
from batchrun.settings.declarations import Settings

MARK = "task.toml"
_MAX_TEXT_BYTES = 2**20
_COMPOSE = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
downloads = re.compile(
    r"^[^#\n]*?(?:\b(?:apt|apt-get|apk|dnf|yum|pip3?|npm|conda|uv)\s[^\n;&|]*?\b(?:install|update|add)\b"
    r"(?![^\n;&|]*--(?:no-index|offline))|\buvx\s"
    r"|\b(?:curl|wget|git clone)\s[^\n;&|]*?https?://(?!localhost|127\.|0\.0\.0\.0|\$))",
    re.MULTILINE,
).search


class _Phase(msgspec.Struct, kw_only=True):
    timeout_sec: float | None = None
    user: str | int | None = None
    env: dict[str, str] = {}
    network_mode: Literal["public", "allowlist", "no-network"] | None = None
    allowed_hosts: list[str] | None = None
    environment_mode: str | None = None
    environment: Json | None = None


class _Environment(_Phase, kw_only=True):
    build_timeout_sec: float | None = None
    docker_image: str | None = None
    os: str = "linux"
    memory_mb: int | None = None
    memory: str | None = None
    gpus: int | None = None
    tpu: Json | None = None
    mcp_servers: list[Json] = []
    workdir: str | None = None
    allow_internet: bool | None = None


class _Config(msgspec.Struct, kw_only=True):
    metadata: Json = {}
    agent: _Phase = msgspec.field(default_factory=_Phase)
    verifier: _Phase = msgspec.field(default_factory=_Phase)
    solution: _Phase = msgspec.field(default_factory=_Phase)
    environment: _Environment = msgspec.field(default_factory=_Environment)
    steps: list[Json] = []


def folders_in(top: Path) -> list[Path]:
    """The task that *top* is, or those directly in it. No link is followed."""
    inside = [top] if (top / MARK).is_file() else sorted(top.glob("[!.]*"))
    return [
        each
        for each in inside
        if (each / MARK).is_file() and (each == top or not each.is_symlink())
    ]


def items(folders: list[Path], inputs: Inputs) -> Iterator[Item]:
    for number, folder in enumerate(folders, 1):
        item = Item(number, jsontext.repair_text(folder.name), {}, (), number - 1, is_forgiven=True)
        item.task = jsontext.repair_text(os.path.relpath(folder, inputs.given_base))
        try:
            config = _config(str(folder))
            item.fields["metadata"] = jsontext.repair(msgspec.to_builtins(config.metadata))[0]
            _refuse_what_cannot_run(config, str(folder))
            text = _text(str(folder), "instruction.md")
            item.fields["prompt"] = re.sub(r"\A(\s*(<!--|#).*canary.*\n)+\s*", "", text, flags=re.I)
        except ValueError as exc:
            item.fault = str(exc)
        yield item


def settings_of(
    written: str, settings: Settings, inputs: Inputs, open_limits: Collection[str]
) -> Json:
    """The job's fields. Raises ValueError."""
    folder = str(inputs.folder("the task", written, is_the_runs=True))
    where = (config := _config(folder)).environment
    helpers = (
        f"tests/{each.name}"
        for each in Path(folder, "tests").glob("*.sh")
        if each.is_file() and not each.is_symlink()
    )
    tests = "\n".join(_text(folder, name) for name in {"tests/test.sh", *helpers})
    phases = [where, config.verifier, *[config.solution] * (settings.agent == "oracle")]
    _check_variables({k: v for phase in phases for k, v in phase.env.items()}, settings)
    if settings.agent == "oracle":
        _text(folder, "solution/solve.sh")
    max_bytes = settings.max_workspace_size
    memory = f"{where.memory_mb}M" if where.memory_mb else where.memory
    image, workdir = _image(folder, where, inputs)
    task = Task(
        folder=folder,
        workdir=where.workdir or workdir or "/",
        variables=where.env,
        max_memory=parsers.size(memory) if memory else None,
        hosts=_hosts(config),
        tests_download=bool(downloads(tests)),
        test_variables=config.verifier.env,
        solution_variables=config.solution.env,
        solution_digest=digest_of(files_of(folder, "solution"), max_bytes)
        if settings.agent == "oracle"
        else None,
    )
    asked = {
        "timeout": config.agent.timeout_sec,
        "setup_timeout": where.build_timeout_sec,
        "check_timeout": config.verifier.timeout_sec,
    }
    values: Json = {"task": task, "from_image": image}
    values |= {k: v for k, v in asked.items() if k in open_limits and (v or 0) > 0}
    if not settings.check:
        digest = keys.of_value(
            [digest_of(files_of(folder, "tests"), max_bytes), task.test_variables]
        )
        values |= {"check": ("/tests/test.sh",), "check_inputs_digest": digest}
        values |= {"has_reward": True, "check_live": True, "check_from": ()}
    return values


def files_of(folder: str, part: str) -> Iterator[Entry]:
    try:
        yield from Stack([folder]).entries([part])
    except OSError as exc:
        raise ValueError(f"cannot read {exc.filename}: {exc.strerror}.") from exc


def _text(folder: str, name: str) -> str:
    for _, _, file in files_of(folder, name):
        with file:
            if len(content := file.read(_MAX_TEXT_BYTES + 1)) <= _MAX_TEXT_BYTES:
                return content.decode("utf-8-sig", errors="replace")
    raise ValueError(f"{name} is no file of at most 1 MiB.")


def _config(folder: str) -> _Config:
    try:
        return msgspec.convert(tomllib.loads(_text(folder, MARK)), _Config)
    except (ValueError, RecursionError) as exc:
        raise ValueError(
            f"{MARK} cannot be read: {jsontext.shorten(str(exc))}. Correct it."
        ) from exc


def _refuse_what_cannot_run(config: _Config, folder: str) -> None:
    where, verifier = config.environment, config.verifier
    needs = {
        "Docker Compose": any(os.path.lexists(f"{folder}/environment/{name}") for name in _COMPOSE),
        "several steps": config.steps,
        "a GPU or TPU": where.gpus or where.tpu,
        "Windows": where.os.lower() != "linux",
        "MCP servers of its own": where.mcp_servers,
        "a user other than root": {config.agent.user, verifier.user} - {None, "root", 0, "0"},
        "a separate image for its tests": verifier.environment
        or verifier.environment_mode == "separate",
    }
    if needed := [what for what, is_needed in needs.items() if is_needed]:
        raise ValueError(f"the task needs {' and '.join(needed)}, which batchrun does not have.")


def _check_variables(variables: dict[str, str], settings: Settings) -> None:
    granted = {entry.partition("=")[0] for entry in settings.env}
    for name, text in variables.items():
        if not (name.isascii() and name.isidentifier()) or "\0" in text:
            raise ValueError(f"{MARK}: {name[:60]!r} cannot be a variable. Rename it.")
        if (wanted := needed_by(text)) and wanted not in granted:
            raise ValueError(f"the task needs the variable {wanted}. Pass --env {wanted}.")


def _hosts(config: _Config) -> tuple[str, ...] | None:
    """The agent's. Its tests have the same, since they share its sandbox."""
    phase = config.agent if config.agent.network_mode else config.environment
    if phase.network_mode == "allowlist":
        try:
            return tuple(parsers.hosts(phase.allowed_hosts or []))
        except ValueError as exc:
            raise ValueError(f"{MARK}: allowed_hosts {exc}.") from exc
    is_closed = phase.network_mode is None and config.environment.allow_internet is False
    return () if is_closed or phase.network_mode == "no-network" else None


def _image(folder: str, where: _Environment, inputs: Inputs) -> tuple[str, str | None]:
    """With its working folder. Its own Dockerfile comes first, as that takes only a base image."""
    if os.path.lexists(path := f"{folder}/environment/Dockerfile"):
        if os.path.realpath(path) != path:
            raise ValueError("environment/Dockerfile is behind a link. Put the file itself there.")
        pinned = images.pin(path, inputs, is_the_runs=True, is_a_tasks=True)
        return pinned, inputs.recipes[pinned][0].workdir
    if not where.docker_image:
        raise ValueError("the task has no environment/Dockerfile, and no docker_image. Add one.")
    pinned, config = images.pin_name(where.docker_image, inputs)
    return pinned, config.config.working_dir if config.config else None
