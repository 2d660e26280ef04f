"""The shell that waits inside a sandbox and starts each command.

It is told what to run on a socket, which no command can open, and answers there with the exit code.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Collection, Iterator

import anyio

from batchrun_sandbox import census
from batchrun_sandbox.output import Pipe
from batchrun_sandbox.process import STARTED, Backend, Launch
from batchrun_sandbox.workspace import Workspace

_INTERRUPT_WAIT_S = 1.0
_KILL_WAIT_S = 5.0
_PAUSE_S = 0.01

# An order is a command, its input, its output and further variables. Under bubblewrap this
# shell is process 1, and reaps orphans. Where commands share its group, it ends them at the last.
# Its size comes first, since only with -N does bash read more than a byte at a time.
_SERVE = """printf '\\1' || exit
exec 2>/dev/null
((BASH_VERSINFO > 4)) && take=-N || take=-n
while read -r size && IFS= read -r -d '' $take "$size" order; do
    eval "set -- $order"
    (exec <"$2" >"$3" 2>&1; trap - INT QUIT; enter "${@:4}"; exec /bin/bash -c "$1" bash) &
    wait $!
    echo $?
done
[[ $- = *m* ]] || kill -KILL 0"""


class Shell:
    def __init__(self, backend: Backend, workspace: Workspace) -> None:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            launch = Launch(_SERVE, workspace, theirs.fileno(), theirs.fileno())
            self.process = backend.start(launch)
            on_failure.pop_all()
        ours.setblocking(False)
        self._line = ours
        self.said = b""
        self.has_hung_up = False
        self.is_killed = False
        self.is_inhabited = False  # whether, at the last look, a job's process may have been there
        self.launchers: list[int] = []  # this shell, and what stands above it
        self.pipes: list[Pipe] = []  # outputs of earlier commands that are still held open

    @property
    def is_lost(self) -> bool:
        """Once it has ended: whether something outside ended it."""
        return self.process.poll() is None or self.process.is_lost

    async def hear(self, mark: bytes | None, timeout_s: float) -> bool:
        """Wait until it has said *mark* or hung up. False if the time ran out first."""
        # Not anyio's wait, which takes several times as long: this is done for every command.
        loop = asyncio.get_running_loop()
        done: asyncio.Future[bool] = loop.create_future()

        def finish(is_heard: bool) -> None:
            if not done.done():
                done.set_result(is_heard)

        def read() -> None:
            try:
                data = self._line.recv(4096)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            self.said, self.has_hung_up = self.said[-4096:] + data, not data
            if not data or (mark and mark in data):
                finish(True)

        if self.has_hung_up or (mark and mark in self.said):
            return True
        loop.add_reader(descriptor := self._line.fileno(), read)
        timer = loop.call_later(min(timeout_s, 1e6), finish, False)
        try:
            return await done
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)

    def take_greeting(self) -> bool:
        if STARTED not in self.said:
            return False
        self.said = b""
        self.process.poll()  # which is how some back ends learn the id
        if pid := self.process.pid:
            self.launchers = [pid, *census.children(pid)]
            census.offer_to_oom_killer(self.launchers[-1])
        return True

    def take_answer(self) -> int | None:
        """The command's exit code, unless the shell has not given one."""
        said, self.said = self.said, b""
        return int(said) if said.strip().isdigit() and not self.has_hung_up else None

    async def send(self, order: str, deadline: float) -> None:
        data = b"%d\n%s" % (len(encoded := order.encode()), encoded)
        with contextlib.suppress(ConnectionError):
            while data and time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    data = data[self._line.send(data) :]
                if data:
                    await anyio.sleep(_PAUSE_S)

    def look(self) -> dict[int, list[str]]:
        """The job's processes. What those of earlier commands have written is thrown away."""
        self.pipes = [pipe for pipe in self.pipes if not pipe.discard()]
        found = census.below(self.launchers)
        self.is_inhabited = bool(found or self.pipes or not census.IS_POSSIBLE)
        return found

    async def interrupt(self, spared: Collection[int]) -> None:
        """Kill the running command, and all that it started. If that fails, there is no answer."""
        deadline = time.monotonic() + _INTERRUPT_WAIT_S
        while found := census.below(self.launchers, spared):
            census.kill(found)
            await anyio.sleep(_PAUSE_S)
            if time.monotonic() > deadline:
                self.said = b""
                return
        await self.hear(b"\n", _INTERRUPT_WAIT_S)

    def kill(self) -> None:
        if not self.is_killed:
            self.is_killed = True
            self.process.kill()

    async def end(self) -> None:
        with anyio.CancelScope(shield=True):
            self.kill()
            await self.hear(None, _KILL_WAIT_S)
            for pause_s in self._ending():
                await anyio.sleep(pause_s)

    def close(self) -> None:
        self.kill()
        for pause_s in self._ending():
            time.sleep(pause_s)

    def _ending(self) -> Iterator[float]:
        """The pauses to make until every process is gone."""
        deadline, pause_s = time.monotonic() + _KILL_WAIT_S, 0.001
        try:
            while self.process.poll() is None and time.monotonic() < deadline:
                yield pause_s
                pause_s = min(2 * pause_s, _PAUSE_S)
        finally:
            self._line.close()
            for pipe in self.pipes:
                pipe.close()
