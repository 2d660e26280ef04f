from collections.abc import Awaitable, Callable

import msgspec

from batchrun.core.clock import Clock
from batchrun.core.job import Job
from batchrun.core.messages import Model, Recorder
from batchrun.core.result import Outcome
from batchrun.environment.host import Host
from batchrun.environment.progress import Progress
from batchrun.environment.staging import Transfer
from batchrun_sandbox.workspace import Workspace


class AttemptContext(msgspec.Struct, frozen=True):
    """Where one attempt's tools and check work."""

    job: Job
    host: Host
    workspace: Workspace
    clock: Clock
    progress: Progress


# Makes one attempt, on this machine or another.
Engine = Callable[[Job, Model, Recorder, Transfer, Outcome, Progress], Awaitable[None]]
