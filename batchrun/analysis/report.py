"""The report: one HTML page that needs no network, and stays small however large the run.

Users' and models' text reaches the page only through autoescaping or as JSON that the script
sets as text. A content security policy stands behind both.
"""

import base64
import hashlib
from array import array
from datetime import datetime
from pathlib import Path

import jinja2

from batchrun.analysis import charts, wording
from batchrun.analysis.conversation import Passage, story
from batchrun.analysis.summary import summarize
from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.core.result import Result, Status
from batchrun.store.reader import StoredRun, decode_row, read_lines, row_at

MAX_ROWS = 10_000
MAX_CONVERSATIONS = 2000
CONVERSATION_BYTES = 4 * 2**20
MAX_PASSAGES = 80
PASSAGE_CHARS = 3000
PREVIEW_CHARS = 200

# In the order of the table: what needs attention comes first.
OUTCOMES = ("failed", "did not pass", "pending", "ok")
_ASSETS = Path(__file__).with_name("page")


def render(run: StoredRun) -> bytes:
    summary = summarize(run)
    offsets = [array("q") for _ in OUTCOMES]
    durations, ended, bad = array("d"), array("d"), array("d")
    start = float("inf")
    with run.open_results() as file:
        for offset, row in read_lines(file, decode_row):
            offsets[outcome := _outcome(row)].append(offset)
            if row.started_at and row.duration_s is not None and row.status is not Status.PENDING:
                began = datetime.fromisoformat(row.started_at).timestamp()
                start = min(start, began)
                durations.append(row.duration_s)
                ended.append(began + row.duration_s)
                bad.extend(ended[-1:] if OUTCOMES[outcome] != "ok" else ())
        shown = [offset for group in offsets for offset in group[:MAX_ROWS]][:MAX_ROWS]
        rows, room, conversations = [], CONVERSATION_BYTES, 0
        for offset in shown:
            rows.append(entry := _table_row(row := row_at(file, offset)))
            if row.trace and room > 0 and conversations < MAX_CONVERSATIONS:
                entry["conversation"] = _conversation(row, run)
                room -= len(jsontext.encode(entry["conversation"]))
                conversations += 1

    counts = dict(zip(OUTCOMES, map(len, offsets), strict=True))
    stored = sum(counts.values())
    counts["pending"] += max(0, summary["jobs"] - stored)
    script = (_ASSETS / "report.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, undefined=jinja2.StrictUndefined
    )
    formats = (wording.count, wording.percent, wording.dollars, wording.seconds)
    environment.filters |= {f"as_{function.__name__}": function for function in formats}
    page = environment.get_template("report.html").render(
        name=run.manifest.source,
        summary=summary,
        counts=counts,
        histogram=charts.histogram(durations),
        progress=charts.progress(start, ended, bad, max(summary["jobs"], len(ended))),
        stored=stored,
        shown=len(rows),
        conversations=conversations,
        without_conversation=sum(r["started"] and "conversation" not in r for r in rows),
        # Inside a script element, only "<" can end the text early.
        rows=jsontext.as_text(rows).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _outcome(row: Result) -> int:
    is_miss = row.status is Status.OK and row.passed is False
    return OUTCOMES.index("did not pass" if is_miss else row.status)


def _table_row(row: Result) -> Json:
    is_counted = row.input_tokens is not None or row.output_tokens is not None
    return {
        "id": row.id,
        "outcome": _outcome(row),
        "reason": row.reason,
        "passed": row.passed,
        "text": jsontext.shorten(row.error or row.output or "", PREVIEW_CHARS),
        "metadata": jsontext.as_text(row.metadata)[:PREVIEW_CHARS] if row.metadata else "",
        "model": row.model,
        "steps": row.steps,
        "tokens": (row.input_tokens or 0) + (row.output_tokens or 0) if is_counted else None,
        "cost": row.cost_usd,
        "seconds": row.duration_s,
        "started": row.trace is not None,
    }


def _conversation(row: Result, run: StoredRun) -> list[Passage]:
    found = list(story(run.last_attempt(row.trace), row))
    if (extra := len(found) - MAX_PASSAGES) > 0:
        half = MAX_PASSAGES // 2
        found[half:-half] = [Passage("note", f"{extra} passages left out; see batchrun show")]
    found += [Passage("problem", "warning", warning) for warning in row.warnings[:10]]
    if row.artifacts:
        found.append(Passage("note", "artifacts", "\n".join(row.artifacts)))
    for passage in found:
        passage.title = passage.title[:PREVIEW_CHARS]
        if (extra := len(text := passage.text) - PASSAGE_CHARS) > 0:
            half = PASSAGE_CHARS // 2
            passage.text = f"{text[:half]}\n[... {extra:,} characters left out ...]\n{text[-half:]}"
    return found
