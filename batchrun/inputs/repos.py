"""Which commit a job's `from_repo` names. The repository is only ever read."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from batchrun.core import jsontext
from batchrun.core.errors import Note
from batchrun.core.git import Git, GitError
from batchrun.inputs.files import Inputs
from batchrun.settings.sources import Config
from batchrun.store.folder import MANIFEST
from batchrun.store.manifest import read_manifest

_STAYS = (
    "{} has changed, and this run stays on commit {:.12}. "
    "To run its jobs again on the present one, pass --forget commits."
)


class Repos:
    def __init__(self, config: Config, inputs: Inputs, warn: Callable[[str], None]) -> None:
        self._base, self._settings = config.base, config.settings
        self._inputs, self._warn = inputs, warn
        self.commits: dict[str, str] = {}  # by `from_repo` as it is written
        if (run := config.commits_of) and (run / MANIFEST).exists():
            self.commits |= read_manifest(run).commits
        self.pin = functools.lru_cache(maxsize=4096)(self._pin)

    def _pin(self, written: str) -> str:
        """PATH or PATH@REF as the real path and the commit. Raises ValueError."""
        name, ref = self._split(written)
        folder = self._inputs.folder("from_repo", name, written == self._settings.from_repo)
        if jsontext.repair_text(str(folder)) != str(folder):
            raise ValueError(f"from_repo: the real path of {name} is not UTF-8. Rename it.")
        git = Git(str(folder), is_users=True)
        try:
            commit = _commit_of(git, ref)
            if (before := self.commits.get(written, commit)) != commit and _commit_of(git, before):
                self._warn(Note(_STAYS.format(written[:200], commit := before)))
        except GitError as exc:
            fix = "It needs git, and the top folder of a repository."
            raise ValueError(f"from_repo: cannot read {name}: {exc}. {fix}") from exc
        if not commit:
            raise ValueError(f"from_repo: {name} has no commit {ref[:80]!r}. Fetch or correct it.")
        if commit != ref:
            self.commits[written] = commit
        if any(folder.is_relative_to(Path(top).resolve()) for top in self._settings.allow_read):
            self._warn(
                "--allow-read lets commands read a from_repo's original, later commits included."
            )
        return f"{folder}@{commit}"

    def _split(self, written: str) -> tuple[str, str]:
        """Both a path and a ref may hold an @, so the longest path that exists is meant."""
        name = written
        while not os.path.isdir(self._base / name):
            if not (name := name.rpartition("@")[0]):
                is_remote = "://" in written or written.startswith("git@")
                # An address may hold a password.
                what = "an address is not a local repository. Clone it first"
                if not is_remote:
                    what = f"there is no folder {written[:200]}. Paths are relative to {self._base}"
                raise ValueError(f"from_repo: {what}.")
        return name, written[len(name) + 1 :] or "HEAD"


def _commit_of(git: Git, ref: str) -> str:
    """Empty if there is none."""
    options = "--verify", "--quiet", "--end-of-options"
    commit = git("rev-parse", *options, f"{ref}^{{commit}}", may_find_nothing=True).strip()
    return commit.decode() if commit.isalnum() else ""


def pack(pinned: str, tmpdir: str, check: Callable[[], None]) -> BinaryIO:
    """The commit with its history, or alone where a clone has only part of that. This blocks."""
    folder, _, commit = pinned.rpartition("@")
    git = Git(folder, is_users=True, check=check)
    is_shallow = git("rev-parse", "--is-shallow-repository").strip() == b"true"
    of_partial = r"^(remote\..*\.promisor|extensions\.partialclone)$"
    is_partial = git("config", "--get-regexp", of_partial, may_find_nothing=True)
    wanted = f"--shallow {commit}\n" * bool(is_shallow or is_partial) + f"{commit}\n"
    with tempfile.TemporaryFile(dir=tmpdir) as revs, tempfile.TemporaryFile(dir=tmpdir) as file:
        revs.write(wanted.encode())
        revs.seek(0)
        git("pack-objects", "--revs", "--stdout", "--delta-base-offset", stdin=revs, stdout=file)
        file.seek(0)
        return open(os.dup(file.fileno()), "rb")
