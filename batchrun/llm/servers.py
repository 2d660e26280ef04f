"""The servers that a run's jobs name, each with its connection and its own gate."""

from collections.abc import Callable, Collection

import anyio

from batchrun.core import modelname
from batchrun.core.errors import UsageError
from batchrun.core.job import Query
from batchrun.llm.breaker import Breaker
from batchrun.llm.connection import HttpConnection
from batchrun.llm.endpoints import Endpoint, locate
from batchrun.llm.fallbacks import KnownFallbacks
from batchrun.llm.gate import Gate
from batchrun.llm.health import HealthChecks
from batchrun.llm.pace import Pace
from batchrun.llm.prices import Price, find_price
from batchrun.llm.profiles import PROFILES
from batchrun.llm.replicas import Replica, Replicas
from batchrun.llm.request import Connection
from batchrun.llm.route import Route
from batchrun.llm.sending import Warmup
from batchrun.llm.vision import Vision
from batchrun.settings.sources import Config

Say = Callable[[str], None]


class Server:
    """An endpoint in use: its replicas, and the gate that they share."""

    def __init__(self, name: str, model: str, config: Config, is_main: bool, say: Say) -> None:
        settings = config.settings
        self.row = row = (settings.endpoints or {}).get(name, {})
        endpoints = locate(name, config, is_main)
        self.endpoint = endpoints[0]
        usual = PROFILES.get(self.endpoint.family, self.endpoint.profile).concurrency
        self.has_own_workers = "concurrency" in row or len(endpoints) > 1
        self.most_jobs: int = row.get("concurrency", settings.concurrency or usual * len(endpoints))
        self.retries, self.stream = settings.retries, settings.stream
        pace = Pace(
            1 if self.endpoint.family == "local" else self.most_jobs,
            row.get("rpm", settings.rpm),
            row.get("tpm", settings.tpm),
        )
        breaker = Breaker(endpoints, settings.retries, settings.outage_timeout, say)
        self.gate = Gate(pace, breaker, settings.outage_timeout, say)
        replicas = [Replica(each, _connection(model, each, config, say)) for each in endpoints]
        self.replicas = Replicas(replicas, say)
        self.known_fallbacks = KnownFallbacks()
        self.vision = Vision()
        self.health = HealthChecks()
        self.warmup = Warmup()


class Servers:
    def __init__(self) -> None:
        self.by_model: dict[str, Server] = {}
        self.prices: dict[str, Price | None] = {}
        self._all: dict[str, Server] = {}

    @property
    def usual_concurrency(self) -> int:
        """Of the whole run, where -c does not say."""
        own = sum(server.most_jobs for server in self._all.values() if server.has_own_workers)
        shared = [server.most_jobs for server in self._all.values() if not server.has_own_workers]
        return max(own + max(shared, default=0), 1)

    def connect(self, models: Collection[str], config: Config, say: Say) -> None:
        """Check addresses, keys and prices. Nothing is sent yet."""
        settings = config.settings
        main = set(map(modelname.endpoint_of, [settings.model] if settings.model else models))
        if len(main) > 1 and (settings.base_url or settings.api_key_env or settings.header):
            raise UsageError(
                "--base-url, --api-key-env and --header need -m, to say whose they are."
            )
        for model in sorted(models):
            name = modelname.endpoint_of(model)
            if (key := model if name == "local" else name) not in self._all:
                self._all[key] = Server(name, model, config, name in main, say)
            server = self.by_model[model] = self._all[key]
            rates, is_given = settings.price, settings.model in (model, None)
            if "price" in server.row and not (rates and settings.model == model):
                rates, is_given = server.row["price"], True
            self.prices[model] = find_price(model, server.endpoint, rates, is_given)
            if settings.budget_usd is not None and self.prices[model] is None:
                raise UsageError(
                    f"--budget-usd needs a price, and {model} has none that is known. "
                    "Pass --price IN,OUT in dollars a million tokens, or use --budget-tokens."
                )

    def protocols_for_agents(self, model: str) -> list[str]:
        """What an outside agent may speak to *model*, the best first."""
        usual = (endpoint := self.by_model[model].endpoint).protocol(Query(model=model))
        if endpoint.family != "openai":
            return [usual if usual == "anthropic" else "chat"]  # which is translated
        is_fixed = modelname.split(model)[0] in modelname.FORCING
        is_fixed = is_fixed or modelname.endpoint_of(model) not in PROFILES
        return [usual] if is_fixed else [usual, "chat" if usual == "responses" else "responses"]

    async def aclose(self) -> None:
        with anyio.move_on_after(2, shield=True):
            for server in self._all.values():
                for replica in server.replicas.all:
                    await replica.connection.aclose()


def _connection(model: str, endpoint: Endpoint, config: Config, say: Say) -> Connection:
    if endpoint.family == "local":
        from batchrun.llm.embedded.connection import LocalConnection

        return LocalConnection(modelname.split(model)[1], config, say)
    return HttpConnection(Route(endpoint, config.environ), config.settings.stall_timeout)
