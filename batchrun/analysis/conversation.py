"""A trace as a conversation to read."""

from collections.abc import Iterable, Iterator

import msgspec

from batchrun.analysis import wording
from batchrun.core import jsontext
from batchrun.core.attachments import prompt_at
from batchrun.core.messages import Json, text_of
from batchrun.core.result import Result, Status

_STYLES = {"developer": "system", "tool": "result"}
_OUTCOMES = {True: "passed", False: "did not pass", None: None}


class Passage(msgspec.Struct, array_like=True):
    style: str  # system, user, assistant, thinking, call, result, problem or note
    title: str
    text: str = ""


def passages(event: Json) -> Iterator[Passage]:
    match event["kind"]:
        case "job":
            attempt = f"attempt {event['attempt']}, {event['model']}, " if event["attempt"] else ""
            yield Passage("note", f"{attempt}{event['at']}")
            if event["system"]:
                yield Passage("system", "system", event["system"])
            for at, message in enumerate(event["messages"]):
                role = message["role"]
                if "attached" in event and at == prompt_at(event["messages"]):
                    yield Passage("user", "attached", "\n".join(map(_listed, event["attached"])))
                yield Passage(_STYLES.get(role, role), role, text_of(message.get("content")))
                for call in message.get("tool_calls", ()):
                    function = call["function"]
                    yield Passage(
                        "call", f"call {function['name']}", str(function.get("arguments"))
                    )
        case "request":
            if event.get("system"):
                yield Passage("system", "system, as sent", event["system"])
        case "response":
            yield from _response(event)
        case "tool":
            title = f"{event['name']}, {wording.seconds(event['duration_s'])}"
            yield Passage("problem" if event["is_error"] else "result", title, event["output"])
        case "agent_messages":
            for message in event["messages"]:
                role = message["role"]
                yield Passage(
                    _STYLES.get(role, role), f"{role}, from the agent", message["content"]
                )
        case "gateway":
            yield Passage("problem", "gateway", event["error"])
        case "compaction":
            again = ", and the last reply asked for again" if event["takes_back"] else ""
            yield Passage("note", f"the history was shortened to fit the context{again}")
        case "resume":
            again = ", and the last reply is asked for again" if event["takes_back"] else ""
            yield Passage(
                "note", f"the turn goes on after step {event['step']}{again}, {event['at']}"
            )
        case "notice":
            yield Passage("result", "notice", event["text"].strip())
        case "checkpoint":
            yield Passage("problem", "the job's files were not saved", event["error"])
        case "answer":
            yield Passage("assistant", "assistant, as given", event["text"])
        case "correction":
            yield Passage("user", "correction", event["text"])
        case "follow_up":
            yield Passage("user", "user", event["text"])
        case "retry":
            title = "another attempt" if "next_attempt" in event else "retry"
            yield Passage("problem", title, event["error"] or "")
        case "check" | "setup" | "agent" as kind:
            title = f"{kind}, {event['stopped'] or 'exit code ' + str(event['exit_code'])}"
            text = f"$ {event['command']}\n{event['output']}"
            yield Passage("result" if event["exit_code"] == 0 else "problem", title, text)
        case "error":
            yield Passage("problem", "error", event["traceback"])
        case "end":
            yield _ending(event["status"], event["reason"], event["passed"], event["error"])


def _listed(file: Json) -> str:
    return f"{file['name']} ({file['media_type']}, {file['size_bytes']:,} bytes)"


def _ending(status: str, reason: str | None, passed: bool | None, error: str | None) -> Passage:
    title = ", ".join(filter(None, (status, reason or _OUTCOMES[passed])))
    return Passage(
        "note" if status == "ok" and passed is not False else "problem", title, error or ""
    )


def story(events: Iterable[Json], row: Result | None) -> Iterator[Passage]:
    """A trace's passages. The row has the last word, since it may have been scored again."""
    ending: Iterable[Passage] = ()
    printed = ""
    for event in events:
        printed = event["output"] if event["kind"] == "check" else printed
        if event["kind"] == "end" and row is not None:
            ending = passages(event)
        elif event["kind"] in ("job", "resume"):
            yield from ending
            yield from passages(event)
            ending = ()
        else:
            yield from passages(event)
    if row is not None:
        yield from verdicts(row, printed)
        yield _ending(row.status, row.reason, row.passed, row.error)


def verdicts(row: Result, printed: str = "") -> Iterator[Passage]:
    """A check's note is left out if it only repeats what was *printed*."""
    for verdict in row.scores:
        undecided = "not scored yet" if row.status is Status.PENDING else "could not decide"
        is_rating = verdict.passed is None and verdict.score is not None
        said = f"{verdict.got} of 5" if is_rating else _OUTCOMES[verdict.passed] or undecided
        title, is_fine = f"{verdict.name}: {said}", verdict.passed or is_rating
        if verdict.score not in (None, 0, 1):
            title += f", score {verdict.score:.3g}"
        sides = (("expected", verdict.expected), ("got", verdict.got))
        lines = [f"{name}: {text}" for name, text in sides if text is not None and not is_fine]
        is_repeat = verdict.name == "check" and (verdict.note or "") in printed
        text = "\n".join(filter(None, (*lines, None if is_repeat else verdict.note)))
        yield Passage("note" if is_fine else "problem", title, text)
    for name, text in (row.expected or {}).items():
        yield Passage("note", f"{name}: had no answer to judge", f"expected: {text}")
    if row.review:
        mark = row.review.mark
        lines = [f"data.{name}: {jsontext.as_text(value)}" for name, value in mark.data.items()]
        title = ", ".join(filter(None, ("reviewed", _OUTCOMES[mark.passed])))
        yield Passage("note", title, "\n".join(filter(None, (*lines, mark.note))))


def _response(event: Json) -> Iterator[Passage]:
    if event["thinking"]:
        yield Passage("thinking", "thinking", event["thinking"])
    used, written = event["usage"]["input_tokens"], event["usage"]["output_tokens"]
    facts = [wording.seconds(event["duration_s"])]
    if used is not None and written is not None:
        facts.append(f"{used:,} tokens in, {written:,} out")
        if context := event["context_tokens"]:
            facts.append(f"context {(used + written) / context:.0%} of {context:,}")
    yield Passage("assistant", f"assistant, {', '.join(facts)}", event["text"])
    for call in event["tool_calls"]:
        arguments = call.get("unparsed") or jsontext.as_text(call["arguments"])
        yield Passage("call", f"call {call['name']}", arguments)
