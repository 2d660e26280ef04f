"""batchrun run"""

import itertools
import shlex
import shutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchrun import api
from batchrun.analysis import wording
from batchrun.cli import terminal
from batchrun.cli.exits import Exit, exit_for
from batchrun.cli.invoke import carry_out, make_invocation
from batchrun.cli.options import JobsArgument, with_settings
from batchrun.cli.streams import OutputError
from batchrun.core import jsontext
from batchrun.core.result import Tally
from batchrun.settings import servers
from batchrun.settings.declarations import Settings
from batchrun.store.folder import JOBS, RESULTS

if TYPE_CHECKING:
    from batchrun.runner.session import Ending

_WITHOUT_SECRETS: dict[str, Callable[[str], str]] = {
    "--env": lambda word: word.partition("=")[0],
    "--base-url": servers.public_url,
    "--header": lambda word: ": ".join(*servers.public_headers(servers.headers(word)).items()),
    "--endpoints": lambda word: jsontext.as_text(servers.public_endpoints(servers.endpoints(word))),
}


@with_settings
def command(
    jobs: JobsArgument,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary, not the path.")
    ] = False,
    **given: Any,
) -> None:
    """Run the jobs, and print the path of results.jsonl."""
    from batchrun.runner.session import run_jobs

    invocation, display = make_invocation(jobs, given)
    settings = invocation.config.settings
    code: int = Exit.BUG
    try:
        ending = carry_out(run_jobs, invocation)
        complaint = _outside_limits(ending.tally, settings)
        code = Exit.OUTSIDE_LIMITS if complaint else Exit.OK
        code = exit_for(ending.stopped_by) if ending.stopped_by else code
    finally:
        display.close(is_success=code == Exit.OK)
    if code != Exit.OK or not settings.quiet:
        lines = _closing_lines(ending)
        if ending.stopped_by:
            lines.append(f"Stopped ({ending.stopped_by.reason}): {ending.stopped_by}")
            lines.append(f"Resume with: {_resume_command(jobs, ending)}")
        elif complaint:
            lines.append(complaint)
        terminal.say("\n".join(lines))
        try:
            if as_json:
                terminal.out_json(api.load(ending.path).summary)
            else:
                terminal.out_path(ending.path / RESULTS)
        except OutputError as exc:  # the exit code is about the run
            terminal.say(str(exc))
    raise typer.Exit(code)


def _outside_limits(tally: Tally, settings: Settings) -> str | None:
    if tally.failed and tally.failed / tally.jobs > settings.max_failed:
        share = wording.percent(tally.failed / tally.jobs)
        return f"{share} of the jobs failed; --max-failed allows {settings.max_failed * 100:g}%."
    if settings.fail_under and tally.jobs and not tally.checked:
        return "--fail-under has nothing to judge: no job has expect, expect_regex or check."
    if settings.fail_under and tally.checked and tally.passed / tally.checked < settings.fail_under:
        share = wording.percent(tally.passed / tally.checked)
        return (
            f"{share} of the checked jobs passed; --fail-under asks {settings.fail_under * 100:g}%."
        )
    return None


def _closing_lines(ending: "Ending") -> list[str]:
    tally = ending.tally
    facts = [f"{tally.ok:,} ok", f"{tally.failed:,} failed"]
    facts += [f"{tally.pending:,} pending"] if tally.pending else []
    facts += [f"{tally.passed:,} of {tally.checked:,} passed"] if tally.checked else []
    facts += [f"{tally.warned:,} with warnings"] if tally.warned else []
    facts += [f"{tally.tokens:,} tokens"] if tally.tokens else []
    facts += [wording.dollars(tally.cost_usd)] if tally.cost_usd else []
    lines = [f"{', '.join(facts)} in {wording.seconds(ending.duration_s)}"]
    if ending.commonest_failure:
        row, count = ending.commonest_failure
        example = f"{jsontext.shorten(row.id, 60)}: {jsontext.shorten(row.error or '', 500)}"
        lines.append(f"Commonest failure: {row.reason} ({count:,}), as in job {example}")
    return lines


def _resume_command(jobs: str, ending: "Ending") -> str:
    """The command as typed, aimed at this very folder. Cron mails it, so it holds no secret."""
    typed: list[str] = []
    for word in sys.argv[1:]:
        name, equals, value = word.partition("=")
        typed += [name, value] if equals and name in ("--out", *_WITHOUT_SECRETS) else [word]
    # Cron calls it by a path, since it is not on PATH.
    is_by_name = sys.argv[0].endswith("__main__.py") or shutil.which("batchrun") == sys.argv[0]
    words = ["batchrun" if is_by_name else sys.argv[0]]
    for before, word in itertools.pairwise(["", *typed]):
        if before in _WITHOUT_SECRETS:
            words.append(_WITHOUT_SECRETS[before](word))
        elif not {before, word} & {"-o", "--out"} and word not in ("--resume", "--no-resume"):
            words.append(word)
    line = shlex.join([*words, "--out", str(ending.path), "--resume"])
    return f"{line} < {shlex.quote(str(ending.path / JOBS))}" if jobs == "-" else line
