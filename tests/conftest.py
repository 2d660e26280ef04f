import gc
import itertools
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import batchrun
from tests.support import warm
from tests.support.helpers import COMMAND, write_jobs
from tests.support.server import Server

# The tests start the command hundreds of times, and each would compile it anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
warm.skip_syncs()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two workers a core, since many tests spend their time waiting."""
    return 2 * (os.cpu_count() or 1)


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """The libraries that tests import are large, and collections would keep walking them."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    gc.enable()


@pytest.fixture(autouse=True, scope="session")
def signals_as_in_the_foreground():
    """`nohup` and `&` have some ignored, which every process that a test starts would inherit."""
    stopping = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stopping)
    for number in stopping:
        if signal.getsignal(number) is signal.SIG_IGN:
            # The suite stays as deaf as it was asked to be, but a handler is not inherited.
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has a folder and a TMPDIR of its own, and none of the user's settings or keys."""
    for name in list(os.environ):
        if name.startswith(
            ("BATCHRUN_", "OPENAI_", "ANTHROPIC_", "OLLAMA_", "AZURE_OPENAI_")
        ) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("BATCHRUN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def with_python(tmp_path_factory):
    """Settings that give commands this Python and its packages.

    A run reads all of its --venv, so that is an empty one which points to them.
    """
    venv.create(folder := tmp_path_factory.mktemp("venv"), symlinks=True)
    [site], packages = folder.glob("lib/*/site-packages"), Path(pytest.__file__).parents[1]
    (site / "packages.pth").write_text(str(packages))
    return {"venv": folder, "allow_read": packages, "env": "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server(monkeypatch):
    """A scripted server, which every provider's address names. The model is openai:m."""
    scripted = Server()
    monkeypatch.setenv("BATCHRUN_MODEL", "openai:m")
    monkeypatch.setenv("OPENAI_BASE_URL", scripted.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", scripted.url.removesuffix("/v1"))
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{scripted.port}")
    yield scripted
    scripted.stop()


@pytest.fixture
def other():
    """A second scripted server, which no variable names."""
    scripted = Server()
    yield scripted
    scripted.stop()


@pytest.fixture
def run(server):
    """Run jobs through the public API, into a new folder unless `out` is given."""
    numbers = itertools.count()

    def run_jobs(jobs, **options):
        options.setdefault("out", f"run{next(numbers)}")
        return batchrun.run(jobs if isinstance(jobs, str) else write_jobs(jobs), **options)

    return run_jobs


@pytest.fixture
def one(run):
    """Run a single job with these fields, and return its row."""

    def run_one(settings=None, **fields):
        job = fields if "messages" in fields else {"prompt": "go", **fields}
        (row,) = run([job], **(settings or {})).results()
        return row

    return run_one


@pytest.fixture
def start():
    """Start the command in the background. It is killed when the test ends.

    With *options*, which are subprocess's, it gets a new interpreter.
    """
    started = []

    def start_command(*arguments, **options):
        words = list(map(str, arguments))
        if options:
            usual = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen([*COMMAND, *words], **usual | options))
        else:
            started.append(warm.Command(words))
        return started[-1]

    yield start_command
    for process in started:
        with process:
            process.kill()
