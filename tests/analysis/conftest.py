import contextlib
import json
from pathlib import Path

import pytest

from batchrun.llm import health
from tests.support.helpers import ESCAPES, MARKUP, rows_of, wait_until, write_jobs
from tests.support.server import Raw
from tests.support.wire import Say, call


def night_script(request):
    match request.prompt:
        case "read" if not request.results:
            return Say(thinking="let me look", calls=[("read_file", {"path": "note"})])
        case "read":
            return Say(f"it says {request.results[0]}", tokens=(90, 5), cached=40)
        case "spin":
            return call("read_file", path="absent")
        case "refused":
            return Raw(400, {"error": {"message": f"no {MARKUP}"}})
        case "slow":
            return Say("at last", delay=0.4)
        case health.PROMPT:  # with no usage, which would go to the refused job's row
            return Raw(body={"choices": [{"message": {"content": "OK"}, "finish_reason": "stop"}]})
    return Say(request.prompt)


@pytest.fixture
def night(server, run):
    """The folder of a finished run with one job of each kind."""
    server.script = night_script
    jobs = [
        {"id": "007", "prompt": "read", "files": {"note": "4711"}, "expect": "4711", "team": "a"},
        {"id": "miss", "prompt": "wrong", "expect": "right", "team": "a"},
        {"id": "spin", "prompt": "spin", "max_steps": 2, "team": "b"},
        {"id": "refused", "prompt": "refused", "team": "b"},
        {"id": "slow", "prompt": "slow", "model": "anthropic:other"},
        {"id": MARKUP + ESCAPES, "prompt": MARKUP + ESCAPES, "team": ESCAPES},
    ]
    # One at a time, so that the refusal is always followed by a health check.
    return run(jobs, out="night", price="1,2", num_ctx=1000, concurrency=1).path


@pytest.fixture
def live(server, start):
    """A run in `out` whose job `quick` has ended, and whose job `held` waits for `release`."""
    released = Path("released").absolute()

    def script(request):
        if request.prompt == "held" and not request.results:
            return call("list_files")
        if request.prompt == "held":
            wait_until(lambda: released.exists() or server.stopped.is_set(), 120)
        return Say(f"answer to {request.prompt}")

    server.script = script
    process = start("run", write_jobs(["quick", "held"]), "-o", "out")
    trace = Path("out/traces/held.jsonl")
    wait_until(lambda: rows_of() and trace.exists() and '"kind":"tool"' in trace.read_text())
    process.release = released.touch
    return process


@pytest.fixture
def grown(run):
    """Make a large run from a real row, with the fields that `change(number)` gives."""

    def grow(count, change, out="grown"):
        folder = run(["seed"], out=out).path
        (row,) = rows_of(folder)
        with (folder / "results.jsonl").open("w") as file:
            for n in range(count):
                named = {"id": f"j{n}", "source_id": f"j{n}", "index": n}
                print(json.dumps(row | named | change(n)), file=file)
        return folder

    return grow


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from tests.support.browser import chromium

    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(tmp_path_factory.mktemp("browser")))
            patch.delenv("TMPDIR", raising=False)  # its path may be too long for Chromium's socket
            started = stack.enter_context(chromium())
        yield started


@pytest.fixture
def reader(browser):
    """At the end, the page must have had no error and asked for nothing but files."""
    from tests.support.browser import Reader

    with browser.new_page(offline=True) as page:
        reader = Reader(page)
        page.on("pageerror", reader.problems.append)
        page.on("console", reader.problems.append)
        own = ("file:", "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or reader.problems.append(sent))
        yield reader
    assert reader.problems == []
