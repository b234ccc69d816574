"""Stacks' numbers in the terminal, layer by layer."""

from actlab.decimals import format_number
from actlab.display import leads, sentences
from actlab.display.console import VERDICT_STYLES, Cell, Screen, layout, length
from actlab.display.sentences import colour, shorten
from actlab.records.experiments import Record
from actlab.records.stacks import StackResult

_BARS = 8
_ROOM_FOR_RANK = 45  # columns for each stack
_KEY = (
    "The mean, the variance and the small histogram are of a layer's outputs. grad is short for the gradient, and "
    "var for variance."
)
_RANK_KEY = " The rank is the number of independent directions in which the outputs differ."


def _value(stack: StackResult, column: str, layer: int) -> str:
    return format_number(stack.layers[column].number(layer)) if layer < stack.depth else ""


def _shape(screen: Screen, stack: StackResult, layer: int, style: str) -> Cell:
    histogram = stack.histogram("output", layer)
    return (screen.histogram(histogram.counts, _BARS), style) if histogram else ""


def _shows_rank(screen: Screen, record: Record) -> bool:
    has_room = screen.width >= _ROOM_FOR_RANK * min(2, len(record.stacks))
    return len(record.stacks) > leads.FEW_STACKS or (has_room and any(stack.has("rank") for stack in record.stacks))


def _panel(screen: Screen, record: Record, index: int) -> list[list[Cell]]:
    stack, names = record.stacks[index], {"mean": "mean", "var": "variance", "grad_var": "grad var"}
    if _shows_rank(screen, record):
        names["rank"] = "rank"
    columns = [column for column in names if column in ("mean", "var") or stack.has(column)]
    rows: list[list[Cell]] = [[*(names[column] for column in columns), "outputs"]]
    for layer in record.at_layers:
        numbers = [_value(stack, column, layer) for column in columns]
        rows.append([*numbers, _shape(screen, stack, layer, colour(index))])
    lines = layout(rows, ">" * len(columns) + "<", gap=1)
    label = shorten(stack.label, length(lines[0]))
    return [[(label, f"bold {colour(index)}"), " " * (length(lines[0]) - length([label]))], *lines]


def _layer_tables(screen: Screen, record: Record) -> None:
    margin = layout([["layer"], *([str(layer)] for layer in record.at_layers)], ">")
    margin = [[" " * length(margin[0])], *margin]
    tables: list[list[list[Cell]]] = []
    for index in range(len(record.stacks)):
        panel = _panel(screen, record, index)
        if not tables or length(tables[-1][1]) + 2 + length(panel[1]) > screen.width:
            tables.append(margin)
        tables[-1] = [[*left, "  ", *right] for left, right in zip(tables[-1], panel, strict=True)]
    for table in tables:
        screen.line()
        for line in table:
            screen.line(*line)


def _overview(screen: Screen, record: Record) -> None:
    rows: list[list[Cell]] = [["stack", "last mean", "last var", "first grad", "rank", "outputs", "verdict"]]
    for index, stack in enumerate(record.stacks):
        last, label = stack.depth - 1, (shorten(stack.label, screen.width - 65), colour(index))
        numbers = [_value(stack, *cell) for cell in (("mean", last), ("var", last), ("grad_var", 0), ("rank", last))]
        word = "warnings" if stack.healthy and stack.findings else sentences.VERDICTS[stack.healthy]
        shape = _shape(screen, stack, last, colour(index))
        rows.append([label, *numbers, shape, (word, VERDICT_STYLES[stack.healthy])])
    screen.line()
    screen.table(rows, "<>>>><<")


def show_layers(screen: Screen, record: Record) -> None:
    (_layer_tables if len(record.stacks) <= leads.FEW_STACKS else _overview)(screen, record)
    screen.paragraph((_KEY + _RANK_KEY * _shows_rank(screen, record), "dim"))
