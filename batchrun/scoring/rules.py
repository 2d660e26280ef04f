"""Rules on the text of an answer."""

import re
import unicodedata

from batchrun.core.job import Job


def meets_expectations(job: Job, answer: str) -> bool:
    # An accent looks the same as a character of its own, which is how macOS often saves it.
    text, pattern, answer = (
        unicodedata.normalize("NFC", part or "") for part in (job.expect, job.expect_regex, answer)
    )
    return text in answer and re.search(pattern, answer) is not None
