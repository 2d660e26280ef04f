import re
import shlex

import pytest

from batchrun.cli import COMMANDS
from batchrun.settings.declarations import OPTIONS, flag
from tests.support.helpers import cli, write_jobs
from tests.support.server import Raw
from tests.support.wire import Say


def test_the_short_help_fits_a_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    short, whole = (cli("run", how).stdout for how in ("-h", "--help"))
    assert (len(short.splitlines()) <= 50, max(map(len, short.splitlines())) <= 80) == (True, True)
    assert set(re.findall(r"--[a-z-]+", short)) <= {"--help", *map(flag, OPTIONS)}
    assert [name for name in OPTIONS if not re.search(rf"{flag(name)}\b", whole)] == []
    assert ("--no-stream" in whole, "\nScoring:\n" in whole) == (True, True)


@pytest.mark.parametrize("command", COMMANDS)
def test_values_are_named_for_what_they_are(command):
    text = cli(command, "--help").stdout
    assert not re.search(r"<(bool|str|int|path)>|\bNone\b", text)
    assert "Flags:" in text


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ([], "summary"),
        (["--expect", "no"], "report"),
        (["--vary", "seed=1", "--vary", "seed=2"], "compare"),
        (["--template", "{{ prompt }}"], "export"),
    ],
)
def test_a_run_ends_with_a_command_that_works(server, flags, command):
    last = cli("run", write_jobs(["a"]), "-o", "my run", *flags).stderr.splitlines()[-1]
    words = shlex.split(last.removeprefix("Next: "))
    assert words[1:3] == [command, "my run"]
    cli(*words[1:])


def test_each_help_begins_with_an_example_that_works(server):
    server.script = lambda request: Say("Nairobi")
    server.listing = Raw(body={"models": [{"name": "qwen3:0.6b"}]})
    jobs = write_jobs([{"prompt": "a"}, {"prompt": "b"}])
    for name in ("monday", "tuesday"):
        cli("run", jobs, "-o", f"runs/{name}")
    for shard in "01":
        cli("run", jobs, "-o", f"shards/{shard}", "--shard", f"{shard}/2")
    for command in COMMANDS:
        title, example, *_ = cli(command, "--help").stdout.splitlines()
        assert (title, example.split()[:2]) == ("Example:", ["batchrun", command])
        if command == "review":
            cli("export", "out", "--table", "--sample", 1, "--to", "sample.csv")
        if command not in ("shell", "apply"):  # which need a terminal, and a repository
            cli(*shlex.split(example)[1:])


def test_the_commands_are_grouped_by_purpose():
    groups = re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", cli("--help").stdout, re.MULTILINE)
    names = {title: re.findall(r"^  (\w+)", text, re.MULTILINE) for title, text in groups[1:]}
    assert names["Run jobs"] == ["run", "check", "resume"]
    assert sorted(name for each in names.values() for name in each) == sorted(COMMANDS)
