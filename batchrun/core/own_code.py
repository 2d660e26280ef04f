"""The user's own functions, tools and scorers alike: loading them, and calling them."""

import importlib.util
import inspect
import marshal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from batchrun.core.errors import UsageError
from batchrun.core.threads import run_abandonable

MODULE_PREFIX = "batchrun_tools_"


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
