"""More than one server in a run: replicas, and an endpoint whose jobs all have to wait."""

import json
import statistics
import sys

from tests.benchmarks import harness
from tests.benchmarks.harness import BATCHRUN, Server

_JOBS = 1000


def _command(folder, **urls):
    """For the jobs in *folder*, with the first of these endpoints as the run's own."""
    rows = (f"[endpoints.{name}]\nbase_url = {json.dumps(url)}\n" for name, url in urls.items())
    (folder / "endpoints.toml").write_text("".join(rows))
    options = ["--config", "endpoints.toml", "-m", f"{next(iter(urls))}:m", "-o", "out"]
    return [*BATCHRUN, "run", "jobs.jsonl", *options]


def _time_replicas(count, *when_full):
    with Server(10, *when_full) as a, Server(10, *when_full) as b, harness.scratch() as folder:
        harness.write_jobs(folder, "paced", _JOBS)
        cost = harness.measure(_command(folder, lab=[a.url, b.url][:count]), folder)
        harness.check_work(folder / "out/results.jsonl", _JOBS)
    return cost.wall_s


def replicas(repeats):
    print(f"replicas: {_JOBS:,} jobs on servers that each take 10 at once (target: 1.8 times)")
    for name, when_full in (("queue", ["queue"]), ("refuse", [])):
        turns = [[_time_replicas(count, *when_full) for count in (1, 2)] for _ in range(repeats)]
        one, two = map(statistics.median, zip(*turns, strict=True))
        figures = f"one {one:.1f} s, two {two:.1f} s, {one / two:.2f} times"
        verdict = "met" if one / two >= 1.8 else "MISSED"
        print(f"  they {name} the rest: {figures}: {verdict}", flush=True)


def _run_behind(count):
    """Run jobs that stand in their file behind *count* for a server that only ever says to wait."""
    with Server() as free, Server(0, 60) as paused, harness.scratch() as folder:
        jobs, results = harness.write_jobs(folder, "plain", _JOBS), folder / "out/results.jsonl"
        last = jobs.read_text()
        with open(jobs, "w") as file:
            for number in range(count):
                job = {"id": f"w{number}", "prompt": "plain w", "model": "paused:m", "tools": []}
                print(json.dumps(job), file=file)
            file.write(last)
        cost = harness.measure(
            _command(folder, free=free.url, paused=paused.url),
            folder,
            until=lambda: results.exists() and results.read_bytes().count(b"\n") >= _JOBS,
        )
        harness.check_work(results, _JOBS)
        if not paused.figures()["refused"]:
            sys.exit("The paused server was never asked.")
    return cost


def waiting(repeats):
    print(f"waiting: {_JOBS:,} jobs behind those of a paused endpoint")
    peaks_mb = []
    for count in (10_000, 100_000):
        cost = harness.median(_run_behind(count) for _ in range(repeats))
        peaks_mb.append(cost.peak_mb)
        print(f"  {count:7,} wait {cost}", flush=True)
    more_mb = peaks_mb[1] - peaks_mb[0]
    print(f"  {more_mb:.0f} MB more; target 25: {'met' if more_mb <= 25 else 'MISSED'}")
