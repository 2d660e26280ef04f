"""How one job starts: its layers, and workspaces that are laid out from them."""

import contextlib
import itertools
import math
import mmap
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import anyio
import anyio.from_thread
import anyio.to_thread

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.entries import LINK, Entry
from batchrun.core.errors import JobFailed, UsageError
from batchrun.core.job import Job
from batchrun.core.messages import Recorder
from batchrun.core.result import Reason
from batchrun.environment import staging
from batchrun.environment.changes import Baseline, Changes, Folder
from batchrun.environment.starting import checkout, images, patch
from batchrun.environment.starting.cache import CacheRecord, key_of
from batchrun.environment.starting.states import Layer, States
from batchrun_sandbox import root, tree
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.hosts import within_grants
from batchrun_sandbox.workspace import Workspace

if TYPE_CHECKING:
    from batchrun_sandbox.command import Completed

_WORK, _ROOT = "work", "root"  # the parts of a set-up in an image
_cancelled = anyio.from_thread.check_cancelled


class Start:
    def __init__(
        self, states: States, job: Job, transfer: staging.Transfer, record: Recorder
    ) -> None:
        self.states, self.host = states, states.host
        self.job, self.transfer, self.record = job, transfer, record
        self._wanted = job.environment
        self.image: images.Image | None = None
        self._held: list[Layer] = []
        self.checkout: Layer | None = None  # of from_repo, or of a repository in the image
        self.commit = self._wanted.commit
        self.set_up: Layer | None = None

    def close(self) -> None:
        for layer in self._held:
            layer.slot.unlock()

    @property
    def warnings(self) -> list[str]:
        notes = self.checkout.record.notes if self.checkout and self._wanted.from_repo else []
        return [*notes, *filter(None, [self.states.warning])]

    async def lay_out(self, workspace: Workspace) -> Baseline:
        """Bring an unused workspace to the starting state. Raises JobFailed."""
        if not (self._wanted.is_built or self._wanted.files or self._wanted.inputs):
            return Baseline(workspace, None)
        try:
            await self._hold_layers()
            if self._is_cached:
                base = self._enter(workspace)
                assert base
                await self.host.lay_out(workspace, base)
                return await self.host.disk.run(Baseline, workspace, base)
            baseline = await self._fill(workspace)
        except (SandboxError, ValueError) as exc:
            raise _not_in_place(exc) from exc
        if not self.set_up:
            return baseline
        await self.run_setup(workspace)
        return await self.host.disk.run(Baseline, workspace, self._enter(workspace))

    async def take_over(self, workspace: Workspace, base: str | None, is_overlay: bool) -> bool:
        """Like `lay_out`, for one that a killed run left. False if its base is not as it was."""
        try:
            await self._hold_layers()
        except (SandboxError, ValueError) as exc:
            raise _not_in_place(exc) from exc
        if self._enter(workspace) != base:
            return False
        return not (is_overlay and base) or await self.host.overlay(workspace, base or "")

    async def restore(self, workspace: Workspace) -> None:
        """Add what an earlier turn changed. Raises JobFailed."""
        if not self._wanted.restore:
            return None
        try:
            if self._wanted.restore == "checkpoint":
                [entry] = await self.transfer.fetch("checkpoint")
                return await self.unpack(workspace, entry.file)
            if self._wanted.restore == "patch":
                assert self.checkout
                entries = patch.unpack(
                    self.checkout.path,
                    self._wanted.commit,
                    await self.transfer.fetch("patch"),
                    self.host.workspaces.make_folder,
                )
            else:
                entries = iter(await self.transfer.fetch("kept"))
            await self.apply(workspace, entries)
        except (SandboxError, ValueError) as exc:
            raise _not_in_place(exc) from exc

    async def unpack(self, workspace: Workspace, file: BinaryIO) -> None:
        from batchrun.environment import checkpoint

        await anyio.to_thread.run_sync(checkpoint.restore, workspace, file, _cancelled)

    def patch_maker(
        self, workspace: Workspace, baseline: Baseline, in_cache: bool = False
    ) -> patch.Maker:
        assert self.checkout
        beside_checkout = partial(tempfile.mkdtemp, dir=self.checkout.slot.top)
        return patch.Maker(
            view=Folder(workspace.root),
            baseline=baseline,
            checkout=self.checkout,
            commit=self.commit,
            is_from_checkout=bool(self._wanted.from_repo),
            max_bytes=self.host.settings.max_workspace_size,
            make_folder=beside_checkout if in_cache else self.host.workspaces.make_folder,
        )

    async def put(self, workspace: Workspace, entries: Iterable[Entry]) -> None:
        await anyio.to_thread.run_sync(staging.put, workspace, entries, _cancelled)

    async def apply(self, workspace: Workspace, entries: Iterable[Entry]) -> None:
        await anyio.to_thread.run_sync(staging.apply, workspace, entries, _cancelled)

    @contextlib.asynccontextmanager
    async def spare(self) -> AsyncIterator[Workspace]:
        """An unused workspace beside the attempt's own."""
        workspace = self.host.workspaces.new()
        try:
            yield workspace
        finally:
            with anyio.CancelScope(shield=True):
                await self.host.commands.end(workspace)
                await self.host.disk.run(workspace.remove)

    async def hold(self, key: str, build: Callable[[str], Awaitable[CacheRecord]]) -> Layer:
        self._held.append(layer := await self.states.hold(key, build))
        return layer

    async def hold_image(self, pinned: str, runs: bool = True) -> Layer:
        async def build(folder: str) -> CacheRecord:
            async with self.spare() as workspace:
                with self.states.writing():
                    parts = await self.transfer.fetch(f"image {pinned}")
                    return await self.states.images.build(pinned, parts, folder, workspace, runs)

        return await self.hold(images.key_for(pinned, runs), build)

    async def _hold_layers(self) -> None:
        hold = self.hold
        if self._wanted.from_image and not self.image:
            from batchrun.environment.starting.building import image_of

            await self.states.images.require()
            self.image = await image_of(self)
            if not self._wanted.from_repo and self.image.work:
                await self._hold_its_repository(self.image.work)
        if self._wanted.from_repo and not self.checkout:
            self.checkout = await hold(key_of(self._wanted.commit), self._build_checkout)
        if self._wanted.setup_command and not self.set_up:
            key = await self.host.disk.run(self._setup_key)
            self.set_up = await hold(key, partial(self._build_setup, key))

    async def _hold_its_repository(self, work: str) -> None:
        """Only to make the patch against. The job has the image's files, built as they are."""

        async def build(folder: str) -> CacheRecord:
            pack = patch.pack_of(work, commit, self.host.workspaces.make_folder)
            with self.states.writing():
                return await anyio.to_thread.run_sync(
                    checkout.build, folder, f"(image)@{commit}", pack, _cancelled
                )

        if commit := await self.host.disk.run(patch.head_of, work) or "":
            with contextlib.suppress(ValueError):  # a damaged one may be the very task
                self.checkout, self.commit = await self.hold(key_of(commit, work), build), commit

    @property
    def _is_cached(self) -> bool:
        """Whether a layer has the set-up's work, and the job's own files with it."""
        return bool(self.set_up and not self.set_up.record.records_path)

    def _enter(self, workspace: Workspace) -> str | None:
        """Give it the job's image. Returns the folder that its files start from."""
        set_up = self.set_up.path if self.set_up and self._is_cached else None
        base = set_up or (self.checkout.path if self.checkout and self._wanted.from_repo else None)
        if not self.image:
            return base
        workspace.image = self.states.images.root(self.image, [f"{set_up}/{_ROOT}"] * bool(set_up))
        return f"{set_up}/{_WORK}" if set_up else base or self.image.work

    async def _fill(self, workspace: Workspace) -> Baseline:
        if base := self._enter(workspace):
            await self.host.lay_out(workspace, base)
        inputs = await self.transfer.fetch("inputs") if self._wanted.inputs else ()

        def fill() -> Baseline:
            staging.put(
                workspace, itertools.chain(inputs, staging.texts(self._wanted.files)), _cancelled
            )
            return Baseline(workspace, base)

        return await anyio.to_thread.run_sync(fill)

    async def _build_checkout(self, folder: str) -> CacheRecord:
        pack = await self.transfer.fetch("repo")
        build = partial(checkout.build, folder, self._wanted.from_repo or "", pack, _cancelled)
        with self.states.writing():
            return await anyio.to_thread.run_sync(build)

    def _setup_key(self) -> str:
        keeps_path = self.host.commands.backend.keeps_path
        start = (
            self._wanted.commit,
            self._wanted.files,
            self._wanted.inputs_digest,
            self._wanted.setup_command,
        )
        return key_of(
            *start, keeps_path, self.states.visible, self._wanted.image_digest, self._wanted.task
        )

    async def _build_setup(self, key: str, folder: str) -> CacheRecord:
        disk = self.host.disk
        if failure := self.states.failures.get(tried := (key, self._wanted.setup_timeout)):
            raise JobFailed(Reason.SETUP_ERROR, failure)
        source = jsontext.shorten(self._wanted.setup_command or "", 200)
        record = CacheRecord(
            kind="setup",
            source=source + f" in {self._wanted.from_repo}" * bool(self._wanted.from_repo),
        )
        async with self.spare() as workspace:
            baseline = await self._fill(workspace)
            try:
                await self.run_setup(workspace)
            except JobFailed as exc:
                if exc.reason is Reason.SETUP_ERROR:
                    self.states.failures[tried] = str(exc)
                raise
            if not self.host.commands.backend.keeps_path:
                record.records_path = await disk.run(_records_path, workspace, baseline.changes)
            if not record.records_path:
                with self.states.writing():
                    await disk.run(_keep_setup, workspace, folder)
        return record

    async def run_setup(self, workspace: Workspace) -> None:
        commands = self.host.commands
        command = self._wanted.setup_command or ""
        try:
            async with commands.under(workspace, **self.host.for_setups):
                timeout_s = self._wanted.setup_timeout
                done = await commands.run(workspace, command, timeout_s, Clock(math.inf))
        except SandboxError as exc:
            raise JobFailed(Reason.SETUP_ERROR, f"The set-up could not start: {exc}") from exc
        if workspace.image and self.host.for_setups:
            await self.host.disk.run(root.forget_resolver, workspace)
        ending = {"exit_code": done.exit_code, "stopped": done.stopped}
        self.record("setup", {"command": command, "output": done.output, **ending})
        if done.exit_code == 0:
            # A cached set-up leaves no HOME, so neither may one that runs for each attempt.
            return await self.host.disk.run(_empty, workspace.scratch)
        raise JobFailed(
            Reason.SETUP_ERROR, f"The set-up {self.why_it_failed(done, 'setup_command')}"
        )

    def why_it_failed(self, done: "Completed", what: str) -> str:
        how, fix, settings = f"gave exit {done.exit_code}", f"Correct {what}", self.host.settings
        if done.stopped:
            how = f"was stopped ({done.stopped})"
            fix = "Raise setup_timeout" if done.stopped == "timeout" else "Raise that limit"
        elif not (settings.allow_network or settings.setup_network):
            fix += ", or pass --allow-host or --setup-network if it downloads"
        return f"{how}. {fix}. It ended: {done.last_words or '(no output)'}"

    async def fit_policy(self, workspace: Workspace) -> None:
        """Show its commands the agent, and hold them to a task that asks for less."""
        task, changes = self._wanted.task, dict[str, Any]()
        if agent := self.job.query.coding_agent:
            try:
                changes["programs"] = self.host.agent(agent).folders
            except UsageError as exc:  # on another machine than the run's
                raise JobFailed(Reason.AGENT_ERROR, str(exc)) from exc
        if task and (task.max_memory or math.inf) < self.host.settings.max_memory:
            changes["max_memory_bytes"] = task.max_memory
        if task and task.hosts is not None:
            granted = (self.host.settings.allow_network, self.host.settings.allow_host)
            changes |= {"allow_network": False, "allow_hosts": within_grants(task.hosts, *granted)}
        if changes:
            await self.host.commands.change_policy(workspace, **changes)


def _keep_setup(workspace: Workspace, folder: str) -> None:
    if workspace.image:
        os.mkdir(f"{folder}/{_ROOT}")
        root.keep_changes(workspace, f"{folder}/{_ROOT}")
        os.mkdir(folder := f"{folder}/{_WORK}")
    tree.copy(workspace.root, folder)


def _not_in_place(error: Exception) -> JobFailed:
    message = f"The job's files cannot be put in place: {error}"
    return JobFailed(Reason.INVALID_JOB, jsontext.repair_text(message))


def _empty(folder: str) -> None:
    tree.remove(folder)
    os.mkdir(folder, 0o700)


def _records_path(workspace: Workspace, changes: Callable[[], Changes]) -> bool:
    """If this misses a record, that leads to a folder that is gone, and not to cached code."""
    view, needle = Folder(workspace.root), os.fsencode(workspace.path)
    # Python corrects the paths in its compiled files by itself.
    written = {path: mode for path, mode in changes().items() if mode and path[-4:] != ".pyc"}
    for _, mode, file in view.entries(written):
        with file:
            if mode == LINK or os.fstat(file.fileno()).st_size < mmap.PAGESIZE:
                if needle in file.read():
                    return True
                continue
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if content.find(needle) >= 0:
                    return True
    return False
