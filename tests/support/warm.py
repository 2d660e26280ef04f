"""Starts the command by forking an interpreter that has the slow modules imported already.

Each command is still a process of its own, with its own streams, folder and variables, that
exits as usual. Only /proc shows the parent's arguments and variables.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

MODULES = """anyio._backends._asyncio anyio._core._signals encodings.idna httpx jsonschema uvloop
batchrun.analysis.compare batchrun.analysis.diff batchrun.analysis.export batchrun.analysis.report
batchrun.analysis.summary batchrun.jobfile.schemas batchrun.jobfile.template batchrun.runner.dryrun
batchrun.runner.rescoring batchrun.runner.rounds batchrun.runner.session
batchrun.workspace.commands batchrun_sandbox.choose"""


@functools.cache
def _parent():
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, cwd="/")
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def run(arguments, timeout):
    """As `subprocess.run` of the command, with its output captured as text."""
    os.umask(umask := os.umask(0o22))
    with contextlib.ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        pipes = [os.pipe(), os.pipe()]
        socket.send_fds(_parent(), [b"."], [theirs.fileno(), *(end for _, end in pipes)])
        theirs.close()
        for _, end in pipes:
            os.close(end)
        files = [stack.enter_context(open(end)) for end, _ in pipes]
        texts = stack.enter_context(ThreadPoolExecutor()).map(lambda file: file.read(), files)
        ours.settimeout(timeout)
        ours.sendall(pickle.dumps((arguments, os.getcwd(), dict(os.environ), umask)))
        replies = stack.enter_context(ours.makefile())
        pid = int(replies.readline())
        try:
            code = int(replies.readline())
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        return subprocess.CompletedProcess(arguments, code, *texts)


def _serve():
    """Returns only in a child, which is then ready to be the command."""
    for name in MODULES.split():
        importlib.import_module(name)
    _parse_once()
    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            return _become_command(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _parse_once():
    """Typer loads more when it first meets a command line."""
    import typer.main

    from batchrun.cli import make_app

    commands = typer.main.get_command(make_app()).commands
    commands["summary"].make_context("summary", ["out", "--by", "x"])


def _become_command(caller, output, errors):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(caller, "rb", closefd=False) as file:
        arguments, folder, environ, umask = pickle.load(file)
    if pid := os.fork():
        os.write(caller, b"%d\n" % pid)
        os.write(caller, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.dup2(output, 1)
    os.dup2(errors, 2)
    for descriptor in (caller, output, errors):
        os.close(descriptor)
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv[1:] = arguments
    sys.path.insert(0, folder)  # as `python -m` does


if __name__ == "__main__":
    _serve()
    runpy.run_module("batchrun", run_name="__main__", alter_sys=True)
