"""Run this with tests/isolated."""

from pathlib import Path

import pytest

from tests.cluster.test_ray import ON_RAY, nodes  # noqa: F401
from tests.support.helpers import cli, column, rows_of, write_jobs
from tests.support.repos import patched

pytestmark = pytest.mark.ray


def test_workers_get_the_repository_and_send_back_the_patch(repo, server):
    Path("want").write_text("VALUE = 2\n")
    job = {
        "prompt": "cp made src/calc.py; ln -s made link",
        "tools": "bash",
        "from_repo": "repo",
        "setup_command": "echo VALUE = 2 > made",
        "outputs": ["made", "link"],
        "check_from": "src",
        "check_inputs": "want",
    }
    jobs = write_jobs([job] * 4)
    for check in ("cmp want src/calc.py", "cmp src/calc.py want && test ! -e link"):
        cli("run", jobs, "-o", "out", "--resume", "--check", check, *ON_RAY)
        assert (column(rows_of(), "passed"), len(server.requests)) == ([True] * 4, 8)
    assert rows_of()[3]["artifacts"] == [
        f"artifacts/4/{n}" for n in ("changes.patch", "link", "made")
    ]
    assert patched(repo, "4")["src/calc.py"][1] == b"VALUE = 2\n"
    broken = write_jobs([job | {"setup_command": "false"}])
    assert "The set-up gave exit 1" in cli("check", broken, *ON_RAY, expect=2).stderr
