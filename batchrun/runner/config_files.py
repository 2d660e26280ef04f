"""The servers, budgets and sandbox in a run's config file and pipeline, for later commands.

A resume reads those files as the run did. `score` and `shell` take only a part, and no rule.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from batchrun.core.errors import UsageError
from batchrun.core.job import JUDGED
from batchrun.settings import remembered, sources
from batchrun.settings.remembered import Remembered
from batchrun.settings.servers import GIVEN_WITH_A_MODEL, void_under
from batchrun.settings.sources import Config
from batchrun.store.folder import MANIFEST
from batchrun.store.manifest import read_manifest
from batchrun.store.reader import StoredRun

NOT_FROM_THE_RUN = (*remembered.OF_RULES, "fill", "scorers_from", "config", "model")


def in_its_files(
    run: StoredRun, given: Mapping[str, Any], first: Config, names: Collection[str]
) -> dict[str, Any]:
    """What they now say of *names*, with the model that an address is for.

    *first* is what *given* comes to by itself.
    """
    if given.get("config") or not (earlier := run.manifest.remembered):
        return {}
    asked = first.settings
    if not (asked.trust or earlier.is_own(first.environ)):
        return {}  # or a stranger would choose what is read
    wanted, model = {*names} - {*asked.forget, "quiet", *NOT_FROM_THE_RUN}, earlier.model
    values: dict[str, Any] = {}
    for name, is_found in _files(run, earlier, "config" not in asked.forget):
        if not (path := Path(earlier.moved(name, run.path))).is_file():
            _require_address(name, run, given, earlier)
            continue
        values |= sources.in_file(path, wanted, is_found)
        if stage := run.manifest.stage:
            own = sources.in_file(path, {*wanted, "model"}, is_found, stage)
            if (its_model := own.pop("model", None)) and model:
                values = _without(values, void_under(its_model, model))
            values, model = values | own, its_model or model
    if given.get("base_url"):
        values = _without(values, GIVEN_WITH_A_MODEL)
    elif given.get("model") and model:
        values = _without(values, void_under(asked.model, model))
    return values | ({"model": model} if model and values.keys() & GIVEN_WITH_A_MODEL else {})


def _files(run: StoredRun, earlier: Remembered, with_config: bool) -> Iterator[tuple[str, bool]]:
    """Each with whether it was merely found. The later one wins."""
    before = {name: each.value for name, each in (earlier.variables | earlier.flags).items()}
    if with_config and before.get("config"):
        yield before["config"], False
    elif with_config and earlier.found_config and not before.get("untrusted"):
        yield earlier.found_config, True
    if run.manifest.stage and (run.path.parent / MANIFEST).is_file():
        whole = read_manifest(run.path.parent)
        yield os.path.join(whole.jobs_folder or "", whole.jobs_file or ""), False


def _require_address(
    gone: str, run: StoredRun, given: Mapping[str, Any], earlier: Remembered
) -> None:
    """Without it, the answers would go to the vendor's own."""
    has_address = given.get("base_url") or "base_url" in earlier.flags
    if any(map(given.get, JUDGED)) and run.manifest.settings.get("base_url") and not has_address:
        raise UsageError(
            f"{gone} is gone, and may have had the judge's address. "
            "Name it with --config, or pass --base-url."
        )


def _without(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: each for name, each in values.items() if name not in names}
