"""Starts the confined command, stays outside, and leaves none of its processes behind.

It ends the command when the lifeline closes: on a timeout, a cancel or the runner's death.
Killing the supervisor itself would let the command's children live on, still confined.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
import struct
import sys

from batchrun_sandbox.launcher import broker, confine
from batchrun_sandbox.launcher.syscalls import call

CANNOT_START = 126


def main() -> None:
    """Arguments: lifeline, ABI, network (0 or 1), filter in hex, grants..., --, command..."""
    split = sys.argv.index("--")
    lifeline, abi, network, program, *grants = sys.argv[1:split]
    os.set_inheritable(int(lifeline), False)
    for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
        _signal.signal(number, _signal.SIG_IGN)
    call("prctl", confine.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = _socket.socketpair()
    child = os.fork()
    if child == 0:
        try:
            os.setsid()
            call("prctl", confine.PR_SET_PDEATHSIG, _signal.SIGKILL, 0, 0, 0)
            confine.drop_privileges()
            confine.restrict_files(int(abi), network == "1", grants)
            listener = struct.pack("i", confine.restrict_calls(bytes.fromhex(program)))
            theirs.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener)])
            for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGPIPE", "SIGXFSZ"):
                _signal.signal(getattr(_signal, name), _signal.SIG_DFL)
            os.execv(sys.argv[split + 1], sys.argv[split + 1 :])
        except OSError as exc:
            os.write(2, f"{exc}\n".encode())
        finally:
            os._exit(CANNOT_START)
    theirs.close()
    code = CANNOT_START
    try:
        if received := ours.recvmsg(1, _socket.CMSG_SPACE(4))[1]:
            folders = [grant[1:] for grant in grants if grant[0] == "w"]
            code = _serve(child, int(lifeline), struct.unpack("i", received[0][2])[0], folders)
    finally:
        _kill_all()
    os._exit(code)


def _serve(child: int, lifeline: int, listener: int, folders: list[str]) -> int:
    exited = os.pidfd_open(child)
    poller = select.poll()
    for descriptor in (exited, lifeline, listener):
        poller.register(descriptor, select.POLLIN)
    while True:
        events = dict(poller.poll(200))
        if lifeline in events:
            return 128 + 9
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
                os.kill(pid if group == os.getpgrp() else -group, _signal.SIGKILL)
            except OSError:
                continue
        select.select([], [], [], 0.001)
