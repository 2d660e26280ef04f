"""Three stages: each row gives five, and those make a hundred groups."""

import json
import sys

from tests.benchmarks import alone, harness

_FILE = """
source = "rows.jsonl"
[stage.first]
template = "plain {{ name }}"
[stage.second]
each = "[1, 2, 3, 4, 5]"
unique = "first.output ~ item"
template = "plain {{ first.output[5:] }}-{{ item }}"
[stage.third]
group_by = "team"
template = "plain {% for row in rows %}{{ row.output[5:] }}{% endfor %}"
"""


def _write_rows(folder, count, first="r0"):
    with open(folder / "rows.jsonl", "w") as file:
        for n in range(count):
            row = {"id": n, "name": f"r{n}" if n else first, "team": n % (count // 100)}
            print(json.dumps(row), file=file)


def _spent(folder):
    return json.loads((folder / "out/run.json").read_text())["spent"]["tokens"] // 25


def _run(count, server, folder):
    (folder / "three.toml").write_text(_FILE)
    _write_rows(folder, count)
    command = harness.batchrun_command("three.toml", server.url, 64, "--no-stream", "--resume")
    cost = harness.measure(command, folder)
    if _spent(folder) != 6 * count + count // 100:
        sys.exit(f"the pipeline made {_spent(folder)} requests")
    return command, cost


def pipeline(repeats):
    """Run once, whatever *repeats*."""
    with harness.Server() as server, harness.scratch() as folder, harness.scratch() as other:
        plain = alone.run_plain(60_100, server, other)[1]
        command, first = _run(10_000, server, folder)
        print(f"pipeline\n  60,100 plain jobs {plain}")
        print(f"  three stages      {first}, {first.wall_s / plain.wall_s:.2f} x (target 1.2)")
        _write_rows(folder, 10_000, "edited")
        again = harness.measure(command, folder)
        print(
            f"  one row edited    {again}, {again.wall_s / first.wall_s:.2f} x (target 0.2), "
            f"{_spent(folder) - 60_100} requests",
            flush=True,
        )


def pipeline_growth(repeats):
    """Run once, whatever *repeats*."""
    costs = []
    for count in (10_000, 100_000):
        with harness.Server() as server, harness.scratch() as folder:
            costs.append(_run(count, server, folder)[1])
            print(f"  {count:7,} rows {costs[-1]}", flush=True)
    times, more_mb = costs[1].wall_s / costs[0].wall_s, costs[1].peak_mb - costs[0].peak_mb
    print(f"  {times:.1f} x the time (target 12), {more_mb:.0f} MB more (target 25)")
