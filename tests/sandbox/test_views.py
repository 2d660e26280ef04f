"""A workspace that is laid out on a base: an overlay, or a copy with the same results."""

import os
import subprocess
from pathlib import Path

import pytest

from batchrun_sandbox import tree
from tests.support.helpers import missing

pytestmark = pytest.mark.anyio
BASE = """mkdir -p 'ba,se:' && cd 'ba,se:' && mkdir same edited gone replaced to_file
for folder in *; do echo old >$folder/f; done; echo old >to_folder; echo 'echo ran' >run
ln -s same/f link; chmod 750 run; touch -d @86400 run; head -c 3M /dev/zero >big"""
WORK = """set -e; echo new >>edited/f; rm -r gone replaced to_file to_folder; touch to_file
mkdir replaced to_folder added; touch {replaced,to_folder,added}/g; ./run; cat link
stat -c '%a %Y' run; git init -q ~/r; id -u"""


def content(top):
    return subprocess.check_output(["find", ".", "-printf", "%p %m %s %T@\n"], cwd=top)


@pytest.fixture
def base():
    subprocess.run(["bash", "-ec", BASE], check=True)
    return os.path.abspath("ba,se:")


@pytest.fixture(params=["overlay", "copy"])
def view(request, shell, base):
    if request.param == "copy":
        shell.workspace.copy_from(base)
    elif not shell.workspace.overlay_on(base):
        missing("overlays in a user namespace")
    yield shell.workspace
    shell.workspace.remove()


async def test_commands_and_file_tools_share_the_view_and_the_base_stays(shell, view, base):
    before = content(base)
    # The base is larger than the limit, and is not the job's to pay for.
    done = await shell(WORK, max_workspace_bytes=2**21)
    assert (done.output, done.exit_code) == (f"ran\nold\n750 86400\n{os.geteuid()}\n", 0)
    with view.open("edited/f") as file:
        assert file.read() == b"old\nnew\n"
    view.write("same/written", [b"by a tool\n"])
    assert (await shell("cat same/written; ls replaced")).output == "by a tool\ng\n"
    new = {"replaced/g", "to_folder/g", "added/g", "to_file", "same/written", "edited/f"}
    assert set(view.files()) == new | {"same/f", "run", "big"}
    assert Path(view.root, "link").read_text() == "old\n"
    assert content(base) == before
    if view.overlay:
        assert set(view.changed()) == new | {"gone", "replaced", "to_folder", "added"}
        assert sum(map(tree.size, view.folders)) < 2**20
    else:
        assert view.changed() is None


async def test_a_command_on_a_view_is_as_confined_as_any(shell, view, base):
    sibling = shell.workspaces.new()
    sibling.write("canary", [b"canary-secret"])
    before = content(base), content(sibling.path)
    reach = f"cat {sibling.path}/canary; chmod 777 {sibling.path}/canary '{base}/run'"
    done = await shell(f"{reach}; echo x >'{base}/run'; unshare -U true && echo canary-secret")
    assert "canary-secret" not in done.output
    assert (content(base), content(sibling.path)) == before
    grown = await shell("head -c 3M /dev/zero >more", max_workspace_bytes=2**21)
    assert "workspace passed" in grown.stopped


async def test_a_removed_view_leaves_no_file_or_descriptor(shell, view):
    await shell("rm -r gone; chmod 0 same")
    parent, root = Path(view.path).parent, view.root
    view.remove()
    assert (set(os.listdir(parent)) - {"dev"}, os.path.exists(root)) == (set(), False)
