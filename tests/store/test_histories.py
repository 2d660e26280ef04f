"""Whatever is done to a run folder: one row a job; no answer lost, shared, stale or paid twice."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import threading
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import batchrun
from batchrun.core.errors import RunStopped, UsageError
from batchrun.runner import rounds
from batchrun.runner.merge import merge
from batchrun.store.ledger import Ledger
from batchrun.store.reader import StoredRun
from tests.support.batch_server import BatchServer
from tests.support.helpers import column, manifest_of, read_lines, rows_of, write_jobs
from tests.support.wire import Say

# A job is an id or none, and a prompt that it may share with others.
FILES = st.lists(
    st.tuples(st.sampled_from([None, None, "a", "b", "c"]), st.sampled_from("xyz")),
    min_size=1,
    max_size=5,
    unique_by=lambda job: job[0] or object(),
)
SELECTIONS = st.sampled_from(
    [{}, {}, {"shard": "0/2"}, {"shard": "1/3"}, {"limit": 1}, {"limit": 2}, {"budget_tokens": 0}]
)
WORDS = st.sampled_from("mnxy")
STEPS = st.one_of(
    st.tuples(st.just("resume"), FILES, SELECTIONS),
    st.tuples(st.just("set_model"), st.sampled_from("mn"), SELECTIONS),
    st.tuples(st.just("set_rule"), WORDS),
    st.tuples(st.just("score"), WORDS),
    st.tuples(st.just("submit"), FILES),
    st.tuples(st.just("next_night"), FILES, st.integers(0, 40)),
    st.tuples(st.just("merge"), st.sampled_from(["0/2", "1/2", "2/3"])),
    st.tuples(st.just("kill"), FILES, st.integers(0, 40)),
    st.tuples(st.just("fill_disk"), FILES, st.integers(0, 30)),
)


@pytest.fixture
def server(monkeypatch):
    scripted = BatchServer()
    monkeypatch.setenv("OPENAI_BASE_URL", scripted.url)
    monkeypatch.setattr(rounds, "FIRST_POLL_S", 0.001)
    yield scripted
    scripted.stop()


@contextlib.contextmanager
def before_each_write(act):
    """Call *act* with the number of each change to a file or the ledger, which it may keep from."""
    calls, others_wait = itertools.count(), threading.RLock()

    def watched(real):
        def call(target, *arguments, **options):
            is_file = not isinstance(target, int) or stat.S_ISREG(os.fstat(target).st_mode)
            if options or not is_file:  # only a workspace is reached through `options`
                return real(target, *arguments, **options)
            with others_wait:
                act(next(calls))
                return real(target, *arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "write", "link"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(Ledger, "change", watched(Ledger.change))
        yield


class History:
    """What must hold of the folder `out`."""

    def __init__(self, server, jobs):
        self.server, self.jobs = server, jobs
        self.model, self.rule, self.scored_by = "m", "x", None
        self.paid = Counter()  # by model and prompt, of answers that the folder should have
        self.most_wanted = Counter()
        self.seen = set()  # the answers that it has had in a row
        self.has_batch = False
        self.ask("out", limit=0, **self.flags)

    @property
    def flags(self):
        """Given only to a new folder, or as they change."""
        return {"model": f"openai:{self.model}", "expect": self.rule, "tools": "none"}

    def resume(self, jobs=None, selection=None, **flags):
        self.jobs = jobs or self.jobs
        self.has_batch &= bool(selection)
        self.count(self.ask("out", **selection or {}, **flags))
        self.check(is_complete=not selection)

    def set_model(self, model, selection):
        self.model = model
        self.resume(None, selection, model=f"openai:{model}")

    def set_rule(self, word):
        self.rule, self.scored_by = word, None
        self.resume(expect=word)

    def score(self, word):
        self.resume(None, {"limit": 1})
        self.scored_by = word
        batchrun.load("out").score(expect=word)
        self.check(is_complete=False)

    def submit(self, jobs):
        self.jobs, self.has_batch, self.server.is_holding = jobs, True, True
        before = set(self.server.batches)
        self.ask("out", batch=True, wait=False)
        self.server.is_holding = False
        new = (batch for name, batch in self.server.batches.items() if name not in before)
        bodies = (body for batch in new for _, body in batch.entries)
        self.count([(body["model"], body["messages"][-1]["content"]) for body in bodies])
        self.check(is_complete=False)

    def next_night(self, jobs, moment):
        """A new folder reuses this one. It is killed, and finished before the old one goes."""
        self.resume()
        self.jobs, self.scored_by = jobs, None
        os.rename("out", "old")
        self.most_wanted |= self.paid
        self.paid = Counter(tuple(answer.split()[:2]) for answer in self.seen)
        self.seen = set()
        self.kill(jobs, moment, reuse="old", **self.flags)
        self.resume(reuse="old", **self.flags)
        shutil.rmtree("old")
        self.paid = Counter(tuple(answer.split()[:2]) for answer in self.seen)
        self.most_wanted = self.paid.copy()

    def merge(self, shard):
        """Run a shard elsewhere, and go on in the merger of the two folders."""
        self.resume(None, {} if self.has_batch else {"limit": 1})
        asked = self.ask("shard", shard=shard, reuse="out", **self.flags)
        try:
            merge([StoredRun("out"), StoredRun("shard")], Path("merged").absolute(), {})
        except UsageError:  # only rows of an earlier file or flag are a reason to refuse
            theirs = {row["id"]: row["request_key"] for row in rows_of("shard")}
            ours = {row["id"]: row["request_key"] for row in rows_of() if row["output"]}
            assert any(ours.get(name, key) != key for name, key in theirs.items())
        else:
            shutil.rmtree("out")
            os.rename("merged", "out")
            self.paid.update(asked)
            self.most_wanted |= self.paid  # a shard leaves spare answers to others
            self.check(is_complete=False)
        shutil.rmtree("shard")

    def kill(self, jobs, moment, **flags):
        """Leave the folder as a kill would have, just before the write of that number."""
        if self.has_batch:  # the vendor cannot be put back
            self.resume()
        self.jobs, sent = jobs, []

        def copy(number):
            if number == moment:
                shutil.copytree("out", "killed")
                sent.append(len(self.server.requests))

        with before_each_write(copy):
            asked = self.ask("out", **flags)
        if sent:
            shutil.rmtree("out")
            os.rename("killed", "out")
        self.count(asked[: sent[0]] if sent else asked, in_flight=len(sent))
        self.note_rows()

    def fill_disk(self, jobs, moment):
        if self.has_batch:
            self.resume()

        def refuse(number):
            if number >= moment:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        self.jobs = jobs
        with before_each_write(refuse), contextlib.suppress(RunStopped):
            self.ask("out")
        self.count(self.asked(), in_flight=1)
        self.note_rows()

    def ask(self, out, **options):
        self.server.requests.clear()
        lines = [{"id": n, "prompt": p, "files": {"f": p}, "outputs": "f"} for n, p in self.jobs]
        forget = ["budget_tokens", "batch", "wait", "reuse"]
        batchrun.run(
            write_jobs(lines), out=out, resume=True, concurrency=1, forget=forget, **options
        )
        return self.asked()

    def asked(self):
        return [(request.body["model"], request.prompt) for request in self.server.requests]

    def count(self, asked, in_flight=0):
        self.most_wanted |= Counter((self.model, prompt) for _, prompt in self.jobs)
        self.paid.update(asked)
        assert self.paid <= self.most_wanted
        self.paid.subtract(asked[len(asked) - in_flight :])

    def note_rows(self):
        rows = rows_of()
        answers = [row["output"] for row in rows if row["output"]]
        assert len(set(column(rows, "id"))) == len(rows)
        assert len(set(answers)) == len(answers)
        self.seen.update(answers)

    def check(self, is_complete):
        self.note_rows()
        rows, ids = rows_of(), [name or str(n) for n, (name, _) in enumerate(self.jobs, 1)]
        assert set(column(rows, "id")) <= set(ids)
        assert "failed" not in column(rows, "status")
        assert manifest_of()["state"] != "finished" or "pending" not in column(rows, "status")
        done = [row for row in rows + read_lines("out/superseded.jsonl") if row["output"]]
        assert self.seen <= set(column(done, "output"))
        self.seen.update(column(done, "output"))
        for row in done:
            texts = [e["text"] for e in read_lines(Path("out", row["trace"])) if "text" in e]
            assert texts[-1] == row["output"]
            assert Path("out", *row["artifacts"]).read_text() == row["output"].split()[1]
        if is_complete:
            wanted = [[self.model, prompt] for _, prompt in self.jobs]
            assert (column(rows, "id"), manifest_of()["state"]) == (ids, "finished")
            assert [row["output"].split()[:2] for row in rows] == wanted
            assert column(rows, "passed") == [(self.scored_by or self.rule) in w for w in wanted]


# Shrinking would take minutes, and a history is short as it is.
@settings(max_examples=int(os.environ.get("TEST_HISTORIES", 30)), phases=[Phase.generate])
@given(FILES, st.lists(STEPS, min_size=3, max_size=8))
def test_any_history(server, jobs, steps):
    for folder in ("out", "old", "shard", "killed", "merged"):
        shutil.rmtree(folder, ignore_errors=True)
    serials = itertools.count()
    server.script = lambda r: Say(f"{r.body['model']} {r.prompt} {next(serials)}")
    history = History(server, jobs)
    for name, *arguments in [*steps, ("resume",)]:
        getattr(history, name)(*arguments)
