"""What the vendors' batch APIs have in common."""

from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, Protocol

import msgspec

NOT_RUN = 0  # in place of an HTTP status: expired, cancelled or left out


class Batch(msgspec.Struct, kw_only=True):
    """One submission, as the ledger has it from before its first byte is sent."""

    name: str  # ours. Each request's custom_id is this and its line's number.
    address: str
    model: str
    protocol: str
    requests: int
    size_bytes: int
    handle: str | None = None  # what `Vendor.prepare` returned
    sent_at: float | None = None  # when a call that may have made something was last completed
    suspects: list[str] | None = None  # ids that may be this batch's, after a lost reply
    id: str | None = None
    is_cancelled: bool = False
    leftovers: list[str] | None = None  # set by collecting: the vendor's files to delete

    @property
    def family(self) -> str:
        return "anthropic" if self.protocol == "anthropic" else "openai"

    def custom_id(self, line: int) -> str:
        return f"{self.name}-{line}"

    def line_of(self, custom_id: str) -> int | None:
        name, _, line = custom_id.rpartition("-")
        return int(line) if name == self.name and line.isdecimal() and len(line) < 10 else None


class State(msgspec.Struct, frozen=True, kw_only=True):
    """How a batch stands at the vendor."""

    phase: str  # in the vendor's words
    has_ended: bool
    succeeded: int
    failed: int
    results: list[str]  # paths
    files: list[str] = []
    rejections: list[Any] | None = None  # why the batch as a whole was not taken


class BatchReply(msgspec.Struct, frozen=True, gc=False):
    """What a live request would have got."""

    custom_id: str
    status: int
    body: Any


class Upload(msgspec.Struct, frozen=True):
    """A body too large to hold. `before_end` is called while the server cannot yet act on it."""

    pieces: Callable[[], Iterable[bytes]]
    size_bytes: int
    before_end: Callable[[], None]
    content_type: str = "application/json"

    def between(self, start: bytes, end: bytes, content_type: str) -> "Upload":
        def pieces() -> Iterable[bytes]:
            yield start
            yield from self.pieces()
            yield end

        size_bytes = len(start) + self.size_bytes + len(end)
        return Upload(pieces, size_bytes, self.before_end, content_type)


class Vendor(Protocol):
    most_requests: int
    most_bytes: int

    def entry(self, batch: Batch, line: int, body: bytes) -> bytes:
        """One request, as a submission holds it."""

    async def prepare(self, batch: Batch, entries: Upload) -> str:
        """The free part of a submission. Returns what `create` and `find` need of it."""

    async def create(self, batch: Batch, entries: Upload) -> str:
        """Returns the vendor's id."""

    async def find(self, batch: Batch) -> tuple[str | None, list[str]]:
        """After a lost reply: the batch's id if that is certain, and else the ids it may have."""

    async def state(self, batch_id: str) -> State: ...

    def answers(self, state: State) -> AsyncGenerator[BatchReply]: ...

    async def cancel(self, batch_id: str) -> None: ...

    async def tidy(self, batch: Batch) -> None:
        """Delete what a batch that was collected, or never made, has left at the vendor."""
