"""What releases promised. Everything here may be added to, and nothing may change.

The fixture was written by `surface` below, run on commit 0fbf37d. It is never regenerated.
"""

import inspect
import json
import signal
from pathlib import Path

import pytest
import typer.main

import batchrun
from batchrun.cli import make_app
from tests.support.helpers import (
    FIXTURES,
    cli,
    cli_json,
    column,
    manifest_of,
    read_lines,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.server import STALL, Raw, steps
from tests.support.wire import Say, call

EVERYTHING = {
    "messages": [{"role": "user", "content": "é"}], "system": "s", "model": "ollama:x",
    "tools": ["get_current_time", "bash"], "files": {"b": "1", "a": "2"}, "inputs": ["data"],
    "outputs": ["*"], "schema": {"type": "object"}, "expect": "e", "expect_regex": "r",
    "check": "true", "check_files": {"c": ""}, "temperature": 0, "seed": 0, "think": False,
    "num_ctx": 8, "params": {"top_p": 0.1},
}  # fmt: skip
# Columns that data sets have, which must go on passing to metadata.
DATA = "image images repo patch setup score scores turns agent variant cwd answer label"


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def types_of(fields):
    return {name: type(value).__name__ for name, value in fields.items()}


def fingerprints(jobs, **options):
    run = batchrun.run(write_jobs(jobs), budget_tokens=0, sandbox="none", **options)
    return column(run.results(), "fingerprint")


def surface(server):
    Path("data").write_text("content")
    body = {"model": "x", "messages": EVERYTHING["messages"], "max_tokens": 5}
    single = [{"prompt": "a", name: value} for name, value in list(EVERYTHING.items())[1:]]
    lines = [{"custom_id": "v", "body": body}, {"custom_id": "w", "params": body}]
    prints = {
        "lines": fingerprints([{"prompt": "a"}, EVERYTHING, *single, *lines]),
        "samples": fingerprints([{"prompt": "a"}], samples=2, seed=3),
        "template": fingerprints([{"q": 1}], template="{{ q }}", expect="{{ q }}"),
        "bad": fingerprints([{"q": 1}], skip_invalid=True),
    }
    server.script = steps(call("list_files"), Say("fine", cached=1))
    job = {"id": "a", "prompt": "a", "expect": "fine", **dict.fromkeys(DATA.split(), "x")}
    cli("run", write_jobs([job]), "-o", "out", "--price", "1,1")
    functions = [batchrun.run, batchrun.arun, batchrun.load, batchrun.tool, batchrun.Run]
    functions += [batchrun.Run.results, batchrun.Run.trace]
    commands = typer.main.get_command(make_app()).commands
    header = cli("export", "out", "--format", "csv", "--to", "-").stdout.splitlines()[0]
    return {
        "names": dict.fromkeys(batchrun.__all__),
        "signatures": {f.__qualname__: parameters(f) for f in functions},
        "flags": {
            name: {
                flag: {"switch": bool(getattr(p, "is_flag", False)), "repeats": p.multiple}
                for p in command.params
                for flag in (*p.opts, *p.secondary_opts)
                if flag.startswith("-")
            }
            for name, command in commands.items()
        },
        "defaults": manifest_of()["settings"] | {"out": None},
        "columns": list(rows_of()[0]),
        "column types": types_of(rows_of()[0]),
        "metadata": rows_of()[0]["metadata"],
        "csv": dict.fromkeys(header.split(",")),
        "events": {e["kind"]: dict.fromkeys(e) for e in read_lines("out/traces/a.jsonl")},
        "run.json": types_of(manifest_of()),
        "summary": types_of(cli_json("summary", "out")),
        "diff": types_of(cli_json("diff", "out", "out")),
        "check": types_of(cli_json("check", "jobs.jsonl")),
        "fingerprints": prints,
    }


def as_far_as(now, released):
    """*now*, without what has been added since."""
    if isinstance(released, dict):
        return {name: as_far_as(now[name], released[name]) for name in released if name in now}
    return now


def test_names_signatures_flags_defaults_columns_and_fingerprints_stand(server):
    released = json.loads((FIXTURES / "released-surface.json").read_text())
    now = surface(server)
    now["columns"] = now["columns"][: len(released["columns"])]
    for name, kept in released["signatures"].items():
        # A new parameter has a default, and cannot take an old one's position.
        # One that had no default may gain one.
        now["signatures"][name] = [
            [each, kind, None if [each, kind, None] in kept else default]
            for each, kind, default in now["signatures"][name]
            if [each, kind, default] in kept or kind != "KEYWORD_ONLY" or default is None
        ]
    assert as_far_as(now, released) == released


@pytest.mark.parametrize(
    ("reply", "options", "code"),
    [
        (Say("fine"), [], 0),
        (Say("fine"), ["--expect", "other"], 0),
        (Say("fine"), ["--expect", "other", "--fail-under", 1], 1),
        (Say("cut", is_cut=True), [], 1),
        (Say("fine"), ["--max-steps", 0], 2),
        (Raw(401), [], 3),
    ],
)
def test_exit_codes_stand(server, reply, options, code):
    server.script = steps(reply)
    cli("run", write_jobs(["a"]), *options, expect=code)


def test_the_codes_of_a_lock_and_a_signal_stand(server, start):
    server.script = steps(STALL)
    runner = start("run", write_jobs(["a"]))
    wait_until(lambda: server.requests)
    cli("run", "jobs.jsonl", expect=4)
    with pytest.raises(RuntimeError):
        batchrun.run("jobs.jsonl")
    runner.send_signal(signal.SIGTERM)
    assert runner.wait(timeout=30) == 143
