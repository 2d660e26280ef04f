"""Names for MCP servers' tools that every vendor takes: SERVER__TOOL, in 64 plain characters.

A server's part never holds the separator, so a tool's name alone tells whose it is.
"""

import re
import zlib

SEPARATOR = "__"
_MAX_CHARS, _MAX_SERVER_CHARS = 64, 30


def prefix_of(server: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9-]+", "_", server).strip("_")
    if not plain[:1].isalpha():  # Gemini refuses a leading digit
        plain = f"mcp{plain}"
    if len(plain) > _MAX_SERVER_CHARS:
        plain = _marked(plain, server, _MAX_SERVER_CHARS)
    return plain + SEPARATOR


def names_of(server: str, tools: list[str]) -> dict[str, str]:
    """The name of each of a server's *tools*, whatever order they are listed in."""
    prefix = prefix_of(server)
    names: dict[str, str] = {}
    taken = {prefix + tool for tool in tools}
    for tool in sorted(set(tools)):
        name = prefix + re.sub(r"[^A-Za-z0-9_-]", "_", tool)
        if len(name) > _MAX_CHARS or (name != prefix + tool and name in taken):
            name = _marked(name, tool, _MAX_CHARS)
        names[tool] = name
        taken.add(name)
    return names


def _marked(name: str, original: str, most: int) -> str:
    return f"{name[: most - 9]}-{zlib.crc32(original.encode(errors='replace')):08x}"
