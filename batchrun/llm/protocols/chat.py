"""Chat completions, as OpenAI and the many servers that imitate it speak them."""

from typing import Any

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import TransientModelError
from batchrun.core.messages import Finish, Json, Reply, Usage
from batchrun.llm import reading
from batchrun.llm.parts import as_chat
from batchrun.llm.profiles import Profile
from batchrun.llm.protocols.chat_fragments import Fragments, extras_in
from batchrun.llm.reading import Reader, ServerSaidError, is_thinking, text_in
from batchrun.llm.request import Request, effort
from batchrun.llm.schema_forms import offered_tools, schema_form
from batchrun.llm.tokens import cap_of
from batchrun.llm.usage import count, read_usage

PATH = "/chat/completions"
HISTORY_FIELD = "messages"


def build(request: Request) -> Json:
    query, profile, form = request.query, request.profile, schema_form(request)
    body: Json = {
        "model": request.model,
        "messages": [wire for item in request.turns() for wire in _messages(item, profile)],
        "stream": request.stream,
        "stream_options": {"include_usage": True} if request.stream else None,
        "temperature": query.temperature,
        "seed": query.seed,
    }
    if query.params.keys().isdisjoint(("max_tokens", "max_completion_tokens")):
        body[request.terms.cap_field or profile.cap_field] = cap_of(request)
    if tools := offered_tools(request, form):
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if form.is_json_object:
        body["response_format"] = {"type": "json_object"}
    elif form.schema is not None:
        shape: Json = {"name": "answer", "schema": form.schema}
        shape |= {"strict": True} if form.is_strict else {}
        body["response_format"] = {"type": "json_schema", "json_schema": shape}
    if request.think is not None:
        body |= _thinking(request.think, profile.think_by)
    return request.finish(body)


def _thinking(think: bool | str, think_by: str) -> Json:
    if think_by == "reasoning":
        return {"reasoning": {"enabled": think} if isinstance(think, bool) else {"effort": think}}
    if think_by == "thinking":
        level = {"reasoning_effort": think} if isinstance(think, str) else {}
        return {"thinking": {"type": "enabled" if think else "disabled"}, **level}
    fields: Json = {"reasoning_effort": effort(think)}
    if think_by == "template":  # where self-hosted models switch it
        fields["chat_template_kwargs"] = {"enable_thinking": bool(think)}
    return fields


def _messages(item: Json | Reply, profile: Profile) -> list[Json]:
    if isinstance(item, Reply):
        return list(map(_unsigned, item.echo) if item.follows_edit else item.echo)
    if isinstance(item.get("content"), list):
        item = item | {"content": list(map(as_chat, item["content"]))}
    if item["role"] == "tool":
        return [{key: item[key] for key in ("role", "tool_call_id", "content")}]
    if item["role"] == "developer":
        return [item | {"role": profile.developer_role}]
    if item["role"] == "assistant" and profile.echoes_reasoning:
        return [{"reasoning_content": ""} | item]
    return [item]


def _unsigned(turn: Json) -> Json:
    """Claude's signature covers all that came before it, also through a gateway."""
    details = turn.get("reasoning_details", ())
    if any(str(each.get("format")).startswith("anthropic") for each in details):
        return {name: value for name, value in turn.items() if not name.startswith("reasoning")}
    return turn


_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_MAX_CHOICES = 128


class ChatReader(Reader):
    """Reads the first choice. Each other one gets a reader too."""

    def begin(self) -> None:
        super().begin()
        self._fragments: Fragments | None = None
        self._reasoning_field = ""
        self._details: list[tuple[Json, list[str]]] = []
        self._open_details: dict[tuple[Any, Any], tuple[Json, list[str]]] = {}
        self._extra_content: Any = None
        self._is_refusal = False
        self._message: Json = {}
        self._others: dict[int, ChatReader] = {}
        self._logprobs: dict[str, list[msgspec.Raw]] = {}
        self._id: Any = None
        self._keeps_its_id = self._names_role_once = False

    def fold(self, frame: Json) -> None:
        choices = frame.get("choices") or ()
        if self._id is None:
            self.is_from_ollama = frame.get("system_fingerprint") == "fp_ollama"
        if usage := frame.get("usage"):
            self.usage.update(read_usage(usage))
        if groq := frame.get("x_groq"):
            self.usage.update(read_usage(groq.get("usage") or {}))
            if groq.get("error"):
                raise ServerSaidError(groq)
        if (timings := frame.get("timings")) and not self.usage.tokens:  # llama.cpp
            cached, fresh = count(timings.get("cache_n")), count(timings.get("prompt_n"))
            read = None if fresh is None else fresh + (cached or 0)
            self.usage.update(Usage(read, count(timings.get("predicted_n")), cached))
        if tier := frame.get("service_tier"):
            self.usage.service_tier = str(tier)[:30]
        for choice in choices:
            if usage := choice.get("usage"):  # Moonshot
                self.usage.update(read_usage(usage))
            if choice.get("error"):
                raise ServerSaidError(choice)
            if not (index := choice.get("index")):
                self._refuse_a_restart(frame.get("id"), choice)
                self._fold_choice(choice)
            elif 0 < index < _MAX_CHOICES:
                self._fold_other(index, choice)
        if self.is_ending:
            query = self.request.query
            asked = (
                count((query.batch_line.body if query.batch_line else query.params).get("n")) or 1
            )
            ended = sum(other.finish is not None for other in self._others.values())
            self.is_ending = ended >= max(asked - 1, len(self._others))

    def _refuse_a_restart(self, id: Any, choice: Json) -> None:
        """Some servers name the role, or a new id, in every frame. Any other does so at a start."""
        delta = choice.get("delta") or {}
        has_role, has_new_id = bool(delta.get("role")), bool(id and id != self._id)
        if not (has_role or has_new_id):  # as in nearly all frames
            self._keeps_its_id |= bool(id)
            self._names_role_once |= bool(delta)
            return
        opens_calls = delta.get("tool_calls") and not self._fragments
        is_opening = has_role and not choice.get("finish_reason")
        is_same_reply = id and not has_new_id and opens_calls
        if self.written and (
            (has_new_id and self._keeps_its_id and (has_role or not self.finish))
            or (is_opening and self._names_role_once and not is_same_reply and not self.finish)
        ):
            raise TransientModelError("The reply began again in its middle.")
        self._keeps_its_id |= bool(id) and not has_new_id
        self._id = id or self._id

    def _fold_other(self, index: int, choice: Json) -> None:
        other = self._others.get(index) or self._others.setdefault(index, ChatReader(self.request))
        other.written, other.held, other._needs_repair = 0, 0, self._needs_repair
        other._frame, other._values = self._frame, self._values
        other._fold_choice(choice)
        self._frame, self._values = other._frame, other._values
        self.written += other.written
        self.held += other.held
        self.is_ending = self.finish is not None and not self._went_on

    def _fold_choice(self, choice: Json) -> None:
        if delta := choice.get("delta"):
            self._fold_message(delta, is_whole=False)
        elif message := choice.get("message"):
            if self.text_parts or self.thinking_parts or self._fragments:
                # Some streams end with the whole message once more.
                had = {"content": self.text_parts, "tool_calls": self._fragments}
                had |= dict.fromkeys((*_REASONING_FIELDS, "reasoning_details"), self.thinking_parts)
                message = {k: v for k, v in message.items() if not had.get(k)}
            self._fold_message(message, is_whole=True)
        if isinstance(logprobs := choice.get("logprobs"), dict):
            self._fold_logprobs(logprobs)
        if reason := choice.get("finish_reason"):
            self.end("refusal" if self._is_refusal else reason, is_last_frame=False)
            # OpenRouter says `stop` of some endings that the vendor called a failure.
            native = choice.get("native_finish_reason")
            if native and reading.finish_of(str(native)) not in (Finish.UNKNOWN, Finish.STOP):
                self.end(native, is_last_frame=False)

    def _fold_message(self, message: Json, is_whole: bool) -> None:
        if content := message.get("content"):
            if isinstance(content, list):
                parts = [part if isinstance(part, dict) else {"text": part} for part in content]
                self.add(self.thinking_parts, text_in([p for p in parts if is_thinking(p)]))
                self._is_refusal |= any(part.get("type") == "refusal" for part in parts)
                content = text_in([part for part in parts if not is_thinking(part)])
            self.add(self.text_parts, content)
            if len(message) == 1:
                return
        if refusal := message.get("refusal"):
            self.add(self.text_parts, refusal)
            self._is_refusal = True
        for name in _REASONING_FIELDS:
            if isinstance(thought := message.get(name), str):
                self._reasoning_field = name if thought else self._reasoning_field or name
                if thought:
                    self.add(self.thinking_parts, thought)
                    break
        for detail in message.get("reasoning_details") or ():
            self._fold_detail(detail, is_whole)
        if extra := message.get("extra_content"):
            self._extra_content = extra
        fragments = message.get("tool_calls") or ()
        if not fragments and (function := message.get("function_call")):
            fragments = [{"function": function}]
        for fragment in [fragments] if isinstance(fragments, dict) else fragments:
            self._fragments = self._fragments or Fragments(self.tools)
            self.note(self._fragments.add(fragment, is_whole))
            if extras_in(fragment):
                self.keep_frame()

    def _fold_detail(self, detail: Json, is_whole: bool) -> None:
        """A signature holds only for its whole block, which OpenRouter streams in pieces."""
        key, field = (detail.get("index"), detail.get("type")), _text_field(detail)
        is_piece = not is_whole and key[0] is not None and "data" not in detail
        block = self._open_details.get(key) if is_piece else None
        if block is None or (block[0].get("signature") and detail.get(field)):
            self.keep_frame()
            self._details.append(block := (dict(detail), []))
            self._open_details[key] = block
        elif news := {k: v for k, v in detail.items() if v and k != field and not block[0].get(k)}:
            self.keep_frame()
            block[0].update(news)
        if isinstance(piece := detail.get(field), str) and piece:
            block[1].append(piece)
            self.held += len(piece)

    def _fold_logprobs(self, logprobs: Json) -> None:
        """They are held as text, which takes a fraction of the memory."""
        for name in ("content", "refusal"):
            if entries := logprobs.get(name):
                data = self.encoded(list(entries))[1:-1]
                self._logprobs.setdefault(name, []).append(msgspec.Raw(data))
                self.held += len(data)

    def turn(self) -> list[Json]:
        message: Json = {"role": "assistant", "content": "".join(self.text_parts)}
        if self._extra_content:
            message["extra_content"] = self._extra_content
        if self._details:
            message["reasoning_details"] = [
                {**detail, _text_field(detail): "".join(pieces)} if pieces else detail
                for detail, pieces in self._details
            ]
        if self._reasoning_field:
            message[self._reasoning_field] = "".join(self.thinking_parts)
        elif self.request.profile.echoes_reasoning:
            message["reasoning_content"] = ""
        for draft in self._fragments.settled() if self._fragments else ():
            if call := self.add_call(draft.id, draft.name, draft.arguments):
                # Arguments are written anew, since some servers refuse invalid JSON in the history.
                function = {"name": call.name, "arguments": jsontext.as_text(call.arguments)}
                made = {"id": call.id, "type": "function", "function": function, **draft.extra}
                message.setdefault("tool_calls", []).append(made)
        self._message = message
        return [message]

    def original(self) -> Json | None:
        if not self._others and not self._logprobs:
            return None
        choices = [self._choice(0)]
        for index, other in sorted(self._others.items()):
            if other.finish in (None, Finish.FAULT):
                raise ValueError(f"choice {index} has no end")
            other._values = self._values
            other.turn()
            self._values = other._values
            choices.append(other._choice(index))
        return {"choices": choices}

    def _choice(self, index: int) -> Json:
        message = self._message
        if self._is_refusal:
            message = {**message, "content": None, "refusal": message["content"]}
        words = {Finish.LENGTH: "length", Finish.REFUSED: "content_filter"}
        usual = "tool_calls" if self.calls else "stop"
        is_usual = self._is_refusal or self.finish in (Finish.STOP, Finish.CALLS)
        reason = usual if is_usual else words.get(self.finish or Finish.UNKNOWN, self.finish_reason)
        logprobs = {"content": None, "refusal": None, **self._logprobs} if self._logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}


def _text_field(detail: Json) -> str:
    return "summary" if detail.get("type") == "reasoning.summary" else "text"
