"""What is taken out of a workspace: outputs, the patch, and the files of --keep-workspace.

These methods block.
"""

import io
import os

from batchrun.core import jsontext
from batchrun.core.entries import EXECUTABLE, FILE, LINK, Entry
from batchrun.core.git import GitError
from batchrun.core.messages import Json
from batchrun.core.result import Outcome, Reason
from batchrun.environment import staging
from batchrun.environment.changes import Baseline, Changes, Folder
from batchrun.environment.starting import patch
from batchrun.environment.starting.start import Start
from batchrun_sandbox.workspace import NO_ROOM, Workspace

_MAX_NAMES = 20


class ArtifactCollector:
    def __init__(self, start: Start, workspace: Workspace, outcome: Outcome) -> None:
        self._start, self._job, self._workspace = start, start.job, workspace
        self._outcome = outcome
        self._max_bytes = start.host.settings.max_workspace_size
        self._turn: tuple[Changes, Baseline] | None = None
        self._emptied: list[str] = []

    def keep_artifacts(self, globs: tuple[str, ...], baseline: Baseline | None) -> Json | None:
        """*baseline* is None if the turn never began. Returns any `patch` event."""
        outcome = self._outcome
        files = self._find(globs)
        for glob in globs:
            if not any(staging.matches(glob, name) for name in files):
                outcome.warn(f"outputs: no regular file matches {glob}.")
        has_patch = bool(self._job.environment.from_repo or self._start.checkout)
        if has_patch and (taken := [n for n in files if staging.matches(patch.NAME, n)]):
            outcome.warn(f"outputs: the job's own {patch.NAME} gave way to that of from_repo.")
            files = {name: mode for name, mode in files.items() if name not in taken}
        kept = self._keep(files, "artifacts")
        # Whoever reads a row's artifacts expects each to be a file.
        outcome.artifacts = sorted(
            path for name, path in kept.items() if os.path.isfile(f"{self._workspace.root}/{name}")
        )
        return self._keep_patch(baseline) if has_patch else None

    def note_turns_end(self, baseline: Baseline) -> None:
        self._turn = baseline.changes(), baseline.anew()
        self._emptied = baseline.emptied

    def keep_workspace(self) -> Json | None:
        """Returns the `workspace` event: what the files do not say, for putting them back."""
        if not self._workspace.folders:
            return None
        changes, at_its_end = self._turn or ({}, None)
        files = self._find(("**",))
        if self._job.environment.from_repo:
            files = {n: mode for n, mode in files.items() if n in changes or n[:5] != ".git/"}
        # If there are too many, those that cannot be had elsewhere come first.
        files = dict(sorted(files.items(), key=lambda item: item[0] not in changes))
        kept = self._keep(files, "workspaces")
        if at_its_end is None:
            return None
        root, by_check = self._workspace.root, at_its_end.changes()
        links = {n: os.readlink(f"{root}/{n}") for n, mode in files.items() if mode == LINK}
        lost = {name for name in files if name not in kept and name not in links}
        lost |= {name for name in (*files, *changes) if not staging.keeps_its_name(name)}
        lost |= {name for name, target in links.items() if jsontext.repair_text(target) != target}
        added = {name for name in by_check if not at_its_end.at_start(name)}
        spoiled = {name for name in by_check.keys() - added if "__pycache__/" not in name}
        if self._job.environment.is_built:  # the rest comes from the starting state
            files = changes
            links = {name: target for name, target in links.items() if name in changes}
            added, spoiled = added & changes.keys(), spoiled & changes.keys()
        event: Json = {
            "is_whole": not (lost or at_its_end.too_deep or self._job.environment.is_built),
            "executable": [name for name, mode in files.items() if mode == EXECUTABLE],
            "links": links,
            "emptied": self._emptied,
            "added_by_check": sorted(added),
            "changed_by_check": sorted(spoiled),
        }
        if lost.isdisjoint(changes) and not at_its_end.too_deep:
            event["written"] = [name for name, mode in changes.items() if mode]
            event["deleted"] = [name for name, mode in changes.items() if not mode]
        return dict(jsontext.repair(event)[0])

    def _find(self, globs: tuple[str, ...]) -> Changes:
        return staging.find(Folder(self._workspace.root), globs) if self._workspace.folders else {}

    def _keep(self, files: Changes, area: str) -> dict[str, str]:
        if not files:
            return {}
        view, transfer = Folder(self._workspace.root), self._start.transfer
        return staging.keep(view, files, area, transfer, self._max_bytes, self._outcome)

    def _keep_patch(self, baseline: Baseline | None) -> Json | None:
        outcome, made = self._outcome, patch.Patch(io.BytesIO())
        try:
            if baseline and self._start.checkout:
                try:
                    made = self._start.patch_maker(self._workspace, baseline).make()
                except (GitError, OSError):  # TMPDIR may be full, which git does not always say
                    made = self._start.patch_maker(self._workspace, baseline, in_cache=True).make()
        except (GitError, OSError) as exc:
            is_full = getattr(exc, "errno", None) in NO_ROOM
            message = jsontext.repair_text(f"The patch could not be made: {exc}.")
            if outcome.reason:
                outcome.warn(message)
            else:
                outcome.fail(Reason.DISK_LIMIT if is_full else Reason.INTERNAL_ERROR, message)
            return None
        with made.file:
            path = self._start.transfer.keep("artifacts", Entry(patch.NAME, FILE, made.file))
        outcome.artifacts = sorted([*outcome.artifacts, path])
        outcome.base_commit = self._start.commit
        for warning in made.warnings:
            outcome.warn(warning)
        event = {"files": made.files, "left_out": made.left_out[:_MAX_NAMES]}
        event |= {"reverted": made.reverted, "emptied": made.emptied}
        return dict(jsontext.repair(event)[0])
