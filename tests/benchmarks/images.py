"""Jobs on a cached image, beside the same jobs without one."""

import shutil

from tests.benchmarks import harness
from tests.support.images import Store, layer, system

FILES, JOBS = 5000, 300


def image(repeats):
    print(f"{JOBS} jobs of one command, on an image of {FILES:,} files (target: 1.5 of the CPU)")
    with harness.Server() as server, harness.scratch() as folder:
        files = {f"usr/share/d{n // 100}/f{n}": "text\n" for n in range(FILES)}
        (store := Store()).image(system(), layer(files), packer="gzip")
        store.layout(folder / "layout")
        jobs = harness.write_jobs(folder, "shell", JOBS)
        plain = harness.batchrun_command(jobs, server.url, 32, "--cache-dir", "cache")
        commands = {"no image": plain, "image": [*plain, "--from-image", "oci:layout:v1"]}

        def measure(command):
            cost = harness.measure(command, folder)
            harness.check_work(folder / "out/results.jsonl", JOBS)
            shutil.rmtree(folder / "out")
            return cost

        print(f"  {'first run':10}{measure(commands['image'])}")
        rounds = [list(map(measure, commands.values())) for _ in range(repeats)]
        costs = list(map(harness.median, zip(*rounds, strict=True)))
        for name, cost in zip(commands, costs, strict=True):
            print(f"  {name:10}{cost}  {cost.cpu_s / costs[0].cpu_s:.2f}", flush=True)
