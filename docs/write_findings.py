"""Rewrite the tables of findings.md from the text that `actlab explain` shows."""

import re
from pathlib import Path

from actlab.analysis.explanations import explanations

PAGE = Path(__file__).with_name("findings.md")


def table(setting):
    entries = (each for each in explanations() if each.setting == setting)
    rows = (f"| `{each.kind}` | {each.meaning} | {each.when} | {each.advice} |\n" for each in entries)
    return "".join(["| Kind | What it means | When it is given | What to do |\n|---|---|---|---|\n", *rows])


def with_tables(text):
    """Return the text with a fresh table under each `<!-- explanations.toml: SETTING -->`."""
    return re.sub(r"(<!-- explanations.toml: (\w+) -->\n)(\|.*\n)*", lambda found: found[1] + table(found[2]), text)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
