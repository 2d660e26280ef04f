"""The second stage: from a job's answer to its score, in a run and for `score` alike.

A verdict that may have been paid for goes into the trace at once, and is found there again.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import msgspec

from batchrun.core import modelname
from batchrun.core.clock import Clock
from batchrun.core.job import Job, Limits, Query
from batchrun.core.matcher import Matcher
from batchrun.core.messages import Json, Model, Recorder, Usage
from batchrun.core.result import CutOff, Outcome, Verdict
from batchrun.environment.context import Engine
from batchrun.environment.staging import Transfer
from batchrun.llm.job_model import JobModel
from batchrun.llm.metering import Budget
from batchrun.llm.servers import Servers
from batchrun.runner.provenance import Provenance
from batchrun.runner.recheck import PreviousAttempt, is_scorable
from batchrun.scoring import stage
from batchrun.scoring.judge import Judge
from batchrun.scoring.scorers import Scorer
from batchrun.settings.declarations import Settings
from batchrun.store.records import Answer, Score


class Scoring(msgspec.Struct, frozen=True, kw_only=True):
    settings: Settings
    servers: Servers
    budget: Budget
    engine: Engine
    matcher: Matcher
    scorers: Mapping[str, Scorer]
    provenance: Provenance
    leaves_judging: bool = False  # to the rules of `score`, which are applied afterwards
    judged: Usage = msgspec.field(default_factory=Usage)
    unjudged: set[str] = set()  # the lines that the judge has failed on since its last verdict

    async def score(
        self,
        job: Job,
        answer: Answer,
        turn: Outcome,
        record: Recorder,
        known: Mapping[str, Verdict] | None = None,
    ) -> Score:
        """*turn* has the check's verdict, since that needed the workspace."""
        if not is_scorable(job, answer):
            return Score.without_answer(job)
        verdicts = [turn.check] if turn.check else []
        if answer.is_whole and self.leaves_judging and job.rules.judge_model:
            note = "It is yet to be scored by the rules that `score` set. Resume the run."
            verdicts.append(Verdict("expect_rubric", note=note))
        elif answer.is_whole:
            judge = Judge(
                connect=partial(self._judges_model, job, record),
                known=dict(known or {}),
                save=partial(_save, record),
                failing=self.unjudged,
            )
            verdicts = await stage.score(
                job,
                answer.output or "",
                answer.data,
                turn.earlier_answers,
                matcher=self.matcher,
                judge=judge,
                scorers=self.scorers,
                check=turn.check,
            )
        score = Score(verdicts, turn.check_warnings, made_with=self.provenance.of_score(job))
        if job.rules.check:
            score.was_cut_off = any(isinstance(verdict, CutOff) for verdict in verdicts)
            score.scripts = job.rules.check_scripts
            if turn.check and turn.check.passed is False:
                score.limits = self.provenance.check_limits(job)
        return score

    async def score_again(
        self,
        job: Job,
        answer: Answer,
        previous: PreviousAttempt | None,
        start: Transfer,
        record: Recorder,
        no_start: Verdict | None = None,
    ) -> Score:
        """*previous* may be None unless the job `needs_trace`.

        *no_start* says why the job's starting state is lost, if it is.
        """
        turn = None
        if previous and job.rules.check and is_scorable(job, answer):
            earlier = previous.earlier_check(self.provenance.check_keys(job))
            turn = await previous.check(job, earlier, self.engine, start, record, no_start is None)
            if turn and turn is not earlier:
                self.save_check(job, turn, record)
        turn = turn or Outcome(check=no_start)
        turn.earlier_answers = previous.earlier_answers if previous else ()
        return await self.score(job, answer, turn, record, previous.known if previous else None)

    def save_check(self, job: Job, turn: Outcome, record: Recorder) -> None:
        if turn.check:
            key = self.provenance.check_keys(job)[not turn.check_met_limit]
            _save(record, key, turn.check, turn.check_warnings)

    @contextlib.contextmanager
    def _judges_model(
        self, job: Job, record: Recorder, query: Query, is_traced: bool
    ) -> Iterator[tuple[Model, Clock]]:
        usual = Settings()
        endpoint = (self.settings.endpoints or {}).get(modelname.endpoint_of(query.model), {})
        asking = Job(
            id=job.id,
            index=job.index,
            source_id=job.source_id,
            limits=Limits(
                1, 0, max(self.settings.timeout, usual.timeout), usual.tool_timeout, None
            ),
            query=msgspec.structs.replace(query, params=endpoint.get("params") or {}),
        )

        def as_the_judge(kind: str, fields: Json) -> None:
            if is_traced:
                record(f"judge_{kind}", fields)

        model = JobModel(asking, self.servers, self.budget, as_the_judge)
        try:
            yield model, Clock(asking.limits.timeout)
        finally:
            self.judged.add(model.usage)


def needs_trace(job: Job) -> bool:
    return bool(job.rules.check or job.rules.judge_model or job.query.follow_ups)


def _save(record: Recorder, key: str, verdict: Verdict, warnings: Sequence[str] = ()) -> None:
    if not verdict.is_undecided:
        fields = {"key": key, **msgspec.structs.asdict(verdict)}
        record("verdict", fields | {"warnings": warnings} if warnings else fields)
