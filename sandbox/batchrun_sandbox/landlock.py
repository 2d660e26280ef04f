"""The built-in Linux back end: Landlock for files, seccomp for the rest. It needs no program."""

import contextlib
import dataclasses
import marshal
import os
import signal
import socket
import subprocess
import sys
import time

from batchrun_sandbox import launcher, seccomp
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.launcher import confine, syscalls
from batchrun_sandbox.policy import DEVICES, SYSTEM_FOLDERS, Policy
from batchrun_sandbox.process import Launch, Places, Process, wrap

_MFD_CLOEXEC = 1
_ABOUT_THE_MACHINE = ("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/sys/devices/system/cpu")


class Landlock:
    name = "landlock"
    keeps_path = False
    takes_overlays = True

    def __init__(self, policy: Policy, max_abi: int | None = None) -> None:
        if os.uname().machine not in syscalls.MACHINES:
            raise SandboxError("it supports only x86-64 and aarch64")
        try:
            abi = min(confine.kernel_abi(), max_abi or sys.maxsize)
        except OSError as exc:
            raise SandboxError(f"this kernel has no Landlock, or has it off ({exc})") from exc
        if abi < confine.ABI_TRUNCATE:
            raise SandboxError(f"it needs Linux 6.2, and this kernel has Landlock ABI {abi}")
        readable = [
            *filter(os.path.exists, SYSTEM_FOLDERS + _ABOUT_THE_MACHINE),
            *policy.granted_paths(),
        ]
        self._arguments = [
            str(abi),
            str(int(policy.allow_network)),
            seccomp.for_landlock(policy.allow_network, abi).hex(),
            *(f"r{path}" for path in readable),
            *(f"d{path}" for path in DEVICES),
            *(f"t{path}" for path in ("/dev/ptmx", "/dev/tty") if os.path.exists(path)),
        ]
        self._policy = policy
        self._launcher: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._tasks = (0.0, 0)
        self.gaps = [
            "stat works outside the workspace, so the existence, size and times of files show",
            "the process limit is headroom over all of the user's processes",
        ]

    def start(self, launch: Launch) -> Process:
        places, overlay = Places.of(launch.workspace), launch.workspace.overlay
        # An overlay's user namespace is counted by itself, and root is not counted at all.
        other_tasks = 1 if overlay or os.geteuid() == 0 else self._count_own_tasks()
        # Java heeds neither HOME nor TMPDIR.
        java = f'-Duser.home="{places.home}" -Djava.io.tmpdir="{places.home}"'
        policy = dataclasses.replace(
            self._policy, env={"JAVA_TOOL_OPTIONS": java, **self._policy.env}
        )
        argv, env = wrap(launch.script, policy, places, other_tasks)
        namespaces = overlay.namespaces if overlay else ()
        ours, theirs = socket.socketpair()
        with theirs, open(syscalls.call("memfd_create", b"order", _MFD_CLOEXEC), "wb") as order:
            order.write(marshal.dumps((argv, env, list(places), namespaces)))
            order.flush()
            descriptors = [order.fileno(), launch.stdin, launch.output, theirs.fileno()]
            socket.send_fds(self._orders(), [b"."], descriptors)
        return _Supervised(ours)

    def close(self) -> None:
        if self._launcher:
            (process, orders), self._launcher = self._launcher, None
            orders.close()
            process.kill()
            process.wait()

    def _orders(self) -> socket.socket:
        """The line to the launcher, which is started again should it have died."""
        if self._launcher is None or self._launcher[0].poll() is not None:
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            argv, env = launcher.command("supervisor")
            with theirs:
                process = subprocess.Popen(
                    [*argv, *self._arguments],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env=env,
                    start_new_session=True,
                )
            self._launcher = process, ours
        return self._launcher[1]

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


class _Supervised:
    """A sandbox as its supervisor reports it: first an id, then an exit code."""

    def __init__(self, line: socket.socket) -> None:
        self._line: socket.socket | None = line
        self._said = b""
        line.setblocking(False)

    @property
    def pid(self) -> int | None:
        return int(self._said.split()[0]) if self._said else None

    @property
    def is_lost(self) -> bool:
        return len(self._said.split()) < 2

    def poll(self) -> int | None:
        while self._line:
            try:
                self._said += (data := self._line.recv(64))
            except BlockingIOError:
                return None
            if not data:
                self._line.close()
                self._line = None
        return 128 + signal.SIGKILL if self.is_lost else int(self._said.split()[1])

    def kill(self) -> None:
        if self._line:
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_WR)
