"""Where the table is in a CSV file: its separator, its header and its rows. Cells stay text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path

import numpy as np

from actlab.data.cells import MISSING, is_number, listed, shown, to_number
from actlab.data.columns import LABEL_NAMES, Reading
from actlab.data.marks import SEPARATORS
from actlab.errors import ActlabError, quote

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 200_000
_LEAST_ROWS = 10  # in a sample, however long they are
_COMMENT = re.compile(r"#(?![,;|\t])")  # a lone # before a separator is a column's name

Line = tuple[int, list[str]]  # the line's number, from 1, and its cells


@dataclass(frozen=True)
class Sheet:
    """`lines` has every line of the file, and those that aren't rows of the table are blank."""

    lines: list[str]
    separator: str
    width: int = 0
    header: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def rows(self, lines: Iterable[str] | None = None) -> Iterator[Line]:
        """The rows that aren't empty, with empty cells at their ends only up to the table's width."""
        reader = csv.reader(lines or self.lines, delimiter=self.separator, skipinitialspace=True)
        line = 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield line, cells + [""] * (self.width - len(cells))
                line = reader.line_num + 1
        except csv.Error as error:
            raise ActlabError(f"row {line}: {error}; is a quote left open?") from None

    def sample(self) -> list[Line]:
        longest = max(map(len, self.lines[:_SAMPLE_ROWS]), default=0)
        return list(islice(self.rows(), min(_SAMPLE_ROWS, _LEAST_ROWS + _SAMPLE_CHARACTERS // (longest + 1))))


def _separator(lines: list[str], reading: Reading) -> str:
    if reading.separator:
        return SEPARATORS[reading.separator]
    # Titles, comments and names may hold any punctuation, so only the later rows of numbers have a say.
    numeric = list(islice((line for line in lines if re.search(r"\d|true|false", line, re.I)), 2 * _LEAST_ROWS))
    rows = [re.sub(" +", " ", line.strip()) for line in numeric[len(numeric) // 2 :]]
    marks = [mark for mark in SEPARATORS.values() if any(mark in row for row in rows)]
    if reading.decimal == "comma" and all(map(is_number, rows)):
        return ";"  # there is one column
    if sure := [mark for mark in marks if mark not in ", " and all(mark in row for row in rows)]:
        marks = sure  # a comma may be a decimal mark, and a space part of a name
    elif any(re.search(r"(^| )-?\d+,\d+ -?\d+,\d+( |$)", row) for row in rows):
        return " "
    if len(marks) < 2:
        return marks[0] if marks else ";"
    from clevercsv import Detector

    dialect = Detector().detect("\n".join(rows), delimiters=marks)
    return (dialect and dialect.delimiter) or marks[0]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _names_all_but_the_first(cells: list[str], below: list[Line]) -> bool:
    """R writes no name over its column of row names."""
    firsts = [row[0] for _, row in below]
    row_names = len(set(firsts)) == len(firsts) and all(name.isdigit() or not is_number(name) for name in firsts)
    return row_names and _filled(cells) == len(below[0][1]) - 1 and not any(map(is_number, cells))


def _stands_apart(first: list[str], below: list[Line]) -> bool:
    """Whether a row of numbers is so unlike the rows below it that it may be years or wavelengths."""
    numeric = [column for column, cell in enumerate(first) if is_number(cell)]
    rows = [[row[column] for column in numeric] for _, row in [(0, first), *below] if len(row) == len(first)]
    if len(numeric) < 2 or len(rows) < 4:
        return False
    table = np.array([[to_number(cell.replace(",", "."), ".") for cell in row] for row in rows]).clip(-1e100, 1e100)
    top, rest = table[0], table[1:]
    whole = np.char.isdigit(rows)
    steps = np.diff(table[:2])
    even = np.isclose(steps, steps[:, :1]).all(axis=1) & (steps[:, 0] != 0)
    far = np.maximum(top - rest.max(axis=0), rest.min(axis=0) - top) > np.ptp(rest, axis=0)
    if whole[0].all() and (far.all() or (steps[0].all() and not whole[1:].any())):
        return True
    # Chance does either of these too often in a very short or narrow table.
    return bool((far.all() and len(rest) > 5) or (even[0] and not even[1] and len(numeric) > 4))


def _is_header(line: int, cells: list[str], below: list[Line], reading: Reading) -> bool:
    if reading.header is not None:
        return reading.header
    numbers = [cell for cell in cells if is_number(cell)]
    if not numbers or (len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))):  # as pandas numbers them
        return True
    labels = {*LABEL_NAMES, (reading.target or "").lower()} - {"", *numbers}
    for column, cell in enumerate(cells):
        if cell.lower() in labels and not any(row[column : column + 1] == [cell] for _, row in below):
            return True
    if _stands_apart(cells, below):
        raise ActlabError(
            f"row {line} is unlike the rows below it, so its numbers may name the columns. "
            "Set `header` to true if they do, and to false if they are data."
        )
    return False


def _find_table(sheet: Sheet, reading: Reading) -> Sheet:
    """Part the titles and the header from the rows."""
    rows = sheet.sample()
    widths = Counter(len(cells) for _, cells in rows if any(map(is_number, cells)))
    if not widths:
        raise ActlabError("there are no rows of numbers" if rows else "the file is empty")
    width = max(widths, key=lambda each: (widths[each], each))
    start = next(at for at, (_, cells) in enumerate(rows) if len(cells) == width and any(map(is_number, cells)))
    notes, header, header_line = [], [], ""
    for at, (line, cells) in enumerate(rows[: start + 1]):
        below, text = rows[at + 1 :], sheet.lines[line - 1]
        last = at == start - 1
        if last and len(cells) == width - 1 and reading.header is not False and _names_all_but_the_first(cells, below):
            cells = ["", *cells]
        short = len(cells) < width or (width == 1 and at < start - 1)
        if short and not is_number(cells[0]):
            notes.append(f"Row {line} is taken as a title, and skipped: {shown(text.strip())}.")
            sheet.lines[line - 1] = ""
            continue
        if not short and _is_header(line, cells, below, reading):
            header, header_line = cells, text.strip()
            sheet.lines[line - 1 : below[0][0] - 1 if below else line] = [""] * (below[0][0] - line if below else 1)
        break
    for index, text in enumerate(sheet.lines if header else ()):
        if len(text) >= len(header_line) and text.strip("\ufeff \t\n") == header_line:
            notes.append(f"Row {index + 1} repeats the header, and is skipped.")
            sheet.lines[index] = ""
    return Sheet(sheet.lines, sheet.separator, max(width, len(header)), tuple(header), (*sheet.notes, *notes))


def _take_comments(lines: list[str]) -> dict[int, str]:
    """Blank the lines that open with #, and give their text by their number."""
    comments = {}
    for index, line in enumerate(lines):
        if line.startswith("#") and not line[1:2].isalnum() and _COMMENT.match(line):
            comments[index + 1], lines[index] = line, ""
    return comments


def _restore_rows(sheet: Sheet, comments: dict[int, str]) -> Sheet:
    """In a table that opens with a column of text, `# 1,0.5,0.7` is a row, and no comment."""
    if not comments:
        return sheet
    parsed = {line: cells for line, text in comments.items() for _, cells in sheet.rows([text])}
    numbered = {line: cells for line, cells in parsed.items() if cells[0] != "#" and any(map(is_number, cells))}
    others = [cells for _, cells in sheet.sample() if any(map(is_number, cells))] or list(numbered.values())
    layouts = Counter(tuple(map(is_number, cells)) for cells in others)
    layout = max(layouts, key=layouts.__getitem__, default=())
    restored = [line for line, cells in numbered.items() if _fits(cells, layout)]
    for line in restored:
        sheet.lines[line - 1] = comments.pop(line)
    note = f"Rows that open with # but fill the columns are read as data: {_row_list(restored)}."
    return replace(sheet, notes=(*sheet.notes, note)) if restored else sheet


def _fits(cells: list[str], layout: tuple[bool, ...]) -> bool:
    """Whether a row has a number, or a gap, in each column where `layout` is true."""
    return len(cells) == len(layout) and all(
        is_number(cell) or cell.lower() in MISSING for cell in compress(cells, layout)
    )


def _row_list(lines: Collection[int]) -> str:
    return f"{listed(list(map(str, lines)))} ({len(lines):,} in all)"


def _named_by_comment(sheet: Sheet, comments: dict[int, str], reading: Reading) -> Sheet:
    """numpy.savetxt writes its header as a comment, just above the rows."""
    line = next(sheet.rows())[0] - 1
    text = comments.get(line, "").removeprefix("#").lstrip()
    _, names = next(replace(sheet, width=0).rows([text]), (0, []))
    if not sheet.header and len(names) == sheet.width and reading.header is not False:
        sheet = replace(sheet, header=tuple(names))
        del comments[line]
    skipped = [f"Rows that open with # are skipped: {_row_list(comments)}."] if comments else []
    return replace(sheet, notes=(*sheet.notes, *skipped))


def read_sheet(path: Path, reading: Reading) -> Sheet:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = file.readlines()
    if any("\0" in line for line in lines):
        raise ActlabError("this isn't text in UTF-8. Save it as 'CSV UTF-8'.")
    for row in reading.skip_rows or ():
        if row > len(lines):
            raise ActlabError(f"skip_rows: there is no row {row}; the file has {len(lines)}")
        lines[row - 1] = ""
    comments = _take_comments(lines)
    skipped = [f"Rows skipped by `skip_rows`: {quote(list(reading.skip_rows))}."] if reading.skip_rows else []
    has_rows = any(re.search(r"(?<!\w)\d", line) for line in lines)  # or else every row may open with #
    separator = _separator(lines if has_rows else [*lines, *comments.values()], reading)
    sheet = _restore_rows(Sheet(lines, separator, notes=tuple(skipped)), comments)
    sheet = _find_table(sheet, reading)
    if not any(sheet.rows()):
        raise ActlabError("there are no rows under the header")
    return _named_by_comment(sheet, comments, reading)
