import contextlib
import json
import os
import secrets
import sqlite3
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from batchrun.store.ledger import snapshot
from tests.support import warm

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "batchrun"]

# Text that must stay text.
MARKUP = '</script><img src=x onerror="document.title=1"><b>bold</b>'
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\u202e"


def write_jobs(jobs, path="jobs.jsonl"):
    """Write jobs to a file. A string stands for a job with that id and prompt."""
    lines = [
        json.dumps({"id": job, "prompt": job} if isinstance(job, str) else job) for job in jobs
    ]
    Path(path).write_text("".join(line + "\n" for line in lines))
    return str(path)


def numbered(count):
    return [f"j{number}" for number in range(count)]


def read_lines(path):
    """The whole lines of a JSONL file."""
    data = Path(path).read_bytes() if Path(path).exists() else b""
    return [json.loads(line.decode()) for line in data.split(b"\n")[:-1]]


def rows_of(folder="out"):
    return read_lines(Path(folder, "results.jsonl"))


def manifest_of(folder="out"):
    return json.loads(Path(folder, "run.json").read_text())


def in_ledger(query, folder="out"):
    """One value from a run's ledger, also while the run is live. None if it has none yet."""
    with (
        contextlib.suppress(sqlite3.Error, OSError),
        snapshot(Path(folder, "ledger.sqlite")) as uri,
        contextlib.closing(sqlite3.connect(uri, uri=True)) as db,
    ):
        return db.execute(query).fetchone()[0]


def saved_answers(folder="out"):
    return in_ledger("SELECT count(*) FROM answers WHERE outcome", folder) or 0


def has_batch_work(folder="out"):
    return in_ledger("SELECT EXISTS (SELECT 1 FROM requests UNION SELECT 1 FROM batches)", folder)


def column(rows, name):
    return [row[name] for row in rows]


def cli(*arguments, expect=0, **options):
    """Run the command. With *options*, which are subprocess's, it gets a new interpreter."""
    words = list(map(str, arguments))
    if options:
        done = subprocess.run(
            [*COMMAND, *words], capture_output=True, text=True, timeout=300, **options
        )
    else:
        done = warm.run(words, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == expect, done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def on_terminal(*arguments):
    """What the command writes when both of its streams are a terminal."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(ours, 2**16):
                shown += data
    os.close(ours)
    return shown.decode()


@contextlib.contextmanager
def full_pipe():
    """Both ends of a pipe that takes no more."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(1000):
            os.write(writing, b"x" * 4096)
    os.set_blocking(writing, True)
    with open(reading) as reader, open(writing, "w") as writer:
        yield reader, writer


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


def missing(what):
    """Skip for want of a program, except in CI, which installs them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def long_nap():
    """Seconds for `sleep` that outlast any wait, and that no other process has in its arguments."""
    return f"300.{secrets.randbelow(10**15):015}"


def processes_with(marker):
    """Ids of live processes whose command line holds *marker*. One in mid-exec has none."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
        except OSError:
            continue
    return found
