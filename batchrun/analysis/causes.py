"""Errors grouped by cause: texts that differ only in a request id or a number are one."""

import re

import msgspec

from batchrun.core.messages import Json

MAX_CAUSES = 5000
_CHARS = 500
# A status, an exit code or an errno is the cause itself, and so is kept.
_VARYING = re.compile(
    r"(?P<kept>\b(?:HTTP|exit code|status|errno) \d{1,3}\b)"
    r"|(?:(?<=request id: )|(?<=request_id: )|(?<=request id )|(?<=/tmp/))[\w-]+"
    r"|\b(?:req|resp|msg|call|toolu|chatcmpl)[_-][\w-]{6,}"
    r"|\b[0-9a-f]{8,}\b(?![.,:-]\w)"
    r"|(?<![\w-])[\w-]*\d[\w-]*(?:[.,:]\d[\w-]*)*",
    re.IGNORECASE | re.ASCII,
)
# What test runners and make print last: counts, rulers and hints, which are alike for any cause.
_is_sign_off = re.compile(
    r"[\W\d_]*$|\W*(?:\d+ (?:failed|passed|errors?|failing|passing)\b|Ran \d+ tests? in "
    r"|FAILED \(|FAIL(?:\t|$)|(?:Tests?(?: Suites| Files)?|Snapshots|Time|test result):"
    r"|Interrupted: \d|stopping after \d|exit status \d|make(?:\[\d+\])?: |npm (?:ERR!|error)"
    r"|error: test failed|note: |Node\.js v\d)"
).match
_names_a_fault = re.compile(r"(?:error|exception)\b|\b(?:assert|fail|panic)", re.IGNORECASE).search
_COLOUR = re.compile("\x1b\\[[0-9;]*m")
_LAST_LINES = 20


class Cause(msgspec.Struct):
    number: int
    reason: str | None
    example: str  # the id of the first job that had it
    words: list[str]  # between the varying parts
    parts: list[str]  # each as it is in all of the texts, or else "…"
    count: int = 0

    @property
    def text(self) -> str:
        return "".join(a + b for a, b in zip(self.words, [*self.parts, ""], strict=True))


class Causes:
    def __init__(self) -> None:
        self.found: dict[tuple[str | None, ...], Cause] = {}

    def add(self, reason: str | None, text: str, job_id: str) -> Cause:
        words, parts = _split(text)
        if (reason, *words) not in self.found and len(self.found) >= MAX_CAUSES:
            words, parts = ["(other texts)"], []
        new = Cause(len(self.found), reason, job_id, words, parts)
        cause = self.found.setdefault((reason, *words), new)
        cause.parts = [a if a == b else "…" for a, b in zip(cause.parts, parts, strict=True)]
        cause.count += 1
        return cause

    def top(self, name: str, limit: int) -> list[Json]:
        return [
            {"reason": c.reason, name: c.text, "count": c.count, "example": c.example}
            for c in sorted(self.found.values(), key=lambda cause: -cause.count)[:limit]
        ]


def telling_line(output: str) -> str:
    """The last line of a check's output that names a fault, or else that says anything."""
    last = map(str.strip, _COLOUR.sub("", output).splitlines()[: -_LAST_LINES - 1 : -1])
    lines = [line for line in last if not _is_sign_off(line)]
    return next(filter(_names_a_fault, lines), lines[0] if lines else "")


def _split(text: str) -> tuple[list[str], list[str]]:
    """The cut goes by the steady words alone, so that a longer number does not move it."""
    text = text[: 4 * _CHARS]
    words, parts, end, room = [], [], 0, _CHARS
    for match in _VARYING.finditer(text):
        if match.start() - end >= room:
            break
        if not match["kept"]:
            words.append(text[end : match.start()])
            parts.append(match[0])
            end, room = match.end(), room - len(words[-1])
    return [*words, text[end : end + room]], parts
