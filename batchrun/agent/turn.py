"""The loop: the model, then every call in its reply, until it answers or meets a limit."""

from batchrun.agent import answers
from batchrun.agent.compaction import Compactor
from batchrun.agent.replay import Replay
from batchrun.agent.toolbox import Toolbox
from batchrun.core.clock import Clock
from batchrun.core.job import CAP_FIELDS, Job, Query
from batchrun.core.messages import Conversation, Finish, Json, Model, Recorder, Reply
from batchrun.core.result import Outcome, Reason
from batchrun.environment.context import AttemptContext

MAX_CORRECTIONS = 2
_CROWDED_SHARE = 0.8


async def run_turn(
    context: AttemptContext, model: Model, record: Recorder, outcome: Outcome
) -> None:
    """Fill in *outcome*. A timeout or a failed request raises JobFailed."""
    job, tools = context.job, Toolbox(context, record)
    try:
        await _converse(job, Replay(context, model, tools, record), tools, context.clock, outcome)
    finally:
        if tools.warning:
            outcome.warn(tools.warning)
        await tools.aclose()
    if outcome.reason and job.query.follow_ups:
        turn, turns = len(outcome.earlier_answers) + 1, len(job.query.follow_ups) + 1
        outcome.error = f"In turn {turn} of {turns}: {outcome.error}"


async def _converse(
    job: Job, steps: Replay, tools: Toolbox, clock: Clock, outcome: Outcome
) -> None:
    """A limit bars only what has yet to be done, since it may have been lowered for a resume."""
    limits, system = job.limits, answers.system_prompt(job.query)
    history: list[Json | Reply] = list(job.query.messages)
    unsent = answers.follow_ups(job.query)
    tokens = corrections = 0
    record, most_tokens = steps.record, limits.max_total_tokens
    compactor = Compactor(job.query, steps, history, record, outcome) if job.query.compact else None
    while outcome.steps < limits.max_steps or not steps.is_live:
        if most_tokens is not None and tokens >= most_tokens and steps.is_live:
            message = f"No answer within {limits.max_total_tokens} tokens. Raise max_total_tokens."
            return outcome.fail(Reason.TOKEN_LIMIT, message)
        schema = None if unsent else job.query.schema
        conversation = Conversation(system, history, tools.specs, schema, corrections > 0)
        reply = await (compactor or steps).reply(conversation, clock)
        note_reply(reply, outcome)
        tokens += reply.usage.tokens
        if compactor and compactor.takes_back(reply, _ran_out_of_context(reply, job.query)):
            continue
        history.append(reply)
        if failure := incomplete(reply, job.query):
            return outcome.fail(*failure)
        if reply.tool_calls and job.query.batch_line:
            outcome.output, outcome.tool_calls = reply.text, len(reply.tool_calls)
            return None
        for call in reply.tool_calls:
            if outcome.tool_calls >= limits.max_tool_calls and steps.is_live:
                message = f"No answer within {outcome.tool_calls} tool calls. Raise max_tool_calls."
                return outcome.fail(Reason.TOOL_LIMIT, message)
            outcome.tool_calls += 1
            history.append(await steps.run(call))
        if reply.tool_calls or reply.finish is Finish.PAUSE:
            continue
        if (miss := await answers.accept(reply, job.query, schema, outcome, tools.matcher)) is None:
            if outcome.reason or not unsent:
                return None
            outcome.earlier_answers += (reply.text,)
            record("follow_up", {"text": unsent[0]})
            history.append({"role": "user", "content": unsent.pop(0)})
            continue
        if (
            corrections == MAX_CORRECTIONS
            or (outcome.steps >= limits.max_steps and steps.is_live)
            or job.query.batch_line
        ):
            return outcome.fail(Reason.INVALID_OUTPUT, f"{miss.cause} {miss.fix}")
        corrections += 1
        history.append({"role": "user", "content": miss.correction})
        record("correction", {"text": miss.correction})
    message = f"No answer within {limits.max_steps} steps. Raise max_steps, or simplify the task."
    return outcome.fail(Reason.STEP_LIMIT, message)


def note_reply(reply: Reply, outcome: Outcome) -> None:
    outcome.steps += 1
    outcome.output = reply.text or outcome.output
    for warning in reply.warnings:
        outcome.warn(warning)
    if reply.context_tokens and reply.usage.tokens > _CROWDED_SHARE * reply.context_tokens:
        outcome.warn(f"The context of {reply.context_tokens} tokens was over 80% full.")


def incomplete(reply: Reply, query: Query) -> tuple[Reason, str] | None:
    """Why a reply is neither an answer nor safe to act on."""
    match reply.finish:
        case Finish.LENGTH:
            return Reason.TRUNCATED, _why_cut(reply, query)
        case Finish.OVERFLOW:
            return (
                Reason.CONTEXT_OVERFLOW,
                "The model's context filled up. Shorten the job, or use --compact.",
            )
        case Finish.REFUSED:
            return Reason.REFUSED, "The model or its filter refused to answer. Reword the job."
        case Finish.UNKNOWN:
            ending = f"The reply ended with {reply.finish_reason[:60]!r}, so it may be incomplete."
            return Reason.SERVER_ERROR, f"{ending} Check the server's log."
    return None


def _cap(query: Query) -> tuple[str, int | None]:
    name, cap = "max_tokens", query.max_tokens
    for field in ("num_predict", *reversed(CAP_FIELDS)):
        if type(query.params.get(field)) is int and query.params[field] > 0:
            name, cap = f"params.{field}", query.params[field]
    return name, cap


def _ran_out_of_context(reply: Reply, query: Query) -> bool:
    written, cap = reply.usage.output_tokens, _cap(query)[1]
    is_early = cap is None or (written is not None and written < cap - 1)
    return (reply.finish is Finish.LENGTH and is_early) or reply.finish is Finish.OVERFLOW


def _why_cut(reply: Reply, query: Query) -> str:
    (name, cap), thought = _cap(query), reply.usage.reasoning_tokens or 0
    fix = "The context may be full: raise --num-ctx or the server's context size."
    if cap is None:
        return f"The server cut the reply. {fix} If it has a low cap of its own, set max_tokens."
    if _ran_out_of_context(reply, query):
        return f"The reply was cut short, below {name}. {fix}"
    if thought > cap / 2 or (reply.thinking and len(reply.thinking) > len(reply.text)):
        return f"Thinking used up the cap of {cap} tokens. Raise {name}, or lower --think."
    return f"The reply was cut at {cap} tokens. Raise {name}."
