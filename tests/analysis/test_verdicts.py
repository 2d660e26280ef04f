"""Rules and variants in summary, show, report and the exports."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import batchrun
from tests.analysis.test_export import as_csv
from tests.support.helpers import ESCAPES, cli, cli_json, read_lines, rows_of
from tests.support.wire import Say


def verdict(name, passed, expected=None, got=None, note=None, score=None):
    score = passed if score is None else score
    texts = {"expected": expected, "got": got, "note": note, "unread": False}
    return {
        "name": name,
        "passed": passed,
        "score": None if passed is None else float(score),
        **texts,
    }


def scored(*verdicts, **fields):
    if any(each["passed"] is None for each in verdicts):
        ending = {"status": "failed", "reason": "check_error", "passed": None}
    else:
        score = sum(each["score"] for each in verdicts) / len(verdicts)
        ending = {"passed": all(each["passed"] for each in verdicts), "score": score}
    return {"scores": list(verdicts), **ending, **fields}


def labelled(expected, got, **fields):
    is_right = expected.lower() == (got or "").lower()
    return scored(verdict("expect_exact", is_right, expected, got), **fields)


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture
def folder_of(grown):
    return lambda *rows: grown(len(rows), rows.__getitem__)


def test_each_rule_has_its_figures_and_an_undecided_one_is_no_miss(folder_of):
    folder = folder_of(
        scored(verdict("expect", True), verdict("style", True)),
        scored(verdict("expect", True), verdict("style", False, score=0.5)),
        scored(verdict("expect", False), verdict("style", None)),
        {"status": "failed", "reason": "timeout", "passed": False},
        {"status": "pending", "scores": [verdict("expect", None), verdict("style", None)]},
    )
    summary = cli_json("summary", folder)
    assert summary["rules"] == {
        "expect": {
            "checked": 3,
            "passed": 2,
            "undecided": 0,
            "unread": 0,
            "pass_rate": 2 / 3,
            "mean_score": 2 / 3,
        },
        "style": {
            "checked": 2,
            "passed": 1,
            "undecided": 1,
            "unread": 0,
            "pass_rate": 0.5,
            "mean_score": 0.75,
        },
    }
    assert (summary["mean_score"], summary["undecided"]) == (1.75 / 3, 1)
    lines = lines_of(cli("summary", folder).stdout)
    assert "style 1 of 2 50.0% 0.750 1" in lines
    assert "passed 1 of 3 (33.3%, standard error 33.3%)" in lines
    assert "a rule could not decide on 1, which no rate here includes" in lines
    assert cli_json("compare", folder)["groups"][0]["pass_rate"] == 1 / 3
    assert (summary["checked"], summary["pass_rate"]) == (3, 1 / 3)
    assert [row["passed"] for row in batchrun.load(folder).results()][2:4] == [None, False]
    assert [row["passed"] for row in as_csv(folder)][2:4] == ["", "false"]


def test_diff_sets_undecided_jobs_apart_and_puts_the_verdict_before_a_limit(grown):
    good, bad, unsure = (scored(verdict("check", passed)) for passed in (True, False, None))
    at_a_limit = good | {"status": "failed", "reason": "step_limit"}
    pairs = [(good, unsure), (unsure, good), (bad, at_a_limit), (good, at_a_limit)]
    old, new = (grown(4, lambda n, at=at: pairs[n][at], f"night{at}") for at in (0, 1))
    changes = cli_json("diff", old, new)
    assert (changes["undecided"], changes["unchanged"]) == (["j0", "j1"], 1)
    assert (changes["regressions"], changes["fixes"]) == ([], ["j2"])
    done = cli("diff", old, new, "--fail-on-regression")
    assert "0 regressions, 1 fixes, 2 undecided" in done.stdout


def test_diff_fails_nothing_for_a_change_of_rules(run):
    old, new = (run(["a", "b"], expect=word).path for word in ("echo", "other"))
    changes = cli_json("diff", old, new, "--fail-on-regression")
    assert (changes["regressions"], changes["rules_differ"]) == ([], ["a", "b"])
    assert "the rules differ" in cli("diff", old, new).stdout


def test_an_answer_with_nothing_to_read_is_counted(run, server):
    server.script = lambda request: Say(request.prompt)
    done = run(["B", "C", "I cannot tell."], expect_choice="B")
    summary = cli_json("summary", done.path)
    assert (summary["passed"], summary["checked"], summary["unread"]) == (1, 3, 1)
    assert summary["confusion"][0]["counts"] == {"B": {"B": 1, "C": 1, "(unread)": 1}}
    assert "1 unread" in cli("summary", done.path).stdout


def test_variants_are_shown_apart_and_are_not_samples(folder_of):
    answers = [("z", "a", "cat"), ("y", "a", "dog"), ("z", "b", "cat"), ("y", "b", "cat")]
    folder = folder_of(*(labelled("cat", got, variant=v, source_id=job) for v, job, got in answers))
    summary = cli_json("summary", folder)
    rates = [(name, g["pass_rate"]) for name, g in summary["by_variant"].items()]
    assert rates == [("z", 1), ("y", 0.5)]
    assert (summary["pass_at_k"], summary["per_job"]) == ({"1": 0.75}, {})
    assert summary["standard_error"] == 0.25
    tables = [(table["variant"], table["counts"]["cat"]) for table in summary["confusion"]]
    assert tables == [("z", {"cat": 2}), ("y", {"cat": 1, "dog": 1})]
    lines = lines_of(cli("summary", folder).stdout)
    assert {"By variant", "expect_exact y 1 of 2 50.0% 0.500"} <= set(lines)


def test_labels_are_counted_whatever_their_case(folder_of):
    pairs = [("Cat", "cat"), ("cat", "DOG"), ("dog", "dog"), ("dog", ESCAPES), ("dog", None)]
    folder = folder_of(*(labelled(*pair) for pair in pairs))
    (table,) = cli_json("summary", folder)["confusion"]
    expected = {"Cat": {"Cat": 1, "dog": 1}, "dog": {"dog": 1, ESCAPES: 1, "(none)": 1}}
    assert table["counts"] == expected
    text = cli("summary", folder).stdout
    assert {"Cat 1 1 0 0", "dog 0 1 1 1"} <= set(lines_of(text)) and "\x1b" not in text


def test_each_key_of_structured_answers_that_holds_labels_gets_a_table(folder_of):
    def row(expected, got):
        return scored(
            verdict("expect_data", expected == got, json.dumps(expected), got and json.dumps(got))
        )

    wanted = {"team": "ops", "stars": 3, "tags": ["a"]}
    folder = folder_of(
        row(wanted, wanted | {"stars": 3.0}),
        row(wanted, wanted | {"team": "Ops"}),
        row(wanted, wanted | {"stars": "3"}),
        row(wanted, None),
        scored(verdict("expect_data", False, '{"team": "cut…', "{}")),
    )
    assert {t["field"]: t["counts"] for t in cli_json("summary", folder)["confusion"]} == {
        "team": {"ops": {"ops": 3, "(none)": 1}},
        "stars": {"3": {"3": 2, '"3"': 1, "(none)": 1}},
    }


def test_answers_that_never_recur_are_no_labels(grown):
    folder = grown(30, lambda n: labelled(f"city {n}", "Paris"))
    assert cli_json("summary", folder)["confusion"] == []


def test_many_labels_among_free_text_are_counted_exactly(grown):
    def row(n):
        return labelled(f"l{n // 100}", "l19" if 1800 <= n < 1830 else f"prose {n}")

    folder = grown(2000, row)
    (table,) = cli_json("summary", folder)["confusion"]
    assert table["counts"]["l18"] == {"(other)": 70, "l19": 30}
    assert "l18 l19 30" in lines_of(cli("summary", folder).stdout)


@pytest.fixture
def rescored(run):
    """A job that passed when it ran, and was scored again by other rules."""
    folder = run(["seed"], expect_regex=".").path
    verdicts = [
        verdict("expect_number", False, "17", "-17", "Another number."),
        verdict("style", False, note=f"=too long{ESCAPES}", score=0.25),
        verdict("expect_rubric", True, "Is polite.", note="It says please."),
    ]
    (folder / "results.jsonl").write_text(json.dumps(rows_of(folder)[0] | scored(*verdicts)) + "\n")
    with (folder / "traces/seed.jsonl").open("a") as trace:
        for kind in ("scoring", "workspace", "judge_request", "judge_response", "verdict"):
            print(json.dumps({"kind": kind, "text": "of the judge"}), file=trace)
    return folder


def test_show_and_the_report_say_why_a_job_did_not_pass(rescored):
    text = cli("show", rescored, "seed").stdout
    assert "[expect_number: did not pass]\n  expected: 17\n  got: -17\n  Another number.\n" in text
    assert "[style: did not pass, score 0.25]" in text and "\x1b" not in text
    assert text.endswith("[expect_rubric: passed]\n  It says please.\n\n[ok, did not pass]\n")
    assert "[ok, passed]" not in text
    assert "Another number." in cli("report", rescored, "--to", "-").stdout


def test_scoring_is_no_part_of_an_exported_conversation(rescored):
    cli("export", rescored, "--format", "messages", "--to", "train.jsonl", "--where", "true")
    (example,) = read_lines("train.jsonl")
    assert [message["role"] for message in example["messages"]] == ["user", "assistant"]
    assert "of the judge" not in Path("train.jsonl").read_text()


def test_tables_carry_each_verdict(rescored):
    (row,) = as_csv(rescored)
    assert (row["scores.expect_number.passed"], row["scores.expect_number.got"]) == ("false", "-17")
    assert (row["scores.style.score"], row["scores.style.note"][:5]) == ("0.25", "'=too")
    cli("export", rescored, "--to", "rows.parquet")
    (stored,) = pq.read_table("rows.parquet").to_pylist()
    assert stored["scores"] == json.loads(row["scores"]) == rows_of(rescored)[0]["scores"]


def test_csv_has_the_row_s_columns_and_then_those_of_its_fields(folder_of):
    first, second = as_csv(
        folder_of({"metadata": {"team": "a"}, "variant": "v"}, scored(verdict("late", True)))
    )
    names = list(first)
    assert names[names.index("review") + 1 :][:2] == ["metadata.team", "scores.late.passed"]
    assert (first["metadata.team"], first["variant"], first["scores.late.passed"]) == ("a", "v", "")
    assert second["scores.late.passed"] == "true"


def test_a_run_whose_judge_fails_once_and_whose_rules_are_then_corrected(server, run):
    def script(request):
        if request.body["model"] != "judge":
            return Say(f"{request.prompt.title()}.")
        is_broken = "Dog" in request.prompt and "Is short" in request.prompt
        return Say("hmm", is_cut=True) if is_broken else Say('{"reason": "Fine.", "passed": true}')

    server.script = script
    settings = {"out": "out", "judge_model": "openai:judge"}
    first = run(["cat", "dog"], expect_exact="dog", expect_rubric="Is short.", **settings)
    assert first.summary["rules"]["expect_rubric"]["undecided"] == 1
    assert first.summary["confusion"][0]["counts"] == {"dog": {"dog": 1, "Cat": 1}}
    assert "[expect_rubric: could not decide]" in cli("show", "out", "dog").stdout
    (group,) = cli_json("compare", "out")["groups"]
    assert (group["checked"], group["undecided"], group["mean_score"]) == (1, 1, 0.5)

    run(["cat", "dog"], expect_exact="cat", expect_rubric="Is a word.", resume=True, **settings)
    text = cli("show", "out", "dog").stdout
    assert "expected: cat\n  got: Dog\n" in text and "check_error" not in text
    cli("export", "out", "--format", "messages", "--to", "train.jsonl")
    said = [[m["content"] for m in line["messages"]] for line in read_lines("train.jsonl")]
    assert said == [["cat", "Cat."]]
