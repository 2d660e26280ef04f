"""Rules on the text of an answer."""

from batchrun.core.job import Job
from batchrun.core.judge import Judge


async def meets_expectations(job: Job, answer: str, judge: Judge) -> bool:
    if job.expect is None and job.expect_regex is None:
        return True
    return await judge.holds(job.expect or "", job.expect_regex or "", answer)
