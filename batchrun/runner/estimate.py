"""What jobs would cost, by the size of their requests and by their limits. Nothing is sent."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate

from batchrun.agent import answers
from batchrun.agent.builtin import builtin_tool
from batchrun.agent.turn import MAX_CORRECTIONS
from batchrun.core import jsontext, modelname
from batchrun.core.errors import JobFailed, UsageError
from batchrun.core.job import CAP_FIELDS, Job
from batchrun.core.messages import BYTES_PER_TOKEN, Conversation, Json, Usage, text_of
from batchrun.llm.batches.costs import BATCH_SHARE
from batchrun.llm.prices import Price, saved_by_cache
from batchrun.llm.protocols.registry import build_body, under_its_line
from batchrun.llm.request import Request
from batchrun.llm.tokens import ASSUMED_TOKENS, guess_tokens
from batchrun.runner.preflight import Prepared
from batchrun.scoring import judge
from batchrun.settings.declarations import Settings

_CORRECTION_TOKENS = 150

# Requests by model, input tokens and output tokens. A price can depend on a request's size.
_Requests = dict[tuple[str, int, int], float]


def first_request(job: Job, prepared: Prepared, is_batch: bool = False) -> Json:
    server, own = prepared.servers.by_model[job.query.model], prepared.host.own_tools
    tools = [(own.get(name) or builtin_tool(name)).spec for name in job.query.tools]
    schema = None if job.query.follow_ups else job.query.schema
    conversation = Conversation(answers.system_prompt(job.query), job.query.messages, tools, schema)
    name, query = modelname.split(job.query.model)[1], under_its_line(job.query)
    request = Request(query, conversation, name, server.endpoint, server.stream and not is_batch)
    body = build_body(server.endpoint.protocol(query), request)
    return {name: value for name, value in body.items() if not (is_batch and name == "stream")}


def request_of(job_id: str, prepared: Prepared, is_batch: bool) -> Json:
    for job in prepared.jobs.where(prepared.jobs.selected):
        if job_id in (job.id, job.source_id):
            try:
                if job.problem:
                    raise UsageError(job.problem)
                if job.query.agent_command:
                    raise UsageError("--show: an agent_command writes its own requests. Run it.")
                if not job.query.model:
                    raise UsageError(f"Job {job.id!r} asks no model, so it has no request to show.")
                return first_request(job, prepared, is_batch)
            except JobFailed as exc:
                raise UsageError(f"Job {job_id}: {exc}") from exc
    raise UsageError(f"--show: no selected job has the id {job_id!r}. Check it.")


def estimate(
    jobs: Iterable[Job], answered: Iterable[Job], prepared: Prepared, settings: Settings
) -> Json:
    """*answered* are only scored. A judge's earlier verdicts on them may stand, or may not."""
    least: _Requests = defaultdict(float)
    most: _Requests = defaultdict(float)
    input_tokens = cached_tokens = 0
    saved: _Requests = defaultdict(float)  # with the tokens that are read and written instead
    warm: set[int] = set()
    share = BATCH_SHARE if settings.batch else 1  # a judge is asked live
    for job in jobs:
        try:
            body = {} if job.problem or not job.query.model else first_request(job, prepared)
        except JobFailed:  # as it will in the run, at no cost
            continue
        if body:
            read, cap = guess_tokens(job.query, len(jsontext.encode(body))), _cap(job, body)
            input_tokens += read
            if shared := job.query.shared_start:
                tokens, is_read = (
                    min(read, shared.total_chars // BYTES_PER_TOKEN),
                    shared.key in warm,
                )
                saved[job.query.model, tokens * is_read, tokens * (not is_read)] += share
                cached_tokens += tokens * is_read
                warm.add(shared.key)
            for size in accumulate(map(_tokens, answers.follow_ups(job.query)), initial=read):
                least[job.query.model, size, 1] += share
            for size in _largest_requests(job, read, cap, settings):
                most[job.query.model, size, cap] += share * settings.attempts
            if job.rules.judge_model:
                least[job.rules.judge_model, _judge_reads(job, 0), 1] += 1
                most[job.rules.judge_model, _judge_reads(job, cap), ASSUMED_TOKENS] += 1
    for job in answered:
        if job.rules.judge_model:
            read = _judge_reads(job, job.query.max_tokens or ASSUMED_TOKENS)
            most[job.rules.judge_model, read, ASSUMED_TOKENS] += 1
    lowest, saving = _cost(least, prepared, _price_of), _cost(saved, prepared, _saving_of)
    return {
        "input_tokens": input_tokens,
        "cached_tokens": cached_tokens,
        "min_usd": lowest and round(lowest - (saving or 0), 10),
        "max_usd": _cost(most, prepared, _price_of),
        "cache_saved_usd": None if lowest is None else saving,
    }


def _price_of(price: Price, read: int, written: int) -> float:
    return price(Usage(read, written))


def _saving_of(price: Price, read: int, written: int) -> float:
    return saved_by_cache(price, Usage(read + written, 0, read, written))


def _judge_reads(job: Job, per_answer: int) -> int:
    said = [text_of(message.get("content")) for message in job.query.messages]
    asked = [*job.rules.expect_rubric, *job.rules.judge_score]
    task = _tokens([judge.SYSTEM, said, *job.query.follow_ups, asked])
    return task + per_answer * (1 + len(job.query.follow_ups))


def _tokens(value: object) -> int:
    return len(jsontext.encode(value)) // BYTES_PER_TOKEN


def _cap(job: Job, body: Json) -> int:
    given = job.query.params | (job.query.batch_line.body if job.query.batch_line else {})
    caps = (given[name] for name in CAP_FIELDS if isinstance(given.get(name), int))
    choices = body["n"] if isinstance(body.get("n"), int) else 1
    return int(next(caps, job.query.max_tokens or ASSUMED_TOKENS) * choices)


def _largest_requests(job: Job, read: int, cap: int, settings: Settings) -> Iterable[int]:
    """The input of each request of the most expensive attempt that the limits allow."""
    limits, steps, growth = job.limits, 1, cap
    if job.query.tools or job.query.agent_command:
        steps, growth = limits.max_steps, cap + settings.max_tool_output // BYTES_PER_TOKEN
    elif job.query.schema is not None and not job.query.batch_line:
        steps, growth = min(limits.max_steps, 1 + MAX_CORRECTIONS), cap + _CORRECTION_TOKENS
    if job.query.follow_ups:
        steps = min(limits.max_steps, steps + len(job.query.follow_ups))
        growth += max(map(_tokens, answers.follow_ups(job.query)))
    left = limits.max_total_tokens or math.inf
    for size in range(read, read + steps * growth, growth):
        # Later sizes are rounded up, so that a large file has few of them to price.
        yield size if size == read else size + -size % 256
        if (left := left - size - cap) <= 0:
            return


def _cost(
    requests: _Requests, prepared: Prepared, of: Callable[[Price, int, int], float]
) -> float | None:
    total = 0.0
    for (model, read, written), count in requests.items():
        if (price := prepared.servers.prices[model]) is None:
            return None
        total += count * of(price, read, written)
    return round(total, 10)
