"""Everything that is checked before a run may begin. It leaves nothing behind."""

import contextlib
import os
import resource
from collections.abc import AsyncIterator, Mapping
from functools import partial

import anyio
import msgspec

from batchrun.agent.mcp.tools import close_all, servers_of, start_servers
from batchrun.agent.toolbox import own_tools
from batchrun.attempt import run_attempt
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.stopping import cannot_write, is_disk_full
from batchrun.core.threads import run_abandonable
from batchrun.environment.context import Engine
from batchrun.environment.host import Host, HostSettings, command_variables
from batchrun.environment.starting.states import States
from batchrun.inputs.builder import JobBuilder
from batchrun.inputs.reader import JobFile
from batchrun.llm.servers import Servers
from batchrun.runner.invocation import Invocation, Source
from batchrun.runner.provenance import Provenance
from batchrun.scoring.scorers import Scorer, own_scorers
from batchrun.settings.declarations import Settings

UNCONFINED = "Commands run unconfined, with all of your rights (--sandbox none)."
_SPARE_DESCRIPTORS = 40


class Prepared(msgspec.Struct, kw_only=True):
    jobs: JobFile
    servers: Servers
    host: Host
    engine: Engine
    provenance: Provenance
    warnings: list[str]
    concurrency: int = 1
    sandbox: Json | None = None
    scorers: dict[str, Scorer] = {}


@contextlib.asynccontextmanager
async def prepare(invocation: Invocation) -> AsyncIterator[Prepared]:
    """Read the jobs, and check servers and sandbox."""
    async with in_time(invocation) as stack:
        prepared = None
        with invocation.stop.cancelling():
            prepared = await _check_all(invocation, stack)
        if prepared is None:
            invocation.stop.check()
        assert prepared
        for warning in prepared.warnings:
            invocation.observer.warn(warning)
        yield prepared


@contextlib.asynccontextmanager
async def in_time(invocation: Invocation) -> AsyncIterator[contextlib.AsyncExitStack]:
    """The deadline runs for as long as the block, which gets a stack for what it must close."""
    failure = None
    async with anyio.create_task_group() as tasks, contextlib.AsyncExitStack() as stack:
        if invocation.config.settings.deadline is not None:
            tasks.start_soon(invocation.stop.after, invocation.config.settings.deadline)
        try:
            yield stack
        except Exception as exc:  # noqa: BLE001
            failure = exc  # raised below, or the task group would wrap it
        await stack.aclose()
        tasks.cancel_scope.cancel()
    if failure:
        raise failure


async def _check_all(invocation: Invocation, stack: contextlib.AsyncExitStack) -> Prepared:
    config, settings = invocation.config, invocation.config.settings
    tmpdir = config.tmpdir
    for folder in settings.allow_read:
        if not os.path.exists(folder):
            raise UsageError(f"--allow-read {folder}: there is no such folder. Check the path.")
    variables = command_variables(settings, config.environ)
    tools = own_tools(settings.tools_from, invocation.functions)
    if settings.mcp:
        tools |= await start_servers(config, tools, stack)
    scorers = own_scorers(settings.scorers_from, invocation.scorers)
    builder = JobBuilder(config, tools, {name: each.digest for name, each in scorers.items()})
    try:
        jobs = JobFile(
            invocation.source.name, builder, settings, tmpdir, invocation.source.row_name
        )
    except OSError as exc:
        if is_disk_full(exc):
            raise cannot_write(exc, tmpdir) from exc
        raise UsageError(f"Cannot write to {tmpdir}: {exc.strerror}. Set TMPDIR.") from exc
    stack.callback(jobs.close)
    await run_abandonable(partial(_read, invocation.source, jobs, tmpdir))

    servers, host = Servers(), Host(HostSettings.of(settings), tools, tmpdir)
    stack.push_async_callback(servers.aclose)
    stack.callback(host.close)
    servers.connect(jobs.models, config, invocation.observer.status)
    if settings.batch:
        from batchrun.llm.batches.client import require_batchable

        await run_abandonable(partial(require_batchable, jobs.where(jobs.selected), servers))
    warnings = [*config.warnings, *jobs.warnings, *builder.warnings]
    states = States(host, settings, variables, config.environ)
    stack.callback(states.close)
    engine = partial(run_attempt, states)
    provenance = Provenance(config, servers, tools, states.venv_digest)
    prepared = Prepared(
        jobs=jobs,
        servers=servers,
        host=host,
        engine=engine,
        provenance=provenance,
        warnings=warnings,
        scorers=scorers,
    )
    if jobs.invalid:
        why = " (--skip-invalid)" * settings.skip_invalid
        warnings.append(f"{jobs.invalid} bad line(s) get a failed row{why}.")
    _fit_concurrency(prepared, settings.concurrency)
    mcp_servers = servers_of(tools.values())
    needs_sandbox = (
        jobs.runs_commands or jobs.has_images or any(each.entry.sandbox for each in mcp_servers)
    )
    if settings.ray:
        from batchrun.cluster.driver import Cluster
        from batchrun.cluster.worker import Needs

        await close_all(mcp_servers)  # each worker starts its own
        cluster = Cluster(
            settings, tools, Needs(variables, jobs.has_images) if needs_sandbox else None
        )
        stack.push_async_callback(cluster.aclose)
        prepared.sandbox = await cluster.start(prepared.concurrency, invocation.observer.status)
        prepared.engine = cluster.run_attempt
    elif needs_sandbox:
        prepared.sandbox = await host.enable_commands(variables, config.environ.get("PATH", ""))
        if jobs.has_images:
            await states.images.require()
    backends = set(prepared.sandbox["backend"].split(",")) if prepared.sandbox else set()
    if jobs.agents and backends - {"bwrap", "none"} and not settings.allow_network:
        raise UsageError(
            f"An agent_command cannot reach its gateway under {min(backends - {'bwrap'})}, which "
            "has no loopback. Install bubblewrap and allow user namespaces, or open the whole "
            "network with --allow-network."
        )
    for name, model, is_in_image in jobs.agents:
        if name:
            found = _require_agent(name, model, is_in_image, servers, config.environ)
            provenance.agent_versions[name] = found
    if jobs.has_images:
        await run_abandonable(partial(_require_network, jobs, states, settings))
    if prepared.sandbox and settings.sandbox == "none":
        warnings.append(UNCONFINED)
    return prepared


def _require_agent(
    name: str, model: str, is_in_image: bool, servers: Servers, environ: Mapping[str, str]
) -> str:
    """Returns its version."""
    from batchrun.environment.agents import AGENTS, find

    agent, installed = AGENTS[name], find(name, environ.get("PATH", ""))
    if not set(servers.protocols_for_agents(model)) & set(agent.protocols):
        wanted = (
            "an anthropic:" if "anthropic" in agent.protocols else "an openai: or openai-responses:"
        )
        raise UsageError(f"--agent {name} cannot speak to {model}. Name {wanted} model.")
    if is_in_image and not installed.fits_images:
        raise UsageError(
            f"--agent {name} runs on this system's Python, which an image does not have. "
            f"Run `{agent.install}`."
        )
    return installed.version


def _require_network(jobs: JobFile, states: States, settings: Settings) -> None:
    """A download that is refused would fail a build, or make every test a miss."""
    from batchrun.inputs.tasks import downloads

    if settings.allow_network or settings.allow_host:
        return
    for job in jobs.where(jobs.selected):
        name, task = jsontext.shorten(job.id, 60), job.environment.task
        if task and task.tests_download and task.hosts != () and job.rules.has_reward:
            raise UsageError(
                f"The tests of {name} download something. Pass --allow-host for each host, or "
                "--allow-network; the model's commands get the same."
            )
        found = jobs.inputs.recipes.get(job.environment.from_image or "")
        for step in found[0].needed() if found and not settings.setup_network else ():
            if downloads(" ".join(step.argv)) and not states.has(states.key_of_step(step.key)):
                raise UsageError(
                    f"Line {step.line} of the Dockerfile of {name} downloads something. Pass "
                    "--setup-network, or --allow-host for each host."
                )


def _read(source: Source, jobs: JobFile, tmpdir: str) -> None:
    try:
        with contextlib.nullcontext(source.folder) if source.folder else source.open() as file:
            jobs.read(file, source.is_copy)
    except OSError as exc:
        if is_disk_full(exc):
            raise cannot_write(exc, tmpdir) from exc
        raise UsageError(f"Cannot read {source.name}: {exc.strerror}. Name a jobs file.") from exc


def _fit_concurrency(prepared: Prepared, asked: int | None) -> None:
    """Raise the limit on open files as far as it goes, and stay within it."""
    wanted = (
        asked
        or (prepared.servers.usual_concurrency if prepared.jobs.models else os.cpu_count())
        or 1
    )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses more than this.
    for candidate in (hard, 10_240):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (candidate, hard))
            soft = candidate
            break
    room = wanted
    if soft != resource.RLIM_INFINITY:
        room = max(1, (soft - _SPARE_DESCRIPTORS) // (10 if prepared.jobs.runs_commands else 3))
    prepared.concurrency = min(wanted, room)
    if room < min(wanted, prepared.jobs.count):
        prepared.warnings.append(
            f"Concurrency is lowered from {wanted} to {room}, since only {soft} files may be open. "
            "Raise that with `ulimit -n` or LimitNOFILE."
        )
