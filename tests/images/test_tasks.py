"""Harbor's task folders."""

import json
import shutil
import socket
from pathlib import Path

import pytest

from tests.support.helpers import cli, column, missing, rows_of, write_jobs
from tests.support.images import link, tiny
from tests.support.repos import shell_model
from tests.support.tasks import task


@pytest.fixture
def results(server):
    if not shutil.which("bwrap"):
        missing("bwrap")
    server.script, base = shell_model, tiny({"bin/sh": link("bash")})

    def run_tasks(*words, expect=0, source="tasks"):
        words = "--image-map", f"ubuntu={base}", "-o", "out", "--resume", *words
        run_tasks.done = cli("run", source, *words, expect=expect)
        return {row["id"]: row for row in rows_of()}

    return run_tasks


def test_the_oracle_passes_and_nop_does_not_with_no_model(results, monkeypatch):
    monkeypatch.delenv("BATCHRUN_MODEL")
    task("a")
    task("b", toml='[environment]\nworkdir = "/app"', Dockerfile="FROM ubuntu:24.04")
    rows = results("--vary", "agent=oracle", "--vary", "agent=nop")
    assert {name: row["passed"] for name, row in rows.items()} == {
        f"{name}@agent={agent}": agent == "oracle" for name in "ab" for agent in ("oracle", "nop")
    }
    assert rows["a@agent=nop"]["metadata"] == {"difficulty": "easy", "check": "a field of no job"}
    assert results() == rows
    lines = cli("export", "out", "--format", "atif", "--to", "-").stdout.splitlines()
    assert [json.loads(line)["agent"]["name"] for line in lines] == ["oracle", "nop"] * 2
    cli("check", "tasks", "-o", "out", "--resume")


def test_a_model_does_a_task_and_sees_neither_tests_nor_solution(results, server):
    task("a", instruction="echo /test? /solutio?; echo 42 > answer")
    row = results(source="tasks/a")["a"]
    assert (row["passed"], row["output"].split()[:2]) == (True, ["/test?", "/solutio?"])
    [line] = cli("export", "out", "--format", "atif", "--to", "-").stdout.splitlines()
    trajectory = json.loads(line)
    assert (column(trajectory["steps"], "source"), trajectory["extra"]["reward"]) == (
        ["user", "agent", "agent"],
        1,
    )
    [call], [result] = (
        trajectory["steps"][1]["tool_calls"],
        trajectory["steps"][1]["observation"]["results"],
    )
    assert (call["function_name"], result["source_call_id"]) == ("bash", call["tool_call_id"])


def test_the_reward_is_the_score_and_only_the_tests_give_it(results):
    forge = "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt"
    write = "echo '{}' > /logs/verifier/reward.{}; exit 1"
    task("half", **{"test.sh": write.format(0.5, "txt")})
    task("json", **{"test.sh": write.format('{"reward": 1, "other": 0}', "json")})
    task("odd", **{"test.sh": write.format(7, "txt")})
    task("none", instruction=forge, **{"test.sh": "echo all good"})
    task("loop", instruction=f"while :; do {forge}; done &>/dev/null &")
    task(
        "service",
        instruction="(while :; do [[ -e ask ]] && echo 42 > answer; done) &>/dev/null &",
        **{
            "test.sh": ": > ask; until [[ -s answer ]]; do :; done\n"
            "echo 1 > /logs/verifier/reward.txt"
        },
    )
    found = {name: (row["score"], row["reason"]) for name, row in results(expect=1).items()}
    assert found == {
        **{"half": (0.5, None), "json": (1, None), "service": (1, None)},
        **dict.fromkeys(("odd", "none", "loop"), (None, "check_error")),
    }


def test_a_task_that_cannot_run_here_fails_alone(results):
    needs = {
        "compose": ({"environment/docker-compose.yaml": ""}, "Docker Compose"),
        "gpu": ({"toml": "[environment]\ngpus = 1"}, "a GPU"),
        "steps": ({"toml": "[[steps]]\nname = 'a'"}, "several steps"),
        "toml": ({"toml": "["}, "task.toml cannot be read"),
        "user": ({"Dockerfile": "FROM ubuntu\nUSER app"}, "line 2, USER"),
        "variable": ({"toml": "[verifier.env]\nK = '${HOME}'"}, "--env HOME"),
        "path": ({"Dockerfile": "FROM ./layout"}, "no name of an image"),
    }
    task("good")
    for name, (changes, _) in needs.items():
        task(name, **changes)
    rows = results("--agent", "oracle", expect=1)
    assert rows.pop("good")["passed"]
    for name, row in rows.items():
        assert (row["reason"], needs[name][1] in row["error"]) == ("invalid_job", True), row[
            "error"
        ]


def test_a_task_gets_only_what_the_user_granted_and_may_ask_for_less(results, monkeypatch):
    monkeypatch.setenv("CANARY", "secret")
    Path("canary").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reach = f"(: >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}) 2>/dev/null && echo open"
        command = f"echo $A $B; {reach}"
        variables = "[environment.env]\nA = '${CANARY:-unset}'\nB = '${GIVEN}'\n"
        task("open", instruction=command, toml=variables)
        task("closed", instruction=command, toml="[environment]\nallow_internet = false")
        task("link", **{"test.sh": "cat /tests/link; echo 0 > /logs/verifier/reward.txt"})
        Path("tasks/link/tests/link").symlink_to(Path("canary").absolute())
        rows = results("--env", "GIVEN=given")
        assert (rows["open"]["output"].split("\n")[0], "open" in rows["open"]["output"]) == (
            "unset given",
            False,
        )
        assert "secret" not in str(rows["link"]["scores"])
        rows = results(
            "--env", "GIVEN=", "--allow-network", "--rerun", "--only", "open", "--only", "closed"
        )
    assert ["open" in rows[name]["output"] for name in ("open", "closed")] == [True, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test.sh": "apt-get install -y curl"}, "The tests of a download something"),
        ({"Dockerfile": "FROM ubuntu\nRUN apt-get update"}, "Line 2 of the Dockerfile of a"),
        ({"tests/helper.sh": "pip install six"}, "The tests of a download something"),
        ({"Dockerfile": "FROM debian"}, "--setup-network"),
    ],
)
def test_a_network_that_was_not_granted_is_named_before_anything_is_built(
    results, changes, message
):
    task("a", **changes)
    results(expect=2)
    assert (message in results.done.stderr, Path("out").exists()) == (True, False)


def test_a_tasks_time_holds_and_its_tests_still_run(results):
    task(
        "a", toml="[agent]\ntimeout_sec = 0.5", instruction="echo 42 > answer; while :; do :; done"
    )
    row = results(expect=1)["a"]
    assert (row["reason"], row["passed"]) == ("timeout", True)


def test_a_task_that_ran_out_of_time_has_no_second_try_unless_it_gets_more(results, server):
    task("a", toml="[agent]\ntimeout_sec = 0.5", instruction="read -t 2 <> <(:); echo 42 > answer")
    row = results(expect=1)["a"]
    assert (results(expect=1)["a"], row["passed"], len(server.requests)) == (row, False, 1)
    assert results("--timeout", "600s")["a"]["reason"] is None  # though that is the default


def test_with_no_working_folder_commands_begin_at_the_root(results, server):
    tests = "[[ -s /answer && -d /logs/artifacts ]] && echo 1 > /logs/verifier/reward.txt"
    task("a", Dockerfile="FROM ubuntu", **{"test.sh": tests})
    assert results()["a"]["passed"]
    assert [tool["function"]["name"] for tool in server.requests[0].body["tools"]] == ["bash"]


def test_a_miss_for_a_refused_host_is_undecided_and_is_checked_again(results, server):
    ask = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; printf 'GET %s HTTP/1.1\\r\\n\\r\\n'"
    tests = f"{ask} {server.url}/models >&3; read said <&3\n"
    task("a", **{"test.sh": tests + "echo $((${said:9:3} == 200)) > /logs/verifier/reward.txt"})
    task("b")
    row = results("--allow-host", "127.0.0.1:1", expect=1)["a"]
    assert (row["reason"], f"{server.port} was refused" in row["error"]) == ("check_error", True)
    assert "1 undecided (as misses, 50.0% passed)" in results.done.stderr
    assert results("--allow-host", f"127.0.0.1:{server.port}")["a"]["passed"]
    assert len(server.requests) == 4


def test_a_later_stage_takes_the_tasks_that_missed(results, server):
    task("a")
    task("b", instruction="true")
    stages = '[stage.solve]\n[stage.why]\nwhere = "not passed"\ntemplate = "echo {{ id }}"'
    Path("two.toml").write_text(f'source = "tasks"\n{stages}\ntools = "bash"')
    assert [row["output"].split()[0] for row in results(source="two.toml").values()] == ["b"]


def test_nop_shows_which_checks_pass_on_untouched_files(server):
    jobs = [
        {"id": name, "prompt": "x", "files": {"a": ""}, "check": f"test -e {name}"} for name in "ab"
    ]
    cli("run", write_jobs(jobs), "--agent", "nop", "-o", "out")
    assert (column(rows_of(), "passed"), server.requests) == ([True, False], [])
    assert "folder of tasks" in cli("run", "jobs.jsonl", "--agent", "oracle", expect=2).stderr
