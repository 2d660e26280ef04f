"""What a server's error means: try again, a refusal, this job's own fault, or the end of the run.

The words are read before the status, since servers disagree on which status a cause gets.
"""

import email.utils
import math
import re
import time
from collections.abc import Iterator, Mapping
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
from batchrun.llm.endpoints import PROXY_ADVICE, Endpoint

_MAX_CHARS = 20_000
_QUOTING = frozenset(
    {"body", "content", "failed_generation", "flagged_input", "input", "messages", "prompt"}
    | {"echo", "received", "request", "request_body"}
)
_CODING = frozenset({"code", "error_code", "error_type", "reason", "status", "type"})
_UNWANTED = (
    r"unsupported|not (currently )?(support|permit|allow|recogni[sz]ed)|n't support|unknown"
    r"|unrecogni[sz]ed|unexpected|extra_forbidden|extra (inputs|fields)|additional properties"
    r"|deprecated|unavailable|only (be set|1 is)|cannot both|does not match any"
)
# What comes after these words is what the server would take.
_NEAR = r"(?:(?!\bexpected\b|\buse\b|one of|(?:values|parameters|fields) are)[\s\S]){0,80}?"
THINKING = r"reasoning.?effort|\breasoning\b|\bthink(ing)?\b|\beffort\b"


class ErrorBody:
    def __init__(self, body: Any, asked: bytes = b"") -> None:
        error = body[0] if isinstance(body, list) and body else body
        if isinstance(error, dict):
            error = error.get("error") or error
        fields = error if isinstance(error, dict) else {}
        code, self._fields = fields.get("code"), fields
        self.status = code if isinstance(code, int) and 400 <= code < 600 else None
        self.message = str(fields.get("message") or fields.get("detail") or error or "no reason")
        if isinstance(about := fields.get("metadata"), dict) and about.get("raw"):
            self.message += f": {about['raw']}"  # a gateway's upstream, in its own words
        own = list(_own_fields("", body, depth=8))
        self.words = "\n".join(f"{name}: {text}" for name, text in own)[:_MAX_CHARS].lower()
        self._codes = "\n".join(text for name, text in own if name in _CODING).lower()
        self._asked = asked

    def says(self, pattern: str) -> bool:
        """Whether a code matches, or words that are not also the request's."""
        if re.search(pattern, self._codes[:_MAX_CHARS]):
            return True
        found = {match[0] for match in re.finditer(pattern, self.words)}
        asked = self._asked.lower() if found else b""
        return any(text.encode(errors="replace") not in asked for text in found)

    def for_the_trace(self, status: int, endpoint: Endpoint) -> dict[str, object]:
        def text(value: object) -> str:
            return endpoint.redact(jsontext.repair_text(str(value)))[:_MAX_CHARS]

        named = {name: self._fields.get(name) for name in ("type", "param", "code")}
        named = {name: text(value) for name, value in named.items() if value is not None}
        return {"status": status, "message": text(self.message), **named}

    def rejects(self, field: str) -> bool:
        """Whether it says that a field, given as a pattern, is not taken at all."""
        name = rf"\b({field})\b"
        return self.says(f"({_UNWANTED}){_NEAR}{name}|{name}{_NEAR}({_UNWANTED})")


def _own_fields(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list):
        yield name, "" if value is None else str(value)
    elif depth:
        pairs = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for _, (key, item) in zip(range(50), pairs, strict=False):
            if key not in _QUOTING:
                yield from _own_fields(key, item, depth - 1)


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
_MODERATED = (
    r"moderation|flagged|content[_ ]filter|_policy(\b|_violation)|responsibleaipolicy|exists risk"
)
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
    "rate_limit|resource_exhausted|too_many_requests": 429,
    "overloaded_error": 529,
    "request_too_large": 413,
    r"invalid_(request|prompt|argument)|image_\w+|\w+_image\w*": 400,
    r"_policy(\b|_violation)|content_filter": 400,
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
        self, said: str, error_body: ErrorBody, if_shared: RunStopped | None = None
    ) -> None:
        fixes = (fix for words, fix in _ADVICE.items() if error_body.says(words))
        super().__init__(said, next(fixes, "Correct the job or its params."), if_shared)
        self.error_body = error_body


class Overflow(JobFailed):
    """The request does not fit in the context, perhaps only with the reply that it allows."""

    def __init__(self, message: str, error_body: ErrorBody) -> None:
        super().__init__(Reason.CONTEXT_OVERFLOW, message)
        self.error_body = error_body


def overflow_advice(family: str) -> str:
    if family == "ollama":
        return "Raise --num-ctx, or shorten the job."
    return "Shorten the job, or serve the model with a larger context (ollama: takes --num-ctx)."


def classify(
    status: int, body: Any, headers: Mapping[str, str], endpoint: Endpoint, asked: bytes = b""
) -> BatchrunError:
    """The error for a reply of *status* to the request *asked*. *body* is parsed JSON or text."""
    said = ErrorBody(body, asked)
    error = _meaning(status, said, headers, endpoint, asked)
    if status >= 400:
        error.http_error = said.for_the_trace(status, endpoint)
    return error


def _meaning(
    status: int, error: ErrorBody, headers: Mapping[str, str], endpoint: Endpoint, asked: bytes
) -> BatchrunError:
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
    if status == 407:
        return RunStopped(StopReason.AUTH, f"A proxy wants a login. {said} {PROXY_ADVICE}")
    if status == 401 or error.says(_BAD_KEY):
        return _bad_key(said, endpoint)
    if 300 <= status < 400 or status in (405, 501):
        moved = f" It points to {place}." if (place := headers.get("location")) else ""
        fix = f"Check that {endpoint.address} is the API's own address.{endpoint.redact(moved)}"
        return _refusal(said, fix, StopReason.UNSUPPORTED)
    if lasting := _lasting(status, said, error, endpoint):
        return lasting
    if status in (400, 422) and headers.get("x-should-retry") != "true":
        return BadRequest(said, error)
    return _transient(status, said, wait_s, headers)


def in_its_words(status: int, error: ErrorBody, endpoint: Endpoint) -> str:
    said = jsontext.shorten(endpoint.redact(jsontext.repair_text(error.message))).rstrip(".")
    return f"HTTP {status}: {said}." if status != 200 else f"The reply held an error: {said}."


def _bad_key(said: str, endpoint: Endpoint) -> RunStopped:
    fix = f"{'Check' if endpoint.has_key else 'Set'} {endpoint.key_variable}."
    return RunStopped(StopReason.AUTH, f"{endpoint.address} refused the key. {said} {fix}")


def _refusal(said: str, fix: str, if_shared: StopReason) -> Refused:
    return Refused(said, fix, RunStopped(if_shared, f"{said} {fix}"))


def _lasting(status: int, said: str, error: ErrorBody, endpoint: Endpoint) -> Refused | None:
    """Refusals that would be the run's, if other jobs met them too."""
    if error.says(_NO_TOOLS):
        fix = "Pass --tools none, or use a model and server that support tools."
        return _refusal(said, fix, StopReason.UNSUPPORTED)
    if status == 403:
        fix = "If other jobs pass, a firewall may dislike this one's text."
        return Refused(said, fix, _bad_key(said, endpoint))
    if status == 404 or (status == 400 and error.says(_NO_MODEL)):
        fix = f"Check the model's name, and the address {endpoint.address}"
        fix += ", or run `ollama pull` with the name." if endpoint.family == "ollama" else "."
        return _refusal(said, fix, StopReason.UNKNOWN_MODEL)
    if status == 400 and error.says("does not support (thinking|chat)"):
        fix = "Drop --think, or use another model."
        return _refusal(said, fix, StopReason.UNSUPPORTED)
    return None


def _transient(
    status: int, said: str, wait_s: float | None, headers: Mapping[str, str]
) -> BatchrunError:
    hint = headers.get("x-should-retry")
    if status == 429:
        return RateLimited(said, wait_s)
    if status >= 500 and hint == "false":
        return Refused(said, "Run it again with --resume.", reason=Reason.SERVER_ERROR)
    if status in (504, 524):  # a gateway tired of waiting, as it may for one slow prompt
        return Dropped(said, wait_s)
    if status in (498, 502, 503, 529):
        return Unavailable(said, wait_s)
    if status >= 500 or status in (408, 409) or hint == "true":
        return TransientModelError(said, wait_s)
    return Refused(said, "Correct the job or its params.")
