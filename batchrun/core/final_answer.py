"""What an answer settles on: its final number, its choice, or its formula.

A model states its result ("Answer:", "the answer is", a box), and may then remark on it or change
its mind. So the last statement that holds a result wins, and only without one is the rest read.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from batchrun.core import numbers
from batchrun.core.numbers import Number

_MAX_STATEMENTS = 50  # counted from the end, which bounds the work
_MAX_STATEMENT_CHARS = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z]) ?")
_BRACE = re.compile(r"\\.|[{}]")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s?\{([^{}]*)\}")
_STATED = re.compile(
    r"""
    \\(?:boxed|fbox)(?![a-z])\ ?
    | (?<!\#)\#{4}\ *(?=[-+$€£\\]{0,3}\.?\d[^\s]{0,40}(?<![.):])(?:\ \w{1,20})?\.?\ *$)
    | <answer>
    | (?<![a-z])(?<!if\ the\ )(?<!if\ our\ )(?<!whether\ the\ )(?<!wrong\ )(?<!incorrect\ )
      (?:answer(?:\ choice)?|(?:correct|right|best|final|my)\ (?:option|choice))
      (?:
          [*_"'} ]{0,4}(?:[:=\uff1a]|-\ )
        | (?:\ (?:to|for)\ (?:the|this|your)\ \w{1,20})?,?[*_]{0,2}
          \ (?:\w{1,20}ly\ |here\ |therefore,?\ )?(?:is|(?:would|should|must|will)\ be)\b
          (?!\ (?:(?:in)?correct|wrong|right|consistent|reasonable|valid))
          [*_ ]{0,3}:?
      )
    | ^[\#*_ ]{0,8}(?:final\ )?answer[*_ ]{0,3}$
    | 答案\ ?[是为為:\uff1a]{1,2} | 故选
    | \b(?:wait|actually|on\ reflection|sorry)\b(?:(?!answer)[^\d\n]){0,60}?
      (?:\b(?:it\ should\ be|it's|it\ is|I\ meant)\b|\ (?=(?-i:[A-Z])\ is\ (?:correct|right)))
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_LINE_WITH_CONTENT = re.compile(r"^.*?[^\W_].*$", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bapprox\.)[*_]{0,2}\s+(?=[^\sa-z])|。|</answer>")
_PARAGRAPH_END = re.compile(r"\n\s*\n|(?<=[.\n])\s?[*_]*\w+[*_]*:|</answer>")  # or a new label
_SUPPOSING = re.compile(r"\n\n[*_(]*If [^.\n]*, (?:then )?the (?:\w+ )?\Z")  # as an afterthought
_NUMBERED = re.compile(r"\s*1[.)] \S")
_AFTERWORD = re.compile(
    r"\n\n[*_(]*(?:Let me know|Would you like|Feel free|(?:Note|Explanation|Confidence)[*_]*:).*\Z"
)
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*|__([^_\n]{1,200})__")
_REMARK = re.compile(r"(?<=[^\s\\]) \([^()]*\)")


class _Statement(NamedTuple):
    text: str  # a box's content, or the first sentence
    is_boxed: bool
    paragraph: str = ""  # unless it only leads into the working, as "Here is my answer:" does


def _statements(answer: str) -> Iterator[_Statement]:
    """From the last to the first."""
    end = len(answer)
    marks = list(_STATED.finditer(answer))[: -_MAX_STATEMENTS - 1 : -1]
    sure = [m for m in marks if not _SUPPOSING.search(answer[max(0, m.start() - 200) : m.start()])]
    for mark in sure or marks:
        if mark[0].startswith("\\"):
            if inside := _in_box(answer[mark.end() : end]):
                yield _Statement(inside, True)
            end = mark.start()
            continue
        rest = answer[mark.end() : mark.end() + _MAX_STATEMENT_CHARS]
        if (line := _LINE_WITH_CONTENT.search(rest)) and not (
            line.start() and _NUMBERED.match(line[0])
        ):
            is_final = answer[max(0, mark.start() - 6) : mark.start()].lower() == "final "
            is_lead = line.start() and mark[0].startswith("answer:") and not is_final
            paragraph = "" if is_lead else _PARAGRAPH_END.split(rest[line.start() :])[0]
            yield _Statement(_SENTENCE_END.split(line[0])[0].strip(), False, paragraph)


def boxed(answer: str) -> str | None:
    """What the last box holds. An empty one only repeats the instruction."""
    end = len(answer)
    for box in reversed(list(_BOX.finditer(answer))):
        if inside := _in_box(answer[box.end() : end]):
            return wrapped[1].strip() if (wrapped := _LATEX_TEXT.fullmatch(inside)) else inside
        end = box.start()
    return None


def _in_box(rest: str) -> str:
    if not rest.startswith("{"):
        return re.split(r"[$\s]", rest, maxsplit=1)[0]
    depth = 0
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[1 : brace.start()].strip()
    return ""


def _closing_sentence(answer: str) -> str:
    line = answer.rstrip()[-_MAX_STATEMENT_CHARS:].rpartition("\n")[2]
    return _SENTENCE_END.split(line.rstrip("。"))[-1]


def _bold(text: str) -> list[str]:
    return [stars or lines for stars, lines in _BOLD.findall(text)]


_BEFORE_A_NUMBER = re.compile(
    r"(?:[\W_]|\\[a-z]+|about|around|still|just|indeed|equal to|[a-z]+ly|USD|[a-z] ?=)*+",
    re.IGNORECASE,
)
_OPERATOR = re.compile(r"[^\d=]{0,20}?(?:[-+*/×÷^]|\bx\b|\\times|\\cdot|\\div)[^\d=]{0,5}\d")  # noqa: RUF001
_ALTERNATIVE = re.compile(r"[*_$ ]*,? or (?:maybe |perhaps |possibly )?[*_$]*(?=-?\d)")
_FORMULA = re.compile(r"\\(?:sqrt|pi|infty|pm|log|ln|sin|cos|tan)(?![a-z])|[+<>√π]|\d!|\^\{?[a-z]")
_TUPLE = re.compile(r"[(\[{]\s?-?[\d.]+,\s?-?[\d.]+[)\]]")
_WORD = re.compile(r"(?<![\\a-z])[a-z]{3}", re.IGNORECASE)


def number(answer: str) -> Number | None:
    """The final number. There is none if the answer settles on a formula, or on several."""
    if len(answer) < _MAX_STATEMENT_CHARS and answer.isdecimal():
        return numbers.last(answer)
    for text, is_boxed, paragraph in _statements(answer):
        text = re.sub(r"^not\b.{1,20}\bbut\b", "", text)
        found = numbers.every(text)
        if is_boxed and (found or _FORMULA.search(text)):
            return _alone(text)
        if found and _BEFORE_A_NUMBER.fullmatch(text[: found[0].start]):
            return _leading_number(text)
        if found and re.match(r"not [*$]*-?\d[^a-z]*$", text):
            return None
        if found and paragraph:
            return _bold_number(text) or _closing_number(_REMARK.sub("", paragraph))
    return _closing_number(answer)


def _closing_number(text: str) -> Number | None:
    end = text.rstrip()[-_MAX_STATEMENT_CHARS:]
    for shorter in dict.fromkeys((_AFTERWORD.sub("", end), end)):
        sentence = _closing_sentence(shorter)
        if bold := _bold_number(sentence):
            return bold
        if "=" not in sentence and (found := numbers.last(_REMARK.sub("", sentence))):
            return found
        if shorter != end and (found := numbers.last(shorter)):
            return found
    return numbers.last(text)


@functools.lru_cache(1)  # `score` applies each row's rules right after it has checked them
def expected_number(text: str) -> Number | None:
    """A worked solution is read like an answer. Anything shorter must be one plain number."""
    return number(text) if _WORD.search(text) or _STATED.search(text) else _alone(text)


def _alone(formula: str) -> Number | None:
    text = _LATEX_TEXT.sub(r"\1", formula[-_MAX_STATEMENT_CHARS:].rpartition("=")[2])
    found = numbers.every(text)
    if not found or (len(found) > 1 and not _WORD.search(text)) or _TUPLE.search(text):
        return None
    rest = text[: found[0].start].strip().removeprefix("+") + "0" + text[found[0].end :]
    return None if _FORMULA.search(rest) or " or " in rest else found[0].number


def _leading_number(text: str) -> Number | None:
    if _TUPLE.match(text.lstrip("*$ ")):
        return None
    text = shorter if numbers.every(shorter := _REMARK.sub("", text)) else text
    found = numbers.every(text)
    first, rest = found[0], text[found[0].end :]
    if "=" in rest and _OPERATOR.match(rest.lstrip("*_")):  # a sum that is worked out
        result = numbers.every(rest.rpartition("=")[2])
        return result[0].number if result else None
    if re.match(r"\^|√|[-\u2013]\d+\W*$|\s?\\(sqrt|pi)", rest):  # a formula, or a range
        return None
    if _ALTERNATIVE.match(rest) and "%" not in rest:
        other = found[1].number if len(found) > 1 else None
        return first.number if other and first.number and other[0] == first.number[0] else None
    return first.number


def _bold_number(sentence: str) -> Number | None:
    found = [each for text in _bold(sentence) for each in numbers.every(text)]
    return found[0].number if len(found) == 1 else None


_BOXES = re.compile(r"\}\$?(?:,|,? and|,? or) \$?\\boxed\{")
_AS_LATEX = {
    r"√\(([^()]*)\)|(?:√|(?<!\\)\bsqrt\()(\w+(?:\.\d+)?)\)?": r"\\sqrt{\1\2}",
    r"π|(?<![\\a-zA-Z])pi\b": r"\\pi ",
    "²": "^2",
    "³": "^3",
}


def formula(answer: str) -> str:
    """The part of an answer that holds its final formula, in LaTeX."""
    answer = _BOXES.sub(", ", answer)  # side by side, they are one answer
    for text, is_boxed, _ in _statements(answer):
        if is_boxed:
            text = rf"\boxed{{{text}}}"
        if re.search(r"[\d\\$π]", text):
            break
    else:
        text = _closing_sentence(_AFTERWORD.sub("", answer.rstrip()[-_MAX_STATEMENT_CHARS:]))
        text = bold[0] if len(bold := _bold(text)) == 1 else text.rpartition(" is ")[2]
        text = text if re.search(r"[\d\\π]", text) else answer
    for pattern, latex in _AS_LATEX.items():
        text = re.sub(pattern, latex, text)
    return text


_MARKUP = re.compile(r"\\[()\[\]]|\\[a-z]+\s?(?=\{)|[*_`$\"“”{}]")
_LEAD_IN = r"""(?i:[\s:,#>-]|(?:\w+ly|most|option|choice|letter|answer|therefore|thus|then|still
    |indeed|of\ course|now|not\ \(?[a-z]\)?,?\ but)\b)*+"""
# "A" before a word is an article and "I" a pronoun, but not before these.
_AFTER_A_CHOICE = r"(?:is|and|or|because|since|as|for|seems|which)\b"
_LEADING = re.compile(
    rf"""{_LEAD_IN}(?:
        [(\[]\ ?([A-Za-z])\ ?[)\]]
      | ([a-z])(?=\)|[.!]?\s*$)
      | (?![AI]\ (?!{_AFTER_A_CHOICE})[a-z\d])([A-Z])(?![A-Za-z\d'\u2019+=^/°]|[.-]\w|\ [=+])
    )""",
    re.VERBOSE,
)
_MARKED = re.compile(
    r"(?<!not )(?<!out )(?<!eliminate )"
    r"(?:(?<!\w)[(\[]([A-Z])[)\]]|(?<![^\s:])([A-Z])\)|\b(?i:option|choice) \(?([A-Z])\b)"
)
_SECOND_CHOICE = re.compile(r"\)?(?:,? (?:or|and) (?:maybe |possibly )?|, ?|/)\(?[B-HJ-Z]\b(?!')")
_PICKED = re.compile(
    r"""(?:\b(?i:choose|pick|select|go\ with|it\ is|it's|must\ be)\ (?i:option\ |choice\ )?
        \(?(?![AI]\ [a-z])([A-Z])(?![\w'])
    | (?<![\w])([A-Z])\)?\ is\ (?:the\ )?(?:correct|right|best|answer))""",
    re.VERBOSE,
)
_TICKED = re.compile(r"(?m)^\W{0,4}([A-Z])[.):] (?:Correct\b|.{0,200}[✅✓✔])")


def choice(answer: str) -> str | None:
    """The letter of the option that the answer settles on, in upper case."""
    for text, *_ in _statements(answer):
        plain = _MARKUP.sub("", text)
        if found := _LEADING.match(plain):
            return None if _SECOND_CHOICE.match(plain, found.end()) else _letter(found)
        if marked := _only(_MARKED, plain):
            return marked
    plain = _MARKUP.sub("", answer)
    if ticked := _only(_TICKED, plain):
        return ticked
    if picked := list(_PICKED.finditer(plain)):
        if len({found[2] for found in picked if found[2]}) > 2:  # it goes through the options
            return None
        return None if _SECOND_CHOICE.match(plain, picked[-1].end()) else _letter(picked[-1])
    lines = plain.strip().splitlines() or [""]
    # A list of the options settles on none of them.
    is_list = sum(bool(_as_label(line)) for line in lines[:200]) > 1
    bold = {_as_label(_MARKUP.sub("", text)) for text in _bold(answer)} - {None}
    for letter in (
        _as_label(lines[-1]) if len(lines[-1].strip("(). ")) == 1 else None,
        None if is_list else _as_label(lines[0]) or _as_label(lines[-1]),
        bold.pop() if len(bold) == 1 else None,
        None if is_list else _only(_MARKED, plain),
    ):
        if letter:
            return letter
    return None


def _as_label(line: str) -> str | None:
    """The letter that *line* is, or begins with as an option's label."""
    found = _LEADING.match(line := line.strip())
    if not found or _SECOND_CHOICE.match(line, found.end()):
        return None
    is_label = found[1] or re.match(r"\s*$|[).:!]| [-\u2013(]|,? because", line[found.end() :])
    return _letter(found) if is_label else None


def _letter(found: re.Match[str]) -> str:
    return next(filter(None, found.groups())).upper()


def _only(pattern: re.Pattern[str], text: str) -> str | None:
    letters = set(map(_letter, pattern.finditer(text)))
    return letters.pop() if len(letters) == 1 else None
