"""A row as a line of OpenAI Batch's output, in the shape of the API that its request named."""

import re
from collections.abc import Iterator
from datetime import datetime

from batchrun.analysis.training import chat_calls, is_whole
from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.core.result import Reason, Result, Status
from batchrun.store.folder import JOBS
from batchrun.store.reader import StoredRun

_PARAMS = re.compile(rb'"\s*(params|custom_id)\s*"\s*:|"params\.', re.IGNORECASE)
_CODES: dict[str | None, str] = {
    Reason.CONTEXT_OVERFLOW: "context_length_exceeded",
    Reason.REFUSED: "content_policy_violation",
}


def output_lines(run: StoredRun) -> Iterator[Json]:
    if _may_have_asked_for_more(run):
        return (_output_line(row, run, trace) for row, _, trace in run.traced_rows())
    # Opening every trace takes longer than all the rest.
    return (
        _output_line(row, run, None if _ends_on_calls(row) or row.reason else b"")
        for row in run.rows()
    )


def _may_have_asked_for_more(run: StoredRun) -> bool:
    """Than a row holds, which takes a vendor's request line, or `params` such as n and logprobs."""
    settings = {name: value for name, value in run.manifest.settings.items() if value}
    if run.manifest.merged_from or _PARAMS.search(jsontext.encode(settings)):
        return True
    with run.open(JOBS) as lines:
        return any(map(_PARAMS.search, lines)) or not lines.tell()


def _output_line(row: Result, run: StoredRun, trace: bytes | None) -> Json:
    line: Json = {"id": f"batch_req_{row.index}", "custom_id": row.id}
    request_id = f"{row.run_id}-{row.index}"
    if row.status is Status.FAILED and (said := _http_error(run.events(row.trace, trace))):
        kind = "invalid_request_error" if said["status"] < 500 else "server_error"
        usual = {"message": None, "type": kind, "param": None, "code": _CODES.get(row.reason)}
        body = {"error": {name: said.get(name, value) for name, value in usual.items()}}
        response = {"status_code": said["status"], "request_id": request_id, "body": body}
        return line | {"response": response, "error": None}
    if row.status is not Status.OK and row.reason not in (Reason.TRUNCATED, Reason.REFUSED):
        return line | {"response": None, "error": {"code": row.reason, "message": row.error}}
    # Most traces add nothing to their row, and looking for these keys is quicker than parsing.
    adds = (
        trace is None
        or row.reason == Reason.REFUSED
        or b'"original"' in trace
        or b'"batch_line"' in trace
    )
    events = run.events(row.trace, trace) if adds or _ends_on_calls(row) else []
    replies = [e for e in events if e["kind"] == "response"] if is_whole(events, row) else []
    reply = replies[-1] if replies else {}
    if not reply and (_ends_on_calls(row) or _is_request_line(events)):
        message = "Part of the reply was in its trace, which is incomplete."
        return line | {"response": None, "error": {"code": "trace_lost", "message": message}}
    is_printed = any(event["kind"] == "agent" for event in events)
    calls = chat_calls(reply) if _ends_on_calls(row) and not is_printed else []
    original = reply.get("original", {})
    if reply.get("batch_line") == "responses":
        body = _response(row, calls, reply.get("finish_reason")) | (
            original if "output" in original else {}
        )
    else:
        body = _completion(row, calls, reply.get("finish_reason")) | (
            original if "choices" in original else {}
        )
    response = {"status_code": 200, "request_id": request_id, "body": body}
    return line | {"response": response, "error": None}


def _http_error(events: list[Json]) -> Json | None:
    """That of the job's last request."""
    last = [event for event in events if event["kind"] in ("request", "http_error")][-1:]
    return last[0] if last and last[0]["kind"] == "http_error" else None


def _ends_on_calls(row: Result) -> bool:
    """Only a vendor's request line can end well on a reply that holds calls."""
    return row.status is Status.OK and row.tool_calls > 0 and row.steps == 1


def _is_request_line(events: list[Json]) -> bool:
    return any("batch_line" in event.get("checksums", ()) for event in events)


def _created(row: Result) -> int:
    return int(datetime.fromisoformat(row.started_at).timestamp()) if row.started_at else 0


def _model(row: Result) -> str | None:
    return (row.model or "").partition(":")[2] or row.model


def _completion(row: Result, calls: list[Json], ending: str | None) -> Json:
    message: Json = {"role": "assistant", "content": row.output}
    finish = "stop" if row.status is Status.OK else "length"
    if row.reason == Reason.REFUSED:
        finish = "stop" if ending == "refusal" else "content_filter"
        message |= (
            {"content": None, "refusal": row.output or row.error} if ending == "refusal" else {}
        )
    if calls:
        message["tool_calls"], finish = calls, "tool_calls"
    prompt, completion = row.input_tokens or 0, row.output_tokens or 0
    return {
        "id": f"chatcmpl-{row.run_id}-{row.index}",
        "object": "chat.completion",
        "created": _created(row),
        "model": _model(row),
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        },
    }


def _response(row: Result, calls: list[Json], ending: str | None) -> Json:
    is_refusal = row.reason == Reason.REFUSED and ending == "refusal"
    name, is_ok = f"{row.run_id}-{row.index}", row.status is Status.OK or is_refusal
    cause = "content_filter" if row.reason == Reason.REFUSED else "max_output_tokens"
    status = "completed" if is_ok else "incomplete"
    output: list[Json] = []
    if row.output:
        text = {"type": "output_text", "text": row.output, "annotations": []}
        text = {"type": "refusal", "refusal": row.output} if is_refusal else text
        said = {"id": f"msg_{name}", "role": "assistant", "status": status, "content": [text]}
        output.append({"type": "message", **said})
    output += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in calls]
    read, written = row.input_tokens or 0, row.output_tokens or 0
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": _created(row),
        "model": _model(row),
        "status": status,
        "incomplete_details": None if is_ok else {"reason": cause},
        "output": output,
        "usage": {"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
    }
