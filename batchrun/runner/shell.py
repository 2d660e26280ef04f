"""`shell`: a job's last state, rebuilt in the sandbox."""

import anyio.to_thread

from batchrun.attempt import run_shell
from batchrun.core.errors import JobFailed, UsageError
from batchrun.core.job import Job, Limits, Query
from batchrun.core.threads import run_abandonable
from batchrun.environment.host import Host, HostSettings, command_variables
from batchrun.environment.starting.states import States
from batchrun.inputs.files import Inputs
from batchrun.runner import ledgers
from batchrun.runner.history import as_it_was, recalled, started_as
from batchrun.runner.invocation import Invocation
from batchrun.runner.job_files import JobFiles
from batchrun.runner.preflight import UNCONFINED, in_time
from batchrun.runner.recheck import PreviousAttempt
from batchrun.store.folder import RunFolder
from batchrun.store.reader import StoredRun
from batchrun.store.records import Record


async def open_shell(job_id: str, invocation: Invocation) -> int:
    """Returns the shell's exit code. The run folder is only read."""
    config, settings, warn = invocation.config, invocation.config.settings, invocation.observer.warn
    run = StoredRun(invocation.source.name)
    for warning in config.warnings:
        warn(warning)
    if (found := run.find(job_id)[0]) is None or found.trace is None:
        raise UsageError(
            f"No row of {run.path} has the id {job_id!r}. `batchrun show` with that id lists its "
            "samples and variants. After a kill, --resume first."
        )

    def look_up(index: int) -> Record:
        with ledgers.private(run, config, None) as ledger:
            return next(ledger.current(index, 1))

    async with in_time(invocation) as stack:
        jobs = await run_abandonable(lambda: stack.enter_context(recalled(run, config)))
        row = await anyio.to_thread.run_sync(look_up, found.index)
        previous = await anyio.to_thread.run_sync(PreviousAttempt, run, row)
        limits = Limits(*(getattr(settings, name) for name in Limits.__struct_fields__))
        bare = Job(
            id=row.id,
            index=row.index,
            source_id=row.id,
            limits=limits,
            query=Query(tools=("bash",)),
        )
        started = started_as(bare, as_it_was(row, previous.events, jobs), previous.events)
        if not (job := previous.rebuilding(started or bare, has_start=started is not None)):
            raise UsageError(
                f"The workspace of job {job_id!r} cannot be rebuilt. That takes its repository and "
                "inputs as they were, or a run with --keep-workspace."
            )
        if names := previous.lacking(job):
            warn(f"The workspace is made from the patch, which lacks the job's changes to {names}.")
        for name in ("venv", "allow_read", "allow_network", "allow_host", "env"):
            if run.manifest.settings.get(name) and not getattr(settings, name):
                warn(f"The run had --{name.replace('_', '-')}. Give it again to have it here.")

        variables = command_variables(settings, config.environ)
        host = Host(HostSettings.of(settings), {}, config.tmpdir)
        stack.callback(host.close)
        states = States(host, settings, variables, config.environ)
        stack.callback(states.close)
        await host.enable_commands(variables, config.environ.get("PATH", ""))
        if settings.sandbox == "none":
            warn(UNCONFINED)
        inputs = jobs.inputs if jobs else Inputs(config)
        files = previous.files(job, JobFiles(job, "", inputs, RunFolder(run.path)))
        with invocation.stop.cancelling():
            try:
                return await run_shell(states, job, files, config.environ.get("TERM", "xterm"))
            except JobFailed as exc:
                raise UsageError(str(exc)) from exc
        invocation.stop.check()
    raise AssertionError("only a stop ends the block early")
