"""Tables as people save them, in each format."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import subprocess
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

import batchrun
from batchrun.inputs.readers import array, formats
from batchrun.inputs.readers.rows import Reading, Unreadable
from batchrun.settings.declarations import Settings
from tests.support.helpers import COMMAND, cli, column, manifest_of, read_lines, rows_of

TABLE = [
    ["id", "Ticket text", "team"],
    ["007", 'café, "two"\nlines; more', "a"],
    ["12345678901234567890", " =1+1", ""],
]
RECORDS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
TEMPLATE = "{{ row['Ticket text'] }}/{{ team }}"


def delimited(rows=TABLE, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue().encode(encoding)


def workbook(*rows, **sheets):
    book = openpyxl.Workbook()
    book.active.title = "Empty"
    for title, lines in (sheets or {"Data": rows}).items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def saved(name, data):
    Path(name).write_bytes(data)
    return name


def read(name, data, **settings):
    reading = Reading(Settings(**settings), ".", lambda warning: None)
    with formats.opened(io.BufferedReader(io.BytesIO(data)), name, reading) as (_, rows):
        return [json.loads(row.line) for row in rows]


TITLED = [["Tickets, March"], ["team", "all"], [], *TABLE]
SAVED = {
    "clean.csv": delimited(),
    "LOUD.CSV": delimited(),
    "semicolons.csv": delimited(delimiter=";"),
    "declared.csv": b"sep=;\n" + delimited(delimiter=";"),
    "marked.csv": delimited(encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "windows.csv": delimited().replace(b"\n", b"\r\n"),
    "mac.csv": delimited().replace(b"\n", b"\r"),
    "gaps.csv": delimited([[], TABLE[0], ["", "", ""], TABLE[1], [" "], TABLE[2], []]),
    "titled.csv": delimited(TITLED, delimiter=";"),
    "margins.csv": delimited([["", *row, "", ""] for row in TABLE]),
    "joined.csv": delimited(TABLE[:2], "utf-8-sig") + delimited(TABLE[::2], "utf-8-sig"),
    "tabs.tsv": delimited(delimiter="\t"),
    "unicode.tsv": delimited(encoding="utf-16", delimiter="\t"),
    "packed.csv.gz": gzip.compress(delimited()),
    "packed.jsonl.GZ": gzip.compress("\n".join(map(json.dumps, RECORDS)).encode()),
    "lines.csv": "\n".join(map(json.dumps, RECORDS)).encode(),
    "lines.json": "\n".join(map(json.dumps, RECORDS)).encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "book.xlsx": workbook(*TABLE),
    "titled.xlsx": workbook(*([None, *row] for row in TITLED)),
    "sheets.xlsx": workbook(Notes=[["Read me"]], Teams=[["team"], ["a"]], Data=TABLE),
    "table.parquet": parquet(pa.Table.from_pylist(RECORDS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_jobs_and_so_does_the_copy(server, name):
    done = batchrun.run(saved(name, SAVED[name]), template=TEMPLATE)
    assert done.path.parent.name == name.partition(".")[0]
    assert read_lines(done.path / "jobs.jsonl") == RECORDS
    rows = list(done.results())
    assert column(rows, "id") == ["007", "12345678901234567890"]
    assert column(rows, "output") == ['echo: café, "two"\nlines; more/a', "echo:  =1+1/"]
    batchrun.run(done.path / "jobs.jsonl", template=TEMPLATE, out=done.path, resume=True)
    assert len(server.requests) == 2


def test_what_was_left_out_is_said(run):
    run(saved("t.xlsx", workbook(Notes=[["Hello"]], Data=TITLED)), template=TEMPLATE, out="out")
    sheet, title, gap = manifest_of()["warnings"]
    assert "Only the sheet 'Data'" in sheet
    assert "Row 4 is taken as the header" in title
    assert "'team' has empty cells, the first in row 6" in gap


def test_a_name_with_a_space_matches_in_any_case_unless_it_has_a_default(run):
    name = saved("t.csv", b"ID,TICKET TEXT,TEAM\n1,a,b\n")
    assert column(run(name, template=TEMPLATE).results(), "output") == ["echo: a/b"]
    rows = run(name, template="{{ row['Ticket text'] | default('-') }}").results()
    assert column(rows, "output") == ["echo: -"]


def test_shards_of_a_table_merge_and_score_and_compare(server):
    name = saved("t.csv", b"text,gold\na,a\n\nb,x\nc,c\n")
    for n in (0, 1):
        cli("run", name, "--template", "{{ text }}", "--shard", f"{n}/2", "-o", f"s{n}")
    cli("merge", "s0", "s1", "-o", "out")
    cli("score", "out", "--expect", "echo: {{ gold }}")
    assert [(row["id"], row["passed"]) for row in rows_of()] == [
        ("1", True),
        ("2", False),
        ("3", True),
    ]
    name = saved("t.xlsx", workbook(["text", "gold"], ["c", "c"], ["a", "a"]))
    cli("run", name, "--template", "{{ text }}", "--expect", "{{ gold }}", "-o", "book")
    assert batchrun.compare("out", "book")["groups"][1]["paired"] == 2


@pytest.mark.parametrize("write", [delimited, lambda rows: workbook(*rows)])
def test_columns_are_job_fields_and_an_empty_cell_is_unset(run, write):
    table = [
        ["ID", "Prompt", "system", "max_tokens", "tools", "files", "messages"],
        ["a", "one", "Be brief.", 7, '["read_file"]', '{"n": "x"}', ""],
        ["", "two", "", " ", "", "", ""],
        ["c", "", "", "", "none", "", '[{"role": "user", "content": "three"}]'],
    ]
    lines = [
        {"id": "a", "prompt": "one", "system": "Be brief.", "max_tokens": 7}
        | {"tools": ["read_file"], "files": {"n": "x"}},
        {"prompt": "two"},
        {"id": "c", "prompt": "three", "tools": "none"},
    ]
    rows = [run(jobs, system="Hi.").results() for jobs in (saved("t.csv", write(table)), lines)]
    got, wanted = ([(r["id"], r["fingerprint"], r["metadata"]) for r in each] for each in rows)
    assert got == wanted


@pytest.mark.parametrize(
    ("name", "data", "records"),
    [
        ("t.csv", b"prompt\nHi, you\nHi; me\n", [{"prompt": "Hi, you"}, {"prompt": "Hi; me"}]),
        ("t.csv", b'id, prompt\n1, "a, b"\n', [{"id": "1", "prompt": "a, b"}]),
        ("t.csv", b",prompt\n0,a\n", [{"column_1": "0", "prompt": "a"}]),
        ("t.csv", b"PAR1,x\na,b\n", [{"PAR1": "a", "x": "b"}]),
        ("t.parquet", parquet(pa.table({"x": [[float("nan")]]})), [{"x": [None]}]),
        ("t.csv", b"prompt,x\na\n", [{"prompt": "a", "x": ""}]),
        ("t.csv", b"Title\na;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("t.tsv", b'prompt\tx\n"Hi" I said\t"\n', [{"prompt": '"Hi" I said', "x": '"'}]),
        ("t.csv", b"prompt\n" + b"x" * 200_000, [{"prompt": "x" * 200_000}]),
    ],
    ids=range(9),
)
def test_odd_tables(name, data, records):
    assert read(name, data) == records


def test_a_workbook_gives_the_values_that_it_shows():
    day = datetime.datetime(2026, 1, 2)
    cells = {
        "code": (7, "000", "007"),
        "whole": (3.0, "0.00", 3),
        "sum": (0.1 + 0.2, "General", 0.3),
        "day": (day, "dd/mm/yyyy", "2026-01-02"),
        "when": (day.replace(hour=9), "dd/mm/yyyy hh:mm", "2026-01-02T09:00:00"),
        "time": (datetime.time(9, 30), "hh:mm", "09:30:00"),
        "took": (datetime.timedelta(hours=26), "[h]:mm", "26:00:00"),
        "yes": (True, "General", True),
        "blank": (None, "0.00", ""),
        "text": ("a\r\nb\x07", "@", "a\nb\x07"),
    }
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, [*cells, "formula"])
        for at, (value, shape, _) in enumerate(cells.values()):
            sheet.write(1, at, value, book.add_format({"num_format": shape}))
        sheet.write_formula(1, len(cells), "=1+1", value=2)
    (row,) = read("t.xlsx", Path("t.xlsx").read_bytes())
    assert json.dumps(row) == json.dumps({k: v[2] for k, v in cells.items()} | {"formula": 2})


def test_parquet_values_reach_templates_and_metadata(run):
    cells = {
        "day": (pa.array([datetime.date(2026, 1, 2)]), "2026-01-02"),
        "when": (pa.array([10**9 + 1], pa.timestamp("ns", "UTC")), "1970-01-01T00:00:01+00:00"),
        "price": (pa.array([decimal.Decimal("1.10")]), "1.10"),
        "small": (pa.array([0.1], pa.float32()), 0.1),
        "nan": (pa.array([float("nan")]), None),
        "gap": (pa.array([None], pa.int64()), None),
        "tree": (pa.array([{"tags": ["a", None]}]), {"tags": ["a", None]}),
        "map": (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), {"k": 1}),
        "raw": (pa.array([b"text"]), "text"),
    }
    table = pa.table({k: v[0] for k, v in cells.items()} | {"id": [2**62 + 1]})
    template = "{{ day }} {{ price }} {{ tree.tags[0] }} {{ gap or '-' }}"
    (row,) = run(saved("t.parquet", parquet(table)), template=template).results()
    assert (row["id"], row["output"]) == (str(2**62 + 1), "echo: 2026-01-02 1.10 a -")
    assert row["metadata"] == {k: v[1] for k, v in cells.items()}


def zipped(name, *chunks):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zip, zip.open(name, "w") as part:
        part.writelines(chunks)
    return file.getvalue()


BAD = [
    ("t.csv", b'id,prompt\na,"x\ny"\n\na,z\n', ":4: the id 'a' is taken by row 2"),
    ("t.csv", b"id,prompt\na,x, y\n", ":2: the row has 3 cells"),
    ("t.csv", b'id,prompt\na,x\nb,"y\nc,z\n', ":3: .* never closes"),
    ("t.csv", b'id,prompt\na,"x" y\n', ":2: .* after its closing quote"),
    ("t.csv", b"prompt,a,a\nx,1,2\n", ":1: columns 2 and 3 are both named 'a'"),
    ("t.csv", "prompt\na\ncafé\n".encode("cp1252"), ":3: this is not UTF-8"),
    ("t.csv", b"id,Ticket text\n1,a b\n", ":2: .*--template .*Ticket text"),
    ("t.csv", b"id,prompt\n", ":1: there are no jobs"),
    ("t.txt", b"id,prompt\n", ":1: .*name the file .csv"),
    ("t.csv.gz", gzip.compress(b"prompt\na\n")[:-5], ": the gzip is damaged"),
    ("t.json", b'[{"prompt": "a"}, 7]', ": item 2: this is not an object"),
    ("t.json", b'[{"prompt": "a"},\n{"prompt" "b"}]', ":2: .*Expecting ':'"),
    ("t.json", b'[{"prompt": "a"}', ":1: .*where the file ends"),
    ("t.json", b'[{"prompt": "a"}]\n[]', ":2: .*follows the array"),
    ("t.json", b"```json\n[]\n```", ":1: a comment or code fence"),
    ("t.json", b"[" * 100_000, ":1: .*100 deep"),
    ("t.xlsx", workbook([], ["prompt", "seed"], ["a", 1], [], ["b", "x"]), ":5: seed must be"),
    ("t.xlsx", workbook(["prompt"], ['="a"&"b"']), ":2: the formula in A2"),
    ("t.xlsx", workbook(A=[["prompt"]], B=[["prompt"]]), ": .*'A', 'B'. Choose one with --sheet"),
    ("t.xlsx", workbook(*TABLE)[:-40], ": the workbook is damaged"),
    ("t.xlsx", b"id,prompt\n", ": .*is not one"),
    ("t.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", ": .*Save it as a plain .xlsx"),
    ("t.ods", zipped("content.xml", b""), ": .*no Excel workbook"),
    ("t.parquet", parquet(pa.table({"prompt": ["a", None]})), ":2: the line has no prompt"),
    ("t.parquet", parquet(pa.table([[1], [2]], names=["a", "a"])), ": two columns are named"),
    ("t.parquet", SAVED["table.parquet"][:-9], ": the Parquet cannot be read"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_table_is_refused_with_its_row_and_cause(run, server, name, data, message):
    with pytest.raises(ValueError, match=f"(?m)^{name}{message}"):
        run(saved(name, data))
    assert not server.requests


def test_sheet_chooses_one(run):
    name = saved("t.xlsx", workbook(A=[["prompt"], ["a"]], B=[["prompt"], ["b"]]))
    assert column(run(name, sheet="b").results(), "output") == ["echo: b"]
    with pytest.raises(ValueError, match="one of 'Empty', 'A', 'B'"):
        run(name, sheet="C")


def test_a_skipped_row_is_bad_in_the_copy_too(run):
    first = run(saved("t.csv", b"prompt,x\na,1\nb,2,3\nc,4\n"), skip_invalid=True)
    again = run(str(first.path / "jobs.jsonl"), skip_invalid=True)
    assert column(first.results(), "reason") == [None, "invalid_job", None]
    assert column(first.results(), "fingerprint") == column(again.results(), "fingerprint")


def one_value_many_times():
    texts = pa.DictionaryArray.from_arrays(pa.array([0] * 2000), pa.array(["x" * 2**19]))
    return parquet(pa.table({"prompt": texts}), compression="zstd", store_schema=False)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("t.jsonl.gz", lambda: gzip.compress(b"\n" * 2**20) * 1000),
        ("t.xlsx", lambda: zipped("xl/sharedStrings.xml", *[b" " * 2**20] * 17)),
        ("t.parquet", one_value_many_times),
    ],
)
def test_a_file_that_unpacks_past_the_limit_is_refused(monkeypatch, name, make):
    monkeypatch.setattr("batchrun.inputs.readers.packing.ANY_RATIO_BYTES", 16 * 2**20)
    reading = Reading(Settings(), ".", print)
    with (
        open(saved(name, make()), "rb") as file,
        pytest.raises(Unreadable, match="unpacks to over 16 MiB"),
        formats.opened(file, name, reading) as (_, rows),
    ):
        sum(1 for _ in rows)


@pytest.mark.parametrize("name", ["packed.jsonl.GZ", "book.xlsx"])
def test_a_pipe_may_hold_a_format_that_its_first_bytes_name(server, name):
    command = [*COMMAND, "run", "-", "--template", TEMPLATE, "-o", "out"]
    subprocess.run(command, input=SAVED[name], check=True, capture_output=True, timeout=100)
    assert read_lines("out/jobs.jsonl") == RECORDS


@pytest.mark.parametrize(
    ("name", "package"), [("book.xlsx", "openpyxl"), ("table.parquet", "pyarrow")]
)
def test_a_missing_extra_gets_its_command(server, name, package):
    Path(f"{package}.py").write_text("raise ModuleNotFoundError")
    environ = os.environ | {"PYTHONPATH": os.getcwd()}
    said = cli("run", saved(name, SAVED[name]), expect=2, env=environ).stderr
    assert f"pip install '.[{name.partition('.')[2]}]'" in said


CELLS = st.text(st.sampled_from(',;\t|"\n aé\0\u2028'), max_size=6)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_any_cells_survive_being_written_and_read(cells, delimiter, crlf):
    table = [("a", "n", "b"), *((a, str(n), b) for n, (a, b) in enumerate(cells))]
    data = delimited(table, delimiter=delimiter, lineterminator="\r\n" if crlf else "\n")
    assert [tuple(row.values()) for row in read("t.csv", data, template="{{ a }}")] == table[1:]


@given(st.binary(max_size=40) | CELLS.map(str.encode), st.sampled_from(["t.csv", "t.tsv"]))
def test_any_bytes_give_rows_or_an_explanation(data, name):
    try:
        assert all(isinstance(row, dict | list) for row in read(name, b"prompt\n" + data))
    except Unreadable as error:
        assert str(error).endswith(".")


VALUES = st.none() | st.booleans() | st.floats(allow_nan=False) | st.text()


@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4),
    st.integers(1, 30),
    st.sampled_from([None, 1]),
)
def test_an_array_reads_alike_wherever_the_window_ends(records, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array, "_CHUNK_CHARS", chunk)
        assert read("t.json", json.dumps(records, indent=indent).encode()) == records
