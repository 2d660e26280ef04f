from pathlib import Path

import pytest

from tests.support.helpers import cli, rows_of, write_jobs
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


@pytest.mark.parametrize(
    ("prompts", "flags", "code", "said"),
    [
        ("yes ?", "", 1, "1 ok, 1 failed, 1 of 1 passed, 1 undecided (as misses, 50.0% passed)"),
        ("yes ?", "--max-failed 1 --fail-under 0.5", 0, "1 of 1 passed, 1 undecided (as "),
        ("yes ?", "--max-failed 1 --fail-under 0.9", 1, "depends on 1 undecided job."),
        ("?", "--max-failed 1 --fail-under 0.1", 1, "depends on 1 undecided job."),
        ("yes no ?", "--max-failed 1 --fail-under 0.9", 1, "50.0% of the checked jobs passed"),
    ],
)
def test_undecided_jobs_are_in_no_rate_and_never_earn_exit_0(server, prompts, flags, code, said):
    server.script = lambda request: Say(request.prompt)
    Path("rule.py").write_text(
        "import batchrun\n@batchrun.scorer\n"
        "def is_yes(answer, row):\n    return dict(yes=True, no=False)[answer]\n"
    )
    given = ("-o", "out", "--scorers-from", "rule.py", *flags.split())
    assert said in cli("run", write_jobs(prompts.split()), *given, expect=code).stderr
    assert (rows_of()[-1]["reason"], rows_of()[-1]["passed"]) == ("check_error", None)


def test_help_gives_each_commands_first_sentence_whole():
    commands = cli("-h").stdout.partition("Run jobs:")[2]
    assert "summary" in commands and "..." not in commands
