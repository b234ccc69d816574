"""Tables to CSV and back, with every number's digits kept at any size."""

import csv
import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import orjson

from actlab.records.tables import Table
from actlab.scaled import Array, Scaled

Cells = Mapping[str, Sequence[str]]  # one stack's columns, as text

_ROWS_AT_ONCE = 2_000
_NEEDS_QUOTES = re.compile('[,";\r\n]')


def as_text(label: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a label as a formula."""
    return "'" + label if label.startswith(("=", "+", "-", "@", "'")) else label


def _cell(value: Any) -> bytes:
    if value is None:
        return b""
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if not isinstance(value, str):
        return repr(value).lower().encode()
    text = as_text(value)
    return ('"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text).encode()


def _numbers(*columns: Array) -> list[bytes]:
    """Each row's cells, joined. orjson prints the shortest digits that read back exactly, far faster than repr."""
    text = orjson.dumps(np.column_stack(columns), option=orjson.OPT_SERIALIZE_NUMPY)
    return text[2:-2].replace(b"null", b"").split(b"],[")


def _key_cells(values: Array) -> list[bytes]:
    return _numbers(values) if values.dtype.kind in "if" else list(map(_cell, values.tolist()))


def _cells_of_any_size(column: Scaled) -> list[bytes]:
    cells = _numbers(column.floats())
    for index, text in column.beyond_float():
        cells[index] = text
    return cells


def _value_cells(columns: Iterable[Scaled]) -> Iterator[list[bytes]]:
    """Neighbours that are plain floats are written together, which is quicker."""
    for is_plain, neighbours in itertools.groupby(columns, lambda column: not column.cell_powers().any()):
        if is_plain:
            yield _numbers(*(column.values for column in neighbours))
        else:
            yield from map(_cells_of_any_size, neighbours)


def write_tables(tables: Iterable[Table]) -> Iterator[bytes]:
    for index, table in enumerate(tables):
        if not index:
            yield ",".join(["stack", *table.keys, *table.values]).encode() + b"\n"
        label, length = _cell(table.label) + b",", len(next(iter(table.keys.values())))
        for start in range(0, length, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            columns = [_key_cells(column[part]) for column in table.keys.values()]
            columns += _value_cells(column[part] for column in table.values.values())
            yield label + (b"\n" + label).join(map(b",".join, zip(*columns, strict=True))) + b"\n"


def _columns(header: list[str], rows: list[list[str]]) -> Cells:
    """A column that an earlier release didn't write is empty."""
    return defaultdict(lambda: [""] * len(rows), zip(header, zip(*rows, strict=True), strict=True))


def read_tables(content: bytes) -> dict[str, Cells]:
    """Each stack's columns, under its label as `as_text` wrote it."""
    reader = csv.reader(io.StringIO(content.decode()))
    header = next(reader)
    stacks: dict[str, list[list[str]]] = {}
    for row in reader:
        stacks.setdefault(row[0], []).append(row)
    return {label: _columns(header, rows) for label, rows in stacks.items()}


def read_value(cell: str) -> Any:
    """A number, true or false, a word, or None."""
    return cell if cell.isidentifier() and cell not in ("true", "false") else json.loads(cell or "null")


def read_scaled(cells: Sequence[str]) -> Scaled:
    values = np.array([float(cell or "nan") for cell in cells])
    (beyond,) = np.nonzero((np.abs(values) < 1e-307) | np.isinf(values))
    if not beyond.size:
        return Scaled(values)
    exact = Scaled.from_numbers([Decimal(cells[index]) for index in beyond.tolist()])
    exponent = np.zeros(len(values), np.int32)
    values[beyond], exponent[beyond] = exact.values, exact.cell_powers()
    return Scaled(values, exponent)
