"""`with_inspect.py JOBS RESULTS URL CONCURRENCY`, with Inspect's unconfined local sandbox."""

import json
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, tool
from inspect_ai.util import sandbox

JOBS, RESULTS, URL, CONCURRENCY = sys.argv[1:]


@tool
def write_file():
    async def execute(path: str, content: str):
        """Write a file.

        Args:
            path: its name
            content: its text
        """
        await sandbox().write_file(path, content)
        return "written"

    return execute


@tool
def read_file():
    async def execute(path: str):
        """Read a file.

        Args:
            path: its name
        """
        return await sandbox().read_file(path)

    return execute


jobs = [json.loads(line) for line in Path(JOBS).read_text().splitlines()]
known = {"write_file": write_file, "read_file": read_file, "bash": bash}
tools = [known[name]() for name in jobs[0]["tools"]]
task = Task(
    dataset=[Sample(id=job["id"], input=job["prompt"]) for job in jobs],
    solver=[use_tools(tools), generate()],
    sandbox="local" if tools else None,
)
(log,) = eval(
    task,
    model="openai-api/openai/m",
    model_base_url=URL,
    model_args={"stream": False},
    max_connections=int(CONCURRENCY),
    display="none",
)
with open(RESULTS, "w") as results:
    for sample in log.samples:
        print(json.dumps({"id": sample.id, "output": sample.output.completion}), file=results)
