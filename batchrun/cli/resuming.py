"""The command that resumes a run. Cron mails it, so each secret gives way to a variable."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchrun.core import jsontext
from batchrun.core.result import Status
from batchrun.settings import servers
from batchrun.settings.sources import Config
from batchrun.store.reader import StoredRun

_WITH_SECRETS = ("--env", "--base-url", "--header", "--endpoints")


def program() -> str:
    """Cron calls it by a path, since it is not on PATH."""
    is_by_name = sys.argv[0].endswith("__main__.py") or shutil.which("batchrun") == sys.argv[0]
    return "batchrun" if is_by_name else sys.argv[0]


def how_to_resume(folder: Path, config: Config) -> list[str]:
    """`batchrun resume`, with what a run does not remember, after what must be set for it."""
    typed: list[str] = []
    for word in sys.argv[1:]:
        name, equals, value = word.partition("=")
        typed += [name, value] if equals and name in _WITH_SECRETS else [word]
    settings, secrets = config.settings, _Secrets(config)
    if config.stages and settings.only:  # the stage that they select in
        folder /= config.stage or config.stages[0].name
    words = [program(), "resume", str(folder)]
    given = [pair for pair in itertools.pairwise(typed) if pair[0] in _WITH_SECRETS]
    hidden = [(name, secrets.hide(name, word)) for name, word in given if name != "--env"]
    words += itertools.chain(*hidden) if secrets.variables else ()
    words += [] if settings.limit is None else ["--limit", str(settings.limit)]
    only = settings.only
    # Without it, --reuse would bring a rejected answer back. With it, no turn goes on.
    if is_rerun := settings.rerun and bool(settings.reuse):
        only = tuple(row.id for row in StoredRun(folder).rows() if row.status is Status.PENDING)
    words += [word for job in only for word in ("--only", job)]
    words += ["--rerun"] * bool(is_rerun and only)
    words += ["--retry-failed"] * settings.retry_failed
    needs = [f"Export {name} as {what}." for name, what in secrets.variables.items()]
    for name in (word.partition("=")[0] for flag, word in given if flag == "--env" and "=" in word):
        needs.append(f"Export {name} as the value that --env gave it.")
    return [*needs, f"Resume with: {' '.join(map(secrets.quote, words))}"]


class _Secrets:
    def __init__(self, config: Config) -> None:
        self.variables: dict[str, str] = {}  # and what each stands for
        # A name that is in use may hold another endpoint's secret.
        named = jsontext.as_text([config.settings.header, config.settings.endpoints])
        self._taken = {*config.environ, *re.findall(r"\w+", named)}
        self._mark = os.urandom(8).hex()  # on both sides of a variable that the shell fills in

    def hide(self, flag: str, word: str) -> str:
        if flag == "--base-url":
            return self._url(word, "")
        if flag == "--header":
            return ": ".join(*self._headers(servers.headers(word), "").items())
        rows = servers.endpoints(word)
        return jsontext.as_text({name: self._row(name, row) for name, row in rows.items()})

    def quote(self, word: str) -> str:
        parts = enumerate(word.split(self._mark))
        quoted = (f'"${{{p}:?}}"' if at % 2 else shlex.quote(p) for at, p in parts if p)
        return "".join(quoted) or "''"

    def _row(self, name: str, row: Mapping[str, Any]) -> dict[str, Any]:
        shown = dict(row)
        if "headers" in row:
            shown["headers"] = self._headers(row["headers"], name)
        if "base_url" in row:
            shown["base_url"] = [self._url(url, name) for url in row["base_url"]]
        return shown

    def _headers(self, given: Mapping[str, str], owner: str) -> dict[str, str]:
        shown = dict(given)
        for name, text in given.items():
            if not servers.is_public(text):
                what = f"the value of {name}" + (f" for {owner}" if owner else "")
                shown[name] = "$" + self._variable(f"{owner} {name}", what)
        return shown

    def _url(self, url: str, owner: str) -> str:
        if (public := servers.public_url(url)) == url:
            return url
        what = f"the whole address of {public}, with its login or query"
        return self._mark + self._variable(f"{owner} base_url", what) + self._mark

    def _variable(self, wanted: str, what: str) -> str:
        stem = re.sub(r"^(?=\d)|[^A-Z0-9]", "_", wanted.strip().upper())
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        self.variables[name] = what
        return name
