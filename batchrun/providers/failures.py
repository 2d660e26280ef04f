"""Deciding what a server's refusal means: retry, fail this job, or stop the run.

The body is read before the status, since servers disagree on which status a cause gets.
"""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from batchrun.core import jsontext
from batchrun.core.errors import (
    BatchrunError,
    JobFailed,
    RateLimited,
    RunStopped,
    TransientModelError,
    Unavailable,
)
from batchrun.core.result import Reason, StopReason
from batchrun.providers.endpoints import Endpoint

OVERFLOW = (
    "input length exceeds the context length",
    "prompt is longer than the context length",
    "exceed_context_size_error",
    "exceeds the available context size",
    "maximum context length",
    "context_length_exceeded",
    "prompt is too long",
    "exceeds the maximum number of tokens",
    "prompt sequence length is greater than",
)
NO_CREDIT = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "credit balance is too low",
    "spend_limit_exceeded",
    "spend_limit_reached",
    "organization_usage_limit_exceeded",
    "specified api usage limits",
    "specified workspace api usage limits",
    "billing_error",
)
NO_TOOLS = (
    "does not support tools",
    "requires --jinja",
    "--enable-auto-tool-choice",
    "endpoints found that support tool use",
)
MODERATED = ("moderation", "flagged", "content_filter", "content_policy")
_NO_MODEL = re.compile(r"model_not_found|not a valid model|\bmodel\b.{0,200}(not found|not exist)")

# An error inside a 200 has no status of its own.
_STATUS_BY_TYPE = {
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit": 429,
    "overloaded_error": 529,
    "request_too_large": 413,
    "invalid_request_error": 400,
    "invalid_prompt": 400,
}


def overflow_advice(family: str) -> str:
    if family == "ollama":
        return "Raise --num-ctx, or shorten the job."
    return "Shorten the job, or serve the model with a larger context (ollama: takes --num-ctx)."


def classify(
    status: int, body: Any, headers: Mapping[str, str], endpoint: Endpoint
) -> BatchrunError:
    """The error for a reply of *status*, whose *body* is parsed JSON or text."""
    message, code = _describe(body)
    words = str(body)[:20_000].lower()
    said = jsontext.shorten(endpoint.redact(jsontext.repair_text(message))).rstrip(".")
    said = f"HTTP {status}: {said}." if status != 200 else f"The reply held an error: {said}."
    if status == 200:
        status = code or next((v for k, v in _STATUS_BY_TYPE.items() if k in words), 500)

    def has(phrases: tuple[str, ...]) -> bool:
        return any(phrase in words for phrase in phrases)

    if has(OVERFLOW):
        return JobFailed(Reason.CONTEXT_OVERFLOW, f"{said} {overflow_advice(endpoint.family)}")
    if status == 402 or has(NO_CREDIT) or (status == 429 and "perday" in words):
        return RunStopped(StopReason.QUOTA, f"The account is out of credit or quota. {said}")
    if status in (400, 403) and has(MODERATED):
        return JobFailed(Reason.REFUSED, f"{said} Reword the job.")
    if status in (401, 403, 407) or "api_key_invalid" in words:
        fix = f"{'Check' if endpoint.key else 'Set'} {endpoint.key_variable}."
        return RunStopped(StopReason.AUTH, f"{endpoint.address} refused the key. {said} {fix}")
    if has(NO_TOOLS):
        fix = "Pass --tools none, or use a model and server that support tools."
        return RunStopped(StopReason.UNSUPPORTED, f"{said} {fix}")
    if status == 404 or (status == 400 and _NO_MODEL.search(words)):
        fix = f"Check the model's name, and the address {endpoint.address}"
        fix += ", or run `ollama pull` with the name." if endpoint.family == "ollama" else "."
        return RunStopped(StopReason.UNKNOWN_MODEL, f"{said} {fix}")
    if status == 400 and re.search(r"does not support (thinking|chat)", words):
        return RunStopped(StopReason.UNSUPPORTED, f"{said} Drop --think, or use another model.")
    if 300 <= status < 400 or status in (405, 501):
        moved = f" It points to {place}." if (place := headers.get("location")) else ""
        fix = f"Check that {endpoint.address} is the API's own address.{endpoint.redact(moved)}"
        return RunStopped(StopReason.UNSUPPORTED, f"{said} {fix}")
    return _retry_or_fail(status, said, words, headers)


def _retry_or_fail(status: int, said: str, words: str, headers: Mapping[str, str]) -> BatchrunError:
    wait_s = retry_after_s(headers, words)
    hint = headers.get("x-should-retry")
    if status == 429 and "request too large" not in words:
        return RateLimited(said, wait_s)
    if status >= 500 and hint == "false":
        return JobFailed(Reason.SERVER_ERROR, f"{said} Run it again with --resume.")
    if status in (502, 503, 504, 529):
        return Unavailable(said, wait_s)
    if status >= 500 or status in (408, 409) or hint == "true":
        return TransientModelError(said, wait_s)
    return JobFailed(Reason.BAD_REQUEST, f"{said} Correct the job or its params.")


def _describe(body: Any) -> tuple[str, int | None]:
    """An error's message, and its HTTP status if it carries one."""
    error = body[0] if isinstance(body, list) and body else body
    if isinstance(error, dict):
        error = error.get("error") or error
    if not isinstance(error, dict):
        return str(error) or "no explanation", None
    code = error.get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else None
    return str(error.get("message") or error.get("detail") or error), status


def retry_after_s(headers: Mapping[str, str], words: str = "") -> float | None:
    after = headers.get("retry-after", "")
    in_body = re.search(r"retrydelay\W+([\d.]+)s", words)
    for text, scale in (
        (headers.get("retry-after-ms", ""), 0.001),
        (after, 1),
        (in_body[1] if in_body else "", 1),
    ):
        try:
            if 0 <= float(text) < math.inf:
                return float(text) * scale
        except ValueError:
            continue
    try:
        return max(0.0, email.utils.parsedate_to_datetime(after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
