"""Building a Dockerfile's steps into the cache, each as one layer on those before it."""

import bz2
import glob
import io
import lzma
import math
import os
import shlex
import tarfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio.from_thread
import anyio.to_thread
import msgspec

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.entries import FILE, Entry
from batchrun.core.errors import JobFailed
from batchrun.core.result import Reason
from batchrun.environment.images import stack
from batchrun.environment.images.layers import Tree
from batchrun.environment.images.steps import DOCKERFILE, Recipe, Step
from batchrun.environment.images.unpack import place_for
from batchrun.environment.starting.cache import CacheRecord, key_of
from batchrun.environment.starting.images import Image, own_work
from batchrun.environment.task_files import filled
from batchrun_sandbox import root, tree
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.workspace import Workspace

if TYPE_CHECKING:
    from batchrun.environment.starting.start import Start

_ASIDE = "/batchrun/work"  # where the sandbox's own folder hides nothing of the image
_PACKED = {b"BZh": bz2.open, b"\xfd7z": lzma.open}


async def image_of(start: "Start") -> Image:
    """The job's, pulled or built. Raises JobFailed or ValueError."""
    wanted = start.job.environment
    pinned, task = wanted.from_image or "", wanted.task
    if pinned.startswith(DOCKERFILE):
        [entry] = await anyio.to_thread.run_sync(list, await start.transfer.fetch("recipe"))
        recipe = msgspec.json.decode(entry.file.read(), type=Recipe)
        layers, env, workdir = (
            await _Build(start, recipe).layers(recipe.last),
            recipe.env,
            recipe.workdir,
        )
    else:
        path, record, _ = await start.hold_image(pinned)
        layers, env, workdir = [path], record.env, record.working_dir
        if not task:
            return Image(layers, env, workdir, own_work(path, record))
    merged = stack.Stack(layers)
    workdir = place_for(merged.resolve((task and task.workdir) or workdir))

    async def copy_work(folder: str) -> CacheRecord:
        entries = _checking(
            merged.entries([glob.escape(workdir)]) if merged.is_folder(workdir) else ()
        )
        with start.states.writing():
            await anyio.to_thread.run_sync(stack.add, [], folder, entries, "/")
        return CacheRecord(kind="workdir", source=f"{workdir} of {pinned.rpartition('@')[0]}")

    work = await start.hold(key_of(layers, workdir), copy_work)
    own = (
        {name: filled(text, start.states.variables) for name, text in task.variables.items()}
        if task
        else {}
    )
    files = work.path if os.listdir(work.path) else None
    return Image(
        layers, env | own, workdir, files, True, "/" if task and task.workdir == "/" else None
    )


class _Build:
    def __init__(self, start: "Start", recipe: Recipe) -> None:
        self._start, self._recipe, self._states = start, recipe, start.states
        self._max_bytes = start.states.max_bytes

    async def layers(self, key: str | None, runs: bool = True) -> list[str]:
        """Of the step *key*, the lowest first. Unless it *runs*, it is only copied from."""
        steps = []
        while key:
            steps.append(step := self._recipe.steps[key])
            key = step.parent
        runs = runs or any(step.argv for step in steps)
        found: list[str] = []
        for step in reversed(steps):
            if step.image:
                layer = await self._start.hold_image(step.image, runs)
            else:
                build = partial(self._build, step, list(found))
                layer = await self._start.hold(self._states.key_of_step(step.key), build)
            found.append(layer.path)
        return found

    async def _build(self, step: Step, below: list[str], folder: str) -> CacheRecord:
        tried = step.key, self._start.job.environment.setup_timeout
        if tried not in self._states.failures:
            try:
                await (self._run if step.argv else self._copy)(step, below, folder)
                return CacheRecord(kind="step", source=step.text)
            except (SandboxError, ValueError) as exc:
                self._states.failures[tried] = jsontext.repair_text(str(exc).rstrip("."))
        where = f"line {step.line} of the Dockerfile ({jsontext.shorten(step.text, 80)})"
        raise JobFailed(
            Reason.SETUP_ERROR, f"The build failed at {where}: {self._states.failures[tried]}."
        )

    async def _run(self, step: Step, below: list[str], folder: str) -> None:
        if not below:
            raise ValueError("an empty image has no shell")
        host, timeout_s = self._start.host, self._start.job.environment.setup_timeout
        room = {"max_workspace_bytes": self._max_bytes, "max_file_bytes": self._max_bytes}
        command = f"cd {shlex.quote(step.workdir)} && exec {shlex.join(step.argv)}"
        async with self._start.spare() as workspace:
            workspace.image = root.Root(below, step.env, _ASIDE, has_own_tmp=True)
            async with host.commands.under(workspace, **room, **host.for_setups):
                given = step.stdin.encode()
                done = await host.commands.run(
                    workspace, command, timeout_s, Clock(math.inf), given
                )
            ending = {"exit_code": done.exit_code, "stopped": done.stopped}
            self._start.record("setup", {"command": step.text, "output": done.output, **ending})
            if done.exit_code != 0:
                raise ValueError("it " + self._start.why_it_failed(done, "the line"))
            with self._states.writing():
                await host.disk.run(_keep_layer, workspace, folder)

    async def _copy(self, step: Step, below: list[str], folder: str) -> None:
        if step.source_step:
            source = stack.Stack(await self.layers(step.source_step, runs=False))
            entries: Iterable[Entry] = source.entries(step.sources)
        else:
            entries = (
                await self._start.transfer.fetch(f"context {step.key}") if step.sources else ()
            )
        inline = (
            Entry(stack.NAMED + n, FILE, io.BytesIO(t.encode())) for n, t in step.inline.items()
        )

        def write() -> None:
            for group in (
                self._unpacked(entries, step.to or "", below, folder) if step.unpacks else entries,
                inline,
            ):
                stack.add(below, folder, _checking(group), step.to or "", step.mode)

        with self._states.writing():
            await anyio.to_thread.run_sync(write)

    def _unpacked(
        self, entries: Iterable[Entry], to: str, below: list[str], folder: str
    ) -> Iterator[Entry]:
        """ADD unpacks a source that is an archive."""
        for entry in entries:
            if not (entry.name.startswith(stack.NAMED) and tarfile.is_tarfile(entry.file)):
                entry.file.seek(0)
                yield entry
                continue
            scratch = self._start.host.workspaces.make_folder()
            try:
                with entry.file as file:
                    file.seek(0)
                    opener: Any = _PACKED.get(file.read(3), lambda file: file)
                    file.seek(0)
                    Tree(scratch, self._max_bytes, anyio.from_thread.check_cancelled).apply(
                        opener(file), ""
                    )
                stack.add(below, folder, _checking(stack.Stack([scratch]).entries(["."])), f"{to}/")
            finally:
                tree.remove(scratch)


def _checking(entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        anyio.from_thread.check_cancelled()
        yield entry


def _keep_layer(workspace: Workspace, folder: str) -> None:
    root.forget_resolver(workspace)
    root.keep_changes(workspace, folder)
