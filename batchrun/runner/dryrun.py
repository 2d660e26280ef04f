"""What a run would do, found out without generating anything or touching the run folder."""

import difflib
from collections import Counter
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from batchrun.core import modelname
from batchrun.core.errors import (
    RateLimited,
    RunStopped,
    TransientModelError,
    Unreachable,
    UsageError,
)
from batchrun.core.messages import Json
from batchrun.core.result import StopReason
from batchrun.runner import edits
from batchrun.runner.invocation import Invocation
from batchrun.runner.opening import claim_for, make_plan
from batchrun.runner.preflight import prepare
from batchrun.store.reader import StoredRun
from batchrun.store.resume import Why
from batchrun.traffic.blame import FIRST_CONTACT_S
from batchrun.traffic.servers import Server


class Forecast(msgspec.Struct, frozen=True):
    jobs: int
    selected: int
    to_run: Counter[Why]
    path: Path
    resumes: bool
    models: dict[str, str]
    sandbox: Json | None
    again: int  # finished jobs that would run again
    changed: list[str]
    restored: int


async def check_jobs(invocation: Invocation) -> Forecast:
    async with prepare(invocation) as prepared:
        claim = claim_for(invocation, prepared.jobs)
        claim.check_unlocked()
        folder, earlier = claim.find()
        run = StoredRun(folder.path) if earlier else None
        try:
            plan, changed = await anyio.to_thread.run_sync(
                make_plan, invocation, prepared.jobs, run
            )
        except OSError as exc:
            raise UsageError(f"Cannot use {exc.filename}: {exc.strerror}. Check it.") from exc
        for notice in edits.notices(plan, changed):
            invocation.observer.warn(notice)
        models = {}
        with invocation.stop.cancelling():
            for model, server in prepared.servers.by_model.items():
                models[model] = await _look_for(model, server)
        invocation.stop.check()
        return Forecast(
            jobs=prepared.jobs.count,
            selected=prepared.jobs.selected_count,
            to_run=plan.counts(),
            path=folder.path,
            resumes=earlier is not None,
            models=models,
            sandbox=prepared.sandbox,
            again=plan.again.total(),
            changed=changed,
            restored=plan.restored,
        )


async def _look_for(model: str, server: Server) -> str:
    endpoint, name = server.endpoint, modelname.split(model)[1]
    if endpoint.family == "local":
        return "the engine is installed; the model is fetched and loaded by the run"
    try:
        with anyio.fail_after(FIRST_CONTACT_S):
            listed = await server.connection.list_models()
    except RateLimited:
        listed = None
    except (TransientModelError, TimeoutError) as exc:
        cause = (
            str(exc)
            if isinstance(exc, Unreachable)
            else f"{endpoint.address} is not serving. {exc}"
        )
        raise RunStopped(StopReason.SERVER_DOWN, f"{cause} {endpoint.how_to_start}") from exc
    if listed is None:
        return f"{endpoint.address} answers, but does not list its models"
    # Lists give Ollama's tag, Gemini's prefix and Anthropic's date, which a request may omit.
    names = {entry.lower().removeprefix("models/").removesuffix(":latest") for entry in listed}
    names |= {entry[:-9] for entry in names if entry[-8:].isdigit()}
    if name.lower().removeprefix("models/").removesuffix(":latest") in names:
        return f"found at {endpoint.address}"
    near = ", ".join(difflib.get_close_matches(name, listed, n=3, cutoff=0)) or "no models"
    fix = f"Run `ollama pull {name}`." if endpoint.family == "ollama" else "Check the name."
    message = f"{endpoint.address} does not list {name}; it has {near}. {fix}"
    raise RunStopped(StopReason.UNKNOWN_MODEL, message)
