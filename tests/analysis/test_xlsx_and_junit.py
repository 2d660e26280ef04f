import datetime
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import openpyxl
import pytest

from tests.support.helpers import ESCAPES, MARKUP, cli, write_jobs
from tests.support.wire import Say


def as_sheet(folder):
    cli("export", folder, "--to", "rows.XLSX")
    return openpyxl.load_workbook("rows.XLSX").active


def as_records(folder):
    titles, *rows = as_sheet(folder).values
    return [dict(zip(titles, row, strict=True)) for row in rows]


def test_a_table_comes_back_with_new_columns(server, run):
    Path("t.csv").write_text(
        "status,Ticket,zip,price,opened,text\nopen,12,007,1.10,2026-03-01,a\n,13,10,-2,,b\n"
    )
    server.script = lambda r: Say(
        json.dumps({"team": r.prompt, "n": 3}), delay=(r.prompt == "a") / 5
    )
    settings = {"id_field": "ticket", "template": "{{ text }}", "schema": {"type": "object"}}
    sheet = as_sheet(run("t.csv", expect='"a"', **settings).path)
    titles, first, second = sheet.values
    assert titles == (
        *("status", "Ticket", "zip", "price", "opened", "text", "output", "data.team", "data.n"),
        *("passed", "score", "scores.expect.note", "batchrun.status", "reason", "error"),
    )
    assert first[:6] == ("open", "12", "007", 1.1, datetime.datetime(2026, 3, 1), "a")
    assert second[:6] == (None, "13", "10", -2, None, "b")
    assert (first[7:11], second[7:11]) == (("a", 3, True, 1), ("b", 3, False, 0))
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", "A1:O3")
    assert sheet["D2"].number_format == "0.00"


def test_text_stays_text(server, run):
    texts = ["=1+1", "{=A1}", "@x", "-1", "12", "2026-03-01", "http://a.invalid", " a\n", MARKUP]
    texts += ["#N/A", "<r><t>x</t></r>", "<r></is></c><c><f>1</f></r>"]
    server.script = lambda request: Say(request.prompt)
    sheet = as_sheet(run([{"prompt": text, "=k": 10**17 + 1} for text in texts]).path)
    assert [row[:3] for row in sheet.values] == [
        ("prompt", "=k", "output"),
        *((text, str(10**17 + 1), text) for text in texts),
    ]
    cells = [cell for row in sheet for cell in row if cell.value]
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}


def test_an_export_runs_again_with_its_control_characters(night, run):
    as_sheet(night)
    rows = list(run("rows.XLSX", template="{{ prompt }}").results())
    assert (rows[0]["id"], rows[-1]["output"]) == ("007", MARKUP + ESCAPES)


@pytest.mark.parametrize("sign", ["x", "\U0001f600"])
def test_a_cell_that_is_too_long_is_marked_as_cut(grown, sign):
    most = 32_767 // (len(sign.encode("utf-16-le")) // 2)
    whole, cut = as_records(grown(2, lambda n: {"output": sign * (most + n)}))
    assert whole["output"] == sign * most
    assert cut["output"].endswith(f"{sign}… [cut: the whole text has {most + 1:,} characters]")
    assert len(cut["output"].encode("utf-16-le")) <= 2 * 32_767


def test_each_row_is_beside_its_own_line(run):
    jobs = [{"prompt": "a"}, {"id": 1, "prompt": "doubled"}, {"id": 9.0, "prompt": "c"}]
    rows = as_records(run(jobs, samples=2, skip_invalid=True, shard="1/2").path)
    assert [(row["prompt"], row["output"], row["batchrun.id"]) for row in rows] == [
        ("a", "echo: a", "1#2"),
        ("doubled", None, "2#2"),
        ("c", "echo: c", "9#2"),
    ]
    cli("merge", run(["a", "b"]).path, run(["c", "d"]).path, "-o", "both")
    rows = as_records("both")
    assert sorted((row["prompt"], row["output"]) for row in rows) == [
        (name, f"echo: {name}") for name in "abcd"
    ]


def test_a_missing_extra_gets_its_command(run):
    Path("xlsxwriter.py").write_text("raise ModuleNotFoundError")
    environ = os.environ | {"PYTHONPATH": os.getcwd()}
    said = cli("export", run(["a"]).path, "--to", "t.xlsx", expect=2, env=environ).stderr
    assert ("pip install '.[xlsx]'" in said, Path("t.xlsx").exists()) == (True, False)


def as_suite(folder):
    cli("export", folder, "--to", "junit.xml")
    (suite,) = ElementTree.parse("junit.xml").getroot()
    return suite, [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]


def test_junit_tells_a_miss_from_a_failed_job(night):
    suite, counts = as_suite(night)
    assert counts == [6, 1, 2, 0]
    passed, miss, spin, *_ = suite
    assert (passed.get("name"), [part.tag for part in passed]) == ("007", ["system-out"])
    assert "expect expected: right" in miss.find("failure").text
    assert spin.find("error").get("type") == "step_limit"


def test_junit_is_valid_whatever_the_answers_hold(grown):
    text = '\0\x1b\ufffe]]>&" />' + MARKUP
    suite, _ = as_suite(grown(2, lambda n: {"id": text, "output": text + "x" * 200_000 * n}))
    shown = '\\x00\\x1b\\ufffe]]>&" />' + MARKUP
    assert (suite[0].get("name"), suite[0].findtext("system-out")) == (shown, shown)
    assert "x… [cut" in suite[1].findtext("system-out")


def test_junit_shows_jobs_that_did_not_run(live):
    assert as_suite("out")[1] == [2, 0, 1, 0]
    cli("run", write_jobs(["a"], "more.jsonl"), "--budget-tokens", 0, "-o", "stopped", expect=3)
    assert as_suite("stopped")[1] == [1, 0, 0, 1]
