import contextlib
import os
import subprocess

from tests.support.helpers import COMMAND, cli
from tests.support.repos import tree_of


def test_the_shell_has_a_copy_of_the_last_state(repo, work, backend):
    work("echo changed > a.txt; rm src/calc.py", setup_command="echo built > made")
    before = tree_of("out"), tree_of(repo)
    typed = f"cat a.txt made src/calc.py {repo.absolute()}/a.txt; rm a.txt; exit 7\n"
    done = cli("shell", "out", "j", input=typed, expect=7)
    shown = done.stdout.split()
    assert ({"changed", "built"} <= set(shown), {"one", "VALUE"} & set(shown)) == (True, set())
    assert (tree_of("out"), tree_of(repo)) == before


def test_the_shell_works_on_a_terminal(work):
    work("echo changed > a.txt")
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*COMMAND, "shell", "out", "j"], **streams) as process:
        os.close(theirs)
        shown = os.read(ours, 2**16)  # the prompt
        os.write(ours, b"test -t 0 && cat a.txt; exit\n")
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(ours, 2**16):
                shown += data
    os.close(ours)
    assert (process.returncode, b"changed" in shown) == (0, True)


def test_a_workspace_that_is_lost_is_said_to_be(work):
    work("touch a", from_repo=None)
    assert "--keep-workspace" in cli("shell", "out", "j", input="", expect=2).stderr
    assert "No row" in cli("shell", "out", "other", input="", expect=2).stderr
