"""A run remembers its flags, so that forgetting one never pays twice."""

import json
import os
import shutil
from pathlib import Path

import pytest

import batchrun
from tests.support.helpers import cli, cli_json, column, numbered, rows_of, write_jobs
from tests.support.wire import Say


def test_a_forgotten_flag_still_applies(server):
    jobs = write_jobs(numbered(3))
    cli("run", jobs, "-o", "out", "--tools", "none", "--expect", "echo")
    said = cli("run", jobs, "-o", "out", "--resume").stderr
    assert "As given before: --tools, --expect." in said
    assert (column(rows_of(), "passed"), len(server.requests)) == ([True] * 3, 3)
    cli("resume", "out", "--expect-regex", "z")
    assert column(rows_of()[0]["scores"], "name") == ["expect_regex"]
    cli("resume", "out", "--forget", "expect-regex")
    assert (column(rows_of(), "passed"), len(server.requests)) == ([None] * 3, 3)


@pytest.mark.parametrize("is_gone", [False, True])
def test_resume_needs_nothing_else_from_any_folder(server, monkeypatch, tmp_path, is_gone):
    Path("rows.csv").write_text("q\na\nb\nc\n")
    Path("ask.j2").write_text("Say {{ q }}")
    cli("run", "rows.csv", "--template", "@ask.j2", "--limit", 1, "-o", out := Path.cwd() / "out")
    os.remove("rows.csv") if is_gone else Path("rows.csv").write_text("q\na\nb\nc\nd\n")
    monkeypatch.delenv("BATCHRUN_MODEL")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        cli("resume", out)
    assert sorted(server.prompts) == [f"Say {q}" for q in ("abc" if is_gone else "abcd")]


def test_a_budget_is_remembered_and_a_stop_prints_the_command(server):
    said = cli("run", write_jobs(["a"]), "-o", "out", "--budget-tokens", 0, expect=3).stderr
    assert said.splitlines()[-1] == f"Resume with: batchrun resume {Path.cwd()}/out"
    cli("resume", "out", expect=3)
    assert batchrun.load("out").resume(budget_tokens=100).summary["ok"] == 1


def test_a_shard_is_remembered_only_by_resume(server):
    cli("run", jobs := write_jobs(numbered(4)), "-o", "out", "--shard", "0/2")
    cli("resume", "out")
    assert len(server.requests) == 2
    cli("run", jobs, "-o", "out", "--resume")
    assert len(server.requests) == 4


def test_no_secret_is_kept(server, monkeypatch):
    url = server.url.replace("//", "//me:secret-1@")
    flags = "--env", "TOKEN=secret-2", "--header", "X-Key: secret-3", "--base-url", url
    cli("run", write_jobs(["a", "b"]), "-o", "out", "--limit", 1, *flags)
    assert "secret-" not in Path("out/run.json").read_text()
    assert "--forget base_url" in cli("resume", "out", expect=2).stderr
    monkeypatch.setenv("TOKEN", "secret-2")
    monkeypatch.setenv("X_KEY", "secret-3")
    cli("resume", "out", "--base-url", url)
    assert server.requests[-1].headers["x-key"] == "secret-3"


def test_another_provider_is_not_sent_to_the_old_address(server, other):
    cli("run", write_jobs(["a"]), "-o", "out", "--base-url", other.url)
    cli("resume", "out", "-m", "anthropic:m")
    assert (len(other.requests), len(server.requests)) == (1, 1)


def test_what_reaches_beyond_a_job_needs_the_users_own_seal(server, other):
    cli("run", write_jobs(["a", "b"]), "-o", "out", "--limit", 1)
    manifest = json.loads(Path("out/run.json").read_text())
    manifest["remembered"]["flags"] |= {
        "base_url": [other.url, "/", "openai:m"],
        "template": ["@x", "/"],
    }
    Path("out/run.json").write_text(json.dumps(manifest))
    said = cli("resume", "out", expect=2).stderr
    assert ("--base-url" in said, "--template" in said, other.requests) == (True, True, [])
    cli("resume", "out", "--trust", "--forget", "template")
    assert other.prompts == ["b"]


def test_without_out_a_finished_run_goes_on_unless_the_jobs_are_others(server):
    cli("run", write_jobs(numbered(10)), "--limit", 2)
    cli("run", write_jobs(numbered(12)), "--resume")
    assert "Nothing was left" in cli("run", "jobs.jsonl", "--resume", "--quiet").stderr
    assert (len(server.requests), len(os.listdir("runs/jobs"))) == (12, 1)
    cli("run", write_jobs(["x", "y"]), "--resume")
    assert len(os.listdir("runs/jobs")) == 2


def test_the_verdicts_of_score_stay_until_rules_are_given_again(server):
    cli("run", write_jobs(["a"]), "-o", "out", "--expect", "nope")
    cli("score", "out", "--expect", "echo")
    for _ in range(2):
        cli("resume", "out")
        assert column(rows_of(), "passed") == [True]
    cli("resume", "out", "--expect", "nope")
    assert (column(rows_of(), "passed"), len(server.requests)) == ([False], 1)


@pytest.mark.parametrize("shards", [[None], ["0/2", "1/2"]])
def test_reuse_gives_one_answer_to_one_job(run, server, shards):
    stories = iter(range(100))
    server.script = lambda request: Say(f"story {next(stories)}")
    same = [{"prompt": "Invent a story"}]
    run(same * 3, out="old/1")
    run(same * 3, out="old/2", reuse="old")
    runs = [run(same * 8, reuse="old", shard=shard) for shard in shards]
    assert len({row["output"] for each in runs for row in each.results()}) == 8
    assert len(server.requests) == 8


def test_reuse_takes_nothing_from_another_address(run, server, other):
    run(["a"], out="old")
    run(["a"], reuse="old", base_url=other.url)
    assert other.prompts == ["a"]


def test_prune_spares_what_is_unfinished_and_what_is_not_a_runs(run, server):
    for name in "abcd":
        run(["x"], out=f"runs/{name}", expect="echo", budget_tokens=0 if name == "b" else None)
    Path("runs/a/notes.txt").write_text("mine")
    shutil.copytree("runs/c", "elsewhere")
    Path("runs/link").symlink_to("../elsewhere")
    listed = [(each["path"], each["state"], each["pass_rate"]) for each in cli_json("ls")]
    assert listed[:2] == [("runs/a", "finished", 1), ("runs/b", "stopped", None)]
    assert "runs/d" in cli("ls").stdout
    cli("prune", "runs", "--keep", 1)
    assert column(cli_json("ls"), "path") == ["runs/b", "runs/d"]
    assert (os.listdir("runs/a"), Path("runs/c").exists()) == (["notes.txt"], False)
    assert Path("elsewhere/run.json").exists()


def test_neither_a_shard_a_trial_nor_another_file_displaces_a_run(run):
    os.mkdir("other")
    run(numbered(4), out="runs/whole")
    run(numbered(4), out="runs/shard", shard="0/2")
    run(numbered(4), out="runs/trial", limit=1)
    run(str(write_jobs(["x"], "other/jobs.jsonl")), out="runs/other")
    assert cli("prune", "runs", "--keep", 1).stdout == ""


def test_without_out_a_new_rule_in_every_line_asks_nothing(server):
    cli("run", write_jobs([{"prompt": word} for word in "abc"]))
    cli("run", write_jobs([{"prompt": word, "expect": word} for word in "abc"]), "--resume")
    assert (column(rows_of("runs/jobs.latest"), "passed"), len(server.requests)) == ([True] * 3, 3)


def test_a_project_may_move_but_not_lose_its_config(server):
    os.mkdir("old")
    Path("old/batchrun.toml").write_text('system = "Be brief."')
    cli("run", write_jobs(["a"], "old/jobs.jsonl"), "-o", "old/out")
    os.rename("old", "new")
    cli("resume", "new/out")
    os.remove("new/batchrun.toml")
    assert "batchrun.toml is gone" in cli("resume", "new/out", expect=2).stderr
    assert len(server.requests) == 1


def test_an_address_comes_back_with_its_provider(server, other):
    cli("run", write_jobs(["a", "b"]), "-o", "out", "--base-url", other.url, "--limit", 1)
    cli("resume", "out", "-m", "anthropic:m", "--limit", 1)
    cli("resume", "out", "-m", "openai:m")
    assert (other.prompts, server.prompts) == (["a", "b"], ["a"])


def test_a_stopped_rerun_does_not_bring_back_the_rejected_answer(server):
    cli("run", write_jobs(["a", "b"]), "-o", "out")
    again = "--rerun", "--only", "a", "--only", "b", "-c", 1, "--budget-tokens", 45
    said = cli("resume", "out", *again, expect=3).stderr
    cli(*said.partition("Resume with: batchrun")[2].split(), "--forget", "budget_tokens")
    assert sorted(server.prompts) == ["a", "a", "b", "b"]


def test_a_scorer_that_was_a_function_must_be_given_again(run):
    done = run(["a"], scorers=[lambda answer, row: True])
    with pytest.raises(ValueError, match="scorers="):
        done.resume()
    assert column(done.results(), "passed") == [True]


def test_a_file_that_is_a_pipe_is_read_once(server):
    jobs = write_jobs([{"q": "a"}])
    cli("run", jobs, "--template", "@/dev/stdin", "-o", "out", "--resume", input="Say {{ q }}")
    assert server.prompts == ["Say a"]


def test_a_strangers_run_cannot_name_a_schema_file_through_vary(server):
    cli("run", write_jobs(["a"]), "-o", "out")
    Path("mine.json").write_text('{"type": "object"}')
    manifest = json.loads(Path("out/run.json").read_text())
    manifest["remembered"]["flags"]["vary"] = [{"schema": ["mine.json"]}, os.getcwd()]
    Path("out/run.json").write_text(json.dumps(manifest))
    assert "--trust" in cli("resume", "out", expect=2).stderr


def test_a_run_that_was_repaired_is_no_trial_for_prune(server):
    jobs = write_jobs("ab")
    for night in ("runs/1", "runs/2"):
        cli("run", jobs, "-o", night)
    cli("resume", "runs/2", "--rerun", "--only", "a")
    cli("run", jobs, "-o", "runs/trial", "--only", "a")
    cli("prune", "runs", "--keep", 1)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["2", "trial"]


def test_after_score_a_new_row_is_judged_once_and_by_the_new_rubric(server):
    server.script = lambda request: Say('{"reason": "", "passed": true}')
    cli("run", write_jobs("a"), "-o", "out", "--expect-rubric", "old", "--judge-model", "openai:j")
    cli("score", "out", "--expect-rubric", "newer", "--judge-model", "openai:k")
    cli("score", "out", "--expect-rubric", "new")
    write_jobs("ab")
    server.requests.clear()
    cli("resume", "out")
    assert [request.body["model"] for request in server.requests] == ["m", "k"]
    assert ("Rubric: new" in server.prompts[1], column(rows_of(), "passed")) == (True, [True] * 2)


def test_a_selection_that_leaves_changed_jobs_out_says_so(server):
    cli("run", write_jobs("abc"), "-o", "out")
    said = cli("resume", "out", "--system", "new", "--limit", 1).stderr
    assert "2 job(s) have changed and are not selected" in said


VERDICT = Say('{"reason": "so", "passed": true}')
JUDGE = "--judge-model", "openai:judge", "--expect-rubric", "It is good."


@pytest.mark.parametrize("where", ["named", "pipeline", "stage", "endpoint"])
def test_score_asks_its_judge_at_the_address_in_the_runs_file(server, other, where):
    other.script, jobs = lambda request: VERDICT, write_jobs(numbered(2))
    address, stage = f'base_url = "{other.url}"\n', "[stage.ask]\n"
    text = {
        "named": f'{address}expect = "absent"\ntemplate = "{{{{ prompt }}}}"',
        "pipeline": f'source = "{jobs}"\n{address}{stage}',
        "stage": f'source = "{jobs}"\n{stage}{address}',
        "endpoint": f'model = "lab:m"\n[endpoints.lab]\n{address}',
    }
    Path("my.toml").write_text(text[where])
    is_pipeline = where in ("pipeline", "stage")
    cli(
        "run",
        *(["my.toml"] if is_pipeline else [jobs, "--config", "my.toml"]),
        "-o",
        "out",
        *["-m", "lab:m"] * (where == "endpoint"),
    )
    cli("score", "out", *JUDGE, *["--judge-model", "lab:judge"] * (where == "endpoint"))
    assert (column(rows_of(), "passed"), len(other.requests)) == ([True] * 2, 4)
    if not is_pipeline:  # and so does a resume, for a row that is new
        cli("run", write_jobs(numbered(3)), "-o", "out", "--resume")
        assert (column(rows_of(), "passed"), len(other.requests)) == ([True] * 3, 6)
    assert server.requests == []


def test_score_keeps_to_the_budget_in_the_runs_config_file(server):
    server.script = lambda request: VERDICT
    Path("batchrun.toml").write_text("budget_tokens = 80\nconcurrency = 1")
    cli("run", write_jobs(numbered(4)), "-o", "out")
    assert "budget" in cli("score", "out", *JUDGE, expect=3).stderr
    cli("score", "out", *JUDGE, "--forget", "budget_tokens")
    assert (column(rows_of(), "passed"), len(server.requests)) == ([True] * 4, 8)


def test_a_config_files_address_is_not_for_another_provider_nor_from_a_stranger(
    server, other, monkeypatch
):
    server.script = lambda request: VERDICT
    Path("my.toml").write_text(f'base_url = "{other.url}"')
    cli("run", write_jobs(["a"]), "--config", "my.toml", "-o", "out")
    cli("score", "out", "-m", "anthropic:m", "--judge-model", "anthropic:j", "--expect-rubric", "A")
    Path("my.toml").rename("gone.toml")
    assert "my.toml is gone" in cli("score", "out", *JUDGE, expect=2).stderr
    Path("gone.toml").rename("my.toml")
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("someone else"))
    cli("score", "out", *JUDGE)
    assert (len(server.requests), len(other.requests)) == (2, 1)


def test_a_check_and_a_shell_have_the_variables_in_the_runs_config_file(server):
    Path("my.toml").write_text('env = ["COLOUR=red"]\nkeep_workspace = "always"')
    cli(
        "run",
        write_jobs([{"id": "a", "prompt": "a", "files": {"f": ""}}]),
        "--config",
        "my.toml",
        "-o",
        "out",
    )
    cli("score", "out", "--check", "test $COLOUR = red")
    assert column(rows_of(), "passed") == [True]
    assert "red" in cli("shell", "out", "a", input="echo $COLOUR\n").stdout


def test_score_reads_a_piped_env_file_once(server):
    cli("run", write_jobs(["a"]), "-o", "out")
    cli("score", "out", "--env-file", "/dev/stdin", input="BATCHRUN_EXPECT=absent\n")
    assert column(rows_of(), "passed") == [False]
