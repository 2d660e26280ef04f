import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support.helpers import MARKUP, cli, missing


@pytest.fixture
def visit(monkeypatch):
    """Open a run's report. At the end, the page must have had no error and fetched nothing."""
    program = shutil.which("chromium") or shutil.which("google-chrome") or missing("Chromium")
    monkeypatch.delenv("TMPDIR")  # its path is too long for Chromium's socket
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(offline=True)
        page.on("pageerror", problems.append)
        page.on("console", problems.append)
        page.on("request", lambda sent: sent.is_navigation_request() or problems.append(sent))

        def open_report(folder):
            page.goto(Path(cli("report", folder).stdout.strip()).as_uri())
            return page

        yield open_report
    assert problems == []


def ids(page):
    return page.locator("#jobs td.id").all_text_contents()


def test_failures_come_first_and_the_table_searches_filters_and_sorts(night, visit):
    page = visit(night)
    assert page.title() == "jobs: 4 of 6 ok"
    assert ids(page)[:4] == ["spin", "refused", "miss", "007"]
    page.fill("#search", "SAYS 4711")
    assert ids(page) == ["007"]
    page.fill("#search", "")
    page.select_option("#filter", label="failed")
    assert ids(page) == ["spin", "refused"]
    page.select_option("#filter", label="All outcomes")
    page.click("button[data-key=tokens]")
    assert ids(page)[:2] == ["007", "spin"]
    page.click("button[data-key=tokens]")
    assert ids(page)[0] == "refused"


def test_a_click_opens_the_conversation(night, visit):
    page = visit(night)
    page.click("#jobs td.id:text('007')")
    assert page.inner_text("dialog .thinking div") == "let me look"
    assert page.inner_text("dialog .result div") == "4711"
    page.keyboard.press("Escape")
    assert page.is_hidden("dialog")


def test_markup_stays_text(night, visit):
    page = visit(night)
    assert MARKUP in page.inner_text(".errors")
    page.click("#jobs tbody tr:last-child")
    assert MARKUP in page.inner_text("#job-id")
    assert MARKUP in page.inner_text("dialog .assistant")
    assert page.locator("img, b:text('bold')").count() == 0


def test_a_large_run_keeps_its_failures_and_says_what_is_left_out(grown, visit):
    failure = {"status": "failed", "reason": "timeout", "error": "too slow"}
    folder = grown(12_000, lambda n: failure if n == 11_999 else {"output": "word " * 500})
    page = visit(folder)
    assert (folder / "report.html").stat().st_size < 8 * 2**20
    assert (ids(page)[0], len(ids(page))) == ("j11999", 100)
    assert "2,000 of 12,000 rows" in page.inner_text("#left-out")
    page.click("#more")
    assert len(ids(page)) == 600
    page.fill("#search", "j9000")
    page.click("#jobs td.id")
    assert "left out of the report" in page.inner_text("#conversation")
