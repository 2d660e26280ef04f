import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchrun
from tests.support.helpers import column, rows_of, wait_until, write_jobs
from tests.support.repos import COMMIT, clone, commit, patch_of, patched, shell_model, tree_of
from tests.support.server import STALL, steps
from tests.support.wire import Say, call

EVERY_KIND = rf"""
printf '\0\1\377' > binary; printf 'no end' > text; printf 'a\r\nb \n' > mixed; : > empty
chmod +x src/calc.py; ln -s /etc/hostname out; ln -s a.txt in; ln text hard
git add -A; {COMMIT}
echo x > $'odd "\n\xff\\name'; echo x > ':(top)'; echo x > ' -'
rm -r src/deep; ln -s .. src/deep; rm a.txt; mkdir a.txt; echo x > a.txt/inner
"""


def in_a_plain_shell(repo, command):
    subprocess.run(["bash", "-c", command], cwd=(folder := clone(repo)), capture_output=True)
    return tree_of(folder)


def files_in_patch():
    lines = patch_of().read_text().splitlines()
    return [line.rpartition(" b/")[2] for line in lines if line.startswith("diff --git")]


@pytest.fixture(params=["overlay", "copy"])
def view(request):
    """Settings for each kind of view. A tool that takes the workspace needs a real folder."""

    def where(workspace: Path) -> str:
        return "here"

    return {"tools": ["bash", batchrun.tool(where)]} if request.param == "copy" else {}


def test_the_patch_gives_back_the_tree_and_the_tree_gives_a_check(repo, work, backend, view):
    listing = "find . -name .git -prune -o ! -type d -printf '%p %y %s %l\\n' | sort | cksum"
    row = work(EVERY_KIND, view, check=listing)
    assert (row["artifacts"], row["warnings"]) == (["artifacts/j/changes.patch"], [])
    assert patched(repo) == in_a_plain_shell(repo, EVERY_KIND)
    (again,) = batchrun.load("out").score(check=f"{listing} -").results()
    assert again["scores"][0]["note"].split()[:2] == row["scores"][0]["note"].split()


PATHS = st.sampled_from(["a.txt", "src", "src/calc.py", "src/deep", "src/deep/b.txt", "new/c"])
ACTIONS = st.sampled_from(
    [
        "rm -rf {0}",
        "rm -rf {0}; mkdir -p {0}/deep; echo n > {0}/deep/n",
        "mkdir -p $(dirname {0}); rm -rf {0}; echo new > {0}",
        "rm -rf {0}; ln -s nowhere {0}",
        "mv {0} {1}",
        "cp -a {0} {1}",
        "test -f {0} && chmod +x {0}",
        "test -f {0} && cp -p {0} was && tr a-z A-Z < was > {0} && touch -r was {0}",
    ]
)


@settings(max_examples=20)
@given(actions=st.lists(st.builds(str.format, ACTIONS, PATHS, PATHS), min_size=1, max_size=5))
def test_any_changes_come_back(repo, work, view, actions):
    shutil.rmtree("out", ignore_errors=True)
    assert work(command := "\n".join(actions), view)["status"] == "ok"
    assert patched(repo) == in_a_plain_shell(repo, command)


def test_ignored_files_are_left_out_unless_git_tracks_them(repo, work):
    commit(repo, {".gitignore": "", "old.log": "1"})
    commit(repo, {".gitignore": "*.log\nbuild/\n"})
    work(
        "mkdir build own src/__pycache__; echo '*' > own/.gitignore; git init -q nested; "
        "for f in old.log new.log forced.log build/o own/o src/__pycache__/c nested/n; "
        "do echo 2 > $f; done; git add -f forced.log"
    )
    assert files_in_patch() == ["forced.log", "nested/n", "old.log"]


def test_converted_line_ends_apply(repo, work):
    commit(repo, {".gitattributes": "*.bat eol=crlf\n", "run.bat": "one\r\ntwo\r\n"})
    command = r"printf 'three\r\n' >> run.bat"
    assert work(command, check="test $(wc -c < run.bat) = 17")["passed"]
    assert patched(repo) == in_a_plain_shell(repo, command)
    assert next(batchrun.load("out").score(check="wc -c run.bat | grep 17").results())["passed"]


def test_only_the_jobs_own_changes_are_in_it(repo, work, backend, view):
    setup = "echo s | tee made >> a.txt; echo s >> src/calc.py; mkdir node_modules; rm .gitignore"
    command = "echo j >> src/calc.py; echo j | tee own node_modules/x; touch made a.txt"
    row = work(command, view, setup_command=setup, files={"given": "g"})
    assert files_in_patch() == ["own", "src/calc.py"]
    assert patched(repo)["src/calc.py"][1] == b"VALUE = 1\ns\nj\n"
    assert ["src/calc.py" in warning for warning in row["warnings"]] == [True]


def test_nothing_in_the_jobs_git_folder_runs_outside(repo, work):
    canary = Path("canary").absolute()
    plant = (
        f"printf '#!/bin/sh\\ntouch {canary}' > .git/x; chmod +x .git/x; "
        "for key in core.fsmonitor filter.x.clean diff.external; do git config $key .git/x; done; "
        "echo '* filter=x' > .gitattributes; mkfifo src/.gitignore; echo x >> src/new"
    )
    assert work(plant, setup_command=plant.replace("mkfifo", ":"))["status"] == "ok"
    assert (canary.exists(), "src/new" in files_in_patch()) == (False, True)


@pytest.mark.parametrize("last", ["rm -rf .git", "chmod 000 a.txt src .", "mkdir .GIT; : > .GIT/x"])
def test_a_wrecked_workspace_still_gives_it(repo, work, last):
    work(f"echo x | tee a.txt src/new; {last}")
    assert (files_in_patch(), patched(repo)["a.txt"][1]) == (["a.txt", "src/new"], b"x\n")


def test_it_is_written_at_a_limit_and_by_file_tools_alone(repo, work, server):
    server.script = steps(call("write_file", path="a.txt", content="x"))
    assert work("go", tools="write_file", max_steps=1)["reason"] == "step_limit"
    assert patched(repo)["a.txt"][1] == b"x"
    server.script = steps(Say("nothing to do"))
    assert (work("go", tools="none")["status"], patch_of().read_bytes()) == ("ok", b"")


def test_it_is_written_at_a_stop(repo, server, start):
    server.script = lambda request: STALL if request.results else shell_model(request)
    jobs = write_jobs([{"id": "j", "prompt": "echo x > a.txt", "tools": "bash"}])
    process = start("run", jobs, "-o", "out", "--from-repo", "repo")
    wait_until(lambda: len(server.requests) == 2)
    process.send_signal(signal.SIGTERM)
    process.wait(60)
    assert (column(rows_of(), "status"), patched(repo)["a.txt"][1]) == (["pending"], b"x\n")
