"""From a Dockerfile to its steps. Faults are ValueErrors that name the line."""

import contextlib
import hashlib
import json
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.entries import Entry
from batchrun.core.errors import NotGranted
from batchrun.environment.images import formats
from batchrun.environment.images.stack import Stack
from batchrun.environment.images.steps import Recipe, Step
from batchrun.environment.staging import matches
from batchrun_sandbox.policy import SYSTEM_PATH

MAX_BYTES, MAX_LAYERS = 2**20, 120
_NO_MATTER = ("CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_HEREDOC = re.compile(r"""(?:^|(?<=\s))\d?<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")
_QUOTED = re.compile(r"""(?<!<<)(?<!<<-)(?<![\w])("(?:\\.|[^"\\])*"|'[^']*')""")
_VARIABLE = r"\$(?:(?P<plain>[A-Za-z_]\w*)|\{(?P<name>\w+)(?:(?P<how>:?[-+])(?P<word>[^}]*))?\})"
_PIECE = re.compile(rf"""{_VARIABLE}|\\.|\$\{{|.""", re.DOTALL)

# Given a name: the pinned image, and its config.
Pin = Callable[[str], tuple[str, formats.Config]]


class _Instruction(NamedTuple):
    line: int
    name: str
    text: str
    documents: list[tuple[str, str, bool]]  # each one's name and text, and whether that is literal


class _Stage(msgspec.Struct):
    last: str | None
    env: dict[str, str]
    workdir: str = "/"
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    depth: int = 0
    arguments: dict[str, str] = {}


def is_dockerfile(path: Path) -> bool:
    return bool(re.search(r"(^|\.)(docker|container)file($|\.)", path.name, re.IGNORECASE))


def context_of(path: Path, is_private: Callable[[Path], bool]) -> Stack:
    """The Dockerfile's folder, less what .dockerignore names."""
    rules = []
    if real := (whole := Stack([str(path.parent)])).real(whole.resolve(".dockerignore")):
        for line in map(str.strip, _text(Path(real)).splitlines()):
            if line and line[0] != "#":
                rules.append(
                    (line[0] == "!", posixpath.normpath(line.lstrip("!").strip()).lstrip("/"))
                )
    has_exceptions = any(is_back for is_back, _ in rules)

    def is_hidden(inside: str, real: str) -> bool:
        is_back = next((back for back, glob in reversed(rules) if matches(glob, inside[1:])), True)
        may_hold_one = has_exceptions and not os.path.islink(real) and os.path.isdir(real)
        return not (is_back or may_hold_one) or is_private(Path(real))

    return Stack([str(path.parent)], is_hidden)


def digest_of(entries: Iterable[Entry], max_bytes: int) -> str:
    hashed = hashlib.sha256()
    for name, mode, file in entries:
        with file:
            content = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
            if (max_bytes := max_bytes - file.seek(0, os.SEEK_END)) < 0:
                raise ValueError("its files are larger than --max-cache-size")
        hashed.update(b"%s\0%o\0%s" % (os.fsencode(name), mode, content))
    return hashed.hexdigest()


def read(path: Path, context: Stack, pin: Pin, max_bytes: int) -> Recipe:
    reader = _Reader(context, pin, max_bytes)
    for instruction in _instructions(_text(path)):
        try:
            reader.take(instruction)
        except (ValueError, OSError) as exc:
            kind = NotGranted if isinstance(exc, NotGranted) else ValueError
            cause = str(getattr(exc, "strerror", None) or exc).rstrip(".")
            raise kind(f"line {instruction.line}, {instruction.name[:20]}: {cause}.") from exc
    if not (stage := reader.stage) or not stage.last:
        raise ValueError("it has no FROM, or builds nothing. Begin it with an image.")
    return Recipe(steps=reader.steps, last=stage.last, env=stage.env, workdir=stage.workdir)


def _text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is no file of at most 1 MiB.")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _instructions(text: str) -> Iterator[_Instruction]:
    if re.match(r"(#.*=.*\n)*#\s*escape\s*=\s*`", text):
        raise ValueError("line 1: only a backslash can be the escape. Rewrite it so.")
    lines = enumerate(text.split("\n"), 1)
    code = ((number, line) for number, line in lines if line.strip()[:1] not in ("", "#"))
    for number, line in code:
        while line.rstrip().endswith("\\"):
            line = line.rstrip()[:-1] + next(code, (0, ""))[1]
        name, rest = [*line.split(None, 1), "", ""][:2]
        documents = []
        has_some = name.upper() in ("RUN", "COPY", "ADD")
        for dash, quote, mark in _HEREDOC.findall(_QUOTED.sub("", rest)) if has_some else ():
            body = []
            for _, each in lines:
                if (each := each.lstrip("\t") if dash else each) == mark:
                    break
                body.append(f"{each}\n")
            else:
                raise ValueError(f"line {number}: the here-document {mark} has no end. Add that.")
            documents.append((mark, "".join(body), bool(quote)))
        yield _Instruction(number, name.upper(), rest.strip(), documents)


def words(text: str, env: Mapping[str, str], splits: bool = True) -> list[str]:
    """With quotes taken out and variables filled in, as Docker has them."""
    found: list[str] = []
    word, quote, at = None, "", 0
    while piece := _PIECE.match(text, at):
        said, at = piece[0], piece.end()
        if quote == "'":
            said, at = said[0], piece.start() + 1
            said, quote = ("", "") if said == "'" else (said, quote)
        elif piece["plain"] or piece["name"]:
            said = _value(piece, env)
        elif said == "${":
            raise ValueError("of ${…}, only ${NAME}, ${NAME:-text} and ${NAME:+text} are read")
        elif said in ('"', "'") and quote in ("", said):
            said, quote = "", "" if quote else said
        elif len(said) == 2:
            said = said[1] if not quote or said[1] in '"\\$' else said
        elif said.isspace() and splits and not quote:
            found += [] if word is None else [word]
            word = None
            continue
        word = (word or "") + said
        if len(word) > MAX_BYTES:
            raise ValueError("a value is over 1 MiB")
    if quote:
        raise ValueError("a quote is not closed")
    return found if word is None else [*found, word]


def _value(found: re.Match[str], env: Mapping[str, str]) -> str:
    value, how = env.get(found["plain"] or found["name"]), found["how"] or ""
    is_set = bool(value) if how.startswith(":") else value is not None
    if how and is_set == how.endswith("+"):
        return "".join(words(found["word"], env, splits=False))
    return "" if how.endswith("+") else value or ""


def _as_list(text: str) -> list[str] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list) and all(isinstance(i, str) for i in items):
            return items
    return None


class _Reader:
    def __init__(self, context: Stack, pin: Pin, max_bytes: int) -> None:
        self._context, self._pin, self._max_bytes = context, pin, max_bytes
        self.steps: dict[str, Step] = {}
        self.stage: _Stage | None = None
        self._stages: dict[str, _Stage] = {}
        self._count = 0
        here = formats.this_platform()
        self._arguments = {"TARGETOS": "linux", "TARGETARCH": here.architecture}
        self._arguments |= dict.fromkeys(("TARGETPLATFORM", "BUILDPLATFORM"), str(here))

    def take(self, it: _Instruction) -> None:
        stage = self.stage
        env = stage.arguments | stage.env if stage else self._arguments
        text, flags = it.text, {}
        while flag := re.match(r"--([\w-]+)(?:=(\S*))?\s+", text):
            text, flags[flag[1]] = text[flag.end() :], "".join(words(flag[2] or "", env))
            if flag[1] == "mount" and not re.search(r"type=(cache|tmpfs)\b", flag[0]):
                raise ValueError("only a cache can be mounted. COPY the files instead")
        if it.name == "FROM":
            self._begin(it, words(text, self._arguments), flags)
        elif it.name == "ARG":
            for name, has_value, value in (word.partition("=") for word in words(text, env)):
                if has_value or name in self._arguments:
                    own = stage.arguments if stage else self._arguments
                    own[name] = value if has_value else self._arguments[name]
        elif stage is None:
            raise ValueError("it comes before any FROM")
        elif it.name == "ENV":
            name, rest = [*text.split(None, 1), "", ""][:2]
            pairs = (
                words(text, env) if "=" in name else [f"{name}={''.join(words(rest, env, False))}"]
            )
            if not all("=" in pair and "\0" not in pair for pair in pairs):
                raise ValueError("write each as NAME=VALUE")
            stage.env |= dict(pair.split("=", 1) for pair in pairs)
        elif it.name == "WORKDIR":
            stage.workdir = _within(stage.workdir, "".join(words(text, env, splits=False)))
            self._add(it, stage, Step(to=stage.workdir + "/"))
        elif it.name == "SHELL":
            if not (shell := _as_list(text)):
                raise ValueError('write it as a list, such as ["/bin/bash", "-c"]')
            stage.shell = tuple(shell)
        elif it.name == "RUN":
            self._add(it, stage, replace(_running(it, text, stage), env=env, workdir=stage.workdir))
        elif it.name in ("COPY", "ADD"):
            self._copy(it, text, flags, stage, env)
        elif it.name == "USER":
            if "".join(words(text, env)).partition(":")[0] not in ("root", "0"):
                raise ValueError("commands can run only as root. Remove the line")
        elif not (it.name in _NO_MATTER or (it.name == "ENTRYPOINT" and text == "[]")):
            raise ValueError("batchrun does not carry that out. Remove the line")

    def _begin(self, it: _Instruction, said: list[str], flags: dict[str, str]) -> None:
        if len(said) not in (1, 3) or (said[1:] and said[1].upper() != "AS"):
            raise ValueError("write it as FROM IMAGE, or FROM IMAGE AS NAME")
        if not flags.get("platform", here := str(formats.this_platform())).startswith(here):
            raise ValueError(f"it is for {flags['platform'][:40]}, and this machine is {here}")
        before = self._stage_of(it, said[0])
        self.stage = replace(before, env=dict(before.env), arguments={})
        self._stages |= dict.fromkeys((str(self._count), *map(str.lower, said[2:])), self.stage)
        self._count += 1

    def _stage_of(self, it: _Instruction, name: str) -> _Stage:
        if name.lower() in self._stages or name == "scratch":
            return self._stages.get(name.lower()) or _Stage(None, {"PATH": SYSTEM_PATH})
        pinned, config = self._pin(name)
        defaults, key = config.config or formats.Defaults(), pinned.rpartition("@")[2]
        self.steps[key] = Step(key=key, line=it.line, text=f"{it.name} {it.text}", image=pinned)
        env = dict(entry.split("=", 1) for entry in defaults.env or () if "=" in entry)
        return _Stage(key, {"PATH": SYSTEM_PATH} | env, defaults.working_dir or "/")

    def _copy(
        self, it: _Instruction, text: str, flags: dict[str, str], stage: _Stage, env: dict[str, str]
    ) -> None:
        if unknown := flags.keys() - {"from", "chown", "chmod", "link"}:
            raise ValueError(f"batchrun does not carry out --{min(unknown)}")
        listed = _as_list(text)
        said = ["".join(words(w, env, False)) for w in listed] if listed else words(text, env)
        if len(said) < 2:
            raise ValueError("it takes sources, and then where they go")
        sources = tuple(each for each in said[:-1] if not (it.documents and each.startswith("<<")))
        if any(re.match(r"\w+://|git@", each) for each in sources):
            raise ValueError("it takes only local files. Download it with RUN")
        is_folder = len(said) > 2 or said[-1].endswith(("/", "/.")) or said[-1] == "."
        step = Step(
            to=_within(stage.workdir, said[-1]) + "/" * is_folder,
            sources=sources,
            inline={
                name: body
                if is_literal
                else re.sub(rf"\\[$\\]|{_VARIABLE}", partial(_filled, env), body)
                for name, body, is_literal in it.documents
            },
            mode=int(flags["chmod"], 8) if "chmod" in flags else None,
            unpacks=it.name == "ADD",
        )
        if "from" in flags:
            if not (last := self._stage_of(it, flags["from"]).last):
                raise ValueError("that stage is empty")
            return self._add(it, stage, replace(step, source_step=last))
        content = digest_of(self._context.entries(sources), self._max_bytes)
        return self._add(it, stage, replace(step, content=content))

    def _add(self, it: _Instruction, stage: _Stage, step: Step) -> None:
        """Its key has nothing of where it is written, so that Dockerfiles share their steps."""
        if stage.depth == MAX_LAYERS:
            raise ValueError(f"a stage may have {MAX_LAYERS} steps. Join some")
        step = replace(step, parent=stage.last)
        key = formats.digest_of(jsontext.encode(step, jsontext.SORTED))
        text = jsontext.shorten(f"{it.name} {it.text}", 200)
        self.steps[key] = replace(step, key=key, line=it.line, text=text)
        stage.last, stage.depth = key, stage.depth + 1


def _filled(env: Mapping[str, str], found: re.Match[str]) -> str:
    return found[0][1] if found[0].startswith("\\") else _value(found, env)


def _within(folder: str, path: str) -> str:
    if "\0" in path:
        raise ValueError("a path holds a NUL")
    return "/" + posixpath.normpath(posixpath.join("/", folder, path)).lstrip("/")


def _running(it: _Instruction, text: str, stage: _Stage) -> Step:
    if argv := _as_list(text):
        return Step(argv=tuple(argv))
    if it.documents and _HEREDOC.fullmatch(text):
        script = it.documents[0][1]
        if script.startswith("#!"):
            return Step(
                argv=(*shlex.split(script[2:].partition("\n")[0]), "/dev/stdin"), stdin=script
            )
        return Step(argv=(*stage.shell, script))
    documents = "".join(f"\n{body}{name}" for name, body, _ in it.documents)
    return Step(argv=(*stage.shell, text + documents))
