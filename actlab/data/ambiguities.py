"""What in a table could be read two ways. Each is refused, with the key that settles it."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from actlab.data.cells import is_number, listed, shown, to_number
from actlab.data.columns import Columns
from actlab.errors import ActlabError
from actlab.scaled import Array

_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may part decimals or thousands
_SUMMARY = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|mean|average|median|minimum)\W*|subtotal.*")
_FOOT = 8  # rows of statistics that may close a table
_MOST_REPEATED = 0.99  # where a greater share of a column's cells repeat, a cell that stands alone is no class
_LEAST_ROWS = 5  # from which a row that sums the others, or lies far from them, is unlikely to be chance


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark of the first number that reads only one way, if there is one."""
    marked = (cell for cell in cells if ("." in cell or "," in cell) and is_number(cell))
    clear = next((cell for cell in marked if not _GROUPED.fullmatch(cell)), None)
    return clear and ("," if np.isnan(to_number(clear, ".")) else ".")


def refuse_thousands(texts: dict[int, pd.Series], columns: Columns, mark: str | None, separator: str) -> None:
    """Refuse a number such as 1.200 beside 850, or where nothing shows the decimal mark."""
    assumed = []
    for column, cells in texts.items():
        grouped = cells[cells.str.fullmatch(_GROUPED)]
        if grouped.empty or decimal_mark(cells):
            continue
        bare = cells.str.fullmatch(r"-?0*[1-9]\d*").any()
        for line, cell in grouped.items():
            if (bare and (mark or ".") in cell) or (not mark and ("," in cell or separator not in ", ")):
                cause = f"the mark in {shown(cell)} could part decimals or thousands. Set `decimal` to say which."
                raise columns.cell_error(line, column, cause)
        if len(grouped) == len(cells):
            assumed.append(columns.names[column])
    if assumed:
        columns.notes.append(f"In {listed(assumed)}, {mark or '.'!r} is taken to mark decimals. If not, set `decimal`.")


def _sums_up(row: Array, others: Array) -> bool:
    """Return whether a row is the others' sum, and too large to be one of them. Signs of +1 and -1 add up to 1 too."""
    if not np.allclose(others.sum(axis=0), row, rtol=1e-3, atol=0):
        return False
    return bool(np.count_nonzero(others.any(axis=1)) >= _LEAST_ROWS and (abs(row) > abs(others).max(axis=0)).any())


def _named_as_summaries(cells: list[str], ends: Collection[int]) -> set[int]:
    """Return the rows that are called a subtotal, and those at the table's ends that alone have a summary's name."""
    names = set(filter(_SUMMARY.fullmatch, set(cells)))
    if {"min", "max"} <= {cells[row].lower() for row in ends}:  # either one alone may be a person
        names |= {cells[row] for row in ends if cells[row].lower() == "min"}
    subtotals = {row for row, cell in enumerate(cells) if cell in names and cell.lower().startswith("sub")}
    return subtotals | {row for row in ends if cells[row] in names and cells.count(cells[row]) == 1}


def refuse_totals(features: Array, texts: pd.DataFrame, skipped: Sequence[int]) -> None:
    """Refuse the rows that sum up the others, as their names or their numbers show. Any that follow go with them."""
    count, features = len(features), np.nan_to_num(features)
    foot = range(max(count // 2, count - _FOOT), count)
    others = {0: features[1:]} | {row: features[:row] for row in foot}
    found = {row for row in others if _sums_up(features[row], others[row])}
    for column in texts:
        found |= _named_as_summaries(texts[column].tolist(), others.keys())
    if found:
        closing = range(min(found.intersection(foot), default=count), count)
        lines = texts.index[sorted(found.union(closing))].tolist()
        advice = f"`skip_rows: {','.join(map(str, sorted([*skipped, *lines])))}`"
        raise ActlabError(f"row {lines[0]} sums up other rows. Leave out all such rows with {advice}.")


def refuse_numeric_header(features: Array, cells: Array, texts: pd.DataFrame) -> None:
    """Refuse a first row that stands apart from all the others, since it may be a header of years or wavelengths."""
    if len(features) < 4:
        return
    top, rest, steps = features[0], features[1:], np.diff(features)
    is_far = (np.maximum(top - rest.max(axis=0), rest.min(axis=0) - top) > np.ptp(rest, axis=0)).all()
    is_whole = np.array([all(map(str.isdigit, row)) for row in cells])
    is_even = np.asarray(np.isclose(steps, steps[:, :1]).all(axis=1)) & (len(top) > 2)
    is_rising = np.asarray((steps > 0).all(axis=1)) & (len(top) > _LEAST_ROWS)
    alone = [trait[0] and not trait[1:].any() for trait in (is_whole, is_even, is_rising)]
    repeated = (texts[column].duplicated(keep=False).to_numpy() for column in texts)
    is_no_class = any(not each[0] and each[1:].mean() > _MOST_REPEATED for each in repeated)
    if (steps[0].all() and any(alone)) or is_no_class or (is_far and (is_whole[0] or len(rest) > _LEAST_ROWS)):
        cause = f"row {texts.index[0]} is unlike the rest"
        raise ActlabError(f"{cause}. Set `header` to true if it names the columns, or to false.")
