"""Runs and folders as sources, the operators, and pipelines."""

import json
import os
import re
import shutil
from pathlib import Path

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchrun
from batchrun.inputs.jinja import chunks
from tests.support.helpers import (
    cli,
    cli_json,
    column,
    manifest_of,
    rows_of,
    wait_until,
    write_jobs,
)
from tests.support.server import STALL, Raw, steps
from tests.support.wire import Say, call

EXAM = """
source = "topics.csv"
[stage.questions]
template = "list {{ words }}"
schema = '{"type": "object"}'
[stage.answers]
each = "data.questions"
unique = "item"
template = "answer {{ item }}"
expect = "good"
[stage.digest]
where = "passed"
group_by = "topic"
template = "sum {{ topic }}:{% for row in rows %} {{ row.output }}{% endfor %}"
"""
RUN = ("run", "exam.toml", "-o", "out", "--resume")
REFUSED = Raw(400, {"error": {"message": "odd"}})


def model(request):
    verb, _, rest = request.prompt.partition(" ")
    if verb == "list":
        return Say(json.dumps({"questions": rest.split()}))
    return Say(f"{'bad' if rest == 'hard' else 'good'} {rest}")


def topics(**words):
    lines = [f"{name},{name},{text}\n" for name, text in words.items()]
    Path("topics.csv").write_text("id,topic,words\n" + "".join(lines))


def edit(old, new):
    text = Path("exam.toml").read_text()
    assert old in text
    Path("exam.toml").write_text(text.replace(old, new))


@pytest.fixture
def asked(server):
    """Run the pipeline, and return the prompts that this took."""
    server.script = model
    Path("exam.toml").write_text(EXAM)
    topics(a="p q hard", b="r P")

    def run_exam(*words, expect=0, command=RUN):
        server.requests.clear()
        run_exam.done = cli(*command, *words, expect=expect)
        return sorted(server.prompts)

    return run_exam


def test_rows_flow_through_the_stages(asked):
    assert len(asked("--price", "1,1")) == 8
    assert asked.done.stdout.strip().endswith("out/results.jsonl")
    assert column(rows_of(), "output") == ["good a: good p good q", "good b: good r"]
    assert column(rows_of(), "parents") == [["a/1", "a/2"], ["b/1"]]
    assert rows_of()[0]["metadata"] == {"key": "a", "topic": "a"}
    assert column(rows_of("out/answers"), "parents") == [["a"], ["a"], ["a"], ["b"]]
    summary = cli_json("summary", "out")
    names = "name", "rows_in", "filtered", "duplicates", "jobs", "ok", "tokens"
    assert [[stage[name] for name in names] for stage in summary["stages"]] == [
        ["questions", 2, 0, 0, 2, 2, 30],
        ["answers", 2, 0, 1, 4, 4, 60],
        ["digest", 4, 1, 0, 2, 2, 30],
    ]
    assert (summary["state"], summary["ok"], summary["spent"]["tokens"]) == ("finished", 8, 120)
    assert re.search(r"answers +finished +2 +0 +1 +4", cli("summary", "out").stdout)
    shown = cli("show", "out", "a").stdout
    assert all(text in shown for text in ("a/2: good q", "of stage questions", "from topics.csv"))
    assert "led to 3 row(s) of stage answers" in cli("show", "out", "questions: a").stdout
    exported = cli("export", "out", "--format", "jsonl", "--where", "id == 'b'", "--to", "-").stdout
    assert json.loads(exported) == rows_of()[1]
    assert [(run["ok"], run["state"]) for run in cli_json("ls", ".")] == [(8, "finished")]
    loaded = batchrun.load("out/results.jsonl")
    assert (list(loaded.results()), list(loaded.stages)) == (
        rows_of(),
        column(summary["stages"], "name"),
    )


def test_an_edit_pays_only_for_what_depends_on_it(asked):
    asked()
    assert asked() == []
    topics(a="new p q hard", b="r P")  # which shifts every id of a
    assert asked() == ["answer new", "list new p q hard", "sum a: good new good p good q"]
    topics(a="new p q hard", b="r  P")  # whose answer comes out the same
    assert asked() == ["list r  P"]
    edit("sum ", "total ")
    assert [prompt[:7] for prompt in asked()] == ["total a", "total b"]
    assert asked("--rerun", "--only", "answers: b/1") == ["answer r"]
    edit("stage.answers", "stage.replies")
    assert asked() == []
    assert asked(command=("resume", "out/replies", "--rerun", "--where", "item == 'r'")) == [
        "answer r"
    ]


def test_a_trial_grows_into_the_full_run(asked):
    command = "run", "exam.toml"
    assert len(asked("--limit", 1, command=command)) == 5
    assert "--limit or --only left out" in rows_of("runs/exam.latest")[0]["warnings"][0]
    forecast = cli_json("check", "exam.toml", "--resume")["stages"]
    assert [(stage["jobs"], stage.get("to_run")) for stage in forecast] == [
        (2, 1),
        *[(None, None)] * 2,
    ]
    assert asked("--resume", command=command) == ["answer r", "list r P", "sum b: good r"]
    assert column(cli_json("check", "exam.toml", "--resume")["stages"], "to_run") == [0, 0, 0]
    assert asked("--reuse", "runs", command=command) == []
    cli("prune", "runs", "--keep", 1)
    assert (len(os.listdir("runs/exam")), len(rows_of("runs/exam.latest"))) == (1, 2)


@pytest.mark.parametrize("verb", ["list r", "answer r", "sum b"])
def test_a_kill_in_each_stage_costs_one_request(asked, server, start, verb):
    server.script = lambda request: STALL if request.prompt.startswith(verb) else model(request)
    process = start(*RUN, "-c", 1)
    wait_until(lambda: any(prompt.startswith(verb) for prompt in server.prompts))
    cli(*RUN, expect=4)
    assert cli_json("summary", "out")["state"] == "running"
    process.kill()
    process.wait(30)
    assert cli_json("summary", "out")["state"] == "killed"
    cli("report", "out")
    before, server.script = len(server.requests), model
    assert before + len(asked(command=("resume", "out"))) == 9
    assert column(rows_of(), "status") == ["ok", "ok"]


def test_one_budget_and_one_deadline(asked, server):
    assert len(asked("--budget-tokens", 60, "-c", 1, expect=3)) == 4
    assert (
        "In stage answers: The pipeline has used 60 tokens of its budget of 60" in asked.done.stderr
    )
    assert column(cli_json("summary", "out")["stages"], "state") == [
        "finished",
        "stopped",
        "not begun",
    ]
    assert "has not begun" in cli("export", "out", "--to", "a.csv", expect=2).stderr
    assert asked(expect=3) == []
    server.script = lambda request: STALL if request.prompt.startswith("sum") else model(request)
    asked("--forget", "budget_tokens", "--deadline", 3, expect=3)
    assert manifest_of()["stop_reason"] == "deadline"


@pytest.mark.parametrize("failing", ["answer q", "list p q hard"])
def test_a_group_that_may_lack_a_member_waits(asked, server, failing):
    server.script = lambda request: REFUSED if request.prompt == failing else model(request)
    assert "sum a" not in str(asked(expect=3))
    assert {row["id"]: row["reason"] for row in rows_of()} == {"a": "incomplete_group", "b": None}
    assert column(rows_of(), "status").count("pending") == 1
    asked("--max-failed", 0.5)
    warnings = {row["id"]: row["warnings"] for row in rows_of()}
    lacking = {"a": ["The group may lack 1 row(s) that failed earlier."]}
    assert warnings == {"b": []} | (lacking if failing == "answer q" else {})
    server.script = model
    asked("--retry-failed", "--max-failed", 0)
    assert column(rows_of(), "output") == ["good a: good p good q", "good b: good r"]
    assert (column(rows_of(), "warnings"), manifest_of()["state"]) == ([[], []], "finished")


def test_if_the_key_is_in_a_lost_answer_every_group_waits(asked, server):
    edit('group_by = "topic"', 'group_by = "output[:4]"')
    edit("{{ topic }}", "{{ key }}")
    server.script = lambda request: REFUSED if request.prompt == "answer q" else model(request)
    asked(expect=3)
    assert column(rows_of(), "status") == ["pending"]


def test_a_stage_that_gets_no_rows_is_no_error_and_limits_are_each_stages(asked):
    topics(a="hard")
    asked()
    assert (rows_of(), manifest_of()["state"]) == ([], "finished")
    asked("--fail-under", 0.5, expect=1)
    assert "In stage answers, 0" in asked.done.stderr


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("group_by", "groupby", "stage.digest.groupby is not a setting. Did you mean group_by?"),
        ('"passed"', '"passed =="', "Stage digest: where: unexpected"),
        (
            '"passed"',
            '"pased"',
            "Stage digest: where uses pased, which its rows will not have. Did",
        ),
        ("{{ item }}", "{{ item | nope }}", "Stage answers: --template, line 1: No filter"),
        ("row.output", "row.outptu", "in its loop over rows, uses outptu"),
        ('expect = "good"', "", "where uses passed, but answers has no rule"),
        ("schema =", "# ", "each uses data, but questions has no schema"),
        ("{{ topic }}", "{{ words }}", "Stage digest: template uses words"),
        ("topics.csv", "gone.csv", "stage.questions: its source, gone.csv, is no earlier stage"),
        ("each =", 'source = "digest"\neach =', "does not come before it"),
        ("each =", "deadline = 5\neach =", "stage.answers.deadline is for the whole run"),
        ("each =", 'model = "groq:m"\neach =', "GROQ_API_KEY"),
        ("each =", 'tools = "nope"\neach =', "Stage answers: The run's setting tools names 'nope'"),
        ("stage.digest", "stage.output", "that name is taken"),
        ("{{ words }}", "{{ word }}", "Stage questions: "),
    ],
)
def test_mistakes_are_found_before_anything_is_paid_for(asked, command, old, new, said):
    edit(old, new)
    assert asked(command=(command, *RUN[1:]), expect=2) == []
    assert (said in asked.done.stderr, Path("out").exists()) == (True, False), asked.done.stderr


def test_a_stages_own_model_wins_and_gets_no_other_providers_address(asked, server, other):
    other.script = model
    edit("each =", 'model = "anthropic:dear"\neach =')
    assert len(asked("-m", "openai:cheap", "--base-url", other.url)) == 4
    assert {request.body["model"] for request in server.requests} == {"dear"}
    assert [request.body["model"] for request in other.requests] == ["cheap"] * 4


def test_earlier_stages_are_there_by_name(asked):
    more = "{{ questions.data.questions[0] }} {{ answers.item }} {{ questions.topic }}"
    edit(
        "[stage.digest]", f'[stage.last]\ntemplate = "x {more}"\n[stage.digest]\nsource = "answers"'
    )
    assert [prompt for prompt in asked() if prompt[0] == "x"] == [
        "x p hard a",
        "x p p a",
        "x p q a",
        "x r r b",
    ]


def test_a_strangers_pipeline_is_not_resumed_unasked(asked, monkeypatch):
    asked()
    monkeypatch.setenv("XDG_STATE_HOME", "elsewhere")
    assert "--trust" in cli("resume", "out", expect=2).stderr
    assert (
        "holds a pipeline" in cli("run", write_jobs("a"), "-o", "out", "--resume", expect=2).stderr
    )


def test_a_run_is_a_source_and_its_answers_are_only_data(server, run):
    said = {
        "a": '["{{ 7 * 7 }}", "../jobs.jsonl"]',
        "b": '{"a": 1}',
        "c": str([*range(10_001)]),
    }
    server.script = lambda request: REFUSED if request.prompt == "d" else Say(said[request.prompt])
    first = run([{"id": name, "prompt": name, "team": "t"} for name in "abcd"], schema="{}")
    server.script = model
    second = batchrun.run(first, each="data", template="say {{ team }} {{ item }}", out="second")
    rows = list(second.results())
    assert column(rows, "output") == ["good t {{ 7 * 7 }}", "good t ../jobs.jsonl", None, None]
    assert ("no list" in rows[2]["error"], "over 10,000" in rows[3]["error"]) == (True, True)
    assert (rows[0]["metadata"].keys() >= {"team", "item"}, "data" in rows[0]["metadata"]) == (
        True,
        False,
    )
    assert second.summary["stages"][0]["not_ok"] == 1
    with pytest.raises(ValueError, match="may name only artifacts"):
        batchrun.run(
            first, where="id == 'a'", template="x", fill={"inputs": "jobs.jsonl{{ output[:0] }}"}
        )
    with pytest.raises(ValueError, match="'outptu' is undefined"):
        batchrun.run(first, template="{{ outptu }}")
    with pytest.raises(ValueError, match="another folder"):
        batchrun.run(first, out=first.path, resume=True)
    server.requests.clear()
    shutil.rmtree(first.path)
    assert (list(second.resume().results())[:2], server.requests) == (rows[:2], [])


def test_a_cheap_model_first(server):
    def script(request):
        if "Rubric: " in request.prompt:
            return Say(json.dumps({"reason": "", "passed": "wrong" not in request.prompt}))
        return Say(
            "wrong" if (request.body["model"], request.prompt) == ("cheap", "b") else "right"
        )

    server.script = script
    server.listing = Raw(body={"data": [{"id": "dear"}, {"id": "judge"}]})
    rules = "--expect-rubric", "Is it so?", "--judge-model", "openai:judge"
    cli("run", write_jobs("abc"), "-m", "openai:cheap", "-o", "cheap", *rules)
    server.requests.clear()
    words = "run", "cheap", "-m", "openai:dear", "--where", "not passed", "--keep-unmatched", *rules
    assert (lambda it: (it["to_run"], it["reused"]))(cli_json("check", *words[1:])) == (1, 2)
    cli(*words)
    cli(*words, "--resume")
    cli("resume", "runs/from-jobs.latest")
    rows = rows_of("runs/from-jobs.latest")
    assert [request.body["model"] for request in server.requests] == ["dear", "judge"]
    assert column(rows, "model") == ["openai:cheap", "openai:dear", "openai:cheap"]
    assert (column(rows, "passed"), column(rows, "input_tokens")) == ([True] * 3, [0, 10, 0])
    assert "right" in cli("show", "runs/from-jobs.latest", "a").stdout


@pytest.mark.parametrize("is_a_pipeline", [False, True])
def test_the_dear_model_is_asked_the_same_and_gets_the_failed_rows_too(server, is_a_pipeline):
    def script(request):
        is_cheap = request.body["model"] == "cheap"
        odd = {"Q b": Say("wrong"), "Q c": Say("cut", is_cut=True)} if is_cheap else {}
        return odd.get(request.prompt, Say("right"))

    server.script = script
    write_jobs([{"id": name, "text": name, "gold": "right"} for name in "abc"])
    first = {"template": "Q {{ text }}", "system": "Brief.", "expect": "{{ gold }}"}
    first |= {"model": "openai:cheap", "max_failed": 1}
    second = {"model": "openai:dear", "where": "not passed", "keep_unmatched": True}
    if is_a_pipeline:
        keys = [
            "".join(f"{k} = {json.dumps(v)}\n" for k, v in it.items()) for it in (first, second)
        ]
        Path("p.toml").write_text("source = 'jobs.jsonl'\n[stage.a]\n{}[stage.b]\n{}".format(*keys))
        dear = batchrun.run("p.toml")
    else:
        dear = batchrun.run(batchrun.run("jobs.jsonl", **first), **second)
        shutil.rmtree("runs/jobs")
    dear.resume()
    assert column(dear.results(), "passed") == [True] * 3
    sent = sorted((r.prompt, r.body["model"], str(r.messages)) for r in server.requests)
    assert [each[:2] for each in sent][1:3] == [("Q b", "cheap"), ("Q b", "dear")]
    assert (len(sent), sent[1][2]) == (5, sent[2][2])


def test_answers_join_the_rows_of_the_frame_that_they_came_from(server):
    frame = pandas.DataFrame({"id": [1, 2, 3, 4], "t": list("abcd")}, index=[9, 7, 5, 3])
    first = batchrun.run(frame, template="{{ t }}", where="id > 1")
    second = batchrun.run(first, template="{{ t }}!", where="t != 'c'")
    joined = frame.join(second.to_pandas()[["output"]])
    assert joined["output"].fillna("").tolist() == ["", "echo: b!", "", "echo: d!"]
    assert frame.merge(second.to_pandas(), on="id")["t"].tolist() == ["b", "d"]
    assert batchrun.load(second.path).to_pandas().index.tolist() == [1, 3]
    cli("export", second.path, "--to", "a.xlsx")
    sheet = pandas.read_excel("a.xlsx").iloc[0]
    assert (sheet["earlier.output"], sheet["output"]) == ("echo: b", "echo: b!")


def test_diff_takes_the_same_stage_of_the_night_before(asked, server):
    asked("-o", "runs/1")
    server.script = lambda request: Say("bad") if request.prompt == "answer r" else model(request)
    asked("-o", "runs/2")
    assert (
        "runs/1/answers" in cli("diff", "runs/2/answers", "--fail-on-regression", expect=1).stdout
    )


def test_the_groups_of_one_shard_wait(server, run):
    shard = run([{"prompt": "a", "team": "t"}] * 2, shard="0/2")
    grouped = batchrun.run(shard, group_by="team", template="{{ key }}")
    assert column(grouped.results(), "reason") == ["incomplete_group"]


def test_a_failure_holds_up_only_its_own_branch_of_a_tree(server, run):
    server.script = lambda request: (
        Say("", is_cut=request.prompt == "a1") if request.prompt == "a1" else Say("ok")
    )
    first = run([{"prompt": f"{team}{n}", "team": team} for team in "ab" for n in range(3)])
    for settings, reason in (({}, "incomplete_group"), ({"max_failed": 0.5}, None)):
        parts = batchrun.run(first, group_by="team", group_size=2, template="{{ key }}", **settings)
        whole = list(batchrun.run(parts, group_by="key", template="{{ key }}").results())
        found = {row["id"]: (row["reason"], bool(row["warnings"])) for row in whole}
        assert found == {"a": (reason, not reason), "b": (None, False)}


def test_artifacts_of_several_jobs_do_not_overwrite_each_other(server, run):
    server.script = lambda r: steps(call("write_file", path="f", content=r.prompt), Say("done"))(r)
    first = run(["a", "b"], outputs="f")
    server.script = lambda request: Say("done")
    fill = {"inputs": "{{ rows | map(attribute='artifacts') | sum(start=[]) }}"}
    check = "test $(cat a/f b/f) = ab"
    both = batchrun.run(first, group_by="'all'", template="look", fill=fill, check=check)
    assert column(both.results(), "passed") == [True]


def test_a_file_with_no_text_fails_alone(server):
    Path("docs").mkdir()
    for name, content in {
        "a.md": b"text",
        "b.md": b"\xe9",
        "c.pdf": b"%PDF-",
        "d.png": b"",
    }.items():
        Path("docs", name).write_bytes(content)
    words = "run", "docs", "--each", "text | chunks(9)", "--template", "{{ item }}"
    assert "Pictures are left out" in cli(*words, "-o", "out", expect=1).stderr
    assert column(rows_of(), "reason") == [None, "invalid_job", "invalid_job"]
    assert "--encoding" in rows_of()[1]["error"]
    cli(*words, "--where", "name == 'a.md'")


def test_a_job_works_on_the_files_that_the_one_before_left(server, run):
    server.script = steps(call("write_file", path="d/made", content="text"), Say("done"))
    first = run(["a"], outputs="**")
    server.script = lambda r: steps(call("read_file", path="d/made"), Say(str(r.results)))(r)
    second = batchrun.run(first, template="read", fill={"inputs": "{{ artifacts }}"})
    assert column(second.score(check="grep text d/made").results(), "passed") == [True]
    assert column(second.results(), "output") == ["['text']"]


def test_a_folder_of_files(server):
    files = {
        "b.md": "one two three",
        "sub/a.md": "four",
        ".hidden": "x",
        "keys.env": "x",
        ".git/a": "x",
    }
    for name, text in files.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(text)
    Path("docs/p.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("docs/outside").symlink_to(Path(write_jobs("a")).absolute())
    text = "--where", "item", "--each", "text | default('') | chunks(8)"
    cli("run", "docs", *text, "--template", "{{ name }} {{ item }}", "-o", "docs/out")
    rows = rows_of("docs/out")
    assert column(rows, "id") == ["b.md/1", "b.md/2", "sub/a.md/1"]
    assert rows[2]["metadata"] == {"path": "docs/sub/a.md", "name": "a.md", "item": "four"}
    assert column(rows, "parents") == [["b.md"], ["b.md"], ["sub/a.md"]]
    cli("resume", "docs/out")
    assert len(server.requests) == 3
    pictures = "--where", "text is undefined", "--fill", "attach={{ path }}"
    cli("run", "docs", *pictures, "--template", "look")
    assert (len(server.requests), b"image/png" in server.requests[-1].data) == (4, True)


def test_two_runs_make_a_tree(server, run):
    rows = [{"team": team, "n": n} for n, team in enumerate("aaaab")]
    template = "{{ key }}{% for row in rows %} {{ row.output | default(row.n) }}{% endfor %}"
    server.script = lambda request: Say(f"({request.prompt})")
    first = run(rows, group_by="team", group_size=3, template=template)
    assert column(first.results(), "id") == ["a/1", "a/2", "b"]
    assert column(first.results(), "parents") == [["1", "2", "3"], ["4"], ["5"]]
    second = batchrun.run(first, group_by="key", template=template)
    assert column(second.results(), "output") == ["(a (a 0 1 2) (a 3))", "(b (b 4))"]


def test_a_line_cannot_forge_where_it_came_from(server, run):
    forged = {"id": "other", "parents": ["x"]}
    for settings in ({}, {"where": "true"}):
        [row] = run([{"id": "a", "prompt": "a", "_from": forged}], **settings).results()
        assert (row["id"], row["parents"]) == ("a", [])


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", "text\ncafé\n".encode("cp1252"), ["--encoding", "cp1252"]),
        ("a.jsonl", '{"text": "café"}'.encode("utf-16"), ["--encoding", "utf-16"]),
        ("a.csv", "7,café\n".encode(), ["--columns", "n,text"]),
        ("a.json", '{"v": [1], "rows": [{"text": "café"}], "more": {"a": [{}]}}'.encode(), []),
        ("a.json", '{\n "rows": [\n  {"text": "café"}\n ]\n}\n'.encode(), []),
        ("a.json", '{"text": "café", "prompt": "", "tags": [{"a": 1}]}'.encode(), []),
    ],
)
def test_more_ways_to_save_rows(server, name, content, flags):
    Path(name).write_bytes(content)
    cli("run", name, "--template", "{{ text }}", "-o", "out", *flags)
    Path(name).unlink()
    cli("resume", "out")
    assert server.prompts == ["café"]


@given(st.text("ab .\n", max_size=300), st.integers(1, 60), st.floats(0, 0.5))
def test_chunks_lose_nothing_and_keep_to_their_size(text, size, share):
    assert "".join("".join(chunks(text, size)).split()) == "".join(text.split())
    pieces, at = chunks(text, size, int(size * share)), 0
    assert all(0 < len(piece) <= size for piece in pieces)
    for piece in pieces:
        at = text.index(piece, at)
    assert text.strip().endswith(pieces[-1]) if pieces else not text.strip()


def test_chunks_are_cut_at_the_strongest_break():
    text = "One two. Three four.\n\nFive. Six seven eight nine."
    assert chunks(text, 30) == ["One two. Three four.", "Five. Six seven eight nine."]
    assert chunks("aa bb cc dd ee", 9, 4) == ["aa bb cc", "cc dd ee"]
