"""A CSV table to the numbers and the labels of its complete rows."""

from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from actlab.data.ambiguities import decimal_mark, refuse_numeric_header, refuse_thousands, refuse_totals
from actlab.data.cells import CORRECT_IT, counted, is_number, listed, shown, to_number
from actlab.data.columns import Columns, ReadingKeys
from actlab.data.marks import DECIMAL_MARKS
from actlab.data.tables import Table, read_table
from actlab.errors import ActlabError
from actlab.network.initializers import LARGEST
from actlab.scaled import Array

_MISSING = {"", "nan", "na", "n/a", "null", "#n/a", "?"}
_GAPS = _MISSING | {"-", "."}  # in place of a number; as labels these are classes
_MOST_TYPOS = 0.1  # with a greater share of text, a column is one of codes, such as ticket numbers


def _settle_text(texts: pd.DataFrame, numbers: Array, columns: Columns) -> None:
    """Leave out the features that are text or mostly missing, and refuse any text in the others."""
    unread = {column: texts[column][np.isnan(numbers[:, column])] for column in texts if column in columns.features}
    if len(columns.names) > 1:
        unread = {column: cells[~cells.str.lower().isin(_GAPS)] for column, cells in unread.items()}
    counts = np.isfinite(numbers).sum(axis=0)
    typos = np.where(counts > 0, np.maximum(2, _MOST_TYPOS * counts), 0)
    many = [column for column, cells in unread.items() if len(cells) > typos[column]]
    columns.leave_out("it is text", [column for column in many if not all(map(is_number, unread[column]))])
    if columns.features and not (columns.reading.columns or counts[columns.features].any()):
        names = listed([columns.names[column] for column in columns.features])
        raise ActlabError(f"features must be numbers, and there are none in {names}. Code each category as a number.")
    sparse = [column for column in columns.features if counts[column] + len(unread.get(column, ())) < len(numbers) / 2]
    columns.leave_out("it is mostly missing", sparse)
    for column, cells in unread.items():
        if column in columns.features and len(cells):
            line, cell = next(cells.items())
            advice = "A file has one decimal mark, which `decimal` names." if is_number(cell) else CORRECT_IT
            if line == texts.index[0]:
                advice += " If the row names the columns, leave out any above it instead, and set `header` to true."
            cause = f"expected a number, found {shown(cell)} ({len(cells):,} in the column). {advice}"
            raise columns.cell_error(line, column, f"{cause} `ignore` leaves out the column.")


def _numbers(table: Table, head: Array, columns: Columns, words: list[int]) -> tuple[Array, pd.DataFrame]:
    """Return the features' numbers with NaN for a gap, and the text of each column that its type doesn't settle."""
    decimal = columns.reading.decimal
    mark = DECIMAL_MARKS[decimal] if decimal else decimal_mark(head[:, columns.features].flat)
    gaps = [*_GAPS, "NA", "NaN"] if len(table.header) > 1 else []
    typed = table.typed(set(columns.features).difference(words), decimal=mark or ".", na_values=gaps)
    # A column of floats such as 1.200 may hold thousands, unless one of its first cells shows the decimal mark.
    floats = [column for column in typed.select_dtypes(float) if decimal_mark(head[:, column])]
    settled = [*typed.select_dtypes(int), *floats]
    texts = table.text(set(range(len(table.header))).difference(settled))
    unsettled = {column: texts[column].drop_duplicates() for column in columns.features if column in texts}
    mark = mark or decimal_mark(chain(*unsettled.values()))
    if not decimal:
        refuse_thousands(unsettled, columns, mark, table.separator)
    numbers = np.zeros((len(table.rows), len(table.header)), order="F")
    numbers[:, settled] = typed[settled]
    for column, cells in unsettled.items():
        numbers[:, column] = texts[column].map({cell: to_number(cell, mark or ".") for cell in cells})
    return numbers, texts


def _gaps(numbers: Array, texts: pd.DataFrame, columns: Columns) -> Array:
    """Return which cells of the features and the label are missing."""
    gaps = np.isnan(numbers) & np.isin(range(len(columns.names)), columns.features)
    if columns.label is not None:
        missing = _MISSING - {name.lower() for name in columns.reading.keep_labels or ()}
        marks = {label for label in set(texts[columns.label]) if label.lower() in missing}
        gaps[:, columns.label] = texts[columns.label].isin(marks)
        for mark in sorted(marks - {""})[:1]:
            columns.notes.append(f"The label {shown(mark)} is a gap; if it is a class, name it in `keep_labels`.")
    return gaps


def read_csv(path: Path, reading: ReadingKeys) -> tuple[Columns, Array, Array | None]:
    """Return a file's columns, and the numbers and the labels of its complete rows."""
    table = read_table(path, reading)
    head, lines = table.head(), np.array(list(table.rows))
    columns = Columns(table.header, len(table.header), reading)
    columns.notes += table.notes
    words = [column for column, cells in enumerate(head.T) if not any(map(is_number, cells))]
    blank = table.text([column for column in words if not all(head[:, column])]).eq("").mean()
    columns.choose(words, sparse=[column for column, share in blank.items() if share > 0.5])
    numbers, texts = _numbers(table, head, columns, words)
    _settle_text(texts, numbers, columns)
    for row, place in np.argwhere(np.abs(numbers[:, columns.features]) > LARGEST)[:1]:
        cause = f"expected a number within 1e100, found {numbers[row, columns.features[place]]}. {CORRECT_IT}"
        raise columns.cell_error(lines[row], columns.features[place], cause)
    columns.leave_out_serials(numbers)
    refuse_totals(numbers[:, columns.features], texts, reading.skip_rows or ())
    gaps = _gaps(numbers, texts, columns)
    complete = np.flatnonzero(~gaps.any(axis=1))
    if not any(table.header) and reading.header is None and columns.features and not gaps[0].any():
        sample = np.ix_(complete[complete < len(head)], np.array(columns.features))
        refuse_numeric_header(numbers[sample], head[sample], texts.filter(words))
        columns.notes.append(f"There is no header, so row {lines[0]} is data. If it names the columns, set `header`.")
    if gaps.any():
        where = listed([columns.names[column] for column in np.flatnonzero(gaps.any(axis=0))])
        if not complete.size:
            raise ActlabError(f"every row has a missing cell, in {where}. Leave columns out with `ignore`.")
        columns.notes.append(
            f"Rows left out for missing cells in {where}: {counted(np.delete(lines, complete).tolist())}."
        )
        numbers, texts = numbers[complete], texts.iloc[complete]
    return columns, numbers, None if columns.label is None else texts[columns.label].to_numpy()
