"""Input that people get wrong, and input that would take the machine."""

import gzip
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import xlsxwriter

import batchrun
from tests.support.helpers import cli, column, write_jobs
from tests.support.server import Raw


def test_a_table_with_no_header_names_the_flag_after_its_error(server):
    Path("a.csv").write_text("hello there,1\nsecond,2\n")
    error, note = cli("run", "a.csv", "--template", "{{ text }}", expect=2).stderr.splitlines()
    assert "'text' is undefined" in error and "--columns A,B,C" in note


@pytest.mark.parametrize(
    ("table", "has_header"),
    [
        ("Ann,31\nBob,40\n", False),
        ("Ann,2024-05-01\nBob,2024-05-02\n", False),
        ("Ann,billing\nBob,shipping\nCy,billing\n", False),
        ("The parcel has still not come\nI was charged twice\n", False),
        ("name,Q1 2024,Date of birth\nAnn,31,1990-01-01\nBob,40,1991-01-01\n", True),
    ],
)
def test_a_first_row_of_data_is_not_lost_in_silence_to_a_template_of_the_whole_row(
    server, table, has_header
):
    Path("a.csv").write_text(table)
    said = cli("run", "a.csv", "--template", "{{ row }}").stderr
    assert ("--columns A,B,C" not in said) == has_header


def test_a_title_is_not_given_as_the_error(server):
    Path("a.csv").write_text("Title\n\ntext,n\nx,1,3\n")
    error, note = cli("run", "a.csv", "--template", "{{ text }}", expect=2).stderr.splitlines()
    assert error.startswith("error: a.csv:4: the row has 3 cells") and note.startswith("note: ")


def test_a_null_prints_as_an_empty_cell_does_and_is_named(server):
    said = []
    frame = pd.DataFrame({"n": [1, None], "about": [{"site": None}] * 2})
    batchrun.run(frame, template="[{{ n }}|{{ about.site }}]", progress=said.append)
    assert sorted(server.prompts) == ["[1|]", "[|]"]
    assert {line.split(",")[0] for line in said if "null" in line} == {
        "--template prints n",
        "--template prints about.site",
    }


@pytest.mark.parametrize(
    "part",
    [
        "x | trim | upper",
        "x | truncate(9)",
        "'' ~ x",
        "[x, x] | join",
        "[{'a': x}] | map(attribute='a') | join",
        "'%s' | format(x)",
        "'a' | replace('a', x)",
    ],
)
def test_and_so_it_does_through_a_filter(run, server, part):
    run([{"x": None}], template=f"[{{{{ {part} }}}}]")
    assert server.prompts == ["[]"]


def test_python_takes_texts_as_prompts_and_is_told_its_own_words(server):
    for texts in (["a", "b"], pd.Series(["a", "b"])):
        assert column(batchrun.run(texts).results(), "output") == ["echo: a", "echo: b"]
    with pytest.raises(ValueError, match="allow_empty=True"):
        batchrun.run(pd.DataFrame())


def workbook(part, end, more):
    with xlsxwriter.Workbook("plain.xlsx") as book:
        book.add_worksheet().write(0, 0, "prompt")
    with (
        zipfile.ZipFile("plain.xlsx") as plain,
        zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as made,
    ):
        for name in plain.namelist():
            made.writestr(
                name,
                plain.read(name).replace(end, more + end) if part in name else plain.read(name),
            )
    return ["a.xlsx"]


def packed(name, data):
    Path(name).write_bytes(gzip.compress(data))
    return [name]


def nested():
    Path("deep.toml").write_text("a = " + "[" * 5000 + "]" * 5000)
    return [write_jobs("a"), "--config", "deep.toml"]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: workbook("sheet1", b"</row>", b"<c/>" * 6_000_000), "more cells than a sheet can"),
        (
            lambda: workbook("sharedStrings", b"</sst>", b"<si/>" * 6_000_000),
            "millions of lines or cells",
        ),
        (
            lambda: workbook("sheet1", b"</sheetData>", b'<row><c r="XFD2"/></row>' * 100_000),
            "millions of lines or cells",
        ),
        (lambda: packed("a.jsonl.gz", b"\n" * 20_000_000), "millions of lines or cells"),
        (lambda: packed("a.csv.gz", b"prompt" + b"\r" * 20_000_000), "millions of lines or cells"),
        (nested, "nested too deeply"),
    ],
    ids=["cells", "texts", "gaps", "lines", "rows", "toml"],
)
def test_a_small_file_that_would_take_the_machine_is_refused(server, make, said):
    def limited():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    assert said in cli("run", *make(), expect=2, preexec_fn=limited).stderr


def test_a_ctrl_c_while_the_command_loads_gives_no_traceback():
    code = """
import runpy, signal, sys
sys.addaudithook(lambda _, about: about[:1] == ("msgspec",) and signal.raise_signal(signal.SIGINT))
runpy.run_module("batchrun", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_tokens_that_are_in_no_row_are_put_down_to_their_cause(run, server):
    server.script = lambda r: Raw(
        body={"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]}
    )
    said = cli("summary", run(["a"]).path).stdout
    assert "went to replies that the server gave no count for" in said and "judge" not in said


def test_an_error_names_the_config_file_that_untrusted_has_ignored(server):
    Path("batchrun.toml").write_text('template = "{{ text }}"')
    Path("a.csv").write_text("text\nhello\n")
    assert "--untrusted ignores" in cli("run", "a.csv", "--untrusted", expect=2).stderr
