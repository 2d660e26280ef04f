"""From an answer to its verdicts, one for each of the job's rules."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from batchrun.core import jsontext
from batchrun.core.errors import CheckCutOff, JobFailed
from batchrun.core.job import Expected, Job
from batchrun.core.matcher import Matcher
from batchrun.core.result import CutOff, Verdict
from batchrun.scoring.answer import Rule, Submission, nothing_picked, pick, shown
from batchrun.scoring.judge import Judge
from batchrun.scoring.rules import RULES


async def score(
    job: Job,
    output: str,
    data: Any,
    earlier: tuple[str, ...],
    *,
    matcher: Matcher,
    judge: Judge,
    scorers: Mapping[str, Rule],
    check: Verdict | None,
) -> list[Verdict]:
    """Apply all of the job's rules. The *check* has run already, since it needs the workspace."""
    table = dict(RULES)
    table["expect_rubric"], table["judge_score"] = judge.decide, judge.rate
    table["check"] = partial(_given, check)
    rules: dict[str, Rule] = {rule.name: partial(table[rule.field], rule) for rule in job.rules.all}
    rules |= {name: scorers[name] for name in job.rules.scorers}
    return await decide(job, output, data, rules, matcher, earlier)


async def decide(
    job: Job,
    output: str,
    data: Any,
    rules: Mapping[str, Rule],
    matcher: Matcher,
    earlier: tuple[str, ...] = (),
) -> list[Verdict]:
    """One rule's failure leaves the others' verdicts."""
    try:
        answer = await pick(job, output, data, matcher, earlier)
    except JobFailed as exc:
        return [undecided(name, exc) for name in rules]
    verdicts = []
    for name, rule in rules.items():
        try:
            verdicts.append(await rule(answer) if answer else nothing_picked(job, name))
        except JobFailed as exc:
            verdicts.append(undecided(name, exc))
    return verdicts


async def _given(verdict: Verdict | None, rule: Expected, answer: Submission) -> Verdict:
    if verdict is None:
        raise CheckCutOff(
            "The job's workspace cannot be rebuilt: it was not kept whole, or the last check "
            "changed it. Give this check to `batchrun resume`, which runs the job again."
        )
    return verdict


def undecided(name: str, failure: JobFailed) -> Verdict:
    kind = CutOff if isinstance(failure, CheckCutOff) else Verdict
    return kind(name, note=shown(jsontext.repair_text(str(failure))))
