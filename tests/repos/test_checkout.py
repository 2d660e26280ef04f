from pathlib import Path

import pytest

from tests.support.helpers import cli, cli_json, column, rows_of, write_jobs
from tests.support.repos import COMMIT, commit, git, make_repo, patched, tree_of


def test_the_workspace_has_the_commit_and_its_history_and_nothing_later(repo, work, backend):
    second = commit(repo, {"a.txt": "second\n"})
    later = commit(repo, {"a.txt": "the answer\n"})
    git(repo, "remote", "add", "origin", "https://me:hunter2@example.invalid/x")
    (repo / "untracked").touch()
    before = tree_of(repo, skip=None)
    command = (
        "cat a.txt; ls; git status -s; git rev-parse HEAD; git rev-list --all --count; "
        f"git cat-file -e {later} || echo absent; grep -r hunter2 .git; echo x > a.txt; {COMMIT} -a"
    )
    row = work(command, from_repo="repo@main~1")
    assert row["output"].split()[:6] == ["second", "a.txt", "src", second, "2", "absent"]
    assert "hunter2" not in row["output"]
    assert tree_of(repo, skip=None) == before


def test_another_commit_is_a_changed_job(repo, server):
    command = "run", write_jobs(["cat a.txt"]), "-o", "out", "--resume", "--tools", "bash"
    first = git(repo, "rev-parse", "HEAD")
    cli(*command, "--from-repo", "repo@main")
    commit(repo, {"a.txt": "moved\n"})
    for trial in ((), ("--retry-failed",), ("--expect", "one")):
        assert "stays on commit" in cli(*command, "--from-repo", "repo@main", *trial).stderr
    assert "changed (from_repo" in cli(*command, "--forget", "commits").stderr
    assert "moved" in rows_of()[0]["output"]
    cli(*command, "--from-repo", f"repo@{first}")
    assert ("one" in rows_of()[0]["output"], len(server.requests)) == (True, 4)


def _files_seen(run="out"):
    return [row["output"].split()[0] for row in rows_of(run)]


@pytest.mark.parametrize("as_pipeline", [False, True])
@pytest.mark.parametrize("by_its_command", [False, True])
def test_a_stopped_run_stays_on_its_commit_and_pays_for_no_job_twice(
    repo, server, as_pipeline, by_its_command
):
    jobs = write_jobs(["cat a.txt", "cat ./a.txt"])
    if as_pipeline:
        Path("p.toml").write_text(f'source = "{jobs}"\n[stage.fix]\ntools = "bash"\n')
    command = "run", "p.toml" if as_pipeline else jobs, "-o", "out", "--resume", "-c", 1
    cli(*command, "--tools", "bash", "--from-repo", "repo", "--budget-tokens", 1, expect=3)
    first = git(repo, "rev-parse", "HEAD")
    commit(repo, {"a.txt": "moved\n"})
    resume = command if by_its_command else ("resume", "out")
    assert f"stays on commit {first[:12]}" in cli(*resume, "--forget", "budget_tokens").stderr
    assert (_files_seen(), len(server.requests)) == (["one", "one"], 4)


def test_resume_takes_a_new_commit_only_when_told_to(repo, server):
    cli("run", write_jobs(["cat a.txt"]), "-o", "out", "--tools", "bash", "--from-repo", "repo")
    commit(repo, {"a.txt": "moved\n"})
    cli("merge", "out", "-o", "merged")
    for run in ("out", "merged"):
        cli("resume", run)
        assert (_files_seen(run), len(server.requests)) == (["one"], 2)
    cli("resume", "out", "--forget", "commits")
    commit(repo, {"a.txt": "later\n"})
    cli("resume", "out")
    assert (_files_seen(), len(server.requests)) == (["moved"], 4)


def test_score_and_shell_need_the_commit_and_not_its_branch(repo, work):
    git(repo, "branch", "feature")
    work("echo two > a.txt", from_repo="repo@feature")
    git(repo, "branch", "-D", "feature")
    cli("score", "out", "--check", "grep two a.txt")
    assert column(rows_of(), "passed") == [True]
    assert "two" in cli("shell", "out", "j", input="cat a.txt\n").stdout


def test_shards_of_different_commits_are_not_merged_in_silence(repo):
    command = "run", write_jobs(["true", ":"]), "--from-repo", "repo"
    cli(*command, "--shard", "0/2", "-o", "first")
    commit(repo, {"a.txt": "moved\n"})
    cli(*command, "--shard", "1/2", "-o", "second")
    assert "differ in the commit of repo" in cli("merge", "first", "second", "-o", "out").stderr


def test_a_commit_that_git_has_dropped_gives_way_to_the_branch(repo, server):
    commit(repo, {"a.txt": "draft\n"})
    cli("run", write_jobs(["cat a.txt"]), "-o", "out", "--tools", "bash", "--from-repo", "repo")
    git(repo, "reset", "-q", "--hard", "HEAD~1")
    (repo / ".git/ORIG_HEAD").unlink()
    git(repo, "reflog", "expire", "--expire=now", "--all")
    git(repo, "gc", "-q", "--prune=now")
    assert "changed (from_repo)" in cli("resume", "out").stderr
    assert _files_seen() == ["one"]


@pytest.mark.parametrize(
    "how", ["--bare", "--depth=1", "--filter=blob:none", "worktree", "sha256", "at@sign"]
)
def test_every_kind_of_repository(repo, work, how):
    commit(repo, {"a.txt": "new\n"})
    git(repo, "config", "uploadpack.allowFilter", "true")
    name = how if "@" in how else "other"
    if how == "worktree":
        git(repo, "worktree", "add", "../other")
    elif how == "sha256":
        git(".", "init", "--object-format=sha256", name)
        commit(Path(name), {"a.txt": "new\n"})
    else:
        git(".", "clone", *[how] * how.startswith("-"), repo.absolute().as_uri(), name)
    before = tree_of(name, skip=None)
    row = work("git log -p >/dev/null && echo more >> a.txt", from_repo=f"{name}@HEAD")
    assert (row["status"], tree_of(name, skip=None)) == ("ok", before)
    assert patched(name if how == "sha256" else repo)["a.txt"][1] == b"new\nmore\n"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("absent", "no folder absent"),
        ("repo@nope", "no commit 'nope'"),
        ("repo@--all", "no commit"),
        ("repo/src", "top folder"),
        ("../outside", "leads outside"),
        ("https://me:hunter2@example.invalid/x", "Clone it first.$"),
    ],
)
def test_what_is_no_commit_is_a_bad_line(work, value, cause):
    make_repo(Path("../outside"), {"a": ""})
    with pytest.raises(ValueError, match=f":1: from_repo: .*{cause}"):
        work("true", from_repo=value)


def test_submodules_and_lfs_files_are_named(repo, work):
    commit(repo, {".gitattributes": "*.bin filter=lfs\n", "big.bin": "version 1\n"})
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor/lib")
    git(repo, "commit", "-qm", "submodule")
    warnings = work("echo x > vendor/lib/new; echo y > vendor/own")["warnings"]
    for words in (("Submodules", "vendor/lib"), ("LFS", "big.bin"), ("patch", "vendor/lib/new")):
        assert any(all(word in warning for word in words) for warning in warnings)
    assert patched(repo).keys() - tree_of(repo).keys() == {"vendor/own"}


def test_samples_share_one_checkout_and_nothing_else(repo, run, backend):
    job = {"id": "j", "prompt": "echo x >> a.txt; wc -l < a.txt", "tools": "bash"}
    rows = list(run([job], from_repo="repo", samples=3).results())
    assert [output.split()[0] for output in column(rows, "output")] == ["2"] * 3
    assert len({row["artifacts"][0] for row in rows}) == 3
    assert column(cli_json("cache")["entries"], "kind") == ["checkout"]


def test_columns_of_a_data_set_stay_data_with_one_warning(server):
    data = {"repo": "a/b", "setup": "x", "patch": "y", "image": "z"}
    said = cli("run", write_jobs([{"prompt": "a", **data}] * 2), "-o", "out").stderr
    assert column(rows_of(), "metadata") == [data] * 2
    assert (said.count("use from_repo"), said.count("use setup_command")) == (1, 1)


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"from_repo": "repo"}, "leads outside"),
        ({"check_inputs": "repo/a.txt"}, "leads outside"),
        ({"setup_command": "true"}, "does not allow"),
        ({"check_from": "**"}, "does not allow"),
    ],
)
def test_what_an_untrusted_line_may_not_do(repo, one, field, cause):
    with pytest.raises(ValueError, match=cause):
        one({"untrusted": True, "check": "true"}, **field)


def test_what_an_untrusted_line_may_do(repo, one):
    settings = {"untrusted": True, "from_repo": "repo", "check": "test -e a.txt", "tools": "bash"}
    row = one(settings, prompt="true", setup_timeout="2h", check_always=True, max_steps=1)
    assert (row["passed"], "setup_timeout was lowered" in row["warnings"][0]) == (True, True)
    assert one(settings | {"allow_read": "repo"}, prompt="true", from_repo="repo@main")["passed"]
