"""Token counts before a server has said: a request's size, and the cap for a job that sets none."""

import re

from msgspec.structs import replace

from batchrun.core.attachments import PDF
from batchrun.core.job import Query
from batchrun.core.messages import BYTES_PER_TOKEN
from batchrun.llm.failures import ErrorBody
from batchrun.llm.parts import as_chat, file_url, inline
from batchrun.llm.request import Request, Terms

_PICTURE_TOKENS = 1500  # servers scale a picture down, so its bytes say little
_PAGE_TOKENS, _PAGE_BYTES = 2000, 50_000


def guess_tokens(query: Query, body_bytes: int) -> int:
    """For a body that holds references to the job's attachments. Base64 is not text."""
    tokens = sum(_tokens(each.media_type, each.size_bytes) for each in query.attached)
    for message in query.messages:
        if isinstance(content := message.get("content"), list):
            for part in map(as_chat, content):
                url = part["image_url"]["url"] if part["type"] == "image_url" else file_url(part)
                if found := inline(url):
                    body_bytes -= len(found[1])
                    tokens += _tokens(found[0], len(found[1]) * 3 // 4)
    return tokens + max(body_bytes, 0) // BYTES_PER_TOKEN


def _tokens(media_type: str, size_bytes: int) -> int:
    if media_type == PDF:
        return _PAGE_TOKENS * (1 + size_bytes // _PAGE_BYTES)
    return _PICTURE_TOKENS if media_type.startswith("image/") else size_bytes // BYTES_PER_TOKEN


ASSUMED_TOKENS = 32_768  # the longest reply that budgets and estimates allow for, with no cap
_STREAMED_TOKENS = 128_000
_UNSTREAMED_TOKENS = 64_000  # a refusal of a batch takes hours to come
_LEAST_TOKENS = 256
_NAMES_A_CAP = r"max_(\w+_)?tokens|in the completion|can only afford"


def cap_of(request: Request) -> int | None:
    terms = request.terms
    if cap := request.query.max_tokens or terms.fitted_cap or terms.model_cap:
        return cap
    if request.endpoint.family == "anthropic" or request.profile.needs_cap:
        return _STREAMED_TOKENS if request.stream else _UNSTREAMED_TOKENS
    return None


def lowered(request: Request, said: ErrorBody, is_the_models: bool) -> Terms | None:
    """A lower cap, if that is what a refusal asks for, and the job has set none."""
    message = said.message.lower()
    if request.query.max_tokens or not re.search(_NAMES_A_CAP, message):
        return None
    sent = cap_of(request)
    if found := re.search(r"can only afford (\d+)", message):
        cap = int(found[1])
    elif not sent:
        return None
    elif found := re.search(r"(\d+) \+ \d+ > (\d+)", message):
        cap = int(found[2]) - int(found[1])
    else:
        named = [n for n in map(int, re.findall(r"\b\d{3,6}\b", message)) if n < sent]
        cap = max(named, default=sent // 2)
        if not is_the_models and len(named) > 1:  # the context's size, and the prompt's
            cap -= min(named)
        elif not is_the_models:
            cap //= 2
    if cap < _LEAST_TOKENS:
        return None
    return replace(request.terms, **{"model_cap" if is_the_models else "fitted_cap": cap})
