"""A CSV file to a table, which pandas splits and types. Every line is a row, the header, or counted in a note."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode

import numpy as np
import pandas as pd

from actlab.data.cells import CORRECT_IT, counted, is_number
from actlab.data.columns import LABEL_NAMES, ReadingKeys
from actlab.data.marks import SEPARATORS
from actlab.errors import ActlabError
from actlab.scaled import Array
from actlab.wording import plural

SAMPLE_ROWS = 200  # enough to pass any titles and show the table's layout
_SAMPLE_CHARACTERS = 1000  # of a line, which are enough to show its separator
_COMMENT = re.compile(r'#(?![\w,;|\t])[^"]*("[^"]*"[^"]*)*')  # not the code #12, nor the end of a quoted cell
_MARKS = "\t;,|"  # the separators but the space, with the one that wins a tie first
_NO_SEPARATOR = re.compile(r'"[^"]*"|(?<![\d.,])[\d.]+,\d+(?![\d.,])|(?<=[,;])\t+')  # quoted text, 29,06, or padding
_ONE_OR_TWO = re.compile(r" *-?\d+(,\d+)?")  # numbers, as in 29,06
_LINE_NUMBER = re.compile(r"\n(\d+).")  # as `Table` leaves it in a quoted cell of several lines

Rows = dict[int, list[str]]  # the cells of each row, by its line in the file


class Table:
    """Lines for pandas to split. Each gets its number as a first cell, so that none can be lost unseen."""

    def __init__(self, lines: list[str], separator: str, width: int) -> None:
        self.separator, self.width = separator, width
        self.rows_of_several_lines: list[int] = []
        self._lines = 1 + np.flatnonzero(np.fromiter(map(bool, lines), bool))
        first = separator.join("0" * (width + 1))  # sets the width, so that pandas drops any longer row
        last = f'0{separator}end"{separator}{first}'  # closes any open quote, and makes that row too long
        numbered = [f"{number}{separator}{line}" for number, line in enumerate(lines, 1) if line]
        self._text = "\n".join([first, *numbered, last]).encode()

    def split(
        self, as_text: Iterable[int], decimal_mark: str = ".", gaps: Sequence[str] = (), rows: int | None = None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the columns that pandas types, and those wanted as text, by their line. `rows` asks for a sample."""
        texts = {column + 1: object for column in sorted(as_text)}
        frame = pd.read_csv(
            io.BytesIO(self._text),
            sep=self.separator,
            decimal=decimal_mark,
            header=None,
            index_col=0,
            nrows=rows,
            dtype=texts,
            na_values={column: gaps for column in range(1, self.width + 1) if column not in texts},
            keep_default_na=False,
            skipinitialspace=True,
            on_bad_lines="skip",
            low_memory=False,
        )[1:]
        is_cut_short = len(frame) + 1 == rows
        self._account_for(self._lines[self._lines <= frame.index[-1]] if is_cut_short else self._lines, frame)
        codes, distinct = pd.factorize(frame[list(texts)].to_numpy(object).ravel())
        cells = np.array([_LINE_NUMBER.sub("\n", cell).strip() for cell in distinct], object)[codes]
        text = pd.DataFrame(cells.reshape(len(frame), len(texts)), frame.index, [each - 1 for each in texts], object)
        return frame.set_axis(range(self.width), axis=1), text

    def _account_for(self, lines: Array, frame: pd.DataFrame) -> None:
        """Refuse any of the `lines` that is neither a row of the `frame` nor part of a quoted cell."""
        unseen = set(lines[~np.isin(lines, frame.index)].tolist())
        rows = frame.select_dtypes(exclude="number").itertuples() if unseen else ()
        quoted = [(line, cell) for line, *cells in rows for cell in map(str, cells) if "\n" in cell]
        for line, cell in quoted:
            unseen -= set(map(int, _LINE_NUMBER.findall(cell)))
            parts = _LINE_NUMBER.sub(self.separator, cell).split(self.separator)
            if len(parts) > self.width and any(map(is_number, parts)):
                unseen.add(line)  # a stray quote has taken in a whole row
        if unseen:
            cause = f"a quote is left open, or there are more than {plural(self.width, 'cell')}"
            raise ActlabError(f"row {min(unseen)}: {cause}. {CORRECT_IT}")
        self.rows_of_several_lines = sorted(dict(quoted))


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
    return lines


def _sniff(head: list[str], reading: ReadingKeys) -> str:
    """Return the separator of the later lines with digits, since a title may hold any mark.

    The space is the last resort, since dates and names hold it too.
    """
    head = [line[:_SAMPLE_CHARACTERS] for line in head]
    numeric = [line for line in head if re.search(r"\d", line)] or head
    later = numeric[len(numeric) // 2 :]
    if reading.decimal == "comma" and all(map(is_number, later)):
        return ";"  # there is one column
    whole, late = (_NO_SEPARATOR.sub("x", "\n".join(lines)) for lines in (head, later))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_MARKS)
    try:
        return sniffer.sniff(late, _MARKS).delimiter
    except csv.Error:  # the rows differ in length, or have none of the marks
        common = [mark for mark in _MARKS if 2 * sum(mark in line for line in whole.split("\n")) > len(head)]
        return (common or re.findall(rf"[{_MARKS}](?=[^\W\d])", whole) or [" " if " " in late else ","])[0]


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _comments(marked: dict[int, str], head: list[str], separator: str) -> dict[int, str]:
    """Return those of the lines that open with # that are comments. Among rows like `red,0.5`, `# 1,0.7` is a row."""

    def layout(line: str) -> tuple[bool, ...]:
        return tuple(map(is_number, _cells(line, separator)))

    layouts = set(filter(any, map(layout, head))) or {layout(marked[max(marked)])}
    return {at: line for at, line in marked.items() if _cells(line, separator)[0] == "#" or layout(line) not in layouts}


def _sample(lines: list[str], separator: str) -> Rows:
    """Return the first rows, without the empty cells at their ends."""
    width = 1 + max((line.count(separator) for line in islice(filter(None, lines), SAMPLE_ROWS)), default=0)
    _, cells = Table(lines[: 100 * SAMPLE_ROWS], separator, width).split(range(width), rows=SAMPLE_ROWS)
    if not any(map(is_number, cells.to_numpy().flat)):
        raise ActlabError("there are no rows of numbers. If the cells aren't parted rightly, set `separator`.")
    rows = dict(zip(cells.index.tolist(), cells.to_numpy().tolist(), strict=True))
    for row in rows.values():
        while row[1:] and not row[-1]:
            row.pop()
    return rows


def _header(rows: Rows, reading: ReadingKeys) -> tuple[list[str], int | None, int]:
    """Return the names or as many blanks, the line that they are on, and the line of the first row."""
    numeric = {line: cells for line, cells in rows.items() if any(map(is_number, cells))}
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
    if reading.header or (named and reading.header is None):
        return top + [""] * (width - len(top)), first, min((line for line in rows if line > first), default=0)
    return [""] * width, None, first


def read_table(path: Path, reading: ReadingKeys) -> tuple[list[str], Table, list[str]]:
    """Return the header, the rows below it, and notes of the lines that were skipped."""
    lines = _read_lines(path, reading)
    if not (head := list(islice(filter(str.strip, lines), SAMPLE_ROWS))):
        raise ActlabError("the file is empty")
    unmarked = [line for line in head if not _COMMENT.fullmatch(line)]
    separator = SEPARATORS[reading.separator] if reading.separator else _sniff(unmarked or head, reading)
    padding = f"{separator} \t"
    lines = [line.rstrip(padding) for line in lines]
    marked = {number: line for number, line in enumerate(lines, 1) if "#" in line and _COMMENT.fullmatch(line)}
    comments = _comments(marked, unmarked, separator) if marked else {}
    for number in comments:
        lines[number - 1] = ""
    sample = _sample(lines, separator)
    header, header_line, start = _header(sample, reading)
    heading = lines[header_line - 1] if header_line else None
    repeats = [number for number, line in enumerate(lines, 1) if line == heading and number >= start]
    for number in [*range(1, start), *repeats]:
        lines[number - 1] = ""
    if not (start and any(lines)):
        raise ActlabError("there are no rows under the header")
    names = _cells(comments.get(start - 1, "#")[1:], separator)
    if not header_line and reading.header is not False and len(names) == len(header):
        header = names  # numpy.savetxt writes its header as a comment
        del comments[start - 1]
    settled = reading.separator or reading.decimal or reading.target or reading.labelled or all(header)
    if not settled and separator == "," and len(header) == 2 and all(map(_ONE_OR_TWO.fullmatch, filter(None, lines))):
        raise ActlabError(f"row {start} could be one number or two. Set `decimal` to comma for one, or else point.")
    noted = {
        "that open with # are read as data": [number for number in marked if lines[number - 1]],
        "that open with # are skipped": list(comments),
        "above the table are skipped as titles": [line for line in sample if line < start and line != header_line],
        "that repeat the header are skipped": repeats,
        "in `skip_rows` are skipped": reading.skip_rows,
    }
    notes = [f"Rows {kind}: {counted(found)}." for kind, found in noted.items() if found]
    return header, Table(lines, separator, len(header)), notes
