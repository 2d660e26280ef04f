"""Rules on the text of an answer."""

from batchrun.core.job import Job
from batchrun.core.matcher import Matcher


async def meets_expectations(job: Job, answer: str, matcher: Matcher) -> bool:
    if job.expect is None and job.expect_regex is None:
        return True
    return await matcher.holds(job.expect or "", job.expect_regex or "", answer)
