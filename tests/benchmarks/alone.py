"""batchrun by itself: growth, pacing, the sandbox, and reading a large run."""

import statistics
import subprocess
import sys
import time

from tests.benchmarks import harness
from tests.benchmarks.harness import BATCHRUN


def run_plain(count, server, folder):
    jobs = harness.write_jobs(folder, "plain", count)
    command = harness.batchrun_command(jobs, server.url, 64, "--no-stream")
    cost = harness.measure(command, folder)
    harness.check_work(folder / "out/results.jsonl", count)
    return command, cost


def growth(repeats):
    costs = {10_000: [], 100_000: []}
    with harness.Server() as server, harness.scratch() as top:
        for turn in range(repeats):
            for count, measured in costs.items():
                (folder := top / f"{count}-{turn}").mkdir()
                measured.append(run_plain(count, server, folder)[1])
        small, large = map(harness.median, costs.values())
        print(f"growth\n   10,000 jobs {small}\n  100,000 jobs {large}")
        more_mb = large.peak_mb - small.peak_mb
        times = large.wall_s / small.wall_s
        print(f"  {times:.1f} x the time (target 12), {more_mb:.0f} MB more (target 25)")
        print("reading 100,000 rows (targets: 5 s, 150 MB)")
        commands = {"summary": ["summary", "out"], "diff": ["diff", top / "100000-0/out", "out"]}
        for kind in ("csv", "parquet", "openai-batch"):
            commands[f"export {kind}"] = ["export", "out", "--format", kind, "--to", kind]
        for name, words in {**commands, "report": ["report", "out"]}.items():
            cost = harness.median(harness.measure(BATCHRUN + words, folder) for _ in range(repeats))
            print(f"  {name:20}{cost}", flush=True)
        print(f"  report takes {cost.wall_s / large.wall_s:.3f} of the run's time (target 0.06)")


def scoring(repeats):
    print("scoring again by text rules (targets: 3 x the CSV export, flat memory)")
    for count in (10_000, 100_000):
        with harness.Server() as server, harness.scratch() as folder:
            run_plain(count, server, folder)
            export = [*BATCHRUN, "export", "out", "--format", "csv", "--to", "csv"]
            usual = harness.median(harness.measure(export, folder) for _ in range(repeats))
            print(f"  {count:7,} rows, export        {usual}")
            # The digits of j0 to j99 are read as part of a name, so those miss as numbers.
            for rule, value in (
                ("number", "{{ id[1:] }}"),
                ("exact", "done {{ id }}"),
                ("regex", "j.*"),
            ):
                command = [
                    *BATCHRUN,
                    "score",
                    "out",
                    f"--expect-{rule}",
                    value,
                    "--fail-under",
                    0.98,
                ]
                cost = harness.median(harness.measure(command, folder) for _ in range(repeats))
                times = cost.wall_s / usual.wall_s
                print(f"  {count:7,} rows, expect_{rule:7}{cost}  {times:.1f} x", flush=True)


def million(repeats):
    """Run once, whatever *repeats*: it takes minutes, and 5 GB of disk."""
    with harness.Server() as server, harness.scratch() as folder:
        command, cost = run_plain(1_000_000, server, folder)
        print(f"a million jobs (target: 150 MB)\n  run    {cost}", flush=True)
        harness.write_jobs(folder, "plain", 1_001_000)
        cost = harness.measure([*command, "--resume"], folder)
        harness.check_work(folder / "out/results.jsonl", 1_001_000)
        print(f"  resume {cost}, with 1,000 new jobs", flush=True)


def pacing(repeats):
    print("pacing: 1,000 jobs at -c 100 against a server that takes 10 (targets: 80%, 500)")
    for retry_after in ([], [1]):
        shares, refusals = [], []
        for _ in range(repeats):
            with harness.Server(10, *retry_after) as server, harness.scratch() as folder:
                jobs = harness.write_jobs(folder, "paced", 1000)
                harness.measure(harness.batchrun_command(jobs, server.url, 100), folder)
                harness.check_work(folder / "out/results.jsonl", 1000)
                figures = server.figures()
            shares.append(figures["busy_s"] / figures["span_s"] / 10)
            refusals.append(figures["refused"])
        used, refused = statistics.median(shares), statistics.median(refusals)
        print(
            f"  Retry-After {retry_after}: {used:.0%} of capacity used, {refused} refusals",
            flush=True,
        )


def sandbox(repeats):
    # In a process of its own, since a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, "-m", __name__, str(30 * repeats)], check=True)


async def _time_commands(count):
    from batchrun_sandbox.choose import choose
    from batchrun_sandbox.command import Session
    from batchrun_sandbox.policy import Policy
    from batchrun_sandbox.workspace import Workspaces

    print("bash -c true (target: 20 ms)")
    policy = Policy(2**14, 2**31, 256, 2**28, 2**30)
    with harness.scratch() as folder:
        workspaces = Workspaces(str(folder), 2**28)
        for name in ("bare", "bwrap", "landlock"):
            backend = name != "bare" and await choose(name, policy, workspaces, "")
            workspace, times = workspaces.new(), []
            session = Session(backend, policy, workspace)
            for _ in range(count):
                began = time.perf_counter()
                if backend:
                    assert (await session.run("true", 9)).exit_code == 0
                else:
                    subprocess.run(["/bin/bash", "-c", "true"], check=True)
                times.append(time.perf_counter() - began)
            print(f"  {name:9}{statistics.median(times) * 1000:5.1f} ms", flush=True)
            if backend:
                await session.end()
                backend.close()
        workspaces.close()


if __name__ == "__main__":
    import uvloop

    uvloop.run(_time_commands(int(sys.argv[1])))
