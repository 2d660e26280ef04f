"""Judges that rate or choose, and answers that were made elsewhere."""

import json
import re
from pathlib import Path

import pytest

import batchrun
from tests.support.helpers import cli, cli_json, column, rows_of, write_jobs
from tests.support.server import Raw
from tests.support.wire import Say

JUDGE = ("--judge-model", "openai:judge")
CRITERIA = ("--judge-score", "tone=It is polite.", "--judge-score", "short=It is short.")


def judged(server):
    return [request for request in server.requests if request.body["model"] == "judge"]


def rater(request):
    if request.body["model"] != "judge":
        return Say(request.prompt, is_cut=request.prompt == "cut")
    names = re.findall(r"^- (\w+): ", request.prompt, re.MULTILINE)
    return Say(json.dumps({name: {"reason": f"as {name}", "score": len(name)} for name in names}))


def test_criteria_are_rated_in_one_request_and_fail_nothing(server):
    server.script = rater
    cli("run", write_jobs(["a", "cut"]), "-o", "out", *JUDGE, *CRITERIA, expect=1)
    rated, cut = rows_of()
    ratings = [(v["name"], v["passed"], v["score"], v["note"]) for v in rated["scores"]]
    assert ratings == [("tone", None, 0.75, "as tone"), ("short", None, 1, "as short")]
    assert (rated["status"], rated["passed"], rated["score"]) == ("ok", None, 0.875)
    assert (cut["passed"], len(judged(server))) == (None, 1)
    summary = cli_json("summary", "out")
    assert (summary["pass_rate"], summary["undecided"]) == (None, 0)
    assert summary["rules"]["tone"].items() >= {"mean_score": 0.75, "undecided": 0}.items()
    assert cli_json("compare", "out")["groups"][0]["mean_score"] == 0.875
    assert "tone: 4 of 5" in cli("show", "out", "a").stdout

    cli("score", "out", *CRITERIA, "--judge-score", "a=It has {{ id }}.", "--expect", "a", expect=1)
    assert re.findall("^- .*", judged(server)[1].prompt, re.MULTILINE) == ["- a: It has a."]
    assert (column(rows_of(), "passed"), len(judged(server))) == ([True, False], 2)


@pytest.mark.parametrize("said", [{"tone": 6, "short": 1}, {"tone": 3}, {"tone": True, "short": 1}])
def test_a_rating_that_cannot_be_read_is_asked_for_again_on_a_resume(server, run, said):
    server.script = lambda r: Say(json.dumps(said))
    done = run(["a"], judge_model="judge", judge_score={"tone": "Polite.", "short": "Short."})
    assert (column(done.results(), "reason"), len(judged(server))) == (["check_error"], 2)
    server.script = rater
    assert column(done.resume().results(), "score") == [0.875] and len(server.requests) == 4


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--judge-score", "It is polite.", *JUDGE], "NAME=TEXT"),
        (["--judge-score", "check=Polite.", *JUDGE], "the name check is taken"),
        ([*CRITERIA, *CRITERIA, *JUDGE], "the name tone is taken"),
        (CRITERIA, "--judge-model"),
    ],
)
def test_bad_criteria(server, flags, said):
    assert said in cli("run", write_jobs("a"), *flags, expect=2).stderr


def chooser(request):
    """It prefers "good", and with no such answer whichever comes first."""
    if request.body["model"] != "judge":
        answer = request.prompt.split()[request.body["model"] == "new"]
        return Say(answer, is_cut=answer == "cut")
    answers = re.findall(r"<answer-\d-\w+>\n(.*)", request.prompt)
    return Say(json.dumps({"reason": "", "better": "2" if answers[1] == "good" else "1"}))


@pytest.fixture
def two_runs(server, run):
    server.script = chooser
    prompts = ["bad good", "poor good", "good bad", "this that", "same same", "cut any"]
    run(prompts, out="old"), run(prompts, out="new", model="openai:new")


def test_only_agreement_in_both_orders_is_a_win_and_nothing_is_paid_twice(server, two_runs):
    def split(*runs):
        group = cli_json("compare", *runs, "--prefer", "Better.", *JUDGE)["groups"][1]
        return [group[name] for name in ("wins", "losses", "ties", "p_value")]

    assert split("old", "new") == split("old", "new") == [3, 1, 2, 0.625]
    assert split("new", "old") == [1, 3, 2, 0.625]
    again = batchrun.compare("old", "new", prefer="Better.", judge_model="judge")
    assert again["groups"][1]["wins"] == 3 and len(judged(server)) == 8
    assert cli_json("summary", again["preferences"])["ok"] == 8


def test_a_judge_that_is_stopped_or_fails_leaves_pairs_out_until_it_is_asked_again(
    server, two_runs
):
    command = ("compare", "old", "new", "--prefer", "Better.", *JUDGE, "-c", 1)
    stopped = cli_json(*command, "--budget-tokens", 40, expect=3)["groups"][1]
    assert (stopped["paired"], stopped["unjudged"]) == (3, 3)
    cli(*command, expect=3)
    command += ("--forget", "budget_tokens")
    server.script = lambda r: Raw(400) if "this that" in r.prompt else chooser(r)
    assert "1 left out, as the judge gave no choice" in cli(*command, expect=1).stdout
    server.script = chooser
    assert cli_json(*command)["groups"][1]["unjudged"] == 0
    assert sum("this that" not in request.prompt for request in judged(server)) == 6


def test_variants_and_samples_are_judged_by_job(server, run):
    server.script = chooser
    done = run(["bad good"], vary={"model": ["m", "new"]}, samples=2)
    group = batchrun.compare(done, prefer="Better.", judge_model="judge")["groups"][1]
    assert (group["wins"], group["paired"]) == (1, 1)


def test_answers_made_elsewhere_become_a_run_with_no_model():
    Path("a.csv").write_text("Export of Monday\n\nreply,answer,model\nIt is 4.,4,x\n5,6,x\n,7,x\n")
    rules = ("--answer", "{{ reply }}", "--expect-number", "{{ answer }}")
    assert "--answer '{{ reply }}'" in cli("score", "a.csv", *rules[2:], expect=2).stderr
    cli("score", "a.csv", *rules, "-o", "out", expect=1)
    rows = [(row["output"], row["passed"], row["reason"], row["model"]) for row in rows_of()]
    assert rows == [
        ("It is 4.", True, None, None),
        ("5", False, None, None),
        ("", False, "empty_answer", None),
    ]
    Path("a.csv").write_text("reply,answer\nIt is 4.,4\n6,6\n7,7\n")
    cli("resume", "out")
    assert column(rows_of(), "passed") == [True] * 3
    cli("score", "out", "--check", "grep -q 6")
    assert column(rows_of(), "passed") == [False, True, False]
    assert "It is 4." in cli("show", "out", "1").stdout


def test_given_answers_meet_the_schema_and_the_judge_sees_their_task(server):
    server.script = rater
    rows = [
        {"q": "Which?", "said": {"team": "a"}},
        {"q": "And?", "said": "no JSON"},
        {"q": "", "said": None},
    ]
    given = ("--answer", "{{ said }}", "--template", "Q: {{ q }}", "--schema", '{"type": "object"}')
    cli("score", write_jobs(rows), *given, *JUDGE, *CRITERIA, "-o", "out", expect=1)
    assert column(rows_of(), "reason") == [None, "invalid_output", "empty_answer"]
    assert rows_of()[0]["data"] == {"team": "a"}
    assert ["Q: Which?" in prompt for prompt in server.prompts] == [True]
