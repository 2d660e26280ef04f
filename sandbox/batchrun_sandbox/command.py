"""Running one shell command under a back end, with its limits watched from outside."""

import contextlib
import glob
import os
import resource
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import anyio
import anyio.to_thread

from batchrun_sandbox import tree
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.output import Output
from batchrun_sandbox.policy import Backend, Launch, Policy
from batchrun_sandbox.workspace import Workspace

MAX_COMMAND_BYTES = 120_000  # Linux refuses an argument of 128 KiB
_WATCH_INTERVAL_S = 0.1
_KILL_WAIT_S = 5.0

# The first byte of output proves that the sandbox is up and the limits are set. If the runner
# has died, writing it fails and the command never starts. The last line keeps this shell from
# being replaced by the command: under bubblewrap it is process 1, and reaps orphans.
_STARTED = b"\x01"
_WRAPPER = "ulimit {limits} && printf '\\1' || exit\n/bin/bash -c \"$1\" bash\nexit"


@dataclass(frozen=True)
class Completed:
    exit_code: int | None  # None if it was stopped
    output: str  # standard output and error, as they were interleaved
    cut_bytes: int
    stopped: str | None  # "timeout", or the limit that it passed


async def run_command(
    backend: Backend,
    policy: Policy,
    workspace: Workspace,
    command: str,
    timeout_s: float,
    stdin: bytes = b"",
) -> Completed:
    """Run *command* to its end or its limits. On return or cancellation it has been killed."""
    if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
        raise SandboxError(f"A command must be under {MAX_COMMAND_BYTES} bytes and hold no NUL.")
    launch = await anyio.to_thread.run_sync(_prepare, backend, workspace)
    # Bubblewrap dies with the thread that started it, so that must be the event loop's.
    process = _Process(launch, policy, workspace, command, stdin)
    stopped: str | None = "timeout"
    try:
        with anyio.move_on_after(timeout_s):
            stopped = await _watch(process, policy, workspace)
    finally:
        with anyio.move_on_after(_KILL_WAIT_S, shield=True):
            await process.end()
    if not process.started and not stopped:
        raise SandboxError(f"The sandbox did not start: {process.output.text().strip()}")
    code = process.popen.returncode
    exit_code = None if stopped else code if code >= 0 else 128 - code
    return Completed(exit_code, process.output.text(), process.output.cut_bytes, stopped)


def _prepare(backend: Backend, workspace: Workspace) -> Launch:
    if workspace.folders and not os.access(workspace.path, os.R_OK | os.X_OK):
        tree.unlock(workspace.path)
    return backend.launch(workspace)


async def _watch(process: "_Process", policy: Policy, workspace: Workspace) -> str | None:
    """Read output until the command exits or passes a limit. Returns which it passed."""
    allowed = policy.max_workspace_bytes
    size_before = workspace.size_bytes
    while True:
        with anyio.move_on_after(_WATCH_INTERVAL_S):
            await process.wait()
        has_exited = process.popen.poll() is not None
        if not has_exited and _count_tasks(process.popen.pid) > policy.max_processes + 2:
            return f"more than {policy.max_processes} processes"
        workspace.size_bytes = await anyio.to_thread.run_sync(_measure, workspace)
        # A workspace over the limit may not grow, but a command may still clean it up.
        if workspace.size_bytes > max(allowed, size_before):
            return f"the workspace passed {allowed} bytes"
        if has_exited:
            return None


def _measure(workspace: Workspace) -> int:
    return tree.size(workspace.path) + tree.size(workspace.scratch)


def _count_tasks(pid: int) -> int:
    """Threads of *pid* and its descendants. Root ignores RLIMIT_NPROC, so this is its only cap."""
    count, waiting = 0, [str(pid)]
    while waiting:
        for path in glob.glob(f"/proc/{waiting.pop()}/task/*/children"):
            count += 1
            with contextlib.suppress(OSError), open(path) as children:
                waiting += children.read().split()
    return count


class _Process:
    def __init__(
        self, launch: Launch, policy: Policy, workspace: Workspace, command: str, stdin: bytes
    ) -> None:
        self.output = Output(policy.max_output_bytes)
        self.started = False
        self._lifeline = launch.lifeline
        self._is_open = True
        script = _WRAPPER.format(limits=_ulimit_options(policy, launch))
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            for descriptor in launch.pass_fds:
                always.callback(os.close, descriptor)
            if launch.lifeline is not None:
                on_failure.callback(os.close, launch.lifeline)
            self._pipe, child_end = os.pipe()
            always.callback(os.close, child_end)
            on_failure.callback(os.close, self._pipe)
            source = subprocess.DEVNULL
            if stdin:
                file = always.enter_context(tempfile.TemporaryFile(dir=workspace.scratch))
                file.write(stdin)
                file.seek(0)
                source = file.fileno()
            self.popen = subprocess.Popen(
                [*launch.argv, "/bin/bash", "-c", script, "bash", command],
                stdin=source,
                stdout=child_end,
                stderr=child_end,
                cwd=workspace.path,
                env=policy.environment(launch.home),
                pass_fds=launch.pass_fds,
                start_new_session=True,
            )
            on_failure.pop_all()
        os.set_blocking(self._pipe, False)

    async def wait(self) -> None:
        while self._is_open:
            await anyio.wait_readable(self._pipe)
            self._read()
        await self._reap()

    async def end(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
        elif self._is_open or self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        try:
            # The pipe closes when the last process that holds it is gone.
            with anyio.move_on_after(_WATCH_INTERVAL_S):
                await self.wait()
            await self._reap()
        finally:
            anyio.notify_closing(self._pipe)
            os.close(self._pipe)

    async def _reap(self) -> None:
        delay_s = 0.0005
        while self.popen.poll() is None:
            await anyio.sleep(delay_s)
            delay_s = min(delay_s * 2, _WATCH_INTERVAL_S / 2)

    def _read(self) -> None:
        try:
            data = os.read(self._pipe, 2**16)
        except BlockingIOError:
            return
        self._is_open = bool(data)
        if not self.started and _STARTED in data:
            self.started = True
            data = data.partition(_STARTED)[2]
        self.output.add(data)


def _ulimit_options(policy: Policy, launch: Launch) -> str:
    def capped(kind: int, amount: int) -> int:
        hard = resource.getrlimit(kind)[1]
        return amount if hard == resource.RLIM_INFINITY else min(amount, hard)

    options = f"-c 0 -f {max(1, capped(resource.RLIMIT_FSIZE, policy.max_file_bytes) // 1024)}"
    if sys.platform == "linux":
        # RLIMIT_AS would break runtimes that reserve address space which they never use.
        options += f" -d {capped(resource.RLIMIT_DATA, policy.max_memory_bytes) // 1024}"
    if launch.other_tasks is not None:
        tasks = launch.other_tasks + policy.max_processes + 1
        options += f" -u {capped(resource.RLIMIT_NPROC, tasks)}"
    return options
