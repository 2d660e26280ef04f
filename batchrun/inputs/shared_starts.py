"""Finding the long text that jobs begin with alike, which a vendor's prompt cache can hold."""

import bisect
import functools
from collections.abc import Callable

from batchrun.core import jsontext
from batchrun.core.attachments import prompt_at
from batchrun.core.job import Job, Query, SharedStart

_LEAST_CHARS = 2000  # below what any vendor caches
_LEAST_PIECE = 200  # that is worth splitting a message for
_MAX_GROUPS = 100_000


class SharedStarts:
    """Jobs are grouped by their first characters. A group shares what all of it begins with."""

    def __init__(self, job_at: Callable[[int], Job]) -> None:
        self._text_at = functools.lru_cache(64)(lambda at: "".join(_texts(job_at(at).query)))
        self._firsts: dict[int, int] = {}
        self.lengths: dict[int, int] = {}

    def add(self, job: Job) -> None:
        if len(text := "".join(_texts(job.query))) < _LEAST_CHARS:
            return
        if (first := self._firsts.get(key := _key(job.query, text))) is not None:
            known = self._text_at(first)[: self.lengths.get(key)]
            self.lengths[key] = len(known) if text.startswith(known) else _alike(known, text)
        elif len(self._firsts) < _MAX_GROUPS:
            self._firsts[key] = job.index

    def of(self, query: Query) -> SharedStart | None:
        texts, found, before = _texts(query), None, 0
        left = self.lengths.get(key := _key(query, "".join(texts)), 0)
        for at, text in enumerate(texts, -1):
            chars = len(text) if left >= len(text) else _at_a_break(text, left)
            # Not every protocol lets an assistant's message be marked.
            if chars and (at < 0 or query.messages[at]["role"] != "assistant"):
                found = SharedStart(key, at, chars, before + chars)
            before, left = before + len(text), left - len(text)
            if left <= 0:
                break
        return found


def _texts(query: Query) -> list[str]:
    """As far as they are plain. Attachments come before their prompt."""
    texts, end = [query.system or ""], prompt_at(query.messages) if query.attached else None
    for message in () if query.batch_line or query.agent_command else query.messages[:end]:
        if not isinstance(text := message.get("content"), str) or message.get("tool_calls"):
            break
        texts.append(text)
    return texts


def _key(query: Query, text: str) -> int:
    before = query.model, query.tools, query.think, query.schema and jsontext.encode(query.schema)
    return hash((before, text[:_LEAST_CHARS]))


def _alike(first: str, second: str) -> int:
    return bisect.bisect(range(1, len(first) + 1), False, key=lambda n: first[:n] != second[:n])


def _at_a_break(text: str, most: int) -> int:
    """A vendor may join parts with a line break, so a cut falls on one where it can."""
    ends = (text.rfind(mark, max(0, most - max(most // 10, 100)), most) + 1 for mark in "\n ")
    chars = next(filter(None, ends), most)
    return 0 if chars < _LEAST_PIECE else chars if text[chars:].strip() else len(text)
