import msgspec

from batchrun.core.clock import Clock
from batchrun.core.job import Job
from batchrun.workspace.host import Host
from batchrun_sandbox.workspace import Workspace


class AttemptContext(msgspec.Struct, frozen=True):
    """Where one attempt's tools and check work."""

    job: Job
    host: Host
    workspace: Workspace
    clock: Clock
