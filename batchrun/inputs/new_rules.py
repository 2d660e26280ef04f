"""For `score`: a finished row as a job, under rules that are filled from its metadata."""

from collections.abc import Mapping

import msgspec

from batchrun.core.errors import UsageError
from batchrun.core.job import JUDGED, RULE_FIELDS, Job, Limits, parts_of
from batchrun.core.messages import Json
from batchrun.inputs.builder import parse_field
from batchrun.inputs.rules import RunRules
from batchrun.inputs.template import Templates
from batchrun.settings.declarations import Settings, Shapes, job_fields
from batchrun.settings.sources import Config
from batchrun.store.records import Record

_FIELDS = job_fields(shapes=Shapes.SCORE)


class NewRules:
    def __init__(self, config: Config, earlier: Json, scorers: Mapping[str, str]) -> None:
        """*earlier* has the settings of the run that made the rows."""
        settings, fill = config.settings, {}
        for target, source in (settings.fill or {}).items():
            if target.partition(".")[0] in _FIELDS:
                fill[target] = source
            elif "fill" not in config.origins:  # a config file may serve `run` too
                raise UsageError(f"--fill {target} is no rule, and `score` asks nothing again.")
        self._given = {n: value for n in _FIELDS if (value := getattr(settings, n)) is not None}
        self.names = {*self._given, *(t.partition(".")[0] for t in fill)} & set(RULE_FIELDS)
        if not self.names and not scorers:
            raise UsageError(
                "There is no rule to score by. Give one, such as --expect-number '{{ answer }}'. "
                "Rules in the jobs file apply with `batchrun run --resume`."
            )
        self.as_written = self._given | {"fill": fill or None, "judge_model": settings.judge_model}
        self.as_written["scorers"] = list(scorers)
        self._templates = Templates(
            Settings(fill=fill, untrusted=settings.untrusted, **self._given)
        )
        named = msgspec.structs.replace(settings, model=settings.model or earlier.get("model"))
        self._rules = RunRules(msgspec.structs.replace(config, settings=named), scorers)
        self.inputs = self._rules.inputs
        self.judge = self._rules.judge if self.names.intersection(JUDGED) else None
        self._id_field = earlier.get("id_field", "id")
        self._limits = Limits(
            *(earlier.get(name, getattr(settings, name)) for name in Limits.__struct_fields__)
        )

    def check_rules_were_filled(self) -> None:
        self._templates.check_rules_were_filled()

    def job_for(self, row: Record) -> Job:
        """Raises ValueError if the row cannot fill the rules."""
        fields = self._given.copy()
        filled = self._templates.render({self._id_field: row.source_id, **row.metadata})
        for name, value in filled.items():
            value = parse_field(name, value)
            fields[name] = fields.get(name, {}) | value if name == "check_files" else value
        self._rules.complete(fields)
        return Job(
            id=row.id,
            index=row.index,
            source_id=row.source_id,
            limits=self._limits,
            metadata=row.metadata,
            **parts_of(fields),
        )
