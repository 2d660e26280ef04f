"""A run's patches as branches. No working tree, index, existing branch or hook is touched."""

import os
import re
import tempfile
from pathlib import Path

from batchrun.core import jsontext
from batchrun.core.git import Git, GitError
from batchrun.core.result import Result
from batchrun.store.folder import Place
from batchrun.store.reader import StoredRun

_NOTHING_RUNS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
_NOT_IN_A_BRANCH = re.compile(
    r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|(^|(?<=/))[./-]|(\.lock|\.)(?=/|$)|/$"
)


def patch_of(run: StoredRun, row: Result) -> Path | None:
    name = Place.of(row.trace or "").artifact("changes.patch")
    path = (run.path / name).resolve()
    return (
        path if name in row.artifacts and path.is_relative_to(run.path) and path.is_file() else None
    )


def branch_named(text: str) -> str:
    return _NOT_IN_A_BRANCH.sub("_", text)


def commit(repo: str, row: Result, patch: Path, branch: str) -> bool:
    """Returns whether the branch is new. Raises GitError, also if it holds something else."""
    base, ref, plain = row.base_commit or "", f"refs/heads/{branch}", Git(repo, is_users=True)
    if not re.fullmatch("[0-9a-f]+", base):
        raise GitError("its row has no base_commit, as in runs of earlier releases")

    def git(*words: str, may_find_nothing: bool = False) -> str:
        return plain(*_NOTHING_RUNS, *words, may_find_nothing=may_find_nothing).decode().strip()

    with tempfile.TemporaryDirectory() as scratch:
        plain.use_index(f"{scratch}/index")
        git("read-tree", base)
        git("apply", "--cached", "--whitespace=nowarn", str(patch))
        tree = git("write-tree")
    if git("rev-parse", "--verify", "--quiet", ref, may_find_nothing=True):
        if git("log", "-1", "--no-show-signature", "--format=%T %P", ref, "--") != f"{tree} {base}":
            raise GitError(f"{branch} exists, with other changes. Name another with --branch")
        return False
    has_identity = git("config", "user.email", may_find_nothing=True)
    identity = (
        () if has_identity else ("-c", "user.name=batchrun", "-c", "user.email=batchrun@localhost")
    )
    subject = jsontext.shorten(row.id.replace("\0", ""), 70)
    message = "-m", subject, "-m", f"By {row.model or 'no model'}, in batchrun's run {row.run_id}."
    made = git(*identity, "commit-tree", "--no-gpg-sign", "-p", base, *message, tree)
    git(*identity, "update-ref", "--no-deref", ref, made, "")  # which it must not have been before
    return True
