import pytest

from tests.support.helpers import cli, cli_json, write_jobs
from tests.support.wire import Say


def night_of(server, answers, *options, expect=0):
    """Run a job for each answer. None is an empty one, which fails."""
    server.script = lambda request: Say(answers[request.prompt] or "")
    jobs = [
        {"id": name, "prompt": name, "expect": "yes" if name.startswith("check") else None}
        for name in answers
    ]
    done = cli("run", write_jobs(jobs), "--max-failed", 1, *options, expect=expect)
    return done.stdout.strip()


def test_each_kind_of_change(server):
    old = {"same": "a", "breaks": "a", "mends": None, "check1": "yes", "check2": "no", "gone": "a"}
    new = {"same": "a", "breaks": None, "mends": "a", "check1": "no", "check2": "yes", "come": "a"}
    night_of(server, old | {"words": "a"}, "--price", "1,1")
    night_of(server, new | {"words": "b\x1b[2J"}, "--price", "2,2")
    changes = cli_json("diff", "runs/jobs.latest")
    expected = {
        **{"regressions": ["breaks", "check1"], "fixes": ["mends", "check2"], "unchanged": 1},
        **{"changed": ["words"], "new": ["come"], "missing": ["gone"], "not_compared": []},
        "cost_usd": pytest.approx({"old": 105e-6, "new": 210e-6, "change": 105e-6}),
    }
    assert {name: changes[name] for name in expected} == expected
    text = cli("diff", "runs/jobs.latest", "--fail-on-regression", expect=1).stdout
    assert "Regressions (2)" in text and "+100%" in text and r"b\x1b[2J" in text


def test_structured_answers_are_compared_by_value(server):
    old = night_of(server, {"j": '{"a": 1, "b": 2}'}, "--schema", '{"type": "object"}')
    new = night_of(server, {"j": '{"b":2,"a":1}'}, "--schema", '{"type": "object"}')
    assert cli_json("diff", old, new, "--fail-on-regression")["unchanged"] == 1


def test_a_pending_job_is_no_regression(server):
    old = night_of(server, {"j": "a"})
    assert "no earlier run" in cli("diff", old, expect=2).stderr
    new = night_of(server, {"j": "a"}, "--budget-tokens", 0, expect=3)
    assert cli_json("diff", new, "--fail-on-regression")["not_compared"] == ["j"]


@pytest.mark.parametrize("settings", [{}, {"samples": 2}, {"template": "{{ prompt }}"}])
def test_lines_without_ids_that_moved_are_the_same_jobs(server, run, settings):
    server.script = lambda request: Say(request.prompt)
    for out, prompts in (("old", ["yes", "no", "yes 2", "no"]), ("new", ["0", "no", "no", "yes"])):
        jobs = [{"prompt": prompt} for prompt in prompts]
        run(jobs, out=out, model=f"openai:{out}", expect="yes", **settings)
    changes = cli_json("diff", "old", "new", "--fail-on-regression")
    assert changes["unchanged"] == 3 * settings.get("samples", 1)
    assert {job[0] for job in changes["new"]} == {"1"}
    assert {job[0] for job in changes["missing"]} == {"3"}


def test_a_line_that_moved_or_was_rewritten_can_still_regress(server, run):
    for out, prompts in (("old", "ab"), ("moved", "ba"), ("rewritten", "xb")):
        server.script = lambda r, out=out: Say("yes" if out == "old" or r.prompt == "b" else "no")
        run([{"prompt": prompt} for prompt in prompts], out=out, expect="yes")
    assert cli_json("diff", "old", "moved")["regressions"] == ["2"]
    assert "  2 (was 1)\n" in cli("diff", "old", "moved").stdout
    assert cli_json("diff", "old", "rewritten")["regressions"] == ["1"]


@pytest.mark.parametrize(
    "asking",
    [
        {"template": "Is the day good?\n{{\nrow['Ticket text'] }}"},
        {"fill": {"prompt": "{{ row['ticket text'] }}"}},
        {"vary": {"template": ["{{ row['Ticket text'] }}"]}},
    ],
)
def test_rows_pair_by_the_cells_that_the_template_names(server, run, asking):
    server.script = lambda request: Say(request.prompt[-1])
    for day, texts in (("old", "ab"), ("new", "xab")):
        run([{"Ticket text": text, "day": day} for text in texts], out=day, expect="a", **asking)
    changes = cli_json("diff", "old", "new", "--fail-on-regression")
    assert (changes["unchanged"], len(changes["new"])) == (2, 1)
    assert cli_json("compare", "old", "new")["groups"][1]["paired"] == 2
