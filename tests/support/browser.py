"""Chromium, with no network and none of its own background traffic."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.support.helpers import missing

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
