"""The tables of docs/reference/settings.md. Run this module to rewrite them."""

from batchrun.cli.options import default_text
from batchrun.settings.declarations import OPTIONS, Section, flag
from tests.support.helpers import ROOT

PAGE = ROOT / "docs/reference/settings.md"


def row(name, option):
    spelling = " ".join(filter(None, (flag(name), option.metavar))).replace("|", "\\|")
    short = f", `{option.short}`" if option.short else ""
    marks = " …" * option.repeats + " †" * option.trusted
    return f"| `{spelling}`{short}{marks} | {option.help} | {default_text(name)} |\n"


def current_text():
    text = PAGE.read_text(encoding="utf-8").partition("\n## ")[0]
    for group in Section:
        text += f"\n## {group}\n\n| Flag | Meaning | Default |\n| --- | --- | --- |\n"
        text += "".join(row(*item) for item in OPTIONS.items() if item[1].group is group)
    return text


if __name__ == "__main__":
    PAGE.write_text(current_text(), encoding="utf-8")
