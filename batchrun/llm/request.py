"""What a request holds, the way that it takes, and helpers for writing its body."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec

from batchrun.core.attachments import prompt_at, with_parts
from batchrun.core.errors import JobFailed
from batchrun.core.job import Query, SharedStart
from batchrun.core.messages import Conversation, Json, Reply, ToolCall
from batchrun.core.pictures import as_parts
from batchrun.core.result import Reason
from batchrun.llm.calls import make_call
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.profiles import CLAUDE, Caching, Profile, caching_of

if TYPE_CHECKING:
    from batchrun.llm.reading import Reader

CACHE_MARKS = "cache_control"  # in `Terms.without`, for any vendor's


class Terms(msgspec.Struct, frozen=True, gc=False):
    """The fallbacks in use, for a server that refused the usual request."""

    without: frozenset[str] = frozenset()  # batchrun's own fields
    cap_field: str | None = None
    model_cap: int | None = None  # the most tokens that it lets this model write
    fitted_cap: int | None = None  # what fits beside this request, in the context or the credit
    only_json_object: bool = False
    think: bool | str | None = None  # in place of the job's
    thinking_type: str | None = None  # of Messages, in place of adaptive or disabled
    refused_levels: frozenset[str] = frozenset()


class Request(msgspec.Struct, frozen=True, gc=False):
    query: Query
    conversation: Conversation
    model: str  # without the provider
    endpoint: Endpoint
    stream: bool
    terms: Terms = Terms()
    schema_refusals: int = 0
    contents: tuple[str, ...] = ()  # the job's attachments in base64; without them, references
    has_whole_pictures: bool = False  # the same, for those in tools' results

    @property
    def profile(self) -> Profile:
        return self.endpoint.profile

    @property
    def think(self) -> bool | str | None:
        if "think" in self.terms.without:
            return None
        return self.query.think if self.terms.think is None else self.terms.think

    def finish(self, body: Json) -> Json:
        """Our fields that are set and not refused, under the job's own."""
        # A request line's temperature and seed are its own, even in translation.
        refused = self.terms.without - ({"seed", "temperature"} if self.query.batch_line else set())
        ours = {k: v for k, v in body.items() if v is not None and k not in refused}
        if (caching := self.caching) and not self.query.batch_line:
            ours |= caching.if_sent_again if self._is_sent_again else caching.if_not
        return merged(ours, self.query.params)

    @property
    def caching(self) -> Caching | None:
        if CACHE_MARKS in self.terms.without or self.endpoint.family in ("ollama", "local"):
            return None
        return CLAUDE if self.endpoint.family == "anthropic" else caching_of(self.model)

    @property
    def _is_sent_again(self) -> bool:
        """Writing to the cache costs extra, so a job that may end at once goes without."""
        query = self.query
        is_later_step = len(self.conversation.history) > len(query.messages)
        return bool(query.follow_ups or query.will_call or (is_later_step and query.tools))

    def turns(self) -> list[Json | Reply]:
        """The history behind one system message, since many chat templates allow no more."""
        items = self._with_attachments()
        if self.conversation.has_pictures:
            apart = self.endpoint.protocol(self.query) == "chat"  # whose results hold only text
            items = as_parts(items, self.has_whole_pictures, apart)
        history = iter(items)
        first: list[Json | Reply] = []
        if system := self.conversation.system:
            match self.conversation.history[0]:
                case {"role": "system", "content": str(given)}:
                    system = f"{given}\n\n{system}"
                    next(history)
            first.append({"role": "system", "content": system})
        turns = [*first, *history]
        if (shared := self.query.shared_start) and (caching := self.caching):
            at = max(0, shared.message + len(turns) - len(items))
            turns[at] = _marked(turns[at], shared, self.query, caching.mark)
        return turns

    def _with_attachments(self) -> Sequence[Json | Reply]:
        if not (attached := self.query.attached):
            return self.conversation.history
        contents = self.contents or [each.reference for each in attached]
        parts = [each.part(each.url(text)) for each, text in zip(attached, contents, strict=True)]
        history, at = list(self.conversation.history), prompt_at(self.query.messages)
        history[at] = with_parts(self.query.messages[at], parts)
        return history


def _marked(turn: Json | Reply, shared: SharedStart, query: Query, mark: Json) -> Json | Reply:
    own = query.messages[shared.message]["content"] if shared.message >= 0 else query.system
    if isinstance(turn, Reply) or not (own and isinstance(text := turn["content"], str)):
        return turn
    # What batchrun adds to a whole message, such as the schema, is shared too.
    end = len(text) if shared.chars == len(own) else max(0, text.find(own)) + shared.chars
    rest = [{"type": "text", "text": text[end:]}] if end < len(text) else []
    return turn | {"content": [{"type": "text", "text": text[:end], **mark}, *rest]}


class WireProtocol(NamedTuple):
    """How a protocol's requests are written and its replies read."""

    PATH: str
    HISTORY_FIELD: str
    build: Callable[[Request], Json]
    reader: Callable[[Request], "Reader"]


class Connection(Protocol):
    """The way to one server."""

    async def open(self) -> None:
        """Get ready for a request. This may take long, and is not charged to any job."""

    async def send(self, path: str, body: bytes, reader: "Reader") -> Reply: ...

    async def list_models(self) -> list[str] | None:
        """The models on offer, or None where the server does not say."""

    async def has_vision(self, model: str) -> bool | None:
        """What Ollama says of a model, or None if it does not."""

    async def aclose(self) -> None: ...


def given_calls(message: Json) -> list[ToolCall]:
    """The calls of an assistant message that came with the job."""
    return [
        make_call(call["id"], call["function"]["name"], call["function"].get("arguments"))
        for call in message.get("tool_calls", ())
    ]


def without_unset(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def merged(body: Json, params: Json) -> Json:
    """*params* over *body*, objects merged one level down."""
    for name, value in params.items():
        is_nested = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = body[name] | value if is_nested else value
    return body


def effort(think: bool | str | None) -> str | None:
    return ("medium" if think else "none") if isinstance(think, bool) else think


def cannot_send(what: str, provider: str) -> JobFailed:
    return JobFailed(Reason.BAD_REQUEST, f"{provider} cannot be sent {what}. Change the message.")
