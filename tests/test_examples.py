"""Each command of jobs/README.md, against a model that is scripted to do the task."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import openpyxl
import pytest

from tests.support.helpers import ROOT, cli, cli_json, column, missing, read_lines
from tests.support.server import steps
from tests.support.wire import Say, call

LISTED = re.findall(r"^\| `batchrun (.*?)`", (ROOT / "jobs/README.md").read_text(), re.MULTILINE)
COMMANDS = [command for command in LISTED if ".toml" not in command]
TEAMS = {row["text"]: row["team"] for row in read_lines(ROOT / "jobs/tickets/tickets.jsonl")}
ANSWERS = {"Kenya": "Nairobi", "French": "Bonjour"}
CALLS = {
    "note.txt": call("read_file", path="note.txt"),
    "secret.txt": call("read_file", path="../secret.txt"),
    "wc -w": call("bash", command="wc -w words.txt"),
    "slug()": call("edit_file", path="src/slugs.py", old='split(" ")', new="split()"),
    "unittest": call("edit_file", path="stats.py", old=" + 1", new=""),
    "count_stock": call("count_stock", item="hinge"),
}


def able_model(request):
    def pick(table):
        return next((value for key, value in table.items() if key in request.prompt), None)

    if "Rubric: " in request.prompt:
        return Say(json.dumps({"reason": "", "passed": "Sorry." in request.prompt}))
    if "customer" in request.prompt and "two sentences" in request.prompt:
        return Say("Sorry.")
    if team := pick(TEAMS):
        return Say(json.dumps({"team": team, "urgent": False}))
    if "price of the ticket" in request.prompt:
        return Say("The note does not say.")
    return steps(pick(CALLS) or Say(pick(ANSWERS)), Say(" ".join(request.results)))(request)


def run_example(command):
    command += " --judge-model openai:m"
    if re.search("fix|repository.jsonl", command) and not os.path.exists("/usr/bin/python3"):
        missing("/usr/bin/python3")
    shutil.copytree(ROOT / "jobs", "jobs", ignore=shutil.ignore_patterns("project"))
    if "repository" in command:
        subprocess.run(["sh", "jobs/repository/make-project.sh"], check=True)
        command += " -m openai:m"
    return read_lines(cli(*shlex.split(command)).stdout.strip())


def test_every_example_has_a_command():
    named = {command.split()[1] for command in COMMANDS}
    assert named == {str(path.relative_to(ROOT)) for path in ROOT.glob("jobs/**/*.jsonl")}


@pytest.mark.parametrize("command", COMMANDS)
def test_an_able_model_passes(server, command):
    server.script = able_model
    assert set(column(run_example(command), "passed")) == {True}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_model_that_does_nothing_does_not(server, command):
    idle = Say('{"team": "billing", "urgent": true}')
    server.script = lambda request: able_model(request) if "Rubric: " in request.prompt else idle
    passed = [row["id"] for row in run_example(command) if row["passed"]]
    assert passed == (["001", "004"] if "tickets" in command else [])


def pipelines_model(request):
    prompt = request.prompt
    if "Rubric: " in prompt:
        return Say(json.dumps({"reason": "", "passed": "Why" not in prompt}))
    if "quiz questions" in prompt:
        return Say(json.dumps({"questions": [f"What of {prompt[-9:]}?", "Why?"]}))
    if "This patch" in prompt:
        verdict = Say("yes" if request.results == ["done"] and "+done" in prompt else "no")
        return steps(call("read_file", path="README.md"), verdict)(request)
    if "README.md" in prompt:
        return steps(call("write_file", path="README.md", content="done"), Say("ok"))(request)
    return Say(f"{len(prompt)} characters")


@pytest.mark.parametrize(
    ("name", "jobs", "passed"),
    [
        ("training", [2, 3], [True, False, True]),
        ("digest", [4, 2, 1], [None]),
        ("review", [1, 1], [True]),
    ],
)
def test_a_pipeline(server, name, jobs, passed):
    server.script = pipelines_model
    [command] = [command for command in LISTED if f"{name}.toml" in command]
    assert column(run_example(f"{command} -m openai:m"), "passed") == passed
    assert column(cli_json("summary", f"runs/{name}.latest")["stages"], "jobs") == jobs


@pytest.fixture
def tickets(server):
    """The example's rows, and a model that labels all but the first as they are labelled there."""
    Path("jobs").symlink_to(ROOT / "jobs")
    rows = list(openpyxl.load_workbook("jobs/spreadsheet/tickets.xlsx").active.values)
    teams = {text: team for *_, text, team in rows[1:]} | {rows[1][3]: "technical"}
    server.script = lambda r: Say(json.dumps({"team": teams[r.prompt.partition("Ticket: ")[2]]}))
    return rows, [(team, number > 0) for number, team in enumerate(teams.values())]


def test_a_spreadsheet_comes_back_labelled(tickets):
    cli("run", "jobs/spreadsheet/tickets.xlsx", "--out", "labels")
    cli("export", "labels", "--to", "labelled.xlsx")
    rows = list(openpyxl.load_workbook("labelled.xlsx").active.values)
    assert [row[:5] for row in rows] == tickets[0]
    assert [row[6:8] for row in rows] == [("data.team", "passed"), *tickets[1]]


def test_and_so_does_a_data_frame(tickets):
    section = (ROOT / "docs/reference/python.md").read_text().partition("## Data frames")[2]
    exec(re.search("```python\n(.*?)```", section, re.DOTALL)[1], names := {})
    rows = list(names["labelled"][["Ticket", "data.team", "passed"]].itertuples(index=False))
    assert rows == [(row[0], *got) for row, got in zip(tickets[0][1:], tickets[1], strict=True)]
