"""What a back end provides: a way to start a confined shell, and a handle on it."""

import contextlib
import resource
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from batchrun_sandbox import census
from batchrun_sandbox.policy import Policy
from batchrun_sandbox.workspace import Workspace

# This byte proves that the sandbox is up and the limits are set. If the runner has died,
# writing it fails and no command ever starts.
STARTED = b"\x01"
# A script calls `enter` in a subshell, just before that becomes the job's program.
# LC_ALL is not exported: it saves loading the job's locale twice for each command.
_PRELUDE = """ulimit {limits} || exit
LC_ALL=C work={work} home={home} pipes={pipes}
enter() {{
    {process_limit}
    cd "$work" && printf '\\1' || exit
    unset OLDPWD; export {sealed} "$@" 2>/dev/null; unset {seals}
}}
{grouping}
"""
# Names that a shell cannot export. None of them makes a program load a file.
_READ_ONLY = ("BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID")
_GIT_IDENTITY = b"[user]\n\tname = batchrun\n\temail = batchrun@localhost\n"


@dataclass(frozen=True)
class Launch:
    script: str
    workspace: Workspace
    stdin: int
    output: int


class Places(NamedTuple):
    """Where commands find a workspace's folders."""

    work: str
    home: str
    pipes: str  # which carry their input and output

    @classmethod
    def of(cls, workspace: Workspace) -> "Places":
        return cls(workspace.path, workspace.scratch, workspace.add_folder("io"))


class Process(Protocol):
    @property
    def pid(self) -> int | None:
        """The process above all of the sandbox's, once it is known."""

    @property
    def is_lost(self) -> bool:
        """Once it has ended: whether something outside the sandbox is known to have ended it."""

    def poll(self) -> int | None:
        """The exit code as a shell gives it, once everything inside has ended."""

    def kill(self) -> None: ...


class Backend(Protocol):
    name: str
    keeps_path: bool  # whether commands find every workspace at the same path
    takes_overlays: bool  # whether it can start in the namespaces of a workspace's overlay

    @property
    def gaps(self) -> Sequence[str]:
        """What it does not enforce here."""

    def start(self, launch: Launch) -> Process: ...

    def close(self) -> None: ...


def furnish(workspace: Workspace) -> None:
    """Give the home folder what programs expect of one."""
    with (
        contextlib.suppress(FileExistsError),
        open(f"{workspace.scratch}/.gitconfig", "xb", buffering=0) as file,
    ):
        file.write(_GIT_IDENTITY)


def wrap(
    script: str, policy: Policy, places: Places, other_tasks: int | None = None
) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of a shell that sets the limits and runs *script*.

    A variable such as LD_LIBRARY_PATH or BASH_ENV could make a launcher load what a job wrote.
    So each travels sealed, under a name that means nothing, until the limits are set.
    *other_tasks* is what RLIMIT_NPROC counts besides the job. It is None for a back end that
    cannot hold processes together, where they stay in one group so that they can be killed.
    """
    env = {"SHELL": "/bin/bash"}  # or bash spends time on looking it up
    seals: list[str] = []
    for name, value in policy.environment(places.home).items():
        if can_be_sealed(name):
            seals.append(f"_SEALED_{len(seals)}")
            env[seals[-1]] = f"{name}={value}"
        else:
            env[name] = value
    # Only commands get the process limit, so that one can always start and end some others.
    tasks = _capped(resource.RLIMIT_NPROC, (other_tasks or 0) + policy.max_processes + 1)
    prelude = _PRELUDE.format(
        limits=_limits(policy),
        process_limit="" if other_tasks is None else f"ulimit -u {tasks} || exit",
        sealed=" ".join(f'"${seal}"' for seal in seals),
        seals=" ".join(seals),
        grouping="" if other_tasks is None else "set -m",
        **{name: shlex.quote(path) for name, path in places._asdict().items()},
    )
    # Given a socket as its input, bash would read ~/.bashrc.
    return ["/bin/bash", "--norc", "-c", prelude + script], env


def can_be_sealed(name: str) -> bool:
    return name.isascii() and name.isidentifier() and name not in _READ_ONLY


def _capped(kind: int, amount: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return amount if hard == resource.RLIM_INFINITY else min(amount, hard)


def _limits(policy: Policy) -> str:
    limits = f"-c 0 -f {max(1, _capped(resource.RLIMIT_FSIZE, policy.max_file_bytes) // 1024)}"
    if sys.platform == "linux" and not census.IS_POSSIBLE:
        # A last resort: it counts memory that is reserved and never used, as by a sanitizer.
        limits += f" -d {_capped(resource.RLIMIT_DATA, policy.max_memory_bytes) // 1024}"
    return limits


class Child:
    """A sandbox that is a child of this process."""

    def __init__(
        self,
        argv: Sequence[str],
        env: dict[str, str],
        launch: Launch,
        pass_fds: Sequence[int] = (),
        is_out_of_reach: bool = False,  # it waits outside for the first process of a namespace
    ) -> None:
        self._is_out_of_reach = is_out_of_reach
        self._popen = subprocess.Popen(
            argv,
            stdin=launch.stdin,
            stdout=launch.output,
            stderr=launch.output,
            cwd="/",
            env=env,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        self.pid = self._popen.pid

    @property
    def is_lost(self) -> bool:
        return self._is_out_of_reach and self._popen.returncode < 0

    def poll(self) -> int | None:
        code = self._popen.poll()
        return code if code is None or code >= 0 else 128 - code

    def kill(self) -> None:
        if self._is_out_of_reach and self._popen.returncode is not None:
            return
        # Left alive, such a launcher exits only when every process inside is gone.
        inside = census.children(self.pid) if self._is_out_of_reach else []
        census.kill(inside or [-self.pid])
