"""Whose fault a full TMPDIR is."""

import threading

import pytest

from tests.runner.test_stopping import on_a_small_disk
from tests.support.helpers import column, manifest_of, rows_of, write_jobs
from tests.support.server import steps
from tests.support.wire import Say, call

RUN = "TMPDIR=$PWD/disk batchrun run jobs.jsonl -o out --tools all"
CHECKED = {"check_files": {"t": "test -s mine"}, "check": "sh t"}


def bash(command):
    return call("bash", command=command)


@pytest.mark.parametrize(
    ("fill", "fields"),
    [
        (bash("cat /dev/zero >f; true"), CHECKED),
        (bash("cat /dev/zero >~/f"), {}),
        (call("write_file", path="f", content="x" * 3_000_000), CHECKED),
        (bash("true"), {"check": "cat /dev/zero >f"}),
    ],
    ids=["bash", "home", "write_file", "check"],
)
def test_a_job_that_fills_it_fails_and_its_neighbour_passes(server, fill, fields):
    neighbour_asked = threading.Event()

    def script(request):
        if request.prompt == "filler":
            neighbour_asked.wait(30)
            return steps(fill, Say("done"))(request)
        neighbour_asked.set()
        writes = "for n in $(seq 100); do echo $n >$n || exit; sleep 0.01; done; echo x >mine"
        return steps(bash(writes), Say("done"))(request)

    server.script = script
    write_jobs([{"prompt": "filler", **fields}, {"prompt": "neighbour", **CHECKED}])
    on_a_small_disk(f"{RUN} -c 2")
    assert column(rows_of(), "reason") == ["disk_limit", None]
    assert rows_of()[1]["passed"]


def test_a_job_that_fills_it_with_a_nameless_file_fails_too(server):
    fill = bash("exec 3>f; rm f; cat /dev/zero >&3; sleep 30")
    server.script = lambda request: fill if request.prompt == "filler" else Say("done")
    write_jobs(["filler", "next"])
    assert on_a_small_disk(f"{RUN} -c 1").returncode == 1
    assert column(rows_of(), "reason") == ["disk_limit", None]


def test_a_job_that_fills_the_run_folders_disk_too_fails_alone(server):
    fill = bash("cat /dev/zero >f")
    server.script = lambda request: fill if request.prompt == "filler" else Say("done")
    write_jobs(["filler", "next"])
    run = f"{RUN} -c 1 --outputs f --keep-workspace failed".replace("-o out", "-o disk/out")
    on_a_small_disk(f"{run}; {run} --resume; cp -r disk/out .")
    assert column(rows_of(), "reason") == ["disk_limit", None]


def test_jobs_that_fit_only_one_at_a_time_both_pass(server):
    server.script = steps(bash("head -c 1200K /dev/zero >mine; sleep 0.5"), Say("done"))
    write_jobs([{"prompt": name, "check": "[ $(wc -c <mine) = 1228800 ]"} for name in "ab"])
    assert on_a_small_disk(f"{RUN} -c 2").returncode == 0
    assert column(rows_of(), "passed") == [True, True]


def test_a_first_attempts_answer_does_not_vouch_for_a_second_that_is_cut(server):
    server.script = lambda request: Say("so far", is_cut=request.tries > 1)
    # Each check holds its file until the other's has filled the disk.
    write_jobs([{"prompt": name, "check": "head -c 1200K /dev/zero >f; sleep 50"} for name in "ab"])
    on_a_small_disk(f"{RUN} -c 2")
    assert [(row["reason"], row["scores"]) for row in rows_of()] == [("truncated", [])] * 2


@pytest.mark.parametrize(
    "write", [bash("seq 99999 >f"), call("write_file", path="f", content="x" * 500_000)]
)
def test_a_disk_that_others_filled_stops_the_run(server, write):
    server.script = steps(write, Say("done"))
    write_jobs(["a", "b"])
    assert on_a_small_disk(f"head -c 1900K /dev/zero >disk/f; {RUN} -c 1").returncode == 3
    assert column(rows_of(), "status") == ["pending"] * 2
    assert (manifest_of()["stop_reason"], len(server.requests)) == ("disk_full", 1)
