"""Chromium, with no network and none of its own background traffic."""

import contextlib
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.helpers import cli, missing

QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome") or missing("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


def settled(page):
    """Wait until the page has drawn what its address asks for."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    page.wait_for_selector("main[aria-busy=false]")
    return page


class Reader:
    """Someone at the page, who waits for it after each thing they do."""

    def __init__(self, page):
        self.page, self.problems = page, []

    def open(self, *command, at=""):
        done = cli(*command)
        self.goto(Path(done.stdout.strip()).absolute().as_uri() + at)
        return done

    def __getattr__(self, action):
        def act(*arguments, **options):
            getattr(self.page, action)(*arguments, **options)
            settled(self.page)

        return act

    def key(self, key):
        self.page.keyboard.press(key)
        settled(self.page)

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def table(self, selector):
        rows = self.page.locator(f"{selector} tbody tr").all()
        return [row.locator("td").all_text_contents() for row in rows]

    @property
    def ids(self):
        return self.texts("#jobs td.id")

    @property
    def tiles(self):
        return dict(zip(self.texts(".tile dt"), self.texts(".tile b"), strict=True))

    def saved(self, act):
        """The file that the page saves when *act* is done."""
        with self.page.expect_download() as download:
            act()
        download.value.save_as(name := download.value.suggested_filename)
        return Path(name)
