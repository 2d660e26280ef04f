"""`score`: the second stage under new rules, for all of a run's answers.

New scores are added beside the old, and the jobs turn to them in one change at the end.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

import anyio
import anyio.to_thread
import msgspec
from msgspec.structs import replace

from batchrun import keys
from batchrun.attempt import run_attempt
from batchrun.core import jsontext
from batchrun.core.errors import CheckCutOff, RunStopped, UsageError
from batchrun.core.job import TEXT_RULES, Job, Query
from batchrun.core.result import LIMITS, Outcome, Result, Tally
from batchrun.core.stopping import cannot_write, is_disk_full
from batchrun.core.threads import run_abandonable
from batchrun.environment.host import Host, HostSettings, command_variables
from batchrun.environment.starting.states import States
from batchrun.inputs.new_rules import NewRules
from batchrun.inputs.reader import JobFile
from batchrun.llm.metering import Budget
from batchrun.llm.servers import Servers
from batchrun.runner import configuring, ledgers
from batchrun.runner.history import as_it_was, recalled, started_as, why_no_start
from batchrun.runner.invocation import Counts, Ending, Invocation
from batchrun.runner.job_files import JobFiles
from batchrun.runner.opening import to_remember
from batchrun.runner.preflight import UNCONFINED, in_time
from batchrun.runner.provenance import Provenance
from batchrun.runner.recheck import PreviousAttempt, is_scorable
from batchrun.runner.scoring import Scoring
from batchrun.scoring.scorers import own_scorers
from batchrun.scoring.stage import undecided
from batchrun.store.claim import FolderClaim
from batchrun.store.folder import MANIFEST, RunFolder
from batchrun.store.manifest import read_manifest
from batchrun.store.reader import StoredRun
from batchrun.store.records import Answer, Record, Score
from batchrun.store.writer import RunWriter, read_spent

_AT_ONCE = 32
_READ_AHEAD = 256
_NO_RULE_APPLIES = keys.of_value(None)
_TURN_TO_NEW_SCORES = """
UPDATE jobs SET score_key = (SELECT key FROM scores WHERE answer = jobs.answer AND rowid > ?1)
WHERE answer IN (SELECT answer FROM scores WHERE rowid > ?1)
"""


async def score_run(invocation: Invocation) -> Ending:
    found = StoredRun(invocation.source.name)
    claim = FolderClaim.of_run(found.path, found.manifest)
    for warning in invocation.config.warnings:
        invocation.observer.warn(warning)
    if found.manifest.stage in _stages_beside(found)[:-1]:
        invocation.observer.warn(
            "The later stages take these verdicts in once the pipeline is resumed."
        )
    with contextlib.closing(claim), _explaining(found):
        folder, _ = await anyio.to_thread.run_sync(claim.acquire)
        async with in_time(invocation) as stack:
            return await _Rescoring(invocation, folder, stack, None).run()


def _stages_beside(run: StoredRun) -> list[str]:
    is_in_a_pipeline = run.manifest.stage and (run.path.parent / MANIFEST).is_file()
    return read_manifest(run.path.parent).stages if is_in_a_pipeline else []


async def score_as_before(invocation: Invocation, ending: Ending, selected: bytearray) -> Ending:
    """After a resume, bring the rows that are new or edited under the rules that `score` set."""
    run, settings = StoredRun(ending.path), invocation.config.settings
    try:
        with _explaining(run):
            config = configuring.as_scored(invocation.config, run)
            again = replace(invocation, config=config, scorers=())
            async with in_time(again) as stack:
                folder = RunFolder(run.path, settings.shared)
                scored = await _Rescoring(again, folder, stack, selected).run()
    except UsageError as exc:
        if not ending.is_idle:
            invocation.observer.warn(f"The new rows have the run's own rules: score it. {exc}")
        return ending
    ending.judged.add(scored.judged)
    return replace(ending, tally=scored.tally, commonest_failure=scored.commonest_failure)


@contextlib.contextmanager
def _explaining(run: StoredRun) -> Iterator[None]:
    try:
        yield
    except RunStopped as exc:
        message = f"{exc} No row was changed. Repeat the command: the judge's verdicts are kept."
        raise RunStopped(exc.reason, message, exc.signal) from exc
    except OSError as exc:
        if is_disk_full(exc):
            raise cannot_write(exc, run.path) from exc
        raise UsageError(f"Cannot change {run.path}: {exc.strerror}. Score a copy.") from exc


class _Rescoring:
    def __init__(
        self,
        invocation: Invocation,
        folder: RunFolder,
        stack: contextlib.AsyncExitStack,
        resumed: bytearray | None,
    ) -> None:
        """After a resume, scores that still hold are kept, and the *resumed* jobs are counted."""
        config, settings = invocation.config, invocation.config.settings
        self._invocation, self._folder, self._stack = invocation, folder, stack
        self._resumed = resumed
        self._run = run = StoredRun(folder.path)
        run.manifest.spent = read_spent(folder, run.manifest)
        scorers = own_scorers(settings.scorers_from, invocation.scorers)
        digests = {name: scorer.digest for name, scorer in scorers.items()}
        self._rules = NewRules(config, run.manifest.settings, digests)
        self._is_quick = not scorers and self._rules.names <= set(TEXT_RULES) - {"expect_math"}
        self._host, servers = Host(HostSettings.of(settings), {}, config.tmpdir), Servers()
        stack.callback(self._host.close)
        stack.push_async_callback(servers.aclose)
        servers.connect(list(filter(None, [self._rules.judge])), config, invocation.observer.status)
        self._variables = command_variables(settings, config.environ)
        states = States(self._host, settings, self._variables, config.environ)
        stack.callback(states.close)
        limits = settings.budget_tokens, settings.budget_usd
        self._scoring = Scoring(
            settings=settings,
            servers=servers,
            budget=Budget(run.manifest.spent, *limits, invocation.stop),
            engine=partial(run_attempt, states),
            matcher=self._host.matcher,
            scorers=scorers,
            provenance=Provenance(config, servers, {}, states.venv_digest),
        )
        usual = servers.usual_concurrency if self._rules.judge else _AT_ONCE
        self._at_once = settings.concurrency or usual
        self._jobs: JobFile | None = None
        self._done = Tally()

    async def run(self) -> Ending:
        started, config, stop = time.monotonic(), self._invocation.config, self._invocation.stop
        self._ledger = ledger = await anyio.to_thread.run_sync(
            ledgers.open_own, self._folder, self._run, config, None
        )
        self._stack.callback(ledger.close)
        last_score = ledger.value("SELECT coalesce(max(rowid), 0) FROM scores")
        with stop.cancelling():
            if not self._is_quick:
                await self._prepare()
            await self._score_all()
        stop.check()
        self._rules.check_rules_were_filled()
        counts = await anyio.to_thread.run_sync(self._commit, last_score)
        tally, duration_s = counts.tally, time.monotonic() - started
        self._invocation.observer.progress(tally, tally.jobs, self._run.manifest.spent)
        failure = counts.commonest_failure
        return Ending(self._folder.path, tally, None, failure, duration_s, self._scoring.judged)

    async def _prepare(self) -> None:
        """Find what would fail before anything is paid for."""
        config, run = self._invocation.config, self._run
        await anyio.to_thread.run_sync(deque, self._with_jobs(self._ledger.current()), 0)
        self._rules.check_rules_were_filled()
        if "check" in self._rules.names:
            await self._host.enable_commands(self._variables, config.environ.get("PATH", ""))
            if config.settings.sandbox == "none":
                self._invocation.observer.warn(UNCONFINED)
        starts = (next(run.all_events(row.trace), {}) for row in run.rows())
        has_attachments = ("attached" in event for event in starts if self._rules.judge)
        if "check" in self._rules.names or await run_abandonable(lambda: any(has_attachments)):
            jobs = recalled(run, config)
            self._jobs = await run_abandonable(lambda: self._stack.enter_context(jobs))

    async def _score_all(self) -> None:
        stop, manifest = self._invocation.stop, self._run.manifest
        writer = RunWriter(self._folder, self._ledger, manifest)
        slots, start = anyio.Semaphore(self._at_once), 0

        async def work(record: Record, answer: Answer, job: Job) -> None:
            try:
                self._add(record, await self._score(record, answer, job, writer), writer)
            except RunStopped as exc:
                stop.request(exc)
            finally:
                slots.release()

        try:
            async with anyio.create_task_group() as helpers:
                helpers.start_soon(
                    writer.serve, lambda e: stop.request(cannot_write(e, self._run.path))
                )
                async with anyio.create_task_group() as tasks:
                    while records := await writer.between_writes(self._read_from, start):
                        start = records[-1].index + 1
                        for record, answer, job in self._with_jobs(records):
                            if not (job and (answer.is_whole or is_scorable(job, answer))):
                                unscored = Score.without_answer(job) if job else Score()
                                self._add(record, unscored, writer)
                            elif self._is_quick:
                                score = self._scoring.score(job, answer, Outcome(), _no_events)
                                self._add(record, await score, writer)
                            else:
                                await slots.acquire()
                                tasks.start_soon(work, record, answer, job)
                        self._invocation.observer.progress(
                            self._done, manifest.jobs, manifest.spent
                        )
                        await writer.written()
                helpers.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise _first_in(group) from None
        finally:
            with anyio.CancelScope(shield=True):
                await writer.flush()
            writer.close()
            if self._scoring.judged.tokens or manifest.state == "running":
                manifest.save(self._folder)
            writer.forget_spent()
        if writer.error:
            raise writer.error

    def _read_from(self, position: int) -> list[Record]:
        return list(self._ledger.current(position, _READ_AHEAD))

    def _with_jobs(self, records: Iterable[Record]) -> Iterator[tuple[Record, Answer, Job | None]]:
        """Those that are due a score, under its key. One that failed may have no job."""
        for record in records:
            if not ((answer := record.answer) and answer.has_ended):
                continue
            try:
                job = self._job_for(record, answer)
            except UsageError:
                if answer.is_whole or ("check" in self._rules.names and answer.reason in LIMITS):
                    raise
                job = None
            key = keys.score_key(job) if job else _NO_RULE_APPLIES
            if self._resumed is None or key != record.score_key or not self._holds(record, job):
                record.score_key = key
                yield record, answer, job

    def _job_for(self, record: Record, answer: Answer) -> Job:
        try:
            job = self._rules.job_for(record)
        except ValueError as exc:
            where = jsontext.shorten(record.id, 60)
            raise UsageError(f"Job {where}: {exc} Nothing was changed.") from exc
        if answer.reason and job.rules.check and job.rules.check_always is None:
            asked = next(self._run.all_events(record.place.trace), {})
            if asked.keys() & {"commit", "image"}:
                return replace(job, rules=replace(job.rules, check_always=True))
        return job

    def _holds(self, record: Record, job: Job | None) -> bool:
        score = record.score
        if score is None or job is None:
            return score is not None or record.score_key is None
        return not (score.undecided or self._scoring.provenance.is_void(job, score))

    def _add(self, record: Record, score: Score, writer: RunWriter) -> None:
        record.score = score
        writer.add_score(record)
        self._done.ok += not score.undecided
        self._done.failed += bool(score.undecided)

    async def _score(self, record: Record, answer: Answer, job: Job, writer: RunWriter) -> Score:
        previous = await anyio.to_thread.run_sync(PreviousAttempt, self._run, record)
        asked, old = (
            previous.events[0] if previous.events else {},
            as_it_was(record, previous.events, self._jobs),
        )
        said = {"messages": asked.get("messages", []), "follow_ups": asked.get("follow_ups", ())}
        query = replace(msgspec.convert(said, Query), attached=old.query.attached if old else ())
        started, inputs = started_as(job, old, previous.events), self._rules.inputs
        job = replace(started or job, query=query)
        files = JobFiles(job, "", self._jobs.inputs if self._jobs else inputs, self._folder, inputs)
        no_start = None
        if job.rules.check and started is None:
            why = why_no_start(record, previous.events, self._jobs)
            no_start = undecided(
                "check", CheckCutOff(f"The job's workspace cannot be rebuilt: {why}")
            )
        trace = partial(writer.add_event, record.place.name)
        return await self._scoring.score_again(job, answer, previous, files, trace, no_start)

    def _commit(self, last_score: int) -> Counts:
        manifest, ledger, counts = ledgers.upgraded(self._run), self._ledger, Counts()
        if self._resumed is None:
            flags = self._invocation.config.remembered
            manifest.scored_with = self._rules.as_written
            manifest.score_flags = to_remember(self._invocation, flags, self._folder)
        ledgers.save_manifest(self._folder, manifest)
        ledger.run(_TURN_TO_NEW_SCORES, last_score)

        def count(row: Result) -> None:
            if self._resumed is None or self._resumed[row.index]:
                counts.add(row)

        ledgers.rewrite_rows(self._folder, ledger, manifest, count)
        return counts


def _first_in(error: BaseException) -> BaseException:
    return _first_in(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _no_events(kind: str, fields: object) -> None:
    raise AssertionError("rules on text leave no trace")
