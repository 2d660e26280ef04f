"""Parameter fallbacks: sending a refused request again without what the server objects to.

What to leave out is judged by the server's own words. A form that it took is used from then on.
"""

import hashlib
import re
from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import Refused
from batchrun.core.messages import Json, Recorder, Reply
from batchrun.llm import tokens
from batchrun.llm.failures import THINKING, BadRequest, ErrorBody, Overflow
from batchrun.llm.protocols.registry import build_body, line_warnings
from batchrun.llm.request import CACHE_MARKS, Request, Terms, effort
from batchrun.llm.schema_forms import schema_form

# Fields that nobody asked for, each with the words by which a server may name it.
_SPARE = {
    "chat_template_kwargs": "chat_template_kwargs|enable_thinking",
    "stream_options": "stream_options|include_usage",
    CACHE_MARKS: r"cache_control|prompt caching|prompt_cache_\w+",
    "include": r"include|encrypted.content",
    "store": "store",
}
_MUST_THINK = r"\bnone\b|disabled|mandatory|budget 0|thinking mode"
_CAPS = ("max_tokens", "max_completion_tokens")
_LEVELS = ("none", "minimal", "low", "default", "medium", "high", "xhigh", "max")


def other_terms(request: Request, body: Json, said: ErrorBody) -> Iterator[Terms]:
    """Terms that would meet the refusal of *body*, the cheapest first."""
    terms = request.terms
    for cap, other in (_CAPS, _CAPS[::-1]):
        if cap in body and terms.cap_field is None and said.rejects(cap):
            yield replace(terms, cap_field=other)
    for name, words in (_SPARE | {name: name for name in request.profile.may_lack}).items():
        if (name in body or name == CACHE_MARKS) and said.rejects(words):
            yield replace(terms, without=terms.without | {name})
    is_its_own = said.says(r"invalid (json.)?schema|in context=")  # other schemas may pass
    if "response_format" in body and not is_its_own and said.rejects("response.format|json_schema"):
        yield replace(terms, only_json_object=True)
    if said.says(rf"({THINKING})(\W+\w+|\W*$)"):
        yield from _other_thinking(request, body, said)


def _other_thinking(request: Request, body: Json, said: ErrorBody) -> Iterator[Terms]:
    terms, think = request.terms, request.think
    if said.says("tools with reasoning"):
        if think is None:  # where thinking was asked for, the user must choose
            yield replace(terms, think=False)
        return
    if think is None:
        return
    if "chat_template_kwargs" in body and isinstance(think, bool):
        yield replace(terms, without=terms.without | {"reasoning_effort"})
    if not think and said.says("between_tools"):
        yield replace(terms, thinking_type="between_tools")
    if think and said.rejects("adaptive|effort parameter|output_config"):
        yield replace(terms, thinking_type="enabled")

    level = str(effort(think))
    tried = terms.refused_levels | {level}
    offered = set(re.findall(r"[a-z_]+", said.words)).intersection(_LEVELS) - tried
    if "low" not in offered and not {"none", "default"} <= offered | {level}:
        offered -= {"default", "max"}  # as mere words
    if think:
        offered -= {"none"}
    elif not offered and re.search(_MUST_THINK, said.words):
        offered = {"low"} - tried
    if offered:
        wanted = _LEVELS.index(effort(request.query.think) or "none")
        nearest = min(sorted(offered), key=lambda each: abs(_LEVELS.index(each) - wanted))
        yield replace(terms, think=nearest, refused_levels=tried)
    elif not request.query.think and said.rejects(THINKING):
        yield replace(terms, without=terms.without | {"think"})


def changes(request: Request) -> dict[str, bool]:
    """What the terms do to this request, and whether each may change the answer."""
    terms, query = request.terms, request.query
    notes = {}
    for name in sorted(terms.without - {"think"} - query.params.keys()):
        if name not in request.profile.may_lack:
            notes[f"The server refuses {name}, so it was left out."] = False
        elif getattr(query, name) is not None and not query.batch_line:
            notes[f"The model refuses --{name}, so it was left out."] = True
    if terms.cap_field:
        notes[f"The server wants the cap on tokens as {terms.cap_field}."] = False
    if cap := terms.fitted_cap or terms.model_cap:
        notes[f"The server allows a reply of at most {cap} tokens."] = False
    if terms.thinking_type:
        notes[f"The model takes --think as the thinking type {terms.thinking_type}."] = False
    if "think" in terms.without or {"chat_template_kwargs", "reasoning_effort"} <= terms.without:
        notes["The model refuses --think, so it thought as it does by default."] = True
    elif terms.think is False:
        fix = "Use openai-responses:NAME to have both."
        notes[f"The model cannot think beside tools here, so it did not. {fix}"] = True
    elif terms.think:
        asked = str(query.think).lower()
        notes[f"The model refuses --think {asked}, so it got {terms.think}."] = asked != "true"
    return notes


_MAX_CONCESSIONS = 8
_USUAL = Terms()

Send = Callable[[Request, Callable[[Refused], bool]], Awaitable[Reply]]


class KnownFallbacks:
    """What one server has taken."""

    def __init__(self) -> None:
        self._terms: dict[tuple[object, ...], Terms] = {}
        self._schema_refusals: dict[tuple[str, bytes], int] = {}

    def apply(self, request: Request) -> Request:
        if not self._terms:
            return request
        terms = self._terms.get(_setting(request), request.terms)
        refusals = self._schema_refusals.get(_schema(request), 0)
        return replace(request, terms=terms, schema_refusals=refusals)

    def remember(self, request: Request) -> None:
        self._terms[_setting(request)] = replace(request.terms, fitted_cap=None)
        if request.schema_refusals:
            self._schema_refusals[_schema(request)] = request.schema_refusals


def _setting(request: Request) -> tuple[object, ...]:
    """What a model refuses depends on these: some take a temperature only while not thinking."""
    query = request.query
    has_tools = bool(request.conversation.tools or (query.batch_line and query.batch_line.tools))
    # A job's own fields can be why ours were refused.
    own = (*sorted(query.params), query.batch_line is None)
    return request.model, request.endpoint.protocol(query), query.think, has_tools, own


def _schema(request: Request) -> tuple[str, bytes]:
    return request.model, hashlib.sha256(jsontext.encode(request.conversation.schema)).digest()


class Fallbacks:
    """One job's requests."""

    def __init__(self, known_fallbacks: KnownFallbacks, record: Recorder) -> None:
        self._known = known_fallbacks
        self._record = record
        self._told: set[str] = set()

    async def reply(self, request: Request, send: Send) -> Reply:
        request, left = self._known.apply(request), _MAX_CONCESSIONS
        fallback: Request | None

        def has_fallback(refusal: Refused) -> bool:
            nonlocal fallback
            fallback = _fallback(request, refusal) if left else None
            return fallback is not None

        while True:
            fallback, warnings = None, self._tell(request)
            try:
                reply = await send(request, has_fallback)
                break
            except Refused as exc:
                if fallback is None:
                    raise
                self._record("retry", {"error": str(exc)})
                request, left = fallback, left - 1
            except Overflow as exc:
                if not (left and (terms := tokens.lowered(request, exc.error_body, False))):
                    raise
                self._record("retry", {"error": str(exc)})
                request, left = replace(request, terms=terms), left - 1
        if left < _MAX_CONCESSIONS:
            self._known.remember(request)
        return replace(reply, warnings=(*reply.warnings, *warnings)) if warnings else reply

    def _tell(self, request: Request) -> list[str]:
        """Put what is new in the trace, and return what the row should warn of."""
        is_plain = request.query.batch_line is None and request.conversation.schema is None
        if is_plain and request.terms == _USUAL:  # as most are, and then none of these has a note
            return []
        notes = changes(request) | dict.fromkeys(line_warnings(request), True)
        if not request.query.batch_line and (shortfall := schema_form(request).shortfall):
            notes[f"The server does not enforce the schema: {shortfall}."] = False
        for note in notes:
            if note not in self._told:
                self._told.add(note)
                self._record("concession", {"text": note})
        return [note for note, matters in notes.items() if matters]


def _fallback(request: Request, refusal: Refused) -> Request | None:
    if isinstance(refusal, BadRequest) and not refusal.error_body.rejects("max_tokens"):
        is_the_models = not (refusal.if_shared or refusal.error_body.says("context|credit"))
        if terms := tokens.lowered(request, refusal.error_body, is_the_models):
            return replace(request, terms=terms)
    if refusal.if_shared:
        return None
    protocol = request.endpoint.protocol(request.query)
    body = build_body(protocol, request)
    others = _others(request, body, refusal)
    return next((other for other in others if build_body(protocol, other) != body), None)


def _others(request: Request, body: Json, refusal: Refused) -> Iterator[Request]:
    if isinstance(refusal, BadRequest):
        for terms in other_terms(request, body, refusal.error_body):
            yield replace(request, terms=terms)
    # Each server has its own subset of JSON Schema, and its own words for what falls outside.
    if not request.query.batch_line:
        yield replace(request, schema_refusals=request.schema_refusals + 1)
