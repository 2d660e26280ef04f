"""A run's jobs as they were, made again from its folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from batchrun import keys
from batchrun.core.errors import UsageError
from batchrun.core.job import BUILTIN_TOOLS, Job
from batchrun.core.messages import Json
from batchrun.environment.staging import listed
from batchrun.inputs.builder import JobBuilder
from batchrun.inputs.reader import JobFile
from batchrun.settings.declarations import Settings
from batchrun.settings.sources import Config
from batchrun.store import format1
from batchrun.store.folder import JOBS
from batchrun.store.manifest import FORMAT
from batchrun.store.reader import StoredRun
from batchrun.store.records import Record

_GRANTS = ("allow_host", "allow_network", "setup_network", "image_map", "cache_dir")
START_FIELDS = ("from_image", "from_repo", "files", "inputs", "setup_command")


@contextlib.contextmanager
def recalled(run: StoredRun, config: Config) -> Iterator[JobFile | None]:
    """Only a job's keys show that it is as it was: its inputs may have changed, say."""
    # A run folder grants no registry.
    changes = {name: getattr(config.settings, name) for name in _GRANTS} | {"skip_invalid": True}
    base = Path(run.manifest.jobs_folder or config.base)
    try:
        settings = msgspec.convert(run.manifest.settings | changes, Settings)
        config = replace(
            config,
            settings=settings,
            base=base if base.is_dir() else config.base,
            earlier=run.earlier,
            commits_of=run.path,
        )
        jobs = JobFile(JOBS, JobBuilder(config, tools_of(run), {}), settings, config.tmpdir)
    except ValueError:
        yield None
        return
    with contextlib.closing(jobs):
        try:
            with (run.path / JOBS).open("rb") as file:
                jobs.read(file, is_copy=True)
        except (UsageError, FileNotFoundError):
            yield None
        else:
            yield jobs


def tools_of(run: StoredRun) -> list[str]:
    names = run.manifest.tools if run.manifest.format == FORMAT else format1.tools_of(run)
    return [name for name in names if name not in BUILTIN_TOOLS]


def as_it_was(row: Record, events: list[Json], jobs: JobFile | None) -> Job | None:
    """The job that asked for the row's answer, if that can still be made."""
    if not jobs or row.index >= jobs.count:
        return None
    old, asked = jobs.at(row.index), events[0] if events else {}
    start = old.environment  # a branch or a tag may have moved since
    if start.from_repo and "commit" in asked:
        start = replace(
            start, from_repo=start.from_repo.removesuffix(start.commit) + asked["commit"]
        )
    if start.from_image and "image" in asked:
        place = start.from_image.removesuffix(start.image_digest)
        start = replace(start, from_image=place + asked["image"])
    old = keys.with_keys(replace(old, environment=start))
    return old if old.request_key == row.request_key else None


def started_as(job: Job, old: Job | None, events: list[Json]) -> Job | None:
    """*job* with the starting state of *old*. Without that, it is known only if it was empty."""
    if old:
        return replace(job, environment=old.environment)
    sums = events[0].get("checksums") if events else None
    return job if sums is not None and sums.keys().isdisjoint(START_FIELDS) else None


def why_no_start(row: Record, events: list[Json], jobs: JobFile | None) -> str:
    """For a row that `started_as` has nothing for."""
    if jobs and row.index < jobs.count:
        if (old := jobs.at(row.index)).problem:
            return old.problem
        if old.environment.inputs:
            names = listed(old.environment.inputs)
            return f"its inputs have changed ({names}). Put them back as they were."
    had = events[0].get("checksums", START_FIELDS) if events else START_FIELDS
    outside = "from_repo", "from_image", "inputs"
    names = " or ".join(name for name in outside if name in had) or "line"
    return f"its {names} can no longer be read as in the run."
