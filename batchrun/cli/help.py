"""Help in plain text. `run -h` is the short way in, and `--help` has every flag, in groups."""

import operator
import sys
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

_SHORT = """\
Usage: batchrun {command} JOBS [FLAGS]

{purpose}
JOBS is a JSONL, CSV, TSV, xlsx, Parquet or JSON file, a folder of files, a run,
a pipeline's .toml, or - for standard input.

Examples:
  # Prompts, one on each line: {{"prompt": "..."}}
  batchrun {command} jobs.jsonl -m ollama:qwen3:0.6b
  # Label a table
  batchrun {command} tickets.xlsx -m openai:gpt-4o-mini \\
    --template 'Label this: {{{{ text }}}}' --schema label.json
  # Evaluate two models
  batchrun {command} sums.jsonl --template '{{{{ question }}}}' \\
    --expect-number '{{{{ answer }}}}' --vary model=openai:A --vary model=openai:B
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


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(p.metavar) for p in self.params if p.param_type_name == "argument"]
        return [*arguments, "[FLAGS]"]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        if self.name in ("run", "check") and "--help" not in sys.argv:
            self._format_short(formatter)
            return
        formatter.write_usage(ctx.command_path, " ".join(self.collect_usage_pieces(ctx)))
        formatter.write_paragraph()
        formatter.write_text(self.help or "")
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
        formatter.write(_SHORT.format(command=self.name, purpose=self.help))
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
