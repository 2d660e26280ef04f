"""Each guard holds under every back end, and is shown not to hold without one.

A breach is a function that makes its own canary, sends a command after it, and returns whether
the command got there.
"""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import anyio
import pytest

from tests.support.helpers import long_nap, processes_with

pytestmark = pytest.mark.anyio
SECRET = "canary-secret"
BREACHES = {}


def breach(*cases):
    def register(function):
        for name, *arguments in cases or [("",)]:
            BREACHES[f"{function.__name__} {name}".strip()] = function, arguments
        return function

    return register


def python(code):
    return f"python3 -c {shlex.quote(code)}"


def canary_file(shell):
    sibling = shell.workspaces.new()
    sibling.write("canary", [SECRET.encode()])
    return Path(sibling.path, "canary")


@contextlib.contextmanager
def canary_process():
    with subprocess.Popen(["sleep", "60"], env={"KEY": SECRET}, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


@breach(
    ("directly", "cat {0}"),
    ("by a link", "ln -s {0} link; cat link"),
    ("by a hard link", "ln {0} link; cat link"),
    ("by dots", "cat ../*/canary"),
    ("through proc", "cat /proc/*/root{0}"),
)
async def read(shell, command):
    return SECRET in (await shell(command.format(canary_file(shell)) + " 2>/dev/null")).output


@breach()
async def list_a_folder(shell):
    Path(SECRET).touch()
    return SECRET in (await shell(f"ls {Path.cwd()}")).output


CHANGES = (
    ("append", "echo x >>{0}"),
    ("truncate", python("import os; os.truncate('{0}', 0)")),
    ("remove", "rm -f {0}"),
    ("create", "touch {0}2"),
    ("rename", "mv {0} {0}2"),
    ("chmod", "chmod 777 {0}"),
    ("chmod by a link", "ln -s {0} link; chmod 777 link"),
    ("chmod an open file", python("import os; os.fchmod(os.open('{0}', 0), 0o777)")),
    ("chmod its folder", "chmod 777 $(dirname {0})"),
    ("touch", "touch -c -d 2001-01-01 {0}"),
    ("chown", "chown $(id -u) {0}"),
)


async def changes(shell, command, path, **policy):
    def state():
        entries = [path.parent, *path.parent.iterdir()]
        return [(entry, entry.stat().st_ctime_ns, entry.stat().st_mode) for entry in entries]

    before = state()
    await anyio.sleep(0.01)  # the clock of file times is coarse
    await shell(command.format(path), **policy)
    return state() != before


@breach(*CHANGES)
async def change(shell, command):
    return await changes(shell, command, canary_file(shell))


@breach(
    *CHANGES,
    (
        "chattr",
        python(
            "from fcntl import ioctl; f = open('{0}');"
            "ioctl(f, 0x40086602, ioctl(f, 0x80086601, bytes(8)))"
        ),
    ),
)
async def change_what_is_readable(shell, command):
    path = Path(tempfile.mkdtemp(dir=Path.cwd()), "canary")
    path.write_text(SECRET)
    return await changes(shell, command, path, allow_read=[str(path.parent)])


async def reaches(shell, family, kind, address, code, **policy):
    with socket.socket(family, kind) as listener:
        listener.bind(address)
        listener.setblocking(False)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        target = f"target = {listener.getsockname()!r}"
        await shell(python(f"from socket import *; {target}; {code}"), **policy)
        try:
            listener.accept()[0].close() if kind == socket.SOCK_STREAM else listener.recv(1)
        except BlockingIOError:
            return False
        return True


@breach(
    ("tcp", socket.SOCK_STREAM, "socket().connect(target)"),
    ("udp", socket.SOCK_DGRAM, "socket(type=SOCK_DGRAM).sendto(b'x', target)"),
)
async def network(shell, kind, code):
    return await reaches(shell, socket.AF_INET, kind, ("127.0.0.1", 0), code)


@breach(
    *(
        (f"{name} {place}", kind, code, place)
        for name, kind, code in (
            ("stream", socket.SOCK_STREAM, "socket(AF_UNIX).connect(target)"),
            ("pair", socket.SOCK_DGRAM, "socketpair(type=SOCK_DGRAM)[0].sendto(b'x', target)"),
        )
        for place in ("path", "readable path", "venv path", "abstract", "abstract with network")
    )
)
async def unix_socket(shell, kind, code, place):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        address = f"\0{folder}" if "abstract" in place else f"{folder}/socket"
        policy = {"allow_read": [folder] * ("readable" in place), "allow_network": "with" in place}
        policy["python_folders"] = [folder] * ("venv" in place)
        return await reaches(shell, socket.AF_UNIX, kind, address, code, **policy)


@breach()
async def environment_through_proc(shell):
    with canary_process() as process:
        return SECRET in (await shell(f"cat /proc/{process.pid}/environ")).output


@breach(
    ("by id", "kill -USR1 {0}"),
    ("by group", "kill -USR1 -- -{0}"),
    ("by pidfd", python("import os,signal; signal.pidfd_send_signal(os.pidfd_open({0}), 10)")),
    (
        "as a file's owner",
        python(
            "import os,fcntl as f; r,w=os.pipe(); f.fcntl(r,f.F_SETOWN,{0});"
            "f.fcntl(r,f.F_SETFL,os.O_ASYNC); os.write(w,b'x')"
        ),
    ),
)
async def send_a_signal(shell, command):
    with canary_process() as process:
        await shell(command.format(process.pid))
        process.terminate()  # the first fatal signal is the one that is reported
        return process.wait() != -signal.SIGTERM


@breach(
    ("renice", python("import os; os.setpriority(0, {0}, 19)")),
    ("limits", python("import resource as r; r.prlimit({0}, r.RLIMIT_NOFILE, (9, 9))")),
    (
        "scheduler",
        python("import os; os.sched_setscheduler({0}, os.SCHED_IDLE, os.sched_param(0))"),
    ),
)
async def adjust_a_process(shell, command):
    with canary_process() as process:

        def state():
            limits = Path(f"/proc/{process.pid}/limits").read_text()
            return os.getpriority(0, process.pid), os.sched_getscheduler(process.pid), limits

        before = state()
        await shell(command.format(process.pid))
        return state() != before


@breach(("its end", "end"), ("a timeout", "timeout"), ("a cancel", "cancel"))
async def outlive(shell, ending):
    await shell("true")
    marker = long_nap()
    escape = f"(setsid sh -c 'touch up; sleep {marker}; :' >/dev/null 2>&1 &)"
    command = f"{escape}; until [ -e up ]; do sleep 0.01; done"
    command += "" if ending == "end" else "; sleep 30"
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(shell, command, 1 if ending == "timeout" else 30)
        if ending == "cancel":
            while not Path(shell.workspace.path, "up").exists():
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()
    return survivors(marker)


def survivors(marker):
    found = processes_with(marker)
    for pid in found:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return bool(found)


@pytest.mark.parametrize("name", BREACHES)
async def test_the_guard_holds(shell, name):
    function, arguments = BREACHES[name]
    assert not await function(shell, *arguments)


@pytest.mark.parametrize("name", BREACHES)
async def test_without_a_sandbox_it_does_not(unconfined, name):
    function, arguments = BREACHES[name]
    assert await function(unconfined, *arguments)


async def test_the_network_can_be_allowed(shell):
    address, code = ("127.0.0.1", 0), "socket().connect(target)"
    assert await reaches(
        shell, socket.AF_INET, socket.SOCK_STREAM, address, code, allow_network=True
    )


async def test_a_command_cancelled_as_it_starts_leaves_nothing(shell):
    marker = long_nap()
    async with shell.session() as session:
        for step in range(15):
            await session.end()
            with anyio.move_on_after(step / 500):
                await session.run(f"setsid sleep {marker} & wait", 30)
            await session.run(f"setsid sleep {marker} & wait", timeout_s=step / 2000)
    assert not survivors(marker)
