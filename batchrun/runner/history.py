"""A run's jobs as they were, made again from its folder."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import msgspec

from batchrun.core.errors import UsageError
from batchrun.core.job import Job
from batchrun.core.result import Result
from batchrun.jobfile.builder import JobBuilder
from batchrun.jobfile.reader import JobFile
from batchrun.runner.recheck import can_score
from batchrun.settings.declarations import Settings
from batchrun.settings.sources import Config
from batchrun.store.folder import JOBS
from batchrun.store.reader import StoredRun


@contextlib.contextmanager
def recalled(
    run: StoredRun, config: Config, own_tools: Collection[str]
) -> Iterator[JobFile | None]:
    """Only a job's keys show that it is as it was: its inputs may have changed, say."""
    everything = {"skip_invalid": True, "only": (), "shard": None, "limit": None}
    try:
        settings = msgspec.convert(run.manifest.settings | everything, Settings)
        builder = JobBuilder(msgspec.structs.replace(config, settings=settings), own_tools, {})
        jobs = JobFile(JOBS, builder, settings, config.tmpdir)
    except ValueError:
        yield None
        return
    with contextlib.closing(jobs):
        try:
            with (run.path / JOBS).open("rb") as file:
                jobs.read(file)
        except (UsageError, FileNotFoundError):
            yield None
        else:
            yield jobs


class FolderHistory(msgspec.Struct, frozen=True):
    run: StoredRun
    config: Config
    own_tools: Collection[str]
    check: Callable[[], None]

    def jobs(self) -> Iterator[Job]:
        with recalled(self.run, self.config, self.own_tools) as jobs:
            for job in jobs or ():
                self.check()
                yield job

    def can_score(self, job: Job, row: Result) -> bool:
        return can_score(self.run, job, row)
