"""run.json: what a run was, and how it stands."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.result import Spent, Tally, timestamp
from batchrun.settings.remembered import Remembered
from batchrun.settings.stages import STAGE_NAME
from batchrun.store.folder import MANIFEST, RunFolder
from batchrun.store.series import behind_link
from batchrun.version import __version__

FORMAT = 2
_Commit = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{40,64}\Z")]


class Times(msgspec.Struct, kw_only=True):
    started_at: str
    resumed_at: str | None = None
    finished_at: str | None = None
    reviewed_at: str | None = None
    duration_s: float = 0.0  # of the invocations that ended by themselves


class Flow(msgspec.Struct, kw_only=True):
    """What became of a source's rows on their way to jobs."""

    rows_in: int = 0
    not_ok: int = 0  # of a run, and not among `rows_in`
    filtered: int = 0
    duplicates: int = 0


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    version: str = __version__
    run_id: str
    state: str = "running"
    stop_reason: str | None = None
    stop_message: str | None = None
    source: str = ""
    source_format: str = "jsonl"  # that jobs.jsonl was made from
    jobs_file: str | None = None  # its name
    jobs_folder: str | None = None  # which `inputs` are relative to
    jobs: int = 0  # rows that results.jsonl has once the run ends
    settings: dict[str, Any] = {}
    scored_with: dict[str, Any] | None = None  # what `score` put in place of the rules in these
    remembered: Remembered | None = None
    score_flags: Remembered | None = None  # by which `scored_with` is applied to later answers
    tools: list[str] = []  # the user's own, and those of MCP servers
    commits: dict[str, _Commit] = {}  # for each `from_repo` that names a branch or a tag
    sandbox: dict[str, Any] | None = None
    times: Times
    totals: Tally | None = None
    spent: Spent = msgspec.field(default_factory=Spent)
    warnings: list[str] = []
    merged_from: list[str] = []
    is_trial: bool = True  # as far as its earlier invocations go: each had --limit or --only
    flow: Flow | None = None
    # The runs that its rows came through, from its own folder: "" is its source, the rest stages.
    earlier: dict[str, str] = {}
    unselected: int = 0  # jobs of its file that it has no row for
    stage: Annotated[str, msgspec.Meta(pattern=STAGE_NAME)] | None = None  # its name in a pipeline
    # Of a pipeline, whose folder has these runs and no rows of its own.
    stages: list[Annotated[str, msgspec.Meta(pattern=STAGE_NAME)]] = []

    @property
    def was_only_tried(self) -> bool:
        is_selected = self.settings.get("limit") or self.settings.get("only")
        return bool(is_selected) and self.is_trial

    def note_earlier(self, runs: Mapping[str, Path], folder: RunFolder) -> None:
        here = folder.path.resolve()
        self.earlier = {name: os.path.relpath(path, here) for name, path in runs.items()}

    def end(self, stop_reason: str | None = None, stop_message: str | None = None) -> None:
        self.state = "stopped" if stop_reason else "finished"
        self.stop_reason, self.stop_message = stop_reason, stop_message
        self.times.finished_at = timestamp()

    def encode(self) -> bytes:
        fields, _ = jsontext.repair(msgspec.to_builtins(self))
        return msgspec.json.format(jsontext.encode(fields)) + b"\n"

    def save(self, folder: RunFolder) -> None:
        with folder.replacing(MANIFEST) as file:
            file.write(self.encode())


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{os.urandom(3).hex()}"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if fields.get("format") in range(1, FORMAT + 1):
            return msgspec.convert(fields, Manifest)
    except OSError as exc:
        if runs := behind_link(folder):
            raise UsageError(
                f"{folder} leads to no run: a run sets that link as it ends, so not while it is "
                f"live or if it is killed. Name the newest run itself, {runs[0]}."
            ) from exc
        raise UsageError(
            f"{folder} is not a run folder ({MANIFEST}: {exc.strerror}). "
            "Name the folder that holds results.jsonl, such as runs/jobs.latest."
        ) from exc
    except ValueError as exc:
        raise UsageError(f"{path} is damaged: {exc}. Restore it, or start a new run.") from exc
    raise UsageError(
        f"{path} has format {fields.get('format')}, and this batchrun reads format {FORMAT}. "
        "Upgrade batchrun."
    )
