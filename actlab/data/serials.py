"""Telling a serial number from a measurement, and whether one column gives the label away."""

import math
import re

import numpy as np

from actlab.scaled import Array

_SERIAL_NAME = re.compile(
    r"(?i)(index|idx|level_0|row.*|case|obs|sample|record|serial|subject|patient|participant|customer|user)(id)?"
    r"|n[or]\.?|.*(number|[\W_](no|nr|num|key)\.?)"
)
_LEAST_COUNTED = 5  # values from which a column that counts is unlikely to be chance
_LEAST_SHUFFLED = 20  # the same in shuffled rows; Anscombe's x is 4 to 14, each once
_LEAST_DISTINCT = 0.2  # values for each row: a serial number has a few rows each, and a score or an age has many
_LEAST_REPEATS = 4.6  # where chance gives this many equal pairs, 99 columns of measurements in 100 have one
_SLIPS = 0.02  # the share of serial numbers that may have been typed twice
_UNEVEN = 0.2  # how far rounding may spread a clock's steps, as a share of one; sorted measurements spread over 1

# Bounds on `_mixing`. Sorted classes with one label in twenty wrong have about 0.2, and few measurements reach 0.1.
_TELLING, _IN_BLOCKS = 0.25, 0.1
_IN_LOOSE_BLOCKS = 0.6  # for whole numbers that repeat evenly or never, as serial numbers do


def _is_whole(values: Array) -> bool:
    return bool(values[0] % 1 == 0 and not (values % 1).any())


def _is_sorted(values: Array) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def is_serial(values: Array, title: str) -> bool:
    """Return whether whole numbers hardly repeat, and count the rows, are named so, or lie too close for chance."""
    all_rows, values = len(values), values[~np.isnan(values)]
    rows = len(values)
    if rows < _LEAST_COUNTED or not _is_whole(values) or (repeats := rows - len(np.unique(values))) > _SLIPS * rows:
        return False
    if _SERIAL_NAME.fullmatch(title):
        return True
    if _is_sorted(values):
        return bool(np.ptp(values) < all_rows or title.lower().endswith("id"))
    repeats_by_chance = math.comb(rows, 2) / (np.ptp(values) + 1)
    return bool(rows >= _LEAST_SHUFFLED and repeats_by_chance >= _LEAST_REPEATS * (1 + repeats))


def _repeats_evenly(values: Array) -> bool:
    """Return whether all but a few values occur equally often. By chance, some would occur more often than others."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(np.mean(counts != np.median(counts)) <= _SLIPS)


def _mixing(values: Array, labels: Array) -> float:
    """Return how mixed the classes are once the rows are sorted by `values`: 0 for a block each, and 1 for chance."""
    shuffled = np.random.RandomState(0).permutation(len(labels))  # so that the file's order settles no tie
    changes = np.count_nonzero(np.diff(labels[shuffled[np.argsort(values[shuffled], kind="stable")]]))
    counts = np.bincount(labels)
    least, by_chance = len(counts) - 1, len(labels) - counts @ counts / len(labels)
    return float((changes - least) / (by_chance - least))


def gives_label_away(values: Array, labels: Array) -> bool:
    """Return whether this column alone mostly tells the label, in too many rows for that to be chance."""
    bound = _IN_LOOSE_BLOCKS if _is_whole(values) and len(np.unique(values)) == len(values) else _TELLING
    return len(values) >= _LEAST_SHUFFLED and _mixing(values, labels) <= bound


def may_be_serial(values: Array, labels: Array) -> bool:
    """Return whether whole or evenly spaced values only rise or fall, or put the classes in blocks when sorted."""
    steps = np.diff(np.unique(values))
    distinct = len(steps) + 1
    if distinct < _LEAST_COUNTED or not (_is_whole(values) or np.ptp(steps) <= _UNEVEN * steps.mean()):
        return False
    if _is_sorted(values):
        return distinct == len(values) or _mixing(values, labels) <= _TELLING
    if distinct < max(_LEAST_SHUFFLED, len(values) * _LEAST_DISTINCT):
        return False
    has_several_rows_each = 2 * distinct <= len(values) and _repeats_evenly(values)
    return _mixing(values, labels) <= (_IN_LOOSE_BLOCKS if has_several_rows_each else _IN_BLOCKS)
