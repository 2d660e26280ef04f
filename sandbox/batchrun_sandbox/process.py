"""What a back end provides: a way to start a command, and a handle on it."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from batchrun_sandbox.policy import Policy
from batchrun_sandbox.workspace import Workspace

# The first byte of output proves that the sandbox is up and the limits are set. If the runner
# has died, writing it fails and the command never starts. The last line keeps this shell from
# being replaced by the command: under bubblewrap it is process 1, and reaps orphans.
STARTED = b"\x01"
_WRAPPER = "ulimit {limits} && printf '\\1' || exit\n/bin/bash -c \"$1\" bash\nexit"


@dataclass(frozen=True)
class Command:
    text: str
    workspace: Workspace
    stdin: int
    output: int


class Process(Protocol):
    @property
    def pid(self) -> int | None:
        """The process above all of the command's, once it is known."""

    def poll(self) -> int | None:
        """The exit code as a shell gives it, once the command has ended."""

    def kill(self) -> None: ...


class Backend(Protocol):
    name: str

    @property
    def gaps(self) -> Sequence[str]:
        """What it does not enforce here."""

    def start(self, command: Command) -> Process: ...

    def close(self) -> None: ...


def shell_argv(command: Command, policy: Policy, other_tasks: int | None = None) -> list[str]:
    """*other_tasks* is what RLIMIT_NPROC counts besides the command; None leaves it unset."""

    def capped(kind: int, amount: int) -> int:
        hard = resource.getrlimit(kind)[1]
        return amount if hard == resource.RLIM_INFINITY else min(amount, hard)

    limits = f"-c 0 -f {max(1, capped(resource.RLIMIT_FSIZE, policy.max_file_bytes) // 1024)}"
    if sys.platform == "linux":
        # RLIMIT_AS would break runtimes that reserve address space which they never use.
        limits += f" -d {capped(resource.RLIMIT_DATA, policy.max_memory_bytes) // 1024}"
    if other_tasks is not None:
        limits += f" -u {capped(resource.RLIMIT_NPROC, other_tasks + policy.max_processes + 1)}"
    return ["/bin/bash", "-c", _WRAPPER.format(limits=limits), "bash", command.text]


class Child:
    """A command that is a child of this process, and is ended by killing its group."""

    def __init__(
        self,
        argv: Sequence[str],
        env: dict[str, str],
        command: Command,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._popen = subprocess.Popen(
            argv,
            stdin=command.stdin,
            stdout=command.output,
            stderr=command.output,
            cwd=command.workspace.path,
            env=env,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        code = self._popen.poll()
        return code if code is None or code >= 0 else 128 - code

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
