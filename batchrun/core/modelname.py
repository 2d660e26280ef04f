"""Model names: PROVIDER:NAME, split at the first colon."""

PROVIDERS = ("ollama", "openai", "openai-chat", "openai-responses", "anthropic", "local")

HOW_TO_NAME = (
    "Name one with -m, BATCHRUN_MODEL or `model` in batchrun.toml, as ollama:qwen3:0.6b, "
    "openai:NAME, anthropic:NAME or local (embedded, needs no server)."
)


def split(model: str) -> tuple[str, str]:
    provider, _, name = model.partition(":")
    return provider, name


def family(model: str) -> str:
    """The provider whose address and key the model uses."""
    return split(model)[0].partition("-")[0]


def qualify(model: str, default_provider: str | None = None) -> str:
    """Return *model* with its provider in front. Raises ValueError if there is none."""
    provider, name = split(model.strip())
    provider = provider.lower()
    if provider in PROVIDERS:
        if name:
            return f"{provider}:{name}"
        if provider == "local":
            return provider
        raise ValueError(f"{model!r} names no model. {HOW_TO_NAME}")
    if default_provider is None or not provider:
        raise ValueError(f"{model!r} names no provider. {HOW_TO_NAME}")
    return f"{default_provider}:{model.strip()}"
