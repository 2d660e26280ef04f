"""What a kept workspace's files do not say, so that it can be put back for another check.

These functions block.
"""

import stat

from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.workspace import staging
from batchrun_sandbox import tree
from batchrun_sandbox.workspace import Workspace

Snapshot = dict[str, tuple[int, int, int]]  # by path: mode, size and time of change


def take(workspace: Workspace) -> Snapshot:
    found: Snapshot = {}
    if workspace.folders:
        for _, folders, name, info in tree.walk(workspace.path):
            if len(found) > 2 * staging.MAX_KEPT_FILES:
                break
            if not stat.S_ISDIR(info.st_mode):
                found["/".join([*folders, name])] = info.st_mode, info.st_size, info.st_mtime_ns
    return found


def describe(before: Snapshot, workspace: Workspace, kept: list[str]) -> Json:
    """The `workspace` event. *before* was taken ahead of the check, and *kept* after it."""
    after = take(workspace)
    is_whole = len(kept) == len(after) and all(map(staging.keeps_its_name, after))
    changed = [name for name in before if after.get(name) != before[name]]
    event = {
        "is_whole": is_whole,  # no link, and nothing left out or renamed
        "executable": [name for name, (mode, *_) in before.items() if mode & stat.S_IXUSR],
        "added_by_check": [name for name in after if name not in before],
        "changed_by_check": [name for name in changed if "__pycache__/" not in name],
    }
    return dict(jsontext.repair(event)[0])
