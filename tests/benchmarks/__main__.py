"""python -m tests.benchmarks [NAME...]"""

import argparse
import compileall
import resource

from tests.benchmarks import (
    alone,
    endpoints,
    images,
    killing,
    page,
    pipelines,
    race,
    repos,
    reusing,
    tables,
    vendors,
)
from tests.benchmarks.harness import HERE

CASES = alone.sandbox, alone.pacing, endpoints.replicas, endpoints.waiting, alone.growth
ALONE = {
    case.__name__: case
    for case in (*CASES, alone.scoring, reusing.reuse, reusing.reuse_million, alone.million)
}
ALONE |= {case.__name__: case for case in (tables.tables, tables.tables_million, page.report)}
ALONE["repository"] = repos.repository
ALONE |= {"kills": killing.kills, "going_on": killing.going_on}
ALONE |= {case.__name__: case for case in (pipelines.pipeline, pipelines.pipeline_growth)}
ALONE |= {"image": images.image, "tasks": images.tasks}
ALONE |= {"limits": vendors.limits, "caching": vendors.caching}

parser = argparse.ArgumentParser(description="Time batchrun, alone and beside its peers.")
parser.add_argument("names", nargs="*", help=f"of: {', '.join([*race.RACES, *ALONE])}")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--with-inspect", action="store_true", help="in every race, which is slow")
options = parser.parse_args()

hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10_240) if hard > 0 else 10_240, hard))
for package in ("batchrun", "sandbox"):
    compileall.compile_dir(HERE.parents[1] / package, quiet=1)
for name in options.names or [*race.RACES, *ALONE]:
    if name in ALONE:
        ALONE[name](options.repeats)
    else:
        race.race(name, options.repeats, options.with_inspect)
