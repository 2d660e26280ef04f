"""What starts a sandbox runs outside it, so nothing of a job may reach it."""

import os
import shutil
import sys
from pathlib import Path

import anyio
import pytest

from batchrun_sandbox.policy import SYSTEM_PATH
from tests.sandbox.conftest import Shell
from tests.support.helpers import missing, processes_with

pytestmark = pytest.mark.anyio


async def test_a_library_that_a_job_wrote_is_not_loaded_by_a_launcher(shell):
    if not shutil.which("gcc", path=SYSTEM_PATH):
        missing("gcc")
    canary = Path("canary").absolute()
    source = f'__attribute__((constructor)) void f() {{ creat("{canary}.loaded", 0600); }}'
    shell.workspace.write("a.c", [b"#include <fcntl.h>\n" + source.encode()])
    assert (await shell("gcc -shared -fPIC a.c -o a.so")).exit_code == 0
    for library in ("./a.so", f"{shell.workspace.path}/a.so"):
        await shell("true", env={"LD_PRELOAD": library})
    assert not Path(f"{canary}.loaded").exists()
    # Loaded by bubblewrap, this would keep it from starting.
    await shell("echo junk >libcap.so.2")
    assert (await shell("echo fine", env={"LD_LIBRARY_PATH": "/opt/lib:"})).output == "fine\n"


async def test_a_startup_file_runs_once_and_within_the_limits(shell):
    await shell("true")
    shell.workspace.write("rc", [b"ulimit -Hf >>seen"])
    await shell("true", env={"BASH_ENV": "./rc"})
    # The fixture runs a trial command before each.
    assert (await shell("cat seen")).output.split() == ["65536"] * 2


async def test_variables_arrive_whole_and_on_no_command_line(shell):
    secret = os.urandom(8).hex()
    given = {"A": f"{secret} '\"$x\n*", "odd.name": "1", "UID": "7", "EMPTY": "", "IFS": "x"}
    done = await shell("env -0", env=given)
    seen = dict(entry.split("=", 1) for entry in done.output.split("\0")[:-1])
    assert {name: seen[name] for name in given if name != "IFS"}.items() <= given.items()
    assert not [name for name in seen if "SEALED" in name]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: shell("touch up; sleep 30", env=given))
        while not Path(shell.workspace.path, "up").exists():
            await anyio.sleep(0.01)
        assert not processes_with(secret)
        tasks.cancel_scope.cancel()


async def test_a_relative_path_entry_does_not_pick_the_launcher(workspaces, monkeypatch):
    shell = Shell("bwrap", workspaces)
    await shell("true")
    Path("bwrap").write_text("#!/bin/sh\nprintf '\\1impostor'")
    Path("bwrap").chmod(0o700)
    monkeypatch.setenv("PATH", f".::{os.environ['PATH']}")
    assert (await shell("echo real")).output == "real\n"


async def test_a_venv_leaves_pools_and_asyncio_working(workspaces):
    code = (
        "import asyncio, multiprocessing as m; asyncio.run(asyncio.sleep(0));"
        "print(m.get_context('fork').Pool(1).map(abs, [-1]))"
    )
    folders = [sys.prefix, sys.base_prefix]
    done = await Shell("bwrap", workspaces)(f'python -c "{code}"', python_folders=folders)
    assert done.output == "[1]\n"


async def test_a_slow_start_takes_none_of_a_commands_time(workspaces, monkeypatch):
    shell = Shell("bwrap", workspaces)
    await shell("true")
    slow = f"#!/bin/sh\n[ ! -e {Path.cwd()}/slow ] || /bin/sleep 1.1\n"
    Path("bwrap").write_text(f'{slow}exec {shutil.which("bwrap")} "$@"')
    Path("bwrap").chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    async with shell.session() as session:
        await session.end()
        Path("slow").touch()
        assert (await session.run("echo in time", 1)).output == "in time\n"
