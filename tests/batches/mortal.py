"""Runs the command once for each line of standard input, and has it kill itself at a given step.

A step is either side of a write to disk, of a use of the ledger, or of an HTTP call.
"""

import contextlib
import itertools
import json
import os
import signal
import sys

from batchrun import cli
from batchrun.llm.batches import calls, client
from batchrun.runner import rounds
from batchrun.store import ledger
from tests.support import warm


def die_at(last):
    steps = itertools.count(1)

    @contextlib.contextmanager
    def step():
        if next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        yield
        if next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    on_disk, reply = ledger.Ledger.change, calls.Calls._reply

    @contextlib.contextmanager
    def using_the_ledger(self):
        with step(), on_disk(self):
            yield

    @contextlib.asynccontextmanager
    async def calling(self, request):
        with step():
            async with reply(self, request) as response:
                yield response

    ledger.Ledger.change, calls.Calls._reply = using_the_ledger, calling
    for name in ("write", "pwrite", "fsync", "rename", "unlink"):
        setattr(os, name, step()(getattr(os, name)))


if __name__ == "__main__":
    # The server has dealt with a call before its reply is lost, and before the next run starts.
    client.SETTLE_S, rounds.FIRST_POLL_S, calls.backoff_s = 0, 0.001, lambda *_: 0
    warm.load()
    for line in sys.stdin:
        folder, sys.argv[1:], last = json.loads(line)
        if not (pid := os.fork()):
            os.chdir(folder)
            os.dup2(log := os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            os.dup2(log, 2)
            signal.alarm(60)
            die_at(last)
            try:
                cli.main()
            except SystemExit as exc:
                os._exit(exc.code or 0)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
