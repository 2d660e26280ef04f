"""A person's shell inside the sandbox."""

import contextlib
import os
import select
import subprocess
import sys

import pytest

from tests.support.helpers import long_nap, missing, processes_with

PROGRAM = """
import os, sys, anyio
from batchrun_sandbox import choose, policy, terminal, workspace
workspaces = workspace.Workspaces(os.environ["TMPDIR"], 2**20)
limits = policy.Policy(4096, 2**30, 64, 2**20, 2**20)
backend = anyio.run(choose.choose, sys.argv[1], limits, workspaces, "")
(own := workspaces.new()).write("file", [b"content"])
sys.exit(terminal.interact(backend, own, "dumb"))
"""


@pytest.fixture(params=["bwrap", "landlock"])
def argv(request):
    if sys.platform != "linux":
        missing("Linux")
    return [sys.executable, "-c", PROGRAM, request.param]


def test_commands_can_be_piped_in(argv):
    marker = long_nap()
    script = f"cat file; setsid sleep {marker} & exit 3".encode()
    done = subprocess.run(argv, input=script, capture_output=True, timeout=60, check=False)
    assert (done.stdout, done.returncode, processes_with(marker)) == (b"content", 3, [])


def test_a_terminal_has_job_control_and_ctrl_c(argv):
    ours, theirs = os.openpty()
    seen = b""

    def expect(text):
        nonlocal seen
        while text not in seen:
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 4096)

    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(argv, stdin=theirs, stdout=theirs))
        stack.callback(process.kill)
        stack.callback(os.close, ours)
        stack.callback(os.close, theirs)
        expect(b"bash-")
        os.write(ours, b"sh -c 'cat file; exec sleep 99'\n")
        expect(b"content")
        os.write(ours, b"\x03")
        expect(b"^C")
        os.write(ours, b"echo code $? $TERM; exit 4\n")
        expect(b"code 130 dumb")
        assert process.wait(30) == 4
    assert b"job control" not in seen
