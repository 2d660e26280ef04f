"""What works in a plain shell works in a sandbox."""

import os
import shutil
from pathlib import Path

import pytest

from batchrun_sandbox import etc
from batchrun_sandbox.policy import SYSTEM_PATH
from tests.sandbox.conftest import Shell
from tests.support.helpers import missing

pytestmark = pytest.mark.anyio

PYTHON = """
/usr/bin/python3 -m venv --system-site-packages v; v/bin/pip --version >/dev/null
cat >test_it.py <<'END'
import mimetypes, os, pty, signal, ssl, subprocess, pytest
def test_etc():
    assert mimetypes.guess_type("a.html")[0] == "text/html"
    ssl.create_default_context()
def test_terminal():
    pid, master = pty.fork()
    if pid == 0:
        os.execv("/bin/sh", ["sh", "-c", "test -t 0 && echo yes >/dev/tty"])
    assert os.read(master, 3) == b"yes"
def test_finished_group():
    (child := subprocess.Popen(["true"], start_new_session=True)).wait()
    with pytest.raises(ProcessLookupError):
        os.killpg(child.pid, signal.SIGTERM)
def test_modes(tmp_path):
    tmp_path.chmod(0)
    with pytest.raises(PermissionError):
        os.listdir(tmp_path)
    tmp_path.chmod(0o700)
END
v/bin/python -m pytest -q | grep -E '^E|passed|failed' | cut -d' ' -f1-2"""
NODE = """
mkdir dep; echo '{"name":"dep","version":"1.0.0"}' >dep/package.json
echo 'module.exports = require("crypto").randomBytes(7).length' >dep/index.js
echo '{"scripts":{"test":"node -p \\"require(\\\\\\"dep\\\\\\")\\""}}' >package.json
npm install -s --offline --no-audit --no-fund --no-update-notifier ./dep
npm test -s --no-update-notifier"""
C = r"""
printf '#include <stdio.h>\nint main() { FILE *f = tmpfile(); fputs("7", f); rewind(f);
    putchar(fgetc(f)); }' >a.c
printf 'a: a.c\n\tgcc a.c -o a\n' >Makefile; make -s; ./a"""
SANITIZER = """
echo 'int main(int n) { char a[2] = {0}; return a[n]; }' >a.c; gcc -w -fsanitize=address a.c -o a
./a; ./a 1 2>&1 | grep -om1 stack-buffer-overflow"""
GIT = """
git init -q -b main; echo 1 >a; git add a; git commit -qm one; git checkout -qb side; echo 2 >a
git stash -q; git stash pop -q; git commit -qam two; git clone -q . ~/c; git gc -q
git config user.name own; git commit -q --allow-empty -m three; git log --format=%an"""
TAR = "echo 7 >f; tar cf t --owner=1234 --group=1234 f; rm f; tar xf t; cat f"


@pytest.mark.parametrize(
    ("program", "script", "output"),
    [
        ("pytest-3", PYTHON, "4 passed"),
        ("npm", NODE, "7"),
        ("make", C, "7"),
        ("gcc", SANITIZER, "stack-buffer-overflow"),
        ("git", GIT, "own\nbatchrun\nbatchrun"),
        ("tar", TAR, "7"),
    ],
    ids=["python", "node", "c", "sanitizer", "git", "tar"],
)
async def test_real_work(shell, program, script, output):
    if not shutil.which(program, path=SYSTEM_PATH):
        missing(program)
    done = await shell(f"set -e; {script}", 120)
    assert (done.output.strip(), done.exit_code) == (output, 0)


async def test_a_bubblewrap_as_old_as_ubuntu_22_04s_will_do(workspaces, monkeypatch):
    shell = Shell("bwrap", workspaces)
    await shell("true")
    newer = "--size|--disable-userns|--*overlay*"
    Path("bwrap").write_text(
        f"#!/bin/sh\nfor word; do case $word in --help) exit;; {newer}) exit 1;; esac; done\n"
        f'exec {shutil.which("bwrap")} "$@"'
    )
    Path("bwrap").chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    async with shell.session(max_workspace_bytes=2**21) as session:
        assert (await session.run("unshare -U true", 30)).exit_code == 1
        assert "passed" in (await session.run("head -c 3M /dev/zero >/dev/shm/f", 30)).stopped


def test_what_is_private_in_a_folder_of_settings_is_left_out():
    Path("conf/plain").mkdir(parents=True)
    files = {
        "conf/plain/a": "",
        "conf/example.xml": "<!-- <password>x</password> -->",
        "conf/settings.xml": "<password>x</password>",
        "conf/key": "",
    }
    for name, text in files.items():
        Path(name).write_text(text)
        Path(name).chmod(0o600 if name == "conf/key" else 0o644)
    assert sorted(etc.public_parts("conf")) == ["conf/example.xml", "conf/plain"]
