"""Each stage of a pipeline as an invocation of its own, and what can be known before any runs."""

import contextlib
import difflib
import io
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from msgspec.structs import asdict, replace

from batchrun.core.errors import UsageError
from batchrun.core.job import RULE_FIELDS
from batchrun.core.result import Spent, Tally
from batchrun.inputs.operators import Operators
from batchrun.runner.configuring import from_run
from batchrun.runner.invocation import Invocation, Source
from batchrun.runner.observer import Observer
from batchrun.settings.declarations import EXPRESSIONS, Settings
from batchrun.settings.sources import Config
from batchrun.settings.stages import OF_A_RUN, Stage, as_before
from batchrun.store.folder import MANIFEST
from batchrun.store.reader import StoredRun

# What a stage cannot be tried with, since it takes a real row.
_OF_ROWS = (*EXPRESSIONS, *RULE_FIELDS, "group_size", "keep_unmatched", "fill", "system", "only")
_MADE_UP = {"check": "true", "expect_rubric": "-", "judge_score": "a=-", "answer": "-"}


class Stages:
    def __init__(self, whole: Invocation) -> None:
        """Checks every stage's expressions and templates. Raises UsageError."""
        self._whole, config = whole, whole.config
        if config.settings.shard:
            raise UsageError("A pipeline cannot be split by --shard. Split its source instead.")
        for warning in config.warnings:
            whole.observer.warn(warning)
        self._stages = {stage.name: stage for stage in config.stages}
        self.names = list(self._stages)
        self._configs: dict[str, Config] = {}
        self._operators: dict[str, Operators] = {}
        later = frozenset[str]()
        for stage in config.stages:
            self._configs[stage.name] = self._config(stage)
        for stage in reversed(config.stages):
            self._configs[stage.name] = own = replace(self._configs[stage.name], later_names=later)
            is_of_a_run = isinstance(stage.source, str) or (stage.source / MANIFEST).is_file()
            with naming(stage.name):
                self._operators[stage.name] = Operators(own, is_of_a_run)
            later = self._operators[stage.name].names

    def _config(self, stage: Stage) -> Config:
        config, is_first = self._whole.config, stage.name == self.names[0]
        shared = config.settings
        settings = stage.over(shared, is_first)
        only = self._selected_in(stage.name)
        settings = replace(settings, only=only, rerun=shared.rerun and bool(only))
        if shared.only and not any(map(self._selected_in, [*self._configs, stage.name])):
            settings = replace(settings, limit=0)  # it comes before the jobs that are selected
        before = self._configs.get(str(stage.source))
        repeated = before and as_before(settings, asdict(before.settings))
        settings = repeated or settings
        settings = replace(
            settings, resume=True, deadline=None, cancel=shared.cancel and settings.batch
        )
        sources = (each.source for each in config.stages)
        return replace(
            config,
            settings=settings,
            warnings=(),
            origins={**config.origins, **{name: name for name in stage.values}},
            stages=(),
            repeats_its_source=bool(repeated),
            stage=stage.name,
            source_folders=tuple(
                p.resolve() for p in sources if isinstance(p, Path) and p.is_dir()
            ),
        )

    def _selected_in(self, name: str) -> tuple[str, ...]:
        """An id is of the stage that it begins with, or that a resume has named, or the first."""
        config, chosen = self._whole.config, []
        for written in config.settings.only:
            stage, _, own = written.partition(": ")
            if stage not in self._stages or not own:
                stage, own = config.stage or self.names[0], written
            chosen += [own] * (stage == name)
        return tuple(chosen)

    def invocation(self, name: str, top: Path, elsewhere: Spent) -> Invocation:
        """For a stage whose source is there. *elsewhere* is what the others have cost."""
        config, source = self._configs[name], self._stages[name].source
        settings, path = config.settings, top / source  # a file's path is absolute
        # A stage that was renamed has left its answers under its old name.
        gone = (p.parent for p in top.glob(f"*/{MANIFEST}") if p.parent.name not in self._stages)
        tokens, usd = settings.budget_tokens, settings.budget_usd
        settings = replace(
            settings,
            out=str(top / name),
            reuse=(*settings.reuse, *map(str, gone)),
            budget_tokens=tokens and max(0, tokens - elsewhere.tokens),
            budget_usd=usd and max(0.0, usd - elsewhere.usd),
        )
        commits_of = config.commits_of and config.commits_of / name
        config = replace(config, settings=settings, commits_of=commits_of)
        rows = Source.of_path(path)
        if (path / MANIFEST).is_file():
            config = from_run(config, StoredRun(path))
        rows = replace(rows, name=source if isinstance(source, str) else rows.name, stem=name)
        observer = _OfAStage(self._whole.observer, name, elsewhere)
        return replace(self._whole, source=rows, config=config, observer=observer)

    def stand_in(self, name: str, top: Path) -> Invocation:
        """The stage with one made-up row, which shows what its model and sandbox lack."""
        config, usual = self._configs[name], Settings()
        settings = config.settings
        blank = {name: getattr(usual, name) for name in _OF_ROWS}
        filled = {target.partition(".")[0] for target in settings.fill or ()}
        blank |= {n: text for n, text in _MADE_UP.items() if n in filled or getattr(settings, n)}
        of_rows = (*_OF_ROWS, "template")
        vary = {
            name: values for name, values in (settings.vary or {}).items() if name not in of_rows
        }
        needs_its_row = filled & {"model", "from_repo", "from_image", "inputs", "files"}
        settings = replace(
            settings,
            **blank | ({"setup_command": None} if needs_its_row else {}),
            template="-",
            vary=vary or None,
            out=str(top / f".{name}"),
            reuse=(),
            rerun=False,
            cancel=False,
            allow_empty=True,
        )
        row = b"" if "model" in filled and not settings.model else b"{}\n"
        source = Source(name, name, lambda: io.BufferedReader(io.BytesIO(row)))
        config = replace(config, settings=settings)
        return replace(self._whole, source=source, config=config, observer=Observer())

    def source_of(self, name: str) -> str | Path:
        return self._stages[name].source

    async def try_out(self, top: Path, look: Callable[[Invocation], Awaitable[set[str]]]) -> None:
        """*look* checks a stage, or else a stand-in for it, and returns its rows' columns."""
        columns: dict[str, set[str]] = {}
        for name, stage in self._stages.items():
            with naming(name):
                if isinstance(stage.source, Path):
                    quiet = replace(self.invocation(name, top, Spent()), observer=Observer())
                    columns[name] = await look(quiet)
                    continue
                known = columns[stage.source] - {"rows"}
                if stage.source.lower() in known:
                    self._whole.observer.warn(
                        f"The stage {stage.source} hides a column of its name."
                    )
                columns[name] = self._columns_after(name, known, stage.source)
                await look(self.stand_in(name, top))

    def _columns_after(self, name: str, known: set[str], source: str) -> set[str]:
        """Refuses a name that no row can have. With no *known* ones, there are no rows yet."""
        if not known:
            return known
        operators, settings = self._operators[name], self._configs[name].settings
        as_it_was, known = known, known | {*OF_A_RUN, source.lower()}
        self._require_verdicts_and_data(name, source, as_it_was)
        for key, expression in operators.expressions.items():
            _require(expression.template.required, known, key)
            known = known | {"item"} if key == "each" else known
        if settings.group_by:
            column = settings.group_by.strip().lower()
            for where, _, template in operators.templates:
                _require(
                    template.required_of_rows, known, f"{_as_a_key(where)}, in its loop over rows,"
                )
            known = {"id", "key", "rows", column if column.isidentifier() else "key"}
        for where, _, template in operators.templates:
            _require(template.required, known, _as_a_key(where))
        targets = {target for _, target, _ in operators.templates}
        if known.union(targets).isdisjoint(("prompt", "messages")):
            raise UsageError("its rows have no prompt. Give it a template, such as {{ output }}.")
        return as_it_was | {source.lower()} if self._configs[name].repeats_its_source else known

    def _require_verdicts_and_data(self, name: str, source: str, columns: set[str]) -> None:
        """An operator would find them null in every row, and so take all of the rows or none."""
        earlier = self._configs[source].settings
        given = {
            *(target.partition(".")[0] for target in (*(earlier.fill or ()), *(earlier.vary or ())))
        }
        given |= set() if earlier.template else columns
        given |= {
            field
            for field in (*RULE_FIELDS, "schema", "scorers_from")
            if getattr(earlier, field) not in (None, ())
        }
        has_rules = self._whole.scorers or not given.isdisjoint((*RULE_FIELDS, "scorers_from"))
        lacks = {} if has_rules else dict.fromkeys(("passed", "score"), "rule, such as expect")
        lacks |= {} if "schema" in given else {"data": "schema"}
        for key, expression in self._operators[name].expressions.items():
            for used in sorted(expression.template.required & lacks.keys()):
                raise UsageError(f"{key} uses {used}, but {source} has no {lacks[used]}. Add one.")

    def over_budget(self, spent: Spent) -> str:
        settings = self._whole.config.settings
        if settings.budget_usd is not None and spent.usd >= settings.budget_usd:
            used = f"${spent.usd:,.4f} of its budget of ${settings.budget_usd:,}"
            return f"The pipeline has cost {used}. Raise --budget-usd."
        if settings.budget_tokens is not None and spent.tokens >= settings.budget_tokens:
            used = f"{spent.tokens} tokens of its budget of {settings.budget_tokens}"
            return f"The pipeline has used {used}. Raise --budget-tokens."
        return "What is left of the pipeline's budget is too little for its batch. Raise it."


def _as_a_key(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _require(names: frozenset[str], known: set[str], where: str) -> None:
    if unknown := sorted(names - known):
        near = difflib.get_close_matches(unknown[0], known, n=1)
        fix = f"Did you mean {near[0]}?" if near else f"They have: {', '.join(sorted(known)[:40])}."
        raise UsageError(f"{where} uses {unknown[0]}, which its rows will not have. {fix}")


@contextlib.contextmanager
def naming(stage: str) -> Iterator[None]:
    try:
        yield
    except UsageError as exc:
        raise type(exc)(f"Stage {stage}: {exc}") from exc


class _OfAStage(Observer):
    def __init__(self, whole: Observer, name: str, elsewhere: Spent) -> None:
        self._whole, self._name, self._elsewhere = whole, name, elsewhere

    def warn(self, message: str) -> None:
        self._whole.warn(type(message)(f"Stage {self._name}: {message}"))

    def status(self, message: str) -> None:
        self._whole.status(message)

    def progress(self, tally: Tally, jobs: int, spent: Spent) -> None:
        self._whole.stage = self._name
        before = self._elsewhere
        self._whole.progress(
            tally, jobs, Spent(before.tokens + spent.tokens, before.usd + spent.usd)
        )
