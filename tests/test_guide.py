"""The guide and the README, run from top to bottom against the scripted model that they show.

A block under a file's name in bold is saved as that file. In a `console` block each command is run,
and must print what follows it, where `...` stands for any lines. With REWRITE_GUIDE=1, output that
differs is written into the page instead.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, cli, missing
from tests.support.images import link, tiny
from tests.support.server import Raw, steps
from tests.support.wire import Say, call

BLOCK = re.compile(r"^(?:\*\*`(.*)`\*\*\n\n)?```(\w+)\n((?s:.*?))^```", re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
VARYING = re.compile(
    r"\d{4}-?\d\d-?\d\d(?:[T ][\d:.]+Z?)?|\b[\d.]+ ?(?:m?s|MiB)\b|\b[0-9a-f]{7,}\b"
)
NEEDS = {"benchmarks.md": ["bwrap"]}
NEEDS |= {page: ["git", "/usr/bin/python3"] for page in ("repositories.md", "README.md")}
TEAMS = {"billing": "charge|invoice|refund", "shipping": "parcel|deliver", "technical": ""}
ANSWERS = {
    "capital of Kenya": "The capital of Kenya is Nairobi.",
    "French": "Bonjour.",
    "Sum up": "The bridge reopened in May.",
    "Write a reply": "I am sorry about this. We are looking into it now.",
    "briefing": "Two problems stand out, and both have a known cause.",
}
CALLS = {
    "note.txt": call("read_file", path="note.txt"),
    "primes": call("bash", command="printf '%s\\n' 2 3 5 7 11 > primes.txt"),
    "two dashes": call("edit_file", path="slugs.py", old='split(" ")', new="split()"),
    "slug()": call("edit_file", path="src/slugs.py", old='split(" ")', new="split()"),
    "Make the tests": call("write_file", path="test_slugs.py", content=""),
    "answer.txt": call("bash", command="echo 42 > answer.txt"),
}


def answer(request):
    prompt = request.prompt

    def pick(table):
        return next((value for key, value in table.items() if key in prompt), None)

    if "Rubric: " in prompt:
        return Say(json.dumps({"reason": "It apologises, and names no date.", "passed": True}))
    if "Which team" in prompt:
        ticket = prompt.rpartition("icket: ")[2]
        return Say(json.dumps({"team": next(t for t in TEAMS if re.search(TEAMS[t], ticket))}))
    if "List each problem" in prompt:
        found = re.findall(r"(\w+): (.*)", prompt.partition("\n")[2])
        return Say(json.dumps({"problems": [{"area": a, "what": what} for a, what in found]}))
    if found := re.search(r"(\d+) times (\d+)", prompt):
        a, b = map(int, found.groups())
        return Say(f"The answer is {a * b + 10 * (request.body['model'] == 'small' and a > 50)}.")
    if action := pick(CALLS):
        said = "".join(request.results) if "note.txt" in prompt else "Done."
        return steps(action, Say(said))(request)
    return Say(pick(ANSWERS))


def model(request):
    if "pasted log" in request.prompt:
        return Raw(
            400, {"error": {"message": "This model's maximum context length is 8192 tokens."}}
        )
    reply = answer(request)
    reply.tokens = len(json.dumps(request.messages)) // 4, 1 + len(reply.text) // 4
    return reply


def matches(shown, printed):
    def steady(text):
        return [" ".join(VARYING.sub("#", line).split()) for line in text.splitlines()]

    pattern = "".join(
        "(.*\n)*" if line == "..." else re.escape(line) + "\n" for line in steady(shown)
    )
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in steady(printed)))


def output_of(command):
    if command.startswith("batchrun") and "||" not in command:  # much quicker than a new process
        done = cli(*shlex.split(command.replace("\\\n", ""))[1:])
    else:
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0, command + done.stderr
    printed = (done.stderr + done.stdout).replace(str(Path.cwd()), "~/demo").replace("\ufeff", "")
    return re.sub(r"127.0.0.1:\d+", "127.0.0.1:8080", printed)


def run_command(found):
    command, shown = found.groups()
    printed = output_of(command)
    if os.environ.get("REWRITE_GUIDE") and not matches(shown, printed):
        return f"$ {command}{printed}"
    assert matches(shown, printed), command + printed
    return found[0]


def run_block(found):
    title, language, text = found.groups()
    if title:
        Path(title).parent.mkdir(parents=True, exist_ok=True)
        Path(title).write_text(text)
    return f"```console\n{COMMAND.sub(run_command, text)}```" if language == "console" else found[0]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_a_page_does_what_it_shows(page, server, monkeypatch):
    for program in NEEDS.get(page.name, ()):
        if not shutil.which(program):
            missing(program)
    if page.name == "README.md":
        shutil.copytree(ROOT / "jobs", "jobs", ignore=shutil.ignore_patterns("project"))
    if page.name == "benchmarks.md":
        monkeypatch.setenv("BATCHRUN_IMAGE_MAP", f"ubuntu={tiny({'bin/sh': link('bash')})}")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("BATCHRUN_MODEL", "openai:demo")
    monkeypatch.setenv("BATCHRUN_PRICE", "1,4")
    for who in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{who}_NAME", "demo")
        monkeypatch.setenv(f"GIT_{who}_EMAIL", "")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    server.script, server.listing = model, Raw(body={"data": [{"id": "demo"}]})
    text = page.read_text(encoding="utf-8")
    if (ran := BLOCK.sub(run_block, text)) != text:
        page.write_text(ran, encoding="utf-8")
    assert server.requests
