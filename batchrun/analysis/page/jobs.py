"""Each job in full, in chunks: its fields, and the story of its conversation and files."""

import base64
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchrun.analysis.conversation import Passage, story
from batchrun.analysis.page.parts import Parts
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Result
from batchrun.store.reader import StoredRun

CHUNK_ROWS = 250
CHUNK_BYTES = 2**20
MAX_FIELDS = 1000
MAX_FACET_VALUES = 100
MAX_FILE_BYTES = 5 * 2**20
_COMPARING = ("expect_exact", "expect_number", "expect_data")
_LISTS = ("warnings", "artifacts")
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": "application/pdf",
}


class _Facet(NamedTuple):
    values: dict[Any, int]
    codes: bytearray


class Jobs:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._rows: list[msgspec.Raw] = []
        self._stories: list[msgspec.Raw] = []
        self._starts, self._bytes = [0], 0
        self._fields: dict[str, None] = {}
        self._facets: dict[str, _Facet] = {}
        self._count = 0

    def add(self, run: StoredRun, row: Result, columns: Json) -> None:
        """*columns* is the row as it was written, with any that this version does not know."""
        fields: Json = {}
        for name, value in columns.items():
            if value is not None and name != "scores":
                _spread(name, value, fields)
        for verdict in row.scores:
            for side in ("passed", "score", "expected", "got", "note"):
                if (value := getattr(verdict, side)) is not None:
                    fields[f"scores.{verdict.name}.{side}"] = value
            if verdict.passed is False and verdict.name in _COMPARING:
                sides = (
                    jsontext.shorten(s or "(none)", 100) for s in (verdict.expected, verdict.got)
                )
                fields[f"scores.{verdict.name}.mistake"] = "expected {}, got {}".format(*sides)
        if len(self._fields) <= MAX_FIELDS and not fields.keys() <= self._fields.keys():
            self._fields |= dict.fromkeys(fields)
        self._note_facets(fields)
        files = [self._file(run.path, path, path.split("/", 2)[-1]) for path in row.artifacts]
        told = {"passages": _passages(run, row), "files": files}
        for chunk, value in ((self._rows, fields), (self._stories, told)):
            chunk.append(msgspec.Raw(data := jsontext.encode(value)))
            self._bytes += len(data)
        if len(self._rows) >= CHUNK_ROWS or self._bytes >= CHUNK_BYTES:
            self._flush()

    def _note_facets(self, fields: Json) -> None:
        if not self._count:
            names = [name for name in fields if name.startswith("metadata.")]
            self._facets = {name: _Facet({}, bytearray()) for name in [*names[:20], "model"]}
        self._count += 1
        for name, (values, codes) in list(self._facets.items()):
            codes.append(values.setdefault(fields.get(name), len(values)))
            if len(values) > MAX_FACET_VALUES:
                del self._facets[name]

    def _suggestion(self) -> Json | None:
        """The column that the page is first sliced by. It is in the index, to be drawn at once."""
        for name, (values, codes) in self._facets.items():
            if 1 < len(values) <= self._count / 2 and all(len(str(v)) <= 60 for v in values):
                return {"name": name, "values": list(values), "codes": list(codes)}
        return None

    def _flush(self) -> None:
        self._parts.add(f"rows-{len(self._starts) - 1}", self._rows)
        self._parts.add(f"stories-{len(self._starts) - 1}", self._stories)
        self._starts.append(self._starts[-1] + len(self._rows))
        self._rows, self._stories, self._bytes = [], [], 0

    def finish(self) -> Json:
        if self._rows:
            self._flush()
        return {
            "suggested": self._suggestion(),
            "starts": self._starts,
            "fields": list(self._fields)[:MAX_FIELDS],
            "has_more_fields": len(self._fields) > MAX_FIELDS,
        }

    def _file(self, folder: Path, relative: str, name: str) -> Json:
        """A file as text, or as a part that equal files share, or the reason for neither."""
        try:
            path = (folder / relative).resolve()
            if not path.is_relative_to(folder) or not path.is_file():
                return {"name": name, "note": "It is no longer in the run folder."}
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError) as exc:
            return {"name": name, "note": f"It cannot be read: {exc}"}
        kind = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
        if data[:4] + data[8:12] == b"RIFFWEBP":
            kind = "image/webp"
        is_cut = len(data) > MAX_FILE_BYTES
        if not kind and b"\0" not in data:
            note = f"Only its first 5 MiB are shown and searched. It is {relative}." * is_cut
            return {"name": name, "text": data.decode(errors="replace"), "note": note}
        if is_cut or not kind:
            why = "over 5 MiB" if kind else "neither text, a picture nor a PDF"
            return {"name": name, "note": f"It is left out, being {why}. It is {relative}."}
        if (part := f"file-{hashlib.sha256(data).hexdigest()[:32]}") not in self._parts.sizes:
            self._parts.add(part, base64.b64encode(data).decode())
        return {"name": name, "type": kind, "part": part}


def _spread(name: str, value: Any, fields: Json) -> None:
    """An object's fields become columns, such as metadata.source.site."""
    if isinstance(value, str | float):
        fields[name] = value
    elif isinstance(value, int):
        fields[name] = value if abs(value) < 2**53 else str(value)  # a browser would round it
    elif isinstance(value, dict):
        for key, item in value.items():
            _spread(f"{name}.{key}", item, fields)
    elif value and name in _LISTS:
        fields[name] = "\n".join(value)
    elif value or (value is not None and name not in _LISTS):
        fields[name] = jsontext.as_text(value)


def _passages(run: StoredRun, row: Result) -> list[Passage]:
    try:
        # The row has the ending and the verdicts, as they are now.
        return list(story((e for e in run.events(row.trace) if e["kind"] != "end"), None))
    except (UsageError, OSError) as exc:
        return [Passage("problem", "The trace cannot be read", jsontext.repair_text(str(exc)))]
