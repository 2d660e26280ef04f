"""batchrun beside what people would use instead."""

from tests.benchmarks import harness
from tests.benchmarks.harness import HERE, peer_python

# name: kind of job, jobs, concurrency, and the most of each peer's time that batchrun may take
RACES = {
    "plain": ("plain", 5000, 64, {"lm-deluge": 1.0, "sdk": 0.55}),
    "files": ("files", 2000, 64, {"sdk": 0.55}),
    "shell": ("shell", 500, 64, {"sdk": 1.1, "inspect": 0.2}),
    "shells": ("shells", 100, 64, {"sdk": 0.7}),
    "wide": ("wide", 4000, 1000, {"lm-deluge": 1.0}),
    "one": ("plain", 1, 1, {"lm-deluge": 1.0}),
}
OURS = {
    "batchrun": ["--no-stream"],
    "batchrun streamed": [],
    "batchrun landlock": ["--no-stream", "--sandbox", "landlock"],
}


def contenders(kind, targets, with_inspect):
    names = ["floor", "batchrun", "batchrun streamed", "sdk"]
    names += ["batchrun landlock"] if kind in ("shell", "shells") else []
    names += ["lm-deluge"] if kind in ("plain", "wide") else []
    return names + ["inspect"] * (with_inspect or "inspect" in targets)


def command(name, jobs, url, concurrency):
    if name in OURS:
        return harness.batchrun_command(jobs, url, concurrency, *OURS[name])
    scripts = HERE / "contenders"
    arguments = [jobs, "results.jsonl", url, concurrency]
    if name in ("floor", "sdk"):
        return [peer_python("sdk"), scripts / "script.py", name, *arguments]
    return [peer_python(name), scripts / f"with_{name.removeprefix('lm-')}.py", *arguments]


def race(name, repeats, with_inspect):
    kind, count, concurrency, targets = RACES[name]
    costs = {contender: [] for contender in contenders(kind, targets, with_inspect)}
    busiest = 0
    with harness.Server() as server, harness.scratch() as top:
        jobs = harness.write_jobs(top, kind, count)
        for turn in range(repeats):
            for contender, measured in costs.items():
                (folder := top / f"{contender} {turn}").mkdir()
                before = server.figures()["cpu_s"]
                measured.append(
                    harness.measure(command(contender, jobs, server.url, concurrency), folder)
                )
                busiest = max(busiest, (server.figures()["cpu_s"] - before) / measured[-1].wall_s)
                harness.check_work(
                    folder / ("out" if contender in OURS else "") / "results.jsonl", count
                )
    print(f"{name}: {count} jobs, {concurrency} at once; the server was at most {busiest:.0%} busy")
    medians = {contender: harness.median(measured) for contender, measured in costs.items()}
    for contender, cost in medians.items():
        walls = sorted(each.wall_s for each in costs[contender])
        line = f"  {contender:18}{cost}  ({walls[0]:.2f} to {walls[-1]:.2f})"
        if contender in targets:
            share = medians["batchrun"].wall_s / cost.wall_s
            verdict = "met" if share <= targets[contender] else "MISSED"
            line += f"  batchrun takes {share:.2f} of it; target {targets[contender]}: {verdict}"
        print(line, flush=True)
