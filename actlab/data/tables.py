"""A CSV file to a table of text. Every line that holds anything is a row, the header, or counted in a note."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import multimode

from actlab.data.cells import CORRECT_IT, counted, is_number
from actlab.data.columns import LABEL_NAMES, ReadingKeys
from actlab.data.marks import SEPARATORS
from actlab.errors import ActlabError

SAMPLE_ROWS = 200  # enough to pass any titles and show the table's layout
_SAMPLE_CHARACTERS = 1000  # of a line, which are enough to show its separator
_COMMENT = re.compile(r"#[^\w,;|\t]")  # not the code #12, nor a column called #
_MARKS = ";\t|,"  # the separators but the space, with the one that wins a tie first

Rows = dict[int, list[str]]  # the cells of each row, by its line in the file


def _split(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the cells of each row that isn't empty, without the empty cells at its end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if reader.line_num > line and any(_holds_a_row(cell, separator, len(row)) for cell in row):
                raise csv.Error("a quoted cell takes in the rows below it")
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells or lines[line - 1].strip() == '""':  # a gap in a table of one column
                yield line, cells or [""]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ActlabError(f"row {line}: {error}; is a quote left open? {CORRECT_IT}") from None


def _holds_a_row(cell: str, separator: str, width: int) -> bool:
    """Return whether a cell has a row's worth of separators and a number, as it has after a stray quote."""
    parts = cell.strip().replace("\n", separator).split(separator)
    return "\n" in cell and len(parts) > width and any(map(is_number, parts))


def _has_a_number(text: str) -> bool:
    """Return whether some separator other than the space would part a number from this text."""
    return any(map(is_number, re.split(f"[{_MARKS}]", text)))


def _separator(lines: list[str], reading: ReadingKeys) -> str:
    """Return the separator that gives the most numbers, of those that the names and the rows have in common."""
    lines = [line[:_SAMPLE_CHARACTERS] for line in lines[:SAMPLE_ROWS]]
    numeric = [line for line in lines if re.search(r"(?i)\d|true|false", line)]
    sample = numeric[len(numeric) // 2 :]  # titles may hold any mark, so later rows decide
    if reading.decimal == "comma" and all(map(is_number, sample)):
        return ";"  # there is one column
    cells = {
        mark: [cell for line in sample for _, row in _split([line], mark) for cell in row] for mark in _MARKS + " "
    }
    names = " ".join(line for line in lines if line not in sample and not (_COMMENT.match(line) or _has_a_number(line)))
    shared = [mark for mark in _MARKS if re.search(rf"[{mark}]\S", names) and len(cells[mark]) > len(sample)]
    if any(cell != cell.strip(",") or (_has_a_number(cell) and not is_number(cell)) for cell in cells[" "]):
        del cells[" "]  # another mark parts the numbers, so the spaces are those of dates or text
    return max(shared or cells, key=lambda mark: sum(map(is_number, cells[mark])))


def _sample(rows: Rows) -> Rows:
    """Return those of the first rows that hold a number."""
    return {line: cells for line, cells in islice(rows.items(), SAMPLE_ROWS) if any(map(is_number, cells))}


def _layout(cells: list[str]) -> tuple[bool, ...]:
    return tuple(map(is_number, cells))


def _take_comments(rows: Rows, lines: list[str]) -> list[int]:
    """Remove the comments from `rows`, and return their lines. Among rows like `red,0.5`, `# 1,0.7` is a row."""
    marked = {line: cells for line, cells in rows.items() if _COMMENT.match(lines[line - 1])}
    others = _sample({line: cells for line, cells in rows.items() if line not in marked}).values()
    layouts = {_layout(cells) for cells in others or list(marked.values())[-1:] if any(_layout(cells))}
    comments = [line for line, cells in marked.items() if cells[0] == "#" or _layout(cells) not in layouts]
    for line in comments:
        del rows[line]
    return comments


def _is_header(cells: list[str], below: list[list[str]], reading: ReadingKeys) -> bool:
    """Return whether a row has no numbers, numbers its columns as pandas does, or names the label."""
    numbers = [cell for cell in cells if is_number(cell)]
    counts = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    names = {cell for cell in cells if cell and cell.lower() in (*LABEL_NAMES, (reading.target or "").lower())}
    return not numbers or counts or bool(names.difference(numbers, *below))


def _take_header(rows: Rows, start: int, width: int, reading: ReadingKeys) -> tuple[list[str], list[int]]:
    """Remove the header and the titles from `rows`, and return the names and the titles' lines.

    `start` is the first line that holds a number.
    """
    first = next(line for line, cells in rows.items() if len(cells) >= width or is_number(cells[0]))
    if width == 1:  # only its place tells a name from a title
        first = max((line for line in rows if line < start), default=first)
    titles = {line: rows.pop(line) for line in list(rows) if line < first}
    below = [cells for line, cells in _sample(rows).items() if line > first]
    if reading.header is False:
        return [], list(titles)
    names = titles.get(first - 1, [])
    row_names = {cells[0] for cells in below if cells[0].isdigit() or not is_number(cells[0])}
    short = len(names) == width - 1 and len(row_names) == len(below) and not any(map(is_number, names))
    if _is_header(rows[first], below, reading) or (reading.header and not (names and short)):
        return rows.pop(first), list(titles)
    if names and short:  # R writes no name over its row names
        return ["", *titles.pop(first - 1)], list(titles)
    return [], list(titles)


def read_lines(path: Path, reading: ReadingKeys) -> list[str]:
    """Return a file's lines, with those in `skip_rows` left blank."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = [line.lstrip("\ufeff") for line in file.readlines()]
    if any("\0" in line for line in lines):
        raise ActlabError("this isn't text in UTF-8. Save it as 'CSV UTF-8'.")
    for line in reading.skip_rows or ():
        if line > len(lines):
            raise ActlabError(f"skip_rows: there is no row {line}; the file has {len(lines)}")
        lines[line - 1] = ""
    return lines


def read_table(lines: list[str], reading: ReadingKeys) -> tuple[list[str], Rows, str, list[str]]:
    """Return the header, the rows at one width, the separator, and notes of the lines that were skipped."""
    separator = SEPARATORS[reading.separator] if reading.separator else _separator(lines, reading)
    rows = dict(_split(lines, separator))
    comments = _take_comments(rows, lines)
    if not (sample := _sample(rows)):
        raise ActlabError("there are no rows of numbers" if rows else "the file is empty")
    width = max(multimode(map(len, sample.values())))
    header, titles = _take_header(rows, min(sample), width, reading)
    repeats = [line for line, cells in rows.items() if cells == header]
    rows = {line: cells for line, cells in rows.items() if cells != header}
    if not rows:
        raise ActlabError("there are no rows under the header")
    if not header and reading.header is not False and (above := min(rows) - 1) in comments:
        for _, names in _split([lines[above - 1][1:]], separator):
            if len(names) == width:  # numpy.savetxt writes its header as a comment
                header = names
                comments.remove(above)
    settled = reading.separator or reading.decimal or reading.target or reading.labelled or (header and all(header))
    if not settled and separator == "," and all(re.fullmatch(r"-?\d+(,\d+)?\s*", lines[line - 1]) for line in rows):
        raise ActlabError(f"row {min(rows)} could be one number or two. Set `decimal` to comma for one, or else point.")
    width = max(width, len(header))
    for line, cells in rows.items():
        if len(cells) > width:
            advice = CORRECT_IT if header or line > min(rows) else "If it names the columns, set `header` to true."
            raise ActlabError(f"row {line} has {len(cells)} cells, where the others have {width}. {advice}")
        cells += [""] * (width - len(cells))
    noted = {
        "that open with # are read as data": [line for line in rows if _COMMENT.match(lines[line - 1])],
        "that open with # are skipped": comments,
        "whose quoted cell takes in the lines below": [line for line, cells in rows.items() if "\n" in "".join(cells)],
        "above the table are skipped as titles": titles,
        "that repeat the header are skipped": repeats,
        "in `skip_rows` are skipped": reading.skip_rows,
    }
    return header, rows, separator, [f"Rows {kind}: {counted(found)}." for kind, found in noted.items() if found]
