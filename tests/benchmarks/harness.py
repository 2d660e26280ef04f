"""Measuring whole processes against the benchmark server."""

import contextlib
import http.client
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
PEERS = HERE.parents[1] / ".venv-peers"
BATCHRUN = [sys.executable, "-m", "batchrun"]
_PACKAGES = {
    "sdk": ["openai[aiohttp]"],
    "lm-deluge": ["lm-deluge"],
    "inspect": ["inspect-ai", "openai"],
}
_TOOLS = {"files": ["write_file", "read_file"], "shell": ["bash"], "shells": ["bash"]}
_TOOLS["long"] = ["write_file"]


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float

    def __str__(self):
        return f"{self.wall_s:7.2f} s wall {self.cpu_s:7.2f} s CPU {self.peak_mb:5.0f} MB"


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def peer_python(name):
    """A peer's own environment. pip compiles its bytecode."""
    python = PEERS / name / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *_PACKAGES[name]], check=True)
    return python


def measure(command, folder, until=None, exit_code=0):
    """With *until*, the command is killed once that holds, and must not end before."""
    environ = {"PATH": os.environ["PATH"], "HOME": str(folder), "OPENAI_API_KEY": "none"}
    os.sync()  # or one contender would pay for the files of the one before
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=environ, stdout=log, stderr=log
        )
        is_due = until and _kill_when(until, process)
        _, status, used = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
        process.returncode = status
        if status != (signal.SIGKILL if until else exit_code << 8) or (until and not is_due):
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:].decode()}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(wall_s, used.ru_utime + used.ru_stime, used.ru_maxrss * unit / 1e6)


def _kill_when(condition, process, most_s=120):
    deadline = time.monotonic() + most_s
    while not (is_due := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    os.kill(process.pid, signal.SIGKILL)  # process.kill() might reap it, and lose its figures
    return is_due


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def write_jobs(folder, kind, count):
    with open(folder / "jobs.jsonl", "w") as file:
        for number in range(count):
            job = {"id": f"j{number}", "prompt": f"{kind} j{number}", "tools": _TOOLS.get(kind, [])}
            print(json.dumps(job), file=file)
    return folder / "jobs.jsonl"


def check_work(results, count):
    """Exit unless every job has its one right answer."""
    seen = bytearray(count)
    with open(results) as file:
        for row in map(json.loads, file):
            seen[int(row["id"][1:])] += row["output"] == f"done {row['id']}"
    if seen.count(1) != count:
        sys.exit(f"{results}: only {seen.count(1)} of {count} jobs have their one right answer")


def batchrun_command(jobs, url, concurrency, *options):
    return [
        *BATCHRUN,
        "run",
        jobs,
        "-m",
        "openai:m",
        "--base-url",
        url,
        "-c",
        concurrency,
        "-o",
        "out",
        *options,
    ]


class Server:
    def __init__(self, *arguments):
        command = [sys.executable, HERE / "server.py", *map(str, arguments)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{self._port}/v1"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def figures(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/")
            return json.load(connection.getresponse())
