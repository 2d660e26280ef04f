"""--reuse: a second night, a year of nights, and a million earlier rows."""

import json
import os
import shutil

from tests.benchmarks import harness
from tests.benchmarks.harness import BATCHRUN


def _night(count, server, folder, *options):
    jobs = harness.write_jobs(folder, "plain", count)
    return harness.batchrun_command(jobs, server.url, 64, "--no-stream", *options)


def _new_bytes(folder, seen):
    """On disk, of the files that are not among those *seen*."""
    total = 0
    for parent, _, names in os.walk(folder):
        for info in (os.lstat(f"{parent}/{name}") for name in (".", *names)):
            total += info.st_blocks * 512 * (info.st_ino not in seen)
            seen.add(info.st_ino)
    return total


def _second_night(count, server, folder):
    first = harness.measure(_night(count, server, folder), folder)
    (folder / "nights").mkdir()
    (folder / "out").rename(folder / "nights/0")
    command = _night(count + count // 100, server, folder, "--reuse", "nights")
    second = harness.measure(command, folder)
    harness.check_work(folder / "out/results.jsonl", count + count // 100)
    totals = json.loads((folder / "out/run.json").read_text())["totals"]
    print(f"  {count:,} rows asked    {first}")
    print(
        f"  {totals['reused']:,} rows reused   {second}, {totals['ok'] - totals['reused']:,} asked"
    )
    # First, since a child's peak counts what this process held when it forked.
    idle = harness.measure([*command, "--resume"], folder)
    seen = set()
    before, new = (_new_bytes(folder / name, seen) for name in ("nights/0", "out"))
    share = second.wall_s / first.wall_s
    print(f"  {share:.2f} of the time (target 0.4), {new / before:.2f} of the disk (target 0.33)")
    print(f"  idle resume  {idle}, {idle.wall_s / first.wall_s:.2f} of the first (target 0.15)")
    shutil.rmtree(folder / "out")
    return command


def reuse(repeats):
    print("reuse (target: a year of nights does not slow the start)")
    with harness.Server() as server, harness.scratch() as folder:
        command = _second_night(20_000, server, folder)
        for nights in (1, 365):
            for number in range(1, nights):
                shutil.copytree(
                    folder / "nights/0",
                    folder / f"nights/{number}",
                    copy_function=os.link,
                    ignore=shutil.ignore_patterns("traces"),
                )
                (folder / f"nights/{number}/traces").symlink_to(folder / "nights/0/traces")
            check = [*BATCHRUN, "check", *command[len(BATCHRUN) + 1 :]]
            cost = harness.median(harness.measure(check, folder) for _ in range(repeats))
            print(f"  check, {nights:3} night(s) {cost}", flush=True)


def reuse_million(repeats):
    """Run once, whatever *repeats*: it takes many minutes, and 10 GB of disk."""
    print("reuse of a million rows (target: 150 MB)")
    with harness.Server() as server, harness.scratch() as folder:
        _second_night(1_000_000, server, folder)
