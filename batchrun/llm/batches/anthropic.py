"""Anthropic's Message Batches: the requests are the body of the call that makes the batch.

A batch takes no label. After a lost reply, any of the right size that is newer than the last one
seen beforehand may be ours, and only the ids in its results will tell.
"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from batchrun.llm.batches.calls import Calls, segment
from batchrun.llm.batches.vendor import NOT_RUN, Batch, BatchReply, State, Upload

_PATH = "/v1/messages/batches"
# A result has only the type of its error.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class _Batch(msgspec.Struct):
    id: str
    processing_status: str
    request_counts: dict[str, int]
    results_url: str | None = None


class _Page(msgspec.Struct):
    data: list[_Batch]  # the newest first
    has_more: bool | None = None


class _Result(msgspec.Struct):
    type: str
    message: Any = None
    error: Any = None


class _Line(msgspec.Struct):
    custom_id: str
    result: _Result


class Anthropic:
    most_requests = 100_000
    most_bytes = 256 * 10**6 - 100  # less what `create` puts around the entries

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def entry(self, batch: Batch, line: int, body: bytes) -> bytes:
        comma = b"," if line > 1 else b""
        return b'%s{"custom_id":"%s","params":%s}' % (comma, batch.custom_id(line).encode(), body)

    async def prepare(self, batch: Batch, entries: Upload) -> str:
        page = await self._calls.ask("GET", _PATH, _Page, limit=1)
        return page.data[0].id if page.data else ""

    async def create(self, batch: Batch, entries: Upload) -> str:
        upload = entries.between(b'{"requests":[', b"]}", "application/json")
        return await self._calls.make(_PATH, upload)

    async def find(self, batch: Batch) -> tuple[str | None, list[str]]:
        suspects: list[str] = []
        query: dict[str, str] = {}
        while True:
            page = await self._calls.ask("GET", _PATH, _Page, limit=100, **query)
            if not page.data or page.data[-1].id == query.get("after_id"):
                return None, suspects
            for each in page.data:
                if each.id == batch.handle:
                    return None, suspects
                if sum(each.request_counts.values()) == batch.requests:
                    suspects.append(each.id)
            if page.has_more is False:
                return None, suspects
            query["after_id"] = page.data[-1].id

    async def state(self, batch_id: str) -> State:
        said = await self._calls.ask("GET", path := f"{_PATH}/{segment(batch_id)}", _Batch)
        # The key goes with each call, so a URL that leads elsewhere is not followed.
        root, given = self._calls.endpoint.address.partition("?")[0], said.results_url or ""
        is_here = given.startswith(f"{root}/") and "?" not in given
        counts = said.request_counts
        return State(
            phase=said.processing_status,
            has_ended=said.processing_status == "ended",
            succeeded=counts.get("succeeded", 0),
            failed=sum(counts.get(kind, 0) for kind in ("errored", "canceled", "expired")),
            results=[given.removeprefix(root) if is_here else f"{path}/results"],
        )

    async def answers(self, state: State) -> AsyncGenerator[BatchReply]:
        async with contextlib.aclosing(self._calls.lines(state.results[0])) as lines:
            async for said in lines:
                line = self._calls.read(said, _Line)
                match line.result:
                    case _Result("succeeded", message):
                        yield BatchReply(line.custom_id, 200, message)
                    case _Result("errored", _, {"error": error} | error):
                        kind = str(error.get("type")) if isinstance(error, dict) else ""
                        body = {"type": "error", "error": error}
                        yield BatchReply(line.custom_id, _STATUSES.get(kind, 500), body)
                    case _:
                        yield BatchReply(line.custom_id, NOT_RUN, None)

    async def cancel(self, batch_id: str) -> None:
        await self._calls.ask("POST", f"{_PATH}/{segment(batch_id)}/cancel", object)

    async def tidy(self, batch: Batch) -> None:
        """No file was uploaded."""
