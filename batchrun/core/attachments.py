"""Pictures and PDFs that go with a prompt.

A job and its trace hold only references. The content is read for each request, and
is sent only if it is what the job's fingerprint was made from.
"""

import base64
import hashlib
import os
from collections.abc import Sequence

import msgspec

from batchrun.core.errors import JobFailed
from batchrun.core.messages import Json
from batchrun.core.result import Reason

PDF = "application/pdf"


class Attachment(msgspec.Struct, frozen=True, gc=False):
    name: str
    media_type: str
    size_bytes: int
    sha256: str
    path: bytes = b""  # which may be no text

    @property
    def described(self) -> Json:
        return {field: getattr(self, field) for field in self.__struct_fields__[:-1]}

    @property
    def reference(self) -> str:
        """What stands for the content in a request that is not sent."""
        return f"<{self.name}: {self.size_bytes} bytes, sha256 {self.sha256}>"

    def url(self, content: str) -> str:
        return f"data:{self.media_type};base64,{content}"

    def part(self, url: str) -> Json:
        """In OpenAI's chat shape."""
        if self.media_type != PDF:
            return {"type": "image_url", "image_url": {"url": url}}
        stem = os.path.basename(self.name).removesuffix(".pdf")  # servers go by the ending
        return {"type": "file", "file": {"filename": f"{stem}.pdf", "file_data": url}}

    def read_base64(self) -> str:
        try:
            # Without waiting, should a pipe have taken its place.
            with open(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                content = file.read(self.size_bytes + 1) or b""
        except OSError as exc:
            raise self._failure(f"can no longer be read ({exc.strerror})") from exc
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise self._failure("has changed since the run began")
        return base64.b64encode(content).decode()

    def _failure(self, what: str) -> JobFailed:
        fix = "Once it is as it should be, use --retry-failed."
        return JobFailed(Reason.INVALID_JOB, f"attach: {self.name} {what}. {fix}")


def prompt_at(messages: Sequence[Json]) -> int:
    """The position of the message that attachments go with: the user's last, or -1."""
    return max((at for at, turn in enumerate(messages) if turn["role"] == "user"), default=-1)


def with_parts(message: Json, parts: list[Json]) -> Json:
    """They come first, since models answer better when the question follows the picture."""
    if isinstance(content := message["content"], str):
        content = [{"type": "text", "text": content}] if content else []
    return message | {"content": parts + content}
