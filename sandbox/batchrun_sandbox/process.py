"""What a back end provides: a way to start a command, and a handle on it."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from batchrun_sandbox.policy import Policy
from batchrun_sandbox.workspace import Workspace

# The first byte of output proves that the sandbox is up and the limits are set. If the runner
# has died, writing it fails and the command never starts. The last line keeps this shell from
# being replaced by the command: under bubblewrap it is process 1, and reaps orphans.
STARTED = b"\x01"
_WRAPPER = """ulimit {limits} && cd "$2" && printf '\\1' || exit
unset OLDPWD; export {sealed} 2>/dev/null; unset {seals}
{grouping}
/bin/bash -c "$1" bash
exit"""
# Names that a shell cannot export. None of them makes a program load a file.
_READ_ONLY = ("BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID")


@dataclass(frozen=True)
class Command:
    text: str
    workspace: Workspace
    stdin: int
    output: int
    home_files: Mapping[str, str]  # variables, each naming a file relative to HOME


class Process(Protocol):
    @property
    def pid(self) -> int | None:
        """The process above all of the command's, once it is known."""

    @property
    def is_lost(self) -> bool:
        """Once it has ended: whether something outside the sandbox is known to have ended it."""

    def poll(self) -> int | None:
        """The exit code as a shell gives it, once the command has ended."""

    def kill(self) -> None: ...


class Backend(Protocol):
    name: str
    keeps_path: bool  # whether commands find every workspace at the same path

    @property
    def gaps(self) -> Sequence[str]:
        """What it does not enforce here."""

    def start(self, command: Command) -> Process: ...

    def close(self) -> None: ...


def wrap(
    command: Command,
    policy: Policy,
    work: str,
    home: str,
    other_tasks: int | None = None,
    own_group: bool = False,
) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of a shell that sets the limits and runs it in *work*.

    A variable such as LD_LIBRARY_PATH or BASH_ENV could make a launcher load what a job wrote.
    So each travels sealed, under a name that means nothing, until the limits are set.
    *other_tasks* is what RLIMIT_NPROC counts besides the command; None leaves it unset.
    With *own_group*, the command's `kill 0` does not reach the launcher.
    """
    env = {}
    seals: list[str] = []
    files = {name: f"{home}/{path}" for name, path in command.home_files.items()}
    for name, value in (policy.environment(home) | files).items():
        if name.isascii() and name.isidentifier() and name not in _READ_ONLY:
            seals.append(f"_SEALED_{len(seals)}")
            env[seals[-1]] = f"{name}={value}"
        else:
            env[name] = value
    script = _WRAPPER.format(
        limits=_limits(policy, other_tasks),
        sealed=" ".join(f'"${seal}"' for seal in seals),
        seals=" ".join(seals),
        grouping="set -m" if own_group else "",
    )
    return ["/bin/bash", "-c", script, "bash", command.text, work], env


def _limits(policy: Policy, other_tasks: int | None) -> str:
    def capped(kind: int, amount: int) -> int:
        hard = resource.getrlimit(kind)[1]
        return amount if hard == resource.RLIM_INFINITY else min(amount, hard)

    limits = f"-c 0 -f {max(1, capped(resource.RLIMIT_FSIZE, policy.max_file_bytes) // 1024)}"
    if sys.platform == "linux":
        # RLIMIT_AS would break runtimes that reserve address space which they never use.
        limits += f" -d {capped(resource.RLIMIT_DATA, policy.max_memory_bytes) // 1024}"
    if other_tasks is not None:
        limits += f" -u {capped(resource.RLIMIT_NPROC, other_tasks + policy.max_processes + 1)}"
    return limits


class Child:
    """A command that is a child of this process, and is ended by killing its group."""

    def __init__(
        self,
        argv: Sequence[str],
        env: dict[str, str],
        command: Command,
        pass_fds: Sequence[int] = (),
        is_out_of_reach: bool = False,  # of the command's own signals
    ) -> None:
        self._is_out_of_reach = is_out_of_reach
        self._popen = subprocess.Popen(
            argv,
            stdin=command.stdin,
            stdout=command.output,
            stderr=command.output,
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
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
