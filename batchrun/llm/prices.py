"""What a reply costs."""

import re
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from batchrun.core import modelname
from batchrun.core.messages import Usage
from batchrun.llm.endpoints import Endpoint

Price = Callable[[Usage], float]

# Names that mean a vendor's model even behind a gateway of the user's own.
_VENDOR_NAMES = {"openai": r"gpt-\d|chatgpt-|o\d(-|$)", "anthropic": "claude-"}


def find_price(
    model: str, endpoint: Endpoint, rates: tuple[float, ...] | None, is_runs_own: bool
) -> Price | None:
    """*rates* are for the run's own model, and for any other that has no known price."""
    if endpoint.family == "local":
        return lambda usage: 0.0
    given = partial(_at_rates, rates) if rates else None
    if given and is_runs_own:
        return given
    return _listed_price(modelname.split(model)[1], endpoint) or given


def saved_by_cache(price: Price, usage: Usage) -> float:
    uncached = replace(usage, cached_tokens=None, cache_write_tokens=None, hour_write_tokens=None)
    return price(uncached) - price(usage)


def _at_rates(rates: tuple[float, ...], usage: Usage) -> float:
    per_input, per_output, per_cached = (*rates, rates[0])[:3]
    cached = min(usage.cached_tokens or 0, usage.input_tokens or 0)
    fresh: float = (usage.input_tokens or 0) - cached
    if len(rates) > 2:  # the vendors that count writes charge a quarter more, or twice for an hour
        fresh += (usage.cache_write_tokens or 0) / 4 + (usage.hour_write_tokens or 0) * 3 / 4
    return (fresh * per_input + cached * per_cached + (usage.output_tokens or 0) * per_output) / 1e6


def _listed_price(name: str, endpoint: Endpoint) -> Price | None:
    if endpoint.family == "ollama":
        return None
    sources = [{"provider_api_url": endpoint.address}] if endpoint.url.startswith("https") else []
    sources += [{"provider_id": id} for id, known in _VENDOR_NAMES.items() if re.match(known, name)]
    for source in sources:
        price = partial(_from_data, name, source)
        try:
            price(Usage())
        except LookupError:
            continue
        return price
    return None


def _from_data(name: str, source: dict[str, str], usage: Usage) -> float:
    import genai_prices

    read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
    counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens or 0, read + written),
        output_tokens=usage.output_tokens or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=min(usage.hour_write_tokens or 0, written),
    )
    # Anthropic calls its dearer tier a speed.
    tier = dict.fromkeys(("service_tier", "speed"), usage.service_tier or "default")
    price = genai_prices.calc_price(counts, name, price_context=tier, **source)  # type: ignore[call-overload]
    return float(price.total_price)
