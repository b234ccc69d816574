"""Numbers as spreadsheets write them, and cells as messages show them."""

import math
import re
import unicodedata
from collections.abc import Sequence

from actlab.errors import quote

MISSING = ("", "nan", "na", "n/a", "null", "#n/a", "?")
GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may part decimals or thousands

_MOST_LISTED = 8  # names or rows in a note
_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}


def to_number(cell: str, decimal_mark: str) -> float:
    """NaN if it isn't one. True is 1, and False is 0."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    if not _NUMBER[decimal_mark].fullmatch(text):
        return _TRUTH.get(text.lower(), math.nan)
    try:
        return float(re.sub(rf"[^-+\deE{decimal_mark}]", "", text).replace(",", "."))
    except ValueError:  # it has no digits
        return math.nan


def marks_that_fit(cell: str) -> list[str]:
    return [mark for mark in ".," if not math.isnan(to_number(cell, mark))]


def is_number(cell: str) -> bool:
    return any(not math.isnan(to_number(cell, mark)) for mark in ".,")


def listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_LISTED], "..."] if len(names) > _MOST_LISTED else names)


def readable(text: str) -> str:
    """With a replacement character for each byte that wasn't UTF-8."""
    return re.sub(r"[\udc80-\udcff]", "\ufffd", text)


def shown(cell: str) -> str:
    return quote(readable(cell))
