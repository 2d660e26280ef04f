"""What lets a turn outlive its process: each call on record, and its files to be found again.

After a kill they are still in TMPDIR, with a note that vouches for them. On a clean stop they go
into the run folder as a checkpoint, which outlasts a reboot and a move.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol

import anyio.lowlevel

from batchrun.core.errors import CannotGoOn
from batchrun.core.messages import Json, Recorder, ToolCall
from batchrun.core.pictures import Picture, picture_of
from batchrun.core.recording import Recording, checkpoint_name
from batchrun.core.threads import Disk
from batchrun.environment.changes import Baseline
from batchrun.environment.starting.start import Start
from batchrun_sandbox import tree
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.workspace import Workspace, Workspaces

Wait = Callable[[], Awaitable[None]]

LOST = "its files were lost"
_is_draft = re.compile(r"\.[0-9a-f]{16}\.part").fullmatch  # of a write that was cut off
_DYING_S = 30.0  # from a run's last sign of life to the end of its commands, on a busy machine
_ROUNDING_S = 0.002  # of a trace's times


class Progress:
    """An attempt's link to its run. This one keeps only its answer, as on Ray."""

    turn: str | None = None
    earlier: Recording | None = None  # to go on from
    has_changes = False

    def __init__(self, answered: Wait = anyio.lowlevel.checkpoint) -> None:
        """*answered* saves the outcome, once that has its answer and artifacts."""
        self.answered = answered

    async def saved(self) -> None:
        """Wait until the trace has all that was recorded."""

    async def lay_out(self, start: Start, workspace: Workspace) -> Baseline:
        """Bring the workspace to where the turn stands. Raises JobFailed or CannotGoOn."""
        return await start.lay_out(workspace)

    async def begin(self, call: ToolCall, writes: bool) -> None:
        """Before a call that is not to run twice."""

    async def keep(self, picture: Picture) -> str:
        """Returns its name for `picture`."""
        return picture.reference

    async def picture(self, name: str) -> Picture:
        raise CannotGoOn("a picture was lost")

    async def save_files(self) -> bool:
        """Returns whether the run folder now has all of the turn's changes."""
        return True

    def disown(self) -> None:
        """Before anything but the turn changes the workspace, or removes it."""


class Unfinished(Protocol):
    """A job's place in the run folder, for what it needs to go on."""

    def path(self, name: str) -> Path: ...

    def writing(self, name: str) -> AbstractContextManager[tuple[BinaryIO, int]]:
        """A file that appears whole or not at all, and the most bytes that it may have."""

    def identity(self) -> int:
        """Of the run folder: a copy of it has another."""


class Lasting(Progress):
    def __init__(
        self,
        answered: Wait,
        saved: Wait,
        record: Recorder,
        unfinished: Unfinished,
        disk: Disk,
        earlier: Recording | None,
    ) -> None:
        super().__init__(answered)
        self._saved, self._record, self._unfinished, self._disk = saved, record, unfinished, disk
        self.earlier = earlier
        self.turn = earlier.turn if earlier else os.urandom(8).hex()
        self._writes = earlier.writes if earlier else 0
        self._in_checkpoint: int | None = None  # the writes that the run folder has
        self._laid_out: tuple[Start, Workspace, Baseline] | None = None
        self._note: str | None = None

    async def saved(self) -> None:
        await self._saved()

    async def lay_out(self, start: Start, workspace: Workspace) -> Baseline:
        baseline = None
        if self.earlier:
            await self._disk.run(workspace.find)
            if not (baseline := await self._take_over(start, workspace, self.earlier)):
                self.disown()
                await self._disk.run(workspace.remove)
        if not baseline:
            baseline = await (
                self._restore(start, workspace) if self._writes else start.lay_out(workspace)
            )
        self._laid_out = start, workspace, baseline
        self.has_changes = bool(self._writes or start.job.query.agent_command)
        return baseline

    async def begin(self, call: ToolCall, writes: bool) -> None:
        if writes and not self._note:
            self._write_note()  # which takes less time than the way to a thread
        self._record("call", {"id": call.id, "name": call.name, "writes": writes})
        try:
            await self._saved()
        except BaseException:
            self._record("call_withdrawn", {"id": call.id})
            raise
        self._writes += writes
        self.has_changes |= writes

    async def keep(self, picture: Picture) -> str:
        def write() -> None:
            with contextlib.suppress(OSError), self._unfinished.writing(name) as (file, room):
                file.write(content if len(content) <= room else b"")

        name = hashlib.sha256(content := picture.content.encode()).hexdigest()
        await self._disk.run(write)
        return name

    async def picture(self, name: str) -> Picture:
        with contextlib.suppress(OSError, ValueError):
            content = await self._disk.run(self._unfinished.path(name).read_bytes)
            if hashlib.sha256(content).hexdigest() == name and (it := picture_of(content.decode())):
                return it
        return await super().picture(name)

    async def save_files(self) -> bool:
        from batchrun.environment import checkpoint

        def save(workspace: Workspace, baseline: Baseline) -> None:
            with self._unfinished.writing(checkpoint_name(self.turn, self._writes)) as (file, room):
                checkpoint.save(workspace, baseline, file, room)

        if self._laid_out and self.has_changes and self._in_checkpoint != self._writes:
            try:
                await self._disk.run(save, *self._laid_out[1:])
            except OSError as exc:
                self._record("checkpoint", {"error": exc.strerror})
                return False
        return True

    def disown(self) -> None:
        if note := self._note:
            self._note = None
            with contextlib.suppress(FileNotFoundError):
                os.unlink(note)

    async def _restore(self, start: Start, workspace: Workspace) -> Baseline:
        from batchrun.environment import checkpoint

        path = self._unfinished.path(checkpoint_name(self.turn, self._writes))
        if not await self._disk.run(checkpoint.is_whole, path):
            raise CannotGoOn(LOST)
        baseline = await start.lay_out(workspace)
        try:
            await start.unpack(workspace, path.open("rb"))
        except (SandboxError, ValueError) as exc:
            raise CannotGoOn(f"its files could not be put back ({exc})") from exc
        self._in_checkpoint = self._writes
        return baseline

    def _write_note(self) -> None:
        assert self._laid_out
        start, workspace, baseline = self._laid_out
        for suffix in ["tmp"] * start.job.runs_commands + ["root"] * bool(workspace.image):
            workspace.add_folder(suffix)  # now, so that it is missed if it goes
        self._note = f"{workspace.path}.json"
        note = {
            "owner": _owner(self._unfinished.identity()),
            "folders": list(map(os.path.basename, workspace.written)),
            "is_overlay": bool(workspace.overlay),
            "layers": list(workspace.image.layers) if workspace.image else [],
            "copied_bytes": workspace.copied_bytes,
        }
        with open(self._note, "wb", buffering=0) as file:
            file.write(json.dumps(note | baseline.note).encode())

    async def _take_over(
        self, start: Start, workspace: Workspace, earlier: Recording
    ) -> Baseline | None:
        parent = workspace.parent.lasting_folder()
        self._note = f"{parent}/{self.turn}.json"
        if (
            note := await self._disk.run(_read_note, self._note, self._unfinished.identity())
        ) is None:
            return None
        latest = earlier.last_at + _ROUNDING_S
        if not earlier.is_at_rest:  # whatever it had running has ended with the run, or in its time
            latest = (
                earlier.killed_at + _DYING_S
                if earlier.killed_at
                else latest + start.job.limits.timeout
            )
        if not await self._disk.run(
            _is_as_left, [f"{parent}/{n}" for n in note["folders"]], latest
        ):
            return None
        workspace.is_left = True  # a stop meanwhile must not take it away
        is_ready = await start.take_over(workspace, note["base"], note["is_overlay"])
        workspace.is_left = False
        if not is_ready or note["layers"] != list(
            workspace.image.layers if workspace.image else ()
        ):
            return None
        workspace.copied_bytes = note["copied_bytes"]
        return Baseline(workspace, note["base"], note)


def are_files_left(earlier: Recording, unfinished: Unfinished, workspaces: Workspaces) -> bool:
    """At a glance, which changes nothing."""
    if not earlier.writes or unfinished.path(earlier.checkpoint).exists():
        return True
    return bool(_read_note(f"{workspaces.lasting}/{earlier.turn}.json", unfinished.identity()))


def hand_over(turn: str, workspaces: Workspaces, run_id: str, old: int, new: int) -> None:
    """Take the workspace that a killed run has left. *old* and *new* are the runs' identities."""
    if note := _read_note(f"{workspaces.lasting_of(run_id)}/{turn}.json", old):
        workspaces.take_from(run_id, turn)
        path = Path(workspaces.lasting_folder(), f"{turn}.json")
        path.write_text(json.dumps(note | {"owner": _owner(new)}))


def _owner(identity: int) -> str:
    """A workspace is never synced to disk, so it cannot be trusted after a reboot."""
    return f"{_boot_id()} {identity}"


@functools.cache
def _boot_id() -> str:
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text() if path.exists() else ""


def _read_note(path: str, identity: int) -> Json | None:
    with contextlib.suppress(OSError, ValueError):
        note: Json = json.loads(Path(path).read_bytes())
        if note["owner"] == _owner(identity):
            return note
    return None


def _is_as_left(folders: list[str], latest: float) -> bool:
    """Whether all is there, and nothing has changed since *latest*, as by a cleaner of TMPDIR."""

    def is_later(info: os.stat_result) -> bool:
        # An overlay changes the status of folders and of its marks, as it comes and goes.
        is_file = stat.S_ISREG(info.st_mode)
        return min(info.st_ctime, info.st_ctime if is_file else info.st_mtime) > latest

    for top in folders:
        if not os.path.isdir(top) or is_later(os.lstat(top)):
            return False
        for parent, _, name, info in tree.walk(top):
            if is_later(info):
                return False
            if _is_draft(name) and stat.S_ISREG(info.st_mode):
                os.unlink(name, dir_fd=parent)
    return True
