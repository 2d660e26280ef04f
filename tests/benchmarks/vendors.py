"""Against scripted vendors: announced rate limits, and a prompt cache that bills."""

import contextlib
import json
import time

from tests.benchmarks import harness
from tests.support import wire
from tests.support.server import Raw, Server
from tests.support.vendor import Limit, PromptCache
from tests.support.wire import Say

JOBS = 1000


def _run(script, prompts, model):
    """The seconds from the first request to the last."""
    with harness.scratch() as folder, contextlib.ExitStack() as stack:
        stack.callback((server := Server()).stop)
        server.script = script
        lines = (json.dumps({"prompt": prompt, "tools": []}) + "\n" for prompt in prompts)
        (folder / "jobs.jsonl").write_text("".join(lines))
        url = server.url.removesuffix("/v1" * model.startswith("anthropic"))
        command = ["run", "jobs.jsonl", "-m", model, "--base-url", url, "--no-stream"]
        harness.measure(harness.BATCHRUN + command, folder)
        return server.requests[-1].at - server.requests[0].at


def limits(repeats):
    print("limits: 1,000 jobs, 100 in every 2 s (targets: 90% used, 1% refused)")
    whole = wire.chat(Say("fine", tokens=(100, 20)))[1]
    for name, cost in (("requests", 1), ("tokens", 120)):
        for is_steady in (True, False):
            limit = Limit(100 * cost, 2, is_steady)

            def script(request, limit=limit, name=name, cost=cost):
                with limit.lock:
                    is_allowed, *state = limit.take(cost, time.monotonic())
                time.sleep(0.1 * is_allowed)
                headers = limit.headers(name, *state)
                return Raw(200, whole, headers) if is_allowed else Raw(429, {}, headers)

            span_s = _run(script, map(str, range(JOBS)), "openai:m")
            least_s = (JOBS - 100) / 50  # the first hundred need not wait
            kind = "a steady refill" if is_steady else "fixed windows"
            print(f"  {name}, {kind}: {least_s / span_s:.0%} used, {limit.refused} refused")


def caching(repeats):
    print("caching: the input's share of its uncached price (targets: 0.2 and 1.0)")
    rules = "".join(f"Rule {n:04}: be kind.\n" for n in range(800))
    work = {"behind 4,000 tokens": rules + "Ticket {}", "unrelated": "Ticket {} " + rules}
    for model in ("anthropic:m", "openai:anthropic/claude-haiku-4.5", "openai-responses:gpt-5.6"):
        for name, prompt in work.items():
            cache = PromptCache()

            def script(request, cache=cache):
                total, read, begin = cache.look_up(request)
                time.sleep(0.05)
                begin()
                return Say("fine", tokens=(total, 1), cached=read)

            _run(script, map(prompt.format, range(JOBS)), model)
            print(f"  {model}, {name}: {cache.billed / cache.uncached:.3f}", flush=True)
