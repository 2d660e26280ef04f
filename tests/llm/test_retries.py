import random

from tests.support.helpers import cli, column, numbered, write_jobs
from tests.support.server import RESET, STALL, Raw, Unfinished, steps, tries
from tests.support.wire import Say, call


def test_backoff_grows_and_obeys_retry_after(one, server):
    server.script = tries(Raw(500, headers={"retry-after": 0.6}), Raw(500), Raw(500), Say("fine"))
    assert one()["retries"] == 3
    first, second, third, fourth = (request.at for request in server.requests)
    assert second - first >= 0.59
    assert third - second >= 0.24
    assert fourth - third >= 0.49


def test_another_attempt_starts_in_a_fresh_workspace_and_tokens_add_up(run, server):
    def script(request):
        if (request.prompt, request.tries) == ("go", 1):
            return steps(call("write_file", path="old", content=""), Raw(500))(request)
        return Say(request.results[0]) if request.results else call("list_files")

    server.script = script
    done = run([{"prompt": "go", "outputs": "*"}], attempts=2, retries=0)
    (row,) = done.results()
    assert (row["output"], row["attempts"], row["input_tokens"]) == ("The folder is empty.", 2, 40)
    assert not list(done.path.glob("artifacts/**/old"))


def test_a_refused_request_gets_no_other_attempt(one, server):
    server.script = steps(Raw(400, {"error": "no"}))
    assert one({"attempts": 3})["attempts"] == 1


def test_a_bug_takes_down_only_its_own_job(run, monkeypatch):
    def fail(*arguments):
        raise ZeroDivisionError("planted")

    monkeypatch.setattr("batchrun.scoring.rules.verdict", fail)
    done = run([{"id": "a", "prompt": "a", "expect": "a"}, "b"])
    assert column(done.results(), "reason") == ["check_error", None]
    assert column(done.results(), "output") == ["echo: a", "echo: b"]
    assert "ZeroDivisionError: planted" in done.trace("a")[-2]["traceback"]


def test_under_random_faults_every_job_ends_ok_and_no_call_runs_twice(run, server):
    ran = []

    def note(job: str, step: int) -> None:
        ran.append((job, step))

    def script(request):
        step = len(request.results)
        reply = call("note", job=request.prompt, step=step) if step < 2 else Say("done")
        dice = random.Random(f"{request.prompt} {step} {request.tries}")
        faults = [Raw(500), Unfinished(reply), RESET, STALL]
        return dice.choice(faults) if dice.random() < 0.3 and request.tries < 5 else reply

    server.script = script
    done = run(numbered(400), tools=[note], retries=10, stall_timeout=1, concurrency=200)
    assert done.summary["ok"] == 400
    assert done.summary["retries"] > 300
    assert sorted(ran) == sorted((job, step) for job in numbered(400) for step in (0, 1))


def test_max_failed_and_the_closing_summary(server):
    server.script = lambda r: Say("cut", is_cut=True) if r.prompt == "j0" else Say("fine")
    done = cli("run", write_jobs(numbered(4)), "-o", "out", expect=1)
    assert "3 ok, 1 failed" in done.stderr
    assert "Commonest failure: truncated (1), as in job j0" in done.stderr
    cli("run", "jobs.jsonl", "--max-failed", 0.25)
