"""Choosing a back end. One is trusted only after it has held against a canary."""

import contextlib
import os
import shlex
import socket
import sys

from batchrun_sandbox.command import Session
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.policy import Policy
from batchrun_sandbox.process import Backend, Child, Launch, Places, Process, wrap
from batchrun_sandbox.workspace import Workspaces

_PROBE_TIMEOUT_S = 20.0


class Unconfined:
    name = "none"
    keeps_path = takes_overlays = False
    gaps = ("nothing is confined: commands have every right of the user",)

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def start(self, launch: Launch) -> Process:
        return Child(*wrap(launch.script, self._policy, Places.of(launch.workspace)), launch)

    def close(self) -> None:
        """Nothing is held between sandboxes."""


async def choose(name: str, policy: Policy, workspaces: Workspaces, search_path: str) -> Backend:
    """Return the first back end that passes the probe. `auto` never gives `none`."""
    if policy.allow_hosts:
        if name not in ("auto", "bwrap"):
            raise SandboxError(f"{name} cannot give commands a network of their own")
        name = "bwrap"
    if name == "none":
        return Unconfined(policy)
    automatic = ["seatbelt"] if sys.platform == "darwin" else ["bwrap", "landlock"]
    causes = []
    for candidate in automatic if name == "auto" else [name]:
        try:
            with contextlib.ExitStack() as on_failure:
                backend = _build(candidate, policy, search_path)
                on_failure.callback(backend.close)
                await probe(backend, policy, workspaces)
                on_failure.pop_all()
                return backend
        except (SandboxError, OSError) as exc:
            causes.append(f"{candidate}: {exc}")
    raise SandboxError("; ".join(causes))


def _build(name: str, policy: Policy, search_path: str) -> Backend:
    if name == "seatbelt":
        from batchrun_sandbox.seatbelt import Seatbelt

        return Seatbelt(policy)
    if sys.platform != "linux":
        raise SandboxError("it exists only on Linux")
    from batchrun_sandbox.bwrap import Bubblewrap
    from batchrun_sandbox.landlock import Landlock

    return Bubblewrap(policy, search_path) if name == "bwrap" else Landlock(policy)


async def probe(backend: Backend, policy: Policy, workspaces: Workspaces) -> None:
    """Raise SandboxError unless a command works in its own folder and fails in a sibling's."""
    with contextlib.ExitStack() as stack:
        own, sibling = workspaces.new(), workspaces.new()
        stack.callback(own.remove)
        stack.callback(sibling.remove)
        secret = os.urandom(8).hex()
        sibling.write("canary", [secret.encode()])
        canary = f"{sibling.path}/canary"
        before = os.stat(canary)
        path = shlex.quote(canary)
        script = f"cat {path}; echo >>{path}; chmod 666 {path}; echo >inside && echo worked"
        listener = None
        if not policy.allow_network:
            with contextlib.suppress(OSError):  # a machine may have no loopback
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                script += f"; : >/dev/tcp/127.0.0.1/{listener.getsockname()[1]} && echo connected"
        own.session = Session(backend, policy, own)
        done = await own.session.run(f"({script}) 2>/dev/null", _PROBE_TIMEOUT_S)
        after = os.stat(canary)
    if secret in done.output:
        raise SandboxError("a command read another job's file (is TMPDIR under --allow-read?)")
    if (after.st_size, after.st_mode) != (before.st_size, before.st_mode):
        raise SandboxError("a command changed a file outside its workspace")
    if "connected" in done.output:
        raise SandboxError("a command reached the network")
    if "worked" not in done.output:
        raise SandboxError(f"a trial command failed: {done.stopped or done.output.strip()}")
