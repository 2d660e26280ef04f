"""Every setting, declared once. Flags, variables, config keys and the docs follow from here."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import Annotated, Any

import msgspec

from batchrun.settings import parsers as p
from batchrun.settings import servers


class Section(StrEnum):
    JOB = "Job defaults"
    INPUT = "Reading jobs"
    SERVER = "Server"
    RUN = "Running"
    SANDBOX = "Tools and sandbox"


class Shapes(Enum):
    """What a job's field decides. A change to anything but NOTHING makes it another job."""

    NOTHING = auto()
    REQUEST = auto()  # what is asked, or the workspace in which it is
    SCORE = auto()


class Untrusted(Enum):
    """What --untrusted does when a line sets the field."""

    ALLOWED = auto()
    REFUSED = auto()
    CAPPED = auto()  # at the run's own value


class Option(msgspec.Struct, frozen=True):
    group: Section
    parse: p.Parser
    metavar: str
    help: str
    short: str | None = None
    trusted: bool = False  # never taken from a batchrun.toml that was merely found
    is_path: bool = False  # in a config file, relative to that file
    repeats: bool = False
    shapes: Shapes = Shapes.NOTHING
    untrusted: Untrusted = Untrusted.ALLOWED
    merges: bool = False  # a line's keys are added to the run's
    is_command: bool = False  # --fill quotes each value in it for the shell


JOB, INPUT, SERVER, RUN, SANDBOX = Section
REQUEST, SCORE = Shapes.REQUEST, Shapes.SCORE
REFUSED, CAPPED = Untrusted.REFUSED, Untrusted.CAPPED
COUNT, FROM_ZERO = p.whole(1), p.whole(0)
SANDBOXES = ("auto", "bwrap", "landlock", "seatbelt", "none")
AGENTS = ("claude-code", "codex", "opencode", "mini-swe-agent", "oracle", "nop")
KEEP = ("never", "failed", "always")
Texts = str | tuple[str | None, ...] | None


def _rule(parse: p.Parser, metavar: str, help: str, **more: Any) -> Option:
    """A rule may be given several times, and then all apply."""
    return Option(JOB, p.several(parse), metavar, help, repeats=True, shapes=SCORE, **more)


# fmt: off
class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A run's settings. Those of the group JOB are also fields of a job line."""

    model: Annotated[str | None, Option(
        JOB, p.model, "PROVIDER:NAME",
        "ollama:NAME, openai:NAME, anthropic:NAME, local, or another endpoint.", short="-m",
        shapes=REQUEST, untrusted=REFUSED)] = None
    system: Annotated[str | None, Option(
        JOB, p.text, "TEXT", "System prompt.", shapes=REQUEST)] = None
    attach: Annotated[tuple[str, ...], Option(
        JOB, p.listed, "PATH", "Picture or PDF to send with the prompt, relative to the jobs file.",
        repeats=True, shapes=REQUEST)] = ()
    follow_ups: Annotated[tuple[str, ...], Option(
        JOB, p.listed, "TEXT", "Further message, sent after the answer to the one before.",
        repeats=True, shapes=REQUEST)] = ()
    tools: Annotated[tuple[str, ...] | None, Option(
        JOB, p.tools, "NAMES",
        "Tool names, all or none. By default your own, and the file tools except on plain data.",
        repeats=True, shapes=REQUEST, untrusted=CAPPED)] = None
    files: Annotated[dict[str, str] | None, Option(
        JOB, p.files, "JSON", "Names and texts of files to write into the workspace.",
        shapes=REQUEST, merges=True)] = None
    inputs: Annotated[tuple[str, ...], Option(
        JOB, p.texts, "PATH",
        "File or folder to copy in, relative to the jobs file.", repeats=True, shapes=REQUEST)] = ()
    outputs: Annotated[tuple[str, ...], Option(
        JOB, p.globs, "GLOB", "Workspace files to keep as artifacts.", repeats=True,
        shapes=REQUEST)] = ()
    from_image: Annotated[str | None, Option(
        JOB, p.filled_text, "IMAGE", "Container image that commands run in, as root.",
        shapes=REQUEST, untrusted=REFUSED)] = None
    from_repo: Annotated[str | None, Option(
        JOB, p.filled_text, "PATH[@REF]",
        "Git repository to check out. The job leaves changes.patch.", shapes=REQUEST)] = None
    setup_command: Annotated[str | None, Option(
        JOB, p.filled_text, "COMMAND", "Command that prepares the workspace, run once and cached.",
        shapes=REQUEST, untrusted=REFUSED, is_command=True)] = None
    setup_timeout: Annotated[float, Option(
        JOB, p.duration, "TIME", "Time of the set-up.", untrusted=CAPPED)] = 600.0
    agent_command: Annotated[str | None, Option(
        JOB, p.filled_text, "COMMAND", "Your own agent: it reads the prompt and prints the answer.",
        shapes=REQUEST, untrusted=REFUSED, is_command=True)] = None
    schema: Annotated[dict[str, Any] | None, Option(
        JOB, p.schema, "JSON|FILE", "JSON Schema that the answer must meet.",
        shapes=REQUEST, untrusted=REFUSED)] = None
    expect: Annotated[Texts, _rule(
        p.filled_text, "TEXT", "Words that the answer must contain to pass.")] = None
    expect_regex: Annotated[Texts, _rule(
        p.filled_text, "PATTERN", "Pattern that the answer must contain to pass.",
        untrusted=REFUSED)] = None
    expect_exact: Annotated[Texts, _rule(
        p.label, "TEXT", "Text that the answer must be, apart from case and quotes.")] = None
    expect_number: Annotated[Texts, _rule(
        p.filled_text, "NUMBER", "What the answer's final number must equal.")] = None
    expect_choice: Annotated[Texts, _rule(
        p.filled_text, "LETTER", "The option that the answer must settle on.")] = None
    expect_math: Annotated[Texts, _rule(
        p.filled_text, "LATEX", "What the final answer must equal mathematically.")] = None
    expect_data: Annotated[dict[str, Any] | str | tuple[Any, ...] | None, _rule(
        p.mapping_or_template, "JSON", "Keys and values that the answer's JSON must have.")] = None
    expect_rubric: Annotated[Texts, _rule(
        p.filled_text, "TEXT", "What --judge-model must find true of the answer.")] = None
    judge_score: Annotated[Texts, Option(
        JOB, p.criteria, "NAME=TEXT", "What --judge-model rates from 1 to 5. It fails nothing.",
        repeats=True, shapes=SCORE)] = None
    answer_from: Annotated[str | None, Option(
        JOB, p.answer_from, "PART",
        "The part that is scored: code, boxed, last_line or re:PATTERN.",
        shapes=SCORE, untrusted=REFUSED)] = None
    check: Annotated[Texts, _rule(
        p.filled_text, "COMMAND", "Command that reads the answer and exits 0 to pass.",
        untrusted=REFUSED, is_command=True)] = None
    check_files: Annotated[dict[str, str] | None, Option(
        JOB, p.files, "JSON", "Like files, but written after the turn, for the check.",
        shapes=SCORE, merges=True)] = None
    check_timeout: Annotated[float | None, Option(
        JOB, p.duration, "TIME",
        "Time of the check: 10m with a repository or image, else --tool-timeout.",
        shapes=SCORE, untrusted=REFUSED)] = None
    check_from: Annotated[tuple[str, ...], Option(
        JOB, p.choice_of_files, "GLOB",
        "Check a fresh workspace, with only these files of the job's.",
        repeats=True, shapes=SCORE, untrusted=REFUSED)] = ()
    check_inputs: Annotated[tuple[str, ...], Option(
        JOB, p.texts, "PATH", "Like inputs, but copied in after the turn, for the check.",
        repeats=True, shapes=SCORE)] = ()
    check_always: Annotated[bool | None, Option(
        JOB, p.boolean, "", "Check however the turn ended. On with a repository or image.",
        shapes=SCORE)] = None
    check_live: Annotated[bool | None, Option(
        JOB, p.boolean, "", "Keep the job's services up for the check. On for a plain check.",
        shapes=SCORE, untrusted=REFUSED)] = None
    check_report: Annotated[str | None, Option(
        JOB, p.relative_path, "FILE", "JUnit file that the check writes. No test in it may fail.",
        shapes=SCORE, untrusted=REFUSED)] = None
    must_pass: Annotated[tuple[str, ...], Option(
        JOB, p.listed, "TEST", "Test in the check's report that must pass. Others then may fail.",
        repeats=True, shapes=SCORE, untrusted=REFUSED)] = ()
    max_steps: Annotated[int, Option(
        JOB, COUNT, "N", "Model replies in one attempt.", untrusted=CAPPED)] = 20
    max_tool_calls: Annotated[int, Option(
        JOB, FROM_ZERO, "N", "Tool calls in one attempt.", untrusted=CAPPED)] = 100
    timeout: Annotated[float, Option(
        JOB, p.duration, "TIME", "Working time of one attempt.", untrusted=CAPPED)] = 600.0
    tool_timeout: Annotated[float, Option(
        JOB, p.duration, "TIME", "Time of one command, check or tool of your own.",
        untrusted=CAPPED)] = 60.0
    max_tokens: Annotated[int | None, Option(
        JOB, COUNT, "N", "Output tokens of one reply. By default, all that the model can write.",
        untrusted=CAPPED)] = None
    max_total_tokens: Annotated[int | None, Option(
        JOB, COUNT, "N", "Input plus output tokens of one attempt.", untrusted=CAPPED)] = None
    compact: Annotated[bool, Option(
        JOB, p.boolean, "", "When the context fills, shorten the history and go on.")] = False
    temperature: Annotated[float | None, Option(
        JOB, p.number, "X", "Sampling temperature.", shapes=REQUEST)] = None
    seed: Annotated[int | None, Option(
        JOB, p.whole(-1), "N", "Sampling seed.", shapes=REQUEST)] = None
    think: Annotated[bool | str | None, Option(
        JOB, p.think, "LEVEL", "true, false, or an effort such as low or high.",
        shapes=REQUEST)] = None
    num_ctx: Annotated[int | None, Option(
        JOB, COUNT, "N", "Context size in tokens. Only Ollama can be told it.",
        shapes=REQUEST, untrusted=CAPPED)] = None
    params: Annotated[dict[str, Any] | None, Option(
        JOB, p.params, "JSON", "More request fields for the provider.",
        shapes=REQUEST, untrusted=REFUSED, merges=True)] = None
    metadata: Annotated[dict[str, Any] | None, Option(
        JOB, p.mapping, "JSON", "An object to copy to the result.", merges=True)] = None

    config: Annotated[str | None, Option(
        INPUT, p.filled_text, "FILE",
        "Settings file, instead of batchrun.toml beside the jobs.", trusted=True)] = None
    template: Annotated[str | None, Option(
        INPUT, p.filled_text, "TEXT|@FILE", "Jinja prompt, filled from each row of data.")] = None
    answer: Annotated[str | None, Option(
        INPUT, p.filled_text, "TEMPLATE",
        "Take each answer from its row, and ask no model for it.")] = None
    fill: Annotated[dict[str, Any] | None, Option(
        INPUT, p.pairs, "FIELD=TEXT|@FILE",
        "Set a job field from each row of data.", repeats=True)] = None
    vary: Annotated[dict[str, dict[str, Any]] | None, Option(
        INPUT, p.pairs, "NAME=VALUE",
        "Run each job with each value of a job default or template.", repeats=True)] = None
    agent: Annotated[str | None, Option(
        INPUT, p.one_of(*AGENTS), "NAME",
        f"Who takes the turn: {', '.join(AGENTS)}.")] = None
    id_field: Annotated[str, Option(
        INPUT, p.filled_text, "NAME", "Field that holds a job's id.")] = "id"
    sheet: Annotated[str | None, Option(
        INPUT, p.filled_text, "NAME", "Sheet to read, of a workbook that has several.")] = None
    encoding: Annotated[str | None, Option(
        INPUT, p.encoding, "NAME", "Encoding of the text files to read, if not UTF-8.")] = None
    columns: Annotated[tuple[str, ...], Option(
        INPUT, p.names, "A,B,C", "Names for the columns of a table that has no header.")] = ()
    each: Annotated[str | None, Option(
        INPUT, p.filled_text, "EXPR", "One job for each element of this list, as item.")] = None
    where: Annotated[str | None, Option(
        INPUT, p.filled_text, "EXPR", "Only the rows for which this Jinja is true.")] = None
    keep_unmatched: Annotated[bool, Option(
        INPUT, p.boolean, "", "A run's rows that --where leaves out keep their answers.")] = False
    unique: Annotated[str | None, Option(
        INPUT, p.filled_text, "EXPR", "Only the first row with each value.")] = None
    group_by: Annotated[str | None, Option(
        INPUT, p.filled_text, "EXPR", "One job for each value, with key and rows.")] = None
    group_size: Annotated[int | None, Option(
        INPUT, COUNT, "N", "Split groups that have more rows than this.")] = None
    samples: Annotated[int, Option(
        INPUT, COUNT, "N", "Run each job N times.")] = 1
    skip_invalid: Annotated[bool, Option(
        INPUT, p.boolean, "", "Give bad lines a failed row and run the rest.")] = False
    allow_empty: Annotated[bool, Option(
        INPUT, p.boolean, "", "Accept a file with no jobs.")] = False
    max_attach_size: Annotated[int, Option(
        INPUT, p.size, "SIZE", "Total size of one job's attachments.", trusted=True)] = 20 * 2**20
    shard: Annotated[tuple[int, int] | None, Option(
        INPUT, p.shard, "I/N", "Select the jobs whose index % N is I.")] = None
    only: Annotated[tuple[str, ...], Option(
        INPUT, p.texts, "ID", "Select this job.", repeats=True)] = ()
    limit: Annotated[int | None, Option(
        INPUT, FROM_ZERO, "N", "Select the first N jobs.")] = None

    base_url: Annotated[str | None, Option(
        SERVER, p.filled_text, "URL", "Address of the run's provider.", trusted=True)] = None
    api_key_env: Annotated[str | None, Option(
        SERVER, p.filled_text, "NAME", "Variable that holds its key.", trusted=True)] = None
    header: Annotated[dict[str, str] | None, Option(
        SERVER, servers.headers, "'NAME: VALUE'",
        "Header for it, in which $VARIABLES are filled in.", trusted=True, repeats=True)] = None
    endpoints: Annotated[dict[str, dict[str, Any]] | None, Option(
        SERVER, servers.endpoints, "JSON",
        "Your own servers by name, usually as tables in --config.", trusted=True)] = None
    env_file: Annotated[str | None, Option(
        SERVER, p.filled_text, "FILE",
        "File of variables, such as keys.", trusted=True, is_path=True)] = None
    stream: Annotated[bool, Option(
        SERVER, p.boolean, "", "Ask for streamed replies.")] = True
    concurrency: Annotated[int | None, Option(
        SERVER, COUNT, "N",
        "Most jobs at once: 32, or 2 for ollama and local.", short="-c")] = None
    retries: Annotated[int, Option(
        SERVER, FROM_ZERO, "N", "Further tries of one request.")] = 4
    stall_timeout: Annotated[float, Option(
        SERVER, p.duration, "TIME", "Silence from the server before a retry.")] = 300.0
    outage_timeout: Annotated[float, Option(
        SERVER, p.duration, "TIME", "Time with no success before the run stops.")] = 900.0
    rpm: Annotated[float | None, Option(
        SERVER, p.positive, "N", "Requests a minute, for each server.")] = None
    tpm: Annotated[float | None, Option(
        SERVER, p.positive, "N", "Tokens a minute, for each server.")] = None
    price: Annotated[tuple[float, ...] | None, Option(
        SERVER, p.price, "IN,OUT", "Dollars a million tokens; a third is for cached input.")] = None

    out: Annotated[str | None, Option(
        RUN, p.filled_text, "DIR",
        "Run folder; {date} and {time} are filled in.", short="-o", is_path=True)] = None
    resume: Annotated[bool, Option(
        RUN, p.boolean, "",
        "Continue a run: new, edited and pending jobs run, and those that failed with a transient "
        "error, such as timeout or server_error.")] = False
    forget: Annotated[tuple[str, ...], Option(
        RUN, lambda value: _setting_names(value), "NAME",
        "Drop a flag that the run remembers, or its `commits`.", repeats=True)] = ()
    trust: Annotated[bool, Option(
        RUN, p.boolean, "", "Accept the remembered flags of a run that someone else wrote.",
        trusted=True)] = False
    retry_failed: Annotated[bool, Option(
        RUN, p.boolean, "", "Resume, and run every failed job again.")] = False
    reuse: Annotated[tuple[str, ...], Option(
        RUN, p.texts, "RUN", "Take answers to the same requests from this run, or folder of runs.",
        is_path=True, repeats=True)] = ()
    batch: Annotated[bool, Option(
        RUN, p.boolean, "", "Use the vendor's batch API: half the price, within a day.")] = False
    wait: Annotated[bool, Option(
        RUN, p.boolean, "", "Wait for batches to end, rather than stop with exit 3.")] = True
    cancel: Annotated[bool, Option(
        RUN, p.boolean, "", "With --batch: give up the run's batches, keeping what is done.",
        trusted=True)] = False
    rerun: Annotated[bool, Option(
        RUN, p.boolean, "",
        "Resume, and run the jobs of --only or --where again, even if ok.")] = False
    attempts: Annotated[int, Option(
        RUN, COUNT, "N", "Tries of a job after timeout, server_error or invalid_output.")] = 1
    deadline: Annotated[float | None, Option(
        RUN, p.duration, "TIME", "Stop this invocation after so long.")] = None
    budget_usd: Annotated[float | None, Option(
        RUN, p.number, "X", "Stop when the run folder has cost this much.")] = None
    budget_tokens: Annotated[int | None, Option(
        RUN, FROM_ZERO, "N", "Stop when the run folder has used this many tokens.")] = None
    max_failed: Annotated[float, Option(
        RUN, p.rate, "RATE", "Share of failed jobs that still gives exit 0.")] = 0.0
    fail_under: Annotated[float | None, Option(
        RUN, p.rate, "RATE", "Exit 1 if a smaller share of checked jobs passed.")] = None
    judge_model: Annotated[str | None, Option(
        RUN, p.filled_text, "PROVIDER:NAME", "Model that judges answers.")] = None
    scorers_from: Annotated[tuple[str, ...], Option(
        RUN, p.texts, "FILE.py", "Load your own scorers. They run outside the sandbox.",
        trusted=True, is_path=True, repeats=True)] = ()
    shared: Annotated[bool, Option(
        RUN, p.boolean, "", "Leave the run's file modes to the umask.", trusted=True)] = False
    ray: Annotated[str | None, Option(
        RUN, p.filled_text, "ADDRESS", "Run the jobs on this Ray cluster.", trusted=True)] = None
    quiet: Annotated[bool, Option(
        RUN, p.boolean, "", "Print nothing unless the exit code is not 0.", short="-q")] = False

    tools_from: Annotated[tuple[str, ...], Option(
        SANDBOX, p.texts, "FILE.py", "Load your own tools. They run outside the sandbox.",
        trusted=True, is_path=True, repeats=True)] = ()
    mcp: Annotated[tuple[str, ...], Option(
        SANDBOX, p.texts, "FILE", "Offer the tools of the MCP servers that this JSON file lists.",
        trusted=True, is_path=True, repeats=True)] = ()
    sandbox: Annotated[str, Option(
        SANDBOX, p.one_of(*SANDBOXES), "NAME",
        "auto, bwrap, landlock, seatbelt or none.", trusted=True)] = "auto"
    allow_network: Annotated[bool, Option(
        SANDBOX, p.boolean, "", "Let commands use the network.", trusted=True)] = False
    allow_host: Annotated[tuple[str, ...], Option(
        SANDBOX, p.hosts, "HOST[:PORT]", "Host that commands may reach, such as *.example.org.",
        trusted=True, repeats=True)] = ()
    setup_network: Annotated[bool, Option(
        SANDBOX, p.boolean, "", "Let pulls, builds and set-ups use the network, and nothing else.",
        trusted=True)] = False
    image_map: Annotated[dict[str, str] | None, Option(
        SANDBOX, p.pairs, "NAME=SOURCE", "Put a mirror's or a local image in a name's place.",
        trusted=True, repeats=True)] = None
    allow_read: Annotated[tuple[str, ...], Option(
        SANDBOX, p.texts, "DIR", "Folder that commands, inputs and attach may read.",
        trusted=True, is_path=True, repeats=True)] = ()
    env: Annotated[tuple[str, ...], Option(
        SANDBOX, p.texts, "NAME[=VALUE]", "Variable for commands.",
        trusted=True, repeats=True)] = ()
    venv: Annotated[str | None, Option(
        SANDBOX, p.filled_text, "DIR",
        "Virtual environment for commands.", trusted=True, is_path=True)] = None
    untrusted: Annotated[bool, Option(
        SANDBOX, p.boolean, "",
        "Treat the run's tools and limits as ceilings for job lines.", trusted=True)] = False
    keep_workspace: Annotated[str, Option(
        SANDBOX, p.one_of(*KEEP), "WHEN",
        "Keep workspace files in the run: never, failed or always.")] = "never"
    max_tool_output: Annotated[int, Option(
        SANDBOX, p.size, "SIZE", "Output of one call that the model sees.")] = 16 * 2**10
    max_memory: Annotated[int, Option(
        SANDBOX, p.size, "SIZE", "Memory of each process of a command.", trusted=True)] = 2 * 2**30
    max_processes: Annotated[int, Option(
        SANDBOX, COUNT, "N", "Processes and threads of one command.", trusted=True)] = 256
    max_file_size: Annotated[int, Option(
        SANDBOX, p.size, "SIZE", "Size of one file that a job writes.", trusted=True)] = 256 * 2**20
    max_workspace_size: Annotated[int, Option(
        SANDBOX, p.size, "SIZE", "Total size of one workspace.", trusted=True)] = 2**30
    command_concurrency: Annotated[int | None, Option(
        SANDBOX, COUNT, "N", "Most commands at once: 4 for each core.", trusted=True)] = None
    cache_dir: Annotated[str | None, Option(
        SANDBOX, p.filled_text, "DIR", "Where things are kept between runs: ~/.cache/batchrun.",
        trusted=True, is_path=True)] = None
    max_cache_size: Annotated[int, Option(
        SANDBOX, p.size, "SIZE", "Total size of that cache.", trusted=True)] = 10 * 2**30

    @property
    def rows_are_data(self) -> bool:
        """Whether templates make the jobs, so that no column is read as a job's field."""
        return bool(self.template or self.answer or self.fill or "template" in (self.vary or ()))
# fmt: on


OPTIONS: Mapping[str, Option] = {
    name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()
}
EXPRESSIONS = ("each", "where", "unique", "group_by")  # in the order in which they apply
JOB_FIELDS = tuple(name for name, option in OPTIONS.items() if option.group is JOB)


def _setting_names(value: Any) -> tuple[str, ...]:
    names = tuple(name.lstrip("-").replace("-", "_") for name in p.texts(value))
    if unknown := [name for name in names if name not in (*OPTIONS, "commits")]:
        raise ValueError(f"must name a setting, such as budget_usd, and not {unknown[0][:60]!r}")
    return names


def job_fields(**declared: object) -> tuple[str, ...]:
    """The fields of a job that are declared so, as in `job_fields(shapes=Shapes.SCORE)`."""
    return tuple(
        name
        for name in JOB_FIELDS
        if all(getattr(OPTIONS[name], key) == value for key, value in declared.items())
    )


_NOT_FOR_SCORE = ("tools_from", "mcp", "keep_workspace")
SCORE_SETTINGS = (
    *job_fields(shapes=SCORE),
    *("fill", "judge_model", "scorers_from", "model", "config", "deadline", "quiet"),
    *("forget", "trust"),
    *("budget_usd", "budget_tokens", "max_failed", "fail_under"),
    *(n for n, o in OPTIONS.items() if o.group in (SERVER, SANDBOX) and n not in _NOT_FOR_SCORE),
)
# What `score` also takes with --answer, when it makes a run of a file.
ANSWER_SETTINGS = (
    *("answer", "out", "resume", "template", "schema", "id_field", "sheet", "encoding"),
    *("columns", "where", "limit", "skip_invalid"),
)
PREFER_SETTINGS = (
    *("judge_model", "model", "config", "deadline", "quiet", "forget", "trust"),
    *("budget_usd", "budget_tokens"),
    *(name for name, option in OPTIONS.items() if option.group is SERVER),
)
SHELL_SETTINGS = (
    *("config", "env_file", "forget", "trust"),
    *(n for n, o in OPTIONS.items() if o.group is SANDBOX and n not in _NOT_FOR_SCORE),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "BATCHRUN_" + name.upper()
