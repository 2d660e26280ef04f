import msgspec

from batchrun.core.clock import Clock
from batchrun.core.job import Job
from batchrun.workspace.host import Site
from batchrun_sandbox.workspace import Workspace


class Bench(msgspec.Struct, frozen=True):
    """Where one attempt's tools and check work."""

    job: Job
    site: Site
    workspace: Workspace
    clock: Clock
