"""A sweep in the terminal: a map for two keys, and else a table."""

import itertools
import math
from collections.abc import Mapping, Sequence

from actlab.config.entries import show_value
from actlab.decimals import format_log, format_number
from actlab.display.console import VERDICT_STYLES, Cell, Screen
from actlab.display.sentences import VERDICTS, colour, shorten
from actlab.records.experiments import SweepRecord
from actlab.records.tables import Row

_MAX_ROWS = 40
_MARGIN = 16  # columns beside a map
_STEADY = 3  # decades within which a gradient neither fades nor explodes
_KEY = "# healthy, ~ with warnings, . the gradient fades, + it blows up, o another fault, ? no verdict"
_HEADINGS = ("last var", "first grad", "cosine", "rank")
_TABLE_KEY = (
    "The numbers are the variance of the last layer's outputs, that of the first layer's gradient, the cosine between "
    "two inputs at the last layer (1 means the same), and the number of directions that the batch spreads over there."
)


def _mark(row: Row) -> Cell:
    if row["healthy"] is None:
        return "?"
    if row["healthy"]:
        return ("~" if row["finding"] else "#", "green")
    gradient = row["log10_grad_var"]
    if gradient is not None and abs(gradient) < _STEADY:
        return ("o", "magenta")
    return ("+", "red") if (gradient or 0) > 0 else (".", "blue")


def _map(screen: Screen, rows: Sequence[Row], axes: Mapping[str, list]) -> None:
    (across, columns), (down, lines) = sorted(axes.items(), key=lambda axis: -len(axis[1]))
    marks = {(show_value(row[across]), show_value(row[down])): _mark(row) for row in rows}
    columns = columns[:: math.ceil(len(columns) / max(1, screen.width - _MARGIN))]
    wide = 2 if 2 * len(columns) <= screen.width - _MARGIN else 1
    screen.line((f"{down:>12}  {across} from {show_value(columns[0])} to {show_value(columns[-1])}", "dim"))
    for value in reversed(lines[:: math.ceil(len(lines) / _MAX_ROWS)]):
        cells = [marks[show_value(column), show_value(value)] for column in columns]
        screen.line(f"{shorten(show_value(value), 12):>12}  ", *(cell for cell in cells for _ in range(wide)))
    screen.paragraph((_KEY, "dim"), indent=2)


def _numbers(row: Row) -> list[str]:
    variances = ("-" if row[name] is None else format_log(row[name]) for name in ("log10_var", "log10_grad_var"))
    return [*variances, format_number(row["corr"]), format_number(row["rank"])]


def _table(screen: Screen, rows: Sequence[Row], axes: Mapping[str, list], verbose: bool) -> None:
    stride = math.ceil(len(rows) / _MAX_ROWS)
    table: list[list[Cell]] = [[*axes, *(_HEADINGS if verbose else ()), "verdict", "first finding"]]
    for row in rows[::stride]:
        point = [shorten(show_value(row[key]), 16) for key in axes]
        warned = "warnings" if verbose else "healthy, with warnings"  # the numbers leave no room for more
        word = warned if row["healthy"] and row["finding"] else VERDICTS[row["healthy"]]
        verdict = (word, VERDICT_STYLES[row["healthy"]])
        table.append([*point, *(_numbers(row) if verbose else ()), verdict, row["finding"] or ""])
    screen.table(table, ">" * (len(table[0]) - 2) + "<<")
    if stride > 1:
        screen.line((f"One point in {stride} is shown; sweep.csv has them all.", "dim"))


def show_sweep(screen: Screen, record: SweepRecord, verbose: bool) -> None:
    for index, (label, group) in enumerate(itertools.groupby(record.rows, lambda row: row["stack"])):
        rows = list(group)
        screen.line()
        screen.paragraph((label, f"bold {colour(index)}"))
        is_map = len(record.axes) == 2 and len(rows) > 12
        if is_map:
            _map(screen, rows, record.axes)
        if verbose or not is_map:
            _table(screen, rows, record.axes, verbose)
    if verbose:
        screen.paragraph((_TABLE_KEY, "dim"))
