"""The servers that a run's jobs name, each with its connection and its own gate."""

from collections.abc import Callable, Collection

import anyio

from batchrun.core import modelname
from batchrun.core.errors import UsageError
from batchrun.providers.endpoints import Endpoint, locate
from batchrun.providers.request import Connection
from batchrun.settings.sources import Config
from batchrun.traffic.gate import Gate
from batchrun.traffic.prices import Price, find_price
from batchrun.traffic.rules import Rules


def default_concurrency(family: str) -> int:
    return 2 if family in ("ollama", "local") else 32


class Server:
    def __init__(
        self,
        endpoint: Endpoint,
        connection: Connection,
        rules: Rules,
        most_jobs: int,
        say: Callable[[str], None],
    ) -> None:
        self.endpoint = endpoint
        self.connection = connection
        self.rules = rules
        self.most_jobs = most_jobs
        self.gate = Gate(endpoint, rules, say)
        self.refused_schemas: set[tuple[str, bytes]] = set()


class Servers:
    def __init__(self) -> None:
        self.by_model: dict[str, Server] = {}
        self.prices: dict[str, Price | None] = {}

    def connect(self, models: Collection[str], config: Config, say: Callable[[str], None]) -> None:
        """Check addresses, keys and prices. Nothing is sent yet."""
        settings = config.settings
        families = set(map(modelname.family, [settings.model] if settings.model else models))
        if len(families) > 1 and (settings.base_url or settings.api_key_env):
            raise UsageError("--base-url and --api-key-env need -m, to say whose they are.")
        shared: dict[str, Server] = {}
        for model in sorted(models):
            family = modelname.family(model)
            key = model if family == "local" else family
            if key not in shared:
                endpoint = locate(family, settings, config.environ, is_main=family in families)
                widest = settings.concurrency or default_concurrency(family)
                rules = Rules(
                    concurrency=1 if family == "local" else widest,
                    retries=settings.retries,
                    outage_timeout_s=settings.outage_timeout,
                    rpm=settings.rpm,
                    tpm=settings.tpm,
                    stream=settings.stream,
                )
                connection = _connection(model, endpoint, config, say)
                shared[key] = Server(endpoint, connection, rules, widest, say)
            self.by_model[model] = shared[key]
            is_own = settings.model in (model, None)
            self.prices[model] = find_price(model, shared[key].endpoint, settings.price, is_own)
            if settings.budget_usd is not None and self.prices[model] is None:
                raise UsageError(
                    f"--budget-usd needs a price, and {model} has none that is known. "
                    "Pass --price IN,OUT in dollars a million tokens, or use --budget-tokens."
                )

    async def aclose(self) -> None:
        with anyio.move_on_after(2, shield=True):
            for server in set(self.by_model.values()):
                await server.connection.aclose()


def _connection(
    model: str, endpoint: Endpoint, config: Config, say: Callable[[str], None]
) -> Connection:
    if endpoint.family == "local":
        from batchrun.providers.embedded.connection import LocalConnection

        return LocalConnection(modelname.split(model)[1], config.environ, say)
    from batchrun.providers.http import HttpConnection
    from batchrun.providers.transport import Transport

    transport = Transport(endpoint, config.environ, config.settings.stall_timeout)
    return HttpConnection(endpoint, transport)
