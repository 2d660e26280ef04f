"""An image as the root of a sandbox: an overlay, whose changes belong to one workspace."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from batchrun_sandbox import tree
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.policy import SYSTEM_PATH
from batchrun_sandbox.process import can_be_sealed
from batchrun_sandbox.workspace import Workspace

OPAQUE = "user.overlay.opaque"
# By links in the working folder, since a real name may hold a comma.
_MOUNT = """cd "$1" && PATH=/usr/bin:/bin mount -n -t overlay -o "$2" overlay merged || exit
shift 2; exec "$@\""""


@dataclass(frozen=True)
class Root:
    layers: Sequence[str]  # folders that nobody changes, the lowest first
    env: Mapping[str, str]
    work: str  # where commands find the workspace
    has_own_tmp: bool = False  # /tmp is the image's, and not the scratch folder
    start: str | None = None  # where commands begin, if not in the workspace


def variables(root: Root, home: str) -> dict[str, str]:
    """Of the image's own, only those that no launcher outside the sandbox would see."""
    own = {name: value for name, value in root.env.items() if can_be_sealed(name)}
    git = {"GIT_CONFIG_NOSYSTEM": "0", "GIT_CONFIG_SYSTEM": f"{home}/.gitconfig"}  # an identity
    return {"HOME": "/root", "TMPDIR": "/tmp" if root.has_own_tmp else home, **git, **own}


def clear_the_way(workspace: Workspace, folders: Iterable[str], files: Mapping[str, bytes]) -> None:
    """Make each path a real one, while no process of the workspace is alive.

    A link on the way, the image's or a command's, would redirect a mount to outside the root.
    """
    upper = workspace.add_folder("root")
    tree.keep_usable(upper)
    for folder in {*folders, *map(os.path.dirname, files)}:
        path = upper
        for part in filter(None, folder.split("/")):
            path += f"/{part}"
            try:
                os.mkdir(path, 0o755)
            except FileExistsError:
                if not stat.S_ISDIR(os.lstat(path).st_mode):
                    os.unlink(path)
                    os.mkdir(path, 0o755)
                tree.keep_usable(path)
    for name, content in files.items():
        with contextlib.suppress(FileNotFoundError):
            is_folder = stat.S_ISDIR(os.lstat(path := upper + name).st_mode)
            (tree.remove if is_folder else os.unlink)(path)
        with open(upper + name, "xb") as file:
            file.write(content)


def mounting(workspace: Workspace, root: Root, has_overlay: bool) -> tuple[list[str], list[str]]:
    """What comes before bubblewrap, and its first mount. Older ones have no --overlay."""
    upper, work = workspace.add_folder("root"), workspace.add_folder("root.work")
    if has_overlay:
        sources = [word for layer in root.layers for word in ("--overlay-src", layer)]
        return [], [*sources, "--overlay", upper, work, "/"]
    if not (unshare := shutil.which("unshare", path=SYSTEM_PATH)):
        raise SandboxError("a bubblewrap older than 0.11 needs util-linux's unshare and mount")
    os.mkdir(here := f"{work}/{len(os.listdir(work))}")  # a volatile mount's cannot be used again
    for name in ("work", "merged"):
        os.mkdir(f"{here}/{name}")
    for number, folder in enumerate([upper, *reversed(root.layers)]):
        os.symlink(folder, f"{here}/{number}")
    lower = ":".join(str(number + 1) for number in range(len(root.layers)))
    options = f"lowerdir={lower},upperdir=0,workdir=work,userxattr,volatile"
    before = [unshare, "-Urm", "/bin/sh", "-c", _MOUNT, "sh", here, options]
    return before, ["--bind", f"{here}/merged", "/"]


def forget_resolver(workspace: Workspace) -> None:
    """This machine's hosts and name servers were lent only for as long as the network was."""
    if stat.S_ISDIR(_mode(etc := workspace.add_folder("root") + "/etc")):
        tree.keep_usable(etc)
        for path in (f"{etc}/hosts", f"{etc}/resolv.conf"):
            if stat.S_ISREG(_mode(path)):
                os.unlink(path)


def _mode(path: str) -> int:
    return os.lstat(path).st_mode if os.path.lexists(path) else 0


def keep_changes(workspace: Workspace, target: str) -> None:
    """Make the empty *target* a layer, of what commands did to the root. That ends its use."""
    upper, deleted, replaced = workspace.add_folder("root"), [], []
    tree.keep_usable(upper)
    folders = [""]
    for folder in folders:
        for path in (f"{folder}/{name}" for name in os.listdir(upper + folder)):
            if stat.S_ISDIR(mode := os.lstat(upper + path).st_mode):
                os.chmod(upper + path, mode & 0o1777 | stat.S_IRWXU)
                folders.append(path)
                replaced += [path] if OPAQUE in os.listxattr(upper + path) else []
            elif stat.S_ISREG(mode):
                os.chmod(upper + path, mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)
            elif stat.S_ISCHR(mode):
                deleted.append(path)
                os.unlink(upper + path)  # they are hard links of one device, which cannot be copied
    tree.copy(upper, target)
    try:
        for path in deleted:
            os.mknod(target + path, stat.S_IFCHR, 0)
        for path in replaced:
            os.setxattr(target + path, OPAQUE, b"y")
    except OSError as exc:
        if exc.errno not in (errno.EPERM, errno.EOPNOTSUPP):
            raise
        raise SandboxError(
            "the cache cannot note what the set-up deleted. Set --cache-dir to a local disk."
        ) from exc
