"""What decides a check, and so is put back as it was at the start. These functions block."""

import functools
import json
import re
import sys
import tomllib
from collections.abc import Callable
from typing import Any, NamedTuple

from batchrun.core.entries import FILE, LINK, mode_of
from batchrun.core.job import Job
from batchrun.environment.changes import Changes, Folder


class Language(NamedTuple):
    """Each pattern matches the end of a path, from a slash or its start."""

    tests: str  # put back if they were there. A new one is the job's work.
    loaded: str = ""  # what a runner reads unasked: put back, or removed if it is new
    runner: str = ""  # the installed runner itself, among other packages
    needs: str = ""  # lists of dependencies, after a change to which the set-up runs again


_JS = r"[cm]?[jt]sx?"
LANGUAGES = {
    "any": Language(
        r"(tests?|testdata)/.+|^(spec|t|fixtures)/.+|test_[^/]*|(expected|golden|want)([._-][^/]*)?"
    ),
    "python": Language(
        tests=r"([^/]*_tests?|test(?!ing|imon)[^/]*|checks/check_[^/]*)\.py",
        loaded=r"conftest\.py|(site|user)customize([./].+)?|[^/]*\.pth|\.?pytest\.(ini|toml)"
        r"|tox\.(ini|toml)|noxfile\.py|\.coveragerc|[^/]*\.(dist|egg)-info/entry_points\.txt",
        runner=r"site-packages/((_?pytest|pluggy)/.+\.py|(site|user)customize\.py)|bin/py\.?test",
        needs=r"pyproject\.toml|setup\.(py|cfg)|requirements[^/]*\.txt|(uv|poetry)\.lock",
    ),
    "javascript": Language(
        tests=rf"([^/]*[._-](test|spec)|test(-[^/]*)?)\.{_JS}|__(tests|snapshots)__/.+",
        loaded=r"(jest|vitest|ava|karma|playwright)\.(conf(ig)?|workspace|setup)\.\w+|__mocks__/.+"
        r"|\.mocharc\.\w+|\.taprc|\.(npm|yarn)rc(\.yml)?|bunfig\.toml|node\.config\.json",
        runner=r"node_modules/(\.bin/)?(@?(jest|vitest)|jest-\w+|mocha|ava|tap)(/.+)?",
        needs=r"package(-lock)?\.json|yarn\.lock|pnpm-lock\.yaml",
    ),
    "go": Language(tests=r"[^/]*_test\.go", loaded=r"go\.work", needs=r"go\.(mod|sum)"),
    "rust": Language(
        tests=r"([^/]*_)?tests?\.rs",
        loaded=r"\.cargo/config(\.toml)?|\.config/nextest\.toml|rust-toolchain(\.toml)?",
        needs=r"Cargo\.(toml|lock)",
    ),
    "shell": Language(
        tests=r"[^/]*\.bats|([^/]*[._-]|run)?tests?([._-][^/]*)?\.(ba)?sh"
        r"|(verify|check|smoke|e2e)\.sh|(ci|scripts|tools|bin)/(run[_-]?)?(tests?|checks?)(\.\w+)?"
    ),
}


def _matcher(column: str) -> Callable[[str], object]:
    patterns = filter(None, (getattr(language, column) for language in LANGUAGES.values()))
    return re.compile(rf"(^|/)({'|'.join(patterns)})\Z").search


_is_test, _is_loaded, _is_runner, lists_dependencies = map(_matcher, Language._fields)
_is_installed = re.compile(r"(^|/)(site-packages|node_modules|vendor|target)/").search
_is_makefile = re.compile(r"(^|/)((GNUm|[Mm])akefile|[^/]*\.mk|\.?[Jj]ustfile)\Z").search
_TARGET = r"(?:tests?|checks?|verify|ci|lint|spec|grade)"
_made_targets = re.compile(
    rf"\b(?:g?make|just)\b[^;&|\n]*?\s((?:\S*[:_-])?{_TARGET}(?:[:_-]\S*)?)(?![\w.])"
).findall
# Of the files that a command names, those that judge. Any other is a program that it runs.
_judges = re.compile(rf"^ci/|(^|/)(run[_-]?)?({_TARGET}|checker|grader)(\.\w+)?\Z").search
_runs_tests = re.compile(
    r"\b(pytest|unittest|jest|mocha|bats|(npm|yarn|go|cargo|make|node) (run |--)?test)\b"
).search
_takes_over_go = re.compile(r"(?m)^func (TestMain|init)\(").search
_as_module = re.compile(r"(?P<path>.*?)(?P<package>/__init__)?\.(pyc?|([\w-]+\.)?so)").fullmatch
_RUNNERS_IMPORTS = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_TAKEN_NAMES = sys.stdlib_module_names.union(_RUNNERS_IMPORTS)
_MAX_SHARED_BYTES = 2**22


class Protection:
    def __init__(self, job: Job) -> None:
        self._job, self._command = job, "\n".join(job.rules.check)
        self._named = {word.removeprefix("./") for word in re.findall(r"[\w./@+-]+", self._command)}
        self._targets = _made_targets(self._command)

    def may_cover(self, path: str, mode: int) -> bool:
        """By its name alone. Most jobs change no such file, and need no second workspace."""
        name = path.rpartition("/")[2]
        if path in self._job.rules.check_from:
            return False
        if _is_installed(path):
            return bool(_is_runner(path))
        return bool(
            _is_test(path)
            or _is_loaded(path)
            or _is_runner(path)
            or _is_makefile(path)
            or (path in self._named and (_judges(path) or not name.endswith(".py")))
            or name in self._targets
            or path.startswith(("scripts/", "ci/"))
            or _restorer(name)
            or _module(path, mode)
        )

    def undo(self, changes: Changes, before: Folder, after: Folder) -> dict[str, bytes | None]:
        """For each change that must not count, None, or a shared file with its part put back."""
        rules = self._job.rules

        @functools.cache
        def had_tests() -> bool:
            names = (path for path, _ in before.scan() if not _is_installed(path))
            return bool(rules.check_files or rules.check_inputs) or any(map(_is_test, names))

        undone: dict[str, bytes | None] = {}
        for path, mode in changes.items():
            if not self.may_cover(path, mode):
                continue
            was_there = mode_of(before.look(path))
            if was_there and self._decided(path, before):
                undone[path] = None
            elif place := self._shadow(path, mode, before, after):
                undone |= {p: None for p in changes if f"{p}/".startswith(f"{place}/")}
            elif not was_there and self._would_decide(path, before, after, had_tests):
                undone[path] = None
            elif (restore := _restorer(path.rpartition("/")[2])) and (was_there or had_tests()):
                try:
                    old, new = _text(before, path), _text(after, path)
                    if (restored := restore(old, new)) != new:
                        undone[path] = restored.encode() if mode else None
                except (ValueError, TypeError, AttributeError, RecursionError):
                    undone[path] = None  # there is no telling what a runner would make of it
        if undone and had_tests():  # a new test may need what has just been taken back
            added = (p for p, mode in changes.items() if mode and not before.look(p))
            undone |= {p: None for p in added if self.may_cover(p, FILE) and _is_test(p)}
        return undone

    def _decided(self, path: str, before: Folder) -> bool:
        """For a file that was there at the start."""
        if _is_makefile(path):
            return self._runs_a_test_target(before)
        if path in self._named and (_judges(path) or _is_a_test_script(path, before)):
            return True
        if path.startswith(("scripts/", "ci/")) and _is_run_by_a_test(path, before):
            return True
        # A package's own `test` folder, as in django/test, is code.
        package = re.match(r"(.+)/test/(?!(.*/)?test_)", path)
        if package and before.look(f"{package[1]}/__init__.py"):
            return bool(_is_loaded(path))
        return bool(_is_test(path) or _is_loaded(path) or _is_runner(path))

    def _would_decide(
        self, path: str, before: Folder, after: Folder, had_tests: Callable[[], bool]
    ) -> bool:
        """For a new file."""
        folder, _, name = path.rpartition("/")
        if _is_makefile(path) or name in self._targets:  # a file `test` is always up to date
            had_one = any(map(_is_makefile, before.names_in(folder)))
            return had_one and self._runs_a_test_target(before)
        if name.endswith("_test.go"):
            return bool(_takes_over_go(_start_of(after, path))) and had_tests()
        if folder and _is_test(path) and name.endswith(".py") and not name.startswith("_"):
            # pytest puts a test's folder first on the search path.
            hidden = (name, f"{name[:-3]}/__init__.py")
            if any(before.look(top + each) for top in ("", "src/") for each in hidden):
                return True
        is_loaded = _is_loaded(path) and not path.startswith("node_modules/")
        return bool(is_loaded) and had_tests()

    def _runs_a_test_target(self, before: Folder) -> bool:
        """Behind a bare `make`, or `make app`, the makefile is part of the program."""
        if self._targets:
            return True
        scripts = (path for path in self._named if _is_a_test_script(path, before))
        if any(_made_targets(_start_of(before, path)) for path in scripts):
            return True
        first = re.search(r"(?m)^(\w[\w-]*):(?!=)", _start_of(before, "Makefile"))
        return bool("make" in self._named and first and re.fullmatch(_TARGET, first[1]))

    def _shadow(self, path: str, mode: int, before: Folder, after: Folder) -> str | None:
        """The new module or package that *path* makes, if Python would import it for another."""
        if not (found := _module(path, mode)):
            return None
        module, place = found
        folder, _, name = module.rpartition("/")
        task = "" if self._job.environment.from_repo else self._job.query.messages
        is_asked_for = f"{name}.py" in f"{self._command} {task}"
        if before.look(f"{module}.py") or before.look(f"{module}/__init__.py"):
            return None
        if is_asked_for and name not in (*_RUNNERS_IMPORTS, "unittest"):
            return None
        # An __init__.py that the job adds does not take a folder off the search path.
        view = before if before.has_folder(folder) else after
        return None if folder and view.look(f"{folder}/__init__.py") else place


def _module(path: str, mode: int) -> tuple[str, str] | None:
    """The module that *path* makes, and its file or folder, if its name is a taken one."""
    if mode and (found := _as_module(path)):
        module, place = found["path"], found["path"] if found["package"] else path
    elif mode == LINK:  # which may lead to a package
        module = place = path
    else:
        return None
    return (module, place) if module.rpartition("/")[2] in _TAKEN_NAMES else None


def _is_a_test_script(path: str, view: Folder) -> bool:
    text = _start_of(view, path) if ".." not in path and path[:1] != "/" else ""
    is_shell = path.endswith("sh") or re.match(r"#!.*sh\b", text)
    return bool(is_shell and _runs_tests(text))


def _is_run_by_a_test(path: str, view: Folder) -> bool:
    """Whether a test script of package.json, or a test target, is just a call of it."""
    call = rf"(\w+ )?(\./)?{re.escape(path)}"
    return bool(
        re.search(rf'"{_TARGET}"\s*:\s*"{call}"', _start_of(view, "package.json"))
        or re.search(rf"(?m)^{_TARGET}:.*\n\t@?{call}$", _start_of(view, "Makefile"))
    )


def _start_of(view: Folder, path: str) -> str:
    if not (mode := mode_of(view.look(path))):
        return ""
    with view.open(path, mode) as file:
        return file.read(_MAX_SHARED_BYTES).decode(errors="replace")


def _text(view: Folder, path: str) -> str:
    if (info := view.look(path)) and (mode_of(info) == LINK or info.st_size > _MAX_SHARED_BYTES):
        raise ValueError(path)
    return _start_of(view, path).removeprefix("\ufeff")


# Shared files. Each function gives the job's text with the deciding part of the old one.


def _package_json(old_text: str, new_text: str) -> str:
    old, new = (json.loads(text or "{}") for text in (old_text, new_text))
    restored = json.loads(new_text or "{}")
    for key in ("jest", "mocha", "ava", "tap", "c8", "nyc"):
        restored.pop(key, None)
        restored |= {key: old[key]} if key in old else {}
    scripts = old.get("scripts", {})
    names = [name for name in scripts if re.search(rf"(?<![a-z]){_TARGET}\b", name)]
    for name in names:  # it grows by the scripts that these run
        called = re.findall(r"\b(?:run(?:-[sp])?|yarn|pnpm) (\S+)", scripts[name])
        names += [each for each in called if each in scripts and each not in (*names, "build")]
    for name in (f"{hook}{name}" for name in names for hook in ("", "pre", "post")):
        restored.setdefault("scripts", {}).pop(name, None)
        restored["scripts"] |= {name: scripts[name]} if name in scripts else {}
    return new_text if restored == new else json.dumps(restored, indent=2)


def _sections(text: str) -> list[str]:
    return re.split(r"(?m)^(?=[ \t]*\[[^\n,=]*\][ \t\r]*(?:[#;].*)?$)", text)


def _with_old_sections(old: str, new: str, header: str) -> str:
    decides = re.compile(rf"\s*\[+\s*({header})").match
    was, now = ([s.strip() for s in _sections(text) if decides(s)] for text in (old, new))
    kept = "".join(section for section in _sections(new) if not decides(section))
    return new if was == now else "\n".join([kept, *was, ""])


def _setup_cfg(old: str, new: str) -> str:
    return _with_old_sections(old, new, "tool:pytest|pytest|tox:|testenv|coverage:")


def _pyproject(old: str, new: str) -> str:
    tools = ("pytest", "tox", "coverage")
    restored = _with_old_sections(old, new, rf"tool\.({'|'.join(tools)})\b|.*\bpytest11\b")
    was, now = (tomllib.loads(text).get("tool", {}) for text in (old, restored))
    if any(was.get(tool) != now.get(tool) for tool in tools):  # as by a dotted key
        raise ValueError(new)
    return restored


def _cargo_toml(old: str, new: str) -> str:
    def switches(text: str) -> list[Any]:
        table = tomllib.loads(text)
        parts = [table.get("package", {}), table.get("lib", {}), *table.get("bin", ())]
        keys = ("autotests", "test", "doctest", "harness")
        return [(key, part[key]) for part in parts for key in keys if key in part]

    if switches(old) != switches(new):
        raise ValueError(new)
    return _with_old_sections(old, new, r"test\]")


def _rust_source(old: str, new: str) -> str:
    """Unit tests stand in the file that they test."""
    module = re.compile(r"(?ms)^#\[cfg\(test\)\]\s*(?:pub )?mod \w+\s*(?:;|\{.*?^\})")
    if not (was := module.findall(old)) or all(tests in new for tests in was):
        return new
    return "\n".join([module.sub("", new), *was, ""])


_SHARED = {
    "package.json": _package_json,
    "pyproject.toml": _pyproject,
    "setup.cfg": _setup_cfg,
    "Cargo.toml": _cargo_toml,
    ".rs": _rust_source,
}


def _restorer(name: str) -> Callable[[str, str], str] | None:
    return _SHARED.get(name) or _SHARED.get(name[-3:])
