"""Jobs on a large repository, beside copying it once for each."""

import json
import shutil

from tests.benchmarks import harness
from tests.support.repos import git, make_repo

FILES, JOBS = 20_000, 50


def repository(repeats):
    print(f"{JOBS} jobs on {FILES:,} files, patches included (target: 0.25 of {JOBS} cp -a)")
    with harness.Server() as server, harness.scratch() as folder:
        files = {f"d{n // 100}/f{n}.py": f"value = {n}\n" * 50 for n in range(FILES)}
        (repo := folder / "repo").mkdir()
        git(repo, "init", "-q")
        git(repo, "config", "gc.auto", "0")
        make_repo(repo, files | {".gitignore": "*.log\n"})
        git(repo, "gc", "-q")
        with open(folder / "jobs.jsonl", "w") as file:
            for name in (f"j{number}" for number in range(JOBS)):
                print(json.dumps({"id": name, "prompt": f"edit {name}"}), file=file)
        options = "--from-repo", "repo", "--tools", "bash", "--cache-dir", "cache"
        command = harness.batchrun_command("jobs.jsonl", server.url, 32, *options)
        costs = {"first run": [], "cached": []}
        for _ in range(repeats):
            for measured in costs.values():
                measured.append(harness.measure(command, folder))
                harness.check_work(folder / "out/results.jsonl", JOBS)
                for patch in (f"out/artifacts/j{number}/changes.patch" for number in range(JOBS)):
                    assert len(git(repo, "apply", "--numstat", folder / patch).splitlines()) == 2
                shutil.rmtree(folder / "out")
            shutil.rmtree(folder / "cache")
        # Each copy takes as long as the next, and fifty would need 5 GB.
        copies = [harness.measure(["cp", "-a", "repo", f"copy{n}"], folder) for n in range(3)]
        copying_s = JOBS * harness.median(copies).wall_s
        print(f"  {JOBS} x cp -a {copying_s:6.2f} s wall")
        for name, measured in costs.items():
            cost = harness.median(measured)
            print(f"  {name:10}{cost}  {cost.wall_s / copying_s:.2f} of that", flush=True)
