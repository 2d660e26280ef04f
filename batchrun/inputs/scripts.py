"""The files under --allow-read that a check names. Its verdict holds while they are the same."""

import functools
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from batchrun.core.own_code import with_local_imports
from batchrun.settings.sources import Config

_WORD = re.compile(r"[^\s\0'\"`;|&<>()=:]+")
_MAX_FILES = 1000  # of a folder
_MAX_BYTES = 2**24  # a larger file goes by its size


class Scripts:
    def __init__(self, config: Config) -> None:
        self._roots = [Path(folder).resolve() for folder in config.settings.allow_read]
        given = {name: value for name, _, value in (e.partition("=") for e in config.settings.env)}
        self._path = given.get("PATH") or config.environ.get("PATH", "") * ("PATH" in given)
        self._of_word = functools.lru_cache(4096)(self._digest_of_word)

    def digest(self, commands: Iterable[str]) -> str | None:
        words = _WORD.findall("\n".join(commands)) if self._roots else ()
        found = b"".join(map(self._of_word, words))
        return hashlib.sha256(found).hexdigest()[:32] if found else None

    def _digest_of_word(self, word: str) -> bytes:
        digest = hashlib.sha256()
        try:
            name = word if os.path.isabs(word) else shutil.which(word, path=self._path)
            if not name or not any(map((path := Path(name).resolve()).is_relative_to, self._roots)):
                return b""
            for file in _files_at(path):
                size = file.stat().st_size
                digest.update(file.read_bytes() if size <= _MAX_BYTES else b"%d" % size)
        except (OSError, RuntimeError):  # which the check will say
            return b""
        return digest.digest()


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        scripts = (each for each in path.rglob("*") if each.suffix in (".py", ".sh"))
        return sorted(filter(Path.is_file, itertools.islice(scripts, _MAX_FILES)))
    return with_local_imports(path) if path.is_file() else []
