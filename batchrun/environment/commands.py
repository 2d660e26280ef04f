"""Running jobs' commands, and telling a sandbox's failure from a command's own."""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

import anyio

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed, RunStopped, UsageError
from batchrun.core.result import Reason, StopReason
from batchrun_sandbox.agent import ExternalAgent
from batchrun_sandbox.choose import choose
from batchrun_sandbox.command import Completed, Session
from batchrun_sandbox.errors import NotStarted
from batchrun_sandbox.policy import Policy
from batchrun_sandbox.process import Backend
from batchrun_sandbox.workspace import Workspace, Workspaces

# A service manager signals every process, in no promised order. This is how long the runner's
# own signal is awaited, which leaves the job pending.
STOP_GRACE_S = 1.0
_TRIAL_TIMEOUT_S = 20.0


class Commands:
    def __init__(
        self,
        backend: Backend,
        policy: Policy,
        workspaces: Workspaces,
        concurrency: int | None,
        search_path: str,
    ) -> None:
        self.backend, self.policy, self._workspaces = backend, policy, workspaces
        self._search_path, self._choosing = search_path, anyio.Lock()
        self._backends = {repr(policy): backend}
        self._slots = anyio.Semaphore(concurrency or 4 * (os.cpu_count() or 1))

    async def end(self, workspace: Workspace) -> None:
        """End every process of *workspace*. A later command starts afresh on the same files."""
        if workspace.session:
            await workspace.session.end()

    async def interact(self, workspace: Workspace, term: str = "xterm") -> int:
        """Give the user's terminal a shell in the sandbox, and return its exit code.

        It blocks the event loop. Only the kernel's limits hold: nothing is polled.
        """
        from batchrun_sandbox.terminal import interact

        await self.end(workspace)
        try:
            return interact(self.backend, workspace, term)
        except NotStarted as exc:
            raise UsageError(f"The sandbox did not start ({jsontext.shorten(str(exc))}).") from exc

    async def change_policy(self, workspace: Workspace, **changes: Any) -> None:
        """For the commands of a workspace in which none is running."""
        policy = dataclasses.replace(self.policy, **changes)
        async with self._choosing:
            if (key := repr(policy)) not in self._backends:
                name, path = self.backend.name, self._search_path
                self._backends[key] = await choose(name, policy, self._workspaces, path)
        workspace.session = Session(self._backends[key], policy, workspace)

    @contextlib.asynccontextmanager
    async def under(self, workspace: Workspace, **changes: Any) -> AsyncIterator[None]:
        """Within the block, its commands have another policy. They end with it."""
        before = workspace.session
        try:
            await self.change_policy(workspace, **changes)
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await self.end(workspace)
            workspace.session = before

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()

    def session(self, workspace: Workspace) -> Session:
        workspace.session = workspace.session or Session(self.backend, self.policy, workspace)
        return workspace.session

    async def run(
        self,
        workspace: Workspace,
        command: str,
        timeout_s: float,
        clock: Clock,
        stdin: bytes = b"",
        home_files: Mapping[str, str] | None = None,
        agent: ExternalAgent | None = None,
    ) -> Completed:
        """If the sandbox fails, raises JobFailed, or RunStopped when it fails for any job."""
        session = self.session(workspace)
        for _ in range(2):
            try:
                # An agent mostly waits for its model, and would keep every check waiting too.
                async with contextlib.nullcontext() if agent else self._slots:
                    with clock.running():
                        done = await session.run(command, timeout_s, stdin, home_files, agent)
                problem = "did not start in time"
                if done.has_started:
                    if done.is_lost or done.was_killed:
                        await anyio.sleep(STOP_GRACE_S)
                    if not (done.is_lost or (done.was_killed and session.is_lost)):
                        return done
                    problem = "was killed from outside"
                    break
            except NotStarted as exc:
                problem = f"did not start ({jsontext.shorten(str(exc))})"
            await self._stop_unless_working(problem)
        raise JobFailed(Reason.INTERNAL_ERROR, f"The sandbox {problem}.")

    async def _stop_unless_working(self, problem: str) -> None:
        for pause_s in (0, STOP_GRACE_S):
            await anyio.sleep(pause_s)
            workspace = self._workspaces.new()
            try:
                trial = await self.session(workspace).run("true", _TRIAL_TIMEOUT_S)
                if trial.exit_code == 0:
                    return
            except NotStarted:
                continue
            finally:
                workspace.remove()
        message = f"The sandbox {problem}. Fix it; `batchrun check` tries it."
        raise RunStopped(StopReason.SANDBOX_DOWN, message)
