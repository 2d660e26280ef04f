import functools

import pytest

from batchrun.llm.batches import client
from batchrun.runner import rounds
from tests.support.batch_server import MODELS, BatchServer


@pytest.fixture
def server(monkeypatch):
    """A scripted server that also takes batches. Jobs have no tools."""
    scripted = BatchServer()
    monkeypatch.setenv("BATCHRUN_MODEL", "openai:m")
    monkeypatch.setenv("BATCHRUN_TOOLS", "none")
    monkeypatch.setenv("OPENAI_BASE_URL", scripted.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", scripted.url.removesuffix("/v1"))
    monkeypatch.setattr(client, "SETTLE_S", 0.3)
    monkeypatch.setattr(rounds, "FIRST_POLL_S", 0.02)
    yield scripted
    scripted.stop()


@pytest.fixture(params=MODELS)
def vendor(request, server, monkeypatch):
    monkeypatch.setenv("BATCHRUN_MODEL", MODELS[request.param])
    return request.param


@pytest.fixture
def batch(run):
    """Run by batch in `out`, going on from whatever is there."""
    return functools.partial(run, batch=True, out="out", resume=True)
