"""The user's own scorers, as rules."""

import copy
import hashlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anyio

from batchrun.core import jsontext, own_code
from batchrun.core.errors import JobFailed, UsageError
from batchrun.core.job import field_of
from batchrun.core.result import Reason, Verdict
from batchrun.core.tool import Function
from batchrun.scoring.answer import Submission, verdict


class Scorer:
    def __init__(self, function: Function) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.digest = hashlib.sha256(own_code.made_of(function)).hexdigest()[:16]
        try:
            inspect.signature(function).bind("answer", "row")
        except (TypeError, ValueError) as exc:
            raise UsageError(f"The scorer {self.name} must take (answer, row): {exc}.") from exc

    async def __call__(self, answer: Submission) -> Verdict:
        timeout_s = answer.job.rules.check_timeout or answer.job.limits.tool_timeout
        with anyio.move_on_after(timeout_s):
            try:
                row = copy.deepcopy(answer.as_row())  # or a scorer could change the results
                return self._read(await own_code.call(self._function, answer.text, row))
            except JobFailed:
                raise
            except (Exception, SystemExit) as exc:
                raise self._failure(f"raised {type(exc).__name__}: {exc}{_place(exc)}") from exc
        raise self._failure(f"took over {timeout_s:g} s, which --check-timeout sets")

    def _read(self, returned: Any) -> Verdict:
        parts = list(returned) if isinstance(returned, tuple | list) else [returned]
        note = parts.pop() if len(parts) > 1 and isinstance(parts[-1], str | None) else None
        # Anything that is a number will do, such as NumPy's own.
        values = [float(part) for part in parts if hasattr(part, "__float__")]
        if not 0 < len(values) == len(parts) <= 2 or not all(0 <= v <= 1 for v in values):
            wanted = "true, false or a number from 0 to 1"
            raise self._failure(f"returned {jsontext.shorten(repr(returned), 60)}, not {wanted}")
        note = note and jsontext.repair_text(note)
        return verdict(self.name, values[0] == 1, note=note, score=values[-1])

    def _failure(self, what: str) -> JobFailed:
        message = f"The scorer {self.name} {what}. Correct it, then --resume."
        return JobFailed(Reason.CHECK_ERROR, message)


def own_scorers(files: Iterable[str], functions: Iterable[Function]) -> dict[str, Scorer]:
    loaded = [each for path in dict.fromkeys(files) for each in own_code.load(Path(path), "scorer")]
    scorers: dict[str, Scorer] = {}
    for scorer in map(Scorer, [*dict.fromkeys(loaded), *functions]):
        if scorer.name in scorers or field_of(scorer.name):
            raise UsageError(f"The scorer name {scorer.name} is taken. Rename the function.")
        scorers[scorer.name] = scorer
    return scorers


def _place(error: BaseException) -> str:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return f" ({Path(last.tb_frame.f_code.co_filename).name}:{last.tb_lineno})" if last else ""
