"""The JSON in a model's answer: all of it, or its last fenced block."""

import functools
import re
from typing import Any

from batchrun.core import jsonshape, jsontext
from batchrun.core.threads import LONG_CHARS, run_abandonable


async def read(text: str) -> Any:
    """Raises ValueError if there is none."""
    if len(text) > LONG_CHARS:
        return await run_abandonable(functools.partial(_parse, text))
    return _parse(text)


def _parse(text: str) -> Any:
    if jsonshape.has_too_many(text):
        raise ValueError(jsonshape.TOO_MANY)
    try:
        return jsontext.parse(text)
    except ValueError:
        blocks = re.split(r"^[ \t]*```", text, flags=re.MULTILINE)
        blocks = blocks if len(blocks) > 2 else text.split("```")
        if len(blocks) < 3:
            raise
        block = re.sub(r"(?i)^json", "", blocks[1:-1:2][-1])
        if jsonshape.has_too_many(block):
            raise ValueError(jsonshape.TOO_MANY) from None
        return jsontext.parse(block)
