"""Mounts an overlay in namespaces of its own, which takes no privilege.

It then waits, so that the runner can take hold of them.
"""

import os
import sys

from batchrun_sandbox.launcher.syscalls import call

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_NOSUID, MS_NODEV = 2, 4


def main() -> None:
    """Arguments: the mount point, then the base, upper and work folders."""
    target, *layers = sys.argv[1:]
    # Without these attributes the mount succeeds, but a folder of the base cannot be replaced.
    os.setxattr(layers[2], "user.trial", b"")
    user, group = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    # By descriptor, since a name may hold a comma. Unless volatile, unmounting syncs the disk.
    base, upper, work = (f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in layers)
    options = f"lowerdir={base},upperdir={upper},workdir={work},userxattr,volatile"
    kind, flags = b"overlay", MS_NOSUID | MS_NODEV
    call("mount", kind, os.fsencode(target), kind, flags, options.encode())
    os.write(1, b".")
    os.read(0, 1)
    os._exit(0)
