"""What to tell someone whose rows have no prompt. It is flags that would work, or no flags."""

import re
import shlex
from typing import Any

from batchrun.core.messages import Json

_ASKING = (
    "question", "instruction", "problem", "query", "task", "input", "goal", "premise", "sentence",
    "text", "content", "body", "review", "article", "document",
)  # fmt: skip
_ANSWERING = re.compile(
    r"answer|solution|output|response|completion|target|label|gold|reference|expect|rationale|"
    r"explanation|summary|highlights|chosen|rejected|patch|test|(^|_)id$"
)
_JINJA_WORDS = frozenset(
    ("true", "false", "none", "True", "False", "None", "self", "not", "in", "is", "if", "and", "or")
)


def no_prompt(row: Json) -> str:
    if template := _template(row):
        how = f"Add one, or treat rows as data with --template {shlex.quote(template)}"
    else:
        how = "Add one, or treat rows as data and write the prompt with --template"
    return f"the line has no prompt or messages. {how}."


def _template(row: Json) -> str | None:
    fields = {name: value for name, value in row.items() if len(name) <= 60 and name.isprintable()}
    texts = [
        name
        for name, value in fields.items()
        if isinstance(value, str) and value.strip() and not _ANSWERING.search(name.lower())
    ]
    for word in _ASKING:
        # The name itself comes before one that holds it, such as question_type.
        for name in sorted(texts, key=lambda name: (name.lower() != word, -len(fields[name]))):
            if word in re.split(r"[\W_]", name.lower()) and _is_prose(name, word, fields[name]):
                more = " {{ input }}" if word == "instruction" and "input" in fields else ""
                return f"{{{{ {_field(name)} }}}}{more}"
    for name, value in fields.items():
        if not _ANSWERING.search(name.lower()) and (path := _first_turn(name, value)):
            return f"{{{{ {path} }}}}"
    longest = max(texts, key=lambda name: len(fields[name]), default=None)
    return longest and f"{{{{ {_field(longest)} }}}}"


def _is_prose(name: str, word: str, text: str) -> bool:
    return name.lower() == word or " " in text


def _first_turn(name: str, value: Any) -> str | None:
    """The expression for the user's first words, if *value* is a conversation."""
    if not (isinstance(value, list) and value):
        return None
    if isinstance(value[0], str):
        return f"{_field(name)}[0]" if re.search("turn|prompt|question", name.lower()) else None
    for who, what in (("from", "value"), ("role", "content")):
        for turn in value:
            if isinstance(turn, dict) and turn.get(who) in ("human", "user") and what in turn:
                return f'({_field(name)} | selectattr("{who}", "eq", "{turn[who]}") | first).{what}'
    return None


def _field(name: str) -> str:
    if name.isidentifier() and name not in _JINJA_WORDS:
        return name
    return 'row["' + name.replace("\\", "\\\\").replace('"', '\\"') + '"]'
