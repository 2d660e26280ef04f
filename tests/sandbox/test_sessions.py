"""What lasts from one command to the next, and what does not."""

import functools
import time
from pathlib import Path

import anyio
import pytest

from batchrun_sandbox import tree
from tests.sandbox.conftest import Shell
from tests.support.helpers import long_nap, processes_with

pytestmark = pytest.mark.anyio


@functools.cache
def marker(number):
    return f"{long_nap()}{number}"


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


async def test_processes_and_home_last_but_folder_and_variables_do_not(shell):
    async with shell.session() as session:
        first = "sleep 60 & echo $! >~/pid; mkdir d; cd d; export A=1; umask 777; echo begun"
        assert (await session.run(first, 30)).output == "begun\n"
        done = await session.run('kill $(cat ~/pid) && ls && echo "[$A]" >f && cat f', 30)
        assert (done.output, done.exit_code) == ("d\n[]\n", 0)


async def test_a_server_answers_a_later_command_on_localhost(workspaces):
    async with Shell("bwrap", workspaces).session() as session:
        await session.run("echo page >/tmp/f; python3 -m http.server -d /tmp 8123 &", 30)
        wait = "until (: >/dev/tcp/localhost/8123) 2>/dev/null; do sleep 0.05; done"
        get = "from urllib.request import *; print(urlopen('http://localhost:8123/f').read())"
        assert (await session.run(f'{wait}; python3 -c "{get}"', 30)).output == "b'page\\n'\n"


async def test_a_background_writer_neither_blocks_nor_shows_in_later_output(shell):
    async with shell.session() as session:
        writer = "until [ -e go ]; do sleep 0.01; done; head -c 3M /dev/zero && touch written"
        assert (await session.run(f"({writer}) & echo first", 30)).output == "first\n"
        assert (await session.run("touch go; sleep 0.2; echo second", 30)).output == "second\n"
        await until(Path(shell.workspace.root, "written").exists)


async def test_a_timeout_ends_all_of_its_command_and_nothing_else(shell):
    async with shell.session() as session:
        await session.run(f"sleep {marker(0)} & (setsid sleep {marker(1)} &)", 30)
        late = f"(setsid sleep {marker(2)} &); echo begun; timeout 99 sleep {marker(2)}"
        done = await session.run(late, 1)
        assert (done.stopped, done.output) == ("timeout", "begun\n")
        assert not processes_with(marker(2))
        await until(lambda: [len(processes_with(marker(n))) for n in range(2)] == [1, 1])
        assert (await session.run("echo next", 30)).output == "next\n"
        await session.end()
        assert not processes_with(marker(0)) + processes_with(marker(1))
        assert (await session.run("echo afresh", 30)).output == "afresh\n"


@pytest.mark.parametrize(
    ("command", "code"), [("kill 0", 143), ("kill -INT $$", 130), ("kill -9 0", 137)]
)
async def test_a_command_that_kills_its_group_spares_the_others(shell, command, code):
    async with shell.session() as session:
        await session.run("sleep 60 & echo $! >pid", 30)
        assert (await session.run(command, 30)).exit_code == code
        assert (await session.run("kill $(cat pid)", 30)).exit_code == 0


@pytest.mark.parametrize(
    "command",
    ["kill -9 $PPID", "kill -STOP $PPID", "echo 0 >/proc/1/fd/1", "rm -rf ~/* ~/.[a-z]* /dev/.b*"],
)
async def test_meddling_with_the_waiting_shell_gives_no_false_exit_code(shell, command):
    async with shell.session() as session:
        assert (await session.run(f"{command}; exit 3", 1)).exit_code != 0
        done = await session.run("echo next; exit 4", 30)
        assert (done.output, done.exit_code) == ("next\n", 4)


@pytest.mark.parametrize(
    ("work", "limit", "said"),
    [
        ("head -c 3M /dev/zero >f", {"max_workspace_bytes": 2**21}, "the workspace passed"),
        (
            "python3 -c 'import time; a = bytearray(99 << 20); time.sleep(60)'",
            {"max_memory_bytes": 2**26},
            "bytes of memory",
        ),
    ],
)
async def test_limits_hold_between_commands(shell, work, limit, said):
    async with shell.session(**limit) as session:
        await session.run(
            f"(until [ -e go ]; do sleep 0.01; done; {work}; sleep {marker(3)}; :) &", 30
        )
        assert processes_with(marker(3))
        shell.workspace.write("go", [b""])
        await until(lambda: not processes_with(marker(3)))
        done = await session.run("rm -f f", 30)
        assert (said in done.output, done.exit_code) == (True, 0)


async def test_removing_a_workspace_ends_its_processes(shell):
    async with shell.session() as session:
        await session.run(f"setsid sleep {marker(4)} &", 30)
        await until(lambda: processes_with(marker(4)))
        await anyio.to_thread.run_sync(shell.workspace.remove)
        assert not processes_with(marker(4))


async def test_unconfined_commands_keep_background_processes_too(unconfined):
    async with unconfined.session() as session:
        await session.run(f"sleep {marker(5)} &", 30)
        assert (await session.run("sleep 30", 0.3)).stopped == "timeout"
        assert (await session.run("kill -INT $$", 30)).exit_code == 130
        await until(lambda: processes_with(marker(5)))
    await until(lambda: not processes_with(marker(5)))


async def test_the_size_poll_leaves_a_locked_folder_locked(shell):
    async with shell.session() as session:
        await session.run("mkdir -p a/b; touch a/b/f; chmod 0 a/b a; sleep 0.3", 30)
        done = await session.run("stat -c %a a; chmod 700 a; stat -c %a a/b", 30)
        assert done.output == "0\n0\n"


async def test_a_large_workspace_is_seldom_walked_yet_its_limit_holds(workspaces, monkeypatch):
    shell, walks, real = Shell("bwrap", workspaces), [], tree.sizes

    def costly(top, **options):
        walks.append(top)
        until_cpu = time.thread_time() + 0.1
        while time.thread_time() < until_cpu:
            pass
        return real(top, **options)

    monkeypatch.setattr(tree, "sizes", costly)
    # The disk's room is this test's to say, since other tests write to it too.
    monkeypatch.setattr(workspaces, "space", lambda: (2**40 - tree_bytes(), 2**41))

    def tree_bytes():
        return sum(real(shell.workspace.path))

    async with shell.session(max_workspace_bytes=2**21) as session:
        for _ in range(5):
            await session.run("sleep 0.1", 30)
        assert walks.count(shell.workspace.path) == 1
        assert "workspace passed" in (await session.run("head -c 3M /dev/zero >f", 30)).stopped
