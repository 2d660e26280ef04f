"""An env file has the same say as the environment, also in which config file is read."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("line", "system"),
    [("", "found"), ("BATCHRUN_UNTRUSTED=1", None), ("BATCHRUN_CONFIG=mine.toml", "named")],
)
@pytest.mark.parametrize("is_empty_outside", [False, True])
def test_it_decides_which_config_applies(one, server, monkeypatch, line, system, is_empty_outside):
    Path("batchrun.toml").write_text('system = "found"')
    Path("mine.toml").write_text('system = "named"')
    Path("vars").write_text(line)
    if is_empty_outside:
        monkeypatch.setenv("BATCHRUN_UNTRUSTED", "")
    one({"env_file": "vars"})
    first = server.requests[0].messages[0]
    assert (first["content"] if first["role"] == "system" else None) == system


def test_a_named_config_may_name_it_and_the_environment_wins(one, server, monkeypatch):
    Path("mine.toml").write_text('env_file = "vars"\nseed = 1\nsystem = "config"')
    Path("vars").write_text("BATCHRUN_SEED=2\nBATCHRUN_SYSTEM=file")
    monkeypatch.setenv("BATCHRUN_SEED", "3")
    one({"config": "mine.toml"})
    assert (server.requests[0].body["seed"], server.requests[0].messages[0]["content"]) == (
        3,
        "file",
    )
