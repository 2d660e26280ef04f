"""Whatever is done to a run folder, each job ends with one row and nothing is paid for twice."""

import contextlib
import itertools
import os
import shutil
import stat
import threading
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from batchrun.core.errors import UsageError
from batchrun.runner.merge import merge
from batchrun.store.reader import StoredRun
from tests.support.helpers import column, manifest_of, read_lines, rows_of
from tests.support.wire import Say

NAMES = "abcde"
FILES = st.lists(
    st.tuples(st.sampled_from(NAMES), st.sampled_from("12")),
    min_size=1,
    unique_by=lambda job: job[0],
)
SELECTIONS = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"shard": st.sampled_from(["0/2", "1/2", "1/3"])}),
    st.fixed_dictionaries({"limit": st.integers(1, 3)}),
    st.fixed_dictionaries({"only": st.integers(0, 4)}),
    st.just({"budget_tokens": 0}),
)
STEPS = st.one_of(
    st.tuples(st.just("edit"), FILES),
    st.tuples(st.just("flag"), st.sampled_from(["m", "n"])),
    st.tuples(st.just("resume"), SELECTIONS),
    st.tuples(st.just("kill"), st.integers(0, 24)),
    st.tuples(st.just("merge"), st.sampled_from(["0/2", "1/2", "2/3"])),
)


@contextlib.contextmanager
def killed_at(moment):
    """Leave `out` as a kill would have, just before the run's rename or write of that number."""
    calls, others_wait = itertools.count(), threading.Lock()

    def watched(real):
        def call(target, *arguments, **options):
            is_file = not isinstance(target, int) or stat.S_ISREG(os.fstat(target).st_mode)
            if options or not is_file:  # only a workspace is reached through `options`
                return real(target, *arguments, **options)
            with others_wait:
                if next(calls) == moment:
                    shutil.copytree("out", "killed")
                return real(target, *arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "write"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield
    if Path("killed").exists():
        shutil.rmtree("out")
        os.rename("killed", "out")


class History:
    def __init__(self, run, server, jobs):
        self.run, self.server, self.jobs, self.model = run, server, jobs, "m"
        self.recorded = set()  # answers that results.jsonl has held
        self.is_settled = False

    @property
    def answers(self):
        return {name: f"{self.model} {name}{version}" for name, version in self.jobs}

    def edit(self, jobs):
        self.jobs = jobs
        self.resume({"limit": 1})

    def flag(self, model):
        self.model = model
        self.resume({"only": 0})

    def resume(self, selection):
        if "only" in selection:
            selection = {"only": [self.jobs[selection["only"] % len(self.jobs)][0]]}
        self.ask("out", forget="budget_tokens", **selection)
        self.check()
        if not selection:
            assert column(rows_of(), "id") == list(self.answers)
            assert column(rows_of(), "output") == list(self.answers.values())
            assert manifest_of()["state"] == "finished"

    def kill(self, moment):
        self.jobs = self.jobs[::-1][: len(self.jobs) - moment % 2] or self.jobs
        self.model = "mn"[moment % 3 == 0]
        with killed_at(moment):
            self.ask("out")
        self.is_settled = False
        self.note_rows()

    def merge(self, shard):
        """Run a shard elsewhere, and go on in the merger of the two folders."""
        if not self.is_settled:
            self.resume({"limit": 1})
        self.ask("shard", shard=shard)
        before = {row["output"] for row in rows_of() + rows_of("shard")} - {None}
        try:
            totals = merge([StoredRun("out"), StoredRun("shard")], Path("merged").absolute(), {})
        except UsageError:
            # Only rows of an earlier file or flag are a reason to refuse.
            assert not {row["fingerprint"] for row in rows_of()} <= self.fingerprints()
        else:
            shutil.rmtree("out")
            os.rename("merged", "out")
            assert before == set(column(rows_of(), "output")) - {None}
            assert totals.pending == len(self.jobs) - totals.ok
            self.check()
        shutil.rmtree("shard")

    def fingerprints(self):
        self.ask("unpaid", budget_tokens=0)
        found = set(column(rows_of("unpaid"), "fingerprint"))
        shutil.rmtree("unpaid")
        return found

    def ask(self, out, **options):
        self.server.requests.clear()
        kept = {"outputs": "f"}
        lines = [{"id": n, "prompt": n + v, "files": {"f": n + v}, **kept} for n, v in self.jobs]
        self.run(
            lines, out=out, resume=True, model=f"openai:{self.model}", concurrency=1, **options
        )
        asked = [f"{request.body['model']} {request.prompt}" for request in self.server.requests]
        assert len(set(asked)) == len(asked)
        assert out != "out" or not self.recorded & set(asked)

    def note_rows(self):
        rows = rows_of()
        assert len(set(column(rows, "id"))) == len(rows)
        self.recorded |= {row["output"] for row in rows if row["status"] == "ok"}

    def check(self):
        self.note_rows()
        self.is_settled = True
        assert set(column(rows_of(), "id")) <= set(self.answers)
        assert "failed" not in column(rows_of(), "status")
        if manifest_of()["state"] == "finished":
            assert "pending" not in column(rows_of(), "status")
        done = [row for row in rows_of() + read_lines("out/superseded.jsonl") if row["output"]]
        assert set(column(done, "output")) == self.recorded
        for row in done:
            texts = [e["text"] for e in read_lines(Path("out", row["trace"])) if "text" in e]
            assert texts[-1] == row["output"]
            assert Path("out", *row["artifacts"]).read_text() == row["output"].split()[1]


# Shrinking would take minutes, and a history is short as it is.
@settings(max_examples=30, phases=[Phase.generate])
@given(FILES, st.lists(STEPS, min_size=3, max_size=8))
def test_any_history_ends_with_one_row_a_job_and_no_answer_asked_twice(run, server, jobs, steps):
    for folder in ("out", "shard", "killed", "merged"):
        shutil.rmtree(folder, ignore_errors=True)
    server.script = lambda request: Say(f"{request.body['model']} {request.prompt}")
    history = History(run, server, jobs)
    for name, argument in [*steps, ("resume", {})]:
        getattr(history, name)(argument)
