import contextlib
import os
import sys

import pytest

from batchrun_sandbox.choose import Unconfined, probe
from batchrun_sandbox.command import Session
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.policy import Policy
from batchrun_sandbox.workspace import Workspaces
from tests.support.helpers import missing

LIMITS = {
    "max_output_bytes": 4096,
    "max_memory_bytes": 2**30,
    "max_processes": 64,
    "max_file_bytes": 2**26,
    "max_workspace_bytes": 2**27,
}


class Shell:
    """One workspace under one back end."""

    def __init__(self, name, workspaces):
        self.name, self.workspaces, self.workspace = name, workspaces, workspaces.new()

    def backend(self, policy):
        if self.name == "none":
            return Unconfined(policy)
        if sys.platform != "linux":
            missing("Linux")
        from batchrun_sandbox.bwrap import Bubblewrap
        from batchrun_sandbox.landlock import Landlock

        try:
            if self.name == "bwrap":
                return Bubblewrap(policy, os.environ["PATH"])
            return Landlock(policy, max_abi=4 if self.name == "landlock-abi4" else None)
        except SandboxError as error:
            return missing(f"{self.name}: {error}")

    @contextlib.asynccontextmanager
    async def session(self, **changes):
        policy = Policy(**LIMITS | changes)
        with contextlib.closing(self.backend(policy)) as backend:
            session = self.workspace.session = Session(backend, policy, self.workspace)
            try:
                await session.run("true", 30)
            except SandboxError as error:
                missing(f"a working {self.name}: {error}")
            try:
                yield session
            finally:
                await session.end()

    async def __call__(self, command, timeout_s=30, stdin=b"", **changes):
        """One command, in a sandbox of its own."""
        async with self.session(**changes) as session:
            return await session.run(command, timeout_s, stdin)

    async def probe(self, policy):
        with contextlib.closing(self.backend(policy)) as backend:
            await probe(backend, policy, self.workspaces)


@pytest.fixture
def workspaces():
    made = Workspaces(os.environ["TMPDIR"], max_file_bytes=2**26)
    yield made
    made.close()


@pytest.fixture(params=["bwrap", "landlock", "landlock-abi4"])
def shell(request, workspaces):
    return Shell(request.param, workspaces)


@pytest.fixture
def unconfined(workspaces):
    return Shell("none", workspaces)
