"""Files as people save them."""

import codecs
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchrun.core import jsontext
from batchrun.inputs import lines
from tests.support.helpers import cli, column, read_lines, rows_of

CLEAN = '{"id": "a", "prompt": "café"}\n{"id": "b", "prompt": "x\u2028y\u0085z"}\n'.encode()
GOOD = b'{"prompt": "fine"}\n'


def saved(data):
    Path("jobs.jsonl").write_bytes(data)
    return "jobs.jsonl"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN,
        codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\n" + codecs.BOM_UTF8),
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n \t\n" + CLEAN.replace(b"\n", b"\n\r\n"),
        CLEAN.rstrip(),
        gzip.compress(CLEAN, mtime=0),
        CLEAN.replace(b'"prompt"', b'"Prompt"').replace(b'"id"', b'"ID"'),
    ],
)
def test_a_file_saved_another_way_gives_the_same_rows(run, data):
    rows = list(run(saved(data)).results())
    assert column(rows, "id") == ["a", "b"]
    assert column(rows, "output") == ["echo: café", "echo: x\u2028y\u0085z"]


@pytest.mark.parametrize(
    ("data", "line", "cause"),
    [
        (b"", 1, "--allow-empty"),
        (b'[{"prompt": "a"}]', 1, "JSON array"),
        (b'[\n{"prompt": "a"}\n]', 1, "JSON array"),
        (b'{\n  "prompt": "a"\n}', 1, "pretty-printed"),
        (CLEAN.decode().encode("utf-16"), 1, "UTF-16"),
        (CLEAN.decode().encode("utf-16-le"), 1, "UTF-16"),
        (GOOD + '{"prompt": "café"}'.encode("cp1252"), 2, "not UTF-8"),
        (GOOD.replace(b"\n", b"\r") * 2, 1, "CR alone"),
        (GOOD + b"\n{'prompt': 'a'}", 3, "double quotes"),
        (GOOD + b'{"prompt": "a"},', 2, "follows the object"),
        (GOOD + b'{"prompt": "a', 2, "does not end"),
        (b"# jobs\n" + GOOD, 1, "no comments"),
        (b"id,prompt\n", 1, "is not JSON"),
        (b'"just text"', 1, "not a JSON object"),
        (b'{"prompt": "a", "prompt": "b"}', 1, "twice"),
        (b'{"prompt": "a", "Prompt": "b"}', 1, "twice"),
        (b'{"id": 7, "prompt": "a"}\n{"id": "7", "prompt": "b"}', 2, "taken by line 1"),
        (b'{"id": 2, "prompt": "a"}\n' + GOOD, 2, "has no id"),
        (b'{"prompt": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}", 1, "100 deep"),
        (b"[" * 200_000, 1, "100 deep"),
        (b'{"prompt": "a", "x": ' + b"9" * 5000 + b"}", 1, "300 digits"),
    ],
    ids=range(21),
)
def test_a_bad_file_is_refused_with_its_line_and_cause(run, server, data, line, cause):
    with pytest.raises(ValueError, match=f"(?m)^jobs.jsonl:{line}: .*{cause}"):
        run(saved(data), out="out")
    assert not server.requests
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "data", [b'[\r\n{"prompt": "a"},\n{"prompt": "b"}\n]', b'{\n"prompt": "a"\n}']
)
def test_json_spread_over_lines_gets_one_message_and_is_not_skipped(server, data):
    said = cli("run", saved(data), "--skip-invalid", expect=2).stderr
    assert (said.count("\n"), "jq -c" in said, server.requests) == (1, True, [])


def test_a_role_may_have_spaces_and_capitals(one):
    assert one(messages=[{"role": " User ", "content": "hi"}])["output"] == "echo: hi"


def test_nesting_of_exactly_the_limit_is_accepted(run):
    (row,) = run(saved(b'{"prompt": "a", "x": ' + b"[" * 99 + b"]" * 99 + b"}")).results()
    assert row["status"] == "ok"


def test_twenty_problems_are_listed_and_the_exit_code_is_2(server):
    done = cli("run", saved(GOOD + b"{}\n" * 50), expect=2)
    assert done.stderr.count("jobs.jsonl:") == 20
    assert (done.stdout, server.requests) == ("", [])


def test_an_overlong_line_is_refused_or_skipped(run):
    path = saved(b'{"prompt": "' + b"x" * lines.MAX_LINE_BYTES + b'"}\n' + GOOD)
    with pytest.raises(ValueError, match=":1: the line is over 32 MiB"):
        run(path)
    assert column(run(path, skip_invalid=True).results(), "reason") == ["invalid_job", None]


def test_skip_invalid_gives_each_bad_line_a_row_with_an_id_of_its_own(server):
    data = b'{"id":"a"}\n\xff\n{"id":2,"prompt":"x"}\n{"id":2,"prompt":"y"}\n' + GOOD
    cli("run", saved(data), "--skip-invalid", "-o", "out", expect=1)
    assert column(rows_of(), "id") == ["a", "bad-line-2", "2", "4", "5"]
    assert column(rows_of(), "status") == ["failed", "failed", "ok", "failed", "ok"]
    assert rows_of()[1]["error"].startswith("jobs.jsonl:2: ")
    assert "\ufffd" in Path("out/jobs.jsonl").read_text()


def test_lone_surrogates_are_replaced_with_a_warning_and_nan_is_null(run):
    data = rb'{"prompt": "a\ud83d b\ud83d\ude00", "score": NaN, "big": 1e999}'
    (row,) = run(saved(data)).results()
    assert row["output"] == "echo: a\ufffd b\U0001f600"
    assert "surrogate" in row["warnings"][0]
    assert row["metadata"] == {"score": None, "big": None}


def test_standard_input_and_an_empty_file(server):
    done = cli("run", "-", input=GOOD.decode())
    assert "/runs/stdin/" in done.stdout
    assert read_lines("runs/stdin.latest/jobs.jsonl") == [{"prompt": "fine"}]
    cli("run", "-", "--allow-empty", "-o", "out", input="")
    assert Path("out/results.jsonl").read_bytes() == b""


@pytest.mark.parametrize(
    ("path", "said"), [("absent.jsonl", "Cannot read absent.jsonl"), (".", ".: there are no files")]
)
def test_a_path_that_has_no_rows_is_named(server, path, said):
    assert said in cli("run", path, expect=2).stderr


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_any_objects_survive_being_written_and_read(rows, as_ascii, crlf):
    text = ("\r\n" if crlf else "\n").join(json.dumps(row, ensure_ascii=as_ascii) for row in rows)
    read = [lines.decode(line) for _, line in lines.split(io.BytesIO(text.encode()))]
    assert read == [(row, False) for row in rows]


@given(st.binary() | st.text('{}[]":,\\ud83NaN1e ').map(lambda text: f'{{"a":"{text}"}}'.encode()))
def test_any_bytes_give_a_storable_object_or_an_explanation(line):
    try:
        row, _ = lines.decode(line)
    except ValueError as error:
        assert str(error).endswith(".")
    else:
        assert json.loads(jsontext.encode(row)) == row
