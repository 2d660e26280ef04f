"""Which files a job's `inputs` or `check_inputs` name.

They lie under the jobs file's folder or an --allow-read folder, also after links are followed.
Secrets and run folders are refused when named, and left out of a folder that holds them.
"""

import contextlib
import functools
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchrun.core import jsontext
from batchrun.core.entries import EXECUTABLE, FILE, LINK, Entry, stays_inside
from batchrun.settings.sources import CONFIG_NAME, Config

if TYPE_CHECKING:
    from batchrun.environment.images.stack import Stack
    from batchrun.environment.images.steps import Recipe

MAX_DEPTH = 60
_NOT_EXECUTABLE = {"inputs": b"", "check_inputs": b"0"}  # in a digest, and so in users' keys
_is_an_artifact = re.compile(
    r"((?P<stage>[\w-]+)/)?(?P<path>artifacts/[^/]+/(?P<name>[^\0]+))"
).fullmatch
_SAMPLES = (".env.example", ".env.sample", ".env.template", ".env.dist")


class Inputs:
    def __init__(self, config: Config, warn: Callable[[str], None] = lambda warning: None) -> None:
        self.settings = settings = config.settings
        self.tmpdir = config.tmpdir
        self.given_base, self.base = config.base, config.base.resolve()
        self.earlier, self.environ = config.earlier, config.environ
        # What `images` has found out, by name.
        self.images: dict[tuple[str, bool], Any] = {}
        self.recipes: dict[str, tuple[Recipe, Stack]] = {}
        self._secret_files = config.secret_files
        self._roots = [Path(folder).resolve() for folder in settings.allow_read]
        self._trusted_roots = [*self._roots, self.base, *config.source_folders]
        self._warn, self._has_warned = warn, False
        self.digest = functools.lru_cache(maxsize=1024)(self._digest)

    def entries(
        self, field: str, names: tuple[str, ...], digest: str | None = None
    ) -> Iterator[Entry]:
        """What is copied in. Raises ValueError, also if *digest* no longer holds."""
        for name, path, target in self._files(field, names, keeps_links=True):
            if target:
                yield Entry(name, LINK, io.BytesIO(os.fsencode(target)))
                continue
            try:
                file = path.open("rb")
            except (FileNotFoundError, PermissionError) as exc:
                raise ValueError(f"{path}: {exc.strerror}.") from exc
            yield Entry(name, EXECUTABLE if os.access(path, os.X_OK) else FILE, file)
        if digest and digest != self._digest(field, names):
            raise ValueError(f"{field} have changed since the run began. Resume it.")

    def files(self, names: Iterable[str]) -> Iterator[tuple[str, Path]]:
        """Each file's name and real path, with every link followed. Raises ValueError."""
        return (
            (name, path) for name, path, _ in self._files("inputs", [*names], keeps_links=False)
        )

    def folder(self, field: str, name: str, is_the_runs: bool) -> Path:
        """The real path of a folder or file that jobs may read. Raises ValueError."""
        with self._naming(field, name):
            return self._named(name, is_the_runs)[1]

    def artifact(self, name: str) -> tuple[str, Path] | None:
        """Of a run that the rows came through: its name in its job's workspace, and its path."""
        found = _is_an_artifact(name) if self.earlier else None
        run = found and self.earlier.get(found["stage"] or "")
        real = found and run and artifact(run, found["path"])
        return (found["name"], real) if found and real and ".." not in name.split("/") else None

    def is_secret(self, path: Path) -> bool:
        """Whether it is one of this run's own config or env files."""
        return path in self._secret_files

    def is_private(self, path: Path) -> bool:
        """Whether the real *path* is left out of a folder that holds it."""
        if is_left_out := self._is_private(path, path):
            self._note_left_out(path)
        return is_left_out

    def _files(
        self, field: str, names: Sequence[str], keeps_links: bool
    ) -> Iterator[tuple[str, Path, str | None]]:
        """Each file's name in the workspace, its real path and, if it stays a link, its target."""
        artifacts = {name: found for name in names if (found := self.artifact(name))}
        is_of_one_job = len({given.removesuffix(it[0]) for given, it in artifacts.items()}) == 1
        for name in names:
            if found := artifacts.get(name):  # several jobs' files may have one name
                yield (
                    found[0] if is_of_one_job else name.replace("artifacts/", "", 1),
                    found[1],
                    None,
                )
                continue
            with self._naming(field, name):
                is_the_runs = name in getattr(self.settings, field)
                path, real = self._named(name, is_the_runs)
                inside = Path(os.path.relpath(path, self.base)).parts
                if os.path.isabs(name) and ".." in inside:
                    inside = (path.name,)
                parts = [part for part in inside if part != ".."]
                yield from self._expand(real, parts, (), is_the_runs, keeps_links)

    @contextlib.contextmanager
    def _naming(self, field: str, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as exc:
            cause = getattr(exc, "strerror", None) or exc
            raise ValueError(
                f"{field}: cannot read {name}: {cause}. Paths are relative to {self.base}."
            ) from exc
        except ValueError as exc:
            raise ValueError(f"{field}: {exc}") from exc

    def _named(self, name: str, is_the_runs: bool) -> tuple[Path, Path]:
        path = Path(os.path.normpath(self.base / name))
        real = self._allowed(path, is_the_runs)
        if self._is_private(path, real) or any(map(_is_run, real.parents)):
            raise ValueError(
                f"{name} is a .env file, a config file or part of a run, which "
                "are never copied in. Copy what the job needs to another file."
            )
        return path, real

    def _allowed(self, path: Path, is_the_runs: bool) -> Path:
        # The run's own settings are the caller's word, even when the lines are not trusted.
        is_trusted = is_the_runs or not self.settings.untrusted
        real = path.resolve()
        if not any(map(real.is_relative_to, self._trusted_roots if is_trusted else self._roots)):
            raise ValueError(
                f"{path} leads outside the folders that jobs may read. "
                "Move it, or pass --allow-read with its folder."
            )
        return real

    def _is_private(self, path: Path, real: Path) -> bool:
        return (
            any(_is_private_name(name.lower()) for name in (path.name, real.name))
            or real in self._secret_files
            or _is_run(real)
        )

    def _expand(
        self,
        real: Path,
        parts: list[str],
        above: tuple[Path, ...],
        is_the_runs: bool,
        keeps_links: bool,
    ) -> Iterator[tuple[str, Path, str | None]]:
        if real.is_file():
            yield "/".join(parts), real, None
            return
        if real in above or len(parts) > MAX_DEPTH:
            raise ValueError(f"{real} holds a link to itself or is too deep. Flatten it.")
        # Below a link that was followed, `..` would lead elsewhere in the copy.
        depth = len(above) if above and real == above[0].joinpath(*parts[-len(above) :]) else 0
        for child in sorted(real.iterdir()):
            if self._is_private(child, child.resolve()):
                self._note_left_out(child)
            elif keeps_links and child.is_symlink() and stays_inside(os.readlink(child), depth):
                yield "/".join([*parts, child.name]), child, os.readlink(child)
            elif child.is_file() or child.is_dir():
                below, names = self._allowed(child, is_the_runs), [*parts, child.name]
                yield from self._expand(below, names, (*above, real), is_the_runs, keeps_links)

    def _note_left_out(self, path: Path) -> None:
        if not self._has_warned and path.is_file() and not path.name.endswith(".batchrun-lock"):
            self._has_warned = True
            what = "is not copied in, nor is any other .env or config file: they may hold keys."
            self._warn(jsontext.repair_text(f"{path} {what}"))

    def _digest(self, field: str, names: tuple[str, ...]) -> str:
        digest, total = hashlib.sha256(), 0
        for name, path, target in self._files(field, names, keeps_links=True):
            if target:
                digest.update(os.fsencode(f"{name}\0{LINK}{target}\0"))
                continue
            try:
                total += (size := path.stat().st_size)
                if size > self.settings.max_file_size or total > self.settings.max_workspace_size:
                    raise ValueError(
                        f"{field}: {name} does not fit in a workspace. "
                        "Raise --max-file-size and --max-workspace-size."
                    )
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest()
            except OSError as exc:
                raise ValueError(f"{field}: cannot read {path}: {exc.strerror}.") from exc
            mode = b"1" if os.access(path, os.X_OK) else _NOT_EXECUTABLE[field]
            digest.update(os.fsencode(name) + b"\0" + mode + content)
        return digest.hexdigest()


def artifact(run: Path, path: str) -> Path | None:
    real = (run / path).resolve()
    return real if real.is_relative_to(run.resolve() / "artifacts") and real.is_file() else None


def _is_private_name(name: str) -> bool:
    return name not in _SAMPLES and (
        name in (CONFIG_NAME, ".envrc")
        or name.startswith(".env.")
        or name.endswith((".env", ".batchrun-lock"))
    )


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "run.json") and any(
        os.path.exists(folder / n) for n in ("traces", ".batchrun-lock")
    )
