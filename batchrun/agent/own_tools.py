"""The user's own tools: from files, or given as functions."""

import importlib.util
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from batchrun.core.errors import UsageError
from batchrun.core.job import BUILTIN_TOOLS
from batchrun.core.tool import MARK, Function, Tool

MODULE_PREFIX = "batchrun_tools_"


def own_tools(files: Iterable[str], functions: Iterable[Function]) -> dict[str, Tool]:
    """The user's tools by name: the marked functions of *files*, and *functions*."""
    tools: dict[str, Tool] = {}
    loaded = [function for file in files for function in _load(Path(file))]
    for function in dict.fromkeys([*loaded, *functions]):
        name = getattr(function, "__name__", repr(function))
        if name in tools or name in (*BUILTIN_TOOLS, "all", "none"):
            raise UsageError(f"The tool name {name} is taken. Rename the function.")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise UsageError(f"Rename the tool {name}: servers take 64 ASCII letters or digits.")
        try:
            tools[name] = Tool(function)
        except (TypeError, NameError, RecursionError) as exc:
            raise UsageError(f"Cannot make a tool of {name}: {exc}. Use JSON-like types.") from exc
    return tools


def _load(path: Path) -> list[Function]:
    spec = importlib.util.spec_from_file_location(MODULE_PREFIX + path.stem, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"--tools-from takes a .py file, not {path}.")
    # As for a script: dataclasses look their module up, and the file may import its neighbours.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as exc:
        raise UsageError(f"Cannot load {path}: {type(exc).__name__}: {exc}. Correct it.") from exc
    marked = [item for item in vars(module).values() if getattr(item, MARK, None) is True]
    if not marked:
        raise UsageError(f"{path} has no tools. Put @batchrun.tool above each function.")
    return marked
