"""The manual's tables, links and recipes, held against the product."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import batchrun
from batchrun.core.result import Reason, Result, StopReason
from batchrun.settings.declarations import JOB_FIELDS
from tests.support import settings_page
from tests.support.helpers import ROOT, cli, column, missing, rows_of, write_jobs
from tests.support.server import Raw, steps
from tests.support.wire import Say, call

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("[js]*/README.md")]


def text_of(page):
    return (ROOT / "docs/reference" / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def names_after(code):
    exec(code, names := {"__name__": "__main__"})
    return names


def test_the_settings_page_is_current():
    assert text_of("settings.md") == settings_page.current_text()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("jobs.md", JOB_FIELDS),
        ("results.md", [*Result.__struct_fields__, *Reason]),
        ("failures.md", list(StopReason)),
    ],
)
def test_every_name_is_documented(page, names):
    assert [name for name in names if f"`{name}`" not in text_of(page)] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(page)):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", text_of(target).lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, path, anchor)


def test_every_json_example_can_be_pasted_as_lines():
    for page in PAGES:
        for line in "".join(blocks(page, "json")).splitlines():
            assert isinstance(json.loads(line), dict), page


def test_every_flag_exists(monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    commands = ["run", "check", "summary", "show", "diff", "export", "cache", "prune", "apply"]
    commands += ["review", "compare"]
    offered = set(re.findall(r"--[a-z-]+", "".join(cli(c, "--help").stdout for c in commands)))
    offered.add("--no-batch")  # help shows the other way only of a switch that is on
    of_other_programs = (
        r".*(uv tool install|`COPY --|ray start|get-auth-token|SBATCH|systemctl"
        r"|tests\.benchmarks|git -C|git status|diff --git).*"
    )
    for page in PAGES:
        named = re.findall(
            r"(?<![\w-])--[a-z][a-z-]*[a-z]\b", re.sub(of_other_programs, "", text_of(page))
        )
        not_ours = {"--no", "--allow-empty", "--junitxml"}
        assert set(named) - offered <= not_ours, page


def test_the_crontab_line_runs_in_a_bare_environment(server):
    (line,) = blocks("../nightly.md", "crontab")
    Path("batchrun.toml").write_text(*blocks("../nightly.md", "toml"))
    Path(".venv").symlink_to(sys.prefix)
    variables = f"BATCHRUN_MODEL=openai:gpt-4o-mini\nOPENAI_BASE_URL={server.url}\n"
    Path(".env").write_text(f"{variables}OPENAI_API_KEY=from-the-file\n")
    write_jobs(["a"], "articles.jsonl")
    command = line.split(maxsplit=5)[5].replace("/srv/nightly", str(Path.cwd()))
    for _ in range(2):
        done = subprocess.run(["env", "-i", "/bin/sh", "-c", command], capture_output=True, cwd="/")
        assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    folders = list(Path("runs").glob("20??-??-??"))
    assert column(rows_of(folders[0]), "status") == ["ok"]
    assert [r.headers["authorization"] for r in server.requests] == ["Bearer from-the-file"] * len(
        folders
    )


def test_the_python_example(server, capsys):
    server.script = lambda r: steps(call("word_count", text="to be"), Say("".join(r.results)))(r)
    names_after(blocks("python.md", "python")[0])
    assert capsys.readouterr().out == "finished 1\ncount 2 8\n"


def test_the_example_of_a_scorer(one):
    Path("mine.py").write_text(*blocks("scoring.md", "python"))
    (verdict,) = one({"scorers_from": "mine.py"}, most_words=1)["scores"]
    assert (verdict["name"], verdict["passed"], verdict["note"]) == ("is_brief", False, "2 words")


def test_the_recipe_for_code(server):
    if not Path("/usr/bin/python3").exists():
        missing("/usr/bin/python3")
    answers = ["    return 1", "def one():\n    return 1", "    return 2", ""]
    test = "def check(candidate):\n    assert candidate() == 1"
    tasks = [
        {"task_id": n, "prompt": f'def one():\n    """{n}"""\n', "test": test, "entry_point": "one"}
        for n in range(len(answers))
    ]
    write_jobs(tasks, "HumanEval.jsonl")
    server.script = lambda r: Say(f"```python\n{answers[int(r.prompt[-5])]}\n```")
    words = shlex.split(blocks("scoring.md", "sh")[1].replace("\\\n", ""))
    cli(*words[1:], "-o", "out")
    assert column(rows_of(), "passed") == [True, True, False, False]


def test_the_example_of_a_tool(server, one):
    Path("mine.py").write_text(*blocks("tools.md", "python"))
    server.script = steps(call("save_order", item="bolt", count="3"), Say("done"))
    row = one({"tools_from": "mine.py", "out": "out"}, outputs="order.txt")
    assert Path("out", *row["artifacts"]).read_text() == "3 x bolt"


def test_the_data_frame_recipes_on_a_hard_run(server):
    server.script = lambda r: Raw(400, {"error": "no"}) if r.prompt == "299" else Say("12")
    jobs = [{"id": f"{n:03}", "prompt": str(n), "tools": "none"} for n in range(301)]
    jobs[-1]["team"] = "late"  # past the 100 rows that polars takes its types from
    recipes = blocks("analysis.md", "python")
    for plain_night in (jobs[:3], jobs[:2]):
        batchrun.run(plain_night)
    assert [len(names_after(recipe)["rows"]) for recipe in recipes] == [2, 2, 5]
    batchrun.run(jobs)
    pandas, polars, duckdb = map(names_after, recipes)
    failure = ("299", "bad_request", "HTTP 400: no. Correct the job or its params.")

    assert list(pandas["rows"].loc[7, ["id", "output"]]) == ["007", "12"]
    assert list(pandas["failures"].itertuples(index=False)) == [failure]
    assert pandas["rows"]["metadata.team"][300] == "late"

    assert (polars["rows"]["id"][7], polars["failures"].rows()) == ("007", [failure])
    assert polars["rows"]["metadata"][300] == {"team": "late"}

    assert duckdb["rows"].filter("id = '007'").select("id").fetchall() == [("007",)]
    assert duckdb["failures"].fetchall() == [failure]
    assert dict(duckdb["teams"].fetchall()) == {None: 305, "late": 1}
