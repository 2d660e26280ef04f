"""A job, with every setting resolved: what is asked, where, how it is scored, and its limits."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from batchrun.core.attachments import Attachment
from batchrun.core.result import Result

FILE_TOOLS = ("read_file", "write_file", "edit_file", "list_files")
BUILTIN_TOOLS = (*FILE_TOOLS, "bash", "get_current_time")
READ_ONLY_TOOLS = ("read_file", "list_files", "get_current_time")
TEXT_RULES = (
    *("expect", "expect_regex", "expect_exact", "expect_number"),
    *("expect_choice", "expect_math", "expect_data"),
)
JUDGED = ("expect_rubric", "judge_score")
RULE_FIELDS = (*TEXT_RULES, "check", *JUDGED)
_rule_values = operator.attrgetter(*RULE_FIELDS)
LONG_CHECK_S = 600.0
# What vendors' requests call max_tokens, in order of precedence.
CAP_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class Limits(msgspec.Struct, frozen=True, gc=False):
    """Bounds on one attempt, under their names in the jobs file. Times are in seconds."""

    max_steps: int
    max_tool_calls: int
    timeout: float
    tool_timeout: float
    max_total_tokens: int | None


class BatchLine(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A line of a vendor's batch file, sent as it is where the server speaks its protocol."""

    protocol: str
    body: dict[str, Any]
    tools: list[dict[str, Any]]
    betas: str = ""  # an agent's anthropic-beta header


class SharedStart(NamedTuple):
    """Where the long text ends that a job begins with, as others of its run do."""

    key: int
    message: int  # in the job's messages, or -1 for `system`
    chars: int  # of that one
    total_chars: int


class Query(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What is asked, and of which model."""

    model: str = ""
    system: str | None = None
    messages: list[dict[str, Any]] = []  # OpenAI's chat shape
    attach: tuple[str, ...] = ()
    attached: tuple[Attachment, ...] = ()  # the files that `attach` names
    follow_ups: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    agent_command: str | None = None
    agent: str | None = None  # by name. "oracle" and "nop" have no model.
    answer: str | None = None  # made elsewhere, so that there is no model either
    agent_protocol: str = ""  # what its model speaks, which is known only once it runs
    schema: dict[str, Any] | None = None
    max_tokens: int | None = None
    compact: bool = False
    temperature: float | None = None
    seed: int | None = None
    think: bool | str | None = None
    num_ctx: int | None = None
    params: dict[str, Any] = {}
    batch_line: BatchLine | None = None
    shared_start: SharedStart | None = None
    will_call: bool = False  # a tool, as far as can be told

    @property
    def has_stand_in(self) -> bool:
        """Whether the oracle, nop or a given answer takes the model's place."""
        return bool(self.agent and not self.model) or self.answer is not None

    @property
    def coding_agent(self) -> str | None:
        """The named program that takes the turn, and must be installed."""
        return self.agent if self.model else None


class Task(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a task says of its environment. A variable may be `${NAME}` or `${NAME:-text}`."""

    folder: str
    workdir: str | None = None
    variables: dict[str, str] = {}
    max_memory: int | None = None
    hosts: tuple[str, ...] | None = None  # the most that it may reach. None is whatever is granted.
    tests_download: bool = False
    test_variables: dict[str, str] = {}
    solution_variables: dict[str, str] = {}
    solution_digest: str | None = None  # only for the oracle


class Environment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The workspace that a job starts in, and what is kept of it."""

    files: dict[str, str] = {}
    inputs: tuple[str, ...] = ()
    inputs_digest: str | None = None
    outputs: tuple[str, ...] = ()
    from_image: str | None = None  # as PLACE@DIGEST
    from_repo: str | None = None  # as REAL_PATH@COMMIT
    setup_command: str | None = None
    setup_timeout: float = 600.0
    task: Task | None = None
    # An earlier turn's work, which is laid over it.
    restore: Literal["checkpoint", "patch", "kept", "all"] | None = None

    @property
    def commit(self) -> str:
        return (self.from_repo or "").rpartition("@")[2]

    @property
    def image_digest(self) -> str:
        return (self.from_image or "").rpartition("@")[2]

    @property
    def has_files(self) -> bool:
        return bool(self.files or self.inputs or self.is_built)

    @property
    def is_built(self) -> bool:
        """Whether its starting state comes from the cache."""
        return bool(self.from_image or self.from_repo or self.setup_command)


class Expected(NamedTuple):
    """One rule of a job."""

    name: str  # of its verdict: `expect`, and `expect_2` for the second of that field
    field: str
    value: Any


def _name_of(field: str, place: int, value: Any) -> str:
    if field == "judge_score":
        return str(value.partition("=")[0])
    return f"{field}_{place}" if place > 1 else field


def field_of(verdict_name: str) -> str | None:
    """The field of the rule that gives a verdict of this name. A scorer or a rating has none."""
    field, _, place = verdict_name.rpartition("_")
    field = field if place.isdecimal() else verdict_name
    return field if field in RULE_FIELDS else None


class Rules(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """How an answer is scored.

    Every value of a rule applies. None holds the place of one that is blank in this row, so that
    the later ones have the same names in all rows. It is never the last.
    """

    expect: tuple[str | None, ...] = ()
    expect_regex: tuple[str | None, ...] = ()
    expect_exact: tuple[str | None, ...] = ()
    expect_number: tuple[str | None, ...] = ()
    expect_choice: tuple[str | None, ...] = ()
    expect_math: tuple[str | None, ...] = ()
    expect_data: tuple[dict[str, Any] | None, ...] = ()
    expect_rubric: tuple[str | None, ...] = ()
    judge_score: tuple[str | None, ...] = ()  # each as NAME=TEXT
    judge_model: str | None = None
    answer_from: str | None = None
    check: tuple[str, ...] = ()  # commands, all of which must pass
    check_files: dict[str, str] = {}
    check_timeout: float | None = None
    check_from: tuple[str, ...] = ()
    check_inputs: tuple[str, ...] = ()
    check_inputs_digest: str | None = None
    check_scripts: str | None = None  # a digest of the files that it names under --allow-read
    check_always: bool | None = None
    check_live: bool | None = None
    check_report: str | None = None
    must_pass: tuple[str, ...] = ()
    has_reward: bool = False  # the check is a task's tests
    scorers: dict[str, str] = {}  # each one's name, and a digest of its code

    @property
    def all(self) -> list[Expected]:
        """All but the scorers. The commands of the check are one rule."""
        return [
            Expected(_name_of(field, place, value), field, value)
            for field, values in zip(RULE_FIELDS, _rule_values(self), strict=True)
            if values
            for place, value in enumerate([values] if field == "check" else values, 1)
            if value is not None
        ]

    @property
    def names(self) -> list[str]:
        """In the order of their verdicts."""
        return [*(rule.name for rule in self.all), *self.scorers]

    @property
    def only_rate(self) -> bool:
        """Whether they give scores, and can neither pass nor fail an answer."""
        return not self.scorers and all(rule.field == "judge_score" for rule in self.all)

    @property
    def read_the_row(self) -> bool:
        """Whether a verdict may depend on the job's id and metadata."""
        commands = (*self.check, *self.check_files.values())
        return bool(self.scorers) or any("BATCHRUN_ROW" in text for text in commands)


ORIGIN = "_from"  # in a run's copy of a line that batchrun has made


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a job has from the rows that it was made of, other than their fields."""

    id: str
    parents: tuple[str, ...] = ()
    fault: str | None = None
    is_forgiven: bool = False  # its fault is a value's, and no reason to refuse the other rows
    waits: bool = False  # for a member that its group may lack, so its row is pending
    warning: str | None = None
    task: str | None = None  # its folder
    keeps: Result | None = None  # the answer that it has in place of a request
    position: int | None = None  # in the first table, of the row that it came from, if just one


class Job(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str
    index: int
    source_id: str
    sample: int = 1
    variant: str | None = None
    has_id: bool = True
    request_key: str = ""
    score_key: str | None = None
    metadata: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()
    problem: str | None = None  # set on a bad line kept by --skip-invalid
    origin: Origin | None = None

    query: Query = Query()
    environment: Environment = Environment()
    rules: Rules = Rules()
    limits: Limits

    def setting(self, name: str) -> Any:
        """A field of it or of any part."""
        return getattr(getattr(self, _PART_OF[name]) if name in _PART_OF else self, name)

    def settings(self, names: tuple[str, ...]) -> dict[str, Any]:
        """Those that are set, as in the jobs file, where a single rule is no list."""
        return {
            name: value[0] if name in RULE_FIELDS and len(value) == 1 else value
            for name, value in zip(names, _getter(names)(self), strict=True)
            if value is not None
            and (value or name == "schema" or not isinstance(value, tuple | dict))
        }

    @property
    def parents(self) -> tuple[str, ...]:
        return self.origin.parents if self.origin else ()

    @property
    def keeps(self) -> Result | None:
        return self.origin.keeps if self.origin else None

    @property
    def is_scored(self) -> bool:
        return bool(self.rules.scorers) or any(_rule_values(self.rules))

    @property
    def checks_always(self) -> bool:
        """Whether the check also runs after a turn that gave no whole answer."""
        given = self.rules.check_always
        return bool(self.rules.check) and (self._is_code_task if given is None else given)

    @property
    def checks_live(self) -> bool:
        """Whether the job's processes are still up during the check."""
        rules = self.rules
        is_apart = rules.check_from or rules.check_files or rules.check_inputs
        default = not (is_apart or self.environment.from_repo)
        return default if rules.check_live is None else rules.check_live

    @property
    def check_time_s(self) -> float:
        default = LONG_CHECK_S if self._is_code_task else 0
        return self.rules.check_timeout or max(default, self.limits.tool_timeout)

    @property
    def runs_commands(self) -> bool:
        commands = self.rules.check or self.environment.setup_command or self.query.agent_command
        return "bash" in self.query.tools or bool(commands)

    @property
    def needs_folder(self) -> bool:
        return bool(self.query.tools or self.environment.has_files or self.runs_commands)

    @property
    def _is_code_task(self) -> bool:
        return bool(self.environment.from_repo or self.environment.from_image)


_PARTS = {"query": Query, "environment": Environment, "rules": Rules, "limits": Limits}
_PART_OF = {name: part for part, kind in _PARTS.items() for name in kind.__struct_fields__}


@functools.cache
def _getter(names: tuple[str, ...]) -> Callable[[Job], tuple[Any, ...]]:
    return operator.attrgetter(*(f"{_PART_OF[n]}.{n}" if n in _PART_OF else n for n in names))


def parts_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """A job's parts, from fields under their names in the jobs file. Others stay as they are."""
    sorted_: dict[str | None, dict[str, Any]] = {None: {}}
    for name, value in values.items():
        sorted_.setdefault(_PART_OF.get(name), {})[name] = value
    return sorted_[None] | {part: _PARTS[part](**own) for part, own in sorted_.items() if part}
