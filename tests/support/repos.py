"""Git repositories for jobs to work on."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.server import steps
from tests.support.wire import Say, call

AS_SOMEONE = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
COMMIT = f"git {' '.join(AS_SOMEONE)} commit -qm work"


def git(folder, *words):
    command = ["git", "-C", folder, *AS_SOMEONE, *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def make_repo(folder, files):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-q", "-b", "main")
    commit(folder, files)
    return folder


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "more")
    return git(folder, "rev-parse", "HEAD")


def shell_model(request):
    """Runs the prompt as a command, and answers with its output."""
    return steps(call("bash", command=request.prompt), Say("".join(request.results)))(request)


def clone(repo):
    git(".", "clone", "-q", repo, folder := tempfile.mkdtemp(dir="."))
    return Path(folder)


def patch_of(name="j"):
    return Path("out/artifacts", name, "changes.patch").absolute()


def patched(repo, name="j"):
    """The tree that the job's patch makes of a new clone."""
    git(folder := clone(repo), "apply", "--allow-empty", patch_of(name))
    return tree_of(folder)


def tree_of(folder, skip=".git"):
    """Each file's run bit and content, or a link's target."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != skip]
        for path in (Path(parent, name) for name in (*folders, *names)):
            if path.is_symlink():
                found[str(path.relative_to(folder))] = os.readlink(path)
            elif path.is_file():
                found[str(path.relative_to(folder))] = path.stat().st_mode & 64, path.read_bytes()
    return found
