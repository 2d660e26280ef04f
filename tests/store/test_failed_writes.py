"""A run whose results were not saved never ends as if they had been."""

import errno
import os
from pathlib import Path

import pytest

from tests.support.helpers import cli, column, manifest_of, numbered, rows_of, write_jobs
from tests.support.server import STALL
from tests.support.wire import Say

RUN = ("run", "jobs.jsonl", "-o", "out", "-c", 1)

# Loaded by the command's interpreter. Fails the call once the row of j2 is in the file.
FAULT = """
import os
real = os.{call}
def failing(*arguments):
    name = "out/{name}"
    is_meant = os.path.exists(name) and os.path.samestat(os.stat(name), os.stat(arguments[0]))
    if is_meant and os.path.exists("out/traces") and "j2" in open("out/results.jsonl").read():
        raise OSError({code}, os.strerror({code}))
    return real(*arguments)
os.{call} = failing
"""


@pytest.mark.parametrize(
    ("call", "name", "code"),
    [
        ("fsync", ".results.jsonl.new", errno.ENOSPC),
        ("rename", ".results.jsonl.new", errno.EIO),
        ("fsync", ".run.json.new", errno.EDQUOT),
    ],
)
def test_a_failed_sync_or_rewrite_is_reported_and_loses_no_row(server, call, name, code):
    Path("sitecustomize.py").write_text(FAULT.format(call=call, name=name, code=code))
    write_jobs(numbered(3))
    done = cli(*RUN, expect=3, env=os.environ | {"PYTHONPATH": os.getcwd()})
    assert os.strerror(code) in done.stderr
    assert manifest_of()["state"] != "finished"
    cli(*RUN, "--resume")
    assert column(rows_of(), "id") == server.prompts == numbered(3)


def test_a_failed_sync_in_mid_run_stops_it(server):
    fault = FAULT.format(call="fsync", name="results.jsonl", code=errno.EIO)
    Path("sitecustomize.py").write_text(fault)
    server.script = lambda request: STALL if request.prompt == "j3" else Say("done")
    write_jobs(numbered(4))
    done = cli(*RUN, expect=3, env=os.environ | {"PYTHONPATH": os.getcwd()})
    assert os.strerror(errno.EIO) in done.stderr
    assert column(rows_of(), "status") == ["ok", "ok", "ok", "pending"]


@pytest.mark.parametrize("at", ["j2", "j4"])
@pytest.mark.parametrize("meddle", [lambda p: os.truncate(p, 9), os.unlink], ids=["cut", "deleted"])
def test_results_that_are_cut_or_deleted_while_live_are_written_again(server, meddle, at):
    def script(request):
        if request.prompt == at:
            meddle("out/results.jsonl")
        return Say(request.prompt)

    server.script = script
    write_jobs(numbered(5))
    cli(*RUN)
    assert column(rows_of(), "output") == server.prompts == numbered(5)
