"""Which image a job's `from_image` names, and its content. These functions block."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import msgspec

from batchrun.core import jsontext
from batchrun.core.entries import FILE, Entry
from batchrun.core.errors import NotGranted
from batchrun.core.slots import Slot, location, prepare
from batchrun.core.stopping import is_disk_full
from batchrun.environment.images import formats, local, registry
from batchrun.environment.images.formats import Image
from batchrun.environment.images.steps import DOCKERFILE
from batchrun.environment.starting.cache import CacheRecord, key_of
from batchrun.environment.starting.images import key_for
from batchrun.inputs import dockerfile
from batchrun.inputs.files import Inputs

_LAYOUT = "oci:"


class _Known(msgspec.Struct):
    """What a name meant when it was last pulled."""

    pinned: str
    config: formats.Config


def pin(written: str, inputs: Inputs, is_the_runs: bool, is_a_tasks: bool = False) -> str:
    """A name that does not depend on the working folder, then @ and the image's digest."""
    with _naming(written):
        if not (dockerfile.is_dockerfile(Path(written)) and (inputs.base / written).is_file()):
            return _described(written, inputs, is_the_runs)[0]
        path = inputs.folder("from_image", written, is_the_runs)
        # A task's own .env is part of the task.
        context = dockerfile.context_of(path, inputs.is_secret if is_a_tasks else inputs.is_private)
        described = partial(_described, inputs=inputs, is_the_runs=False, is_a_name=True)
        recipe = dockerfile.read(path, context, described, inputs.settings.max_cache_size)
        digest = formats.digest_of(jsontext.encode([recipe.last, recipe.env, recipe.workdir]))
        inputs.recipes[pinned := _as_text(f"{DOCKERFILE}{path}@{digest}")] = recipe, context
        return pinned


def pin_name(name: str, inputs: Inputs) -> tuple[str, formats.Config]:
    """Like `pin`, for a name that someone else wrote, and so is never a path."""
    with _naming(name):
        return _described(name, inputs, is_the_runs=False, is_a_name=True)


def _described(
    name: str, inputs: Inputs, is_the_runs: bool, is_a_name: bool = False
) -> tuple[str, formats.Config]:
    if source := _mapped(name, inputs.settings.image_map or {}):
        name = source
    elif is_a_name and not (name := registry.full_name(written := name) or ""):
        raise ValueError(f"{written[:200]!r} is no name of an image.")
    is_remote = (is_a_name and not source) or not _is_local(name, inputs)
    if (name, is_remote) not in inputs.images:
        with _readable():
            inputs.images[name, is_remote] = _look_up(name, inputs, is_the_runs, is_remote)
    found: tuple[str, formats.Config] = inputs.images[name, is_remote]
    return found


def _look_up(
    name: str, inputs: Inputs, is_the_runs: bool, is_remote: bool
) -> tuple[str, formats.Config]:
    """A registry is not asked for an image that the cache has."""
    cache = location(inputs.settings.cache_dir, inputs.environ)
    note = cache / "names" / key_of(registry.full_name(name))
    with contextlib.suppress(OSError, ValueError):
        known = msgspec.json.decode(note.read_bytes() if is_remote else b"", type=_Known)
        if any(
            Slot(cache, key_for(known.pinned, runs)).record(CacheRecord) for runs in (True, False)
        ):
            return known.pinned, known.config
    with _found(name, inputs, is_the_runs, lambda: None, is_remote) as (place, image):
        known = _Known(
            _as_text(f"{place}@{image.digest}"),
            formats.decode(image.config, formats.Config, "config"),
        )
    if is_remote:
        with contextlib.suppress(OSError):
            prepare(cache)
            note.parent.mkdir(0o700, exist_ok=True)
            note.write_bytes(jsontext.encode(known))
    return known.pinned, known.config


def _mapped(name: str, image_map: Mapping[str, str]) -> str | None:
    """A key may hold *, and one with no tag stands for every tag."""
    full = registry.full_name(name) or name
    spellings = {name, full, *(re.sub(r"(:[\w.-]+)?(@.*)?$", "", each) for each in (name, full))}
    spellings |= {f"{each}:latest" for each in (name, full)} | {
        each.partition("@")[0] for each in (name, full)
    }
    for key, source in image_map.items():
        if any(
            fnmatchcase(each, k)
            for each in spellings
            for k in (key, registry.full_name(key) or key)
        ):
            return source
    return None


def _is_local(name: str, inputs: Inputs) -> bool:
    is_a_path = name.startswith(_LAYOUT) or name.endswith((".tar", ".gz", ".tgz", "/"))
    return is_a_path or os.path.exists(inputs.base / name) or not registry.full_name(name)


def _as_text(pinned: str) -> str:
    if jsontext.repair_text(pinned) != pinned:
        raise ValueError("its real path is not UTF-8. Rename it.")
    return pinned


def parts(part: str, of_job: str, inputs: Inputs, check: Callable[[], None]) -> Iterator[Entry]:
    """Those of a `Transfer`, for a job whose image is *of_job*. Raises ValueError."""
    kind, _, name = part.partition(" ")
    with _readable():
        if kind == "image":
            yield from _config_and_layers(name, inputs, check)
            return
        if of_job not in inputs.recipes:
            raise ValueError("its Dockerfile or context has changed since the job began.")
        recipe, context = inputs.recipes[of_job]
        if kind == "recipe":
            yield Entry(kind, FILE, io.BytesIO(jsontext.encode(recipe)))
            return
        step = recipe.steps[name]
        if dockerfile.digest_of(context.entries(step.sources), sys.maxsize) != step.content:
            raise ValueError("its files have changed since the run began. Resume it")
        yield from context.entries(step.sources)


def _config_and_layers(pinned: str, inputs: Inputs, check: Callable[[], None]) -> Iterator[Entry]:
    name, _, digest = pinned.rpartition("@")
    with _found(name, inputs, True, check, not name.startswith(("/", _LAYOUT))) as (_, image):
        if image.digest != digest:
            raise ValueError("it has changed since the job began. Resume the run.")
        yield Entry("config", FILE, io.BytesIO(image.config))
        for open_layer in image.layers:
            yield Entry("layer", FILE, open_layer())


@contextlib.contextmanager
def _naming(written: str) -> Iterator[None]:
    try:
        with _readable():
            yield
    except ValueError as exc:
        # An address may hold a password.
        shown = written[:200] if "@" not in written.rpartition("/")[0] else "the image"
        cause = str(exc).removeprefix("from_image: ")
        kind = NotGranted if isinstance(exc, NotGranted) else ValueError
        raise kind(jsontext.repair_text(f"from_image: {shown}: {cause}")) from exc


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as exc:
        if is_disk_full(exc):
            raise
        raise ValueError(f"cannot read {exc.filename or 'it'}: {exc.strerror or exc}.") from exc


@contextlib.contextmanager
def _found(
    name: str, inputs: Inputs, is_the_runs: bool, check: Callable[[], None], is_remote: bool
) -> Iterator[tuple[str, Image]]:
    settings, max_bytes = inputs.settings, inputs.settings.max_cache_size

    def allowed(path: str) -> Path:
        """What --image-map names is the user's own word."""
        real, sources = os.path.realpath(inputs.base / path), (settings.image_map or {}).values()
        places = (_split(s[4:], inputs)[0] if s.startswith(_LAYOUT) else s for s in sources)
        is_mapped = any(os.path.isabs(each) and os.path.realpath(each) == real for each in places)
        return Path(real) if is_mapped else inputs.folder("from_image", path, is_the_runs)

    with contextlib.ExitStack() as stack:
        if is_remote:
            is_open = settings.setup_network or settings.allow_network
            full = registry.full_name(name) or name
            remote = registry.Registry(full, settings.allow_host, is_open, inputs.environ, check)
            image = stack.enter_context(contextlib.closing(remote)).image()
            name = remote.pinned
        elif name.startswith(_LAYOUT):
            folder, tag = _split(name.removeprefix(_LAYOUT), inputs)
            path = allowed(folder)
            name, image = f"{_LAYOUT}{path}:{tag}", local.layout(path, tag)
        elif os.path.exists(inputs.base / name):
            path = allowed(name)
            if (path / "oci-layout").is_file():
                image = local.layout(path, "")
            elif path.is_dir():
                root = local.RootFolder(path, inputs.is_private, max_bytes)
                yield str(path), root.image(inputs.tmpdir, check)
                return
            elif path.is_file():
                image = stack.enter_context(local.archive(path, max_bytes))
            else:
                raise ValueError("it is neither a file nor a folder.")
            name = str(path)
        else:
            raise ValueError(
                f"there is no such archive, folder or Dockerfile in {inputs.base}. "
                "Name a layout as oci:DIR:TAG, and an image in a registry as NAME:TAG."
            )
        formats.check(image, max_bytes)
        yield name, image


def _split(text: str, inputs: Inputs) -> tuple[str, str]:
    """Both a path and a tag may hold a colon, so the longest path that exists is meant."""
    folder = text
    while not os.path.isdir(inputs.base / folder):
        if not (folder := folder.rpartition(":")[0]):
            raise ValueError(f"there is no such folder. Paths are relative to {inputs.base}.")
    return folder, text[len(folder) + 1 :]
