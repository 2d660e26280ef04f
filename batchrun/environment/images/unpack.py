"""From an image's config and layers to a root that commands can run in."""

import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from batchrun.core.entries import Entry
from batchrun.environment.images import formats
from batchrun.environment.images.layers import Tree
from batchrun_sandbox.policy import SYSTEM_PATH
from batchrun_sandbox.workspace import MOUNT_POINT

_HOSTS = "127.0.0.1 localhost\n::1 localhost ip6-localhost\n"
# apt gives up if it cannot become its own user, and only root exists.
_FOR_APT = 'APT::Sandbox::User "root";\n'
_NOT_FOR_WORK = ("/proc/", "/dev/", "/sys/", "/batchrun/")
_MAX_ENV_BYTES = 100_000


def unpack(
    folder: str, parts: Iterable[Entry], max_bytes: int, check: Callable[[], None], runs: bool
) -> tuple[dict[str, str], str]:
    """Fill the empty *folder* from the config, then each layer. Returns Env and WorkingDir.

    Unless it *runs*, it is only copied from.
    """
    files, tree = (part.file for part in parts), Tree(folder, max_bytes, check)
    config = formats.decode(formats.document(next(files)), formats.Config, "config")
    for digest, file in zip(config.rootfs.diff_ids, files, strict=True):
        with file:
            tree.apply(file, digest)
    defaults = config.config or formats.Defaults()
    text = "".join([*(defaults.env or ()), defaults.working_dir or ""])
    if "\0" in text or len(text.encode()) > _MAX_ENV_BYTES:
        raise formats.damaged(f"its Env holds a NUL, or over {_MAX_ENV_BYTES:,} bytes")
    env = dict(entry.split("=", 1) for entry in defaults.env or () if "=" in entry)
    try:
        if runs:
            _furnish(tree, env.get("PATH", ""))
        work = tree.resolve(defaults.working_dir or "")
    except (FileExistsError, NotADirectoryError) as exc:
        raise formats.damaged("its /bin or /etc is not a folder") from exc
    return env, place_for(work)


def place_for(work: str) -> str:
    """Where the workspace is, given a resolved working folder."""
    return MOUNT_POINT if not work or f"{work}/".startswith(_NOT_FOR_WORK) else work


def _furnish(tree: Tree, search_path: str) -> None:
    places = (tree.resolve(f"{at}/bash") for at in f"/bin:{search_path}:{SYSTEM_PATH}".split(":"))
    if not (bash := next((path for path in places if stat.S_ISREG(tree.mode(path))), None)):
        raise ValueError(
            "it has no bash, which runs every command. Add that to the image, "
            "as with `apk add bash`, or a static build at /bin/bash."
        )
    if bash != tree.resolve("/bin/bash"):
        os.symlink(bash, tree.make_way("/bin/bash"))
    Path(tree.make_way("/etc/hosts")).write_text(_HOSTS)
    if tree.mode(tree.resolve("/etc/apt")):
        Path(tree.make_way("/etc/apt/apt.conf.d/99batchrun")).write_text(_FOR_APT)
    if not tree.mode("/root"):
        os.mkdir(tree.make_way("/root"), 0o700)
