import pytest

from tests.support.helpers import cli, write_jobs
from tests.support.server import Raw
from tests.support.wire import Say


@pytest.mark.parametrize(
    ("prompt", "flags", "code", "command"),
    [
        ("refused", [], 1, "report"),
        ("a", ["--expect", "no", "--fail-under", 0.5], 1, "report"),
        ("a", ["--expect", "no"], 0, "compare"),
        ("a", ["--limit", 1], 0, "summary"),
    ],
)
def test_after_a_matrix_causes_come_before_comparing(server, prompt, flags, code, command):
    server.script = lambda r: Raw(400) if r.prompt == "refused" else Say("yes")
    matrix = ("--vary", "seed=1", "--vary", "seed=2", *flags)
    done = cli("run", write_jobs(["fine", prompt]), "-o", "out", *matrix, expect=code)
    assert done.stderr.endswith(f" {command} out\n")


def test_the_closing_line_counts_the_undecided(server):
    jobs = write_jobs([{"prompt": "p", "check": "no-such-program"}, {"prompt": "p", "expect": "p"}])
    server.script = lambda request: Say("p")
    assert "1 ok, 1 failed, 1 of 2 passed, 1 undecided, " in cli("run", jobs, expect=1).stderr


def test_help_gives_each_commands_first_sentence_whole():
    commands = cli("-h").stdout.partition("Commands:")[2]
    assert "summary" in commands and "..." not in commands
