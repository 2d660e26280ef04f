"""Running git, which is never done on a `.git` that a job could write. These functions block."""

import contextlib
import errno
import io
import os
import subprocess
from collections.abc import Callable
from typing import IO

from batchrun.core import jsontext

_OWN = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
# A partial clone would fetch what it lacks, and so be changed.
_ALWAYS = {"LC_ALL": "C", "GIT_ALLOW_PROTOCOL": "", "GIT_NO_REPLACE_OBJECTS": "1"}
_FOR_A_FULL_DISK = ("Out of diskspace", "unknown write failure")
_POLL_S = 0.1


class GitError(ValueError):
    """Git failed, or is not installed."""


class Git:
    def __init__(
        self, folder: str, is_users: bool = False, check: Callable[[], None] = lambda: None
    ) -> None:
        """Only the user's repository gets the user's config. *check* raises to break off."""
        self._folder, self._check = folder, check
        if is_users:
            kept = {k: v for k, v in os.environ.items() if k[:4] != "GIT_" or k[4:10] == "CONFIG"}
        else:
            kept = {"PATH": os.environ.get("PATH", os.defpath), **_OWN}
        self._env = kept | _ALWAYS | {"GIT_CEILING_DIRECTORIES": os.path.dirname(folder)}

    def __call__(
        self,
        *arguments: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        may_find_nothing: bool = False,
    ) -> bytes:
        if isinstance(stdin, io.BytesIO):  # as a Ray worker gets its files
            stdin = stdin.read()
        try:
            process = subprocess.Popen(
                ["git", "-C", self._folder, *arguments],
                stdin=subprocess.PIPE if isinstance(stdin, bytes) else stdin,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._env,
                start_new_session=True,  # a patch is still written after Ctrl-C
            )
        except FileNotFoundError as exc:
            raise GitError("git is not installed") from exc
        with process:
            try:
                output, errors = self._wait(process, stdin if isinstance(stdin, bytes) else None)
            finally:
                process.kill()
        if process.returncode not in (0, may_find_nothing):
            said = errors.decode(errors="replace").strip()
            for code in (errno.ENOSPC, errno.EDQUOT):
                if os.strerror(code) in said or any(words in said for words in _FOR_A_FULL_DISK):
                    raise OSError(code, os.strerror(code), self._folder)
            raise GitError(jsontext.shorten(said.removeprefix("fatal: ")).rstrip("."))
        return output

    def use_index(self, path: str) -> None:
        self._env["GIT_INDEX_FILE"] = path

    def paths(self, *arguments: str, stdin: bytes = b"") -> list[str]:
        """The items of an output that `-z` has ended with NULs."""
        return os.fsdecode(self(*arguments, stdin=stdin, may_find_nothing=True)).split("\0")[:-1]

    def _wait(self, process: "subprocess.Popen[bytes]", given: bytes | None) -> tuple[bytes, bytes]:
        if given:  # after a timeout, `communicate` would not write the rest
            return process.communicate(given)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=_POLL_S)
            self._check()
