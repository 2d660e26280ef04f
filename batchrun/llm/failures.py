"""What a server's error means: try again, a refusal, this job's own fault, or the end of the run.

The words are read before the status, since servers disagree on which status a cause gets.
"""

from collections.abc import Mapping
from typing import Any

from batchrun.core import jsontext
from batchrun.core.errors import (
    BatchrunError,
    Dropped,
    JobFailed,
    RateLimited,
    Refused,
    RunStopped,
    TransientModelError,
    Unavailable,
)
from batchrun.core.result import Reason, StopReason
from batchrun.llm.complaint import THINKING, Complaint, retry_after_s
from batchrun.llm.endpoints import Endpoint

_OVERFLOW = (
    r"(exceed|longer than|greater than|too large for).{0,60}context[ _](length|window|size|limit)"
    r"|context[ _](length|window|size)[ _]exceed|maximum context length"
    r"|(prompt|input) is too long|maximum (prompt|model) length|exceeded model token limit"
    r"|exceeds the maximum number of tokens|prompt sequence length is greater than"
    r"|reduce the length of the messages|`inputs` tokens \+ `max_new_tokens`|context overflows"
    r"|range of input length should be"
)
_NO_CREDIT = (
    r"insufficient[_ ](quota|balance|credits)|credit[_ ]balance[_ ](exhausted|is too low)"
    r"|spend_limit_(exceeded|reached)|organization_usage_limit_exceeded|billing_error"
    r"|specified (workspace )?api usage limits|budget has been exceeded|key limit exceeded"
    r"|billing_hard_limit_reached|exceeded_current_quota_error"
)
_DAILY = r"per[ _-]?day|\b[rt]pd\b|daily (quota|limit)"
_NO_TOOLS = (
    r"does not support tools|requires --jinja|--enable-auto-tool-choice"
    r"|endpoints found that support tool use|tool calling` is not supported"
)
_NO_VISION = r"image input is not supported|data required for image input|not a multimodal model"
NEEDS_VISION = "Use a model with vision, or send no pictures."
_MODERATED = r"moderation|flagged|content[_ ]filter|_policy\b|responsibleaipolicy|exists risk"
_BAD_KEY = r"api_key_invalid|invalid_api_key|incorrect api key|api key (not valid|expired)"
_NO_MODEL = (
    r"model_not_found|model_decommissioned|deploymentnotfound|not a valid model|invalid model"
    r"|\bmodel\b.{0,200}(not found|not exist)"
)
# The model wrote something that the server could not use, and may do better next time.
_MISGENERATED = (
    r"tool_use_failed|malformed_function_call|schema_enforcement_failed|json_validate_failed"
    r"|output_parse_failed"
)
# An error inside a 200 has no status of its own.
_STATUS_BY_TYPE = {
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit|resource_exhausted": 429,
    "overloaded_error": 529,
    "request_too_large": 413,
    r"invalid_(request|prompt|argument)|image_\w+|\w+_image\w*|_policy\b|content_filter": 400,
}
# The setting behind a field that a server names.
_ADVICE = {
    "tools with reasoning": "Pass --think false or --tools none, or use openai-responses:NAME.",
    r"\btemperature\W+\w+": "Change --temperature, or correct the job or its params.",
    r"\bseed\W+\w+": "Drop --seed, or correct the job or its params.",
    r"\bmax_(completion_|output_)?tokens\W+\w+": "Change --max-tokens, or correct its params.",
    rf"({THINKING})\W+\w+": "Change or drop --think, or correct the job or its params.",
}


class BadRequest(Refused):
    """A refusal whose words may say what the server would take instead."""

    def __init__(
        self, said: str, complaint: Complaint, if_shared: RunStopped | None = None
    ) -> None:
        fixes = (fix for words, fix in _ADVICE.items() if complaint.says(words))
        super().__init__(f"{said} {next(fixes, 'Correct the job or its params.')}", if_shared)
        self.complaint = complaint


class Overflow(JobFailed):
    """The request does not fit in the context, perhaps only with the reply that it allows."""

    def __init__(self, message: str, complaint: Complaint) -> None:
        super().__init__(Reason.CONTEXT_OVERFLOW, message)
        self.complaint = complaint


def overflow_advice(family: str) -> str:
    if family == "ollama":
        return "Raise --num-ctx, or shorten the job."
    return "Shorten the job, or serve the model with a larger context (ollama: takes --num-ctx)."


def classify(
    status: int, body: Any, headers: Mapping[str, str], endpoint: Endpoint, asked: bytes = b""
) -> BatchrunError:
    """The error for a reply of *status* to the request *asked*. *body* is parsed JSON or text."""
    error = Complaint(body, asked)
    said = in_its_words(status, error, endpoint)
    if status == 200:
        status = error.status or next((v for k, v in _STATUS_BY_TYPE.items() if error.says(k)), 500)
    wait_s = retry_after_s(headers, error.words)

    if error.says(_MISGENERATED):
        return TransientModelError(said)
    if status != 429 and error.says(_OVERFLOW):
        return Overflow(f"{said} {overflow_advice(endpoint.family)}", error)
    if error.says(_NO_VISION):
        return JobFailed(Reason.BAD_REQUEST, f"{said} {NEEDS_VISION}")
    if status == 413 or (status == 429 and error.says("request too large")):
        return JobFailed(Reason.BAD_REQUEST, f"{said} Shorten the job, or lower max_tokens.")
    if status == 402 and (wait_s is not None or error.says("in_flight_budget")):
        return RateLimited(said, wait_s)
    if status == 402 or error.says(_NO_CREDIT) or (status == 429 and error.says(_DAILY)):
        whose = f"The account at {endpoint.address}"
        stop = RunStopped(StopReason.QUOTA, f"{whose} is out of credit or quota. {said}")
        # OpenRouter wants credit for the longest reply that a request allows.
        is_for_the_cap = error.says(r"can only afford \d{4}") and b'"max_tokens"' not in asked
        return BadRequest(said, error, stop) if is_for_the_cap else stop
    if status in (400, 403) and error.says(_MODERATED):
        return JobFailed(Reason.REFUSED, f"{said} Reword the job.")
    if status in (401, 407) or error.says(_BAD_KEY):
        return _bad_key(said, endpoint)
    if 300 <= status < 400 or status in (405, 501):
        moved = f" It points to {place}." if (place := headers.get("location")) else ""
        fix = f"Check that {endpoint.address} is the API's own address.{endpoint.redact(moved)}"
        return _refusal(said, fix, StopReason.UNSUPPORTED)
    if lasting := _lasting(status, said, error, endpoint):
        return lasting
    if status in (400, 422) and headers.get("x-should-retry") != "true":
        return BadRequest(said, error)
    return _passing(status, said, wait_s, headers)


def in_its_words(status: int, error: Complaint, endpoint: Endpoint) -> str:
    said = jsontext.shorten(endpoint.redact(jsontext.repair_text(error.message))).rstrip(".")
    return f"HTTP {status}: {said}." if status != 200 else f"The reply held an error: {said}."


def _bad_key(said: str, endpoint: Endpoint) -> RunStopped:
    fix = f"{'Check' if endpoint.key else 'Set'} {endpoint.key_variable}."
    return RunStopped(StopReason.AUTH, f"{endpoint.address} refused the key. {said} {fix}")


def _refusal(said: str, fix: str, if_shared: StopReason) -> Refused:
    message = f"{said} {fix}"
    return Refused(message, RunStopped(if_shared, message))


def _lasting(status: int, said: str, error: Complaint, endpoint: Endpoint) -> Refused | None:
    """Refusals that would be the run's, if other jobs met them too."""
    if error.says(_NO_TOOLS):
        fix = "Pass --tools none, or use a model and server that support tools."
        return _refusal(said, fix, StopReason.UNSUPPORTED)
    if status == 403:
        message = f"{said} If other jobs pass, a firewall may dislike this one's text."
        return Refused(message, _bad_key(said, endpoint))
    if status == 404 or (status == 400 and error.says(_NO_MODEL)):
        fix = f"Check the model's name, and the address {endpoint.address}"
        fix += ", or run `ollama pull` with the name." if endpoint.family == "ollama" else "."
        return _refusal(said, fix, StopReason.UNKNOWN_MODEL)
    if status == 400 and error.says("does not support (thinking|chat)"):
        fix = "Drop --think, or use another model."
        return _refusal(said, fix, StopReason.UNSUPPORTED)
    return None


def _passing(
    status: int, said: str, wait_s: float | None, headers: Mapping[str, str]
) -> BatchrunError:
    hint = headers.get("x-should-retry")
    if status == 429:
        return RateLimited(said, wait_s)
    if status >= 500 and hint == "false":
        return Refused(f"{said} Run it again with --resume.", reason=Reason.SERVER_ERROR)
    if status in (504, 524):  # a gateway tired of waiting, as it may for one slow prompt
        return Dropped(said, wait_s)
    if status in (498, 502, 503, 529):
        return Unavailable(said, wait_s)
    if status >= 500 or status in (408, 409) or hint == "true":
        return TransientModelError(said, wait_s)
    return Refused(f"{said} Correct the job or its params.")
