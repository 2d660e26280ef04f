"""Taking an ended batch's replies into the ledger, and paying for them, as one change."""

import contextlib
import json

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import Refused, RunStopped, TransientModelError
from batchrun.core.job import Query
from batchrun.core.messages import BYTES_PER_TOKEN, Conversation, Usage
from batchrun.core.result import Spent, StopReason
from batchrun.llm import failures
from batchrun.llm.batches.calls import QUEUE_IS_FULL
from batchrun.llm.batches.queue import Queue
from batchrun.llm.batches.vendor import NOT_RUN, Batch, BatchReply, State, Vendor
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.failures import ErrorBody
from batchrun.llm.prices import Price
from batchrun.llm.protocols.registry import PROTOCOLS
from batchrun.llm.request import Request

MOST_OPEN = "most_open"  # a fact: how many requests the account's queue has been found to hold
_DOWNLOADS = 3


class Collector:
    """For one batch. `trouble` is why the run should submit nothing more, if it should not."""

    def __init__(
        self, batch: Batch, queue: Queue, endpoint: Endpoint, price: Price | None, spent: Spent
    ) -> None:
        self.trouble: RunStopped | None = None
        self._batch, self._queue, self._endpoint = batch, queue, endpoint
        self._price, self._spent = price, spent
        # A reply is paid for even if its job has gone from the file.
        self._request = Request(Query(), Conversation(None, [], []), "", endpoint, False)
        self._downloads = 0

    async def collect(self, vendor: Vendor, state: State) -> None:
        """After a TransientModelError nothing has changed, and this may be called again."""
        batch, queue, spent = self._batch, self._queue, replace(self._spent)
        with queue.change():
            files = []
            if state.rejections is not None:
                self._take_rejections(state.rejections)
            elif await self._take_answers(vendor, state, spent):
                files = state.files
            queue.note_spent(spent)
            queue.put(replace(batch, leftovers=files))
        batch.leftovers = files
        queue.catch_up(self._spent)

    async def _take_answers(self, vendor: Vendor, state: State, spent: Spent) -> bool:
        """Returns whether as many came as the vendor has counted."""
        batch, queue = self._batch, self._queue
        came = served = 0
        shared: RunStopped | None = None
        async with contextlib.aclosing(vendor.answers(state)) as answers:
            async for answer in answers:
                if answer.status == NOT_RUN or not (line := batch.line_of(answer.custom_id)):
                    continue
                is_served = answer.status == 200 and not _holds_error(answer)
                text = json.dumps(answer.body)
                body = (text if is_served else self._endpoint.redact(text)).encode()
                if (guess := queue.answer(batch, line, answer.status, body)) is None:
                    continue
                came += 1
                served += is_served
                self._pay(answer, Usage(guess, len(body) // BYTES_PER_TOKEN), is_served, spent)
                match is_served or self._classify(answer.status, answer.body):
                    case RunStopped() as cause:
                        self.trouble = cause
                    case Refused(if_shared=cause) if cause:
                        shared = cause
        self._downloads += 1
        if came < state.succeeded and self._downloads < _DOWNLOADS:
            raise TransientModelError(f"{came:,} of {state.succeeded:,} results arrived.")
        if shared and not served:  # such as an unknown model, which is no job's fault
            self.trouble = shared
            queue.unanswer(batch)
        if not (batch.is_cancelled or self.trouble):
            queue.expire_open(batch)
        return came >= state.succeeded

    def _pay(self, answer: BatchReply, by_size: Usage, is_served: bool, spent: Spent) -> None:
        reader = PROTOCOLS[self._batch.protocol].reader(self._request)
        reader.salvage_usage(answer.body)
        usage = reader.usage
        if is_served and not usage.tokens:  # budgets must hold anyway
            usage = replace(by_size, cost_usd=usage.cost_usd)
        spent.tokens += usage.tokens
        if usage.cost_usd is not None:
            spent.usd += usage.cost_usd
        elif self._price and usage.tokens:
            spent.usd += self._price(usage)

    def _take_rejections(self, errors: list[object]) -> None:
        """The batch did not run. A request that is named fails, and the others go again."""
        batch, queue = self._batch, self._queue
        for error in errors or [None]:
            body = {"error": error or "no reason"}
            error_body = ErrorBody(body)
            said = failures.in_its_words(400, error_body, self._endpoint).partition(": ")[2]
            rejected = f"The batch {jsontext.shorten(batch.id or '', 80)} was rejected: {said}"
            if error_body.says(QUEUE_IS_FULL):
                self.trouble = shorten_queue(queue, batch, rejected)
                return
            match self._classify(400, body), error:
                case (RunStopped() as cause, _) | (Refused(if_shared=RunStopped() as cause), _):
                    self.trouble = cause
                case _, {"line": int(line)} if 1 <= line <= batch.requests:
                    queue.answer(batch, line, 400, self._endpoint.redact(json.dumps(body)).encode())
                case _:
                    fix = "Correct that, or run without --batch."
                    self.trouble = RunStopped(StopReason.UNSUPPORTED, f"{rejected} {fix}")
        if self.trouble:
            queue.unanswer(batch)

    def _classify(self, status: int, body: object) -> Exception:
        return failures.classify(status, body, {}, self._endpoint)


def shorten_queue(queue: Queue, batch: Batch, rejected: str) -> RunStopped | None:
    """An account may have only so many tokens waiting, and is not told how many."""
    others = sum(b.requests for b in queue.batches if b is not batch and b.leftovers is None)
    if batch.requests > 1 or others:
        queue.note(MOST_OPEN, max(1, others + batch.requests // 2))
        return None
    queue.note(MOST_OPEN, 0)  # the queue is full of someone else's work
    fix = "Wait for the account's other batches to end."
    return RunStopped(StopReason.RATE_LIMITED, f"{rejected} {fix}")


def _holds_error(answer: BatchReply) -> bool:
    return not isinstance(answer.body, dict) or bool(answer.body.get("error"))
