"""An invocation's settings: those that it is given, over those that its run remembers."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import RULE_FIELDS
from batchrun.runner.config_files import NOT_FROM_THE_RUN, in_its_files
from batchrun.runner.invocation import Source
from batchrun.runner.same_input import runs_of_file
from batchrun.settings import parsers, remembered, sources
from batchrun.settings.declarations import OPTIONS, SCORE_SETTINGS
from batchrun.settings.remembered import Given, Remembered
from batchrun.settings.servers import GIVEN_WITH_A_MODEL
from batchrun.settings.sources import Config
from batchrun.settings.stages import as_before
from batchrun.store.claim import named_by
from batchrun.store.folder import JOBS, MANIFEST
from batchrun.store.manifest import Manifest, read_manifest
from batchrun.store.reader import StoredRun
from batchrun.store.submitted import may_have_open_batch

_OF_AN_INVOCATION = ("budget_usd", "budget_tokens", "deadline")
_NOT_FILES = ("stdin", "jobs")  # what a run of standard input, or of dicts, calls its input


def for_path(
    given: Mapping[str, Any], environ: Mapping[str, str], path: Path
) -> tuple[Source, Config]:
    """For `run` and `check` of a file, a folder of files, or a run."""
    source = Source.of_path(path)
    if not (path / MANIFEST).is_file():
        path = Path(os.path.abspath(path)) if source.folder else path
        source = replace(source, stands_for=path.name)
        return source, for_jobs(given, environ, path, source)
    run = StoredRun(path)
    base, earlier = run.path.parent, run.manifest.remembered or Remembered()
    if given.get("trust") or earlier.is_own(environ):  # or a stranger would choose what is read
        folder = earlier.moved(run.manifest.jobs_folder or ".", run.path)
        base = Path(folder).absolute() if os.path.isdir(folder) else base
    name = os.path.relpath(run.path, base.resolve())
    source = replace(source, stem=f"from-{run.manifest.source}", stands_for=name)
    return source, from_run(for_jobs(given, environ, None, source, base), run)


def from_run(config: Config, run: StoredRun) -> Config:
    from batchrun.inputs.sources import earlier_runs

    settings = replace(config.settings, id_field="id")
    repeated = None if config.repeats_its_source else as_before(settings, run.manifest.settings)
    config = replace(config, repeats_its_source=config.repeats_its_source or bool(repeated))
    return replace(config, settings=repeated or settings, earlier=earlier_runs(run))


def for_jobs(
    given: Mapping[str, Any],
    environ: Mapping[str, str],
    jobs: Path | None,
    source: Source,
    base: Path | None = None,
) -> Config:
    first = _first_look(given, environ, jobs)
    run = None
    if first.settings.resume and first.settings.out:
        run = named_by(first.settings.out, source.stem)
    elif first.settings.resume:
        runs = runs_of_file(source, base or first.base)
        run = next(filter(may_have_open_batch, runs), runs[0] if runs else None)
    earlier = read_manifest(run).remembered if run and (run / MANIFEST).exists() else None
    config = _over(earlier or Remembered(), run or Path(), given, environ, jobs, first=first)
    return replace(config, base=base or config.base, commits_of=_commits_of(run, config))


def for_resume(
    given: Mapping[str, Any], environ: Mapping[str, str], path: Path, has_scorers: bool = False
) -> tuple[Source, Config]:
    run, stage = StoredRun(path, as_whole=True), None
    if given.get("rerun") and given.get("where"):
        given = _selecting(given, run)
    if run.manifest.stage and (run.path.parent / MANIFEST).is_file():
        run, stage = StoredRun(run.path.parent, as_whole=True), run.manifest.stage
    manifest, earlier = run.manifest, run.manifest.remembered
    if earlier is None:
        raise UsageError(
            f"{path} is of an earlier release, which kept no flags. Continue it once with its own "
            f"command and --out {path} --resume."
        )
    name = manifest.jobs_file or JOBS
    folder = Path(earlier.moved(manifest.jobs_folder or str(run.path), run.path))
    is_there = (
        name not in _NOT_FILES
        and not manifest.earlier
        and (folder / name).exists()
        and not manifest.merged_from
    )
    is_trusted = given.get("trust") or earlier.is_own(environ)
    if manifest.stages and not is_there:
        raise UsageError(f"{folder / name} is gone. Run the pipeline with --out {path} --resume.")
    if (manifest.stages or (is_there and (folder / name).is_dir())) and not is_trusted:
        raise UsageError(
            f"{path} was not written by your batchrun, and would read {folder / name}. "
            "Look at that, and pass --trust."
        )
    if earlier.scorers and not has_scorers and "scorers_from" not in str(given.get("forget")):
        raise UsageError(
            f"{path} was scored by the function {earlier.scorers[0]}. Pass it again as scorers=, "
            "or drop its verdicts with --forget scorers_from."
        )
    if not (is_there or is_trusted):
        folder = run.path  # the copy's `inputs` must not be read from where a stranger says
    given = {**given, "out": run.path, "resume": True}
    given["shard"] = given.get("shard") or manifest.settings.get("shard")
    beside = None if name in _NOT_FILES or manifest.earlier else folder / name
    config = _over(earlier, run.path, given, environ, beside, with_variables=True)
    has_lost_config = earlier.found_config and not (folder / sources.CONFIG_NAME).exists()
    if has_lost_config and not (given.get("config") or "config" in config.settings.forget):
        raise UsageError(
            f"{earlier.found_config} is gone, and without it the jobs may all be asked again. "
            "Name it with --config, or pass --forget config."
        )
    commits_of = _commits_of(run.path, config)
    config = replace(config, base=folder, stage=stage, earlier=run.earlier, commits_of=commits_of)
    source = Source.of_path(folder / name if is_there else run.path / JOBS)
    if not manifest.merged_from and (rows := run.source):
        source, config, is_there = Source.of_path(rows.path), from_run(config, rows), True
    elif manifest.earlier:
        settings = replace(config.settings, id_field="id")
        config = replace(config, settings=as_before(settings, manifest.settings) or settings)
    return replace(source, stem=manifest.source, stands_for=name, is_copy=not is_there), config


def _commits_of(run: Path | None, config: Config) -> Path | None:
    return None if "commits" in config.settings.forget else run


def _selecting(given: Mapping[str, Any], run: StoredRun) -> Mapping[str, Any]:
    """With --rerun, --where picks among the run's own rows."""
    from batchrun.inputs.jinja import condition

    if run.manifest.stages:
        stage = run.path / run.manifest.stages[-1]
        raise UsageError(f"--rerun --where is for one stage. Name its folder, such as {stage}.")
    run.where = condition(given["where"])
    ids = [row.id for row in run.rows() if row.id in given.get("only", [row.id])]
    return {**given, "where": None} | ({"only": ids} if ids else {"rerun": None, "limit": 0})


def can_score_as_before(manifest: Manifest) -> bool:
    return manifest.score_flags is not None and not manifest.score_flags.scorers


def as_scored(config: Config, run: StoredRun) -> Config:
    """That of the run's last `score`, with the budgets of the resume that *config* is of."""
    earlier, settings = run.manifest.score_flags, config.settings
    if earlier is None or not can_score_as_before(run.manifest):
        raise UsageError("Its last `score` was of an earlier release, or was given functions.")
    given = {name: getattr(settings, name) for name in ("budget_usd", "budget_tokens", "trust")}
    flags = {name: each for name, each in earlier.flags.items() if name not in _OF_AN_INVOCATION}
    is_own = earlier.is_own(config.environ)
    names = {*SCORE_SETTINGS} - {*_OF_AN_INVOCATION}
    first = _first_look(given, config.environ, None)
    in_files = in_its_files(run, given | {"config": flags.get("config")}, first, names)
    earlier = replace(earlier, flags=flags)
    return _over(
        earlier,
        run.path,
        given,
        config.environ,
        None,
        is_own=is_own,
        first=first,
        in_files=in_files,
    )


def for_run(
    given: Mapping[str, Any], environ: Mapping[str, str], path: Path, names: Collection[str]
) -> Config:
    """For `score` and `shell`, which take only some *names*, and none of the run's rules."""
    manifest = (run := StoredRun(path)).manifest
    earlier = manifest.remembered or Remembered()
    flags = {name: each for name, each in earlier.flags.items() if name in names}
    if "judge_model" in names and (last := manifest.score_flags) and last.is_own(environ):
        flags |= {name: each for name, each in last.flags.items() if name == "judge_model"}
    for name in NOT_FROM_THE_RUN:
        flags.pop(name, None)
    if given.get("base_url"):  # which is then the judge's
        flags = remembered.for_model(flags, None)
    elif earlier.model and flags.keys() & GIVEN_WITH_A_MODEL:
        flags["model"] = Given(earlier.model, ".")
    is_own, first = earlier.is_own(environ), _first_look(given, environ, None)
    in_files = in_its_files(run, given, first, names)
    if model := in_files.get("model"):  # which the address is for, whatever BATCHRUN_MODEL says
        flags.setdefault("model", Given(model, "."))
    earlier = replace(earlier, flags=flags)
    return _over(earlier, path, given, environ, None, is_own=is_own, first=first, in_files=in_files)


def _first_look(given: Mapping[str, Any], environ: Mapping[str, str], jobs: Path | None) -> Config:
    """--cancel needs --batch, which the run may remember."""
    return sources.resolve(
        {**given, "batch": True} if given.get("cancel") else given, environ, jobs
    )


def _over(
    earlier: Remembered,
    run: Path,
    given: Mapping[str, Any],
    environ: Mapping[str, str],
    jobs: Path | None,
    with_variables: bool = False,
    is_own: bool = False,
    first: Config | None = None,
    in_files: Mapping[str, Any] | None = None,
) -> Config:
    config = first or _first_look(given, environ, jobs)
    asked = config.settings
    own, in_environ = remembered.to_keep(given), remembered.to_keep(sources.variables_in(environ))
    dropped = {*own, *asked.forget, *["wait"] * asked.cancel}  # what is done must be collected
    flags = {
        name: each._replace(folder=earlier.moved(each.folder, run))
        for name, each in earlier.flags.items()
        if name not in dropped
    }
    if (file := flags.get("config")) and isinstance(file.value, str):
        flags["config"] = file._replace(value=earlier.moved(file.value, run))
    variables = {
        name: each
        for name, each in (earlier.variables.items() if with_variables else ())
        if name not in dropped and name not in in_environ
    }
    if gives_rules := remembered.gives_rules(given):
        flags, variables = map(remembered.without_rules, (flags, variables))
    varied = dict(parsers.pairs(flags["vary"].value)) if "vary" in flags else {}
    if "model" in own and "model" in varied and asked.model != earlier.model:
        raise UsageError(
            f"{run} was given --vary model, which would overrule -m. Add --forget vary."
        )
    # Which model it is now decides which addresses still apply.
    has_old_model = "model" in flags or "model" in variables or "config" in flags
    model = earlier.model if has_old_model and "model" not in own else asked.model
    kept = flags  # an address waits for its provider to come back
    flags, variables = (remembered.for_model(each, model) for each in (flags, variables))
    is_trusted = asked.trust or is_own or earlier.is_own(environ)
    remembered.require_usable(variables | flags, run, is_trusted)
    # Otherwise no file is read again, since one may be a pipe.
    if flags or variables or in_files or asked.cancel:
        config = sources.resolve(given, environ, jobs, flags, variables, in_files)
    if (now := config.settings.model) != model:  # a remembered config file has been edited
        flags, variables = (remembered.for_model(each, now) for each in (flags, variables))
        config = sources.resolve(given, environ, jobs, flags, variables, in_files)
    own, in_environ = ({n: x._replace(model=now) for n, x in d.items()} for d in (own, in_environ))
    names = [name for name in OPTIONS if name in flags or name in variables]
    found = config.base / sources.CONFIG_NAME
    is_found = jobs and not config.settings.config and found.exists()
    return replace(
        config,
        warnings=(*config.warnings, *[remembered.notice(names)] * bool(names)),
        gives_rules=gives_rules or not dropped.isdisjoint(RULE_FIELDS),
        remembered=Remembered(
            # What a stranger wrote, and nobody has accepted, must not get this user's seal.
            flags=(kept if is_trusted else flags) | own,
            variables=variables | in_environ,
            model=now,
            found_config=jsontext.repair_text(str(found)) if is_found else None,
        ),
    )
