"""Counting what each try used, and sending nothing once the run may spend no more."""

import msgspec

from batchrun.core.errors import RunStopped
from batchrun.core.messages import Reply, Usage
from batchrun.core.result import Spent, StopReason
from batchrun.core.stopping import Stop
from batchrun.traffic.exchange import Exchange, Sender
from batchrun.traffic.prices import Price


class Budget(msgspec.Struct, frozen=True):
    """What the run folder has spent, and may."""

    spent: Spent
    tokens: int | None
    usd: float | None
    stop: Stop

    def check(self) -> None:
        self.stop.check()
        if self.tokens is not None and self.spent.tokens >= self.tokens:
            used = f"{self.spent.tokens} tokens of its budget of {self.tokens}"
            raise RunStopped(StopReason.BUDGET, f"The run has used {used}. Raise --budget-tokens.")
        if self.usd is not None and self.spent.usd >= self.usd:
            used = f"${self.spent.usd:,.4f} of its budget of ${self.usd:,}"
            raise RunStopped(StopReason.BUDGET, f"The run has cost {used}. Raise --budget-usd.")


class Metered(msgspec.Struct, frozen=True, gc=False):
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
        counted = usage
        if usage.input_tokens is None and usage.output_tokens is None:
            if reply is None:
                return
            # The row says unknown, but budgets and --tpm must still hold, so they go by size.
            counted = Usage(exchange.ticket.guess, (len(reply.text) + len(reply.thinking)) // 4 + 1)
        cost = usage.cost_usd
        if cost is None and self.price:
            cost = self.price(counted)
            usage.cost_usd = cost if counted is usage else None
        self.usage.add(usage)
        self.budget.spent.tokens += counted.tokens
        self.budget.spent.usd += cost or 0.0
        exchange.tokens = counted.tokens
