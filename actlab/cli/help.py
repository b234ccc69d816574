"""A command's --help, with its flags under headings."""

import textwrap
from typing import Any

from typer.core import TyperCommand

OWN = "Options"
MODELS = "For a model"
NETWORK = "The network"
INPUTS = "The inputs"
RUN = "The run"
TRAINING = "Training"
OUTPUT = "Output"
OVERRIDES = "To override a config's keys (see `actlab run --help`)"  # these are only named


class WithHeadings(TyperCommand):
    """Typer itself gives headings only through rich, which is slow to load."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        headings = ("Arguments", OWN, MODELS, NETWORK, INPUTS, RUN, TRAINING, OUTPUT, OVERRIDES)
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in headings}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                heading = getattr(each, "rich_help_panel", None) or OWN
                named = (each.opts[0], "") if heading == OVERRIDES else record
                sections["Arguments" if each.param_type_name == "argument" else heading].append(named)
        for heading in filter(sections.get, sections):
            with formatter.section(heading):
                if heading == OVERRIDES:
                    names = " ".join(name for name, _ in sections[heading])
                    lines = textwrap.wrap(names, formatter.width - 2, break_on_hyphens=False)
                    formatter.write_text("\n".join(["\b", *lines]))
                else:
                    formatter.write_dl(sections[heading])
