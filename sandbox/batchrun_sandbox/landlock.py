"""The built-in Linux back end: Landlock for files, seccomp for the rest. It needs no program."""

import contextlib
import os
import sys
import time

from batchrun_sandbox import seccomp
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.launcher import confine, syscalls
from batchrun_sandbox.policy import DEVICES, SYSTEM_FOLDERS, Launch, Policy
from batchrun_sandbox.workspace import Workspace

_PACKAGES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_START = (
    f"import sys; sys.path.append({_PACKAGES!r}); "
    "from batchrun_sandbox.launcher.supervisor import main; main()"
)


class Landlock:
    name = "landlock"

    def __init__(self, policy: Policy, max_abi: int | None = None) -> None:
        if os.uname().machine not in syscalls.MACHINES:
            raise SandboxError("it supports only x86-64 and aarch64")
        try:
            abi = min(confine.kernel_abi(), max_abi or sys.maxsize)
        except OSError as exc:
            raise SandboxError(f"this kernel has no Landlock, or has it off ({exc})") from exc
        if abi < confine.ABI_TRUNCATE:
            raise SandboxError(f"it needs Linux 6.2, and this kernel has Landlock ABI {abi}")
        readable = [*filter(os.path.exists, SYSTEM_FOLDERS), *policy.granted_paths()]
        self._arguments = [
            str(abi),
            str(int(policy.allow_network)),
            seccomp.for_landlock(policy.allow_network, abi).hex(),
            *(f"r{path}" for path in readable),
            *(f"d{path}" for path in DEVICES),
        ]
        self._tasks = (0.0, 0)
        self.gaps = [
            "stat works outside the workspace, so the existence, size and times of files show",
            "the process limit is headroom over all of the user's processes",
        ]

    def launch(self, workspace: Workspace) -> Launch:
        own = [f"w{workspace.path}", f"w{workspace.scratch}"]
        other_tasks = None if os.geteuid() == 0 else self._count_own_tasks()
        theirs, ours = os.pipe()
        argv = [sys.executable, "-I", "-S", "-c", _START, str(theirs), *self._arguments, *own, "--"]
        return Launch(argv, workspace.scratch, [theirs], ours, other_tasks)

    def _count_own_tasks(self) -> int:
        """Threads of this user, all of which RLIMIT_NPROC counts. Recounted once a second."""
        if time.monotonic() > self._tasks[0]:
            count = 0
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError):
                    info = os.stat(f"/proc/{pid}/task")
                    count += info.st_nlink - 2 if info.st_uid == os.getuid() else 0
            self._tasks = (time.monotonic() + 1, count)
        # The margin is for the runner's other commands. The watcher holds the exact limit.
        return self._tasks[1] + 256
