"""What commands may do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from batchrun_sandbox import etc

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


@dataclass(frozen=True)
class Policy:
    max_output_bytes: int
    max_memory_bytes: int
    max_processes: int
    max_file_bytes: int
    max_workspace_bytes: int
    allow_network: bool = False
    allow_hosts: Sequence[str] = ()
    allow_read: Sequence[str] = ()
    python_folders: Sequence[str] = ()  # a virtual environment, then its base Python
    env: Mapping[str, str] = field(default_factory=dict)

    def granted_paths(self, sees_all: bool = True) -> list[str]:
        """What is readable besides the system folders. *sees_all*: the rest is not hidden."""
        given = (*self.allow_read, *self.python_folders)
        needed = etc.paths(self.allow_network, sees_all)
        return sorted({*needed, *given, *map(os.path.realpath, given)})

    def environment(self, home: str) -> dict[str, str]:
        path = f"{self.python_folders[0]}/bin:{SYSTEM_PATH}" if self.python_folders else SYSTEM_PATH
        return {
            "PATH": path,
            "HOME": home,
            "TMPDIR": home,
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",  # git gives up on a file that it can see but not read
            "ASAN_OPTIONS": "detect_leaks=0",  # that takes ptrace, and fails the program without
            **self.env,
        }
