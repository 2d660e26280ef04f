"""`with_deluge.py JOBS RESULTS URL CONCURRENCY`, for jobs of one reply."""

import json
import sys
from pathlib import Path

from lm_deluge import LLMClient
from lm_deluge.models import register_model

JOBS, RESULTS, URL, CONCURRENCY = sys.argv[1:]

jobs = [json.loads(line) for line in Path(JOBS).read_text().splitlines()]
register_model("m", "m", URL, "OPENAI_API_KEY")
client = LLMClient(
    "m",
    max_concurrent_requests=int(CONCURRENCY),
    max_requests_per_minute=10**9,
    max_tokens_per_minute=10**12,
)
replies = client.process_prompts_sync([job["prompt"] for job in jobs], show_progress=False)
with open(RESULTS, "w") as results:
    for job, reply in zip(jobs, replies, strict=True):
        print(json.dumps({"id": job["id"], "output": reply.completion}), file=results)
