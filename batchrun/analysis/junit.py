"""A run as the JUnit XML that CI services show: a test case for each row."""

import re
from collections import Counter
from typing import BinaryIO
from xml.etree import ElementTree

from batchrun.core import jsontext
from batchrun.core.result import Result, Status
from batchrun.store.joined import joined
from batchrun.store.reader import StoredRun

MAX_TEXT_CHARS = 100_000
# XML cannot hold most of these even as references, and the rest would act on a terminal.
_UNFIT = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def write_junit(run: StoredRun, target: BinaryIO) -> None:
    name = run.manifest.source or "jobs"
    with joined(run) as rows:
        endings: Counter[str | None] = Counter()
        seconds = 0.0
        for row in rows.results():
            endings[_ending(row)] += 1
            seconds += row.duration_s or 0
        # Or a killed run would look like one that passed.
        absent = max(0, run.manifest.jobs - len(rows)) if run.state != "finished" else 0
        suite = _element(
            "testsuite",
            name=name,
            tests=len(rows) + bool(absent),
            failures=endings["failure"],
            errors=endings["error"] + bool(absent),
            skipped=endings["skipped"],
            time=f"{seconds:.3f}",
            timestamp=run.manifest.times.started_at[:19],
        )
        target.write(b'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites>\n')
        target.write(_xml(suite).replace(b" />", b">"))
        for row in rows.results():
            target.write(_xml(_case(row, name)))
    if absent:
        case = _element("testcase", name="(jobs with no row)", classname=name)
        case.append(_element("error", message=f"The run is {run.state}: {absent:,} have no row."))
        target.write(_xml(case))
    target.write(b"</testsuite>\n</testsuites>\n")


def _ending(row: Result) -> str | None:
    if row.status is Status.OK:
        return "failure" if row.passed is False else None
    return "error" if row.status is Status.FAILED else "skipped"


def _case(row: Result, suite: str) -> ElementTree.Element:
    case = _element("testcase", name=row.id, classname=suite, time=f"{row.duration_s or 0:.3f}")
    if (ending := _ending(row)) == "failure":
        missed = [verdict for verdict in row.scores if verdict.passed is False]
        details = "\n".join(
            f"{verdict.name} {part}: {value}"
            for verdict in missed
            for part in ("expected", "got", "note")
            if (value := getattr(verdict, part)) is not None
        )
        rules = ", ".join(verdict.name for verdict in missed) or "its rules"
        case.append(_element(ending, details, message=f"The answer did not pass {rules}."))
    elif ending:
        message = jsontext.shorten(f"{row.reason}: {row.error}")
        kind = {"type": row.reason} if ending == "error" else {}
        case.append(_element(ending, row.error, message=message, **kind))
    if row.output:
        case.append(_element("system-out", row.output))
    return case


def _element(tag: str, text: str | None = None, **attributes: object) -> ElementTree.Element:
    element = ElementTree.Element(tag, {k: _fit(str(value)) for k, value in attributes.items()})
    element.text = text and _fit(text)
    return element


def _fit(text: str) -> str:
    if len(text) > MAX_TEXT_CHARS:
        text = f"{text[:MAX_TEXT_CHARS]}… [cut: the whole text has {len(text):,} characters]"
    return _UNFIT.sub(lambda found: ascii(found[0])[1:-1], text)


def _xml(element: ElementTree.Element) -> bytes:
    return ElementTree.tostring(element, encoding="unicode").encode() + b"\n"
