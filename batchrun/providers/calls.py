"""Tool calls, from the loose forms in which servers send them."""

import json
import os
from typing import Any

from batchrun.core import jsontext
from batchrun.core.messages import ToolCall


def make_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """A call from the loosest form that servers send: no id, arguments as text, or none."""
    call_id, name = str(call_id or f"call_{os.urandom(6).hex()}"), str(name or "")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    try:
        parsed = jsontext.parse(arguments.strip() or "null")
    except ValueError:
        parsed = arguments
    if parsed is None or isinstance(parsed, dict):
        return ToolCall(call_id, name, parsed or {})
    return ToolCall(call_id, name, {}, unparsed=arguments)
