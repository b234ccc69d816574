"""A CSV file's cells to features and labels. What could be read two ways is refused, with the key that settles it."""

import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import islice
from operator import methodcaller
from pathlib import Path

import numpy as np

from actlab.data.cells import GROUPED, MISSING, is_number, listed, marks_that_fit, shown, to_number
from actlab.data.columns import Columns, Contents, Reading, select
from actlab.data.marks import DECIMAL_MARKS
from actlab.data.sheet import Line, Sheet, read_sheet
from actlab.errors import ActlabError
from actlab.scaled import Array

_SWAP_MARKS = str.maketrans(".,", ",.")
_SEARCHED_CELLS = 50_000  # as many as can be looked at one by one in no time
_QUANTITY = re.compile(r"[^\w\s#№]{0,2}? ?([\d.,]*\d)(?![-_]\w) ?\D{0,5}")  # $5, 12%, 3 kg or (4); not #5 or 2-A
_SUBTOTAL = re.compile(r"(?i)sub-?total")
_SUMMARY = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average)\W*")
_LEAST_SUMMED = 5  # rows from which a last row that equals their sum is unlikely to be chance

Texts = dict[int, list[str]]  # the cells of the columns that aren't read as numbers


def _refuse_split_decimals(sheet: Sheet, sample: list[Line], reading: Reading) -> None:
    """`29,06` is one number or two."""
    settled = reading.separator or reading.decimal or reading.target or reading.labelled
    if settled or sheet.separator != "," or sheet.width > 2 or (len(sheet.header) == 2 and all(sheet.header)):
        return
    lines = {line: sheet.lines[line - 1].strip() for line, _ in sample}
    if all(re.fullmatch(r"-?\d+(,\d+)?", text) for text in lines.values()):
        for line, text in lines.items():
            if "," in text:
                raise ActlabError(
                    f"row {line}: {shown(text)} could be one number or two. "
                    "Set `decimal` to comma for one, or to point for two."
                )


def _two_ways(columns: Columns, line: int, column: int, cell: str) -> ActlabError:
    return ActlabError(
        f"{columns.place(line, column)}: the mark in {shown(cell)} could part decimals or thousands. "
        "Set `decimal` to point or comma, whichever marks decimals in this file."
    )


def _decimal_mark(sheet: Sheet, columns: Columns, numeric: list[int]) -> str:
    """The first number that reads only one way decides."""
    sign = '"' if sheet.separator == "," else ","
    marked = sheet.rows(line if "." in line or sign in line else "" for line in sheet.lines)
    doubtful = []
    for line, cells in islice(marked, 1 + _SEARCHED_CELLS // sheet.width):
        for column in numeric:
            if GROUPED.fullmatch(cells[column]):
                doubtful.append((line, column, cells[column]))
            elif re.search("[.,]", cells[column]) and (marks := marks_that_fit(cells[column])):
                return marks[0]
    for line, column, cell in doubtful:
        if "," in cell or sheet.separator not in ", ":  # where commas may mark decimals, points may mark thousands
            raise _two_ways(columns, line, column, cell)
    return "."


def _refuse_thousands(rows: Iterable[Line], columns: Columns, suspects: list[int], mark: str) -> None:
    """In a column with 850 and no other decimals, 1.200 is hardly 1.2, whatever the other columns hold."""
    bare, remaining = set(), set(suspects)
    grouped: dict[int, tuple[int, int, str]] = {}
    for line, cells in rows:
        if not remaining:
            return
        for column in list(remaining):
            if mark not in (cell := cells[column]):
                if cell != "0":
                    bare.add(column)
            elif GROUPED.fullmatch(cell):
                grouped.setdefault(column, (line, column, cell))
            else:
                remaining.remove(column)
    if found := remaining & bare & grouped.keys():
        raise _two_ways(columns, *grouped[min(found)])


def _note_assumed_mark(columns: Columns, seen: list[tuple[str, ...]], mark: str) -> None:
    """Nothing in a column of 8.820 and 3.287 says whether it has decimals or thousands."""
    doubtful = [column for column in columns.features if all(map(GROUPED.fullmatch, seen[column]))]
    if doubtful:
        cell = seen[doubtful[0]][0]
        assumed, other = ("point", "comma") if mark == "." else ("comma", "point")
        columns.notes.append(
            f"The decimal mark in {listed([columns.name(column) for column in doubtful])} is taken to be a {assumed}, "
            f"so {shown(cell)} is {to_number(cell, mark):g}. If it isn't, set `decimal` to {other}."
        )


def _suspects(table: Array, numeric: list[int]) -> list[int]:
    """The columns worth a search for thousands: they mix whole numbers with what may be 1.200 or 2.000."""
    if table.size < _SEARCHED_CELLS:
        return numeric
    whole = table == np.floor(table)
    share = (whole & (table != 0)).mean(axis=0)
    mixed = ~whole.all(axis=0) & (share > 0.01)  # three true decimals give a whole number once in a thousand
    return [column for column in numeric if mixed[column]]


def _read_at_once(sheet: Sheet, first: list[str], numeric: list[int], mark: str) -> tuple[Array, Texts] | None:
    """NumPy's fast reader, for a file whose rows are all in order; None for any other."""
    swap = methodcaller("translate", _SWAP_MARKS) if mark == "," != sheet.separator else str
    texts: Texts = {column: [] for column in set(range(sheet.width)) - set(numeric)}

    def keep(cells: list[str], cell: str) -> float:
        cells.append(swap(cell).strip())
        return math.nan if '"' in cell else 0.0

    convert = lru_cache(2**16)(lambda cell: to_number(swap(cell), mark))
    converters: dict[int | str, Callable[[str], float]] = {column: partial(keep, texts[column]) for column in texts}
    converters |= {column: convert for column in numeric if first[column].isalpha() or mark == sheet.separator}
    lines = (swap(line) for line in sheet.lines if line.strip(f" \t\n{sheet.separator}"))
    separator = None if sheet.separator == " " else sheet.separator
    try:
        table = np.loadtxt(lines, delimiter=separator, comments=None, quotechar='"', converters=converters, ndmin=2)
    except ValueError:
        return None
    return (table, texts) if table.shape[1] == sheet.width and np.isfinite(table).all() else None


def _first_of(count: int) -> str:
    return f", the first of {count:,} such cells in the column" if count > 1 else ""


def _bad_cell(columns: Columns, line: int, column: int, cell: str, count: int) -> ActlabError:
    advice = "Correct it, or leave out its row with `skip_rows` or its column with `ignore`."
    if marks_that_fit(cell) in (["."], [","]):
        advice = "A file has one decimal mark, which `decimal` names."
    elif line == 1:
        advice += " If the row names the columns, set `header` to true."
    found = shown(cell) if cell else "an empty cell"
    return ActlabError(f"{columns.place(line, column)}: expected a number, found {found}{_first_of(count)}. {advice}")


def _read_by_row(sheet: Sheet, columns: Columns, numeric: list[int], mark: str) -> tuple[Array, Texts]:
    """For what NumPy's reader can't take, and to say where a file goes wrong."""
    texts: Texts = {column: [] for column in set(range(sheet.width)) - set(numeric)}
    convert = lru_cache(2**16)(partial(to_number, decimal_mark=mark))
    table = []
    for line, cells in sheet.rows():
        if len(cells) > sheet.width:
            raise ActlabError(f"row {line} has {len(cells)} cells, where the others have {sheet.width}")
        table.append(values := np.zeros(sheet.width))
        values[numeric] = [convert(cells[column]) for column in numeric]
        if not (finite := np.isfinite(values)).all():
            column = int(finite.argmin())
            count = sum(not math.isfinite(convert(row[column])) for _, row in sheet.rows())
            raise _bad_cell(columns, line, column, cells[column], count)
        for column, kept in texts.items():
            kept.append(cells[column])
    return np.array(table), texts


def _line_of(sheet: Sheet, row: int) -> int:
    return next(islice(sheet.rows(), row, None))[0]


def _refuse_gaps(sheet: Sheet, columns: Columns) -> None:
    """In a table of one column, a missing value is saved as a row of its own."""
    lines = sheet.lines if sheet.width == 1 else []
    if gaps := [line for line, text in enumerate(lines, 1) if text.strip() == '""']:
        raise _bad_cell(columns, gaps[0], 0, "", len(gaps))


def _is_quantity(cell: str) -> bool:
    """A number with a unit. The date 01.01.2024 is no number."""
    found = _QUANTITY.fullmatch(cell)
    return found is not None and is_number(found[1])


def _leave_out_text(sheet: Sheet, columns: Columns, texts: Texts) -> None:
    """A column with no numbers in it is left out. One with some, or with units, is a feature gone wrong."""
    reasons = {column: "it is text" if any(texts[column]) else "it is empty" for column in texts}
    reasons = {column: reasons[column] for column in columns.features if column in texts}
    columns.leave_out(reasons)
    for column in reasons:
        cells = set(texts[column])
        if column not in columns.left_out or any(map(is_number, cells)) or all(map(_is_quantity, cells)):
            count = sum(not is_number(cell) for cell in texts[column])
            raise _bad_cell(columns, _line_of(sheet, 0), column, texts[column][0], count)


def _refuse_totals(sheet: Sheet, features: Array, texts: Texts) -> None:
    totals = []
    for cells in texts.values():
        totals += [cells.index(cell) for cell in set(cells) if _SUBTOTAL.match(cell)]
        if _SUMMARY.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1:
            totals.append(len(cells) - 1)
    with np.errstate(all="ignore"):
        summed = np.allclose(features[:-1].sum(axis=0), features[-1], rtol=1e-3, atol=0)
    if summed and np.count_nonzero(features[:-1].any(axis=1)) >= _LEAST_SUMMED:
        totals.append(len(features) - 1)
    if totals:
        line = _line_of(sheet, min(totals))
        raise ActlabError(f"row {line} sums up the rows above it. Leave it out with `skip_rows: {line}`.")


def _labels(sheet: Sheet, columns: Columns, texts: Texts) -> Array | None:
    if columns.label is None:
        return None
    cells = texts[columns.label]
    missing = set(MISSING) - {name.lower() for name in columns.reading.keep_labels or ()}
    if rows := [row for row, cell in enumerate(cells) if cell.lower() in missing]:
        place = columns.place(_line_of(sheet, rows[0]), columns.label)
        advice = "Fill it in, or leave out the row with `skip_rows`."
        if cell := cells[rows[0]]:
            advice += f" If {shown(cell)} is a class, name it in `keep_labels`."
        raise ActlabError(f"{place}: the label is missing{_first_of(len(rows))}. {advice}")
    return np.array(cells, dtype=object)


def read_csv(path: Path, reading: Reading) -> Contents:
    sheet = read_sheet(path, reading)
    sample = sheet.sample()
    _refuse_split_decimals(sheet, sample, reading)
    seen = list(zip(*(cells for _, cells in sample), strict=False))[: sheet.width]
    words = {column for column, cells in enumerate(seen) if not any(map(is_number, cells))}
    columns = Columns(sheet.header, sheet.width, reading)
    columns.guess_label(words, empty={column for column in words if not any(seen[column])})
    columns.leave_out_ids()
    _refuse_gaps(sheet, columns)

    numeric = [column for column in columns.features if column not in words]
    mark = DECIMAL_MARKS[reading.decimal] if reading.decimal else _decimal_mark(sheet, columns, numeric)
    table, texts = _read_at_once(sheet, sample[0][1], numeric, mark) or _read_by_row(sheet, columns, numeric, mark)
    if not reading.decimal and any(mark in line for line in sheet.lines):
        _refuse_thousands(sheet.rows(), columns, _suspects(table, numeric), mark)
    _leave_out_text(sheet, columns, texts)
    if not reading.decimal:
        _note_assumed_mark(columns, seen, mark)
    contents = select(table, _labels(sheet, columns, texts), columns, sheet.notes)
    _refuse_totals(sheet, contents.features, texts)
    return contents
