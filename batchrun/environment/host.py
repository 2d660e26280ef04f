"""What one machine provides for attempts: workspaces, a sandbox, and the user's own tools."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from batchrun.core.errors import UsageError
from batchrun.core.matcher import Matcher
from batchrun.core.messages import Json
from batchrun.core.threads import Disk
from batchrun.core.tool import Tool
from batchrun.environment.allocator import Allocator
from batchrun.settings.declarations import Settings
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.policy import Policy, python_folders
from batchrun_sandbox.workspace import Workspace, Workspaces

if TYPE_CHECKING:
    from batchrun.environment.agents import Installed
    from batchrun.environment.commands import Commands


class HostSettings(msgspec.Struct, frozen=True):
    """The settings that bear on a machine's attempts."""

    sandbox: str
    allow_network: bool
    allow_host: tuple[str, ...]
    allow_read: tuple[str, ...]
    setup_network: bool
    venv: str | None
    command_concurrency: int | None
    keep_workspace: str
    max_tool_output: int
    max_memory: int
    max_processes: int
    max_file_size: int
    max_workspace_size: int

    @classmethod
    def of(cls, settings: Settings) -> "HostSettings":
        return cls(*(getattr(settings, name) for name in cls.__struct_fields__))


class Host:
    def __init__(self, settings: HostSettings, own_tools: Mapping[str, Tool], tmpdir: str) -> None:
        self.settings = settings
        self.own_tools = own_tools
        self.workspaces = Workspaces(tmpdir, settings.max_file_size)
        self.disk = Disk(threads=32)
        self.allocator = Allocator(self.workspaces, self.disk)
        self.matcher = Matcher()
        self._commands: Commands | None = None
        self._lacks_overlays = False
        self._search_path = ""
        self._agents: dict[str, Installed] = {}

    @property
    def commands(self) -> "Commands":
        assert self._commands, "enable_commands comes first"
        return self._commands

    @property
    def for_setups(self) -> Json:
        """How the policy of set-ups and builds differs."""
        return {"allow_network": True, "allow_hosts": ()} if self.settings.setup_network else {}

    def agent(self, name: str) -> "Installed":
        """Raises UsageError if this machine lacks it."""
        from batchrun.environment.agents import find

        if name not in self._agents:
            self._agents[name] = find(name, self._search_path)
        return self._agents[name]

    async def enable_commands(self, env: Mapping[str, str], search_path: str) -> Json:
        """Choose and probe a sandbox. Returns its name and gaps, or raises UsageError."""
        from batchrun.environment.commands import Commands
        from batchrun_sandbox.choose import choose

        policy, self._search_path = _policy(self.settings, env), search_path
        try:
            backend = await choose(self.settings.sandbox, policy, self.workspaces, search_path)
        except SandboxError as exc:
            if policy.allow_hosts:
                raise UsageError(
                    f"--allow-host cannot be enforced here ({exc}). It takes --sandbox bwrap: "
                    "install bubblewrap, and allow user namespaces."
                ) from exc
            raise UsageError(
                f"Some jobs run commands, and no sandbox works here ({exc}). It takes bubblewrap "
                "with user namespaces allowed, or else Linux 6.2 or later with Landlock. "
                "--sandbox none runs them unconfined."
            ) from exc
        self._commands = Commands(
            backend, policy, self.workspaces, self.settings.command_concurrency, search_path
        )
        gaps = list(backend.gaps)
        if backend.name in ("bwrap", "landlock"):
            gaps.append("memory is polled, and limited for each process, not for a whole command")
            gaps.append("the workspace's size is polled, so a fast writer overshoots it")
            if os.geteuid() == 0:
                gaps.append("as root, the process limit is polled rather than held by the kernel")
        return {"backend": backend.name, "not_enforced": gaps}

    async def lay_out(self, workspace: Workspace, base: str | os.PathLike[str]) -> None:
        """Make the unused *workspace* a writable view of *base*, which nobody may change."""
        if not await self.overlay(workspace, os.fspath(base)):
            await self.disk.run(workspace.copy_from, os.fspath(base))
            self._lacks_overlays = True

    async def overlay(self, workspace: Workspace, base: str) -> bool:
        """Returns whether it could be done with nothing copied."""
        # The user's own tools may resolve the path they are given, and an overlay has no real one.
        return (
            not self._lacks_overlays
            and (self._commands is None or self._commands.backend.takes_overlays)
            and not any(tool.wants_context for tool in self.own_tools.values())
            and await self.disk.run(workspace.overlay_on, base)
        )

    def close(self) -> None:
        if self._commands:
            self._commands.close()
        self.matcher.close()
        self.disk.close()
        self.workspaces.close()


def command_variables(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """What --env asks for, with the caller's value where none is given."""
    variables = {}
    for entry in settings.env:
        name, has_value, value = entry.partition("=")
        if not name or "\0" in entry or not (has_value or name in environ):
            raise UsageError(
                f"--env {name}: there is no such variable. Set it, or give NAME=VALUE."
            )
        variables[name] = value if has_value else environ[name]
    return variables


def venv_digest(venv: str) -> str:
    """Of what is installed, by content, so that the same one built again is the same."""
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(venv):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(names):
            path = f"{parent}/{name}"  # pathlib would double the time
            digest.update(os.fsencode(path.removeprefix(venv).lstrip("/")))
            with contextlib.suppress(OSError):
                # A large file is a library, whose digest is in its package's RECORD.
                info = os.stat(path)
                if stat.S_ISREG(info.st_mode) and (info.st_size <= 2**18 or name == "RECORD"):
                    with open(path, "rb", buffering=0) as file:
                        digest.update(file.readall())
    return digest.hexdigest()[:32]


def _policy(settings: HostSettings, env: Mapping[str, str]) -> Policy:
    if settings.allow_host and settings.allow_network:
        raise UsageError(
            "--allow-network opens every host, so --allow-host would limit nothing. Pass only one."
        )
    if (venv := settings.venv) and not os.path.exists(f"{venv}/bin/python"):
        raise UsageError(f"--venv {venv} has no bin/python. Make one with `python3 -m venv`.")
    return Policy(
        max_output_bytes=settings.max_tool_output,
        max_memory_bytes=settings.max_memory,
        max_processes=settings.max_processes,
        max_file_bytes=settings.max_file_size,
        max_workspace_bytes=settings.max_workspace_size,
        allow_network=settings.allow_network,
        allow_hosts=settings.allow_host,
        allow_read=tuple(map(os.path.abspath, settings.allow_read)),
        python_folders=python_folders(Path(settings.venv).absolute()) if settings.venv else (),
        env=env,
    )
