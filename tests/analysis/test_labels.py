"""From a sheet with some gold labels to measures, a sample, people's marks and the sheet again."""

import csv
import json
import random
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchrun
from tests.support.helpers import FIXTURES, cli, cli_json, column, read_lines, rows_of, write_jobs
from tests.support.wire import Say

TEAMS = ["accounts", "billing", "technical"]
SCHEMA = {"type": "object", "properties": {"team": {"enum": TEAMS}, "size": {"type": "number"}}}
LABELLING = ("--id-field", "Ticket", "--template", "{{ text }}", "--schema", json.dumps(SCHEMA))
GOLD = ("--fill", "expect_data.team={{ gold }}")


def write_csv(path, rows, **options):
    with open(path, "w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def label(request):
    """A ticket's text begins with what the model will say of it."""
    team, number = request.prompt.split()[:2]
    return Say("no JSON" if team == "fail" else json.dumps({"team": team, "size": int(number) / 2}))


@pytest.fixture
def tickets(server):
    """The sheet that was run into `out`. Every third ticket has no gold label."""
    server.script, draw, rows = label, random.Random(3), []
    for n in range(45):
        gold = draw.choice(TEAMS)
        said = "fail" if n == 4 else gold if draw.random() < 0.7 else draw.choice(TEAMS)
        theirs = {"status": "open", "note": "theirs", "site": "ab"[n % 2]}
        rows.append(
            {"Ticket": f"{n:03}", "text": f"{said} {n} é", "gold": gold * bool(n % 3), **theirs}
        )
    done = cli("run", write_csv("tickets.csv", rows), *LABELLING, *GOLD, "-o", "out", expect=1)
    assert done.stderr.endswith(" export out --table --to tickets-results.csv\n")
    return rows


def by_id(folder="out"):
    return {row["id"]: row for row in rows_of(folder)}


def other_than(team):
    return TEAMS[TEAMS.index(team) - 1]


def test_the_measures_are_scikit_learns_for_any_slice(tickets, reader):
    from sklearn import metrics

    summary = cli_json("summary", "out", "--by", "site")
    alone = cli_json("summary", "out", "--where", "site == 'b'")
    assert alone["confusion"] == summary["groups"]["b"]["confusion"]
    for figures, site in ((summary, ""), (summary["groups"]["a"], "a"), (alone, "b")):
        rows = [row for row in tickets if row["gold"] and site in row["site"]]
        gold, said = column(rows, "gold"), [row["text"].split()[0] for row in rows]
        (table,) = figures["confusion"]
        theirs = metrics.precision_recall_fscore_support(gold, said, labels=TEAMS, zero_division=0)
        for name, values in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
            assert [table["labels"][team][name] for team in TEAMS] == pytest.approx(values)
        assert table["macro_f1"] == pytest.approx(theirs[2].mean())
        assert table["kappa"] == pytest.approx(metrics.cohen_kappa_score(gold, said))

        reader.open("report", "out", at=f"#is.metadata.site={site}" * bool(site))
        overall, first, *_ = reader.table("#labels")
        assert overall[3:] == [f"{table['macro_f1']:.3f}", f"{table['kappa']:.3f}"]
        assert first[:5] == [
            "accounts",
            *(f"{each[0]:.3f}" for each in theirs[:3]),
            str(theirs[3][0]),
        ]
    assert summary["confusion"][0]["counts"][tickets[4]["gold"]]["(unread)"] == 1
    assert f"kappa {summary['confusion'][0]['kappa']:.3f}" in cli("summary", "out").stdout
    reader.open("report", "out")
    reader.click("#labels a[href*=unread]")
    assert reader.ids == ["004"]


def test_the_labels_given_are_counted_and_can_be_grouped_on(tickets, reader):
    said = [row["text"].split()[0] for row in tickets]
    summary = cli_json("summary", "out", "--by", "data.team")
    counts = {team: said.count(team) for team in TEAMS}
    assert summary["fields"]["data.team"] == {"rows": 44, "counts": counts, "mean": None}
    assert summary["fields"]["data.size"] == {"rows": 44, "counts": None, "mean": 493 / 44}
    assert {name: g["jobs"] for name, g in summary["groups"].items()} == counts | {"(none)": 1}
    reader.open("report", "out")
    assert reader.table("#given")[1] == ["data.size", "mean 11.2045"]
    reader.click("#given a:has-text('billing')")
    assert len(reader.ids) == counts["billing"]


def test_a_failed_job_keeps_its_expected_value_under_new_rules(tickets):
    cli("resume", "out", "--fill", "expect_data.team={{ site }}", expect=1)
    assert by_id()["004"]["expected"] == {"expect_data": '{"team":"a"}'}
    cli("score", "out", "--expect-exact", "{{ status }}", expect=1)
    assert (by_id()["004"]["expected"], by_id()["004"]["scores"]) == ({"expect_exact": "open"}, [])


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet", "xlsx"])
def test_the_table_comes_back_with_its_answers(tickets, ending):
    cli("export", "out", "--table", "--to", name := f"back.{ending}")
    frame = {
        "csv": lambda: pd.read_csv(name, dtype=str),
        "jsonl": lambda: pd.DataFrame(read_lines(name)),
        "parquet": lambda: pd.read_parquet(name),
        "xlsx": lambda: pd.read_excel(name, dtype=str),
    }[ending]()
    assert list(frame)[:10] == [*tickets[0], "output", "data.team", "data.size", "passed"]
    assert frame[list(tickets[0])].fillna("").to_dict("records") == tickets
    assert list(frame["batchrun.status"][3:6]) == ["ok", "failed", "ok"]
    assert float(frame["data.size"][5]) == 2.5
    assert cli("review", "out", name).stderr.startswith("0 marks applied, 45 row(s) with nothing")


def test_a_sample_is_seeded_and_even(tickets):
    def drawn(*flags):
        text = cli("export", "out", "--table", "--format", "csv", "--to", "-", *flags).stdout
        return list(csv.DictReader(text.splitlines()))

    even = ("--sample", 9, "--by", "data.team", "--where", "status == 'ok'")
    assert sorted(column(first := drawn(*even), "data.team")) == sorted(TEAMS * 3)
    assert drawn(*even) == first != drawn(*even, "--seed", 1)
    assert len(drawn("--sample", 99, "--by", "passed")) == 45
    assert "No row has" in cli("export", "out", "--to", "x.csv", *even[:3], "teem", expect=2).stderr


def test_a_sample_as_excel_saves_it_measures_the_rule_against_people(tickets):
    cli("export", "out", "--table", "--sample", 30, "--where", "passed != none", "--to", "s.csv")
    shutil.copy("s.csv", "untouched.csv")
    sheet = [row for row in read_csv("s.csv") if row["batchrun.status"] == "ok"][:20][::-1]
    for row in sheet:
        row["Ticket"], row["data.size"] = (
            int(row["Ticket"]),
            f"{float(row['data.size']):g}".replace(".", ","),
        )
        row["passed"] = {"true": "WAHR", "false": "FALSCH"}[row["passed"]]
    flipped, corrected = [row for row in sheet if row["passed"] == "WAHR"][:2]
    flipped |= {"passed": "FALSCH", "review.note": "zu knapp"}
    was = corrected["data.team"]
    corrected["data.team"] = f" {other_than(was).title()} "
    write_csv("s.csv", sheet, delimiter=";", encoding="cp1252")
    assert "--encoding" in cli("review", "out", "s.csv", expect=2).stderr
    assert "20 marks applied." in cli("review", "out", "s.csv", "--encoding", "cp1252").stderr
    assert "0 marks applied" in cli("review", "out", "s.csv", "--encoding", "cp1252").stderr

    first, second = (by_id()[f"{row['Ticket']:03}"] for row in (flipped, corrected))
    assert (first["passed"], first["review"]["passed"]) == (False, True)
    assert first["review"]["mark"]["note"] == "zu knapp"
    assert (second["data"]["team"], second["review"]["data"]["team"]) == (other_than(was), was)
    summary = cli_json("summary", "out")
    agreement = summary["agreement"]["expect_data"]
    assert agreement.items() >= {"marked": 20, "agreed": 18, "false_passes": 2}.items()
    assert agreement["interval"] == pytest.approx([0.6990, 0.9721], abs=1e-4)
    assert "18 of 20  90.0%  69.9% to 97.2%" in cli("summary", "out").stdout
    people = next(t for t in summary["confusion"] if (t["rule"], t["field"]) == ("review", "team"))
    assert people["counts"][other_than(was)][was] == 1
    assert sum(people["counts"]["(another)"].values()) == column(sheet, "passed").count("FALSCH")

    cli("review", "out", "untouched.csv")
    assert by_id()[second["id"]]["data"] == second["data"]


def edit_workbook(path, changes):
    book = openpyxl.load_workbook(path)
    titles = [cell.value for cell in book.active[1]]
    for (number, title), value in changes.items():
        book.active.cell(number + 2, titles.index(title) + 1, value)
    book.save(path)


def test_in_a_whole_export_only_changes_count_and_undo_nobody_elses(tickets):
    rows = by_id()
    for name in ("ours.xlsx", "theirs.xlsx"):
        cli("export", "out", "--to", name)
    team = other_than(rows["000"]["data"]["team"])
    edit_workbook("ours.xlsx", {(0, "data.team"): team, (4, "data.team"): "billing"})
    bad = {
        (2, "data.team"): "biling",
        (3, "passed"): "maybe",
        (5, "output"): "x",
        (6, "Ticket"): "z",
    }
    edit_workbook("theirs.xlsx", {(1, "passed"): not rows["001"]["passed"], **bad})
    assert "2 marks applied" in cli("review", "out", "ours.xlsx").stderr
    said = cli("review", "out", "theirs.xlsx", expect=1).stderr
    causes = (
        "4: 002: data.team must be one of",
        "5: 003: passed must",
        "7: 005: its answer has",
        "8: z: the run has no",
    )
    assert all(f"theirs.xlsx:{cause}" in said for cause in causes) and "1 mark applied" in said
    now = by_id()
    assert [name for name, row in now.items() if row["review"]] == ["000", "001", "004"]
    assert (now["000"]["data"]["team"], now["000"]["passed"]) == (team, None)
    assert (now["004"]["data"], now["004"]["status"]) == ({"team": "billing"}, "failed")
    agreement = cli_json("summary", "out")["agreement"]["expect_data"]
    assert (agreement["rate"], agreement["overruled"]) == (None, 1)
    cli("review", "out", "ours.xlsx", "--confirm")
    assert cli_json("summary", "out")["agreement"]["expect_data"]["marked"] == 29


CELLS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e20, 1e20)
    | st.text(max_size=8)
    | st.sampled_from(["=1", "'=1", "007", "-", "2024-01-05", "TRUE", "1,5", "nan", " a\r\nb"]),
    st.lists,
    max_leaves=3,
)


@settings(max_examples=8)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=12, max_size=12), st.sampled_from(["csv", "xlsx"])
)
def test_an_export_that_nobody_edited_corrects_nothing(pairs, ending):
    shutil.rmtree("out", ignore_errors=True)
    rows = [{"said": json.dumps({"a": a, "b": b})} for a, b in pairs]
    done = batchrun.run(rows, out="out", answer="{{ said }}", schema={"type": "object"})
    before = column(done.results(), "data")
    cli("export", "out", "--to", f"back.{ending}", "--force")
    assert done.review(f"back.{ending}", confirm=True) == []
    assert column(done.results(), "data") == before


def test_an_export_from_before_new_rules_is_no_review(run):
    folder = run(["a"], expect="a").path
    cli("export", folder, "--to", "old.csv")
    cli("score", folder, "--expect", "b")
    assert "scored again" in cli("review", folder, "old.csv", expect=1).stderr


def test_marks_last_while_the_answer_does(server, run):
    jobs = write_jobs(["a", "b"])
    monday = run(jobs, out="nights/1", expect="echo")
    run(jobs, out="nights/2", expect="echo", reuse="nights")
    marks = write_jobs(
        [{"id": n, "passed": False, "data": {"label": "x"}} for n in "ab"], "m.jsonl"
    )
    assert monday.review(marks) == []

    def marked(folder):
        return [(row["passed"], row["data"]) == (False, {"label": "x"}) for row in rows_of(folder)]

    assert marked(run(jobs, out="nights/3", expect="echo", reuse="nights").path) == [True, True]
    cli("merge", "nights/1", "nights/2", "-o", "merged")
    assert marked("merged") == marked(monday.score(expect_regex=".").path) == [True, True]
    (monday.path / "ledger.sqlite").unlink()
    assert marked(monday.resume().path) == [True, True] and len(server.requests) == 2
    assert rows_of(monday.path)[0]["review"].items() >= {"passed": True, "data": None}.items()
    assert marked(monday.resume(rerun=True, only="b").path) == [True, True]
    kept = batchrun.run(monday, out="kept", where="false", keep_unmatched=True)
    assert marked(kept.path) == [True, True] and rows_of("kept")[0]["review"]["data"] is None
    server.script = lambda request: Say("another answer")
    assert marked(monday.resume(rerun=True, only="b").path) == [True, False]


def test_a_plain_answer_is_corrected_in_a_column_of_its_own(run):
    cli("export", folder := run(["a", "b"]).path, "--table", "--sample", 2, "--to", "s.csv")
    first, second = read_csv("s.csv")
    write_csv("s.csv", [first | {"output": "x"}, second | {"data.label": "x"}])
    assert "s.csv:2: a: its output was edited" in cli("review", folder, "s.csv", expect=1).stderr
    assert [(row["data"], row["passed"]) for row in rows_of(folder)] == [
        (None, None),
        ({"label": "x"}, False),
    ]


def test_a_person_decides_what_a_rule_could_not(run):
    done = run(["a"], check="no-such-program")
    done.review(write_jobs([{"id": "a", "passed": True}], "marks.jsonl"))
    assert (done.summary["ok"], done.summary["passed"], done.summary["undecided"]) == (1, 1, 0)


def test_a_folder_of_the_first_release_takes_marks():
    shutil.copytree(FIXTURES / "format-1", "old")
    cli("review", "old", write_jobs([{"id": "note", "passed": False}], "marks.jsonl"))
    assert column(rows_of("old"), "output") == column(rows_of(FIXTURES / "format-1"), "output")
    assert by_id("old")["note"]["passed"] is False


def test_a_correction_flows_to_the_next_stage(server):
    server.script = lambda r: Say('{"team": "billing"}')
    write_jobs("a")
    first = "[stage.one]\nschema = {type = 'object'}"
    Path("p.toml").write_text(
        f"source = 'jobs.jsonl'\n{first}\n[stage.two]\ntemplate = '{{{{ data.team }}}}'"
    )
    cli("run", "p.toml", "-o", "out")
    cli("review", "out", write_jobs([{"id": "one: a", "data": {"team": "sales"}}], "marks.jsonl"))
    cli("resume", "out")
    assert server.prompts == ["a", "billing", "sales"]
    cli("export", "out", "--table", "--to", "back.csv")
    assert list(read_csv("back.csv")[0].items())[2:4] == [
        ("one.output", '{"team": "billing"}'),
        ("one.data.team", "sales"),
    ]

    write_jobs("ab")
    cli("resume", "out/two", "--rerun", "--only", "a")
    assert server.prompts[3:] == ["sales"]


def test_a_review_on_the_page_by_keyboard(tickets, server, reader):
    keyboard, team = reader.page.keyboard, other_than(by_id()["002"]["data"]["team"])
    reader.open("report", "out", at="#sort=id")
    reader.key("m")
    assert reader.texts("#review .block")[0] == tickets[0]["text"]
    keyboard.type("rw")  # faster than the page draws
    reader.wait_for_selector("h1:has-text('002')")
    for key, text in (("c", team), ("n", "=wrong <b>team")):
        reader.key(key)
        keyboard.type(text + "\n")
    reader.key("Escape")
    reader.reload()
    marks = ["marked right", "marked wrong", "marked wrong"]
    assert reader.texts("#jobs .badge:has-text('marked')") == marks
    saved = reader.saved(lambda: reader.key("s"))

    batchrun.run("tickets.csv", out="other", template="{{ text }}", id_field="Ticket", limit=3)
    reader.open("report", "other")
    assert reader.texts("#jobs .badge:has-text('marked')") == []
    server.script = lambda request: Say('{"team": "billing", "size": -1}')
    cli("resume", "out", "--rerun", "--only", "001")
    reader.open("report", "out", at="#sort=id")
    assert reader.texts("#jobs .badge:has-text('marked')") == marks[::2]

    assert (
        "marks.jsonl:2: 001: its answer has changed" in cli("review", "out", saved, expect=1).stderr
    )
    assert [by_id()[n]["passed"] for n in ("000", "002")] == [True, False]
    assert by_id()["002"]["data"] == {"team": team, "size": 1}
    reader.open("report", "out", at="#job=002")
    reader.reload()
    assert reader.texts(".rule:has-text('Reviewed') .block")[0].endswith("=wrong <b>team")


def test_a_sheets_yes_and_no_stand_for_true_and_false(run, server):
    server.script = lambda request: Say(json.dumps({"urgent": request.prompt == "a"}))
    rows = [{"text": t, "gold": gold} for t, gold in (("a", "yes"), ("b", "no"), ("c", "yes"))]
    done = run(rows, template="{{ text }}", expect_data={"urgent": "{{ gold }}"})
    assert column(done.results(), "passed") == [True, True, False]
    [table] = done.summary["confusion"]
    assert table["counts"] == {"no": {"no": 1}, "yes": {"no": 1, "yes": 1}}
