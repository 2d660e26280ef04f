"""Ordinary work, and limits, under every back end."""

import dataclasses
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.launcher import syscalls
from batchrun_sandbox.policy import SYSTEM_PATH, Policy
from tests.sandbox.conftest import Shell
from tests.support.helpers import missing

pytestmark = pytest.mark.anyio
GIT = "git -c user.name=a -c user.email=a@example.org"


@pytest.mark.parametrize(
    ("program", "command", "output"),
    [
        ("sort", "seq 3 | sort -r | head -1; cat <(echo b); echo c >/dev/stderr", "3\nb\nc"),
        ("mktemp", "f=$(mktemp); echo a >$f; cat $f; echo b >~/f; cat ~/f; ls", "a\nb"),
        ("python3", "python3 -c 'import asyncio; print(asyncio.run(asyncio.sleep(0, 7)))'", "7"),
        (
            "python3",
            'python3 -c \'import shutil; open("a","w"); print(shutil.copy2("a","b"))\'',
            "b",
        ),
        ("git", f"git init -q; touch a; git add a; {GIT} commit -qm m; git log --format=%s", "m"),
        ("gcc", "echo 'int main(){return 5;}' >a.c; gcc a.c -o a; ./a || echo $?", "5"),
        (
            "tar",
            "mkdir d; touch d/f; ln -s f d/l; tar cf t d; rm -r d; tar xf t; cp -a d e; ls e",
            "f\nl",
        ),
        ("touch", "touch -d @86400 f; chmod 640 f; stat -c '%a %Y' f", "640 86400"),
        (
            "timeout",
            "sleep 9 & kill $!; wait $! || echo $?; timeout 0.1 sleep 9 || echo $?",
            "143\n124",
        ),
        ("head", "yes | head -1; head -c 3 /dev/urandom | wc -c; printf 'é' | wc -m", "y\n3\n1"),
    ],
)
async def test_ordinary_work(shell, program, command, output):
    if not shutil.which(program, path=SYSTEM_PATH):
        missing(program)
    done = await shell(f"set -e; {command}")
    assert (done.output.strip(), done.exit_code) == (output, 0)


async def test_input_exit_code_and_invalid_output(shell):
    done = await shell(r"cat; printf '\377'; exit 7", stdin=b"in")
    assert (done.output, done.exit_code, done.stopped) == ("in\ufffd", 7, None)
    assert (await shell("kill -9 $$")).exit_code == 137


async def test_only_the_given_variables_are_seen(shell, monkeypatch):
    monkeypatch.setenv("KEY", "canary-secret")
    done = await shell("env; cat /proc/[0-9]*/environ", env={"GIVEN": "1"})
    assert "GIVEN=1" in done.output
    assert "canary-secret" not in done.output


async def test_no_descriptor_of_the_launcher_is_left_open(shell):
    assert (
        await shell("for n in $(seq 3 200); do [ -e /dev/fd/$n ] && echo $n; done")
    ).output == ""


async def test_the_harmless_files_of_etc_are_there(shell):
    assert (await shell("getent passwd 0 | cut -d: -f1")).output == "root\n"


async def test_the_list_of_users_agrees_with_home(workspaces):
    done = await Shell("bwrap", workspaces)("getent passwd $(id -u) | cut -d: -f6; echo ~")
    assert done.output == "/tmp\n/tmp\n"


async def test_a_device_cannot_be_changed(shell):
    # To the mode that it has already, so that a failure here harms nothing.
    assert (await shell("chmod 666 /dev/full")).exit_code == 1


async def test_a_python_built_for_an_old_c_library_will_do(shell, monkeypatch):
    for name in ("memfd_create", "pidfd_open"):
        monkeypatch.delattr(os, name, raising=False)
    assert (await shell("echo fine")).output == "fine\n"


async def test_endless_output_costs_flat_memory(shell):
    await shell("true")
    tracemalloc.start()
    done = await shell("echo first; yes | head -c 100M; echo last")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (done.output[:6], done.output[-5:]) == ("first\n", "last\n")
    assert done.cut_bytes == 100 * 2**20 + 11 - 4096
    assert peak < 2**21
    assert (await shell("yes", timeout_s=0.2)).stopped == "timeout"


async def test_memory_is_limited(shell):
    hold = "python3 -c 'import time; a = bytearray(99 << 20); time.sleep({})'".format
    assert "bytes of memory" in (await shell(hold(60), max_memory_bytes=2**26)).stopped
    assert (await shell(hold(0.3))).exit_code == 0


async def test_a_files_size_is_limited(shell):
    done = await shell("head -c 2M /dev/zero >f; stat -c %s f", max_file_bytes=2**20)
    assert done.output.split()[-1] == str(2**20)


async def test_processes_are_limited(shell):
    spawn = "import subprocess as s; held = [s.Popen(['sleep', '60']) for _ in range(40)]"
    done = await shell(f'python3 -c "{spawn}" && sleep 60', max_processes=20)
    assert done.stopped == "more than 20 processes" or "BlockingIOError" in done.output
    assert (await shell(f'python3 -c "{spawn}"')).exit_code == 0


@pytest.mark.parametrize("place", [".", "$TMPDIR"])
async def test_the_workspaces_size_is_checked_while_a_command_runs(shell, place):
    fill = f"cd {place}; mkdir d; for n in 1 2 3; do head -c 1M /dev/zero >d/$n; done; chmod 0 d"
    limit = {"max_workspace_bytes": 2**21}
    assert "workspace passed" in (await shell(f"{fill}; sleep 20", **limit)).stopped
    assert (await shell(f"cd {place}; chmod 700 d; rm -r d", **limit)).exit_code == 0


async def test_unreadable_and_very_deep_folders_are_removed(shell):
    deep = "import os\nfor _ in range(1100): os.mkdir('deep'); os.chdir('deep')"
    await shell(f'python3 -c "{deep}"; mkdir -p a/b; touch a/b/f; chmod 0 a/b a . ~')
    assert (await shell("echo still works")).output == "still works\n"
    parent = Path(shell.workspace.path).parent
    shell.workspace.remove()
    assert set(os.listdir(parent)) <= {"dev"}


async def test_a_long_command_arrives_byte_for_byte(shell):
    text = '\x01\x7f é☃ \\"$x\n\t' * 7000
    async with shell.session(env={"LC_ALL": "C.UTF-8"}) as session:
        for name in "ab":
            assert (await session.run(f"printf %s '{text}' >{name}\n", 30)).exit_code == 0
            assert Path(shell.workspace.root, name).read_bytes() == text.encode()


async def test_a_command_that_cannot_be_passed_is_refused(shell):
    for command in ("echo \0", "#" * 200_000):
        with pytest.raises(SandboxError, match="under 120000 bytes"):
            await shell(command)


async def test_the_probe_passes_a_sandbox_and_fails_closed(shell, unconfined, workspaces):
    await shell("true")
    policy = Policy(4096, 2**30, 64, 2**20, 2**20)
    await shell.probe(policy)
    with pytest.raises(SandboxError, match="read another job's file"):
        await unconfined.probe(policy)
    too_open = dataclasses.replace(policy, allow_read=[workspaces.tmpdir])
    with pytest.raises(SandboxError, match="TMPDIR under --allow-read"):
        await shell.probe(too_open)


@pytest.mark.parametrize(
    ("header", "side"), [("x86_64-linux-gnu/asm/unistd_64.h", 0), ("asm-generic/unistd.h", 1)]
)
async def test_the_call_numbers_are_the_kernels(header, side):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip(f"this machine's architecture has no {header}")
    defined = {
        words[1].split("_", 3)[3]: int(words[2])
        for words in map(str.split, path.read_text().splitlines())
        if len(words) == 3 and words[1].startswith("__NR") and words[2].isdigit()
    }
    # The newest calls have one number everywhere, and may be newer than the header.
    ours = {name: pair[side] for name, pair in syscalls.TABLE.items() if pair[0] < 451}
    assert ours == {name: defined.get(name) for name in ours}
