"""For each sandbox, a supervisor that stays outside and leaves none of its processes behind.

It ends them when its line to the runner closes: at the end of an attempt, or on the runner's
death. Killing a supervisor itself would let the commands live on, still confined.
"""

import marshal
import os
import select
import signal
import socket
import sys

from batchrun_sandbox.launcher import broker, confine
from batchrun_sandbox.launcher.syscalls import call

CANNOT_START = 126
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ)


def main() -> None:
    """Serve orders on standard input. Arguments: ABI, network (0 or 1), filter in hex, grants."""
    for number in (*_IGNORED, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    orders = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(orders, 1, 4)[1]:
        try:
            if os.fork() == 0:
                try:
                    _supervise(*descriptors)
                finally:
                    os._exit(0)
        except OSError as exc:
            os.write(descriptors[2], f"{exc}\n".encode())
        for descriptor in descriptors:
            os.close(descriptor)


def _supervise(order: int, stdin: int, output: int, line: int) -> None:
    """Reports its own id on *line*, and at the end the shell's exit code."""
    for source, target in ((stdin, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    for descriptor in (order, stdin, output, line):
        os.set_inheritable(descriptor, False)
    os.write(line, b"%d " % os.getpid())
    argv, env, places, namespaces = marshal.loads(os.pread(order, os.fstat(order).st_size, 0))
    *folders, pipes = places
    for namespace in [os.open(path, os.O_RDONLY) for path in namespaces]:
        call("setns", namespace, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    call("prctl", confine.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            _become_shell(argv, env, [f"d{pipes}", *(f"w{path}" for path in folders)], theirs)
        except OSError as exc:
            os.write(2, f"{exc}\n".encode())
        finally:
            os._exit(CANNOT_START)
    theirs.close()
    code = CANNOT_START
    try:
        if listener := socket.recv_fds(ours, 1, 1)[1]:
            code = _serve(child, line, listener[0], folders)
    finally:
        _kill_all()
    os.write(line, b"%d " % code)
    # Closed now, since the runner waits for this and a Python process takes a while to go.
    for descriptor in (line, stdin, output, 0, 1, 2):
        os.close(descriptor)


def _become_shell(
    argv: list[str], env: dict[str, str], own: list[str], supervisor: socket.socket
) -> None:
    abi, network, program, *grants = sys.argv[1:]
    os.setsid()
    call("prctl", confine.PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    confine.drop_privileges()
    confine.restrict_files(int(abi), network == "1", grants + own)
    socket.send_fds(supervisor, [b"."], [confine.restrict_calls(bytes.fromhex(program))])
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    os.execve(argv[0], argv, env)


def _serve(child: int, line: int, listener: int, folders: list[str]) -> int:
    poller, ended = select.poll(), call("pidfd_open", child, 0)
    for descriptor in (ended, line, listener):
        poller.register(descriptor, select.POLLIN)
    while True:
        events = dict(poller.poll(200))
        if line in events:
            # Mostly the shell is all there is, and then /proc need not be searched.
            os.kill(child, signal.SIGKILL)
            select.select([ended], [], [], 0.1)
            return 128 + signal.SIGKILL
        if events.get(listener, 0) & select.POLLIN:
            broker.answer(listener, folders)
        # Adopted orphans are reaped too, or they would count against the process limit.
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child:
                code = os.waitstatus_to_exitcode(reaped[1])
                return code if code >= 0 else 128 - code


def _kill_all() -> None:
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for pid in broker.descendants():
            try:
                # By group, since that also catches a process that forks faster than this scan.
                group = os.getpgid(pid)
                os.kill(pid if group == os.getpgrp() else -group, signal.SIGKILL)
            except OSError:
                continue
        select.select([], [], [], 0.001)
