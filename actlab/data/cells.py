"""Numbers as spreadsheets write them, and cells as messages show them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from actlab.errors import quote
from actlab.wording import listing

CORRECT_IT = "Correct it, or leave out its row with `skip_rows`."

_MOST_LISTED = 8  # names or rows in a note
_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER = {
    ".": re.compile(r"[-+]?(?=\.?\d)(\d*|[1-9]\d{0,2}([, '’]\d{3})+)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(?=,?\d)(\d*|[1-9]\d{0,2}([. '’]\d{3})+)(,\d+)?([eE][-+]?\d+)?"),
}


def to_number(cell: str, decimal_mark: str) -> float:
    """Return the cell's number, or NaN if it has none. True is 1, and False is 0."""
    text = plain(cell).replace("−", "-")
    if not _NUMBER[decimal_mark].fullmatch(text):
        return _TRUTH.get(text.lower(), math.nan)
    return float(re.sub(rf"[^-+\deE{decimal_mark}]", "", text).replace(",", "."))


@lru_cache(2**12)
def is_number(cell: str) -> bool:
    """Return whether the cell is a number under either decimal mark."""
    return any(not math.isnan(to_number(cell, mark)) for mark in ".,")


def listed(items: Sequence[object]) -> str:
    return listing(list(map(str, items)), _MOST_LISTED)


def counted(rows: Sequence[int]) -> str:
    """Return the first few rows' numbers, and how many there are."""
    return f"{listed(rows)} ({len(rows):,} in all)"


def shown(cell: str) -> str:
    """Return the cell in quotes, with a replacement character for each byte that wasn't UTF-8."""
    return quote(re.sub(r"\\x[89a-f][0-9a-f]", "\ufffd", cell))


def plain(text: str) -> str:
    """Return the text in one Unicode form, with single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split())
