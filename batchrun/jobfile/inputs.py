"""Which files a job's `inputs` name.

They lie under the jobs file's folder or an --allow-read folder, also after links are followed.
Secrets and run folders are refused when named, and left out of a folder that holds them.
"""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from batchrun.settings.sources import CONFIG_NAME, Config

MAX_DEPTH = 60


class Inputs:
    def __init__(self, config: Config) -> None:
        self._settings = settings = config.settings
        self._base = config.base.resolve()
        self._secret_files = config.secret_files
        self._roots = [Path(folder).resolve() for folder in settings.allow_read]
        self._trusted_roots = [*self._roots, self._base]
        self.digest = functools.lru_cache(maxsize=1024)(self._digest)

    def files(self, names: Iterable[str]) -> Iterator[tuple[str, Path]]:
        """Yield each file's name in the workspace and its real path. Raises ValueError."""
        for name in names:
            path = Path(os.path.normpath(self._base / name))
            try:
                real = self._allowed(name, path)
                if self._is_private(path, real) or any(map(_is_run, real.parents)):
                    raise ValueError(
                        f"inputs: {name} is a .env file, a config file or part of a run, which "
                        "are never copied in. Copy what the job needs to another file."
                    )
                inside = Path(os.path.relpath(path, self._base)).parts
                if os.path.isabs(name) and ".." in inside:
                    inside = (path.name,)
                yield from self._expand(name, real, [p for p in inside if p != ".."], ())
            except (OSError, RuntimeError) as exc:
                cause = getattr(exc, "strerror", None) or exc
                raise ValueError(
                    f"inputs: cannot read {name}: {cause}. Paths are relative to {self._base}."
                ) from exc

    def _allowed(self, name: str, path: Path) -> Path:
        # A run's own --inputs are the caller's word, even when the lines are not trusted.
        is_trusted = not self._settings.untrusted or name in self._settings.inputs
        real = path.resolve()
        if not any(map(real.is_relative_to, self._trusted_roots if is_trusted else self._roots)):
            raise ValueError(
                f"inputs: {path} leads outside the folders that jobs may read. "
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
        self, name: str, real: Path, parts: list[str], above: tuple[Path, ...]
    ) -> Iterator[tuple[str, Path]]:
        if real.is_file():
            yield "/".join(parts), real
        elif real in above or len(parts) > MAX_DEPTH:
            raise ValueError(f"inputs: {real} holds a link to itself or is too deep. Flatten it.")
        else:
            for child in sorted(real.iterdir()):
                if not self._is_private(child, child.resolve()) and (
                    child.is_file() or child.is_dir()
                ):
                    below = self._allowed(name, child)
                    yield from self._expand(name, below, [*parts, child.name], (*above, real))

    def _digest(self, names: tuple[str, ...]) -> str:
        digest, total = hashlib.sha256(), 0
        for name, path in self.files(names):
            try:
                total += (size := path.stat().st_size)
                if size > self._settings.max_file_size or total > self._settings.max_workspace_size:
                    raise ValueError(
                        f"inputs: {name} does not fit in a workspace. "
                        "Raise --max-file-size and --max-workspace-size."
                    )
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest()
            except OSError as exc:
                raise ValueError(f"inputs: cannot read {path}: {exc.strerror}.") from exc
            digest.update(os.fsencode(name) + b"\0" + content)
        return digest.hexdigest()


def _is_private_name(name: str) -> bool:
    return (
        name in (CONFIG_NAME, ".envrc")
        or name.startswith(".env.")
        or name.endswith((".env", ".batchrun-lock"))
    )


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "run.json") and os.path.isdir(folder / "traces")
