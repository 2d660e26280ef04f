"""How long the report takes to open in a browser, and to read every job."""

import statistics
import time

from tests.benchmarks import harness
from tests.benchmarks.alone import run_plain


def _visit(browser, settled, path, count):
    """Seconds to open the page, to read the last job, to search and to sort, each until drawn."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(120_000)
    page.goto("about:blank")
    last = f"j{count - 1}"
    for at, selector, text in (
        ("", "#jobs td.id", "j0"),
        (f"#job={last}", "[data-style=assistant] .block", f"done {last}"),
        (f'#q="plain {last}"', "#jobs td.id", last),
        ("#sort=-output", "#jobs td.id", last),
    ):
        began = time.perf_counter()
        page.goto(path.as_uri() + at)
        settled(page)
        yield time.perf_counter() - began
        assert page.locator(selector).first.text_content() == text
    page.close()


def report(repeats):
    print("the report in Chromium (target: 100,000 rows open in 3 x the time of 10,000)")
    with harness.Server() as server, harness.scratch() as top:
        pages = {}
        for count in (10_000, 100_000):
            (folder := top / str(count)).mkdir()
            run_plain(count, server, folder)
            # Fifty misses, far apart, which the table must open on.
            rule = "{{ 'absent' if id[1:] | int % " + str(count // 50) + " == 0 else 'done' }}"
            harness.measure([*harness.BATCHRUN, "score", "out", "--fill", f"expect={rule}"], folder)
            cost = harness.measure([*harness.BATCHRUN, "report", "out"], folder)
            pages[count] = folder / "out/report.html"
            sizes = [path.stat().st_size for path in folder.glob("out/report.html.files/*")]
            size = f"{pages[count].stat().st_size / 1e6:.0f} MB and {sum(sizes) / 1e6:.0f} beside"
            print(f"  {count:7,} rows, written {cost}; {size}", flush=True)
        # Only now, since a child's peak memory starts from its parent's.
        from tests.support.browser import chromium, settled

        with chromium() as browser:
            turns = [
                [list(_visit(browser, settled, pages[n], n)) for n in pages] for _ in range(repeats)
            ]
    opening = []
    for count, visits in zip(pages, zip(*turns, strict=True), strict=True):
        opens, *rest = map(statistics.median, zip(*visits, strict=True))
        others = "a job {:.2f} s, search {:.2f} s, sort by text {:.2f} s".format(*rest)
        print(f"  {count:7,} rows, opens in {opens:.2f} s; {others}")
        opening.append(opens)
    print(f"  {opening[1] / opening[0]:.1f} x the time to open")
