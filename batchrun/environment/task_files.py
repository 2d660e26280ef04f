"""A task's tests or solution: brought into the sandbox only when due, and run there."""

import re
import shlex
import stat
from collections.abc import Iterable, Iterator, Mapping

from batchrun.core.entries import EXECUTABLE, LINK, Entry

_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-(.*))?\}", re.ASCII | re.DOTALL)


def needed_by(text: str) -> str | None:
    """The variable that a task's value cannot do without."""
    found = _REFERENCE.fullmatch(text)
    return found[1] if found and found[2] is None else None


def filled(text: str, granted: Mapping[str, str]) -> str:
    found = _REFERENCE.fullmatch(text)
    return granted.get(found[1], found[2] or "") if found else text


def below(folder: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    for name, mode, file in entries:
        if not stat.S_ISDIR(mode):
            yield Entry(f"{folder}/{name}", LINK if stat.S_ISLNK(mode) else EXECUTABLE, file)


def running(script: str, variables: Mapping[str, str]) -> str:
    """A command that moves $BATCHRUN_FILES to the folder of *script*, and runs that."""
    words = []
    for name, text in variables.items():
        found = _REFERENCE.fullmatch(text)
        value = f"${{{found[1]}:-{shlex.quote(found[2] or '')}}}" if found else shlex.quote(text)
        words.append(f"{name}={value}")
    folder = script.rpartition("/")[0]
    moving = f'mkdir -p /logs/{{agent,artifacts}}; rm -rf {folder} && mv "$BATCHRUN_FILES" {folder}'
    return f"{moving} && {' '.join([*words, script])}"
