"""Rows as items for the operators: those of a file, of a folder of files, or of a run."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from batchrun.core import jsontext
from batchrun.core.job import ORIGIN
from batchrun.core.messages import Json
from batchrun.core.result import Result, Status
from batchrun.inputs import lines
from batchrun.inputs.files import Inputs, artifact
from batchrun.inputs.readers.rows import Reading, Row, Unreadable
from batchrun.settings.declarations import Settings
from batchrun.settings.stages import OF_A_RUN, OF_OPERATORS
from batchrun.store.folder import Place
from batchrun.store.joined import joined
from batchrun.store.manifest import Flow
from batchrun.store.reader import StoredRun

_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_OF_A_TRIAL = "The group may lack rows that --limit or --only left out."
_MAX_TEXT_BYTES = lines.MAX_LINE_BYTES // 2  # JSON makes it longer


class Item(msgspec.Struct, gc=False):
    number: int
    id: str
    fields: Json
    parents: tuple[str, ...] = ()
    position: int | None = None
    row: Result | None = None  # of the run that it is from
    line: Json | None = None  # which made that row
    fault: str | None = None
    is_forgiven: bool = False
    task: str | None = None
    keeps: bool = False
    waits: bool = False
    warning: str | None = None
    # A row that some earlier run should have had. Only a group has any use for it.
    is_missing: bool = False
    is_tolerated: bool = False  # by --max-failed, or as left out of a trial


def of_file(rows: Iterable[Row], read_id: Callable[[Json], str | None]) -> Iterator[Item]:
    for position, (number, line, fault) in enumerate(rows, 1):
        try:
            fields = lines.decode(line)[0]
            fields.pop(ORIGIN, None)
            yield Item(
                number, read_id(fields) or str(position), fields, (), position - 1, fault=fault
            )
        except ValueError as exc:
            yield Item(number, f"bad-line-{number}", {}, fault=fault or str(exc))


def of_folder(top: Path, inputs: Inputs, reading: Reading, needs_text: bool) -> Iterator[Item]:
    """Hidden files, secrets and runs are left out, and no link leads out of it."""

    def refuse(error: OSError) -> None:
        raise Unreadable(f"cannot read {error.filename}: {error.strerror}. Check its owner.")

    number, top = 0, Path(os.path.normpath(top.absolute()))
    for parent, folders, names in os.walk(top, onerror=refuse):
        shown = [name for name in sorted(folders) if name[0] != "."]
        folders[:] = [name for name in shown if not inputs.is_private(Path(parent, name))]
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
            real = path.resolve()
            if not real.is_relative_to(top.resolve()):
                reading.warn("A link that leads out of the folder is left out.")
            elif needs_text and path.suffix.lower() in _PICTURES:
                reading.warn("Pictures are left out, since they have no text.")
            elif real.is_file() and not inputs.is_private(real):
                number, fault = number + 1, None
                fields = {"path": os.path.relpath(path, inputs.given_base), "name": path.name}
                try:
                    fields["text"] = _text_of(path, reading.settings.encoding)
                except ValueError as exc:
                    fault = f"{exc}, or leave it out with --where." if needs_text else None
                name = jsontext.repair_text(str(path.relative_to(top)))
                fields = jsontext.repair(fields)[0]
                yield Item(
                    number, name, fields, (), number - 1, fault=fault, is_forgiven=bool(fault)
                )


def _text_of(path: Path, encoding: str | None) -> str:
    try:
        if path.suffix.lower() in (".pdf", *_PICTURES):
            raise ValueError("it has no text. Convert it, attach it")
        if path.stat().st_size > _MAX_TEXT_BYTES:
            raise ValueError("it is over 16 MiB. Split it")
        return path.read_text(encoding or "utf-8-sig")
    except UnicodeError as exc:
        raise ValueError(f"it is not {encoding or 'UTF-8'}. Pass its --encoding") from exc
    except OSError as exc:
        raise ValueError(f"it cannot be read: {exc.strerror}. Check its owner") from exc


def of_run(
    run: StoredRun, wanted: Collection[str], settings: Settings, flow: Flow
) -> Iterator[Item]:
    """Its ok rows, and then what it and the runs before it lack. *wanted* names are in use."""
    stage, not_its_own = run.manifest.stage, {*OF_A_RUN, *run.manifest.earlier}
    # A job that the cheap model failed at is one for the dear model.
    flowing = (Status.OK, Status.FAILED) if settings.keep_unmatched else (Status.OK,)
    with joined(run) as pairs:
        for whole, row, origin in pairs.with_origins():
            if row.status not in flowing:
                continue
            # With its rows, each level of a tree would hold all below it.
            line = {k: v for k, v in whole.items() if k != "rows"} if "rows" in whole else whole
            fields = line | (said := _said(run, row, wanted))
            if stage:
                used = {
                    k: v for k, v in line.items() if k.lower() in wanted and k not in not_its_own
                }
                artifacts = [f"{stage}/{path}" for path in row.artifacts]
                fields[stage] = used | said | {"artifacts": artifacts}
            flow.rows_in += 1
            came_from = (row.id,), origin.get("position"), row, whole
            warning, task = origin.get("warning"), origin.get("task")
            yield Item(row.index + 1, row.id, fields, *came_from, task=task, warning=warning)
        flow.not_ok = max(run.manifest.jobs, len(pairs)) - flow.rows_in
    yield from _missing(run, settings.max_failed, frozenset((run.path,)))


def _said(run: StoredRun, row: Result, wanted: Collection[str]) -> Json:
    said: Json = {"id": row.id, "output": row.output, "data": row.data}
    said |= {"passed": row.passed, "score": row.score, "artifacts": row.artifacts}
    if "metadata" in wanted:  # which its columns repeat
        said["metadata"] = row.metadata
    path = "patch" in wanted and Place.of(row.trace or "").artifact("changes.patch")
    if path and path in row.artifacts and (file := artifact(run.path, path)):
        with file.open("rb") as patch:
            said["patch"] = patch.read(lines.MAX_LINE_BYTES).decode(errors="replace")
    return said


def _missing(run: StoredRun, max_failed: float, seen: frozenset[Path]) -> Iterator[Item]:
    """With the columns that they would have had for certain. *seen* ends a loop of runs."""
    totals, found = run.manifest.totals, 0
    has_ended = totals and run.state != "running" and not totals.pending
    is_tolerated = bool(has_ended and totals and totals.failed <= max_failed * totals.jobs)
    unsure = {*OF_A_RUN, *(OF_OPERATORS if len(seen) > 1 else ())}
    if not (is_tolerated and totals and not totals.failed):
        with joined(run) as pairs:
            for line, row in pairs:
                if row.status is not Status.OK:
                    fields = {name: value for name, value in line.items() if name not in unsure}
                    yield Item(0, row.id, fields, is_missing=True, is_tolerated=is_tolerated)
            if len(pairs) < run.manifest.jobs:
                yield Item(0, "", {}, is_missing=True)
    if run.manifest.unselected:
        is_a_trial = not run.manifest.settings.get("shard")
        yield Item(0, "", {}, is_missing=True, is_tolerated=is_a_trial, warning=_OF_A_TRIAL)
    if run.manifest.settings.get("group_by"):  # whose own rows say what they may lack
        return
    if (source := run.source) and source.path not in seen:
        for item in _missing(source, max_failed, seen | {source.path}):
            found += not item.warning
            yield item
    if run.manifest.flow and found < run.manifest.flow.not_ok:  # which it has not taken in since
        yield Item(0, "", {}, is_missing=True)


def earlier_runs(source: StoredRun) -> Mapping[str, Path]:
    """Those that the rows of *source* come through, itself included."""
    return source.earlier | dict.fromkeys(("", source.manifest.stage or ""), source.path)
