"""Pictures in a tool's result. Its message holds them under `pictures`, beside its text."""

import base64
import hashlib
from collections.abc import Sequence

import msgspec

from batchrun.core.messages import Json, Reply, has_pictures

MAX_BASE64_CHARS = 5_000_000  # Anthropic's limit, the lowest
UNSEEN = "[These pictures cannot be shown to you.]"
# The kinds that every vendor takes. The content decides, since a wrong label is refused.
_KINDS = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8\xff", "image/webp": b"RIFF"}


class Picture(msgspec.Struct, frozen=True, gc=False):
    media_type: str
    content: str  # in base64
    reference: str  # what stands for the content in a trace

    def part(self, is_whole: bool) -> Json:
        """In OpenAI's chat shape."""
        url = f"data:{self.media_type};base64,{self.content if is_whole else self.reference}"
        return {"type": "image_url", "image_url": {"url": url}}


def picture_of(text: str) -> Picture | None:
    """None unless the base64 *text* is a picture that can be sent."""
    try:
        data = base64.b64decode(text) if len(text) <= MAX_BASE64_CHARS else b""
    except ValueError:
        return None
    for kind, start in _KINDS.items():
        if data.startswith(start):
            reference = f"<{len(data)} bytes, sha256 {hashlib.sha256(data).hexdigest()}>"
            return Picture(kind, base64.b64encode(data).decode(), reference)
    return None


def without_pictures(history: Sequence[Json | Reply]) -> list[Json | Reply]:
    return [
        _text_only(item) | {"content": f"{item['content']}\n{UNSEEN}"}
        if has_pictures(item)
        else item
        for item in history
    ]


def as_parts(history: Sequence[Json | Reply], is_whole: bool, apart: bool) -> list[Json | Reply]:
    """With each picture in its result or, *apart*, in a user's message after a step's results."""
    placed: list[Json | Reply] = []
    waiting: list[Json] = []
    for item in history:
        if waiting and not (isinstance(item, dict) and item["role"] == "tool"):
            placed.append({"role": "user", "content": waiting})
            waiting = []
        if has_pictures(item):
            parts = [picture.part(is_whole) for picture in item["pictures"]]
            item = _text_only(item)
            if apart:
                waiting += [{"type": "text", "text": f"From the call to {item['name']}:"}, *parts]
            else:
                item["content"] = [{"type": "text", "text": item["content"]}, *parts]
        placed.append(item)
    return [*placed, {"role": "user", "content": waiting}] if waiting else placed


def _text_only(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "pictures"}
