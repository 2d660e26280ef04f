"""A job's check: a command that judges its answer and workspace."""

import itertools
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.entries import Entry
from batchrun.core.errors import CheckCutOff, JobFailed
from batchrun.core.messages import Recorder
from batchrun.core.result import Outcome, Reason, Verdict
from batchrun.environment import staging, task_files
from batchrun.environment.changes import Baseline, Folder
from batchrun.environment.context import AttemptContext
from batchrun.environment.staging import listed
from batchrun.environment.starting.start import Start
from batchrun.scoring import reward
from batchrun.scoring.answer import Submission, verdict
from batchrun.scoring.missing import is_the_jobs_fault
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.workspace import Workspace

if TYPE_CHECKING:
    from batchrun_sandbox.command import Completed

_REFUSAL = re.compile(r"^\[(\S{1,300}) was refused: --allow-host", re.MULTILINE)
_CANNOT_START = (126, 127)
_MAX_SCORE_BYTES = 2**16


async def run_check(
    context: AttemptContext,
    start: Start,
    baseline: Baseline,
    record: Recorder,
    outcome: Outcome,
    answer: Submission,
) -> Verdict:
    """One verdict for all of the check's commands. They end the workspace's processes."""
    job, host, workspace = context.job, context.host, context.workspace
    expected, report = "\n".join(job.rules.check), job.rules.check_report
    try:
        hidden = await _put_hidden_files(context, start)
    except (SandboxError, ValueError) as exc:
        said = jsontext.repair_text(f"Its files cannot be put in place: {exc}")
        if isinstance(exc, SandboxError) and exc.__cause__:  # the job left something in their way
            return verdict("check", False, expected, note=said)
        raise CheckCutOff(said) from exc
    if report:  # only a new one counts
        await host.disk.run(Folder(workspace.root).remove, report)
    passed, score = True, 1.0
    for command in job.rules.check:
        done, written = await _run(context, command, record, outcome, answer)
        if done.exit_code in _CANNOT_START:
            changes = await host.disk.run(baseline.changes)
            own = {path for path, mode in changes.items() if mode and path not in hidden}
            if not is_the_jobs_fault(job, done.output, own):
                said = f"exit {done.exit_code}: {jsontext.shorten(done.output)}"
                fix = "Correct it, or make its program readable with --venv or --allow-read."
                raise JobFailed(Reason.CHECK_ERROR, f"The check could not start ({said}). {fix}")
        got = f"stopped: {done.stopped}" if done.stopped else f"exit {done.exit_code}"
        # With must_pass, other tests may fail, and the runner's exit code says that they did.
        passed = done.exit_code == 0 or bool(job.rules.must_pass and not done.stopped)
        if written is not None and (passed or written):
            score = _read_score(written)
            got = f"{got}, score {score:g}"
        if not (passed := passed and score == 1):
            break
    await host.commands.end(workspace)
    note = done.output.strip()
    if passed and report:
        why = await host.disk.run(shortfall, workspace, report, job.rules.must_pass)
        passed, note = not why, f"{why or ''}\n{note}".strip()
    score = float(passed) if score == 1 else score
    return verdict("check", passed, expected, got, jsontext.repair_text(note) or None, score)


async def run_tests(
    context: AttemptContext, start: Start, record: Recorder, outcome: Outcome, answer: Submission
) -> Verdict:
    """A task's, while its services are up."""
    [script], task = context.job.rules.check, context.job.environment.task
    assert task
    command = reward.command_for(script, task, context.workspace.has_processes)
    done, written = await _run(context, command, record, outcome, answer, start)
    await context.host.commands.end(context.workspace)
    score = reward.read(written, done.stopped or done.last_words)
    if score < 1 and task.hosts is None and (refusal := _REFUSAL.search(done.output)):
        cause = f"The tests missed, but {refusal[1]} was refused. Allow that host, and resume."
        raise JobFailed(Reason.CHECK_ERROR, jsontext.repair_text(cause))
    note = jsontext.repair_text(done.output.strip()) or None
    return verdict("check", score == 1, script, f"reward {score:g}", note, score)


async def _run(
    context: AttemptContext,
    command: str,
    record: Recorder,
    outcome: Outcome,
    answer: Submission,
    tests_from: Start | None = None,
) -> tuple["Completed", str | None]:
    """How one command ended, and what it wrote to $BATCHRUN_SCORE."""
    host, timeout_s = context.host, context.job.check_time_s

    async def run(timeout_s: float) -> tuple["Completed", str | None]:
        files = _Files(context.workspace)
        try:
            await host.disk.run(files.put, answer)
            if tests_from:
                folder = files.names["BATCHRUN_FILES"] = f"{files.folder}/tests"
                entries = task_files.below(folder, await tests_from.transfer.fetch("tests"))
                await tests_from.put(context.workspace.home(), entries)
            done = await host.commands.run(
                context.workspace,
                command,
                timeout_s,
                Clock(math.inf),
                answer.text.encode(),
                files.names,
            )
        except (SandboxError, ValueError) as exc:
            raise JobFailed(Reason.CHECK_ERROR, f"The check could not start: {exc}") from exc
        except JobFailed as exc:
            raise CheckCutOff(str(exc)) from exc
        ending = {"exit_code": done.exit_code, "stopped": done.stopped}
        shown = context.job.rules.check[0] if tests_from else command
        record("check", {"command": shown, "output": done.output, **ending})
        return done, await host.disk.run(files.score)

    began = time.monotonic()
    done, written = await run(timeout_s)
    if done.was_killed:
        # No exit code says who sent a signal. But code that kills itself does so again.
        await host.commands.end(context.workspace)
        again, _ = await run(min(timeout_s, 3 * (time.monotonic() - began)))
        if again.exit_code != done.exit_code:
            raise CheckCutOff(f"It was killed (exit {done.exit_code}).")
        outcome.warn_of_check(
            f"The check was killed twice alike (exit {done.exit_code}), so it is a miss."
        )
    elif done.stopped:
        outcome.check_met_limit = True
        outcome.warn_of_check(f"The check was stopped: {done.stopped}.")
    return done, written


async def _put_hidden_files(context: AttemptContext, start: Start) -> set[str]:
    job, names = context.job, set[str]()

    def noting(entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            names.add(entry.name)
            yield entry

    if job.rules.check_inputs or job.rules.check_files:
        inputs = await start.transfer.fetch("check_inputs") if job.rules.check_inputs else ()
        entries = itertools.chain(inputs, staging.texts(job.rules.check_files))
        await start.put(context.workspace, noting(entries))
    return names


class _Files:
    """$BATCHRUN_ROW and $BATCHRUN_SCORE, under a name that the turn could not know."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.folder = folder = f".check-{os.urandom(8).hex()}"
        self.names = {"BATCHRUN_ROW": f"{folder}/row.json", "BATCHRUN_SCORE": f"{folder}/score"}

    def put(self, answer: Submission) -> None:
        job = answer.job
        row = {"id": job.id, "prompt": answer.prompt, "answer": answer.text}
        row_json = jsontext.encode(row | {"output": answer.output, "metadata": job.metadata})
        self._workspace.home().write(self.names["BATCHRUN_ROW"], [row_json])

    def score(self) -> str | None:
        try:
            with self._workspace.home().open(self.names["BATCHRUN_SCORE"]) as file:
                return file.read(_MAX_SCORE_BYTES).decode(errors="replace").strip()
        except SandboxError:
            return None


def _read_score(written: str) -> float:
    try:
        if 0 <= (score := float(written)) <= 1:
            return score
    except ValueError:
        pass
    message = f"The check wrote {written[:100]!r} to $BATCHRUN_SCORE. Write a number from 0 to 1."
    raise JobFailed(Reason.CHECK_ERROR, message)


_MAX_BYTES = 64 * 2**20
_is_a_file = re.compile(r"\S+\.[cm]?[jt]s").fullmatch


def shortfall(workspace: Workspace, path: str, must_pass: Sequence[str]) -> str | None:
    """Why the report is no pass. This blocks."""
    try:
        with workspace.open(path) as file:
            root = ElementTree.fromstring(file.read(_MAX_BYTES))
    except SandboxError:
        return f"The check wrote no {path}."
    except (ElementTree.ParseError, ValueError, LookupError) as exc:
        return f"{path} is no JUnit report ({exc})."
    passed, failed = set[str](), set[str]()
    for case in root.iter("testcase"):
        name = _dotted("::".join(filter(None, (case.get("classname"), case.get("name")))))
        tags = {child.tag for child in case}
        # Node reports a file in place of its tests, if the process ended before those had.
        if tags & {"failure", "error"} or _is_a_file(case.get("name", "")):
            failed.add(name)
        elif "skipped" not in tags:
            passed.add(name)
    if must_pass:
        good, bad = (_spellings(names) for names in (passed, failed))
        missed = [test for test in must_pass if _dotted(test) not in good or _dotted(test) in bad]
        return f"These did not pass, or are not in {path}: {listed(missed)}." if missed else None
    if failed:
        return f"These failed: {listed(sorted(failed))}."
    return None if passed else f"{path} has no test that ran."


def _dotted(test: str) -> str:
    """tests/test_a.py::Case::test_b[x] as JUnit has it: tests.test_a.Case.test_b[x]."""
    name, bracket, parameters = test.strip().removeprefix("./").partition("[")
    return re.sub(r"(\.py)?::|[/#]", ".", name) + bracket + parameters


def _spellings(names: set[str]) -> set[str]:
    """A test may be named without its module, or without its parameters."""
    found = set()
    for full in names:
        name, bracket, parameters = full.partition("[")
        parts = name.split(".")
        for start in range(max(0, len(parts) - 20), len(parts)):
            found |= {short := ".".join(parts[start:]), short + bracket + parameters}
    return found
