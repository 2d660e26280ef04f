"""A disk that hangs on one system call must not hold up the jobs that do not need it."""

import errno
import os
import threading

import pytest

from tests.support.helpers import column, numbered, rows_of, wait_until
from tests.support.server import Raw, steps, tries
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
        "open", lambda path, *_: "/traces/" in str(path), lambda: len(server.requests) == 4
    )
    busy = Raw(429, headers={"retry-after": 0})
    server.script = lambda request: waited.wait(30) and tries(*[busy] * 3, Say("done"))(request)
    assert run(["a"]).summary["ok"] == 1


def test_a_call_that_cannot_be_put_on_record_is_not_run(server, run, monkeypatch):
    real, sent = os.open, []

    def send() -> None:
        """Something that must not happen twice."""
        sent.append(1)

    def full(path, *arguments, **options):
        if "/traces/" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments, **options)

    server.script = steps(call("send"), Say("done"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", full)
        stopped = run(["a"], out="out", tools=[send])
    assert (stopped.summary["stop_reason"], sent) == ("disk_full", [])
    assert (run(["a"], out="out", tools=[send], resume=True).summary["ok"], sent) == (1, [1])
