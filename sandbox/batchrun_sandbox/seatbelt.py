"""The macOS back end. It has never been run: only the probe stands behind it."""

import os

from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.policy import DEVICES, Policy
from batchrun_sandbox.process import Child, Launch, Places, Process, wrap

_PROGRAM = "/usr/bin/sandbox-exec"
_SYSTEM = (
    "/usr",
    "/bin",
    "/sbin",
    "/System/Library",
    "/Library/Developer",
    "/Library/Frameworks",
    "/Library/Java",
    "/Applications/Xcode.app",
    # Not its etc or var, which hold the settings and data of servers.
    *(
        f"/opt/homebrew/{name}"
        for name in ("bin", "sbin", "Cellar", "opt", "lib", "include", "share")
    ),
    "/private/var/db/xcode_select_link",
    "/private/var/db/timezone",
    "/private/var/select",
    "/dev/fd",
)
_PROFILE = """
(version 1)
(deny default)
(allow process-fork process-exec ipc-posix-sem file-read-metadata)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "kern.os")
    (sysctl-name "kern.version") (sysctl-name "kern.hostname") (sysctl-name "kern.argmax"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read-data (literal "/"))
(allow file-read* file-write* file-map-executable (subpath (param "WORK")) (subpath (param "HOME")))
(allow file-read* file-write-data (subpath (param "PIPES")))
"""
_NETWORK = """
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-inbound network-bind (local ip))
"""


class Seatbelt:
    name = "seatbelt"
    keeps_path = takes_overlays = False
    gaps = (
        "this back end is untested",
        "a child that calls setsid can outlive its attempt, still confined",
        "a command outlives a runner that is killed, still confined",
        "a command's timeout also ends the background processes of earlier ones",
        "memory and processes are not limited",
        "stat works outside the workspace",
    )

    def __init__(self, policy: Policy) -> None:
        if not os.path.exists(_PROGRAM):
            raise SandboxError("it exists only on macOS")
        # Paths travel as parameters, so that none can be read as part of the profile.
        readable = dict(enumerate(map(os.path.realpath, (*_SYSTEM, *policy.granted_paths()))))
        rules = [_PROFILE, _NETWORK if policy.allow_network else ""]
        rules += [f'(allow file-read* file-write-data (literal "{path}"))' for path in DEVICES]
        rules += [
            f'(allow file-read* file-map-executable (subpath (param "READ{number}")))'
            for number in readable
        ]
        self._policy = policy
        self._argv = [_PROGRAM, "-p", "\n".join(rules)]
        self._argv += [f"-DREAD{number}={path}" for number, path in readable.items()]

    def start(self, launch: Launch) -> Process:
        places = Places.of(launch.workspace)
        own = [f"-D{name.upper()}={path}" for name, path in places._asdict().items()]
        shell, env = wrap(launch.script, self._policy, places)
        return Child([*self._argv, *own, "--", *shell], env, launch)

    def close(self) -> None:
        """Nothing is held between sandboxes."""
