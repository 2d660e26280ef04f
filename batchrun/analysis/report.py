"""The page of one run or of several. It opens from disk, and needs no network.

Users' and models' text reaches the page only through autoescaping or as JSON that the script
sets as text. A content security policy stands behind both.
"""

import base64
import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jinja2

from batchrun.analysis.destination import writing
from batchrun.analysis.lineage import as_of_stage
from batchrun.analysis.page.index import Index
from batchrun.analysis.page.jobs import Jobs
from batchrun.analysis.page.parts import Parts, element
from batchrun.core import escaping, jsontext
from batchrun.store.reader import StoredRun

_ASSETS = Path(__file__).with_name("page")


def write_page(runs: Sequence[StoredRun], to: Path) -> Path | None:
    """Returns the folder of side files, if the page is too large to hold everything."""
    owner = next((run for run in runs if to.resolve().is_relative_to(run.path)), runs[0])
    is_file = str(to) != "-" and (to.is_file() or not to.exists())
    with tempfile.TemporaryFile() as spool:
        with writing(to, owner, "html") as file:
            parts = Parts(spool, file, to.resolve() if is_file else None)
            index, jobs = Index(runs), Jobs(parts)
            for number, run in enumerate(runs):
                for part in run.parts:
                    for row, line, trace in part.traced_rows():
                        stage = None if part is run else part.path.name
                        if stage:
                            index.link(part, row)
                            row = as_of_stage(row, part)
                        index.add(number, part, row)
                        jobs.add(part, row, line, trace, stage)
            data = index.finish()
            data |= jobs.finish(data["jobs"]) | parts.address()
            before, after = _frame(index).split("<!-- data -->")
            file.write(before.encode())
            file.write(element("index", jsontext.encode(data)))
            parts.write_inside()
            file.write(after.encode())
        parts.remove_stale()
    return parts.side_folder


def _frame(index: Index) -> str:
    # The files share one scope, and main.js needs all of the others.
    files = sorted(_ASSETS.glob("*.js"), key=lambda path: (path.name == "main.js", path.name))
    script = '"use strict";\n' + "".join(path.read_text(encoding="utf-8") for path in files)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["plain"] = escaping.escape
    return environment.get_template("report.html").render(
        **index.heading(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
