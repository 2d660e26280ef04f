"""What commands may do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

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
    programs: Sequence[
        str
    ] = ()  # installations that are shown as the system's are, also in an image
    env: Mapping[str, str] = field(default_factory=dict)

    def granted_paths(self, sees_all: bool = True) -> list[str]:
        """What is readable besides the system folders. *sees_all*: the rest is not hidden."""
        given = (*self.allow_read, *self.python_folders, *self.programs)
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


def python_folders(venv: Path) -> list[str]:
    """A virtual environment, and the installation behind each link that leads to its Python."""
    program = venv / "bin" / "python"
    folders = [os.path.normpath(venv)]
    programs = [program.resolve()]
    while program.is_symlink():
        programs.append(program := Path(os.path.normpath(program.parent / program.readlink())))
    if (config := venv / "pyvenv.cfg").exists():
        for line in config.read_text(errors="replace").splitlines():
            if line.startswith("home = "):
                programs.append(Path(line.removeprefix("home = ")) / "python")
    for program in programs:
        prefix = program.parent.parent
        # A link in ~/bin must not open the whole home folder: grant only real installations.
        if any(prefix.glob("lib/python3*/os.py")) and prefix != prefix.parent:
            folders += [str(path) for name in ("bin", "lib") if (path := prefix / name).exists()]
        elif program.is_symlink() and not program.is_relative_to(venv):
            folders.append(str(program))
    return list(dict.fromkeys(folders))
