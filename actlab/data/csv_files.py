"""A table to features and labels. What could be read two ways is refused, with the key that settles it."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from actlab.data.cells import CORRECT_IT, counted, is_number, listed, shown, to_number
from actlab.data.columns import Columns, ReadingKeys
from actlab.data.marks import DECIMAL_MARKS
from actlab.data.tables import Table, read_table
from actlab.errors import ActlabError
from actlab.network.initializers import LARGEST
from actlab.scaled import Array

_MISSING = {"", "nan", "na", "n/a", "null", "#n/a", "?"}
_GAPS = _MISSING | {"-", "."}  # in place of a number; as labels these are classes
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may part decimals or thousands
_SUMMARY = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average)\W*")
_MOST_TYPOS = 0.1  # with a greater share of text, a column is one of codes, such as ticket numbers
_MOST_REPEATED = 0.99  # where a greater share of a column's cells repeat, a cell that stands alone is no class
_LEAST_ROWS = 5  # from which a row that sums the others, or lies far from them, is unlikely to be chance


def _cell_error(columns: Columns, line: int, column: int, cause: str) -> ActlabError:
    return ActlabError(f"row {line}, column {column + 1} ({columns.names[column]}): {cause}")


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark of the first number that reads only one way, if there is one."""
    marked = (cell for cell in cells if ("." in cell or "," in cell) and is_number(cell))
    clear = next((cell for cell in marked if not _GROUPED.fullmatch(cell)), None)
    return clear and ("," if np.isnan(to_number(clear, ".")) else ".")


def _refuse_thousands(texts: dict[int, pd.Series], columns: Columns, mark: str | None, separator: str) -> None:
    """Refuse a number such as 1.200 beside 850, or where nothing shows the decimal mark."""
    assumed = []
    for column, cells in texts.items():
        grouped = cells[cells.str.fullmatch(_GROUPED)]
        if grouped.empty or _decimal_mark(cells):
            continue
        bare = cells.str.fullmatch(r"-?0*[1-9]\d*").any()
        for line, cell in grouped.items():
            if (bare and (mark or ".") in cell) or (not mark and ("," in cell or separator not in ", ")):
                cause = f"the mark in {shown(cell)} could part decimals or thousands. Set `decimal` to say which."
                raise _cell_error(columns, line, column, cause)
        if len(grouped) == len(cells):
            assumed.append(columns.names[column])
    if assumed:
        columns.notes.append(f"In {listed(assumed)}, {mark or '.'!r} is taken to mark decimals. If not, set `decimal`.")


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
            if line == 1:
                advice += " If the row names the columns, set `header` to true."
            cause = f"expected a number, found {shown(cell)} ({len(cells):,} in the column). {advice}"
            raise _cell_error(columns, line, column, f"{cause} `ignore` leaves out the column.")


def _numbers(table: Table, head: Array, columns: Columns, words: list[int]) -> tuple[Array, pd.DataFrame]:
    """Return the features' numbers with NaN for a gap, and the text of each column that its type doesn't settle."""
    decimal = columns.reading.decimal
    mark = DECIMAL_MARKS[decimal] if decimal else _decimal_mark(head[:, columns.features].flat)
    gaps = [*_GAPS, "NA", "NaN"] if len(table.header) > 1 else []
    typed = table.typed(set(columns.features).difference(words), decimal=mark or ".", na_values=gaps)
    # A column of floats such as 1.200 may hold thousands, unless one of its first cells shows the decimal mark.
    floats = [column for column in typed.select_dtypes(float) if _decimal_mark(head[:, column])]
    settled = [*typed.select_dtypes(int), *floats]
    texts = table.text(set(range(len(table.header))).difference(settled))
    unsettled = {column: texts[column].drop_duplicates() for column in columns.features if column in texts}
    mark = mark or _decimal_mark(chain(*unsettled.values()))
    if not decimal:
        _refuse_thousands(unsettled, columns, mark, table.separator)
    numbers = np.zeros((len(table.rows), len(table.header)), order="F")
    numbers[:, settled] = typed[settled]
    for column, cells in unsettled.items():
        numbers[:, column] = texts[column].map({cell: to_number(cell, mark or ".") for cell in cells})
    return numbers, texts


def _refuse_totals(features: Array, texts: pd.DataFrame) -> None:
    """Refuse a row that is called a total in a column of text, or that sums the rest."""
    totals = []
    for column in texts:
        cells = texts[column].tolist()
        totals += [cells.index(cell) for cell in set(cells) if cell[:8].lower() == "subtotal"]
        if _SUMMARY.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1:
            totals.append(len(cells) - 1)
    summed = np.allclose(np.nansum(features[:-1], axis=0), features[-1], rtol=1e-3, atol=0)
    if totals or (summed and np.count_nonzero(features[:-1].any(axis=1)) >= _LEAST_ROWS):
        line = texts.index[min(totals, default=-1)]
        raise ActlabError(f"row {line} sums up the rows above it. Leave it out with `skip_rows: {line}`.")


def _refuse_numeric_header(features: Array, cells: Array, texts: pd.DataFrame) -> None:
    """Refuse a first row that stands apart from all the others, since it may be a header of years or wavelengths."""
    if len(features) < 4:
        return
    top, rest, steps = features[0], features[1:], np.diff(features)
    is_far = (np.maximum(top - rest.max(axis=0), rest.min(axis=0) - top) > np.ptp(rest, axis=0)).all()
    is_whole = np.asarray(np.char.isdigit(cells.astype(str)).all(axis=1))
    is_even = np.isclose(steps, steps[:, :1]).all(axis=1) & (len(top) > 2)
    is_rising = (steps > 0).all(axis=1) & (len(top) > _LEAST_ROWS)
    alone = [trait[0] and not trait[1:].any() for trait in (is_whole, is_even, is_rising)]
    repeated = (texts[column].duplicated(keep=False).to_numpy() for column in texts)
    is_no_class = any(not each[0] and each[1:].mean() > _MOST_REPEATED for each in repeated)
    if (steps[0].all() and any(alone)) or is_no_class or (is_far and (is_whole[0] or len(rest) > _LEAST_ROWS)):
        cause = f"row {texts.index[0]} is unlike the rest"
        raise ActlabError(f"{cause}. Set `header` to true if it names the columns, or to false.")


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
    blank = table.text([column for column in words if not any(head[:, column])])
    columns.choose(words, empty=[column for column, cells in blank.items() if not any(cells)])
    numbers, texts = _numbers(table, head, columns, words)
    _settle_text(texts, numbers, columns)
    for row, place in np.argwhere(np.abs(numbers[:, columns.features]) > LARGEST)[:1]:
        cause = f"expected a number within 1e100, found {numbers[row, columns.features[place]]}. {CORRECT_IT}"
        raise _cell_error(columns, lines[row], columns.features[place], cause)
    columns.leave_out_serials(numbers)
    _refuse_totals(numbers[:, columns.features], texts)
    gaps = _gaps(numbers, texts, columns)
    complete = np.flatnonzero(~gaps.any(axis=1))
    if not any(table.header) and reading.header is None and columns.features and not gaps[0].any():
        sample = np.ix_(complete[complete < len(head)], np.array(columns.features))
        _refuse_numeric_header(numbers[sample], head[sample], texts.filter(words))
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
