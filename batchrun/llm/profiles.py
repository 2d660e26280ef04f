"""What each known server is, needs and refuses. Adding a vendor is adding a row.

A row's name goes before the colon in a model's name. None may be the name of an Ollama model, such
as mistral, since a line's "mistral:7b" means that model.
"""

import functools
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Literal

import msgspec

from batchrun.core.messages import Json


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults describe a self-hosted server such as vLLM or llama.cpp."""

    protocol: Literal["chat", "responses", "anthropic", "ollama", "local"] = "chat"
    base_url: str = ""
    url_variable: str = ""
    key_variable: str = ""
    token_variable: str = ""  # of a bearer token, which stands in for a key that is not set
    header_variables: tuple[tuple[str, str], ...] = ()
    announces_limits: bool = False  # so one request goes first, to learn them
    hosts: tuple[str, ...] = ()  # patterns; they need a key, and get this row under any name
    default_path: str = ""  # for an address that has none
    concurrency: int = 32
    lists_models: bool = True  # by the names that requests use
    cap_field: str = "max_tokens"
    needs_cap: bool = False  # without one, it cuts replies far below what its models can write
    think_by: Literal["template", "effort", "reasoning", "thinking"] = "template"
    echoes_reasoning: bool = False  # it wants reasoning_content back, even when empty
    schema_with_tools: bool = False  # elsewhere, constrained output keeps a model from calling any
    schemas: Literal["as_given", "strict", "json_object"] = "as_given"
    developer_role: str = "developer"
    # Settings that some of its models do not have. Such a model runs without, and its rows warn.
    may_lack: tuple[Literal["temperature", "seed"], ...] = ()


class Caching(msgspec.Struct, frozen=True, kw_only=True):
    """How a vendor that charges for writing to its prompt cache is told what to write."""

    models: str  # a pattern, since a gateway passes these fields on
    mark: Json  # on the part with which a shared start ends
    if_sent_again: Json = {}  # in a request that the next will begin with
    if_not: Json = {}


_EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
CLAUDE = Caching(models=r"(.*/)?claude-", mark=_EPHEMERAL, if_sent_again=_EPHEMERAL)
CACHING = (
    CLAUDE,
    Caching(
        models=r"(.*/)?gpt-(5\.([6-9]|\d\d)|[6-9])",
        mark={"prompt_cache_breakpoint": {"mode": "explicit"}},
        if_not={"prompt_cache_options": {"mode": "explicit"}},
    ),
)


_OPENAI = Profile(
    protocol="responses",
    base_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variable="OPENAI_API_KEY",
    header_variables=(
        ("openai-organization", "OPENAI_ORG_ID"),
        ("openai-project", "OPENAI_PROJECT_ID"),
    ),
    announces_limits=True,
    hosts=("api.openai.com", "*.api.openai.com"),
    cap_field="max_completion_tokens",  # reasoning models refuse the old name
    think_by="effort",
    schema_with_tools=True,
    schemas="strict",
    may_lack=("temperature",),
)

PROFILES: Mapping[str, Profile] = {
    "ollama": Profile(
        protocol="ollama",
        base_url="127.0.0.1",
        url_variable="OLLAMA_HOST",
        key_variable="OLLAMA_API_KEY",
        concurrency=2,
    ),
    "local": Profile(protocol="local", concurrency=2),
    "openai": _OPENAI,
    "anthropic": Profile(
        protocol="anthropic",
        base_url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        key_variable="ANTHROPIC_API_KEY",
        token_variable="ANTHROPIC_AUTH_TOKEN",
        announces_limits=True,
        hosts=("api.anthropic.com",),
        schema_with_tools=True,
        may_lack=("temperature",),
    ),
    "azure": msgspec.structs.replace(
        _OPENAI,
        base_url="",
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_variable="AZURE_OPENAI_API_KEY",
        header_variables=(),
        hosts=(
            "*.openai.azure.com",
            "*.openai.azure.us",
            "*.cognitiveservices.azure.com",
            "*.api.cognitive.microsoft.com",
            "*.services.ai.azure.com",
        ),
        default_path="/openai/v1",
        lists_models=False,  # it lists what could be deployed, and requests name a deployment
    ),
    "openrouter": Profile(
        base_url="https://openrouter.ai/api/v1",
        key_variable="OPENROUTER_API_KEY",
        hosts=("openrouter.ai", "*.openrouter.ai"),
        think_by="reasoning",
    ),
    "gemini": Profile(
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variable="GEMINI_API_KEY",
        hosts=("*.googleapis.com",),
        think_by="effort",
        may_lack=("seed",),
    ),
    "deepseek": Profile(
        base_url="https://api.deepseek.com/v1",
        key_variable="DEEPSEEK_API_KEY",
        hosts=("api.deepseek.com",),
        needs_cap=True,
        think_by="thinking",
        echoes_reasoning=True,
        schemas="json_object",
        developer_role="system",
    ),
    "groq": Profile(
        base_url="https://api.groq.com/openai/v1",
        key_variable="GROQ_API_KEY",
        announces_limits=True,
        hosts=("api.groq.com",),
        cap_field="max_completion_tokens",
        think_by="effort",
    ),
}
# These name a protocol, which any server may speak, as much as a vendor.
PROTOCOL_NAMES = ("openai", "anthropic")


def at_host(host: str) -> Profile | None:
    rows = (row for row in PROFILES.values() if any(fnmatchcase(host, h) for h in row.hosts))
    return next(rows, None)


@functools.lru_cache(64)
def caching_of(model: str) -> Caching | None:
    return next((row for row in CACHING if re.match(row.models, model)), None)
