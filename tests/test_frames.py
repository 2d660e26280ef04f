"""pandas and polars frames, in and out."""

import datetime
import json
import re
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import batchrun
from tests.support.helpers import column
from tests.support.wire import Say

LABELLING = {"template": "{{ text }}", "schema": {"type": "object"}}


@pytest.fixture
def labeller(server):
    """Answers with the prompt as the label, and to `a` last."""
    server.script = lambda r: Say(json.dumps({"label": r.prompt}), delay=(r.prompt == "a") / 10)


@pytest.mark.parametrize("name", ["id", "ticket"])
@pytest.mark.parametrize("ids", [[30, 2**60 + 1, 10], ["007", "7", "x"]])
def test_a_join_by_id_or_by_position_works(labeller, name, ids):
    cells = {name: ids, "text": ["a", "b", "c"]}
    frame = pd.DataFrame(cells)
    out = batchrun.run(frame, id_field=name, **LABELLING).to_pandas()
    assert (
        list(frame.merge(out, on=name)["data.label"])
        == list(out["metadata.text"])
        == ["a", "b", "c"]
    )
    frame = pl.DataFrame(cells)
    out = batchrun.run(frame.lazy(), id_field=name, **LABELLING).to_polars()
    assert frame.join(out, on=name).select("text", "data.label").sort("text").rows() == [
        (x, x) for x in "abc"
    ]
    assert out[name].to_list() == ids


def test_a_filtered_frame_gets_its_own_index_back(labeller):
    frame = pd.DataFrame({"text": ["x", "b", "a"]}).iloc[[2, 1]]
    done = batchrun.run(frame, **LABELLING)
    assert list(frame.join(done.to_pandas())["data.label"]) == ["a", "b"]
    assert list(batchrun.load(done.path).to_pandas().index) == [0, 1]
    twice = batchrun.run(frame, samples=2, **LABELLING).to_pandas()
    assert (list(twice.index), list(twice["id"])) == ([2, 2, 1, 1], ["1#1", "1#2", "2#1", "2#2"])


def test_a_named_index_is_a_column(labeller):
    frame = pd.DataFrame({"id": [5, 3], "text": ["a", "b"]}).set_index("id")
    out = batchrun.run(frame, **LABELLING).to_pandas()
    assert list(frame.merge(out, on="id")["data.label"]) == ["a", "b"]


def test_values_arrive_as_they_were_meant(server):
    cells = {"prompt": ["a", "b"], "seed": [3, None], "day": [datetime.date(2026, 1, 2), None]}
    cells |= {"n": [3, None], "tags": [["x"], None]}
    in_pandas = pd.DataFrame(cells | {"small": np.float32([0.1, np.nan])})
    in_polars = pl.DataFrame(cells | {"small": pl.Series([0.1, None], dtype=pl.Float32)})
    filled = {"day": "2026-01-02", "n": 3, "tags": ["x"], "small": 0.1}
    for frame in (in_pandas, in_polars):
        got = column(batchrun.run(frame).results(), "metadata")
        assert json.dumps(got) == json.dumps([filled, dict.fromkeys(filled)])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (
            pd.DataFrame({"prompt": ["a", None]}, index=[7, 9]),
            "jobs: row 9: the line has no prompt",
        ),
        (pl.DataFrame({"id": [1, 1], "prompt": ["a", "b"]}), "jobs: row 1: .* taken by row 0"),
        (pd.DataFrame({"prompt": [object()]}), "jobs: row 0: .*JSON can hold"),
        (pd.DataFrame([["a", "b"]], columns=["prompt"] * 2), "two columns named 'prompt'"),
    ],
)
def test_a_bad_row_goes_by_the_name_that_the_frame_prints(server, frame, message):
    with pytest.raises(ValueError, match=message):
        batchrun.run(frame)


def test_unlike_values_all_survive(server):
    server.script = lambda request: Say(request.prompt)
    answers = [
        {"n": 1, "x": 1, "mixed": 1, "big": 2**70, "tree": {"a": 1}, "list": [1]},
        {"x": 0.5, "mixed": "a", "big": 1, "tree": {"b": "c"}, "list": ["a", {"b": 1}]},
        "plain",
    ]
    done = batchrun.run([{"prompt": json.dumps(each)} for each in answers], schema={})
    out = done.to_pandas()
    assert (out["data.n"].dtype, out["passed"].dtype, out["steps"].dtype) == (
        "Int64",
        "boolean",
        "int64",
    )
    assert (list(out["data"]), list(out["data.mixed"])) == (answers, [1, "a", None])
    out = done.to_polars().select(r"^data\..*$")
    assert out.rows()[:2] == [
        (1, 1.0, "1", out["data.big"][0], {"a": 1, "b": None}, "[1]"),
        (None, 0.5, "a", out["data.big"][1], {"a": None, "b": "c"}, '["a",{"b":1}]'),
    ]
    assert [int(value) for value in out["data.big"][:2]] == [2**70, 1]


def test_a_run_with_no_rows_has_the_same_columns(run):
    empty, full = run([], allow_empty=True), run([{"prompt": "a", "expect": "a"}])
    assert empty.to_polars().schema == full.to_polars().schema
    assert list(empty.to_pandas()) == list(full.to_pandas()) == full.to_polars().columns


def test_a_missing_library_gets_its_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(ValueError, match="pip install polars"):
        run(["a"]).to_polars()


@pytest.mark.anyio
async def test_each_cell_of_a_notebook_gets_its_bar(server, capsys):
    frame = pd.DataFrame({"prompt": ["a", "b"], "temperatur": 1})
    done = batchrun.run(frame, progress=True)
    await batchrun.arun(frame, progress=True)
    done.score(expect="a", progress=True)
    out, shown = capsys.readouterr()
    assert len(re.findall(r"2/2 [^\r\n]*2 ok[^\r\n]*\n", shown)) == 3
    assert (out, shown.count("warning: 'temperatur'")) == ("", 2)
