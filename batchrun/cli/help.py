"""Help in plain text. `run -h` is the short way in, and `--help` has every flag, in groups."""

import operator
import sys
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

# Each command under its purpose, with the example that its help begins with.
PURPOSES = {
    "Run jobs": {
        "run": "jobs.jsonl -m ollama:qwen3:0.6b --out out",
        "check": "jobs.jsonl -m ollama:qwen3:0.6b",
        "resume": "out --retry-failed",
    },
    "Read a run": {
        "summary": "out --by model",
        "show": "out 1",
        "report": "out --to report.html",
        "shell": "out 1",
    },
    "Score and compare": {
        "score": "out --expect Nairobi",
        "review": "out sample.csv",
        "compare": "runs/monday runs/tuesday",
        "diff": "runs/monday runs/tuesday --fail-on-regression",
    },
    "Take results out": {
        "export": "out --table --to results.csv",
        "apply": "out --branch 'fix/{{ id }}'",
    },
    "Manage runs": {
        "ls": "runs",
        "prune": "runs --keep 30",
        "merge": "shards/0 shards/1 --out all",
        "cache": "--clear",
    },
}
EXAMPLES = {name: example for each in PURPOSES.values() for name, example in each.items()}

_SHORT = """\
Examples:
  # Prompts, one on each line: {{"prompt": "..."}}
  batchrun {command} {example}
  # Label a table
  batchrun {command} tickets.xlsx -m openai:gpt-4o-mini \\
    --template 'Label this: {{{{ text }}}}' --schema label.json
  # Evaluate two models
  batchrun {command} sums.jsonl --template '{{{{ question }}}}' \\
    --expect-number '{{{{ answer }}}}' --vary model=openai:A --vary model=openai:B

Usage: batchrun {command} JOBS [FLAGS]

{purpose}
JOBS is a JSONL, CSV, TSV, xlsx, Parquet or JSON file, a folder of files, a run,
a pipeline's .toml, or - for standard input.
"""
_COMMON = {
    "model": "ollama:NAME, openai:NAME, anthropic:NAME or local",
    "base_url": "address of your own server",
    "template": "the prompt, filled from each row of a table",
    "system": "system prompt",
    "schema": "JSON Schema that the answer must meet",
    "tools": "names, all or none (default: file tools; none for a table)",
    "expect_exact": "pass if the answer is this text",
    "expect_number": "pass if the answer's final number is this one",
    "check": "pass if this command exits 0",
    "vary": "run every job under each value",
    "limit": "only the first N jobs",
    "out": "run folder (default: a new one under runs/)",
    "resume": "continue a run where it stopped",
    "reuse": "take answers from earlier runs",
    "concurrency": "most jobs at once",
    "budget_usd": "stop at this cost",
    "deadline": "stop after so long, such as 2h",
}


class Commands(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _begin(formatter, "run", "batchrun", "COMMAND [ARGUMENTS] [FLAGS]", self.help)
        width = max(map(len, EXAMPLES))
        for purpose, names in PURPOSES.items():
            with formatter.section(purpose):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].get_short_help_str(70)) for n in names]
                )
        formatter.write("\n`batchrun COMMAND -h` explains one, and --version prints the version.\n")


def _begin(formatter: Any, name: str, command: str, usage: str, purpose: str | None) -> None:
    formatter.write(f"Example:\n  batchrun {name} {EXAMPLES[name]}\n\n")
    formatter.write_usage(command, usage)
    formatter.write_paragraph()
    formatter.write_text(purpose or "")


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(p.metavar) for p in self.params if p.param_type_name == "argument"]
        return [*arguments, "[FLAGS]"]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        if self.name in ("run", "check") and "--help" not in sys.argv:
            self._format_short(formatter)
            return
        usage = " ".join(self.collect_usage_pieces(ctx))
        _begin(formatter, str(self.name), ctx.command_path, usage, self.help)
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list, Arguments=[])
        has_many = self.name in ("run", "check", "resume")
        for each in sorted(self.get_params(ctx), key=lambda each: each.name not in _COMMON):
            usual = "Arguments" if each.param_type_name == "argument" else "Flags"
            title = getattr(each, "rich_help_panel", None) or usual
            title = "Common flags" if has_many and each.name in _COMMON else title
            groups[title].append((_spelling(each), getattr(each, "help", None) or ""))
        for title, rows in filter(operator.itemgetter(1), groups.items()):
            with formatter.section(title):
                formatter.write_dl(rows)

    def _format_short(self, formatter: Any) -> None:
        example = EXAMPLES[str(self.name)]
        formatter.write(_SHORT.format(command=self.name, example=example, purpose=self.help))
        by_name = {each.name: each for each in self.params}
        with formatter.section("Common flags"):
            formatter.write_dl([(_spelling(by_name[name]), _COMMON[name]) for name in _COMMON])
        formatter.write(f"\n`batchrun {self.name} --help` lists every flag.\n")


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar)
    names = ", ".join(sorted(parameter.opts, key=len))
    if parameter.is_flag:
        # The other way is of use only where the switch is on by default.
        is_on = "Default: on." in (parameter.help or "")
        return ", ".join([names, *parameter.secondary_opts[:is_on]])
    return f"{names} {parameter.metavar}"
