"""The page of `report` and `compare --to`, in a real browser."""

import base64
import csv
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from tests.support.browser import settled
from tests.support.helpers import ESCAPES, FIXTURES, MARKUP, cli, cli_json, rows_of, write_jobs
from tests.support.server import Raw, steps
from tests.support.wire import Say, call

GIF = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
SHOWN = MARKUP + ESCAPES.encode("unicode_escape").decode().replace("\\x", "\\u00")


def test_the_verdict_comes_first_and_the_figures_follow_the_slice(night, reader):
    reader.open("report", night)
    assert reader.page.title() == "jobs: 1 passed, 2 failed, 1 did not pass, 2 not scored"
    assert reader.tiles.items() >= {"Ran": "6", "Failed": "2", "Pass rate": "50.0%"}.items()
    assert reader.ids[:4] == ["spin", "refused", "miss", "007"]

    reader.select_option("[data-key=by]", "metadata.team")
    assert [row[:5] for row in reader.table("#slices")[:2]] == [
        ["b", "", "2", "2", "-"],
        ["a", "", "2", "0", "50.0%"],
    ]
    reader.click("#slices a:text-is('b')")
    assert (reader.ids, reader.tiles["Ran"]) == (["spin", "refused"], "2")
    reader.click("#causes a:has-text('step_limit')")
    assert (reader.ids, reader.tiles["Failed"]) == (["spin"], "1")
    reader.click("#slice button")
    assert reader.texts("a:focus") == ["spin"]
    reader.click(".chip:has-text('cause')")
    reader.click(".chip")

    reader.click("#jobs th a:text('Tokens')")
    assert reader.ids[:2] == ["007", "spin"]
    reader.click("#jobs th a:text('Tokens')")
    assert reader.ids[-3:] == ["spin", "007", "refused"]  # the unknown is last either way
    for query, found in (("SAYS 4711", ["007"]), ('"let me look"', ["007"]), ('"me let"', [])):
        reader.fill("#search", query)
        assert reader.ids == found


def test_addresses_history_and_the_keyboard(night, reader):
    page = reader.page
    reader.open("report", night)
    reader.key("/")
    page.keyboard.type("read_file")
    assert settled(page).url.endswith("#q=read_file") and reader.ids == ["spin", "007"]
    reader.press("#jobs td.id a", "Enter")
    assert page.title().startswith("spin · ") and page.is_hidden("#jobs")
    reader.key("j")
    reader.reload()
    assert reader.texts("h1:focus") == ["007 passed"]
    assert reader.texts("[data-style=call] .block") == ["path: note"]
    assert reader.texts("[data-style=thinking] .block") == ["let me look"]
    assert reader.texts("[data-style=result] .block") == ["4711"]
    reader.key("k")
    reader.go_back()
    assert reader.texts("a:focus") == ["spin"] and page.input_value("#search") == "read_file"
    reader.go_back()
    assert len(reader.ids) == 6 and page.input_value("#search") == ""

    page.set_viewport_size({"width": 360, "height": 500})
    page.locator("#jobs a:text('slow')").scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    assert place > 0 and page.evaluate("document.documentElement.scrollWidth") == 360
    reader.click("#jobs a:text('slow')")
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 360]
    reader.go_back()
    assert page.evaluate("scrollY") == place

    reader.open("report", night, at="#job=absent&page.jobs=x&sort=__proto__&is.constructor=%")
    assert reader.texts("h1:focus") == ["No job here has the id absent"]


def test_text_stays_text_everywhere(server, run, reader):
    text = MARKUP + ESCAPES
    server.script = lambda request: (
        Raw(400, {"error": {"message": MARKUP}})
        if request.prompt == "refused"
        else Say(text + "right" * (request.body["model"] == "m"), thinking=text)
    )
    jobs = [{"id": text, "prompt": text, "expect": text + "right", text: text}, "refused"]
    jobs = write_jobs(jobs, "<b>bold.jsonl")
    run(jobs, out="<b>one"), run(jobs, out="<img src=x>", model=f"openai:{MARKUP}")
    reader.open("compare", "<b>one", "<img src=x>", "--to", "page.html")
    reader.select_option("[data-key=by]", f"metadata.{text}")
    assert MARKUP in reader.texts("#causes")[0] and MARKUP in reader.texts("header")[0]
    reader.click("#slices a:has-text('script')")
    assert reader.texts("#differences .block") == [SHOWN + "right", SHOWN]
    assert reader.ids == [SHOWN, SHOWN]
    reader.click("#jobs tbody tr:last-child a")
    assert reader.texts("#job h1") == [f"{SHOWN} did not pass"]
    assert reader.texts("#verdict .block")[0] == SHOWN + "right"
    assert reader.page.locator("img, b:text-is('bold')").count() == 0
    assert not set(reader.page.inner_text("html") + reader.page.title()) & set("\x1b\x9b\u202e")


def test_a_job_explains_its_verdict_and_undecided_is_no_miss(server, run, reader):
    jobs = [
        {"id": "sum", "prompt": "16", "expect_number": "17", "check": "echo too low; exit 1"},
        {"id": "unsure", "prompt": "p", "check": "no-such-program"},
        {"id": "fine", "prompt": "p", "expect": "p"},
    ]
    reader.open("report", run(jobs).path)
    assert reader.texts("h1") == ["1 passed, 1 undecided, 1 did not pass"]
    expected = {"Failed": "0", "Did not pass": "1", "Undecided": "1", "Pass rate": "50.0%"}
    assert reader.tiles.items() >= expected.items()
    assert "expect_number, check too low" in reader.texts("#causes a")
    reader.click("#rules tr:has-text('check') a")
    assert reader.ids == ["sum"]
    reader.click("#jobs td.id a")
    said = dict(zip(reader.texts("#verdict dt"), reader.texts("#verdict dd"), strict=True))
    assert said["Output"].strip() == "too low"
    assert reader.texts(".rule:has-text('expect_number') dd")[:2] == ["17", "16"]


def test_warnings_a_checks_last_words_and_a_pass_at_a_limit(grown, reader):
    def checked(note, got="exit 1", **fields):
        check = {"name": "check", "passed": note is None, "got": got, "note": note}
        return {"passed": note is None, "scores": [check], **fields}

    rows = [
        checked(None),
        checked(None, status="failed", reason="step_limit", warnings=["Cut at 9.", "Slow."]),
        checked(
            "FAILED t.py::test_a - assert 1 == 2\n= 1 failed in 0.1s =", warnings=["Cut at 7."]
        ),
        checked("\x1b[31mFAILED\x1b[0m t.py::test_a - assert 5 == 2\n1 failed, 2 passed in 3s"),
        checked("ERROR: test_b\nKeyError: 'b'\n\n-----\nRan 1 test in 0.0s\n\nFAILED (errors=1)"),
        checked("collecting", got="stopped: timeout"),
        checked(""),
    ]
    reader.open("report", grown(len(rows), rows.__getitem__))
    assert reader.texts("h1") == ["2 of 7 passed (1 at a limit), 5 did not pass"]
    assert "2 of 7 scored" in reader.texts(".tile span") and reader.tiles["Failed"] == "0"
    assert reader.ids[-2:] == ["j0", "j1"]
    assert reader.texts("#causes li") == [
        "2check FAILED t.py::test_a - assert … == 2",
        "1check KeyError: 'b'",
        "1check stopped: timeout",
        "1check did not pass",
    ]
    assert reader.texts("#warnings li") == ["2Cut at ….", "1Slow."]
    reader.click("#warnings a:text('Slow.')")
    assert (reader.ids, reader.texts("#warnings li")) == (["j1"], ["1Cut at ….", "1Slow."])


def test_a_night_of_misses_is_not_called_ok(run):
    folder = run(["a", "b"], expect="absent").path
    page = cli("report", folder, "--to", "-").stdout
    assert "<title>jobs: 0 of 2 passed, 2 did not pass</title>" in page
    assert '<header class="did-not-pass">' in page


def test_a_large_run_is_whole_in_side_files(grown, reader):
    failure = {"status": "failed", "reason": "timeout", "error": "too slow"}
    folder = grown(
        10_500,
        lambda n: failure if n == 10_499 else {"output": "it's\\" * 500 + f"end{n}.", "steps": n},
    )
    (side := folder / "a #1 page.html.files").mkdir(0o700)
    (stale := side / "0123456789ab-rows-0.js").touch()
    (mine := side / "mine.js").touch()
    assert str(side) in reader.open("report", folder, "--to", folder / "a #1 page.html").stderr
    assert mine.exists() and not stale.exists()
    assert {stat.S_IMODE(path.stat().st_mode) for path in side.glob("*-*")} == {0o600}

    assert (reader.ids[0], len(reader.ids), reader.tiles["Ran"]) == ("j10499", 50, "10,500")
    reader.select_option("[data-key=sort]", "-steps")
    reader.click("[data-key='page.jobs Next']")
    assert reader.ids[0] == "j10448"
    reader.fill("#search", "end10400.")
    reader.click("#jobs td.id a")
    assert reader.texts("h1:focus") == ["j10400 ok"]
    assert reader.texts("#verdict .block") == ["it's\\" * 500 + "end10400."]
    assert reader.texts("[data-style=user] .block") == ["seed"]

    shutil.rmtree(side)
    reader.goto(reader.page.url.partition("#")[0])
    assert reader.tiles["Failed"] == "1"
    assert "Keep the folder a #1 page.html.files beside" in reader.texts("#jobs td.text")[1]
    reader.problems[:] = [p for p in reader.problems if "ERR_FILE_NOT_FOUND" not in str(p)]


def test_nights_side_by_side_agree_with_the_command(server, run, reader):
    jobs = [{"prompt": f"q{n}", "expect": "right", "half": n // 6} for n in range(12)]
    for night, good in enumerate((range(1, 12), range(6), range(2))):

        def script(request, good=good, night=night):
            return Say(f"{'right' if int(request.prompt[1:]) in good else 'wrong'} on {night}")

        server.script = script
        run(jobs[::-1] if night else jobs, out=f"nights/{night}")
    reader.open("compare", "nights", "--to", "page.html")
    assert reader.texts("h1") == ["Last run: 2 of 12 passed, 10 did not pass"]
    figures = cli_json("compare", "nights")
    for row, g in zip(reader.table("#sides"), figures["groups"], strict=True):
        low, high = g["interval"]
        assert (row[0], row[2]) == (g["name"], f"{g['pass_rate']:.1%}")
        assert row[5:7] == [f"{low:.1%} to {high:.1%}", "12"]
        if g["paired"]:
            assert row[3:5] == [str(g["wins"]), str(g["losses"])]
            assert row[1].endswith(f"p = {g['p_value']:.3f}")
    assert reader.texts("#sides .badge") == ["worse"]
    findings = [(row[1], *row[3:5]) for row in reader.table("#sides")]
    reader.click(".legend .did-not-pass")
    assert "outcome" in reader.page.url
    assert [(row[1], *row[3:5]) for row in reader.table("#sides")] == findings
    reader.goto(reader.page.url.partition("#")[0])
    assert reader.texts("#trend-rate circle") == ["0: 91.7%", "1: 50.0%", "2: 16.7%"]
    assert reader.texts(".legend .flaky") == [f"{len(figures['flaky'])} flaky jobs"]
    assert reader.texts("#differences .block")[:3] == ["right on 0", "right on 1", "wrong on 2"]

    reader.select_option("[data-key=with]", "1")
    assert reader.texts("#differences h2") == ["Where the verdicts differ: 7 jobs"]
    reader.click("#slices a:text-is('1')")
    assert [row[2] for row in reader.table("#sides")] == ["100%", "0%", "0%"]
    reader.click("#differences .did-not-pass a")
    assert reader.texts("[data-style=user] .block") == ["q6"]
    assert reader.texts("#kin [aria-current] .block") == ["wrong on 1"]
    assert "one of them" in cli("compare", "nights", "--to", "x", "--json", expect=2).stderr


def test_nights_of_a_matrix(grown, reader):
    def row(n):
        job, variant = (
            f"s{n // 4}",
            f"model=openai:{('small', 'big')[n % 2]},temperature=0.7,seed=1",
        )
        level = "hard" if n >= 60 else "easy"
        return {
            **{"id": f"{job}@{variant}#{n // 2 % 2 + 1}", "source_id": job, "variant": variant},
            "passed": n < 60 if n % 2 else n < 18,
            "metadata": {"question": job, "answer": n // 4 % 5, "level": level},
        }

    for night in "abc":
        manifest = grown(80, row, f"nights/{night}") / "run.json"
    manifest.write_text(manifest.read_text().replace('"finished",', '"running",'))
    reader.open("compare", "nights", "--to", "page.html")
    sides = reader.table("#sides")
    assert [side[3] for side in sides] == ["-", "11", "0", "0", "0", "0"]
    assert sides[3][1].endswith("against a")
    assert [len(reader.texts(f"#trend-rate {mark}")) for mark in ("line", ".partial")] == [2, 2]
    reader.select_option("[data-key=with]", sides[3][0])
    assert reader.texts("#differences h2") == ["Where the verdicts differ: 0 jobs"]
    reader.select_option("[data-key=base]", sides[0][0])
    assert [side[3] for side in reader.table("#sides")] == ["-", "11", "0", "11", "0", "11"]

    reader.open("report", "nights/a")
    assert [line[0] for line in reader.table("#slices")] == ["hard", "easy"]
    is_whole = "cells => cells.every((cell) => cell.scrollWidth <= cell.clientWidth)"
    for width in (1280, 360):
        reader.set_viewport_size({"width": width, "height": 720})
        assert reader.page.locator("#jobs td.id").evaluate_all(is_whole)
    reader.open("report", "nights/a", at="#job=s4")
    assert reader.texts("h1:focus") == [f"{row(18)['id']} did not pass flaky"]
    assert len(reader.texts("#kin .answer")) == 4


def test_a_half_rounds_up_on_the_page_and_in_the_terminal(grown, reader):
    folder = grown(80, lambda n: {"passed": n < 57, "duration_s": 1.25, "cost_usd": 0.125 / 8})
    reader.open("report", folder)
    assert (reader.tiles["Pass rate"], reader.tiles["Median time"]) == ("71.3%", "1.3 s")
    assert all(figure in cli("compare", folder).stdout for figure in ("71.3%", "0.713", "1.3 s"))


def test_samples_stand_together_and_flaky_jobs_stand_out(server, run, reader):
    server.script = lambda r: Say("wrong" if (r.prompt, r.tries) == ("shaky", 2) else "right")
    folder = run(["firm", "shaky"], expect="right", samples=3, concurrency=1).path
    reader.open("report", folder)
    firm, shaky = (
        [row["id"] for row in rows_of(folder) if row["source_id"] == job]
        for job in ("firm", "shaky")
    )
    shaky.insert(0, shaky.pop(1))  # the miss comes first
    assert reader.ids == shaky + firm and reader.texts("#jobs .flaky") == ["flaky"]
    reader.click(".legend .flaky")
    assert reader.ids == shaky
    reader.click("#jobs td.id a")
    assert reader.texts("#kin .block") == ["right", "wrong", "right"]


def test_follow_ups_reused_answers_and_mistakes(server, run, reader):
    server.script = lambda request: Say(f"reply {len(request.messages)}")
    jobs = [{"id": "talk", "prompt": "one", "follow_ups": ["two"], "expect_exact": "bug"}]
    first = run(jobs, price="1,2")
    reader.open("report", run(jobs, price="1,2", reuse=[str(first.path)]).path)
    assert reader.tiles["Cost"] == "$0.00" and "0 tokens; 1 reused" in reader.texts(".tile span")
    reader.click("#causes a")
    assert reader.table("#slices")[0][0] == "expected bug, got reply 3"
    reader.click("#jobs td.id a")
    assert reader.texts(".passage .block") == ["one", "reply 1", "two", "reply 3"]
    assert f"reused from run {rows_of(first.path)[0]['run_id']}" in reader.texts("#verdict")[0]


def test_what_cannot_be_shown_is_said_and_the_rest_stands(grown, reader):
    names = ["long.txt", "blob", "gone", "link"]
    fields = {"artifacts": [f"artifacts/seed/{name}" for name in names], "metadata": {"n": 2**63}}
    folder = grown(1, lambda n: fields)
    (kept := folder / "artifacts/seed").mkdir(parents=True)
    (kept / "long.txt").write_text("line\n" * 2**21)
    (kept / "blob").write_bytes(b"\0\1")
    Path("canary").write_text("outside the run")
    (kept / "link").symlink_to(Path("canary").absolute())
    (folder / "traces/seed.jsonl").write_text("{damaged\n")
    reader.open("report", folder, at="#job=j0")
    notes = ("first 5 MiB", "not text", "no longer", "no longer")
    assert all(a in b for a, b in zip(notes, reader.texts("#files .notice"), strict=True))
    assert reader.texts("#files button") == ["Show all 5,242,880 characters"]
    assert "damaged" in reader.texts("#conversation")[0]
    assert str(2**63) in reader.texts("#fields dd")


def test_a_folder_of_the_first_release_opens_whole(reader):
    reader.open("report", FIXTURES / "format-1", "--to", "page.html")
    assert sorted(reader.ids) == sorted(row["id"] for row in rows_of(FIXTURES / "format-1"))
    reader.click("#jobs a:text-is('note')")
    assert reader.texts("h1:focus") == ["note passed"]
    assert reader.texts("#files .block") == reader.texts("[data-style=result] .block") == ["4711"]


def test_attachments_are_shown_while_they_are_what_was_sent(run, reader):
    Path("dot.gif").write_bytes(dot := base64.b64decode(GIF))
    Path("edited.gif").write_bytes(dot + b"1")
    Path("paper.pdf").write_bytes(b"%PDF-1.4 a paper")
    folder = run([{"id": "a", "prompt": "see", "attach": ["dot.gif", "edited.gif", "paper.pdf"]}])
    Path("edited.gif").write_bytes(dot + b"2")
    reader.open("report", folder.path, at="#job=a")
    assert reader.page.locator("#files img").evaluate("image => image.naturalWidth") == 1
    assert "moved or changed" in reader.texts(".kept:has-text('edited.gif')")[0]
    with reader.page.expect_download() as saved:
        reader.click("#files a")
    assert saved.value.path().read_bytes() == b"%PDF-1.4 a paper"


def test_a_patch_is_shown_as_a_diff(server, run, reader):
    Path("repo").mkdir()
    Path("repo/q.sql").write_text("same\n-- old\n")
    git = ["git", "-C", "repo", "-c", "user.name=n", "-c", "user.email=n@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    server.script = steps(call("write_file", path="q.sql", content=f"same\n{MARKUP}\n"), Say("so"))
    job = {"id": "a", "prompt": "mend", "tools": ["write_file"], "from_repo": "repo"}
    reader.open("report", run([job]).path, at="#job=a")
    assert (reader.texts("del"), reader.texts("ins")) == (["--- old\n"], [f"+{MARKUP}\n"])
    reader.key("Escape")
    assert reader.table("#patches") == [["under 10 lines", "", "1", "-"]]
    assert reader.table("#jobs")[0][3] == "+1 \u22121 in 1 file"


def test_a_pipeline_opens_with_its_funnel_and_links_each_row_to_its_kin(server, reader):
    write_jobs("ab")
    second = "[stage.two]\nwhere = \"id == 'a/1'\"\neach = '[1, 2]'\ntemplate = '{{ item }}'"
    Path("p.toml").write_text(f"source = 'jobs.jsonl'\n[stage.one]\n{second}")
    cli("run", "p.toml", "-o", "out")
    reader.open("report", "out")
    funnel = [" ".join(row[:6]) for row in reader.table("#funnel")]
    assert funnel == ["one finished 2 0 0 2", "two finished 2 3 0 1"]
    reader.click("#funnel a:text('two')")
    assert reader.ids == ["two: a/1"]
    reader.click("#jobs td.id a")
    reader.click("#parents a")
    assert reader.table("#children") == [["two: a/1", "ok"]]


def test_a_search_shows_its_word_and_an_id_comes_first(grown, reader):
    failure = {"status": "failed", "reason": "timeout", "error": "too slow"}
    late = {"output": "filler " * 5000 + "a Needle <b>here</b>"}
    reader.open("report", grown(130, lambda n: failure if n == 120 else late if n == 7 else {}))
    reader.fill("#search", "J12")
    assert reader.ids[:2] == ["j12", "j120"]
    reader.fill("#search", "needle")
    assert reader.texts("#jobs mark") == ["Needle"]
    assert reader.texts("#jobs td.text")[0].endswith("filler a Needle <b>here</b>")
    reader.click("#jobs td.id a")
    assert 0 < reader.page.locator("#verdict mark").bounding_box()["y"] < 720


def test_leaving_a_job_or_a_cause_finds_the_view_as_it_was(grown, reader):
    miss = {"name": "expect_exact", "passed": False, "expected": "billing", "got": "accounts"}
    fields = {"passed": False, "scores": [miss], "output": "accounts"}
    reader.open("report", grown(60, lambda n: fields | {"metadata": {"half": n % 2}}))
    assert reader.texts("#jobs td.text")[0] == "expected billing, got accounts"
    before = reader.table("#slices")
    reader.click("#causes a")
    assert reader.table("#slices")[0][0] == "expected billing, got accounts"
    reader.click(".chip")
    assert reader.table("#slices") == before
    reader.click("#jobs a:text-is('j49')")
    for key in ("j", "j", "Escape"):
        reader.key(key)
    assert (reader.ids[0], reader.texts("a:focus")) == ("j50", ["j51"])


def test_what_got_worse_is_one_click_away_on_a_phone_too(grown, reader):
    grown(30, lambda n: {"passed": n > 1}, "nights/a")
    grown(30, lambda n: {"passed": n < 2 or n > 9, "duration_s": n + 1}, "nights/b")
    reader.page.set_viewport_size({"width": 390, "height": 700})
    reader.open("compare", "nights", "--to", "page.html")
    finding = reader.page.locator("#sides tbody tr:last-child td:nth-child(2)")
    assert (box := finding.bounding_box())["x"] + box["width"] < 390
    before = reader.table("#sides")
    reader.click("[data-key='worse 1']")
    assert reader.texts("#differences h2") == ["What got worse: 8 jobs"]
    assert len(reader.texts(".difference")) == 8 and reader.table("#sides") == before
    assert set(reader.ids) == {f"j{n}" for n in range(2, 10)}
    reader.select_option("[data-key=sort]", "-duration_s")
    assert reader.page.locator("#jobs td.number:visible").first.text_content() == "10.0 s"
    reader.click("#slice button")
    box = reader.page.locator("#search").bounding_box()
    on_top = f"document.elementFromPoint({box['x'] + 5}, {box['y'] + 5}).id"
    assert reader.page.evaluate(on_top) == "search"


def test_a_row_says_what_was_wrong_with_it(server, run, reader):
    server.script = lambda r: Say("half", is_cut=r.prompt == "cut")
    jobs = [
        {"id": "cut", "prompt": "cut", "expect_exact": "billing"},
        {"id": "checked", "prompt": "p", "check": "echo 'error: too low'; exit 1"},
    ]
    reader.open("report", run(jobs).path)
    failed, missed = reader.texts("#jobs td.text")
    assert failed.startswith("expected billing, but: ") and missed == "check: error: too low · half"
    assert reader.tiles["Cost"] == "no price"
    reader.click("#jobs td.id a")
    assert reader.texts(".rule:has-text('Expected by expect_exact') .block") == ["billing"]


def test_the_rows_in_view_leave_as_files_and_as_a_command(server, run, reader):
    server.script = lambda r: Say("right" if r.prompt == "fine" else '=1+1, "so"\nthen')
    ids = ["-x", "it's $(touch canary)", ESCAPES, "fine"]
    jobs = [{"id": name, "prompt": name, "expect": "right", "n": 2**63 + 1} for name in ids]
    folder = run(jobs, out="my run").path
    reader.open("report", folder, at="#is.outcome=did+not+pass")
    lines = reader.saved(lambda: reader.click("[data-key=jsonl]")).read_bytes().splitlines()
    assert lines == (folder / "results.jsonl").read_bytes().splitlines()[:3]
    with reader.saved(lambda: reader.click("[data-key=csv]")).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["'-x", *ids[1:3]]
    assert (rows[0]["output"], rows[0]["metadata.n"]) == ('\'=1+1, "so"\nthen', str(2**63 + 1))

    reader.click("[data-key=rerun]")
    command = reader.page.input_value("#command textarea")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-c", command], env=os.environ | {"PATH": path}, check=True)
    assert command.isprintable() and not Path("canary").exists()
    assert sorted(server.prompts[4:]) == sorted(ids[:3])
