"""The breaker's and the pace's decisions under generated replies, on a clock that never waits."""

import asyncio
import itertools
import math
import selectors

from hypothesis import given, settings
from hypothesis import strategies as st

from batchrun.core import errors
from batchrun.core.result import StopReason
from batchrun.llm.breaker import Breaker, Tries
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.pace import Pace

LIMITED, UNREACHABLE = errors.RateLimited("429"), errors.Unreachable("gone")
UNAVAILABLE = errors.Unavailable("503")
LASTING = [
    errors.Refused("400", ""),
    errors.Refused("403", "", errors.RunStopped(StopReason.AUTH, "key")),
]
PROMPTS_FAULTS = [errors.Dropped("closed"), errors.TransientModelError("500"), *LASTING]
FAULTS = [LIMITED, UNREACHABLE, UNAVAILABLE, *PROMPTS_FAULTS]


class HastyLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def __init__(self):
        selector = selectors.SelectSelector()
        selector.select = self.skip
        super().__init__(selector)

    def skip(self, seconds):
        assert seconds is not None, "jobs wait, and nothing will wake them"
        self.now += seconds + 1e-6
        assert self.now < 10**6, "the run never ends"
        return []

    def time(self):
        return self.now


def simulate(count, width, reply, dice):
    """Run one-request jobs to the end. `reply(job, now)` is an error, or None for an answer.

    A health check is the job None. Returns how the jobs ended, and whether the run stopped.
    """
    breaker = Breaker([Endpoint("openai", "http://model.test")], 3, 100.0, lambda said: None)
    unstarted, ends = iter(range(count)), {}

    async def send(job, tries):
        breaker.sent(tries)
        await asyncio.sleep(dice.choice([0.01, 0.1, 0.5]))
        breaker.ended()
        return reply(job, asyncio.get_running_loop().time())

    async def answer(job, tries):
        while error := await send(job, tries):
            if not (retry := await breaker.after(tries, error, lambda: send(None, Tries()))):
                return "failed"
            await asyncio.sleep(retry.wait_s)
        breaker.answered(tries, ends_turn=True)
        return "ok"

    async def work():
        for job in unstarted:
            ends[job] = await answer(job, Tries())

    async def run():
        try:
            await asyncio.gather(*(work() for _ in range(width)))
        except errors.RunStopped:
            return ends, True
        return ends, False

    with asyncio.Runner(loop_factory=HastyLoop) as runner:
        return runner.run(run())


counts, widths, dice = st.integers(1, 40), st.integers(1, 12), st.randoms(use_true_random=True)


@settings(max_examples=80)
@given(counts, widths, st.lists(st.none() | st.sampled_from(FAULTS), min_size=1, max_size=30), dice)
def test_whatever_the_replies_every_job_ends_or_the_run_stops(count, width, replies, dice):
    ends, is_stopped = simulate(count, width, lambda job, now: dice.choice(replies), dice)
    assert is_stopped or len(ends) == count


@settings(max_examples=80)
@given(
    st.integers(5, 40),
    widths,
    st.dictionaries(st.integers(0, 39), st.sampled_from(PROMPTS_FAULTS), max_size=3),
    dice,
)
def test_a_few_bad_prompts_fail_and_no_other_job_does(count, width, bad, dice):
    ends, is_stopped = simulate(count, width, lambda job, now: bad.get(job), dice)
    assert not is_stopped
    assert ends == {job: "failed" if job in bad else "ok" for job in range(count)}


@settings(max_examples=80)
@given(st.integers(0, 20), st.integers(2, 40), widths, st.sampled_from(PROMPTS_FAULTS), dice)
def test_bad_prompts_at_the_end_fail_however_many(good, bad, width, fault, dice):
    def reply(job, now):
        return fault if job is not None and job >= good else None

    expected = {job: "ok" if job < good else "failed" for job in range(good + bad)}
    assert simulate(good + bad, width, reply, dice) == (expected, False)


@settings(max_examples=80)
@given(st.integers(1, 20), st.integers(1, 15), widths, st.sampled_from(LASTING), dice)
def test_a_refusal_that_begins_near_the_end_fails_no_job(good, left, width, fault, dice):
    replies = itertools.count()

    def reply(job, now):
        return None if next(replies) < good else fault

    ends, is_stopped = simulate(good + left, width, reply, dice)
    assert is_stopped
    assert "failed" not in ends.values()


@settings(max_examples=80)
@given(widths, st.sampled_from(FAULTS), st.floats(0, 3), dice)
def test_a_shared_fault_stops_the_run_whenever_it_begins(width, fault, begins, dice):
    ends, is_stopped = simulate(2000, width, lambda job, now: fault if now > begins else None, dice)
    assert is_stopped
    assert "failed" not in ends.values()


@settings(max_examples=80)
@given(
    st.integers(4, 40),
    widths,
    st.sampled_from([LIMITED, UNREACHABLE, UNAVAILABLE]),
    st.floats(0.6, 5),
    st.floats(0, 15),
    dice,
)
def test_an_outage_that_passes_fails_no_job(count, width, fault, begins, lasts, dice):
    def reply(job, now):
        return fault if begins < now < begins + lasts else None

    assert simulate(count, width, reply, dice) == (dict.fromkeys(range(count), "ok"), False)


@given(
    widths,
    st.sampled_from([None, 60, 600]),
    st.lists(st.tuples(st.sampled_from(["send", "answer", "429"]), st.floats(0, 2)), max_size=80),
)
def test_the_pace_keeps_to_its_width_its_rate_and_every_pause(width, rpm, events):
    pace, now, not_before = Pace(width, rpm, None), 0.0, 0.0
    for event, seconds in events:
        now += seconds / 10
        if event == "send" and pace.ready_at <= now:
            assert now >= not_before and pace.in_flight < width
            pace.sent(now, 1, 1)
            not_before = now + (60 / rpm if rpm else 0)
        elif event != "send" and pace.in_flight:
            pace.ended(1, 1, 1)
            pace.answered(now) if event == "answer" else pace.limited(now, seconds)
            not_before = max(not_before, now + seconds * (event == "429"))
        assert pace.in_flight or pace.ready_at < math.inf
