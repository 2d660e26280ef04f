"""Every job under each combination of settings."""

import json
from pathlib import Path

import pytest

from tests.support.helpers import cli, column, manifest_of, rows_of, write_jobs
from tests.support.wire import Say

JOBS = [{"id": "a", "prompt": "x"}, {"id": "b", "prompt": "y"}]
MODELS = ("--vary", "model=openai:A", "--vary", "model=openai:B")


def test_each_job_runs_under_each_combination(server):
    server.script = lambda r: Say(f"{r.body['model']} {r.messages[0]['content']} {r.body['seed']}")
    Path("b.j2").write_text("B: {{ q }}\n")
    cli(
        "run", write_jobs([{"id": "j", "q": "why"}]), "-o", "out", "--samples", 2, "--seed", 1,
        "--vary", "template=@b.j2", *MODELS, "--vary", "template=Say, {{ q }}",
    )  # fmt: skip
    rows = rows_of()
    assert column(rows, "output") == [
        f"{model} {prompt} {seed}"
        for prompt in ("B: why", "Say, why")
        for model in "AB"
        for seed in (1, 2)
    ]
    assert (rows[3]["id"], rows[3]["variant"]) == (
        "j@model=openai:B,template=b.j2#2",
        "model=openai:B,template=b.j2",
    )
    # Names are part of ids, so another digest would make users pay again.
    assert rows[4]["variant"] == "model=openai:A,template=Say q~49fbbdac"
    assert (column(rows, "index"), set(column(rows, "source_id"))) == (list(range(8)), {"j"})


@pytest.mark.parametrize("jobs", [JOBS, [{"prompt": "same"}] * 2])
def test_adding_a_value_or_respelling_the_rest_repeats_nothing(run, server, jobs):
    first = ["temperature=0", "temperature=0.5", "max_tokens=10"]
    run(jobs, vary=first, out="out")
    later = {"max-tokens": [5, 10], "temperature": [0.5, 0.0]}
    rows = list(run(jobs, vary=later, out="out", resume=True).results())
    assert [request.body["max_tokens"] for request in server.requests] == [10] * 4 + [5] * 4
    assert column(rows, "status") == ["ok"] * 8


def test_a_row_passes_to_another_variant_only_if_its_own_is_gone_and_it_fits(run, server):
    for values in (["max_tokens=10"], ["max_tokens=10", "max_tokens=20"], ["max_tokens=30"]):
        run(["x"], vary=values, out="out", resume=True)
    run(["x"], vary="max_tokens=2", out="out", resume=True)
    assert [request.body["max_tokens"] for request in server.requests] == [10, 20, 2]


def test_a_varied_value_replaces_the_lines_own_with_a_warning(server):
    Path("batchrun.toml").write_text(
        "params.top_k = 1\n[vary]\nparams.top_p = [0.1, 0.9]\nsystem = ['new']\nseed = 3"
    )
    chat = [{"role": "system", "content": "old"}, {"role": "user", "content": "x"}]
    jobs = [{"messages": chat, "seed": 9, "params": {"top_p": 1, "n": 1}}]
    done = cli("run", write_jobs(jobs), "-c", 1)
    bodies = [request.body for request in server.requests]
    assert [[body[key] for key in ("top_p", "top_k", "n", "seed")] for body in bodies] == [
        [0.1, 1, 1, 3],
        [0.9, 1, 1, 3],
    ]
    assert column(bodies[0]["messages"], "content") == ["new", "x"]
    assert done.stderr.count("--vary replaces it") == 3


def test_a_varied_system_prompt_is_filled_from_the_row(run, server):
    vary = {"system": ["", "Be {{ mood }}."], "tools": ["none", "none"]}
    run([{"mood": "kind"}], template="go", vary=vary, concurrency=1)
    assert [column(r.messages, "content") for r in server.requests] == [["go"], ["Be kind.", "go"]]


@pytest.mark.parametrize(
    ("selection", "indexes"),
    [
        ({"only": "b"}, [4, 5, 6, 7]),
        ({"only": "a@seed=2"}, [2, 3]),
        ({"only": "a@seed=2#2"}, [3]),
        ({"limit": 3}, [0, 1, 2]),
        ({"shard": "1/3"}, [1, 4, 7]),
    ],
)
def test_selection_counts_each_variant_and_sample(run, selection, indexes):
    rows = run(JOBS, vary={"seed": [1, 2]}, samples=2, **selection).results()
    assert column(rows, "index") == indexes


def test_a_merge_knows_how_many_jobs_the_matrix_has(server):
    cli("run", write_jobs(JOBS), *MODELS, "--shard", "0/2", "-o", "half")
    cli("merge", "half", "--out", "out")
    assert manifest_of()["totals"]["pending"] == 2
    cli("run", "jobs.jsonl", *MODELS, "-o", "out", "--resume")
    assert (len(rows_of()), len(server.requests)) == (4, 4)


def test_check_counts_the_matrix(server):
    found = json.loads(
        cli("check", write_jobs(JOBS), "--vary", "seed=1", "--vary", "seed=2", "--json").stdout
    )
    assert (found["jobs"], server.requests) == (4, [])


def test_varied_models_go_to_their_own_endpoints(run, server, other):
    endpoints = {"lab": {"protocol": "openai-chat", "base_url": other.url}}
    rows = run(["x"], vary={"model": ["lab:big", "small"]}, endpoints=endpoints).results()
    assert column(rows, "model") == ["lab:big", "openai:small"]
    assert [[r.body["model"] for r in s.requests] for s in (other, server)] == [["big"], ["small"]]


def test_a_vendors_line_takes_a_varied_model_and_no_other_request_field(run, server):
    line = {
        "custom_id": "c",
        "body": {"model": "z", "messages": [{"role": "user", "content": "x"}]},
    }
    run([line], vary={"model": ["A", "B"]})
    assert sorted(request.body["model"] for request in server.requests) == ["A", "B"]
    with pytest.raises(ValueError, match="--vary cannot set its temperature"):
        run([line], vary="temperature=1")


def test_a_line_may_be_bad_under_one_variant_alone(run):
    Path("jobs.jsonl").write_text('{"a": "x"}\nnonsense\n')
    vary = {"template": ["{{ a }}", "{{ b }}"]}
    with pytest.raises(ValueError, match=r":1: under template=b~.*\n.*:2: 'nonsense'[^\n]*$"):
        run("jobs.jsonl", vary=vary)
    rows = list(run("jobs.jsonl", vary=vary, skip_invalid=True).results())
    assert column(rows, "status") == ["ok", "failed", "failed", "failed"]
    assert len(set(column(rows, "id"))) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vary": "concurrency=2"}, "cannot set 'concurrency'"),
        ({"vary": "prompt=a"}, "Did you mean template"),
        ({"vary": "seed=x"}, "--vary seed must be a whole number"),
        ({"vary": {"seed": []}}, "no value for seed"),
        ({"vary": "params.model=x"}, "cannot set 'model'"),
        ({"vary": "tools=rm"}, "not one of"),
        ({"vary": "template={{ a"}, "--template, line 1"),
        ({"vary": ["model=openai:m", "model=groq:m"]}, "GROQ_API_KEY"),
        ({"vary": ["model=openai:m", "model=anthropic"]}, "--vary model 'anthropic' names no"),
        ({"vary": "seed=1", "fill": "seed={{ n }}"}, "both set seed"),
        ({"vary": dict.fromkeys(("seed", "max_steps"), tuple(range(1, 102)))}, "10,201 comb"),
    ],
)
def test_a_matrix_that_cannot_run_is_refused_before_any_request(run, server, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(["x"], **options)
    assert not server.requests
