"""One sandbox for all the commands of a workspace, with its limits watched from outside."""

import asyncio
import contextlib
import errno
import os
import shlex
import signal
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass

import anyio
import anyio.to_thread

from batchrun_sandbox import census, tree
from batchrun_sandbox.agent import ExternalAgent
from batchrun_sandbox.errors import NotStarted, SandboxError
from batchrun_sandbox.gauge import Gauge
from batchrun_sandbox.listening import listen_beside, open_low_ports
from batchrun_sandbox.output import Output, Pipe
from batchrun_sandbox.policy import Policy
from batchrun_sandbox.process import STARTED, Backend, furnish
from batchrun_sandbox.proxy import Proxy
from batchrun_sandbox.shell import Shell
from batchrun_sandbox.workspace import NO_ROOM, Workspace

MAX_COMMAND_BYTES = 120_000  # Linux refuses an argument of 128 KiB
_WATCH_INTERVAL_S = 0.1
_START_WAIT_S = 20.0  # or the command's own timeout, if that is longer
_LAST_WORDS_S = 0.05  # for output that is still on its way through, say, `> >(tee log)`
_APART = 'exec >"$_ANSWER"; unset _ANSWER; printf "\\1"; '
_KILLS = {128 + kill for kill in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}
_NOT_THE_SANDBOX = (*NO_ROOM, errno.EMFILE, errno.ENFILE)


@dataclass(frozen=True)
class Completed:
    exit_code: int | None  # None if it was stopped
    output: str  # standard output and error, as they were interleaved
    cut_bytes: int
    stopped: str | None  # "timeout", or the limit that it passed
    has_started: bool  # false if its time ran out before anything of it ran
    is_lost: bool  # its launcher was killed, which a command cannot do

    @property
    def was_killed(self) -> bool:
        """Whether it ended by a signal that someone sent, as opposed to a crash."""
        return self.exit_code in _KILLS

    @property
    def last_words(self) -> str:
        """The end of the output on one line, for a message."""
        return " ".join(self.output[-600:].split())


class Session:
    """Runs one command at a time. The sandbox starts with the first, and again after `end`."""

    def __init__(self, backend: Backend, policy: Policy, workspace: Workspace) -> None:
        self._backend, self._policy, self._workspace = backend, policy, workspace
        self._gauge = Gauge(workspace, policy.max_workspace_bytes)
        self._shell: Shell | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._times_full: int | None = None  # since when some process has been running
        self._notice = ""  # what befell background processes, for the next command's output
        self._pipes_left = 0
        self._agent: ExternalAgent | None = None  # of the latest command
        self._proxy = Proxy(policy.allow_hosts) if policy.allow_hosts else None

    async def run(
        self,
        command: str,
        timeout_s: float,
        stdin: bytes = b"",
        home_files: Mapping[str, str] | None = None,  # variables, each naming a file in HOME
        agent: ExternalAgent | None = None,
    ) -> Completed:
        """Run *command* to its end or its limits. Cancellation ends the sandbox.

        Raises OSError if the disk was full meanwhile, since any write may have failed.
        """
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise SandboxError(
                f"A command must be under {MAX_COMMAND_BYTES} bytes and hold no NUL."
            )
        self._stop_watching()
        if self._times_full is None:
            self._times_full = self._workspace.parent.times_full
        self._gauge.forgive()
        self._agent = agent
        try:
            return await self._run(command, timeout_s, stdin, home_files or {})
        except BaseException:
            await self.end()
            self._times_full = None
            raise

    @property
    def is_lost(self) -> bool:
        """Whether something outside has ended the sandbox since it last answered."""
        return bool(self._shell and self._shell.process.poll() is not None and self._shell.is_lost)

    @property
    def has_processes(self) -> bool:
        """Whether a command may have left one behind."""
        return bool(self._shell and self._shell.is_inhabited)

    async def end(self) -> None:
        """End every process, and wait until they are gone."""
        self._stop_watching()
        await self._end_shell()
        self._notice = ""
        if self._times_full == self._workspace.parent.times_full:
            self._times_full = None

    def close(self) -> None:
        """The same from any thread, which it blocks."""
        if shell := self._shell:
            self._shell = None
            shell.close()
        if self._proxy:
            self._proxy.close()

    async def _run(
        self, command: str, timeout_s: float, stdin: bytes, home_files: Mapping[str, str]
    ) -> Completed:
        if (old := self._shell) and (old.is_killed or old.process.poll() is not None):
            await self._end_shell()
            if old.is_lost:
                return Completed(None, "", 0, None, has_started=True, is_lost=True)
        for folder in (self._workspace.root, self._workspace.scratch):
            tree.keep_usable(folder)
        shell = self._shell or await self._start(max(timeout_s, _START_WAIT_S))
        output = Output(self._policy.max_output_bytes)
        output.add(self._notice.encode())
        self._notice = ""
        # A process that an earlier command left behind keeps that command's pipe.
        folder, name = self._workspace.add_folder("io"), str(self._pipes_left)
        order = [
            shlex.quote(_APART + command if self._agent else command),
            '"$pipes"/input' if stdin else "/dev/null",
            f'"$pipes"/{name}',
        ]
        order += [f'{key}="$home"/{shlex.quote(path)}' for key, path in home_files.items()]
        variables = dict(self._proxy.variables if self._proxy else {})
        if self._agent:
            variables |= self._agent.receive(await self._listen(shell))
            order.append('_ANSWER="$pipes"/answer')
        order += [shlex.quote(f"{name}={value}") for name, value in variables.items()]
        with contextlib.ExitStack() as stack:
            if stdin:
                with open(f"{folder}/input", "wb") as file:
                    stack.callback(os.unlink, file.name)
                    file.write(stdin)
            pipe = Pipe(f"{folder}/{name}", output, STARTED)
            stack.callback(self._put_away, pipe, shell)
            pipes = [pipe]
            if self._agent:
                pipes.append(Pipe(f"{folder}/answer", self._agent.answer, STARTED))
                stack.callback(self._put_away, pipes[-1], shell)
            with contextlib.ExitStack() as listening:
                for each in pipes:
                    listening.enter_context(each.listening())
                exit_code, stopped = await self._order(shell, " ".join(order), timeout_s)
            for each in pipes:
                if not each.drain():
                    await anyio.sleep(_LAST_WORDS_S)
                    each.drain()
        if self._shell and (shell.is_inhabited or shell.pipes):
            self._watcher = asyncio.create_task(self._watch_background(shell))
        else:
            self._times_full = None
        is_lost = not stopped and not self._shell and shell.is_lost
        if not pipe.has_started and not stopped and not is_lost:
            raise NotStarted(output.text().strip() or f"its shell gave exit code {exit_code}")
        has_started = pipe.has_started or stopped != "timeout"
        text = output.text()
        if refusals := self._proxy and self._proxy.take_refusals():
            text += refusals if text[-1:] in "\n" else f"\n{refusals}"
        return Completed(exit_code, text, output.cut_bytes, stopped, has_started, is_lost)

    async def _listen(self, shell: Shell) -> socket.socket:
        if self._backend.name == "bwrap" and not self._policy.allow_network:
            return (await listen_beside(shell.launchers[-1], [("127.0.0.1", 0)]))[0]
        return socket.create_server(("127.0.0.1", 0))

    async def _order(
        self, shell: Shell, order: str, timeout_s: float
    ) -> tuple[int | None, str | None]:
        """The command's exit code, or the limit that it passed."""
        earlier = census.below(shell.launchers) if shell.is_inhabited else {}
        deadline = time.monotonic() + timeout_s
        await shell.send(order, deadline)
        stopped = await self._watch(shell, deadline) or await self._check(shell)
        if stopped == "timeout" and census.IS_POSSIBLE:
            await shell.interrupt(earlier)
        exit_code = shell.take_answer()
        # Any process may be the one that passed a limit, so then they all end.
        if exit_code is None or stopped not in (None, "timeout"):
            await self._end_shell()
            exit_code = shell.process.poll()
        return None if stopped else exit_code, stopped

    def _put_away(self, pipe: Pipe, shell: Shell) -> None:
        self._pipes_left += pipe.is_open
        if pipe.is_open and shell is self._shell:
            pipe.abandon()
            shell.pipes.append(pipe)
        else:
            pipe.close()

    async def _start(self, wait_s: float) -> Shell:
        try:
            furnish(self._workspace)
            # Bubblewrap dies with the thread that started it, so that must be the event loop's.
            shell = self._shell = Shell(self._backend, self._workspace)
        except OSError as exc:
            if exc.errno in _NOT_THE_SANDBOX:
                raise
            raise NotStarted(str(exc)) from exc
        if await shell.hear(STARTED, wait_s) and shell.take_greeting():
            if self._workspace.image and not self._policy.allow_network:
                await anyio.to_thread.run_sync(open_low_ports, shell.launchers[-1])
            if self._proxy:
                await self._proxy.open(shell.launchers[-1])
            return shell
        is_late = not shell.has_hung_up
        await self._end_shell()
        if is_late:
            raise NotStarted(f"it was not up after {wait_s:g} s")
        said = shell.said.decode(errors="replace").strip()
        raise NotStarted(said or f"its launcher gave exit code {shell.process.poll()}")

    async def _end_shell(self) -> None:
        if shell := self._shell:
            self._shell = None
            if self._proxy:
                self._proxy.close()
            await shell.end()

    async def _watch(self, shell: Shell, deadline: float) -> str | None:
        """Wait until the command exits or passes a limit. Returns which it passed."""
        while not await shell.hear(b"\n", min(_WATCH_INTERVAL_S, deadline - time.monotonic())):
            if passed := await self._check(shell):
                return passed
            # A check can take long, and the command may have ended in time meanwhile.
            if time.monotonic() >= deadline and not await shell.hear(b"\n", 0):
                return "timeout"
        return None

    async def _watch_background(self, shell: Shell) -> None:
        with contextlib.suppress(OSError):  # a full disk, which the next command reports
            while shell is self._shell:
                await anyio.sleep(_WATCH_INTERVAL_S)
                if shell is self._shell and (passed := await self._check(shell)):
                    self._notice = f"[background processes were killed: {passed}]\n"
                    break
                if not shell.is_inhabited:
                    self._times_full = None
                    return
        if shell is self._shell:
            shell.kill()

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def _check(self, shell: Shell) -> str | None:
        """The limit that the sandbox has passed. Root ignores RLIMIT_NPROC, so this is its cap."""
        if self._agent and self._agent.stopped:
            return self._agent.stopped
        policy, workspaces = self._policy, self._workspace.parent
        found = shell.look()
        if sum(map(len, found.values())) > policy.max_processes:
            return f"more than {policy.max_processes} processes"
        if any(census.memory(*process) > policy.max_memory_bytes for process in found.items()):
            return f"a process passed {policy.max_memory_bytes} bytes of memory"
        is_over = await self._gauge.is_over(is_at_rest=not found)
        if workspaces.times_full != self._times_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), workspaces.tmpdir)
        return f"the workspace passed {policy.max_workspace_bytes} bytes" if is_over else None
