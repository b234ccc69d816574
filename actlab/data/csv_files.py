"""A table of text to features and labels. What could be read two ways is refused, with the key that settles it."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from actlab.data.cells import CORRECT_IT, counted, is_number, listed, shown, to_number, to_numbers
from actlab.data.columns import Columns, ReadingKeys
from actlab.data.marks import DECIMAL_MARKS
from actlab.data.tables import SAMPLE_ROWS, read_lines, read_table
from actlab.errors import ActlabError
from actlab.network.initializers import LARGEST
from actlab.scaled import Array

_MISSING = {"", "nan", "na", "n/a", "null", "#n/a", "?"}
_GAPS = _MISSING | {"-", "."}  # in place of a number; as labels these are classes
_WHOLE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000(?!\d)")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may part decimals or thousands
_SUMMARY = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average)\W*")
_HEAD_LINES = 400
_MOST_TYPOS = 0.1  # with a greater share of text, a column is one of codes, such as ticket numbers
_LEAST_ROWS = 5  # from which a row that sums the others, or lies far from them, is unlikely to be chance


def _cell_error(columns: Columns, line: int, column: int, cause: str) -> ActlabError:
    return ActlabError(f"row {line}, column {column + 1} ({columns.names[column]}): {cause}")


def _decimal_mark(cells: Array, lines: Array, columns: Columns, separator: str) -> str:
    """Return the mark of the first number that reads only one way, or else the point. Refuse possible thousands."""
    marked = (cell for cell in cells[:, columns.features].flat if ("." in cell or "," in cell) and is_number(cell))
    clear = next((cell for cell in marked if not _GROUPED.fullmatch(cell)), None)
    mark = "," if clear and np.isnan(to_number(clear, ".")) else "."
    for column in columns.features:
        found = cells[:, column]
        if not all(_GROUPED.fullmatch(cell) for cell in found if mark in cell and is_number(cell)):
            continue
        bare = any(cell.lstrip("-").isdigit() for cell in set(found) - {"0"})
        for row, cell in enumerate(found):
            doubtful = (bare and mark in cell) or (not clear and ("," in cell or separator not in ", "))
            if doubtful and _GROUPED.fullmatch(cell):
                cause = f"the mark in {shown(cell)} could part decimals or thousands. Set `decimal` to say which."
                raise _cell_error(columns, lines[row], column, cause)
    if assumed := [columns.names[each] for each in columns.features if all(map(_GROUPED.fullmatch, cells[:, each]))]:
        columns.notes.append(f"In {listed(assumed)}, {mark!r} is taken to mark decimals. If not, set `decimal`.")
    return mark


def _numbers(cells: Array, lines: Array, columns: Columns, mark: str) -> Array:
    """Return the cells' numbers, with NaN for a missing one. Columns of text, or mostly missing, are left out."""
    table = np.zeros(cells.shape, order="F")
    texts = {}
    for column in columns.features:
        table[:, column] = to_numbers(cells[:, column], mark)
        unread = np.flatnonzero(~np.isfinite(table[:, column]))
        texts[column] = [row for row in unread if len(columns.names) == 1 or cells[row, column].lower() not in _GAPS]
    numbers = np.isfinite(table).sum(axis=0)
    words = [column for column, rows in texts.items() if not all(map(is_number, cells[rows, column]))]
    typos = np.where(numbers > 0, np.maximum(2, _MOST_TYPOS * numbers), 0)
    columns.leave_out("it is text", [column for column in words if len(texts[column]) > typos[column]])
    if columns.features and not (columns.reading.columns or numbers[columns.features].any()):
        names = listed([columns.names[column] for column in columns.features])
        raise ActlabError(f"features must be numbers, and there are none in {names}. Code each category as a number.")
    sparse = [column for column, rows in texts.items() if numbers[column] + len(rows) < len(cells) / 2]
    columns.leave_out("it is mostly missing", sparse)
    for column in columns.features:
        if rows := texts[column]:
            cell = cells[rows[0], column]
            advice = "A file has one decimal mark, which `decimal` names." if is_number(cell) else CORRECT_IT
            if lines[rows[0]] == 1:
                advice += " If the row names the columns, set `header` to true."
            cause = f"expected a number, found {shown(cell)} ({len(rows):,} in the column). {advice}"
            raise _cell_error(columns, lines[rows[0]], column, f"{cause} `ignore` leaves out the column.")
    return table


def _refuse_totals(table: Array, features: list[int], texts: dict[int, list[str]], lines: Array) -> None:
    """Refuse a row that is called a total in a column of text, or that sums the rest."""
    totals = [cells.index(cell) for cells in texts.values() for cell in set(cells) if cell.lower()[:8] == "subtotal"]
    called = any(_SUMMARY.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1 for cells in texts.values())
    sums = table[:-1].sum(axis=0, where=~np.isnan(table[:-1]))
    summed = np.allclose(sums[features], table[-1, features], rtol=1e-3, atol=0)
    if totals or called or (summed and np.count_nonzero(table[:-1, features].any(axis=1)) >= _LEAST_ROWS):
        line = lines[min(totals) if totals else -1]
        raise ActlabError(f"row {line} sums up the rows above it. Leave it out with `skip_rows: {line}`.")


def _refuse_numeric_header(features: Array, cells: Array, line: int) -> None:
    """Refuse a first row so unlike the rows below it that it may be years or wavelengths."""
    top, rest = features[0], features[1:]
    whole = np.char.isdigit(cells.astype(str))
    far = (np.maximum(top - rest.max(axis=0), rest.min(axis=0) - top) > np.ptp(rest, axis=0)).all()
    steps = np.diff(features[:2])
    even = np.isclose(steps, steps[:, :1]).all(axis=1) & (steps[:, 0] != 0)
    years = whole[0].all() and (far or (steps[0].all() and not whole[1:].any()))
    if years or (far and len(rest) > _LEAST_ROWS) or (even[0] and not even[1] and len(top) >= _LEAST_ROWS):
        raise ActlabError(f"row {line} is unlike the rest. Set `header` to true if it names the columns, or to false.")


def _read_tidy(lines: list[str], separator: str, head: Array, texts: dict[int, list[str]]) -> Array:
    """Return the table that goes on from `head` in these lines, and add to the `texts`. Else raise ValueError."""
    keepers: Any = {column: partial(_keep, cells) for column, cells in texts.items()}
    rest = np.loadtxt(lines, comments=None, delimiter=separator, quotechar='"', converters=keepers, ndmin=2)
    if rest.shape != (len(lines), head.shape[1]) or not (np.isfinite(head).all() and np.isfinite(rest).all()):
        raise ValueError("some lines aren't complete rows")
    whole = [column for column in range(head.shape[1]) if column not in texts and not (head[:, column] % 1).any()]
    if (rest[:, whole] % 1).any() or (whole and any(map(_WHOLE_THOUSANDS.search, lines))):
        raise ValueError("whole numbers go on with what may be thousands")
    return np.concatenate([head, rest])


def _keep(cells: list[str], cell: str) -> float:
    cells.append(cell.strip())
    return 0.0


def read_csv(path: Path, reading: ReadingKeys) -> tuple[Columns, Array, Array | None]:
    """Return a file's columns, and the numbers and the labels of its complete rows."""
    lines = read_lines(path, reading)
    if len(lines) > 2 * _HEAD_LINES:
        with suppress(ValueError):
            return _read(lines[:_HEAD_LINES], lines[_HEAD_LINES:], reading)
    return _read(lines, [], reading)


def _read(head: list[str], rest: list[str], reading: ReadingKeys) -> tuple[Columns, Array, Array | None]:
    """The `head` is read cell by cell. NumPy reads the `rest` far faster, but only if it is tidy."""
    header, rows, separator, notes = read_table(head, reading)
    lines, cells = np.array(list(rows)), np.array(list(rows.values()), object)
    words = {column for column, first in enumerate(cells[:SAMPLE_ROWS].T) if not any(map(is_number, first))}
    columns = Columns(header, cells.shape[1], reading)
    columns.notes += notes
    empty = {column for column in words if not any(cells[:, column])}
    columns.choose(words, empty)
    mark = DECIMAL_MARKS[reading.decimal] if reading.decimal else _decimal_mark(cells, lines, columns, separator)
    offered = set(columns.features)
    table = _numbers(cells, lines, columns, mark)
    texts = {column: list(cells[:, column]) for column in range(cells.shape[1]) if column not in columns.features}
    if rest:
        table[:, list(texts)] = 0
        table = _read_tidy(rest, separator, table, texts)
        left_out = (cell for column in offered - {*columns.features} for cell in set(texts[column]))
        has_comments = any(line.startswith("#") for line in rest)
        if mark != "." or has_comments or any(is_number(cell) or cell.lower() in _GAPS for cell in left_out):
            raise ValueError("only the whole file shows how to read these cells")
        lines = np.concatenate([lines, len(head) + 1 + np.arange(len(rest))])
    columns.leave_out_serials(table)
    if np.nanmax(table, initial=0) > LARGEST or np.nanmin(table, initial=0) < -LARGEST:
        row, column = np.argwhere(np.abs(table) > LARGEST)[0]
        raise _cell_error(columns, lines[row], column, f"expected a number within 1e100, found {table[row, column]}")
    _refuse_totals(table, columns.features, texts, lines)
    gaps = np.isnan(table) & np.isin(range(table.shape[1]), columns.features)
    labels = None if columns.label is None else np.array(texts[columns.label], object)
    if labels is not None:
        missing = _MISSING - {name.lower() for name in reading.keep_labels or ()}
        gaps[:, columns.label] = is_missing = [label.lower() in missing for label in labels]
        if marks := sorted(set(labels[is_missing]) - {""}):
            columns.notes.append(f"The label {shown(marks[0])} is a gap; if it is a class, name it in `keep_labels`.")
    complete: Array = np.logical_not(gaps.any(axis=1))
    sample = np.ix_(np.flatnonzero(complete[: len(cells)])[:SAMPLE_ROWS], np.array(columns.features, int))
    if not header and reading.header is None and complete[0] and len(sample[0]) > 3 and len(columns.features) > 1:
        _refuse_numeric_header(table[sample], cells[sample], lines[0])
    if complete.all():
        return columns, table, labels
    where = listed([columns.names[column] for column in np.flatnonzero(gaps.any(axis=0))])
    if not complete.any():
        raise ActlabError(f"every row has a missing cell, in {where}. Leave columns out with `ignore`.")
    columns.notes.append(f"Rows left out for missing cells in {where}: {counted(lines[~complete].tolist())}.")
    return columns, table[complete], None if labels is None else labels[complete]
