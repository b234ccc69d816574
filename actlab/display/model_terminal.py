"""A probed model's tables in the terminal."""

from collections import Counter

from actlab.decimals import format_number, format_share
from actlab.display import sentences
from actlab.display.console import Cell, Screen
from actlab.records.experiments import ProbeRecord

_BESIDE_THE_SITE = 46  # columns
_KEY = (
    "The variance is of a site's outputs, and input is the share of it that depends on the input. grad var is the "
    "variance of the gradient there. The rank is the number of directions that the batch spreads over."
)


def show_trunk(screen: Screen, record: ProbeRecord) -> None:
    (stack,) = record.stacks
    shares = stack.signal_share()
    rows: list[list[Cell]] = [["layer", "site", "variance", "grad var", "input", "rank"]]
    for layer in sorted({*record.at_layers, *(finding.layer for finding in stack.findings)}):
        site = sentences.shorten_start(stack.site(layer), max(12, screen.width - _BESIDE_THE_SITE))
        var, grad_var, rank = (format_number(stack.layers[name].number(layer)) for name in ("var", "grad_var", "rank"))
        share = format_share(shares[layer]) if shares[layer] == shares[layer] else "-"
        rows.append([str(layer), site, var, grad_var, share, rank])
    screen.line()
    screen.table(rows, "><>>>>")
    screen.paragraph((_KEY, "dim"))
    if statuses := Counter(row["status"] for row in record.parameters):
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        screen.line()
        screen.paragraph(f"Tensors of parameters: {counts}.")
