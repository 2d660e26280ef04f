"""Counting what each try used, and sending nothing once the run may spend no more."""

import anyio
import msgspec

from batchrun.core.errors import RunStopped
from batchrun.core.messages import BYTES_PER_TOKEN, Reply, Usage
from batchrun.core.result import Spent, StopReason
from batchrun.core.stopping import Stop
from batchrun.llm.exchange import Exchange, Sender
from batchrun.llm.prices import Price, saved_by_cache
from batchrun.llm.tokens import ASSUMED_TOKENS


class Budget:
    """What the run folder has spent, and may.

    Each request in flight reserves its input and a reply as long as the longest so far. Others
    wait while the rest of the budget is reserved, so a run overshoots by about one request.
    """

    def __init__(self, spent: Spent, tokens: int | None, usd: float | None, stop: Stop) -> None:
        self.spent, self.tokens, self.usd, self.stop = spent, tokens, usd, stop
        self.longest_reply = 0  # in tokens
        self._reserved: dict[object, Spent] = {}
        self._queue = anyio.Lock(fast_acquire=True)
        self._released: anyio.Event | None = None

    async def reserve(self, holder: object, guess: int, cap: int, price: Price | None) -> None:
        """Wait for room for a request of *guess* input tokens. `release` must follow."""
        if self.tokens is None and self.usd is None:
            return
        async with self._queue:
            while self._reserved and self._is_all_reserved():
                self._released = anyio.Event()
                await self._released.wait()
        usage = Usage(guess, min(cap, self.longest_reply or ASSUMED_TOKENS))
        self._reserved[holder] = Spent(usage.tokens, price(usage) if price and self.usd else 0.0)

    def release(self, holder: object) -> None:
        if self._reserved.pop(holder, None) and self._released:
            self._released.set()

    def _is_all_reserved(self) -> bool:
        claims = (self.spent, *self._reserved.values())
        if self.tokens is not None and sum(each.tokens for each in claims) >= self.tokens:
            return True
        return self.usd is not None and sum(each.usd for each in claims) >= self.usd

    def check(self) -> None:
        self.stop.check()
        if self.tokens is not None and self.spent.tokens >= self.tokens:
            used = f"{self.spent.tokens} tokens of its budget of {self.tokens}"
            raise RunStopped(StopReason.BUDGET, f"The run has used {used}. Raise --budget-tokens.")
        if self.usd is not None and self.spent.usd >= self.usd:
            used = f"${self.spent.usd:,.4f} of its budget of ${self.usd:,}"
            raise RunStopped(StopReason.BUDGET, f"The run has cost {used}. Raise --budget-usd.")


class Metered(msgspec.Struct, frozen=True):
    inner: Sender
    budget: Budget
    price: Price | None
    usage: Usage  # the job's

    async def send(self, exchange: Exchange) -> Reply:
        self.budget.check()
        reply = None
        try:
            reply = await self.inner.send(exchange)
            return reply
        finally:
            # A reply that broke off may still have been paid for.
            self._count(reply.usage if reply else exchange.reader.usage, exchange, reply)

    def _count(self, usage: Usage, exchange: Exchange, reply: Reply | None) -> None:
        # The row has only what the server said. Budgets and --tpm must hold anyway, so where it
        # said nothing, or broke off before its last word, they go by size.
        counted, reader = usage, exchange.reader
        is_told = usage.output_tokens and (reply or reader.is_ending)
        if reader.error and usage.output_tokens == 1:
            is_told = False  # Messages opens with this count
        if not is_told and (reply or reader.written):
            read = usage.input_tokens or exchange.ticket.guess
            written = max(usage.output_tokens or 0, reader.written // BYTES_PER_TOKEN + 1)
            counted = msgspec.structs.replace(usage, input_tokens=read, output_tokens=written)
        elif not usage.tokens and usage.cost_usd is None:
            return
        cost = usage.cost_usd
        if cost is None and self.price:
            cost = self.price(counted)
            if usage.input_tokens is not None or usage.output_tokens is not None:
                usage.cost_usd = cost if counted is usage else self.price(usage)
        if self.price and (usage.cached_tokens or usage.cache_write_tokens):
            usage.cache_saved_usd = saved_by_cache(self.price, usage)
        self.usage.add(usage)
        if reply:
            self.budget.longest_reply = max(self.budget.longest_reply, counted.output_tokens or 0)
        self.budget.spent.tokens += counted.tokens
        self.budget.spent.usd += cost or 0.0
        exchange.tokens += counted.tokens
