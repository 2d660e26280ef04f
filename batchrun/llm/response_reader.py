"""Taking in a reply's bytes within bounds, so that no reply harms the jobs beside it.

Nothing here holds the event loop for long, and only a few large replies are in memory at once.
"""

import time
import traceback
from collections.abc import AsyncIterator, Iterator

import anyio
import anyio.lowlevel

from batchrun.core.errors import JobFailed
from batchrun.core.messages import Reply
from batchrun.core.result import Reason
from batchrun.core.threads import run_abandonable
from batchrun.llm.framing import Body, Frame
from batchrun.llm.reading import Reader

MAX_REPLY_BYTES = 64 * 2**20
# Of what is held, not of what has come: a stream spends some 60 bytes on each character.
_LARGE_BYTES = 2 * 2**20
_LARGE_AT_ONCE = 3
_THREAD_BYTES = 2**18
_TURN_S = 0.01
_CLOSE_GRACE_S = 0.25
_USAGE_GRACE_S = 2.0

_places = anyio.lowlevel.RunVar[anyio.Semaphore]("places for large replies")


class ResponseReader:
    """One reply. Use it in a `with` block, which frees what the reply held."""

    def __init__(self, reader: Reader, content_type: str) -> None:
        self._reader = reader
        self._body = Body(content_type)
        self._size = 0
        self._busy_s = 0.0
        self._place: anyio.Semaphore | None = None

    def __enter__(self) -> "ResponseReader":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._reader.is_ending:
            self._reader.written += self._body.held
        if self._size > _THREAD_BYTES:
            self._body.let_go()
            self._reader.let_go()
            while error:  # whose frames would hold the reply until the next garbage collection
                traceback.clear_frames(error.__traceback__)
                error = error.__cause__
        if self._place:
            self._place.release()

    async def read(self, chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            await self._take(chunk)
            if self._reader.is_ending and await self._drain(chunks):
                return
        await self._fold(self._body.close())

    async def reply(self) -> Reply:
        if self._reader.held > _THREAD_BYTES:
            return await run_abandonable(self._reader.reply)
        return self._reader.reply()

    async def _drain(self, chunks: AsyncIterator[bytes]) -> bool:
        """Wait a little for the usage and the body's end, which lets the connection be used again.

        Returns whether the reply is over. The shield keeps a whole answer from being lost to the
        job's deadline, which ends the wait all the same.
        """
        reader, now = self._reader, anyio.current_time()
        deadline = min(now + _USAGE_GRACE_S, anyio.current_effective_deadline())
        if reader.is_closed:
            deadline = min(deadline, now + _CLOSE_GRACE_S)
        with anyio.CancelScope(deadline=deadline, shield=True) as scope:
            async for chunk in chunks:
                if reader.is_closed:
                    await anyio.lowlevel.checkpoint()
                    continue
                await self._take(chunk)
                if not reader.is_ending:
                    return False
                if reader.is_closed:
                    scope.deadline = min(deadline, anyio.current_time() + _CLOSE_GRACE_S)
            if not reader.is_closed:
                await self._fold(self._body.close())
        # With time up in the midst of more content, the reply is not whole.
        return reader.is_ending or not scope.cancelled_caught

    async def _take(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size <= _THREAD_BYTES:  # as most replies are, and then no bound is near
            for frame in self._body.feed(chunk):
                self._reader.feed(frame)
            return
        if self._size > MAX_REPLY_BYTES:
            message = "The reply passed 64 MiB. Lower max_tokens, or check the server."
            raise JobFailed(Reason.SERVER_ERROR, message)
        if self._place is None and self._reader.held + self._body.held > _LARGE_BYTES:
            if (places := _places.get(None)) is None:
                _places.set(places := anyio.Semaphore(_LARGE_AT_ONCE))
            await places.acquire()
            self._place = places
        began = time.monotonic()
        await self._fold(self._body.feed(chunk))
        # A server that is ahead of us never makes a read wait, so the loop must be given its turn.
        self._busy_s += time.monotonic() - began
        if self._busy_s > _TURN_S:
            self._busy_s = 0.0
            await anyio.lowlevel.checkpoint()

    async def _fold(self, frames: Iterator[Frame]) -> None:
        for frame in frames:
            if len(frame) > _THREAD_BYTES:
                await self._fold_aside([frame])
            else:
                self._reader.feed(frame)

    async def _fold_aside(self, boxed: list[Frame]) -> None:
        # The thread takes the frame with it, or an error's traceback would keep it alive.
        await run_abandonable(lambda: self._reader.feed(boxed.pop()))
