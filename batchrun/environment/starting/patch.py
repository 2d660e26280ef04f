"""changes.patch: from the commit to what the job made of it, and back. These functions block.

Git works in a repository of its own, which borrows the objects of the cached checkout. Nothing
of the job's reaches it but the content of files, and the text of `.gitignore`.
"""

import contextlib
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from batchrun.core import jsontext
from batchrun.core.entries import EXECUTABLE, FILE, FOLDER, GONE, LINK, Entry, mode_of
from batchrun.core.git import Git
from batchrun.environment.changes import Baseline, Changes, Folder, outline
from batchrun.environment.staging import listed
from batchrun.environment.starting.checkout import object_format
from batchrun.environment.starting.states import Layer
from batchrun_sandbox import tree

NAME = "changes.patch"
_MAX_IGNORE_BYTES = 2**20
_MAX_INDEX_BYTES = 2**28
# What git takes for its own folder on some file system, and so refuses in a patch.
_is_refused = re.compile(r"(^|[/\\])(\.git|git~1)[. ]*($|[/\\:])", re.IGNORECASE).search
is_cache = re.compile(r"(^|/)(__pycache__|\.\w+_cache)/|^\.git/index$").search


class Patch(msgspec.Struct):
    file: BinaryIO
    files: int = 0
    left_out: list[str] = []  # what a workspace lacks if it is rebuilt from the patch
    reverted: list[str] = []  # what the job changed, and so made as it is in the commit
    emptied: list[str] = []  # folders, which no patch can hold
    warnings: list[str] = []


@contextlib.contextmanager
def _borrowing(checkout: str, commit: str, make_folder: Callable[[], str]) -> Iterator[Path]:
    folder = Path(make_folder())
    try:
        (folder / "tree").mkdir()
        Git(str(folder / "tree"))("init", "--quiet", "--template=", object_format(commit))
        alternates = folder / "tree/.git/objects/info/alternates"
        alternates.write_bytes(os.fsencode(f"{checkout}/.git/objects\n"))
        yield folder
    finally:
        tree.remove(str(folder))


def head_of(work: str) -> str | None:
    """The commit of a repository that someone else made, and that git is never run in."""
    view = Folder(work)

    def read(name: str) -> str:
        if mode_of(view.look(path := f".git/{name}")) not in (FILE, EXECUTABLE):
            return ""
        with view.open(path, FILE) as file:
            return file.read(_MAX_IGNORE_BYTES).decode(errors="replace").strip()

    if (head := read("HEAD")).startswith("ref: refs/") and ".." not in head and "\0" not in head:
        packed = re.search(rf"^(\w+) {re.escape(head[5:])}$", read("packed-refs"), re.MULTILINE)
        head = read(head[5:]) or (packed[1] if packed else "")
    if not (re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", head) and view.has_folder(".git/objects")):
        return None
    return head


def pack_of(work: str, commit: str, make_folder: Callable[[], str]) -> Iterator[Entry]:
    """Of the commit alone. Git is given the objects, and nothing else of that repository."""
    for path, info in Folder(work).scan(".git/objects"):
        if mode_of(info) not in (FILE, EXECUTABLE) or path.endswith("alternates"):
            raise ValueError("its objects may lead outside the image")
    with _borrowing(work, commit, make_folder) as folder:
        with open(folder / "pack", "wb") as pack:
            wanted = f"--shallow {commit}\n{commit}\n".encode()
            Git(str(folder / "tree"))(
                "pack-objects", "--revs", "--stdout", stdin=wanted, stdout=pack
            )
        yield Entry("pack", FILE, open(folder / "pack", "rb"))  # noqa: SIM115


class Maker(msgspec.Struct, frozen=True, kw_only=True):
    view: Folder
    baseline: Baseline
    checkout: Layer
    commit: str
    max_bytes: int
    make_folder: Callable[[], str]
    is_from_checkout: bool  # or else the job's files were an image's

    def make(self) -> Patch:
        patch, changes = Patch(io.BytesIO()), self.baseline.changes()
        wanted = {path: mode for path, mode in changes.items() if ".git" not in path.split("/")}
        if wanted:
            with _borrowing(self.checkout.path, self.commit, self.make_folder) as folder:
                wanted = self._choose(wanted, folder / "tree", patch.warnings)
                if wanted:
                    patch.file = self._diff(wanted, folder)
                if wanted and self.is_from_checkout:
                    self._note_mixed(wanted, folder, patch)
        patch.files = len(wanted) - len(patch.reverted)
        patch.emptied = [name for name in self.baseline.emptied if not _is_refused(name)]
        patch.left_out = [path for path in changes if path not in wanted and not is_cache(path)]
        if deep := self.baseline.too_deep:
            patch.warnings.append(f"The patch leaves out what is nested too deep: {listed(deep)}.")
        return patch

    def holds(self, changes: Changes) -> Changes:
        """Those of the job's *changes* that its patch has."""
        with _borrowing(self.checkout.path, self.commit, self.make_folder) as folder:
            return self._choose(changes, folder / "tree", [])

    def _choose(self, changes: Changes, scratch: Path, warnings: list[str]) -> Changes:
        original = Folder(self.checkout.path)
        committed = {path: outline(original.look(path)) for path in changes}
        new = [path for path, mode in changes.items() if mode and not committed[path]]
        ignored = self._ignored(new, original, scratch)
        chosen, room = {}, self.max_bytes
        refused, too_large = [], []
        for path, mode in changes.items():
            if path in ignored or not (mode or committed[path]):
                continue
            size = info.st_size if mode and (info := self.view.look(path)) else 0
            is_linked_modules = mode == LINK and path.lower().endswith(".gitmodules")
            if _is_refused(path) or is_linked_modules or _in_submodule(path, original):
                refused.append(path)
            elif size > room:
                too_large.append(path)
            else:
                chosen[path], room = mode, room - size
        for text, paths in (
            (
                "The patch leaves out what is in a submodule, or has a name that git refuses",
                refused,
            ),
            ("The patch leaves out what passes --max-workspace-size", too_large),
        ):
            warnings += [f"{text}: {listed(paths)}."] if paths else []
        return chosen

    def _note_mixed(self, changes: Changes, folder: Path, patch: Patch) -> None:
        """Of the files that did not start as they are in the commit."""
        original, at_start = Folder(self.checkout.path), self.baseline.at_start
        mixed = [
            p for p, mode in changes.items() if mode and at_start(p) != outline(original.look(p))
        ]
        if not mixed:
            return
        command = "diff-tree", "-r", "--name-only", "--no-renames", "-z"
        held = set(Git(str(folder / "tree")).paths(*command, self.commit, "refs/heads/job", "--"))
        patch.reverted = [path for path in mixed if path not in held]
        if names := listed([path for path in mixed if path in held]):
            patch.warnings.append(
                f"The patch also has what files, inputs or the set-up wrote in: {names}."
            )

    def _ignored(self, new: list[str], original: Folder, scratch: Path) -> set[str]:
        """As `git add --all` would have it, less what the set-up installed."""
        folders = {folder for path in new for folder in _folders_above(path)}
        installed = {f for f in folders if not original.has_folder(f) and self._is_installed(f)}
        ignored = {path for path in new if installed.intersection(_folders_above(path))}
        has_rules = False
        for folder in folders:
            name = os.path.join(folder, ".gitignore")
            if mode_of(self.view.look(name)) in (FILE, EXECUTABLE) and not _is_refused(name):
                (scratch / folder).mkdir(parents=True, exist_ok=True)
                with self.view.open(name, FILE) as file:
                    has_rules |= bool((scratch / name).write_bytes(file.read(_MAX_IGNORE_BYTES)))
        if has_rules:
            # With "./", a name that begins with a colon is no pattern.
            asked = b"".join(b"./%s\0" % os.fsencode(path) for path in new)
            command = "check-ignore", "--no-index", "--stdin", "-z"
            ignored |= {path[2:] for path in Git(str(scratch)).paths(*command, stdin=asked)}
        return ignored - self._added() if ignored else ignored

    def _is_installed(self, folder: str) -> bool:
        name = folder.rpartition("/")[2]
        if name == "node_modules":
            return self.baseline.had_folder(folder)
        return name == "__pycache__" or bool(self.baseline.at_start(f"{folder}/pyvenv.cfg"))

    def _added(self) -> set[str]:
        """The paths in the job's index, where `git add --force` puts an ignored file."""
        info = self.view.look(".git/index")
        if mode_of(info) != FILE or outline(info) == self.baseline.at_start(".git/index"):
            return set()
        with self.view.open(".git/index", FILE) as file:
            return set(_index_paths(file.read(_MAX_INDEX_BYTES), len(self.commit) // 2))

    def _diff(self, changes: Changes, folder: Path) -> BinaryIO:
        git, converted = Git(str(folder / "tree")), set(self.checkout.record.crlf)
        with open(folder / "stream", "w+b") as stream:
            stream.write(b"commit refs/heads/job\ncommitter job <> 0 +0000\ndata 0\n")
            stream.write(b"from %s\n" % self.commit.encode())
            for path, mode, file in self.view.entries(changes):
                name = b'"%s"' % b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
                if mode == GONE:
                    stream.write(b"D %s\n" % name)
                    continue
                with file:
                    content = file
                    if converted and jsontext.repair_text(path) in converted:
                        content = io.BytesIO(file.read().replace(b"\r\n", b"\n"))
                    size = content.seek(0, os.SEEK_END)
                    content.seek(0)
                    stream.write(b"M %o inline %s\ndata %d\n" % (mode, name, size))
                    shutil.copyfileobj(content, stream)
            stream.seek(0)
            git("-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", stdin=stream)
        with open(folder / NAME, "wb") as file:
            options = "-r", "--patch", "--binary", "--no-renames"
            git("diff-tree", *options, self.commit, "refs/heads/job", "--", stdout=file)
        return open(folder / NAME, "rb")


def _folders_above(path: str) -> list[str]:
    return ["", *(path[: slash.start()] for slash in re.finditer("/", path))]


def _in_submodule(path: str, original: Folder) -> bool:
    """In a checkout, only a submodule is an empty folder."""
    empty = (f for f in _folders_above(path)[1:] if original.has_folder(f))
    return any(original.is_empty(folder) for folder in empty)


def _index_paths(index: bytes, hash_bytes: int) -> Iterator[str]:
    """Of versions 2 and 3, which git writes unless it is told otherwise."""
    at, is_known = 12, index[:8] in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")
    for _ in range(int.from_bytes(index[8:12]) if is_known else 0):
        flags = at + 40 + hash_bytes
        name = flags + (4 if int.from_bytes(index[flags : flags + 1]) & 0x40 else 2)
        if (end := index.find(b"\0", name)) < 0:
            return
        yield os.fsdecode(index[name:end])
        at += (end - at + 8) & ~7


def unpack(
    checkout: str, commit: str, parts: Iterable[Entry], make_folder: Callable[[], str]
) -> Iterator[Entry]:
    """The files that a turn changed, as they are after its patch."""
    *others, (_, _, patch) = parts
    reverted = {name for name, mode, _ in others if mode == GONE}
    with patch:
        is_empty = not patch.read(1)
        patch.seek(0)
        if reverted or not is_empty:
            with _borrowing(checkout, commit, make_folder) as folder:
                shutil.copytree(f"{checkout}/.git/info", folder / "tree/.git/info")
                yield from _patched(folder, commit, None if is_empty else patch, reverted)
    yield from (entry for entry in others if entry.mode == FOLDER)


def _patched(
    folder: Path, commit: str, patch: BinaryIO | None, reverted: set[str]
) -> Iterator[Entry]:
    git = Git(str(folder / "tree"))
    git("read-tree", commit)
    if patch:
        with open(folder / NAME, "wb") as copy:
            shutil.copyfileobj(patch, copy)
        git("apply", "--cached", "--whitespace=nowarn", str(folder / NAME))
    lines = git.paths("diff-index", "--cached", "-z", "--no-renames", commit, "--")
    modes = (int(line.split()[1], 8) for line in lines[::2])
    changes = dict(zip(lines[1::2], modes, strict=True))
    for line in git.paths("ls-files", "-z", "--stage") if reverted else ():
        head, _, path = line.partition("\t")
        if jsontext.repair_text(path) in reverted:
            changes[path] = int(head.split()[0], 8)
    names = b"".join(os.fsencode(path) + b"\0" for path in changes if changes[path])
    git("checkout-index", "-z", "--stdin", stdin=names)
    return Folder(str(folder / "tree")).entries(changes)
