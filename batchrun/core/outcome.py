from typing import Any

import msgspec

from batchrun.core.result import Reason, Verdict


class Outcome(msgspec.Struct, gc=False):
    """What an attempt has come to. It is filled in as the attempt goes, so a cut one has it too."""

    reason: Reason | None = None
    error: str | None = None
    output: str | None = None
    data: Any = None
    earlier_answers: tuple[str, ...] = ()  # those that a follow-up came after
    check: Verdict | None = None
    steps: int = 0
    tool_calls: int = 0
    artifacts: list[str] = []
    warnings: list[str] = []  # about the turn
    check_warnings: list[str] = []  # which go when the check's verdict does
    check_met_limit: bool = False

    def fail(self, reason: Reason, error: str) -> None:
        self.reason, self.error = reason, error

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def warn_of_check(self, warning: str) -> None:
        if warning not in self.check_warnings:
            self.check_warnings.append(warning)
