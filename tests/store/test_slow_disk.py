"""A disk that hangs on one system call must not hold up the jobs that do not need it."""

import os
import threading

import pytest

from tests.support.helpers import column, numbered, rows_of, wait_until
from tests.support.server import steps
from tests.support.wire import Say, call


@pytest.fixture
def hang(monkeypatch):
    """Make a call block, whenever its arguments are of interest, until *is_over* holds."""
    waited = threading.Event()

    def hang_call(name, is_of_interest, is_over):
        real = getattr(os, name)

        def slow(*arguments, **options):
            if is_of_interest(*arguments):
                waited.set()
                wait_until(is_over)
            return real(*arguments, **options)

        monkeypatch.setattr(os, name, slow)
        return waited

    yield hang_call
    assert waited.is_set()


@pytest.mark.parametrize(
    "fields", [{"files": {"big": "text"}}, {}], ids=["copying an input", "a tool's write"]
)
def test_a_workspace_that_hangs_holds_up_only_its_job(server, run, hang, fields):
    waited = hang("rename", lambda old, new: new == "big", lambda: len(rows_of()) == 20)
    writer = steps(call("write_file", path="big", content="text"), Say("done"))

    def script(request):
        if request.prompt == "big":
            return writer(request)
        waited.wait(30)
        return steps(call("list_files"), Say("done"))(request)

    server.script = script
    run([{"id": "big", "prompt": "big", **fields}, *numbered(20)], out="out", concurrency=3)
    assert set(column(rows_of(), "status")) == {"ok"}


def test_a_run_folder_that_hangs_holds_up_no_request(server, run, hang):
    waited = hang(
        "open", lambda path, *_: "/traces/" in str(path), lambda: len(server.requests) == 9
    )
    server.script = lambda r: waited.wait(30) and steps(*[call("list_files")] * 8, Say("done"))(r)
    assert run(["a"]).summary["ok"] == 1
