"""Characters that a terminal would obey, written out so that it shows them."""

import re

# Control characters but for tab and newline, and those that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_json(text: str) -> str:
    """JSON stays JSON of the same value. By itself it escapes only the first 32 of these."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
