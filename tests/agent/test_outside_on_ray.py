"""Run this with tests/isolated."""

import pytest

from tests.agent.test_outside import MANY, ask
from tests.cluster.test_ray import ON_RAY, nodes  # noqa: F401
from tests.support.helpers import cli, rows_of, write_jobs

pytestmark = pytest.mark.ray


def test_a_worker_has_the_gateway_and_the_proxy(server, other):
    commands = [ask(stream=True), MANY, f"curl -s {other.url}/models"]
    jobs = write_jobs([{"prompt": "go", "agent_command": command} for command in commands])
    flags = "--max-steps", 3, "--allow-host", f"127.0.0.1:{other.port}"
    cli("run", jobs, "-o", "out", *flags, *ON_RAY, expect=1)
    streamed, many, fetched = sorted(rows_of(), key=lambda row: row["index"])
    assert (streamed["steps"], streamed["output"][-14:]) == (1, "data: [DONE]\n\n")
    assert (many["reason"], len(server.requests)) == ("step_limit", 4)
    assert "m:latest" in fetched["output"]
