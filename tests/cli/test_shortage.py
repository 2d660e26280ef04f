"""A machine that is short of memory or threads is not a bug."""

import os
import resource
import subprocess
import sys

import pytest

from tests.support.helpers import cli, write_jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on memory")
MB = 2**20


def limited(data, stack=8 * MB):
    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (data, data))
        resource.setrlimit(resource.RLIMIT_STACK, (stack, stack))

    return {"preexec_fn": set_limits}


def test_a_row_that_does_not_fit_in_memory(run):
    with open(run(["a"]).path / "results.jsonl", "ab") as results:
        results.truncate(1000 * MB)
    said = cli("summary", "run0", expect=3, **limited(100 * MB)).stderr
    assert "ran out of memory" in said and "bug" not in said


def test_a_thread_that_cannot_start(server):
    no_threads = limited(500 * MB, stack=1000 * MB)  # each would take a stack of that size
    said = cli("run", write_jobs(["a"]), expect=3, **no_threads).stderr
    assert "no memory for another thread" in said and "bug" not in said
    command = [sys.executable, "-c", "import batchrun; batchrun.run('jobs.jsonl')"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=60, **no_threads).stderr
    assert said.splitlines()[-1].startswith("MemoryError: This machine has no memory")


SHORT_OF_MEMORY = """
import re, resource
from batchrun.core.jsontext import encode
from batchrun.store.reader import decode_object
value = {"text": "x" * 20_000_000}
line = encode(value)
used_kb = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used_kb * 1024 + 5_000_000,) * 2)
for convert, given in (encode, value), (decode_object, line):
    try:
        convert(given)
    except MemoryError:
        print("refused")
"""


def test_json_that_does_not_fit_in_memory_is_an_error_and_no_crash():
    """In a run, which allocation fails is a matter of chance."""
    # With a fixed threshold, malloc keeps no freed block that could serve them.
    environ = os.environ | {"MALLOC_MMAP_THRESHOLD_": "100000"}
    command = [sys.executable, "-c", SHORT_OF_MEMORY]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environ)
    assert (done.returncode, done.stdout.split()) == (0, ["refused"] * 2), done.stderr
