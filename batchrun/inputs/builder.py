"""From one line's object to a Job. Faults are ValueErrors that give the cause and the fix."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from batchrun import keys
from batchrun.core import modelname, tool
from batchrun.core.errors import UsageError
from batchrun.core.job import BUILTIN_TOOLS, FILE_TOOLS, RULE_FIELDS, Job, Limits, parts_of
from batchrun.core.messages import Json
from batchrun.core.result import Result
from batchrun.inputs import advice, batch_lines, untrusted
from batchrun.inputs.attachments import Attachments
from batchrun.inputs.files import Inputs
from batchrun.inputs.messages import check_messages
from batchrun.inputs.repos import Repos
from batchrun.inputs.rules import RunRules
from batchrun.inputs.variants import Variant, overrule, variants_of
from batchrun.llm.profiles import PROFILES
from batchrun.settings import parsers
from batchrun.settings.declarations import JOB_FIELDS, OPTIONS, Settings, Shapes, job_fields
from batchrun.settings.sources import Config
from batchrun.settings.stages import OF_A_RUN, OF_OPERATORS

MAX_ID_CHARS = 1000
_LIMITS = Limits.__struct_fields__
_MERGED = job_fields(merges=True)
_NOT_FOR_BATCH_LINES = ("system", "temperature", "seed")
_VARIED_IN_BATCH_LINES = ("model", *job_fields(shapes=Shapes.SCORE))
_PARSERS = {name: OPTIONS[name].parse for name in JOB_FIELDS} | {
    "model": parsers.filled_text,
    "expect_regex": parsers.several(parsers.regex),
}
_NOT_UNSET_IF_EMPTY = ("prompt", "system", "tools", "check_from")
_WITH_FILES = ("files", "inputs", "outputs", "check", "setup_command", "from_repo", "from_image")
_PATHS = ("attach", "inputs", "check_inputs", "from_repo", "from_image")
_STAND_INS = {"oracle": "/solution/solve.sh", "nop": "true"}
# For agents and tasks, in place of the defaults, which are for a prompt with a few calls.
_LONG = {"max_steps": 200, "max_tool_calls": 1000, "timeout": 3600.0, "tool_timeout": 600.0}
_TASK = frozenset(("prompt", "messages"))
_KNOWN = frozenset((*_PARSERS, *_TASK))


class JobBuilder:
    """Reads ids for the whole run. Jobs are built by `variants`, which without --vary is itself."""

    def __init__(
        self, config: Config, own_tools: Collection[str], scorers: Mapping[str, str]
    ) -> None:
        self.config, self._settings = config, (settings := config.settings)
        self._id_field = settings.id_field.lower()
        self._not_metadata = {self._id_field}
        self._not_metadata |= {"rows"} if settings.group_by else set()
        self._provider = modelname.split(settings.model)[0] if settings.model else None
        self._endpoints = {name: dict[str, Any]() for name in PROFILES} | (settings.endpoints or {})
        try:
            if settings.model:
                modelname.qualify(settings.model, self._endpoints)
        except ValueError as exc:
            raise UsageError(f"{config.where('model')} {exc}") from exc
        self._rules = RunRules(config, scorers)
        self._own_tools, self._all_tools = tuple(own_tools), (*BUILTIN_TOOLS, *own_tools)
        self.warnings: list[str] = []
        self._odd_names = advice.OddNames(_KNOWN, self.warnings.append)
        self._attachments = Attachments(config)
        self.inputs = Inputs(config, self._warn_once)
        self.repos = Repos(config, self.inputs, self._warn_once)
        self._images: dict[str, str | ValueError] = {}
        self._fillers: dict[bytes, Any] = {}
        self.variant: Variant | None = None
        self.variants = [self]
        if settings.vary:
            self.variants = list(map(self._under, variants_of(settings)))
        else:
            self._take_defaults(settings)

    def _under(self, variant: Variant) -> "JobBuilder":
        builder, settings = copy.copy(self), variant.settings
        if settings.model:
            try:
                model = modelname.qualify(settings.model, self._endpoints, self._provider)
            except ValueError as exc:
                raise UsageError(f"--vary model {exc}") from exc
            builder._provider, settings = modelname.split(model)[0], replace(settings, model=model)
        builder.variant, builder._settings = variant, settings
        builder._take_defaults(settings)
        return builder

    def _take_defaults(self, settings: Settings) -> None:
        self.limits = Limits(*(getattr(settings, name) for name in _LIMITS))
        usual = Settings()
        # The limits that an agent or a task may set.
        self._open = {
            name
            for name in (*_LIMITS, "setup_timeout", "check_timeout")
            if getattr(settings, name) == getattr(usual, name)
            and not (name in self.config.given or settings.untrusted)
        }
        self._templates = None
        if settings.rows_are_data:
            from batchrun.inputs.template import Templates, unfilled

            self._templates = Templates(settings, self._fillers)
            for warning in unfilled(settings):
                self._warn_once(warning)
        self._from_models = _paths_from_models(settings, self.inputs.earlier)
        self._defaults = {
            name: value
            for name in JOB_FIELDS
            if name not in _LIMITS and (value := getattr(settings, name)) is not None
        }
        self._defaults.setdefault("tools", (*FILE_TOOLS, *self._own_tools))
        try:
            self._defaults["tools"] = self._tools(self._defaults["tools"])
            if settings.expect_regex and not self._templates:
                parse_field("expect_regex", settings.expect_regex)
            _check_schema(settings.schema)
        except ValueError as exc:
            raise UsageError(f"The run's setting {exc}") from exc

    def read_id(self, row: Json) -> str | None:
        fields = {name.strip().lower(): value for name, value in row.items()}
        value = row.get(self._settings.id_field, fields.get(self._id_field))
        if value is None and batch_lines.is_request(fields):
            value = fields["custom_id"]
        if value is None:
            if self._id_field != "id":
                raise ValueError(f"the row has no {self._settings.id_field}. Check --id-field.")
            return None
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # as pandas writes an integer column that has gaps
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError(f"the id {str(value)[:40]} must be text or a whole number.")
        if not 0 < len(text := str(value)) <= MAX_ID_CHARS:
            raise ValueError(f"the id must have 1 to {MAX_ID_CHARS} characters. Give it a name.")
        return text

    def build(
        self, row: Json, job_id: str, index: int, has_id: bool, task: str | None = None
    ) -> Job:
        given, extra = self._sort_fields(row)
        values = dict(self._defaults)
        provider, batch_line, answer = self._provider, None, given.pop("answer", None)
        if answer is not None and not any(map(given.get, _TASK)):
            messages = [{"role": "user", "content": ""}]
            given = {name: value for name, value in given.items() if name not in _TASK}
        elif self._templates is None and batch_lines.is_request(given | extra):
            batch_line, implied = batch_lines.read_request(given | extra)
            provider = provider or ("anthropic" if batch_line.protocol == "anthropic" else "openai")
            extra = {
                name: value for name, value in extra.items() if name not in batch_lines.ENVELOPE
            }
            given = {**given, **implied, "params": None, "tools": ()}
            given = {name: value for name, value in given.items() if value is not None}
            values = {k: v for k, v in values.items() if k not in _NOT_FOR_BATCH_LINES}
            messages = given.pop("messages")
        else:
            messages = _conversation(given.pop("prompt", None), given.pop("messages", None), extra)
        if messages[0]["role"] in ("system", "developer"):
            if self.variant and "system" in self.variant.targets and len(messages) > 1:
                messages = messages[1:]
                self._note_overruled("system")
            else:
                values.pop("system", None)

        own = {name: parse_field(name, value) for name, value in given.items()}
        for name in self._from_models.intersection(own):
            for path in [own[name]] if isinstance(own[name], str) else own[name]:
                if not self.inputs.artifact(path):
                    raise ValueError(
                        f"{name} is filled from an earlier answer, so it may name only artifacts "
                        f"of that run, and not {path[:80]!r}. Use {{{{ artifacts }}}}, or a column."
                    )
        if self.variant and not self._templates:
            self._overrule(self.variant, own, is_batch_line=batch_line is not None)
        if "tools" in own:
            own["tools"] = self._tools(own["tools"])
        warnings = []
        if self._settings.untrusted:
            if not self._templates:  # which are the caller's own, and were checked when read
                untrusted.check(own, is_batch_line=batch_line is not None)
            warnings = untrusted.lower(own, self._defaults, self._settings)
        _check_schema(own.get("schema"))
        limits, of_task, agent = self.limits, {}, self._settings.agent
        if agent and "agent_command" in values | own:
            raise ValueError("agent_command and --agent both name the agent. Keep one.")
        if agent or task:
            limits = replace(limits, **{k: v for k, v in _LONG.items() if k in self._open})
        if task:
            from batchrun.inputs.tasks import settings_of

            of_task = settings_of(task, self._settings, self.inputs, self._open)
            if self._settings.check:
                self._warn_once("--check takes the place of each task's own tests.")
            if self._settings.tools is None:
                # The file tools cover only the workspace, which cannot be /.
                is_at_root = of_task["task"].workdir == "/"
                own["tools"] = ("bash", *self._own_tools) if is_at_root else self._all_tools
            own |= {name: of_task.pop(name) for name in _LIMITS if name in of_task}
        for name, value in own.items():
            if name in _LIMITS:
                limits = replace(limits, **{name: value})
            elif name in _MERGED:
                values[name] = values.get(name, {}) | value
            else:
                values[name] = value
        if agent:
            values |= {"agent": agent, "agent_command": _STAND_INS.get(agent, agent)}
        if agent == "oracle" and not task:
            raise UsageError("--agent oracle runs a task's solution. Name a folder of tasks.")
        if answer is not None:
            values |= {"model": "", "answer": answer}
        elif agent in _STAND_INS:
            values["model"] = ""
        elif "model" in own:
            values["model"] = modelname.qualify(own["model"], self._endpoints, provider)
        elif "model" not in values:
            raise UsageError(f"No model is named. {modelname.HOW_TO_NAME}")
        if params := self._endpoints.get(modelname.endpoint_of(values["model"]), {}).get("params"):
            values["params"] = params | values.get("params", {})
        self._rules.complete(values)
        has_default_tools = self._settings.tools is None and "tools" not in own
        if self._templates and has_default_tools and not any(map(values.get, _WITH_FILES)):
            values["tools"] = self._own_tools  # the file tools would only cost tokens
        if values["tools"]:  # which a line has by default, and then seldom uses
            values["will_call"] = (
                bool(self._own_tools) or not has_default_tools or any(map(values.get, _WITH_FILES))
            )
        _check_turns(values, limits, is_batch_line=batch_line is not None)
        if "agent_command" in values and agent not in _STAND_INS:
            _fit_to_agent(values, messages, is_batch_line=batch_line is not None)
        if "from_image" in values and not task:
            values["from_image"] = self._pin_image(values["from_image"])
        values |= of_task
        if "from_repo" in values:
            values["from_repo"] = self.repos.pin(values["from_repo"])
        if values["inputs"]:
            values["inputs_digest"] = self.inputs.digest("inputs", values["inputs"])
        if extra:
            if not self._templates:
                self._odd_names.note(extra)
            values["metadata"] = (
                self._defaults.get("metadata", {}) | extra | own.get("metadata", {})
            )
        return Job(
            id=job_id,
            source_id=job_id,
            index=index,
            has_id=has_id,
            limits=limits,
            warnings=tuple(warnings),
            **parts_of(values | {"messages": messages, "batch_line": batch_line}),
        )

    def check_rules_were_filled(self) -> None:
        if self._templates:
            self._templates.check_rules_were_filled()
            for warning in self._templates.warnings:
                self._warn_once(warning)

    def data_in(self, row: Json) -> Json:
        """The metadata of a row that makes no job. Only of plain data is it known which that is."""
        return self._defaults.get("metadata", {}) | self._but_id(row) if self._templates else {}

    def _but_id(self, row: Json) -> Json:
        return {k: v for k, v in row.items() if k.strip().lower() not in self._not_metadata}

    def samples(self, job: Job) -> Iterator[Job]:
        """The job once for each sample, with its keys."""
        if job.query.attach:
            job = replace(job, query=replace(job.query, attached=self._attachments.of(job)))
        if self.variant:
            job = replace(job, id=f"{job.id}@{self.variant.name}", variant=self.variant.name)
        seed = job.query.seed
        for offset in range(self._settings.samples):
            one = job
            if self._settings.samples > 1:
                one = replace(
                    job,
                    id=f"{job.id}#{offset + 1}",
                    index=job.index + offset,
                    sample=offset + 1,
                    query=replace(job.query, seed=None if seed is None else seed + offset),
                )
            yield one if one.problem else keys.with_keys(one)

    def keeping(self, row: Json, job_id: str, index: int, kept: Result) -> Job:
        """A job that has the answer *kept*, and these rules if the row can fill them."""
        try:
            job = self.build(row, job_id, index, True)
        except UsageError:
            raise
        except ValueError:
            named = {"id": job_id, "source_id": job_id, "index": index}
            job = Job(**named, limits=self.limits, metadata=self.data_in(row))  # type: ignore[arg-type]
        job = replace(job, query=replace(job.query, model=kept.model or ""))
        said = [kept.request_key or kept.fingerprint, kept.output, kept.steps, kept.output_tokens]
        said += [kept.review.mark.at] if kept.review else []
        return replace(job, request_key=keys.of_value(said), score_key=keys.score_key(job))

    def _pin_image(self, written: str) -> str:
        from batchrun.inputs import images

        if written not in self._images:  # a fault too, which may have taken long to find
            try:
                is_the_runs = written == self._settings.from_image
                self._images[written] = images.pin(written, self.inputs, is_the_runs)
            except ValueError as exc:
                self._images[written] = exc
        if isinstance(found := self._images[written], ValueError):
            raise ValueError(str(found))
        return found

    def _sort_fields(self, row: Json) -> tuple[Json, Json]:
        """Split a row into job fields and the rest, which is metadata."""
        if self._templates:
            given = self._templates.render(row)
            if not given.keys() & _TASK:
                given |= {
                    k.strip().lower(): v for k, v in row.items() if k.strip().lower() in _TASK
                }
            return given, self._but_id(row)
        given, extra = {}, {}
        for written, value in row.items():
            name = written.strip().lower()
            if name == self._id_field and name not in _KNOWN:
                continue
            if name not in _KNOWN:
                extra[written] = value
            elif _is_unset(name, value):
                continue
            elif name in given:
                raise ValueError(f"the field {name} appears twice, in different case. Keep one.")
            else:
                given[name] = value
        return given, extra

    def _overrule(self, variant: Variant, own: Json, is_batch_line: bool) -> None:
        for target in variant.targets if is_batch_line else ():
            if target.partition(".")[0] not in _VARIED_IN_BATCH_LINES:
                raise ValueError(
                    f"a vendor's request line is sent as it is, so --vary cannot set its {target}. "
                    "Write the line with messages."
                )
        for target in overrule(variant, own):
            self._note_overruled(target)

    def _note_overruled(self, target: str) -> None:
        self._warn_once(f"Some lines set their own {target}, and --vary replaces it.")

    def _warn_once(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _tools(self, names: tuple[str, ...]) -> tuple[str, ...]:
        if any(name.lower() == "all" for name in names):
            return self._all_tools
        names = tuple(dict.fromkeys(tool for name in names for tool in self._meant_by(name)))
        for name in names:
            if name not in self._all_tools:
                raise ValueError(
                    f"tools names {name[:60]!r}, which is not one of {', '.join(self._all_tools)}. "
                    "Correct it, or load it with --tools-from or --mcp."
                )
        return names

    def _meant_by(self, name: str) -> list[str]:
        """A tool, in any case, or all those of an MCP server."""
        for spelling in (name, name.lower()):
            if spelling in self._all_tools:
                return [spelling]
        prefix = tool.prefix_of(name).lower()
        return [tool for tool in self._all_tools if tool.lower().startswith(prefix)] or [name]


def _paths_from_models(settings: Settings, earlier: Collection[str]) -> set[str]:
    """The fields that name files, and whose templates may print what a model wrote."""
    if not (earlier and settings.fill):
        return set()
    from batchrun.inputs.template import templates_in

    said = {*OF_A_RUN, *OF_OPERATORS, *map(str.lower, earlier)} - {"passed", "score"}
    return {
        name
        for _, name, template in templates_in(settings)
        if name in _PATHS and template.variables & said
    }


def _is_unset(name: str, value: Any) -> bool:
    if name in RULE_FIELDS:
        return parsers.is_blank(value)
    return value is None or (value == "" and name not in _NOT_UNSET_IF_EMPTY)


def parse_field(name: str, value: Any) -> Any:
    try:
        return _PARSERS[name](value)
    except ValueError as exc:
        raise ValueError(f"{name} {exc}.") from exc


def _check_schema(schema: Json | None) -> None:
    if schema is not None:
        from batchrun.inputs.schemas import check_schema

        check_schema(schema)


def _check_turns(values: Json, limits: Limits, is_batch_line: bool) -> None:
    if not (count := len(values.get("follow_ups", ()))):
        return
    if is_batch_line:
        raise ValueError("a vendor's request line gets one reply, so no follow_ups. Use messages.")
    if count >= limits.max_steps:
        raise ValueError(
            f"{count} follow_ups need at least {count + 1} replies, and max_steps is "
            f"{limits.max_steps} for the whole conversation. Raise max_steps."
        )


def _fit_to_agent(values: Json, messages: list[Json], is_batch_line: bool) -> None:
    roles = [each["role"] for each in messages if each["role"] not in ("system", "developer")]
    is_text = all(isinstance(each.get("content"), str) for each in messages)
    if is_batch_line or roles != ["user"] or not is_text:
        raise ValueError("an agent_command reads one text on its standard input. Use prompt.")
    if name := next(filter(values.get, ("attach", "follow_ups", "compact")), None):
        raise ValueError(f"{name} is for the built-in loop, and not an agent_command. Remove one.")
    values["tools"] = ()  # it brings its own


def _conversation(prompt: Any, messages: Any, extra: Json) -> list[Json]:
    if messages is not None:
        if prompt:
            raise ValueError("the line has both prompt and messages. Keep one.")
        return check_messages(messages)
    if prompt is None:
        raise ValueError(advice.no_prompt(extra))
    try:
        text = parsers.text(prompt)
    except ValueError as exc:
        raise ValueError(f"prompt {exc}. A conversation goes in messages.") from exc
    if not text.strip():
        raise ValueError("prompt is empty. Write the task, or remove the line.")
    return [{"role": "user", "content": text}]
