"""A CSV file to a table that pandas types. Every line is a row, the header, or counted in a note."""

import csv
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice, takewhile, zip_longest
from pathlib import Path
from statistics import median, multimode
from typing import Any

import numpy as np
import pandas as pd

from actlab.data.cells import CORRECT_IT, counted, is_number, listed, shown
from actlab.data.columns import LABEL_NAMES, ReadingKeys
from actlab.data.marks import SEPARATORS
from actlab.errors import ActlabError
from actlab.scaled import Array
from actlab.wording import plural

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 1000  # enough to pass any titles, and to show a line's separator
_COMMENT = re.compile(r"#(?![\w,;|\t])")  # unlike the code #12, or a column that is called #
_ONE_OR_TWO = re.compile(r" *-?\d+(,\d+)?")  # numbers, as in 29,06
# Each column gets one type. Before version 3.1, pandas must be asked to get a number's last digit right.
_EXACT = {"low_memory": False} | ({"float_precision": "round_trip"} if pd.__version__ < "3.1" else {})

Rows = dict[int, str]  # each row's text, by its line in the file


@dataclass(frozen=True)
class Table:
    header: list[str]  # a name or a blank for each column
    rows: Rows
    separator: str
    notes: list[str]

    def head(self) -> Array:
        """Return the cells of the first rows."""
        rows = _first_rows(self.rows, self.separator).values()
        return np.array(list(zip_longest(self.header, *rows, fillvalue="")), object).T[1:]

    def typed(self, columns: Collection[int], **options: Any) -> pd.DataFrame:
        """Return these columns as `pandas.read_csv` reads them with these options, indexed by line."""
        if not columns:
            return pd.DataFrame(index=list(self.rows))
        text = "\n".join([self.separator.join("x" * len(self.header)), *self.rows.values()])
        options |= {"sep": self.separator, "skipinitialspace": True, "header": 0, "names": range(len(self.header))}
        frame = pd.read_csv(io.BytesIO(text.encode()), usecols=columns, keep_default_na=False, **_EXACT, **options)
        return frame.set_axis(list(self.rows))

    def text(self, columns: Collection[int]) -> pd.DataFrame:
        return self.typed(columns, dtype=object, na_filter=False).map(str.strip).astype(object)


def _read_lines(path: Path, reading: ReadingKeys) -> list[str]:
    """Return a file's lines, with those in `skip_rows` left blank."""
    text = path.read_text("utf-8", "backslashreplace").replace("\ufeff", "")
    if "\0" in text:
        raise ActlabError("this isn't text in UTF-8. Save it as 'CSV UTF-8'.")
    lines = text.removesuffix("\n").split("\n")
    for line in reading.skip_rows or ():
        if line > len(lines):
            raise ActlabError(f"skip_rows: there is no row {line}; the file has {len(lines)}")
        lines[line - 1] = ""
    if not any(map(str.strip, lines)):
        raise ActlabError("the file is empty")
    return lines


def _split(text: str, separator: str) -> list[str]:
    """Return a row's cells, without the empty ones at its end."""
    cells = [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    while cells[1:] and not cells[-1]:
        cells.pop()
    return cells


def _first_rows(rows: Rows, separator: str) -> dict[int, list[str]]:
    return {line: _split(rows[line], separator) for line in islice(rows, _SAMPLE_ROWS)}


def _separator(lines: list[str], reading: ReadingKeys) -> str:
    """Return the mark in most rows that parts off the most numbers. Dates and names hold spaces, so those come last."""
    unmarked = (line for line in lines if line.strip() and not _COMMENT.match(line))
    head = list(islice(unmarked, _SAMPLE_ROWS)) or lines[-_SAMPLE_ROWS:]
    head = [re.sub('"[^"]*"', "0", line[:_SAMPLE_CHARACTERS]) for line in head]  # a quoted cell may hold any mark
    rows = [line for line in head if re.search(r"\d", line)] or head
    common = [mark for mark in "\t;|, " if 2 * sum(mark in line for line in rows) > len(rows)]
    words = (word for line in head for word in line.split(" ") if "," in word)
    with_commas = [word for word in words if not word.removesuffix(",").isalpha()]  # unlike a title's `Survey,`
    is_spaced = " " in common and any(line.count(",") != 1 for line in head)  # unlike lines of `5,27 Jan 2024`
    are_decimal = (is_spaced or reading.decimal == "comma") and set(map(is_number, with_commas)) == {True}
    marks = [mark for mark in common if mark not in (", " if are_decimal else " ")]
    numbers = {mark: median(sum(map(is_number, line.split(mark))) for line in rows) for mark in marks}
    return max(marks, key=numbers.__getitem__, default=" " if " " in common else ";" if are_decimal else ",")


def _rows(lines: list[str], separator: str) -> tuple[Rows, dict[int, int]]:
    """Return the rows, and how many cells each has. Refuse a quote that takes in other rows, or is never closed."""
    padding = f"{separator} \t"
    lines = [(line.expandtabs() if separator == " " else line).rstrip(padding) for line in lines]
    reader = csv.reader([*lines, ""], delimiter=separator, skipinitialspace=True)
    rows, widths, start = {}, {}, 0
    try:
        for width in map(len, reader):
            own = lines[start : reader.line_num]
            if reader.line_num > start + 1:
                full = (line.split(separator) for line in own if line.count(separator) >= max(1, width - 1))
                if reader.line_num > len(lines) or sum(any(map(is_number, cells)) for cells in full) > 1:
                    raise csv.Error
            if width:
                rows[start + 1], widths[start + 1] = "\n".join(own), width
            start = reader.line_num
    except csv.Error:
        raise ActlabError(f"row {start + 1}: a quote is left open. {CORRECT_IT}") from None
    return rows, widths


def _comments(marked: Rows, rows: Rows, separator: str) -> Rows:
    """Return those rows that open with # and are comments. Among rows like `red,0.5`, `# 1,0.7` is data."""
    unmarked = islice((text for line, text in rows.items() if line not in marked), _SAMPLE_ROWS)

    def layout(text: str) -> tuple[bool, ...]:
        return tuple(map(is_number, _split(text, separator)))

    layouts = set(filter(any, map(layout, unmarked))) or {layout(marked[max(marked)])}
    return {at: text for at, text in marked.items() if _split(text, separator)[0] == "#" or layout(text) not in layouts}


def _misfit(line: int, names: int, width: int) -> ActlabError:
    cause = f"row {line} has {names} names, and the rows below it have {plural(width, 'cell')}"
    return ActlabError(f"{cause}. Put quotes round any cell that holds the separator, or list the row in `skip_rows`.")


def _header(rows: dict[int, list[str]], reading: ReadingKeys) -> tuple[list[str], int | None, int]:
    """Return the names or as many blanks, the line that they are on, and the first line after any titles and names."""
    numeric = {line: cells for line, cells in rows.items() if any(map(is_number, cells))}
    if not numeric:
        last = listed([*map(shown, rows[max(rows)])]) if rows else "nothing"
        raise ActlabError(
            f"there are no rows of numbers; one holds {last}. If that is parted wrongly, set `separator`."
        )
    width = max(multimode(map(len, numeric.values())))
    first = next(line for line, cells in rows.items() if len(cells) >= width or is_number(cells[0]))
    if width == 1:  # only its place tells a name from a title
        first = max((line for line in rows if line < min(numeric)), default=first)
    top, above = rows[first], rows.get(first - 1, [])
    below = [cells for line, cells in numeric.items() if line > first]
    numbers = list(filter(is_number, top))
    counts = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))  # as pandas names columns
    labels = {cell for cell in top if cell and cell.lower() in (*LABEL_NAMES, (reading.target or "").lower())}
    named = not numbers or counts or labels.difference(numbers, *below)
    row_names = {cells[0] for cells in below if cells[0].isdigit() or not is_number(cells[0])}
    short = above and len(above) == width - 1 and first - 1 not in numeric and len(row_names) == len(below)
    if short and not named and reading.header is not False:  # R writes no name over its row names
        return ["", *above], first - 1, first
    if not named and reading.header is not False and above[1:] and first - 1 not in numeric:
        raise _misfit(first - 1, len(above), width)
    if reading.header or (named and reading.header is None):
        return top + [""] * (width - len(top)), first, first + 1
    return [""] * width, None, first


def _footnotes(rows: Rows, width: int, separator: str) -> list[int]:
    """Return the last rows, as long as they are short, open with a word, and hold fewer numbers than is usual."""
    counts = [sum(map(is_number, cells)) for cells in _first_rows(rows, separator).values()]

    def is_a_footnote(line: int) -> bool:
        cells = _split(rows[line], separator)
        return len(cells) < width and not is_number(cells[0]) and sum(map(is_number, cells)) < median(counts)

    return list(takewhile(is_a_footnote, reversed(rows)))


def _repeats(rows: Rows, heading: str) -> list[int]:
    """Return the rows that repeat the header, as where two files were joined. Refuse one with another order."""
    alike = [line for line, text in rows.items() if len(text) == len(heading) and sorted(text) == sorted(heading)]
    if reordered := [line for line in alike if rows[line] != heading and any(map(str.isalpha, heading))]:
        raise ActlabError(f"row {reordered[0]} names the columns in another order. Give all the rows one order.")
    return [line for line in alike if rows[line] == heading]


def read_table(path: Path, reading: ReadingKeys) -> Table:
    lines = _read_lines(path, reading)
    separator = SEPARATORS[reading.separator] if reading.separator else _separator(lines, reading)
    rows, widths = _rows(lines, separator)
    notes: list[str] = []

    def note(kind: str, found: Collection[int]) -> None:
        notes.extend([f"Rows {kind}: {counted(sorted(found))}."] if found else [])

    def skip(kind: str, found: Collection[int]) -> None:
        note(f"{kind} are skipped", found)
        for line in found:
            del rows[line]

    marked = {line: text for line, text in rows.items() if text[0] == "#" and _COMMENT.match(text)}
    comments = _comments(marked, rows, separator) if marked else {}
    note("that open with # are read as data", marked.keys() - comments.keys())
    for line in comments:
        del rows[line]
    header, header_line, start = _header(_first_rows(rows, separator), reading)
    names = _split(comments.get(start - 1, "#")[1:] or " ", separator)
    if not header_line and reading.header is not False and len(names) == len(header):
        header = names  # numpy.savetxt writes its header as a comment
        comments.pop(start - 1, None)
    note("that open with # are skipped", comments)
    if header_line:
        skip("that repeat the header", _repeats(rows, rows.pop(header_line)))
    skip("above the table", [line for line in rows if line < start])
    skip("below the table", _footnotes(rows, len(header), separator))
    note("in `skip_rows` are skipped", reading.skip_rows or ())
    note("whose quoted cell takes in the lines below", [line for line, text in rows.items() if "\n" in text])

    if not rows:
        raise ActlabError("there are no rows under the header")
    if long := [line for line in rows if widths[line] > len(header)]:
        raise ActlabError(f"row {long[0]}: there are more than {plural(len(header), 'cell')}. {CORRECT_IT}")
    if header_line and not any(widths[at] == len(header) or lines[at - 1].rstrip(" ")[-1] == separator for at in rows):
        raise _misfit(header_line, len(header), max(widths[line] for line in rows))
    settled = reading.separator or reading.decimal or reading.target or reading.labelled or all(header)
    if not settled and separator == "," and len(header) == 2 and all(map(_ONE_OR_TWO.fullmatch, rows.values())):
        raise ActlabError(f"row {start} could be one number or two. Set `decimal` to comma for one, or else point.")
    return Table(header, rows, separator, notes)
