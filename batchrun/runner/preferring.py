"""`compare --prefer`: the judge's choices as an ordinary run, so that none is paid for twice."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from batchrun import keys
from batchrun.core import jsontext, modelname
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.threads import run_abandonable
from batchrun.inputs.rules import judge_of
from batchrun.runner.invocation import Ending, Invocation, Source
from batchrun.runner.session import run_jobs
from batchrun.scoring.judge import between_two
from batchrun.settings.declarations import PREFER_SETTINGS, Settings
from batchrun.store.folder import MANIFEST, PREFERENCES
from batchrun.store.manifest import read_manifest
from batchrun.store.reader import StoredRun

_BUDGETS = ("budget_usd", "budget_tokens")
_Pair = tuple[str, list[list[Json]], str, str]


async def judge_pairs(
    invocation: Invocation, runs: Sequence[StoredRun], criterion: str, pairs: Iterable[_Pair]
) -> Ending:
    """The run is in the last of *runs*. It reuses what the others' judges have chosen."""
    config, given = invocation.config, invocation.config.settings
    main = given.model or runs[-1].manifest.settings.get("model")
    if not (judge := judge_of(config, main)):
        raise UsageError("--prefer needs a judge. Name one with --judge-model.")
    question = keys.of_value([judge, criterion, [run.manifest.run_id for run in runs]])
    out = runs[-1].path / PREFERENCES / question[-12:]
    earlier = read_manifest(out).settings if (out / MANIFEST).exists() else {}
    kept = {
        name: earlier.get(name) for name in _BUDGETS if name not in (*config.given, *given.forget)
    }
    is_of_another = given.model and modelname.endpoint_of(given.model) != modelname.endpoint_of(
        judge
    )
    taken: Json = {name: getattr(given, name) for name in PREFER_SETTINGS} | kept
    settings = replace(
        Settings(**taken),
        model=given.model if is_of_another or given.price else judge,
        out=str(out),
        reuse=tuple(
            {str(p) for run in runs if any((p := run.path / PREFERENCES).glob(f"*/{MANIFEST}"))}
        ),
        shared=bool(runs[-1].manifest.settings.get("shared")),
        retry_failed=True,
        resume=True,
        allow_empty=True,
    )
    with tempfile.TemporaryFile(dir=config.tmpdir) as file:
        has_task = set[bool]()

        def write() -> None:
            for pair_id, conversations, ours, theirs in pairs:
                has_task.add(any(turn["content"] for each in conversations for turn in each))
                for order, answers in enumerate([(ours, theirs), (theirs, ours)], 1):
                    job = {
                        "id": f"{pair_id}/{order}",
                        "model": judge,
                        "temperature": 0,
                        "tools": [],
                    }
                    job |= between_two(criterion, conversations, *answers)
                    file.write(jsontext.encode(job) + b"\n")
            file.seek(0)

        await run_abandonable(write)
        if False in has_task:
            invocation.observer.warn("Some answers have no question, so the judge sees only them.")
        source = Source("jobs", "preferences", lambda: file)
        config = replace(config, settings=settings, remembered=None)
        return await run_jobs(replace(invocation, source=source, config=config))


def choices(run: Path) -> Iterator[tuple[str, int]]:
    """For each pair that has both: 1 if ours was chosen in both places, -1 if theirs was, or 0."""
    votes: dict[str, list[int]] = defaultdict(list)
    for row in StoredRun(run).rows():
        if row.status == "ok":
            pair, _, place = row.id.rpartition("/")
            better = row.data["better"]
            votes[pair].append(0 if better == "tie" else 1 if better == place else -1)
    return ((pair, int(sum(own) / 2)) for pair, own in votes.items() if len(own) == 2)
