"""What rules are given: an answer, or the part of it that `answer_from` picks."""

import itertools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from batchrun.core import final_answer, jsontext
from batchrun.core.job import Job
from batchrun.core.matcher import Matcher
from batchrun.core.messages import Json, text_of
from batchrun.core.result import Verdict
from batchrun.core.threads import LONG_CHARS, run_abandonable
from batchrun.scoring.code import solution

T = TypeVar("T")

MAX_SHOWN_CHARS = 2000


class Submission(msgspec.Struct, gc=False):
    job: Job
    output: str
    data: Any
    text: str  # what was picked
    matcher: Matcher
    earlier: tuple[str, ...] = ()  # the answer before each follow-up

    @property
    def prompt(self) -> str:
        """The message that this answers."""
        return next((turn["content"] for turn in self.turns[::-1] if turn["role"] == "user"), "")

    @property
    def turns(self) -> list[Json]:
        """What user and model said before this answer, as text."""
        job = self.job
        turns = [
            {"role": turn["role"], "content": text_of(turn.get("content"))}
            for turn in job.query.messages
            if turn["role"] in ("user", "assistant")
        ]
        for answer, follow_up in itertools.zip_longest(self.earlier, job.query.follow_ups):
            turns += [{"role": "assistant", "content": answer}] if answer else []
            turns.append({"role": "user", "content": follow_up})
        return turns

    def as_row(self) -> Json:
        """For scorers. The row's own columns come first, as they do in a template."""
        ours: Json = {"id": self.job.id, "prompt": self.prompt, "answer": self.text}
        ours |= {"output": self.output, "data": self.data}
        ours |= {"conversation": self.turns} if self.job.query.follow_ups else {}
        return ours | self.job.metadata | {"metadata": self.job.metadata}


# The seam. A rule that cannot decide raises JobFailed.
Rule = Callable[[Submission], Awaitable[Verdict]]


def verdict(
    name: str,
    passed: bool,
    expected: str | None = None,
    got: str | None = None,
    note: str | None = None,
    score: float | None = None,
) -> Verdict:
    score = float(passed) if score is None else score
    return Verdict(name, passed, score, shown(expected), shown(got), shown(note))


def shown(text: str | None) -> str | None:
    """Both ends of a long text, since a conclusion comes last."""
    if text is None or len(text) <= MAX_SHOWN_CHARS:
        return text
    half = MAX_SHOWN_CHARS // 2
    return f"{text[: half - 1]}…{text[-half:]}"


def nothing_picked(job: Job, name: str) -> Verdict:
    how = jsontext.shorten(job.rules.answer_from or "")
    rule = next((rule for rule in job.rules.all if rule.name == name), None)
    wanted, note = rule and rule.value, f"The answer has nothing for answer_from {how} to pick."
    if rule and rule.field == "judge_score":
        return Verdict(name, None, 0.0, shown(rule.value.partition("=")[2]), "1", note)
    expected = jsontext.as_text(wanted) if isinstance(wanted, dict) else wanted
    expected = expected if isinstance(expected, str) else None
    return unread(name, expected, note)


def unread(name: str, expected: str | None, note: str) -> Verdict:
    return Verdict(name, False, 0.0, shown(expected), None, note, unread=True)


async def read(reader: Callable[[str], T], text: str) -> T:
    return await run_abandonable(lambda: reader(text)) if len(text) > LONG_CHARS else reader(text)


async def pick(
    job: Job, output: str, data: Any, matcher: Matcher, earlier: tuple[str, ...]
) -> Submission | None:
    how, text = job.rules.answer_from, None
    if how is None:
        text = output
    elif how.startswith("re:"):
        text = await matcher.last_match(how[3:], output)
    else:
        text = await read(_PARTS[how], output)
    return None if text is None else Submission(job, output, data, text, matcher, earlier)


def _last_line(output: str) -> str | None:
    text = output.rstrip().removesuffix("```").rstrip()
    return text[text.rfind("\n") + 1 :].strip() or None


_PARTS: dict[str, Callable[[str], str | None]] = {
    "code": solution,
    "boxed": final_answer.boxed,
    "last_line": _last_line,
}
