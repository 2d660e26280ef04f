"""File access against the traps that a command can set."""

import contextlib
import os
import subprocess
import threading
from pathlib import Path

import pytest

from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.workspace import Workspaces


@pytest.fixture
def outside():
    Path("canary").write_text("secret")
    return Path.cwd()


@pytest.fixture
def workspace(workspaces, outside):
    made = workspaces.new()
    root = Path(made.path)
    (root / "link").symlink_to(outside / "canary")
    (root / "door").symlink_to(outside)
    (root / "hard").hardlink_to(outside / "canary")
    os.mkfifo(root / "fifo")
    return made


@pytest.mark.parametrize("path", ["link", "door/canary", "fifo"])
def test_only_regular_files_inside_are_read(workspace, path):
    with pytest.raises(SandboxError):
        workspace.open(path)


@pytest.mark.parametrize("path", ["link", "hard", "fifo"])
def test_a_write_replaces_a_trap_and_does_not_go_through_it(workspace, path):
    workspace.write(path, [b"new"])
    with workspace.open(path) as file:
        assert file.read() == b"new"
    assert Path("canary").read_text() == "secret"


def test_a_linked_folder_is_neither_written_listed_nor_emptied(workspace):
    with pytest.raises(SandboxError, match="links are not followed"):
        workspace.write("door/new", [b""])
    with pytest.raises(SandboxError):
        workspace.entries("door", 10)
    assert list(workspace.files()) == ["hard"]
    workspace.remove()
    assert os.listdir() == ["canary"]


def test_swapping_a_folder_for_a_link_never_leaks(workspace):
    workspace.write("real/canary", [b"harmless"])
    root, is_done = Path(workspace.path), threading.Event()

    def swap():
        while not is_done.is_set():
            for name in ("real", "door"):
                (root / name).rename(root / "swapped")
                (root / "swapped").rename(root / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    seen = set()
    for attempt in range(300_000):
        with contextlib.suppress(SandboxError), workspace.open("swapped/canary") as file:
            seen.add(file.read())
        if seen and attempt > 5000:
            break
    is_done.set()
    swapper.join()
    assert seen == {b"harmless"}


def test_a_sweep_takes_a_dead_runs_folder_and_no_other(workspaces):
    live = workspaces.new().path
    Path(workspaces.tmpdir, "batchrun-workspaces-dead/1").mkdir(parents=True)
    Path(workspaces.tmpdir, "unrelated").mkdir()
    Workspaces(workspaces.tmpdir, 1).sweep()
    assert set(os.listdir(workspaces.tmpdir)) == {Path(live).parent.name, "unrelated"}


def test_a_hard_linked_file_is_read(workspaces):
    workspace = workspaces.new()
    workspace.write("built", [b"program"])
    os.link(f"{workspace.path}/built", f"{workspace.path}/installed")
    with workspace.open("installed") as file:
        assert file.read() == b"program"


def test_a_copy_keeps_modes_links_and_times(workspaces):
    script = """mkdir -p base/a/b; cd base; echo x >a/f; ln a/f g; ln -s nowhere l; mkfifo p
        chmod 751 g; touch -d 2001-01-01 g a; chmod 500 a"""
    subprocess.run(["bash", "-ec", script], check=True)
    workspace = workspaces.new()
    workspace.copy_from("base")

    def listing(top):
        found = ((name, os.lstat(f"{top}/{name}")) for name in ("a", "a/b", "a/f", "g", "l", "p"))
        return {name: (info.st_mode, info.st_mtime_ns, info.st_nlink) for name, info in found}

    assert listing(workspace.root) == listing("base")
    assert not os.path.samefile(f"{workspace.root}/g", "base/g")
