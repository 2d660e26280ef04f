"""Jobs on a cached image, beside the same jobs without one."""

import json
import shutil
import sys

from tests.benchmarks import harness
from tests.support.images import Store, layer, link, system

FILES, JOBS = 5000, 300
TASK = {
    "task.toml": "",
    "instruction.md": "Copy given to answer.",
    "environment/Dockerfile": "FROM base\nWORKDIR /app\nRUN echo NUMBER > given",
    "solution/solve.sh": "#!/bin/bash\ncat given > answer",
    "tests/test.sh": "#!/bin/bash\necho $(($(<answer) == NUMBER)) > /logs/verifier/reward.txt",
}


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


def tasks(repeats):
    print("100 tasks under the oracle, beside 100 jobs of one command on their base (target: 2)")
    with harness.Server() as server, harness.scratch() as folder:
        files = {f"usr/share/d{n // 100}/f{n}": "text\n" for n in range(FILES)}
        (store := Store()).image(system(), layer(files | {"bin/sh": link("bash")}))
        store.layout(folder / "layout")
        for number in range(100):
            for name, text in TASK.items():
                (path := folder / f"tasks/{number}" / name).parent.mkdir(
                    parents=True, exist_ok=True
                )
                path.write_text(text.replace("NUMBER", str(number)))
        jobs = harness.write_jobs(folder, "shell", 100)
        plain = harness.batchrun_command(jobs, server.url, 32, "--cache-dir", "cache")
        oracle = ["tasks" if word == jobs else word for word in plain]
        commands = {
            "jobs": [*plain, "--from-image", "oci:layout:v1"],
            "tasks": [*oracle, "--agent", "oracle", "--image-map", "base=oci:layout:v1"],
        }

        def measure(command):
            cost = harness.measure(command, folder)
            rows = list(map(json.loads, (folder / "out/results.jsonl").read_text().splitlines()))
            if len(rows) != 100 or any(row["reason"] or row["passed"] is False for row in rows):
                sys.exit("some jobs did not pass")
            shutil.rmtree(folder / "out")
            return cost

        print(f"  {'building':10}{measure(commands['tasks'])}")
        print(f"  {len(list((folder / 'cache').rglob('f0')))} copy of the base is stored")
        rounds = [list(map(measure, commands.values())) for _ in range(repeats)]
        costs = list(map(harness.median, zip(*rounds, strict=True)))
        for name, cost in zip(commands, costs, strict=True):
            print(f"  {name:10}{cost}  {cost.wall_s / costs[0].wall_s:.2f}", flush=True)
