import math
from pathlib import Path

import pytest

import batchrun
from tests.support.helpers import ESCAPES, FIXTURES, cli, cli_json, write_jobs
from tests.support.wire import Say


@pytest.fixture
def knowing(server, run):
    """Run jobs that expect "yes" on a model that says so to the prompts in *known*."""

    def go(known, jobs, out, **settings):
        server.script = lambda request: Say("yes" if request.prompt in known else "no")
        return run(list(jobs), out=out, **{"expect": "yes"} | settings)

    return go


def picked(group, names):
    return tuple(group[name] for name in names.split())


def test_two_models_side_by_side(knowing):
    old = knowing("abc", "abcdefghij", "z-old", price="1,1")
    new = knowing("bcdefghi", "jihgfedcba", "a-new", model="openai:other")
    comparison = cli_json("compare", "z-old", "a-new")
    assert comparison == batchrun.compare(old, str(new.path))
    first, second = comparison["groups"]
    names = "name jobs passed pass_rate mean_score wins losses p_value"
    assert picked(first, names) == ("z-old", 10, 3, 0.3, 0.3, None, None, None)
    assert picked(second, names) == ("a-new", 10, 8, 0.8, 0.8, 6, 1, 0.125)
    assert second["interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert (first["cost_usd"], second["cost_usd"]) == (pytest.approx(150e-6), None)
    assert comparison["flaky"] == []
    line = cli("compare", "z-old", "a-new").stdout.splitlines()[2]
    assert " ".join(line.split()).startswith("a-new 10 80.0% 49.0% to 94.3% 0.800")
    assert line.split()[-4:] == ["6", "1", "3", "0.125"]


def test_samples_count_by_job(server, run):
    for out, passes in (("old", {"a": 0, "b": 8, "c": 4}), ("new", {"a": 8, "b": 8, "c": 6})):
        server.script = lambda r, n=passes: Say("yes" if r.body["seed"] < n[r.prompt] else "no")
        run(list("abc"), out=out, model=f"openai:{out}", samples=8, seed=0, expect="yes")
    comparison = batchrun.compare("old", "new")
    new = comparison["groups"][1]
    assert picked(new, "jobs rows passed wins losses p_value") == (3, 24, 2.75, 2, 0, 0.5)
    assert new["interval"][0] < 0.4
    assert comparison["flaky"] == ["c"]


def test_a_folder_of_nights_is_in_order_of_time_and_names_the_flaky_jobs(knowing):
    for name, known in (("mon", "ab"), ("tue", "a"), ("fri", "ab")):
        knowing(known, "abc", f"nights/{name}")
    Path("nights/newest").symlink_to("fri")
    Path("nights/notes").mkdir()
    comparison = cli_json("compare", "nights")
    nights = [picked(group, "name losses") for group in comparison["groups"]]
    assert nights == [("mon", None), ("tue", 1), ("fri", 0)]
    assert comparison["flaky"] == ["b"]
    assert "Flaky jobs (1)\n  b\n" in cli("compare", "nights").stdout


def test_jobs_without_ids_pair_by_their_task(knowing):
    def lines(prompts, **fields):
        return [{"prompt": prompt, **fields} for prompt in prompts]

    knowing("ab", lines("abccd"), "old")
    knowing("abx", lines("xcdcba"), "moved", model="openai:other")
    knowing("bd", lines("dbay", note="edited"), "edited", system="Be brief.")
    _, moved, edited = batchrun.compare("old", "moved", "edited")["groups"]
    assert picked(moved, "paired wins losses p_value") == (5, 0, 0, 1)
    assert picked(edited, "paired wins losses") == (3, 1, 1)
    assert "edited: 3 of its scored jobs pair" in cli("compare", "old", "edited").stdout


def test_rows_of_data_pair_under_another_template(knowing):
    knowing(["Q: a"], [{"q": "a"}, {"q": "b"}], "old", template="Q: {{ q }}")
    knowing(["a?", "b?"], [{"q": "b"}, {"q": "a"}], "new", template="{{ q }}?")
    assert picked(batchrun.compare("old", "new")["groups"][1], "paired wins losses") == (2, 1, 0)


def test_numbers_that_were_given_as_ids_are_believed(knowing):
    knowing("a", [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}], "old")
    knowing("a", [{"id": 1, "prompt": "b"}, {"id": 2, "prompt": "a"}], "new")
    assert picked(batchrun.compare("old", "new")["groups"][1], "wins losses") == (1, 1)


def test_variants_are_in_the_order_given_and_an_undecided_rule_is_no_miss(grown):
    def row(variant, job, index, **fields):
        return {"variant": variant, "source_id": job, "index": index, **fields}

    rows = [
        row(ESCAPES, "a", 1, passed=False, score=0.5),
        row(ESCAPES, "b", 3, passed=None, status="failed", reason="check_error"),
        row(ESCAPES, "c", 5, passed=False, status="failed", reason="timeout"),
        *(row("z", job, 2 * at, passed=True, score=1.0) for at, job in enumerate("abc")),
    ]
    comparison = cli_json("compare", folder := grown(6, rows.__getitem__))
    first, second = comparison["groups"]
    assert (first["name"], second["name"], comparison["flaky"]) == ("z", ESCAPES, [])
    assert picked(second, "jobs checked undecided losses mean_score") == (3, 2, 1, 2, 0.25)
    text = cli("compare", folder).stdout
    assert "1 left out, as a rule could not decide" in text and "\x1b" not in text


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (5, 5), (0, 9), (1100, 1000), (3000, 0)])
def test_the_paired_test_is_exact(grown, wins, losses):
    n = wins + losses
    old = grown(n + 1, lambda job: {"passed": job >= wins}, "old")
    new = grown(n + 1, lambda job: {"passed": job < wins or job == n}, "new")
    as_uneven = sum(math.comb(n, k) for k in range(n + 1) if abs(2 * k - n) >= abs(wins - losses))
    assert batchrun.compare(old, new)["groups"][1]["p_value"] == pytest.approx(as_uneven / 2**n)


def test_a_released_folder_an_unscored_run_and_an_empty_one(run):
    folders = [FIXTURES / "format-1", run(["note"], out="a/out").path]
    folders.append(run([], allow_empty=True, out="b/out").path)
    released, unscored, empty = cli_json("compare", *folders)["groups"]
    assert picked(released, "jobs passed mean_score") == (3, 1, 1)
    assert picked(unscored, "name pass_rate p_value") == ("a/out", None, None)
    assert picked(empty, "name jobs") == ("b/out", 0)
    assert "a/out: no job was scored" in cli("compare", *folders).stdout


def test_the_folder_above_the_nights_is_not_taken_for_its_latest_run(server):
    cli("run", write_jobs(["a"]))
    assert "such as runs/jobs." in cli("compare", "runs", expect=2).stderr
    assert len(cli_json("compare", "runs/jobs")["groups"]) == 1


def test_what_is_no_run_is_named():
    for path in (".", "absent", write_jobs(["a"])):
        assert "is not a run folder" in cli("compare", path, expect=2).stderr
    for runs in ((), (["a", "b"],)):
        with pytest.raises(ValueError, match="compare"):
            batchrun.compare(*runs)


def test_a_matrix_of_lines_without_ids_over_two_nights(server):
    server.script = lambda r: Say("yes" if r.body["model"] == "a" or r.prompt == "1" else "no")
    for out, prompts in (("mon", "123"), ("tue", "321")):
        jobs = write_jobs([{"prompt": prompt} for prompt in prompts])
        matrix = ("--vary", "model=openai:z", "--vary", "model=openai:a", "--samples", 2)
        cli("run", jobs, "--expect", "yes", "-o", f"nights/{out}", *matrix)
    z, a = variants = list(cli_json("summary", "nights/mon")["by_variant"])
    assert [group["name"] for group in batchrun.compare("nights/mon")["groups"]] == variants
    comparison = batchrun.compare("nights")
    assert [picked(group, "name jobs passed wins losses") for group in comparison["groups"]] == [
        (f"mon {z}", 3, 1, None, None),
        (f"mon {a}", 3, 3, 2, 0),
        (f"tue {z}", 3, 1, 0, 0),
        (f"tue {a}", 3, 3, 0, 0),
    ]
    assert [g["against"] for g in comparison["groups"]] == [
        None,
        f"mon {z}",
        f"mon {z}",
        f"mon {a}",
    ]
    manifest = Path("nights/tue/run.json")
    manifest.write_text(manifest.read_text().replace('"finished",', '"running",'))
    *table, note = cli("compare", "nights").stdout.splitlines()
    assert [line.split()[-1] for line in table] == ["against", "-", "#1", "#1", "#2"]
    assert table[0].split()[:2] == ["jobs", "rows"] and table[1].split()[3:5] == ["3", "6"]
    assert note.endswith("tue: the run is killed, so its figures are partial.")
    assert comparison["flaky"] == []
    assert cli_json("diff", "nights/tue")["unchanged"] == 12


def test_a_job_that_score_gave_another_rule_is_not_flaky(knowing):
    knowing("a", "a", "one")
    knowing("a", "a", "two").score(expect="no")
    comparison = batchrun.compare("one", "two")
    assert (comparison["groups"][1]["losses"], comparison["flaky"]) == (1, [])
