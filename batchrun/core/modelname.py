"""Model names: PROVIDER:NAME, split at the first colon."""

from collections.abc import Collection

FORCING = {"openai-chat": "chat", "openai-responses": "responses"}  # openai, over that protocol

HOW_TO_NAME = (
    "Name one with -m, BATCHRUN_MODEL or `model` in batchrun.toml, as ollama:qwen3:0.6b, "
    "openai:NAME, anthropic:NAME or local (embedded, needs no server)."
)


def split(model: str) -> tuple[str, str]:
    provider, _, name = model.partition(":")
    return provider, name


def endpoint_of(model: str) -> str:
    """The name of the endpoint whose address and key the model uses."""
    provider = split(model)[0]
    return "openai" if provider in FORCING else provider


def tidy(model: str) -> str:
    provider, name = split(model.strip())
    return f"{provider.lower()}:{name}" if name else provider.lower()


def qualify(model: str, endpoints: Collection[str], default_provider: str | None = None) -> str:
    """Return *model* with its provider in front. Raises ValueError if there is none."""
    provider, name = split(tidy(model))
    if provider in endpoints or provider in FORCING:
        if name or provider == "local":
            return tidy(model)
        raise ValueError(f"{model!r} names no model. {HOW_TO_NAME}")
    if default_provider is None or not provider:
        known = f"The providers are {', '.join(endpoints)}; [endpoints] in --config adds more."
        raise ValueError(f"{model!r} names no provider. {HOW_TO_NAME} {known}")
    return f"{default_provider}:{model.strip()}"
