"""What SIGKILL costs: a thousand kills at random moments, and going on late in a turn."""

import collections
import contextlib
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks import harness

KILLS, JOBS, AT_ONCE = 1000, 400, 8


def _has_open(process, folder):
    with contextlib.suppress(OSError):
        files = Path(f"/proc/{process.pid}/fd").iterdir()
        return any(file.readlink().is_relative_to(folder) for file in files)


def _was_killed(command, folder, after_s):
    """The clock starts once it holds its run folder, since a kill among imports shows nothing."""
    with subprocess.Popen(list(map(str, command)), cwd=folder, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not _has_open(process, folder / "out"):
            time.sleep(0.002)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(after_s)
        process.kill()
        said = process.stderr.read().decode()
    if process.returncode > 0:
        sys.exit(f"{command} failed:\n{said}")
    return process.returncode != 0


def _finished(results):
    whole_lines = results.read_bytes().split(b"\n")[:-1] if results.exists() else []
    ids = [row["id"] for row in map(json.loads, whole_lines) if row["status"] == "ok"]
    if len(ids) != len(set(ids)):
        sys.exit(f"{results} has two rows of one job")
    return set(ids)


def _run_to_its_end(chance):
    kills, finished = 0, set()
    with harness.Server() as server, harness.scratch() as folder:
        jobs = harness.write_jobs(folder, "counted", JOBS)
        command = harness.batchrun_command(jobs, server.url, AT_ONCE, "--resume", "--quiet")
        asked, is_on = collections.Counter(), True
        while is_on:
            is_on = _was_killed(command, folder, chance.uniform(0, 0.6))
            kills += is_on
            before, asked = asked, collections.Counter(server.figures()["asked"])
            if again := finished & set(asked - before):
                sys.exit(f"jobs that had a row were asked again: {again}")
            finished |= _finished(folder / "out/results.jsonl")
        harness.check_work(folder / "out/results.jsonl", JOBS)
    return collections.Counter(runs=1, kills=kills, repeats=asked.total() - JOBS)


def kills(repeats):
    """Run once, whatever *repeats*."""
    chance, total = random.Random(0), collections.Counter()
    while total["kills"] < KILLS:
        total += _run_to_its_end(chance)
    print(
        f"{total['kills']} kills of {total['runs']} runs: every job has its one right row, and "
        "none was asked again once it had one. A kill repeated "
        f"{total['repeats'] / total['kills']:.1f} requests, with {AT_ONCE} at once"
    )


def going_on(repeats):
    print("one more step, after so many (target: 1 s more at 500 than at 1, and linear)")
    for count in (1, 500, 2000):
        with harness.Server() as server, harness.scratch() as folder:
            jobs = harness.write_jobs(folder, "long", 1)
            command = harness.batchrun_command(jobs, server.url, 1, "--resume", "--max-tool-calls")
            costs = [
                harness.measure(
                    [*command, 10_000, "--max-steps", count + more], folder, exit_code=1
                )
                for more in range(repeats + 1)
            ]
            row = json.loads((folder / "out/results.jsonl").read_text())
            if row["input_tokens"] != 20 * (count + repeats):
                sys.exit(f"a step was paid for twice: {row}")
            print(f"  {count:5,} {harness.median(costs[1:])}", flush=True)
