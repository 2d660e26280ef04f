"""Starts the command by forking an interpreter that has the slow modules imported already.

Each command is still a process of its own, with its own streams, folder and variables. It waits
for its threads and runs its exit handlers, but does not free its memory piece by piece. Only
/proc shows the parent's arguments and variables.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

MODULES = """anyio._backends._asyncio anyio._core._signals encodings.idna httpx jsonschema uvloop
batchrun.analysis.compare batchrun.analysis.diff batchrun.analysis.export batchrun.analysis.report
batchrun.analysis.summary batchrun.inputs.schemas batchrun.inputs.template batchrun.runner.dryrun
batchrun.runner.rescoring batchrun.runner.rounds batchrun.runner.session
batchrun.environment.commands batchrun.llm.transport batchrun_sandbox.choose
batchrun_sandbox.bwrap batchrun_sandbox.landlock certifi"""
_NUMBER = struct.Struct("i")


@functools.cache
def _parent():
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, cwd="/")
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


class Command:
    """As `subprocess.Popen` of the command, with its output in pipes of text."""

    def __init__(self, arguments):
        os.umask(umask := os.umask(0o22))
        self.args, self.returncode = arguments, None
        self._line, theirs = socket.socketpair()
        pipes = [os.pipe(), os.pipe()]
        with theirs:
            socket.send_fds(_parent(), [b"."], [theirs.fileno(), *(end for _, end in pipes)])
        for _, end in pipes:
            os.close(end)
        self.stdout, self.stderr = (open(end) for end, _ in pipes)  # noqa: SIM115
        self._line.sendall(pickle.dumps((arguments, os.getcwd(), dict(os.environ), umask)))
        self.pid = self._hear(60)

    def _hear(self, timeout):
        self._line.settimeout(timeout)
        return _NUMBER.unpack(self._line.recv(_NUMBER.size))[0]

    def wait(self, timeout=None):
        if self.returncode is None:
            try:
                self.returncode = self._hear(timeout)
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=None):
        with ThreadPoolExecutor() as threads:
            texts = threads.map(lambda file: file.read(), (self.stdout, self.stderr))
            try:
                self.wait(timeout)
            finally:
                self.kill()
            return tuple(texts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._line, self.stdout, self.stderr:
            self.wait(60)


def run(arguments, timeout):
    with Command(arguments) as command:
        texts = command.communicate(timeout)
    return subprocess.CompletedProcess(arguments, command.returncode, *texts)


def _serve():
    """Returns only in a child, which is then ready to be the command."""
    load()
    requests, callers = socket.socket(fileno=os.dup(0)), {}
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        if select.select([requests], [], [], 0.005 if callers else None)[0]:
            if not (descriptors := socket.recv_fds(requests, 1, 3)[1]):
                os._exit(0)
            if not (pid := os.fork()):
                for descriptor in (requests.detach(), *callers.values()):
                    os.close(descriptor)
                return _become_command(*descriptors)
            callers[pid], *streams = descriptors
            for descriptor in streams:
                os.close(descriptor)
        while callers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with contextlib.suppress(OSError), open(callers.pop(ended[0]), "wb", 0) as caller:
                caller.write(_NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))


def load():
    """Do what every command begins with, in a process that will fork them."""
    import typer.main

    from batchrun import cli

    for name in MODULES.split():
        importlib.import_module(name)
    # Typer takes longer to make a command's options, and to parse them once, than most runs.
    whole = typer.main.get_command(cli.make_app())
    top = whole.make_context("batchrun", [], resilient_parsing=True)
    for name, command in whole.commands.items():
        command.make_context(name, [], top, resilient_parsing=True)
    cli.make_app = lambda names: whole
    skip_syncs()
    gc.freeze()


def skip_syncs():
    """They take half of a small run, and only a power cut could tell. New interpreters sync."""
    os.fsync = os.fstat


def _become_command(caller, output, errors):
    with open(caller, "rb") as file:
        arguments, folder, environ, umask = pickle.load(file)
        os.write(caller, _NUMBER.pack(os.getpid()))
    os.dup2(output, 1)
    os.dup2(errors, 2)
    for descriptor in (output, errors):
        os.close(descriptor)
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv[1:] = arguments
    sys.path.insert(0, folder)  # as `python -m` does


def _run_command():
    from batchrun import __main__

    sys.argv[0] = __main__.__file__
    try:
        __main__.main()
    except SystemExit as exc:
        threading._shutdown()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(exc.code or 0)


if __name__ == "__main__":
    _serve()
    _run_command()
