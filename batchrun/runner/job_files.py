"""A job's files on this machine, and its corner of the run folder."""

from collections.abc import Iterable, Iterator

import anyio.from_thread
import msgspec

from batchrun.core.entries import FILE, Entry
from batchrun.core.job import Job
from batchrun.environment.staging import Part
from batchrun.inputs import repos
from batchrun.inputs.files import Inputs
from batchrun.store.folder import RunFolder


class JobFiles(msgspec.Struct, frozen=True, gc=False):
    job: Job
    name: str
    source: Inputs
    folder: RunFolder
    check_source: Inputs | None = None  # where `score` was given check_inputs of its own

    async def fetch(self, part: Part) -> Iterable[Entry]:
        job = self.job
        if part.startswith(("image ", "recipe", "context ")):
            from batchrun.inputs import images

            pinned = job.environment.from_image or ""
            return images.parts(part, pinned, self.source, anyio.from_thread.check_cancelled)
        if part in ("tests", "solution") and job.environment.task:
            from batchrun.inputs import tasks

            return tasks.files_of(job.environment.task.folder, part)
        if part == "repo":
            return self._pack()
        if part == "check_inputs":
            source = self.check_source or self.source
            return source.entries(part, job.rules.check_inputs, job.rules.check_inputs_digest)
        assert part == "inputs"
        # A set-up is cached under the digest, so that must still hold.
        digest = job.environment.inputs_digest if job.environment.setup_command else None
        return self.source.entries(part, job.environment.inputs, digest)

    def keep(self, area: str, entry: Entry) -> str:
        return self.folder.keep(f"{area}/{self.name}/{entry.name}", entry.file, entry.mode)

    def _pack(self) -> Iterator[Entry]:
        pinned, check = self.job.environment.from_repo or "", anyio.from_thread.check_cancelled
        yield Entry("pack", FILE, repos.pack(pinned, self.source.tmpdir, check))
