"""Each command of jobs/README.md, against a model that is scripted to do the task."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, cli, column, missing, read_lines
from tests.support.server import steps
from tests.support.wire import Say, call

COMMANDS = re.findall(r"^\| `batchrun (.*?)`", (ROOT / "jobs/README.md").read_text(), re.MULTILINE)
TEAMS = {row["text"]: row["team"] for row in read_lines(ROOT / "jobs/tickets/tickets.jsonl")}
ANSWERS = {"Kenya": "Nairobi", "French": "Bonjour"}
CALLS = {
    "note.txt": call("read_file", path="note.txt"),
    "secret.txt": call("read_file", path="../secret.txt"),
    "wc -w": call("bash", command="wc -w words.txt"),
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
    if "fix.jsonl" in command and not os.path.exists("/usr/bin/python3"):
        missing("/usr/bin/python3")
    Path("jobs").symlink_to(ROOT / "jobs")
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
