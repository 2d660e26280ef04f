"""Rules on the text of an answer. They cost nothing, so they are never saved for later."""

import re
import unicodedata
from collections.abc import Awaitable, Callable
from typing import Any

from batchrun.core import answer_json, final_answer, jsontext
from batchrun.core.job import Expected
from batchrun.core.result import Verdict
from batchrun.scoring.answer import Submission, read, unread, verdict
from batchrun.settings.parsers import BOOLEANS

_QUOTES = {
    **{mark: mark for mark in "\"'`*_"},
    **dict(zip("“‘„«「", "”’“»」", strict=True)),  # noqa: RUF001
}
_WRAPPED = re.compile(
    r"""\(([^()]+)\) | \[([^\[\]]+)\] | \$\$?([^$]+)\$\$? | \\\((.+)\\\) | \\\[(.+)\\\]
    | \\(?:boxed|fbox|text|textbf|mathrm)\{((?:[^{}]|\{[^{}]*\}|\{(?:[^{}]|\{[^{}]*\})*+\})++)\}""",
    re.VERBOSE | re.DOTALL,
)
_MAX_WRAPPINGS = 12
_MAX_NORMALISED_CHARS = 5000  # a long run of accents takes quadratic time


async def _contains(rule: Expected, answer: Submission) -> Verdict:
    wanted = rule.value
    passed = await answer.matcher.has_words(wanted, answer.text)
    note = None if passed else "The answer does not contain this text as whole words."
    return verdict(rule.name, passed, wanted, answer.text, note)


async def _matches(rule: Expected, answer: Submission) -> Verdict:
    pattern = rule.value
    passed = await answer.matcher.search(pattern, answer.text)
    note = None if passed else "The pattern is not found in the answer."
    return verdict(rule.name, passed, pattern, answer.text, note)


async def _equals(rule: Expected, answer: Submission) -> Verdict:
    wanted = _bare(rule.value)
    got = _unwrapped_to(wanted, answer.text)
    note = None if got is not None else "The answer is a different text."
    return verdict(rule.name, got is not None, wanted, got or _innermost(answer.text), note)


def _unwrapped_to(wanted: str, text: str) -> str | None:
    """Only the answer loses brackets: where (1, 2) is expected, [1, 2] is another text."""
    return next((form for form in _forms(text) if _folded(form) == _folded(wanted)), None)


def _innermost(text: str) -> str:
    return _forms(text)[-1]


def _forms(text: str) -> list[str]:
    """*text*, and what each pair of brackets, maths delimiters or box around all of it holds."""
    forms = [_bare(text)]
    while len(forms) < _MAX_WRAPPINGS and (found := _WRAPPED.fullmatch(forms[-1])):
        forms.append(_bare(found[found.lastindex or 0]))
    return forms


def _bare(text: str) -> str:
    """Without outer space, quotes, Markdown's stars and one final full stop, however nested."""
    text, has_lost_stop = text.strip(), False
    for _ in range(_MAX_WRAPPINGS):
        if len(text) > 2 and _QUOTES.get(text[0]) == text[-1]:
            text = text[1:-1].strip()
        elif len(text) > 1 and text[-1] in ".。!" and not has_lost_stop:
            text, has_lost_stop = text[:-1].rstrip(), True
        else:
            break
    return text


def _folded(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\u2019", "'").casefold()
    return unicodedata.normalize("NFC", text) if len(text) <= _MAX_NORMALISED_CHARS else text


async def _same_number(rule: Expected, answer: Submission) -> Verdict:
    wanted = final_answer.expected_number(rule.value)
    got = await read(final_answer.number, answer.text)
    assert wanted
    if got is None:
        return unread(rule.name, wanted.text, "The answer settles on no one plain number.")
    passed = wanted.value == got.value
    note = None if passed else "The answer settles on a different number."
    return verdict(rule.name, passed, wanted.text, got.text, note)


async def _same_choice(rule: Expected, answer: Submission) -> Verdict:
    wanted, got = rule.value, await read(final_answer.choice, answer.text)
    if got is None:
        return unread(rule.name, wanted, "The answer settles on no one option.")
    note = None if got == wanted else "The answer settles on another option."
    return verdict(rule.name, got == wanted, wanted, got, note)


async def _same_math(rule: Expected, answer: Submission) -> Verdict:
    wanted = final_answer.formula(rule.value)
    found = await answer.matcher.same_math(wanted, await read(final_answer.formula, answer.text))
    expected = final_answer.boxed(wanted) or wanted
    if found is None:
        return unread(rule.name, expected, "No formula or number was found.")
    note = None if found[0] else "The final answer is not equal to this."
    return verdict(rule.name, found[0], expected, found[1], note)


async def _has_data(rule: Expected, answer: Submission) -> Verdict:
    wanted, data = rule.value, answer.data
    expected = jsontext.as_text(wanted)
    try:
        if data is None or answer.job.rules.answer_from:
            data = await answer_json.read(answer.text)
    except ValueError:
        data = await _object_among_words(answer.text)
    if not isinstance(data, dict):
        return unread(rule.name, expected, "The answer is not a JSON object.")
    wrong = [key for key in wanted if key not in data or not _is_same(wanted[key], data[key])]
    got = jsontext.as_text({key: data.get(key) for key in wanted})
    note = f"Wrong or missing: {', '.join(wrong)}." if wrong else None
    score = (len(wanted) - len(wrong)) / len(wanted)
    return verdict(rule.name, not wrong, expected, got, note, score)


async def _object_among_words(text: str) -> Any:
    try:
        return await answer_json.read(text[text.find("{") : text.rfind("}") + 1])
    except ValueError:
        return None


def _is_same(wanted: Any, got: Any) -> bool:
    """As JSON values: true is not 1. A table's cell is text, so "3" and "[3]" stand for theirs."""
    if isinstance(wanted, str) and isinstance(got, bool):
        return BOOLEANS.get(wanted.strip().lower()) is got
    if isinstance(wanted, str) and isinstance(got, int | float | list | dict):
        try:
            wanted = jsontext.parse(wanted)
        except ValueError:
            return False
    if isinstance(wanted, str) and isinstance(got, str):
        return _unwrapped_to(_bare(wanted), got) is not None
    if isinstance(wanted, dict) and isinstance(got, dict):
        return wanted.keys() == got.keys() and all(_is_same(wanted[k], got[k]) for k in wanted)
    if isinstance(wanted, list) and isinstance(got, list):
        return len(wanted) == len(got) and all(map(_is_same, wanted, got))
    return bool(wanted == got) and isinstance(wanted, bool) == isinstance(got, bool)


RULES: dict[str, Callable[[Expected, Submission], Awaitable[Verdict]]] = {
    "expect": _contains,
    "expect_regex": _matches,
    "expect_exact": _equals,
    "expect_number": _same_number,
    "expect_choice": _same_choice,
    "expect_math": _same_math,
    "expect_data": _has_data,
}
