"""Links, run bits and samples of .env, on their way in and out."""

import os
from pathlib import Path

from tests.support.helpers import cli, rows_of, write_jobs
from tests.support.repos import tree_of


def test_inputs_keep_their_links_and_env_samples_and_say_what_is_left_out(repo):
    for name in (".env.example", ".env", "../beside"):
        (repo / "src" / name).write_text(name)
    links = {"near": "calc.py", "deep/up": "../calc.py", "dangling": "none", "far": "../beside"}
    for name, target in links.items():
        (repo / "src" / name).symlink_to(target)
    command = "cd repo/src; find . -type l | sort; cat far; echo; ls -d .env*"
    jobs = write_jobs([{"prompt": command, "tools": "bash", "inputs": "repo/src"}])
    assert ".env is not copied in" in cli("run", jobs, "-o", "out").stderr
    seen = ["./dangling", "./deep/up", "./near", "../beside", ".env.example"]
    assert rows_of()[0]["output"].split()[:5] == seen


def test_kept_files_keep_run_bits_hard_links_and_links_among_themselves(work):
    command = (
        "mkdir d; echo x > d/run; chmod +x d/run; ln d/run hard; ln -s d/run near; ln -s d folder; "
        "ln -s /etc/hostname far; ln -s .. d/top; ln -s top/../x d/sly"
    )
    row = work(command, {"keep_workspace": "always"}, from_repo=None, outputs="**")
    kept = {"d/run": (64, b"x\n"), "hard": (64, b"x\n"), "near": "d/run", "folder": "d"}
    cli("merge", "out", "-o", "merged")
    for folder in ("out/artifacts/j", "out/workspaces/j", "merged/artifacts/j"):
        assert tree_of(folder) == kept
    assert [os.path.basename(path) for path in row["artifacts"]] == ["run", "hard", "near"]
    assert "d/sly, d/top, far" in row["warnings"][0]
    cli("score", "out", "--check", "test -L far -a -x near", "--fail-under", 1)


def test_an_output_cannot_take_the_patchs_place(work):
    row = work("echo own > changes.patch", outputs=["*.patch", "src/*.py"])
    assert row["artifacts"] == ["artifacts/j/changes.patch", "artifacts/j/src/calc.py"]
    assert Path("out", row["artifacts"][0]).read_text().startswith("diff --git")
