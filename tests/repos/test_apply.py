"""Patches as branches, and as SWE-bench's predictions."""

import json
from pathlib import Path

from tests.support.helpers import cli, rows_of, write_jobs
from tests.support.repos import commit, git, make_repo, shell_model


def test_each_passing_patch_becomes_a_branch_and_nothing_else_changes(server):
    server.script = shell_model
    repo = make_repo(Path("repo").absolute(), {"a": "one\n"})
    commands = {"good..one": "echo two >> a", "bad": "echo no >> a", "idle": "true"}
    jobs = [{"id": name, "prompt": command} for name, command in commands.items()]
    flags = "--tools", "bash", "--from-repo", "repo", "--check", "! grep no a"
    cli("run", write_jobs(jobs), "-o", "out", *flags)
    base = git(repo, "rev-parse", "HEAD")
    assert (rows_of()[0]["repo"], rows_of()[0]["base_commit"]) == (str(repo), base)
    commit(repo, {"later": ""})
    (repo / "a").write_text("unsaved")
    for name in ("reference-transaction", "post-index-change", "post-commit"):
        (hook := repo / ".git/hooks" / name).write_text(f"#!/bin/sh\ntouch {repo}/hooked")
        hook.chmod(0o755)
    index = (repo / ".git/index").read_bytes()
    assert cli("apply", "out").stdout == "batchrun/good_one\n"
    assert cli("apply", "out").stdout == "batchrun/good_one (as before)\n"
    said = cli("apply", "out", "--where", "not passed", "--branch", "main", expect=1).stderr
    assert "main exists, with other changes" in said
    assert ((repo / ".git/index").read_bytes(), (repo / "a").read_text()) == (index, "unsaved")
    assert not (repo / "hooked").exists()
    assert git(repo, "show", "batchrun/good_one:a") == "one\ntwo"
    assert git(repo, "rev-parse", "batchrun/good_one^") == base
    lines = cli("export", "out", "--format", "swebench", "--to", "-").stdout.splitlines()
    patches = {each["instance_id"]: each["model_patch"] for each in map(json.loads, lines)}
    assert (list(patches), "+two" in patches["good..one"], patches["idle"]) == (
        list(commands),
        True,
        "",
    )


def test_a_pipelines_patches_are_found_before_its_last_stage(repo):
    jobs = write_jobs([{"id": "j", "prompt": "echo two > a.txt"}])
    fix = 'tools = "bash"\nfrom_repo = "repo"\ncheck = "true"'
    Path("p.toml").write_text(
        f'source = "{jobs}"\n[stage.fix]\n{fix}\n[stage.note]\ntemplate = "true"\ntools = "bash"'
    )
    cli("run", "p.toml", "-o", "out")
    assert cli("apply", "out").stdout == "batchrun/j\n"
