"""The bubblewrap back end. Bubblewrap has no policy of its own: these arguments are the policy."""

import contextlib
import dataclasses
import functools
import os
import pwd
import shutil
import stat
import subprocess
from collections.abc import Iterable, Sequence

from batchrun_sandbox import root, seccomp
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.launcher import syscalls
from batchrun_sandbox.policy import DEVICES, SYSTEM_FOLDERS, SYSTEM_PATH, Policy
from batchrun_sandbox.process import Child, Launch, Places, Process, wrap
from batchrun_sandbox.workspace import MOUNT_POINT, Workspace, Workspaces

_NOBODY = 65534
_PIPES = "/dev/.batchrun"
_SMALL_TMPFS = ["--size", str(64 * 2**20), "--tmpfs"]
_HOSTS = "127.0.0.1 localhost {0}\n::1 localhost ip6-localhost\n"
_SYSTEM_PYTHON = {*SYSTEM_FOLDERS, "/usr/bin", "/usr/lib", "/usr/local/bin", "/usr/local/lib"}

# --new-session is left out: it would take the sandbox out of the group that gets killed.
# With --as-pid-1, bubblewrap exits only when every process inside is gone.
_ISOLATION = """
    --unshare-all --unshare-user --die-with-parent --as-pid-1 --cap-drop ALL
    --proc /proc --remount-ro /proc --dev /dev
"""


class Bubblewrap:
    name = "bwrap"
    keeps_path = True

    def __init__(self, policy: Policy, search_path: str) -> None:
        # A relative entry would let the working folder choose what confines commands.
        places = filter(os.path.isabs, f"{search_path}:{SYSTEM_PATH}".split(":"))
        program = shutil.which("bwrap", path=":".join(places))
        if program is None:
            raise SandboxError("bwrap is not installed")
        if os.uname().machine not in syscalls.MACHINES:
            raise SandboxError("it supports only x86-64 and aarch64")
        self._policy = policy
        self._nsenter = shutil.which("nsenter", path=SYSTEM_PATH)
        self.takes_overlays = self._nsenter is not None
        granted = policy.granted_paths(sees_all=False)
        # Nothing is mounted below a folder that a command can write: a link planted there
        # would redirect the next mount.
        self._work = "/batchrun/work" if _reach_into(granted, MOUNT_POINT) else MOUNT_POINT
        self._home = "/batchrun/tmp" if _reach_into(granted, "/tmp") else "/tmp"
        inside = Places(self._work, self._home, _PIPES)
        self._wrap = functools.cache(lambda script: wrap(script, policy, inside, 0))
        self._argv = [program]
        self._argv += ["--share-net"] if policy.allow_network else []
        self._small = ["/dev/shm"] + (["/tmp"] if self._home != "/tmp" else [])
        # Ubuntu 22.04 has 0.6, which lacks both. Seccomp refuses user namespaces as well.
        self._usage = _usage(program)
        if "--disable-userns" in self._usage:
            self._argv += ["--disable-userns"]
            self._argv += [word for folder in self._small for word in (*_SMALL_TMPFS, folder)]
            self._small = []
        for folder in filter(os.path.exists, SYSTEM_FOLDERS):
            is_link = os.path.islink(folder)
            self._argv += ["--symlink", os.readlink(folder)] if is_link else ["--ro-bind", folder]
            self._argv += [folder]
        # A mount costs more than a copy of one of the small files in /etc.
        self._copied: list[str] = []
        # Java, for one, takes the home folder from the list of users and not from HOME.
        self._made = {"/etc/passwd": _users(self._home)}
        if not _reach_into(["/etc/hosts"], *granted):
            self._made["/etc/hosts"] = _HOSTS.format(os.uname().nodename).encode()
        if _reach_into(["/etc/passwd"], *policy.allow_read):
            del self._made["/etc/passwd"]
        # A read-only mount still lets a socket in it be reached, and a shared network
        # namespace brings the host's abstract sockets. Then no Unix socket may be made at all.
        overlays = self._overlays((*policy.allow_read, *policy.python_folders))
        self._filter = seccomp.for_bwrap(unix_sockets=overlays is not None)
        for path in granted:
            if overlays and path in overlays:
                self._argv += _overlay(path)
                continue
            if path in self._made or _reach_into([path], *SYSTEM_FOLDERS, *(set(granted) - {path})):
                continue
            if path[:5] != "/etc/" or path in policy.allow_read or not os.path.isfile(path):
                self._argv += ["--ro-bind", path, path]
            elif _reach_into([real := os.path.realpath(path)], *SYSTEM_FOLDERS):
                self._argv += ["--symlink", real, path]
            else:
                self._copied.append(path)
        is_bound = overlays is None and (policy.allow_read or policy.python_folders)
        self.gaps = (
            ["a FIFO in an --allow-read or --venv folder can be written"] if is_bound else []
        )

    def start(self, launch: Launch) -> Process:
        workspace = launch.workspace
        if workspace.image:
            return self._start_in_image(launch, workspace.image)
        # Where a tmpfs cannot be bounded, a folder stands in, which counts as the job's.
        argv = [self._argv[0], *_ISOLATION.split()]
        for number, place in enumerate(self._small):
            argv += ["--bind", workspace.add_folder(f"shm{number}"), place]
        argv += [*self._argv[1:], *(_own_devices(workspace.parent) if os.geteuid() == 0 else [])]
        argv += ["--bind", workspace.scratch, self._home, "--bind", workspace.path, self._work]
        argv += ["--ro-bind", workspace.add_folder("io"), _PIPES]
        argv[:0] = self._entering(workspace)
        passed: list[int] = []
        try:
            passed.append(_piped(self._filter))
            for path, content in self._made.items():
                passed.append(_piped(content))
                argv += ["--perms", "0444", "--file", str(passed[-1]), path]
            for path in self._copied:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    passed.append(os.open(path, os.O_RDONLY))
                    argv += ["--perms", "0444", "--file", str(passed[-1]), path]
            argv += ["--remount-ro", "/dev", "--remount-ro", "/", "--seccomp", str(passed[0])]
            shell, env = self._wrap(launch.script)
            return Child([*argv, "--", *shell], env, launch, passed, is_out_of_reach=True)
        finally:
            for descriptor in passed:
                os.close(descriptor)

    def _entering(self, workspace: Workspace) -> list[str]:
        if not (workspace.overlay and self._nsenter):
            return []
        user, mounts = workspace.overlay.namespaces
        return [self._nsenter, f"--user={user}", f"--mount={mounts}", "--preserve-credentials"]

    def _start_in_image(self, launch: Launch, image: root.Root) -> Process:
        workspace, policy = launch.workspace, self._policy
        shown = (*policy.allow_read, *policy.programs)
        given = {*shown, *map(os.path.realpath, shown)}
        granted = sorted(path for path in given if not _reach_into([path], *(given - {path})))
        is_tmp_taken = image.has_own_tmp or _reach_into([*granted, image.work], "/tmp")
        home = "/batchrun/tmp" if is_tmp_taken else "/tmp"
        files = {path: b"" for path in granted if not os.path.isdir(path)}
        folders = ["/proc", "/dev", "/tmp", home, image.work, *(set(granted) - set(files))]
        root.clear_the_way(workspace, folders, files | _resolver(policy))
        before, mount = root.mounting(workspace, image, "--overlay-src" in self._usage)
        argv = [*self._entering(workspace), *before, self._argv[0], *mount, *_ISOLATION.split()]
        argv += ["--uid", "0", "--gid", "0", "--hostname", "localhost"]
        argv += ["--share-net"] if policy.allow_network else []
        if "--disable-userns" in self._usage:
            argv += ["--disable-userns", *_SMALL_TMPFS, "/dev/shm"]
        else:
            argv += ["--bind", workspace.add_folder("shm0"), "/dev/shm"]
        argv += _own_devices(workspace.parent) if os.geteuid() == 0 else []
        overlays, image_filter = self._for_images
        for path in granted:
            argv += (
                _overlay(path) if os.path.realpath(path) in overlays else ["--ro-bind", path, path]
            )
        argv += ["--bind", workspace.scratch, home, "--bind", workspace.path, image.work]
        argv += ["--ro-bind", workspace.add_folder("io"), _PIPES, "--remount-ro", "/dev"]
        inside = dataclasses.replace(
            policy, python_folders=(), env=root.variables(image, home) | dict(policy.env)
        )
        shell, env = wrap(launch.script, inside, Places(image.start or image.work, home, _PIPES), 0)
        rules = _piped(image_filter)
        try:
            argv += ["--seccomp", str(rules), "--", *shell]
            return Child(argv, env, launch, [rules], is_out_of_reach=True)
        finally:
            os.close(rules)

    @functools.cached_property
    def _for_images(self) -> tuple[set[str], bytes]:
        overlays = self._overlays(self._policy.allow_read)
        return overlays or set(), seccomp.for_image(unix_sockets=overlays is not None)

    def _overlays(self, paths: Sequence[str]) -> set[str] | None:
        """The folders to show as overlays, or None if a socket of the host's stays in reach."""
        given = {*paths, *map(os.path.realpath, paths)} - _SYSTEM_PYTHON
        others = [path for path in given if os.path.exists(path) and not os.path.isdir(path)]
        if self._policy.allow_network or not all(map(os.path.isfile, others)):
            return None
        folders = {
            path
            for path in filter(os.path.isdir, given)
            if not _reach_into([path], *(given - {path}))
            # Nothing can be mounted on a link, and the system folders show theirs as links.
            and (path == os.path.realpath(path) or not _reach_into([path], *SYSTEM_FOLDERS))
        }
        if not folders:
            return folders
        mounts = [word for folder in folders for word in _overlay(os.path.realpath(folder))]
        trial = [self._argv[0], "--unshare-user", "--ro-bind", "/", "/", *mounts]
        with contextlib.suppress(subprocess.SubprocessError):
            trial += ["/bin/bash", "-c", ""]
            subprocess.run(trial, cwd="/", env={}, capture_output=True, timeout=5, check=True)
            return folders
        return None

    def try_an_image(self, workspace: Workspace) -> None:
        """Raise SandboxError unless the unused *workspace* can have an overlay as its root."""
        empty = root.Root([workspace.add_folder("empty")], {}, MOUNT_POINT)
        before, mount = root.mounting(workspace, empty, "--overlay-src" in self._usage)
        argv = [*before, self._argv[0], "--unshare-user", *mount]
        argv += [word for folder in SYSTEM_FOLDERS for word in ("--ro-bind-try", folder, folder)]
        try:
            # Without these attributes it mounts, but a folder of the image cannot be replaced.
            os.setxattr(workspace.add_folder("root"), "user.trial", b"")
            done = subprocess.run(
                [*argv, "/bin/bash", "-c", ""],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                env={},
                timeout=20,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as exc:
            raise SandboxError(getattr(exc, "strerror", None) or "a trial took too long") from exc
        if done.returncode:
            raise SandboxError(done.stderr.decode(errors="replace").strip())

    def close(self) -> None:
        """Nothing is held between sandboxes."""


def _own_devices(workspaces: Workspaces) -> list[str]:
    """Root owns the host's device files, and could chmod them through their mounts.

    These belong to a user that does not exist inside, so all jobs can share them.
    """
    folder, devices = f"{workspaces.folder()}/dev", (*DEVICES, "/dev/tty")
    nodes = {folder + device.removeprefix("/dev"): device for device in devices}
    if not os.path.isdir(folder):
        if os.statvfs(workspaces.tmpdir).f_flag & os.ST_NODEV:
            raise SandboxError("as root it needs a TMPDIR that is not mounted nodev")
        draft = workspaces.make_folder()
        for node, device in nodes.items():
            os.mknod(
                path := draft + node.removeprefix(folder), stat.S_IFCHR, os.stat(device).st_rdev
            )
            os.chmod(path, 0o666)
            os.chown(path, _NOBODY, _NOBODY)
        os.rename(draft, folder)
    return [word for node, device in nodes.items() for word in ("--dev-bind", node, device)]


def _resolver(policy: Policy) -> dict[str, bytes]:
    """What an image needs of this machine's /etc to find hosts."""
    found = {}
    for path in ("/etc/resolv.conf", "/etc/hosts") if policy.allow_network else ():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            found[path] = file.read()
    return found


def _users(home: str) -> bytes:
    """The users that exist inside: this one, and the owner of all that is not its own."""
    user, name = os.geteuid(), "user"
    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(user).pw_name
    users = {0: ("root", 0), _NOBODY: ("nobody", _NOBODY), user: (name, os.getegid())}
    lines = (f"{who}:x:{uid}:{gid}::{home}:/bin/bash\n" for uid, (who, gid) in users.items())
    return os.fsencode("".join(lines))


def _usage(program: str) -> str:
    try:
        return subprocess.check_output(
            [program, "--help"], cwd="/", env={}, timeout=5, text=True, stderr=subprocess.DEVNULL
        )
    except subprocess.SubprocessError:
        return ""


def _piped(data: bytes) -> int:
    theirs, ours = os.pipe()
    os.write(ours, data)
    os.close(ours)
    return theirs


def _overlay(folder: str) -> list[str]:
    """Show a folder's files. Its sockets and FIFOs become new ones, which lead nowhere."""
    return ["--overlay-src", folder, "--tmp-overlay", folder, "--remount-ro", folder]


def _reach_into(paths: Iterable[str], *folders: str) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for path in paths for folder in folders)
