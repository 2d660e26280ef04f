import os
import shutil
from pathlib import Path

import pytest

from tests.support.helpers import missing
from tests.support.repos import make_repo, shell_model


@pytest.fixture(autouse=True)
def tools_of_the_system(isolated, monkeypatch):
    if not shutil.which("git"):
        missing("git")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


@pytest.fixture
def repo(server):
    """A repository named `repo`, and a model that runs its prompt as a command."""
    server.script = shell_model
    files = {"a.txt": "one\n", "src/calc.py": "VALUE = 1\n", "src/deep/b.txt": "two\n"}
    return make_repo(Path("repo"), files | {".gitignore": "*.log\nbuild/\n"})


@pytest.fixture(params=["bwrap", "landlock"])
def backend(request, monkeypatch):
    """One keeps the workspace's path and the other does not."""
    monkeypatch.setenv("BATCHRUN_SANDBOX", request.param)
    return request.param


@pytest.fixture
def work(run, repo):
    """Run one command as a job on the repository, into `out`, and return its row."""

    def run_command(command, settings=None, **fields):
        job = {"id": "j", "prompt": command, "tools": "bash", "from_repo": "repo", **fields}
        (row,) = run([job], out="out", resume=True, **(settings or {})).results()
        return row

    return run_command
