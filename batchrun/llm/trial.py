"""Trying each endpoint and replica without generating anything, for `batchrun check`."""

import difflib
from collections.abc import Callable

import anyio

from batchrun.core import modelname
from batchrun.core.errors import (
    JobFailed,
    RateLimited,
    Refused,
    RunStopped,
    TransientModelError,
    Unreachable,
)
from batchrun.core.result import StopReason
from batchrun.llm.breaker import FIRST_CONTACT_S
from batchrun.llm.connection import ANY_NAME
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.replicas import Replica
from batchrun.llm.servers import Servers

# A replica's models; or what to say in their place; or why it cannot be used.
_Listing = list[str] | str | RunStopped


async def look_for_models(servers: Servers, warn: Callable[[str], None]) -> dict[str, str]:
    """What was found of each model. Raises RunStopped, with every cause, if some have no server."""
    listings: dict[Replica, _Listing] = {}

    async def ask(replica: Replica) -> None:
        listings[replica] = await _listing(replica)

    async with anyio.create_task_group() as tasks:
        for replica in {r for server in servers.by_model.values() for r in server.replicas.all}:
            tasks.start_soon(ask, replica)
    found, problems = {}, list[RunStopped]()
    for model, server in servers.by_model.items():
        name = modelname.split(model)[1]
        findings = [_look_for(name, r.endpoint, listings[r]) for r in server.replicas.all]
        failures = [each for each in findings if isinstance(each, RunStopped)]
        found[model] = "; ".join(each for each in findings if isinstance(each, str))
        for failure in failures:
            if found[model]:
                warn(f"A replica of {model} would be left out. {failure}")
            else:
                problems.append(failure)
    if problems:
        raise RunStopped(problems[0].reason, "\n".join(dict.fromkeys(map(str, problems))))
    return found


async def _listing(replica: Replica) -> _Listing:
    endpoint, listed = replica.endpoint, None
    if endpoint.family == "local":
        return "the engine is installed; the model is fetched and loaded by the run"
    try:
        with anyio.fail_after(FIRST_CONTACT_S):
            listed = await replica.connection.list_models()
    except RateLimited:
        pass
    except RunStopped as exc:
        return exc
    except JobFailed as exc:
        if isinstance(exc, Refused) and exc.if_shared:
            return exc.if_shared
        said = exc.said if isinstance(exc, Refused) else exc
        return f"{endpoint.address} answers, but refused to list its models. {said}"
    except (TransientModelError, TimeoutError) as exc:
        cause = exc if isinstance(exc, Unreachable) else f"{endpoint.address} is not serving. {exc}"
        return RunStopped(StopReason.SERVER_DOWN, f"{cause} {endpoint.how_to_reach(exc)}")
    if listed is None or not endpoint.profile.lists_models:
        return f"{endpoint.address} answers, but does not list its models"
    return listed


def _look_for(name: str, endpoint: Endpoint, listed: _Listing) -> str | RunStopped:
    if not isinstance(listed, list):
        return listed
    if listed == [ANY_NAME]:
        return f"{endpoint.address} serves one model, under any name"
    # Lists give Ollama's tag, Gemini's prefix and Anthropic's date, which a request may omit.
    exact = {entry.lower().removeprefix("models/") for entry in listed}
    names = {entry.removesuffix(":latest") for entry in exact}
    names |= {entry[:-9] for entry in names if entry[-8:].isdigit()}
    wanted = name.lower().removeprefix("models/").removesuffix(":latest")
    # A router takes a suffix, such as :nitro, that its list leaves out.
    if wanted in names or wanted.partition(":")[0] in exact or wanted.startswith("@preset/"):
        return f"found at {endpoint.address}"
    near = ", ".join(difflib.get_close_matches(name, listed, n=3, cutoff=0)) or "no models"
    fix = f"Run `ollama pull {name}`." if endpoint.family == "ollama" else "Check the name."
    message = f"{endpoint.address} does not list {name}; it has {near}. {fix}"
    return RunStopped(StopReason.UNKNOWN_MODEL, message)
