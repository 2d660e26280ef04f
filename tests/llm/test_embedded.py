"""The embedded engine's plumbing, on a model that is too small to get much right."""

import importlib.util
import json
import math
import os
import random
import resource
import shutil
import signal
from pathlib import Path

import pytest

import batchrun
from tests.support.helpers import (
    cli,
    cli_json,
    column,
    missing,
    processes_with,
    rows_of,
    wait_until,
    write_jobs,
)

pytestmark = pytest.mark.embedded
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDLESS = {"prompt": "Count from 1 to 2000: 1, 2, 3, 4, 5, 6,", "max_tokens": 4000}
ENDLESS |= {"schema": {"type": "string", "minLength": 3000}}
CAPITAL = {"prompt": "What is the capital of France?", "expect": "Paris", "max_tokens": 200}


@pytest.fixture(autouse=True)
def small_model(monkeypatch):
    if importlib.util.find_spec("mistralrs") is None:
        missing("the `local` extra")
    for name, value in {"MODEL": f"local:{NAME}", "TEMPERATURE": "0", "TOOLS": "none"}.items():
        monkeypatch.setenv(f"BATCHRUN_{name}", value)


def engine_of(process):
    return processes_with(f"{NAME}\0{process.pid}\0")


def has_asked(trace="out/traces/1.jsonl"):
    return Path(trace).exists() and '"request"' in Path(trace).read_text()


def test_answers_schemas_caps_and_timeouts(capfd):
    shape = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    jobs = [
        ENDLESS | {"timeout": 2},
        CAPITAL,
        CAPITAL | {"max_tokens": 3},
        {"prompt": "Is water wet?", "schema": shape | {"additionalProperties": False}},
        {"prompt": "word " * 9000},
    ]
    rows = list(batchrun.run(jobs).results())
    assert column(rows, "reason") == ["timeout", None, "truncated", None, "context_overflow"], rows
    assert (rows[1]["passed"], rows[1]["cost_usd"], rows[2]["output_tokens"]) == (True, 0, 3)
    assert rows[3]["data"] in ({"wet": True}, {"wet": False})
    assert capfd.readouterr() == ("", "")


def test_the_engine_dies_with_a_killed_run(start):
    process = start("run", write_jobs([ENDLESS]), "-o", "out")
    wait_until(has_asked, 300)
    assert engine_of(process)
    process.kill()
    wait_until(lambda: not engine_of(process))


def test_an_engine_that_dies_is_started_again(start):
    process = start("run", write_jobs([ENDLESS, CAPITAL]), "-o", "out", "--retries", 0, "-c", 1)
    wait_until(has_asked, 300)
    os.kill(*engine_of(process), signal.SIGKILL)
    assert f"Loading {NAME}" in process.communicate(timeout=300)[1]
    assert column(rows_of(), "reason") == ["server_error", None]


def test_a_folder_that_holds_no_model_stops_the_run():
    Path("empty").mkdir()
    said = cli("run", write_jobs(["a"]), "-m", "local:./empty", expect=3).stderr
    assert "Cannot load ./empty" in said


@pytest.fixture
def large(monkeypatch):
    """Noise in more layers than are quantized at once. A sparse file makes it count as large."""
    from huggingface_hub import snapshot_download

    original = Path(snapshot_download(NAME, allow_patterns="*.json", ignore_patterns="*/*"))
    (folder := Path("large").absolute()).mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(original / name, folder)
    config = json.loads((original / "config.json").read_text())
    config |= {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": [config["vocab_size"], 256], "norm": [256]}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{i}.{n}_layernorm": [256] for n in ("input", "post_attention")}
        shapes |= {f"layers.{i}.self_attn.{n}_proj": [256, 256] for n in "qkvo"}
        shapes |= {f"layers.{i}.mlp.{n}_proj": [256, 256] for n in ("gate", "up", "down")}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    numbers = bytearray(random.Random(0).randbytes(end))
    numbers[1::2] = numbers[1::2].translate(b"\x3e\xbe" * 128)  # all near zero
    text = json.dumps(header).encode().ljust(4096)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + numbers)
    with (folder / "padding.safetensors").open("wb") as file:
        file.truncate(2**30)
    monkeypatch.setenv("BATCHRUN_MODEL", f"local:{folder}")
    monkeypatch.setenv("BATCHRUN_CACHE_DIR", os.path.abspath("cache"))
    write_jobs([{"prompt": "Hello", "max_tokens": 4}], "noise.jsonl")
    return folder


def ask(**options):
    """What the run said, and the model's answer."""
    shutil.rmtree("out", ignore_errors=True)
    said = cli("run", "noise.jsonl", "-o", "out", expect=1, **options).stderr
    (row,) = rows_of()
    assert (row["reason"], row["output_tokens"]) == ("truncated", 4), row
    return said, row["output"]


def kept():
    return list(Path("cache").rglob("*.uqff"))


def test_weights_are_quantized_once_and_again_when_they_are_stale(large):
    said, answer = ask()
    assert answer and "Quantizing" in said and "GB of memory" in said and "ollama:" in said
    said, again = ask()
    assert again == answer and "Quantizing" not in said and "Cannot keep" not in said

    with kept()[0].open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"damage")
    said, again = ask()
    assert (again, "Quantizing" in said) == (answer, True)

    (large / "model.safetensors").touch()
    assert "Quantizing" in ask()[0]

    (newer := Path("site/mistralrs-99.dist-info")).mkdir(parents=True)
    (newer / "METADATA").write_text("Name: mistralrs\nVersion: 99\n")
    paths = os.pathsep.join([os.path.abspath("site"), os.environ.get("PYTHONPATH", "")])
    assert "Quantizing" in ask(env=os.environ | {"PYTHONPATH": paths})[0]
    assert len(kept()) == 1


def test_after_a_killed_start_two_at_once_quantize_once(large, start):
    killed = start("run", "noise.jsonl", "-o", "killed")
    wait_until(lambda: processes_with(f'"}}\0{large}\0{killed.pid}\0') and drafts(), 300)
    killed.kill()
    wait_until(lambda: not processes_with(f"{large}\0{killed.pid}\0"))
    assert not list(Path("cache").rglob("record.json"))

    both = [start("run", "noise.jsonl", "-o", out) for out in "ab"]
    said = "".join(process.communicate(timeout=300)[1] for process in both)
    assert said.count("Quantizing") == 1 and "Cannot keep" not in said, said
    assert [column(rows_of(out), "output_tokens") for out in "ab"] == [[4], [4]]
    assert len(drafts()) == len(kept()) == 1

    (entry,) = cli_json("cache")["entries"]
    assert (entry["kind"], entry["source"]) == ("weights", str(large))
    assert entry["bytes"] > kept()[0].stat().st_size
    cli("cache", "--clear")
    assert not drafts()


def drafts():
    return list(Path("cache").glob("**/states/*/tmp*"))


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(large):
    Path("cache").touch()
    said, answer = ask()
    assert "Cannot keep the quantized weights" in said
    Path("cache").unlink()

    # The write fails halfway, as on a disk that fills up.
    said, again = ask(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)))
    assert "Cannot keep the quantized weights" in said
    assert (again, drafts()) == (answer, [])

    said, again = ask(env=os.environ | {"BATCHRUN_MAX_CACHE_SIZE": "1000000"})
    assert "--max-cache-size" in said and (again, drafts()) == (answer, [])
