"""The Python interface. It prints nothing, and installs no signal handler."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

from batchrun.core.errors import UsageError, shortage
from batchrun.core.escaping import escape
from batchrun.core.result import Spent, Tally
from batchrun.inputs.readers.frames import Frame, index_of
from batchrun.runner.observer import Observer, describe_progress
from batchrun.store.reader import StoredRun

# The runner is imported by the first run, since reading a folder has no use for it.
if TYPE_CHECKING:
    from batchrun.runner.invocation import Ending, Invocation


class DataFrame(Protocol):
    """One of pandas or polars."""

    @property
    def columns(self) -> Any: ...


Jobs = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str] | DataFrame
Progress = Callable[[str], object]

_PROGRESS_INTERVAL_S = 5.0


class Run:
    """A run folder. Every call reads it afresh, so a run that is still going can be watched."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: Path = StoredRun(path, as_whole=True).path
        self._index: Any = None  # of the pandas frame that was run

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        """What `batchrun summary --json` prints."""
        from batchrun.analysis.summary import summarize

        return summarize(StoredRun(self.path, as_whole=True))

    @property
    def stages(self) -> "dict[str, Run]":
        """A pipeline's stages that have begun. Its own rows are those of the last."""
        stages = StoredRun(self.path, as_whole=True).stages
        return {name: Run(stage.path) for name, stage in stages.items()}

    def results(self) -> Iterator[dict[str, Any]]:
        """The rows of results.jsonl, one at a time."""
        return StoredRun(self.path).row_dicts()

    def to_pandas(self) -> Any:
        """The rows in the input's order, with a column for each `data.*` and `metadata.*`.

        The Run that came of a pandas frame gives its rows that frame's index.
        """
        from batchrun.analysis.frames import to_pandas

        return to_pandas(StoredRun(self.path), self._index)

    def to_polars(self) -> Any:
        """The rows in the input's order, with a column for each `data.*` and `metadata.*`."""
        from batchrun.analysis.frames import to_polars

        return to_polars(StoredRun(self.path))

    def trace(self, id: str | int) -> list[dict[str, Any]]:
        """One job's events. Raises KeyError if the run has no such job."""
        stored = StoredRun(self.path)
        row, trace = stored.find(str(id))
        if row is None and trace is None:
            raise KeyError(id)
        return stored.events(trace)

    def resume(self, *, progress: Progress | bool | None = None, **settings: Any) -> "Run":
        """Like `batchrun resume`. Tools and scorers that are functions must be given again."""
        _run_to_its_end(self, settings, progress)
        return self

    def score(self, *, progress: Progress | bool | None = None, **rules: Any) -> "Run":
        """Like `batchrun score`: replace the rules, and score the answers again in place."""
        from batchrun.runner.rescoring import score_run
        from batchrun.settings.declarations import SCORE_SETTINGS

        _carry_out(score_run, self.path, rules, SCORE_SETTINGS, progress)
        return self

    def review(self, marks: str | os.PathLike[str], confirm: bool | None = None) -> list[str]:
        """Like `batchrun review`. Returns why each mark that was not applied was not."""
        from batchrun.runner.reviewing import review_run
        from batchrun.settings.sources import resolve

        run, config = StoredRun(self.path, as_whole=True), resolve({}, dict(os.environ), None)
        return review_run(run, Path(marks), config, confirm).refused


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run folder."""
    return Run(path)


def compare(
    *runs: Run | str | os.PathLike[str], prefer: str | None = None, **settings: Any
) -> dict[str, Any]:
    """What `batchrun compare --json` prints for these runs, or folders of runs.

    With *prefer*, *settings* are those of its judge. One that stops leaves pairs `unjudged`.
    """
    from batchrun.analysis.compare import compare

    if not all(isinstance(each, Run | str | os.PathLike) for each in runs):
        raise UsageError("compare takes runs or paths, one by one: compare(a, b), compare(*runs).")
    comparison = compare([each.path if isinstance(each, Run) else each for each in runs])
    if prefer is None and settings:
        raise UsageError(f"{min(settings)} is for the judge of prefer. Give that too.")
    if prefer is not None:
        from batchrun.settings.declarations import PREFER_SETTINGS

        last, work = Path(comparison["groups"][-1]["path"]), partial(judge, comparison, prefer)
        _carry_out(work, last, settings, PREFER_SETTINGS, None)
    return comparison


async def judge(comparison: dict[str, Any], criterion: str, invocation: "Invocation") -> "Ending":
    """Put a judge's preferences in the place of a comparison's wins and losses."""
    from batchrun.analysis.preference import Preferences
    from batchrun.runner.preferring import choices, judge_pairs

    if len(groups := comparison["groups"]) < 2 or not criterion.strip():
        raise UsageError("--prefer needs a criterion, and two runs or variants to choose between.")
    preferences, runs = Preferences(groups), [StoredRun(group["path"]) for group in groups]
    ending = await judge_pairs(invocation, runs, criterion, preferences.pairs())
    preferences.count(choices(ending.path))
    comparison["preferences"] = str(ending.path)
    return ending


def _carry_out(
    work: "Callable[[Invocation], Awaitable[Ending]]",
    run: Path,
    given: dict[str, Any],
    names: Collection[str],
    progress: Progress | bool | None,
) -> None:
    """Work on a run's answers, which takes only the settings *names*."""
    import anyio.from_thread

    from batchrun.core.stopping import Stop
    from batchrun.runner import configuring
    from batchrun.runner.invocation import Invocation, Source
    from batchrun.settings.declarations import OPTIONS

    scorers = _scorers(given)
    if wrong := [name for name in given if name in OPTIONS and name not in names]:
        raise UsageError(f"This does not take {wrong[0]}, since it asks nothing again.")
    config = configuring.for_run(given, dict(os.environ), run, names)
    with (
        _naming_shortages(),
        _observing(progress) as observer,
        anyio.from_thread.start_blocking_portal() as portal,
    ):
        portal.call(work, Invocation(Source.of_path(run), config, observer, Stop(), (), scorers))


def run(
    jobs: Jobs | Run,
    model: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    progress: Progress | bool | None = None,
    **settings: Any,
) -> Run:
    """Run a file, a folder, a run's rows, a frame, dicts or prompts, until that finishes or stops.

    *settings* are the command's flags, with underscores; `tools` may also hold functions.
    *progress* is True for a bar, or a function such as `print` that is given a line now and then.
    Bad input raises ValueError before anything runs, and a locked folder RuntimeError.
    """
    rows = jobs.path if isinstance(jobs, Run) else jobs
    return _run_of(jobs, _run_to_its_end(rows, {**settings, "model": model, "out": out}, progress))


def _run_to_its_end(
    jobs: Jobs | Run, settings: dict[str, Any], progress: Progress | bool | None
) -> Path:
    import anyio.from_thread

    from batchrun.runner.session import run_jobs

    # The run gets a thread and a loop of its own, so it works inside a notebook's loop too.
    with (
        _naming_shortages(),
        _observing(progress) as observer,
        _invocation(jobs, settings, observer) as invocation,
        anyio.from_thread.start_blocking_portal() as portal,
    ):
        return portal.call(run_jobs, invocation).path


async def arun(
    jobs: Jobs | Run,
    model: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    progress: Progress | bool | None = None,
    **settings: Any,
) -> Run:
    """Like `run`, on the caller's asyncio loop. Cancelling it leaves a run that can be resumed."""
    from batchrun.runner.session import run_jobs

    rows = jobs.path if isinstance(jobs, Run) else jobs
    with (
        _naming_shortages(),
        _observing(progress) as observer,
        _invocation(rows, {**settings, "model": model, "out": out}, observer) as invocation,
    ):
        return _run_of(jobs, (await run_jobs(invocation)).path)


def _run_of(jobs: Jobs | Run, path: Path) -> Run:
    done = Run(path)
    done._index = jobs._index if isinstance(jobs, Run) else index_of(jobs)
    return done


@contextlib.contextmanager
def _naming_shortages() -> Iterator[None]:
    try:
        yield
    except Exception as exc:
        if message := shortage(exc):
            raise MemoryError(message) from exc
        raise


@contextlib.contextmanager
def _invocation(
    jobs: Jobs | Run, given: dict[str, Any], observer: Observer
) -> Iterator["Invocation"]:
    from batchrun.core.stopping import Stop
    from batchrun.runner import configuring
    from batchrun.runner.invocation import Invocation, Source

    functions = []
    if isinstance(tools := given.get("tools"), list | tuple):
        functions = [item for item in tools if callable(item)]
        given["tools"] = [getattr(item, "__name__", item) for item in tools]
    scorers, environ = _scorers(given), dict(os.environ)
    if isinstance(jobs, Run):
        source, resolved = configuring.for_resume(given, environ, jobs.path, bool(scorers))
        yield Invocation(source, resolved, observer, Stop(), functions, scorers)
        return
    if isinstance(jobs, str | os.PathLike):
        source, resolved = configuring.for_path(given, environ, Path(jobs))
        yield Invocation(source, resolved, observer, Stop(), functions, scorers)
        return
    # Read here, since an iterable such as a database cursor may belong to the caller's thread.
    with tempfile.TemporaryFile() as file:
        frame = Frame.of(jobs)
        source = Source("jobs", "jobs", lambda: file, frame.row_name if frame else None)
        resolved = configuring.for_jobs(given, environ, None, source)
        _write_lines(frame.records() if frame else jobs, file, source.row_name)
        yield Invocation(source, resolved, observer, Stop(), functions, scorers)


@contextlib.contextmanager
def _observing(progress: Progress | bool | None) -> Iterator[Observer]:
    if progress is True:
        from batchrun.runner.observer import Bar

        with contextlib.closing(Bar()) as bar:
            yield bar
    elif progress is None or progress is False:
        yield Observer()
    elif callable(progress):
        yield _Lines(progress)
    else:
        raise UsageError("progress takes True for a bar, or a function such as print.")


def _scorers(given: dict[str, Any]) -> list[Callable[..., Any]]:
    scorers = given.pop("scorers", None) or []
    scorers = list(scorers) if isinstance(scorers, list | tuple) else [scorers]
    if not all(map(callable, scorers)):
        raise UsageError("scorers takes functions. Name a file with scorers_from.")
    return scorers


def _write_lines(jobs: Any, file: IO[bytes], row_name: Callable[[int], str] | None) -> None:
    from batchrun.inputs.readers.rows import as_json, line_of

    if isinstance(jobs, Mapping) or hasattr(jobs, "columns"):
        raise UsageError("jobs takes a path, a pandas or polars frame, or dicts: [job].")
    for number, job in enumerate(jobs, 1):
        try:
            job = {"prompt": job} if isinstance(job, str) else job
            line = line_of(job) if row_name else json.dumps(job, default=as_json).encode()
            file.write(line + b"\n")
        except (TypeError, ValueError, RecursionError) as exc:
            where = f"jobs: {row_name(number)}" if row_name else f"jobs:{number}"
            raise UsageError(f"{where}: {exc}. Give values that JSON can hold.") from exc
    file.seek(0)


class _Lines(Observer):
    def __init__(self, tell: Progress) -> None:
        self._tell = tell
        self._due = 0.0
        self._last = ""

    def warn(self, message: str) -> None:
        self._tell(escape(message))

    def status(self, message: str) -> None:
        self._tell(escape(message))

    def progress(self, tally: Tally, jobs: int, spent: Spent) -> None:
        line = f"{tally.jobs}/{jobs} jobs: {describe_progress(tally, spent, self.stage)}"
        if line != self._last and (tally.jobs == jobs or time.monotonic() >= self._due):
            self._due, self._last = time.monotonic() + _PROGRESS_INTERVAL_S, line
            self._tell(line)
