"""Several runs in one process. Each test takes a fresh interpreter, whose first import of the
HTTP stack happens inside a run."""

import subprocess
import sys

import pytest

PRELUDE = """
import asyncio, multiprocessing, os, threading
import batchrun

def once(name, **options):
    jobs = [{"prompt": f"{name} {n}"} for n in range(20)]
    assert batchrun.run(jobs, out=name, **options).summary["ok"] == 20
    os.write(1, b".")

def in_threads(*names):
    threads = [threading.Thread(target=once, args=(name,)) for name in names]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

def in_a_fork(name):
    child = multiprocessing.get_context("fork").Process(target=once, args=(name,))
    child.start()
    child.join()

async def in_a_loop():
    once("a")
    assert (await batchrun.arun([{"prompt": "b"}], out="b")).summary["ok"] == 1
    once("c")
"""


@pytest.mark.parametrize(
    "script",
    [
        "once('a'); once('b'); once('c')",
        "in_threads('a'); in_threads('b', 'c')",
        "asyncio.run(in_a_loop()); once('d')",
        "once('a'); in_a_fork('b'); once('c')",
        "in_a_fork('a'); in_threads('b'); in_a_fork('c')",
    ],
)
def test_any_number_of_runs_share_a_process(server, script):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "...", "")


def test_a_child_forked_during_a_run_does_not_keep_its_lock(server):
    script = """
ours, theirs = os.pipe()
def fork(line, forked=[]):
    if not forked:
        forked.append(os.fork())
        if forked == [0]:
            os.close(theirs)
            os.read(ours, 1)
            os._exit(0)
once("a", progress=fork)
once("a", resume=True)
"""
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "..", "")
