"""A repository made from a pack, so that it has nothing but one commit and its history."""

from collections.abc import Callable, Iterable
from pathlib import Path

from batchrun.core import jsontext
from batchrun.core.entries import Entry
from batchrun.core.git import Git
from batchrun.environment.staging import listed
from batchrun.environment.starting.cache import CacheRecord

# A view of the checkout has other inodes, which would make git read every file again.
_CONFIG = """\
[core]
\tcheckStat = minimal
\ttrustctime = false
[gc]
\tauto = 0
"""
_SUBMODULE = "160000 "
_SHA256_DIGITS = 64


def object_format(commit: str) -> str:
    return f"--object-format={'sha256' if len(commit) == _SHA256_DIGITS else 'sha1'}"


def build(
    folder: str, pinned: str, pack: Iterable[Entry], check: Callable[[], None]
) -> CacheRecord:
    """Fill the empty *folder*. This blocks."""
    git, dot_git = Git(folder, check=check), Path(folder, ".git")
    commit = pinned.rpartition("@")[2]
    git("init", "--quiet", "--template=", "--initial-branch=main", object_format(commit))
    with (dot_git / "config").open("a") as config:
        config.write(_CONFIG)
    (dot_git / "info").mkdir()
    # Of the conversions that need no program, only that of line ends is undone for the patch.
    (dot_git / "info/attributes").write_text("* -ident -working-tree-encoding\n")
    for entry in pack:
        with entry.file:
            git("index-pack", "--stdin", stdin=entry.file)
    if not git("rev-parse", "--verify", "--quiet", f"{commit}^1^{{tree}}", may_find_nothing=True):
        (dot_git / "shallow").write_text(f"{commit}\n")
    (dot_git / "refs/heads/main").write_text(f"{commit}\n")
    git("-c", "checkout.workers=0", "read-tree", "--reset", "-u", "HEAD")

    record = CacheRecord(kind="checkout", source=pinned)
    staged = [line.partition("\t") for line in git.paths("ls-files", "-z", "--stage")]
    if submodules := [path for head, _, path in staged if head.startswith(_SUBMODULE)]:
        record.notes.append(
            f"Submodules are empty folders in the workspace: {listed(submodules)}. "
            "If the job needs their files, add them with inputs."
        )
    if any(path.endswith(".gitattributes") for *_, path in staged):
        if large := git.paths("ls-files", "-z", ":(attr:filter=lfs)"):
            record.notes.append(
                f"Git LFS files are pointers in the workspace: {listed(large)}. "
                "If the job needs their content, add it with inputs."
            )
        for line in git.paths("ls-files", "-z", "--eol", ":(attr:eol=crlf)"):
            head, _, path = line.partition("\t")
            if head.split()[:2] == ["i/lf", "w/crlf"]:
                record.crlf.append(jsontext.repair_text(path))
    return record
