"""Progress on standard error: a bar on a terminal, and elsewhere a plain line now and then."""

import io
import os
import time
from typing import Any

from batchrun.cli import streams, terminal
from batchrun.core.errors import labelled
from batchrun.core.escaping import escape
from batchrun.core.result import Spent, Tally
from batchrun.runner.observer import Observer, describe_progress

LINE_INTERVAL_S = 30.0


class SilentDisplay(Observer):
    """Holds warnings back, in case the run ends badly."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def warn(self, message: str) -> None:
        self._held.append(labelled(message))

    def close(self, is_success: bool) -> None:
        for line in () if is_success else self._held:
            terminal.say(line)


class LineDisplay(SilentDisplay):
    def __init__(self) -> None:
        super().__init__()
        self._due = time.monotonic() + LINE_INTERVAL_S
        self._status_due: dict[str, float] = {}
        self._told_stage = ""

    def warn(self, message: str) -> None:
        terminal.say(labelled(message))

    def status(self, message: str) -> None:
        topic = message.partition(" ")[0]
        if time.monotonic() >= self._status_due.get(topic, 0):
            self._status_due[topic] = time.monotonic() + LINE_INTERVAL_S
            terminal.say(message)

    def progress(self, tally: Tally, jobs: int, spent: Spent) -> None:
        if time.monotonic() >= self._due or self.stage != self._told_stage:
            self._told_stage = self.stage
            self._due = time.monotonic() + LINE_INTERVAL_S
            terminal.say(
                f"{tally.jobs:,}/{jobs:,} jobs: {describe_progress(tally, spent, self.stage)}"
            )


class _Screen(io.TextIOBase):
    encoding = "utf-8"

    def write(self, text: str) -> int:
        streams.write_error(text.encode(errors="replace"), wait_s=0)
        return len(text)

    def fileno(self) -> int:
        return 2


class BarDisplay(LineDisplay):
    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._status = ""
        self._status_tokens: int | None = None

    def status(self, message: str) -> None:
        self._status, self._status_tokens = escape(message), None

    def progress(self, tally: Tally, jobs: int, spent: Spent) -> None:
        if self._bar is None:
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}<{remaining}] {desc}"
            self._bar = tqdm(total=jobs, initial=tally.jobs, file=_Screen(), bar_format=layout)
        # A status stands until the model is heard from again.
        if self._status_tokens is None:
            self._status_tokens = spent.tokens
        is_waiting = self._status and self._status_tokens == spent.tokens
        self._bar.ncols = (os.get_terminal_size(2).columns if os.isatty(2) else 0) or 100
        if self._bar.total != jobs or self._bar.n > tally.jobs:  # another stage
            self._bar.reset(jobs)
        self._bar.n = tally.jobs
        self._bar.set_description_str(
            self._status if is_waiting else describe_progress(tally, spent, self.stage)
        )

    def close(self, is_success: bool) -> None:
        if self._bar is not None:
            self._bar.close()


def choose(quiet: bool) -> SilentDisplay:
    return SilentDisplay() if quiet else BarDisplay() if os.isatty(2) else LineDisplay()
