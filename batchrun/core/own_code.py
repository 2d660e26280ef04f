"""The user's own functions, tools and scorers alike: loading them, and calling them."""

import ast
import contextlib
import importlib.util
import inspect
import marshal
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from batchrun.core.errors import UsageError
from batchrun.core.threads import run_abandonable

MODULE_PREFIX = "batchrun_tools_"
_FILE = "_batchrun_file"


def load(path: Path, kind: str) -> list[Callable[..., Any]]:
    """The functions of a file that have @batchrun.KIND above them."""
    spec = importlib.util.spec_from_file_location(MODULE_PREFIX + path.stem, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"--{kind}s-from takes a .py file, not {path}.")
    # As for a script: dataclasses look their module up, and the file may import its neighbours.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        # Not from cached bytecode, which misses an edit made within the same second.
        exec(compile(path.read_bytes(), spec.origin or path, "exec"), vars(module))
    except (Exception, SystemExit) as exc:
        raise UsageError(f"Cannot load {path}: {type(exc).__name__}: {exc}. Correct it.") from exc
    mark = f"_batchrun_{kind}"
    marked = [item for item in vars(module).values() if getattr(item, mark, None) is True]
    if not marked:
        raise UsageError(f"{path} has no {kind}s. Put @batchrun.{kind} above each function.")
    for function in marked:  # also one that the file has imported
        function.__dict__[_FILE] = path
    return marked


async def call(function: Callable[..., Any], /, *arguments: object, **named: object) -> Any:
    """Call a function, sync or async, in a way that can be cancelled."""
    bound = partial(function, *arguments, **named)
    if inspect.iscoroutinefunction(function):
        return await bound()
    value = await run_abandonable(bound)
    return await value if inspect.isawaitable(value) else value


def code_of(function: Callable[..., Any]) -> bytes:
    try:
        return inspect.getsource(function).encode()
    except (OSError, TypeError):  # typed at a prompt, or an object
        return marshal.dumps(getattr(function, "__code__", None))


def made_of(function: Callable[..., Any]) -> bytes:
    """What decides how a function behaves, as far as that can be seen.

    For one that `load` gave, that is its file. Any other may share a file with the program that
    starts the run, so only the values, functions and local modules that it uses count.
    """
    if path := getattr(function, _FILE, None):
        return _text_of(path)
    values: list[object] = []
    if isinstance(function, partial):
        values, function = [*function.args, *function.keywords.values()], function.func
    values += getattr(function, "__defaults__", None) or ()
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            values.append(cell.cell_contents)
    plain = [value for value in values if isinstance(value, str | int | float)]
    return code_of(function) + repr(plain).encode() + b"".join(_globals_of(function, {function}))


def _globals_of(function: Callable[..., Any], seen: set[object]) -> Iterator[bytes]:
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        for name in code.co_names:
            value = function.__globals__.get(name)
            # A list or dict may be a log or a cache, unless it is named like a constant.
            if isinstance(value, str | int | float | tuple) or (
                isinstance(value, dict | list) and name.isupper()
            ):
                yield repr(value).encode()
            elif inspect.isfunction(value) and value.__globals__ is function.__globals__:
                if value not in seen:
                    seen.add(value)
                    yield from (code_of(value), *_globals_of(value, seen))
            elif callable(value) or inspect.ismodule(value):
                module = inspect.getmodule(value)
                if module and vars(module) is not function.__globals__ and _is_local(module):
                    yield _text_of(Path(module.__file__ or ""))


def _is_local(module: ModuleType) -> bool:
    path = getattr(module, "__file__", None) or sys.prefix
    is_installed = path.startswith((sys.prefix, sys.base_prefix)) or "-packages" in path
    return not is_installed and module.__name__.partition(".")[0] != "batchrun"


def _text_of(script: Path) -> bytes:
    with contextlib.suppress(OSError):
        return b"".join(map(Path.read_bytes, with_local_imports(script)))
    return b""


def with_local_imports(script: Path) -> list[Path]:
    """*script*, and the modules beside it that it imports, directly or not."""
    found = [script]
    for path in found:
        try:
            nodes = list(ast.walk(ast.parse(path.read_bytes()))) if path.suffix == ".py" else []
        except (SyntaxError, ValueError, RecursionError):
            continue
        for node in nodes:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, start = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = path.parent.joinpath(*[".."] * (level - 1)) if level else script.parent
                for part in filter(None, f"{start}.{alias.name}".split(".")):
                    place = Path(os.path.normpath(place / part))
                    files = place.with_name(f"{part}.py"), place / "__init__.py"
                    found += [each for each in files if each.is_file() and each not in found]
    return found
