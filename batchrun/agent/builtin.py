"""The built-in tools. Their docstrings are what the model reads."""

import functools
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, BinaryIO

import msgspec

from batchrun.core.errors import ToolError
from batchrun.core.tool import Tool
from batchrun.workspace.context import AttemptContext
from batchrun_sandbox.output import Output

MAX_EDIT_BYTES = 16 * 2**20
MAX_ENTRIES = 1000
_CHUNK_BYTES = 2**20
_RENAME_HINT = "[A folder that was here at the start can be moved only with plain `mv`.]"

FromZero = Annotated[int, msgspec.Meta(ge=0)]


def read_file(context: AttemptContext, path: str, offset: FromZero = 1, limit: FromZero = 0) -> str:
    """Read a text file.

    Args:
        path: file name, relative to the working folder
        offset: first line, from 1
        limit: number of lines, 0 for all
    """
    output = Output(context.host.settings.max_tool_output)
    first = max(offset, 1)
    with context.workspace.open(path) as file:
        if b"\0" in file.read(1024):
            raise ToolError(f"{path} is not a text file.")
        file.seek(0)
        for _ in _lines(file, first - 1):
            pass
        for chunk in _lines(file, limit) if limit else iter(lambda: file.read(_CHUNK_BYTES), b""):
            output.add(chunk)
    if first > 1 and not output.text():
        raise ToolError(f"{path} ends before line {first}.")
    return output.text()


def _lines(file: BinaryIO, count: int) -> Iterator[bytes]:
    """The next *count* lines, in large chunks: a file may hold a billion of them."""
    while count and (chunk := file.read(_CHUNK_BYTES)):
        if (found := chunk.count(b"\n")) >= count:
            surplus = len(chunk.split(b"\n", count)[-1])
            file.seek(-surplus, os.SEEK_CUR)
            chunk, found = chunk[: len(chunk) - surplus], count
        count -= found
        yield chunk


def write_file(context: AttemptContext, path: str, content: str) -> str:
    """Create or replace a text file.

    Args:
        path: file name, relative to the working folder
        content: the whole text
    """
    data = content.encode()
    context.workspace.write(path, [data])
    return f"Wrote {len(data)} bytes to {path}."


def edit_file(context: AttemptContext, path: str, old: str, new: str) -> str:
    """Replace one passage of a file.

    Args:
        path: file name, relative to the working folder
        old: exact text, which must occur once
        new: what to put in its place
    """
    with context.workspace.open(path) as file:
        content = file.read(MAX_EDIT_BYTES + 1)
    if len(content) > MAX_EDIT_BYTES:
        raise ToolError(f"{path} is over 16 MiB, too large to edit.")
    if not old or (found := content.count(old.encode())) == 0:
        raise ToolError(f"The old text is not in {path}. Read the file, and copy it exactly.")
    if found > 1:
        raise ToolError(f"The old text occurs {found} times in {path}. Include more around it.")
    context.workspace.write(path, [content.replace(old.encode(), new.encode())])
    return f"Edited {path}."


def list_files(context: AttemptContext, path: str = ".") -> str:
    """List the files in a folder.

    Args:
        path: folder, relative to the working folder
    """
    names = context.workspace.entries(path, MAX_ENTRIES + 1)
    if len(names) > MAX_ENTRIES:
        names[-1] = f"[more than {MAX_ENTRIES} entries; the rest are not shown]"
    return clip("\n".join(names), context) or "The folder is empty."


async def bash(context: AttemptContext, command: str) -> str:
    """Run a shell command in the working folder.

    Files and background processes last from call to call; `cd` and variables do not.

    Args:
        command: the bash command
    """
    timeout_s = context.job.limits.tool_timeout
    done = await context.host.commands.run(context.workspace, command, timeout_s, context.clock)
    ending = f"exit code {done.exit_code}"
    if done.stopped:
        is_timeout = done.stopped == "timeout"
        ending = f"timed out after {timeout_s:g} s" if is_timeout else f"killed: {done.stopped}"
    output = done.output.removesuffix("\n")
    if context.workspace.overlay and "cross-device link" in output.lower():
        output += f"\n{_RENAME_HINT}"
    return f"{output}\n[{ending}]" if output else f"[{ending}]"


async def get_current_time() -> str:
    """Give the current date and time."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ (%A, UTC)")


def clip(text: str, context: AttemptContext) -> str:
    output = Output(context.host.settings.max_tool_output)
    output.add(text.encode(errors="replace"))
    return output.text()


_FUNCTIONS = (read_file, write_file, edit_file, list_files, bash, get_current_time)


@functools.cache
def builtin_tool(name: str) -> Tool:
    return Tool(next(f for f in _FUNCTIONS if f.__name__ == name), context="context")
