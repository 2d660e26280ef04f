"""Wherever a batch run is killed, nothing is paid for twice and no answer is lost."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from http.client import HTTPConnection
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.batch_server import EXPIRE, MODELS, BatchServer
from tests.support.helpers import ROOT, has_batch_work, manifest_of, read_lines, rows_of, write_jobs
from tests.support.server import RESET
from tests.support.wire import Say

JOBS = [
    {"prompt": "plain"},
    {"prompt": "twin"},
    {"prompt": "twin"},
    {"prompt": "late"},
    {"prompt": "restored", "schema": {"type": "object"}},
]
STEPS = 340  # a few more than a whole run has
SURE_STEPS = 80  # far fewer, since their number varies with how writes fall together


@pytest.fixture
def mortal():
    """Run the command in a folder until a step of it. Returns the exit code."""
    script = [sys.executable, "-m", "tests.batches.mortal"]
    environ = {name: value for name, value in os.environ.items() if "BATCHRUN" not in name}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(script, cwd=ROOT, env=environ, **pipes) as parent:

        def run_until(folder, arguments, step):
            print(json.dumps([str(folder), arguments, step]), file=parent.stdin, flush=True)
            return int(parent.stdout.readline())

        yield run_until


@contextlib.contextmanager
def settling(server):
    """At the end, wait until the server has dealt with all that was sent, however slow it is."""
    before = set(threading.enumerate())
    yield
    # Connections get their threads in turn, so after this one none is left in the queue.
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as last:
        last.request("GET", "/v1/models")
        last.getresponse().read()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def survive(mortal, vendor, kills, lost_calls=(), grows=False):
    """Kill a run at each of *kills*, let it finish, and check it. Returns how many kills hit."""
    server, folder = BatchServer(), Path(tempfile.mkdtemp(dir=".")).absolute()
    serials, calls, written = itertools.count(), itertools.count(), []

    def script(request):
        if request.prompt == "late" and request.tries == 1:
            return EXPIRE
        if request.prompt == "restored" and len(request.messages) < 3:
            return Say("not JSON")
        written.append(json.dumps({request.prompt: next(serials)}))
        return Say(written[-1])

    server.script = script
    server.after = lambda route, reply: RESET if next(calls) in lost_calls else reply
    url = server.url if vendor == "openai" else server.url.removesuffix("/v1")
    command = ["run", "jobs.jsonl", "-m", MODELS[vendor], "--base-url", url, "--tools", "none"]
    command += ["--batch", "--resume", "--out", "out", "--price", "2,4"]
    jobs, hits = list(JOBS), 0
    try:
        for step in [*kills, 0]:
            write_jobs(jobs, folder / "jobs.jsonl")
            with settling(server):
                code = mortal(folder, command, step)
            assert code in (0, -signal.SIGKILL), (folder / "log").read_text()
            hits += code != 0
            if grows and step:  # which changes every job's id
                jobs.insert(0, {"prompt": f"new{len(jobs)}"})
    finally:
        server.stop()

    prompts, rows = [job["prompt"] for job in jobs], rows_of(folder / "out")
    submitted = sum(server.sizes)
    assert Counter(server.paid) == Counter([*prompts, "late", "restored"])
    assert submitted == len(jobs) + 2
    assert [next(iter(json.loads(row["output"]))) for row in rows] == prompts
    assert sorted(row["output"] for row in rows) == sorted(written)
    assert all(read_lines(folder / "out" / row["trace"])[-1]["status"] == "ok" for row in rows)
    replies = len(jobs) + 1
    assert sum(row["input_tokens"] for row in rows) == 10 * replies
    spent = manifest_of(folder / "out")["spent"]
    assert spent == {"tokens": 15 * replies, "usd": pytest.approx(20e-6 * replies)}
    assert not server.files
    assert has_batch_work(folder / "out") == 0
    return hits


def test_a_run_that_is_killed_and_loses_replies(mortal):
    @settings(max_examples=10)
    @given(
        st.sampled_from(sorted(MODELS)),
        st.lists(st.sampled_from(range(1, STEPS, 3)), min_size=2, max_size=4),
        st.sets(st.integers(0, 15), max_size=2),
        st.booleans(),
    )
    def check(vendor, kills, lost_calls, grows):
        assert survive(mortal, vendor, kills, lost_calls, grows) or kills[0] > SURE_STEPS

    check()
