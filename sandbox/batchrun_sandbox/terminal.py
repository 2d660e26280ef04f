"""A shell for a person, inside the sandbox.

It never gets the person's own terminal or files, only new ones whose bytes are passed on.
"""

import contextlib
import fcntl
import os
import select
import shlex
import termios
import time
import tty

from batchrun_sandbox.errors import NotStarted
from batchrun_sandbox.process import STARTED, Backend, Launch, Process, furnish
from batchrun_sandbox.workspace import Workspace

# setsid makes the terminal the shell's own, so that Ctrl-C and job control work.
_INTERACTIVE = """set +m; own=$(PATH=/usr/bin:/bin type -P setsid); set -- ${own:+"$own" -wc}
(enter TERM=%s; exec "$@" /bin/bash --norc -i); exit"""
_PIPED = "(enter; exec /bin/bash --norc); exit"
_PAUSE_S = 0.05


def interact(backend: Backend, workspace: Workspace, term: str) -> int:
    """Run bash on standard input and output until it exits. Returns its exit code."""
    furnish(workspace)
    with contextlib.ExitStack() as stack:
        if is_terminal := os.isatty(0):
            keys, stdin = os.openpty()
            screen, output = os.dup(keys), os.dup(stdin)
            _copy_size(screen)
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSADRAIN)
        else:
            (stdin, keys), (screen, output) = os.pipe(), os.pipe()
        stack.callback(os.close, screen)
        keyboard = stack.enter_context(open(keys, "wb", buffering=0))
        script = _INTERACTIVE % shlex.quote(term) if is_terminal else _PIPED
        try:
            process = backend.start(Launch(script, workspace, stdin, output))
        finally:
            os.close(stdin)
            os.close(output)
        stack.callback(_end, process)
        os.set_blocking(keys, False)
        typed, early = b"", bytearray()  # what the shell has yet to take, and what came before it
        while True:
            code, has_started = process.poll(), STARTED in early
            wants_keys = has_started and not keyboard.closed
            sources = [screen, 0] if wants_keys and not typed else [screen]
            sinks = [keys] if wants_keys and typed else []
            ready, writable, _ = select.select(sources, sinks, [], _PAUSE_S)
            if is_terminal:
                _copy_size(screen)
            if 0 in ready and not (typed := _read(0)):
                keyboard.close()
                if is_terminal:
                    process.kill()
            if writable:
                try:
                    typed = typed[keyboard.write(typed) or 0 :]
                except OSError:
                    keyboard.close()
            if screen in ready and (shown := _read(screen)):
                if not has_started:
                    early += shown
                    shown = bytes(early.partition(STARTED)[2])
                while shown:
                    shown = shown[os.write(1, shown) :]
            elif code is not None and has_started:
                return code
            elif code is not None:
                raise NotStarted(early.decode(errors="replace").strip() or f"exit code {code}")
            elif screen in ready:
                time.sleep(_PAUSE_S / 10)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 2**16)
    except OSError:  # how a terminal says that it has ended
        return b""


def _copy_size(terminal: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))


def _end(process: Process) -> None:
    process.kill()
    while process.poll() is None:
        time.sleep(_PAUSE_S / 10)
