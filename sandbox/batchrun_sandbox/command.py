"""Running one shell command under a back end, with its limits watched from outside."""

import contextlib
import errno
import glob
import os
import signal
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

import anyio
import anyio.to_thread

from batchrun_sandbox import tree
from batchrun_sandbox.errors import NotStarted, SandboxError
from batchrun_sandbox.output import Output
from batchrun_sandbox.policy import Policy
from batchrun_sandbox.process import STARTED, Backend, Command, Process
from batchrun_sandbox.workspace import NO_ROOM, Workspace

MAX_COMMAND_BYTES = 120_000  # Linux refuses an argument of 128 KiB
_WATCH_INTERVAL_S = 0.1
_KILL_WAIT_S = 5.0
_OWN_TASKS = 2  # the launcher and the wrapping shell
_KILLS = {128 + kill for kill in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}
_NOT_THE_SANDBOX = (*NO_ROOM, errno.EMFILE, errno.ENFILE)


@dataclass(frozen=True)
class Completed:
    exit_code: int | None  # None if it was stopped
    output: str  # standard output and error, as they were interleaved
    cut_bytes: int
    stopped: str | None  # "timeout", or the limit that it passed
    has_started: bool  # false if it was stopped before the sandbox was up
    is_lost: bool  # its launcher was killed, which a command cannot do

    @property
    def was_killed(self) -> bool:
        """Whether it ended by a signal that someone sent, as opposed to a crash."""
        return self.exit_code in _KILLS


async def run_command(
    backend: Backend,
    policy: Policy,
    workspace: Workspace,
    command: str,
    timeout_s: float,
    stdin: bytes = b"",
    home_files: Mapping[str, str] | None = None,
) -> Completed:
    """Run *command* to its end or its limits. On return or cancellation it has been killed.

    Raises OSError if the disk was full meanwhile, since any write of the command may have failed.
    """
    if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
        raise SandboxError(f"A command must be under {MAX_COMMAND_BYTES} bytes and hold no NUL.")
    times_full = workspace.parent.times_full
    with await anyio.to_thread.run_sync(_prepare, workspace, stdin) as source:
        ours, theirs = os.pipe()
        try:
            # Bubblewrap dies with the thread that started it, so that must be the event loop's.
            process = backend.start(
                Command(command, workspace, source.fileno(), theirs, home_files or {})
            )
        except BaseException as exc:
            os.close(ours)
            if isinstance(exc, OSError) and exc.errno not in _NOT_THE_SANDBOX:
                raise NotStarted(str(exc)) from exc
            raise
        finally:
            os.close(theirs)
    running = _Running(process, ours, policy)
    stopped: str | None = "timeout"
    try:
        with anyio.move_on_after(timeout_s):
            stopped = await _watch(running, policy, workspace, times_full)
    finally:
        with anyio.move_on_after(_KILL_WAIT_S, shield=True):
            await running.end()
    output = running.output
    if not running.has_started and not stopped:
        raise NotStarted(output.text().strip() or f"its launcher gave exit code {process.poll()}")
    exit_code, is_lost = (None, False) if stopped else (process.poll(), process.is_lost)
    return Completed(
        exit_code, output.text(), output.cut_bytes, stopped, running.has_started, is_lost
    )


def _prepare(workspace: Workspace, stdin: bytes) -> IO[bytes]:
    """Make the folders, or undo an earlier command's chmod of them. Returns the input."""
    for folder in (workspace.path, workspace.scratch):
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            tree.unlock(folder)
    # A file of the command's own, since the host's /dev/null would be its to chmod.
    source = tempfile.TemporaryFile(dir=workspace.scratch)  # noqa: SIM115
    source.write(stdin)
    source.seek(0)
    return source


async def _watch(
    running: "_Running", policy: Policy, workspace: Workspace, times_full: int
) -> str | None:
    """Read output until the command exits or passes a limit. Returns which it passed."""
    # A workspace over the limit may not grow, but a command may still clean it up.
    allowed = max(policy.max_workspace_bytes, workspace.size_bytes)
    while True:
        with anyio.move_on_after(_WATCH_INTERVAL_S):
            await running.wait()
        has_exited = running.process.poll() is not None
        pid = None if has_exited else running.process.pid
        tasks, workspace.size_bytes = await anyio.to_thread.run_sync(_measure, pid, workspace)
        if workspace.parent.times_full != times_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), workspace.parent.tmpdir)
        if tasks > policy.max_processes + _OWN_TASKS:
            return f"more than {policy.max_processes} processes"
        if workspace.size_bytes > allowed:
            return f"the workspace passed {policy.max_workspace_bytes} bytes"
        if has_exited:
            return None


def _measure(pid: int | None, workspace: Workspace) -> tuple[int, int]:
    """Threads below *pid*, and bytes on disk. Root ignores RLIMIT_NPROC, so this is its cap."""
    workspace.parent.note_if_full()
    tasks, waiting = 0, [str(pid)] if pid else []
    while waiting:
        for path in glob.glob(f"/proc/{waiting.pop()}/task/*/children"):
            tasks += 1
            with contextlib.suppress(OSError), open(path) as children:
                waiting += children.read().split()
    return tasks, tree.size(workspace.path) + tree.size(workspace.scratch)


class _Running:
    def __init__(self, process: Process, pipe: int, policy: Policy) -> None:
        self.process = process
        self.output = Output(policy.max_output_bytes)
        self.has_started = False
        self._pipe = pipe
        self._is_open = True
        os.set_blocking(pipe, False)

    async def wait(self) -> None:
        while self._is_open:
            await anyio.wait_readable(self._pipe)
            self._read()
        await self._reap()

    async def end(self) -> None:
        try:
            if self._is_open or self.process.poll() is None:
                self.process.kill()
                # The pipe closes when the last process that holds it is gone.
                with anyio.move_on_after(_WATCH_INTERVAL_S):
                    await self.wait()
                await self._reap()
        finally:
            anyio.notify_closing(self._pipe)
            os.close(self._pipe)

    async def _reap(self) -> None:
        delay_s = 0.001
        while self.process.poll() is None:
            await anyio.sleep(delay_s)
            delay_s = min(delay_s * 2, _WATCH_INTERVAL_S / 2)

    def _read(self) -> None:
        try:
            data = os.read(self._pipe, 2**16)
        except BlockingIOError:
            return
        self._is_open = bool(data)
        if not self.has_started and STARTED in data:
            self.has_started = True
            data = data.partition(STARTED)[2]
        self.output.add(data)
