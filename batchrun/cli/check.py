"""batchrun check"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchrun.analysis.wording import dollars
from batchrun.cli import terminal
from batchrun.cli.invoke import carry_out, make_invocation
from batchrun.cli.options import JobsArgument, JsonFlag, with_settings
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json

if TYPE_CHECKING:
    from batchrun.runner.dryrun import Forecast


@with_settings
def command(
    jobs: JobsArgument,
    show: Annotated[
        str | None, typer.Option(metavar="ID", help="Print this job's first request, and no more.")
    ] = None,
    as_json: JsonFlag = False,
    **given: Any,
) -> None:
    """Check the jobs, server and sandbox. Says what would run and cost, and generates nothing."""
    from batchrun.runner.dryrun import check_jobs, show_request

    invocation, display = make_invocation(jobs, given)
    stages, found = invocation.config.stages, None
    try:
        if show is not None and stages:
            raise UsageError(
                "--show is for one run. Try a pipeline with --limit 1, and then `show`."
            )
        if show is not None:
            terminal.out_json(carry_out(partial(show_request, show), invocation))
            return
        if stages:
            from batchrun.runner.pipeline import check_pipeline

            found = carry_out(partial(check_pipeline, check=check_jobs), invocation)
        else:
            found = {"": carry_out(check_jobs, invocation)}
    finally:
        display.close(is_success=found is not None or show is not None)
    if invocation.config.settings.quiet:
        return
    if as_json:
        each = [{"name": name, **_figures(forecast)} for name, forecast in found.items()]
        terminal.out_json({"stages": each} if stages else _figures(found[""]))
        return
    for name, forecast in found.items():
        if stages:
            terminal.out(f"stage {name}", "bold")
        _print(forecast)


def _why(forecast: "Forecast") -> tuple[dict[str, int], int]:
    """Why jobs would run, and how many more would have an earlier run's answer."""
    why = {reason.name.lower(): count for reason, count in forecast.to_run.items()}
    return why, why.pop("reused", 0) + why.pop("kept", 0)


def _figures(forecast: "Forecast") -> Json:
    found = {"models": forecast.models, "sandbox": forecast.sandbox}
    if forecast.jobs is None:
        return {"jobs": None, **found}
    why, reused = _why(forecast)
    counts = {"jobs": forecast.jobs, "selected": forecast.selected, "to_run": sum(why.values())}
    counts["reused"] = reused
    if forecast.submitted or forecast.batches:
        counts["submitted"] = forecast.submitted
        counts["in_open_batches"] = sum(batch.requests for batch in forecast.batches)
    place = {"path": jsontext.repair_text(str(forecast.path)), "resumes": forecast.resumes}
    edits = {
        "again": forecast.again,
        "changed": forecast.changed,
        "restored": forecast.restored,
        "go_on": [{"id": job, "step": step} for job, step in forecast.go_on.items()],
    }
    return {**counts, "why": why, **edits, **place, **found, "estimate": forecast.estimate}


def _print(forecast: "Forecast") -> None:
    if forecast.jobs is None:
        terminal.out("its jobs depend on answers that are yet to come")
    else:
        _print_jobs(forecast)
    for model, finding in forecast.models.items():
        terminal.out(f"model {model}: {finding}")
    sandbox = forecast.sandbox or {"backend": "not needed", "not_enforced": ()}
    terminal.out(f"sandbox: {sandbox['backend']}")
    for gap in sandbox["not_enforced"]:
        terminal.out(f"  note: {gap}")


def _print_jobs(forecast: "Forecast") -> None:
    why, reused = _why(forecast)
    to_run = sum(why.values())
    reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in why.items())
    terminal.out(
        f"{to_run:,} of {forecast.jobs:,} jobs would run" + (f": {reasons}" if why else "")
    )
    if go_on := [
        f"{jsontext.shorten(job, 40)} after step {n}" for job, n in forecast.go_on.items()
    ]:
        more = f", and {len(go_on) - 5:,} more" * (len(go_on) > 5)
        terminal.out(f"{len(go_on):,} of them would go on: {', '.join(go_on[:5])}{more}")
    if reused:
        anew = f", {count:,} of them scored again" if (count := forecast.reused_to_score) else ""
        terminal.out(f"{reused:,} answers would be reused{anew}")
    if forecast.submitted:
        terminal.out(f"{forecast.submitted:,} jobs are already submitted, and would be collected")
    for batch in forecast.batches:
        name = jsontext.shorten(batch.id or "(id not known yet)", 80)
        terminal.out(f"open batch {name}: {batch.requests:,} request(s)")
    if forecast.resumes:
        kept = forecast.selected - to_run - reused - forecast.submitted
        terminal.out(f"resumes {forecast.path}, keeping {kept:,} rows")
    if to_run or forecast.estimate["max_usd"] != 0:
        terminal.out(f"estimate: {_in_words(**forecast.estimate)}")


def _in_words(
    input_tokens: int,
    cached_tokens: int,
    min_usd: float | None,
    max_usd: float | None,
    cache_saved_usd: float | None,
) -> str:
    from batchrun.llm.tokens import ASSUMED_TOKENS

    cost = "no price is known (--price gives one)"
    if min_usd is not None:
        cost = f"from {dollars(min_usd)} to {dollars(max_usd)}, if every job met its limits"
        cost += f" (a reply with no --max-tokens counts as {ASSUMED_TOKENS:,})"
    cached = f", {cached_tokens:,} of them from a prompt cache" * bool(cached_tokens)
    cached += f", which saves {dollars(cache_saved_usd)}" * ((cache_saved_usd or 0) > 0)
    return f"about {input_tokens:,} tokens in the first requests{cached}; {cost}"
