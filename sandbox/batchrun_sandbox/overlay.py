"""A writable view of a folder that copies only what is changed.

The mount lives in namespaces that only this process's descriptors hold. So it outlasts each
sandbox that starts in them, and nothing is left mounted if the runner is killed.
"""

import contextlib
import os
import stat
import subprocess
import sys
from collections.abc import Iterator

from batchrun_sandbox import launcher, tree


class Overlay:
    def __init__(self, held: list[int], name: str, base: str, upper: str) -> None:
        self._held, self._base, self._upper = held, base, upper
        *namespaces, parent = (f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in held)
        self.namespaces = tuple(namespaces)  # user, then mount
        self.root = f"{parent}/{name}"

    def changed(self) -> Iterator[str]:
        """All that was written or deleted, and each folder that is new or replaces one."""
        for parent, folders, name, info in tree.walk(self._upper):
            path = "/".join([*folders, name])
            if not stat.S_ISDIR(info.st_mode) or not self._merely_leads(parent, name, path, info):
                yield path

    def _merely_leads(self, parent: int, name: str, path: str, info: os.stat_result) -> bool:
        """Whether a folder is the base's own, and here only for what changed below it."""
        try:
            attributes = os.listxattr(f"/proc/self/fd/{parent}/{name}", follow_symlinks=False)
            is_same = os.lstat(f"{self._base}/{path}").st_mode == info.st_mode
        except OSError:
            return False
        return is_same and "user.overlay.opaque" not in attributes

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())


def mount(base: str, target: str, upper: str, work: str) -> Overlay | None:
    if sys.platform != "linux":
        return None
    base = os.path.abspath(base)
    argv, env = launcher.command("mounter")
    with (
        subprocess.Popen(
            [*argv, target, base, upper, work],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=env,
            start_new_session=True,
        ) as mounter,
        contextlib.ExitStack() as on_failure,
    ):
        if not (mounter.stdout and mounter.stdout.read(1)):
            return None
        held = []
        parent, name = os.path.split(target)
        for part in ("ns/user", "ns/mnt", f"root{parent}"):
            try:
                held.append(os.open(f"/proc/{mounter.pid}/{part}", os.O_RDONLY))
            except (PermissionError, FileNotFoundError):
                return None
            on_failure.callback(os.close, held[-1])
        on_failure.pop_all()
    return Overlay(held, name, base, upper)
