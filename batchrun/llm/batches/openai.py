"""OpenAI's Batch API: a file is uploaded, and a batch is made of it."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, Generic, TypeVar

import msgspec

from batchrun.core import jsontext
from batchrun.llm.batches.calls import Calls, Declined, segment
from batchrun.llm.batches.vendor import NOT_RUN, Batch, BatchReply, State, Upload
from batchrun.llm.protocols.registry import PROTOCOLS

_ENDED = ("completed", "failed", "expired", "cancelled")


class _File(msgspec.Struct):
    id: str
    filename: str | None = None


class _Counts(msgspec.Struct):
    completed: int = 0
    failed: int = 0


class _Errors(msgspec.Struct):
    data: list[Any] | None = None


class _Batch(msgspec.Struct):
    id: str
    status: str
    input_file_id: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: _Counts | None = None
    errors: _Errors | None = None


class _Response(msgspec.Struct):
    status_code: int
    body: Any = None


class _Line(msgspec.Struct):
    custom_id: str
    response: _Response | None = None
    error: Any = None


Listed = TypeVar("Listed", _File, _Batch)


class _Page(msgspec.Struct, Generic[Listed]):
    data: list[Listed]
    has_more: bool | None = None


class OpenAI:
    most_requests = 50_000
    most_bytes = 200 * 10**6

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def entry(self, batch: Batch, line: int, body: bytes) -> bytes:
        named = batch.custom_id(line).encode(), _route(batch).encode()
        return b'{"custom_id":"%s","method":"POST","url":"%s","body":%s}\n' % (*named, body)

    async def prepare(self, batch: Batch, entries: Upload) -> str:
        # No line of JSON begins with two hyphens, so any boundary will do.
        part = f"--{batch.name}\r\nContent-Disposition: form-data; name="
        start = (
            f'{part}"purpose"\r\n\r\nbatch\r\n'
            f'{part}"file"; filename="{_filename(batch)}"\r\n'
            "Content-Type: application/jsonl\r\n\r\n"
        )
        end, kind = f"\r\n--{batch.name}--\r\n", f"multipart/form-data; boundary={batch.name}"
        return await self._calls.make("/files", entries.between(start.encode(), end.encode(), kind))

    async def create(self, batch: Batch, entries: Upload) -> str:
        body = jsontext.encode(
            {
                "input_file_id": batch.handle,
                "endpoint": _route(batch),
                "completion_window": "24h",
                "metadata": {"batchrun": batch.name},
            }
        )
        upload = Upload(lambda: [body], len(body), entries.before_end)
        return await self._calls.make("/batches", upload)

    async def find(self, batch: Batch) -> tuple[str | None, list[str]]:
        async with contextlib.aclosing(self._list("/batches", _Page[_Batch])) as listed:
            async for each in listed:
                if each.input_file_id == batch.handle:
                    return each.id, []
        return None, []

    async def state(self, batch_id: str) -> State:
        said = await self._calls.ask("GET", f"/batches/{segment(batch_id)}", _Batch)
        counts, errors = said.request_counts or _Counts(), said.errors or _Errors()
        files = [file for file in (said.output_file_id, said.error_file_id) if file]
        return State(
            phase=said.status,
            has_ended=said.status in _ENDED,
            succeeded=counts.completed,
            failed=counts.failed,
            results=[f"/files/{segment(file)}/content" for file in files],
            files=files,
            rejections=(errors.data or []) if said.status == "failed" and not files else None,
        )

    async def answers(self, state: State) -> AsyncGenerator[BatchReply]:
        for path in state.results:
            async with contextlib.aclosing(self._calls.lines(path)) as lines:
                async for said in lines:
                    yield _answer(self._calls.read(said, _Line))

    async def cancel(self, batch_id: str) -> None:
        await self._calls.ask("POST", f"/batches/{segment(batch_id)}/cancel", object)

    async def tidy(self, batch: Batch) -> None:
        files = list(batch.leftovers or ())
        if batch.handle:
            files.insert(0, batch.handle)
        elif batch.sent_at:  # the reply to the upload was lost
            listed = self._list("/files", _Page[_File], purpose="batch")
            files = [each.id async for each in listed if each.filename == _filename(batch)]
        for file in files:
            try:
                await self._calls.ask("DELETE", f"/files/{segment(file)}", object)
            except Declined as exc:
                if not exc.is_missing:
                    raise

    async def _list(
        self, path: str, shape: type[_Page[Listed]], **query: str
    ) -> AsyncGenerator[Listed]:
        while True:
            page = await self._calls.ask("GET", path, shape, limit=100, **query)
            if not page.data or page.data[-1].id == query.get("after"):
                return
            for each in page.data:
                yield each
            if page.has_more is False:
                return
            query["after"] = page.data[-1].id


def _answer(line: _Line) -> BatchReply:
    if line.response:
        body = line.response.body or {"error": line.error}
        return BatchReply(line.custom_id, line.response.status_code, body)
    match line.error:
        case {"code": "batch_expired" | "batch_cancelled"} | None:
            return BatchReply(line.custom_id, NOT_RUN, None)
    return BatchReply(line.custom_id, 200, {"error": line.error})  # as an error within a stream is


def _route(batch: Batch) -> str:
    return "/v1" + PROTOCOLS[batch.protocol].PATH


def _filename(batch: Batch) -> str:
    return f"batchrun-{batch.name}.jsonl"
