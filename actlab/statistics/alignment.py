"""How far a layer's weights are from independent draws. Each score is standard normal for fresh weights."""

import math

import numpy as np

from actlab.scaled import Array

_LEAST_INPUTS = 3
_LEAST_UNITS = 16
_RANK_SAMPLE = 64  # rows and columns
_EDGE = 32  # the largest values, from whose spacing the edge of a distribution is read
_FLAT = 2.2  # a kurtosis: uniform draws have 1.8, and normal ones that are cut at two deviations have 2.4


def _unit_size(values: Array, axis: int | None = None) -> Array:
    size = np.sqrt(np.mean(values * values, axis=axis, keepdims=True))
    return values / np.where(size > 0, size, 1)


def _finite(values: Array) -> Array:
    """Return the values with zeros for NaN and infinity, at a size whose squares can be summed."""
    values = np.where(np.isfinite(values), values, 0)
    return (values / (np.abs(values).max() or 1)).astype(np.float32)


def _cross_products(rows: Array) -> float:
    """Return the sum of the squared products between different columns."""
    gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
    columns = np.einsum("ij,ij->j", rows, rows)
    return max(float(np.vdot(gram, gram)) - float(columns @ columns), 0.0)


def normal_score(value: float, mean: float, variance: float) -> float:
    """Return the normal deviate of a sum of squares with this mean and variance (Wilson and Hilferty, 1931)."""
    if not (mean > 0 and variance > 1e-9 * mean * mean):
        return 0.0
    ninth = variance / (9 * mean * mean)
    return ((value / mean) ** (1 / 3) - 1 + ninth) / math.sqrt(ninth)


class Alignment:
    """Compares what a matrix (units, inputs) passes of a signal with what it would if its signs were shuffled.

    The mean and variance over all such shuffles have closed forms, so none is drawn.
    """

    def __init__(self, weights: Array) -> None:
        weights = _finite(weights)
        rows = _unit_size(weights - weights.mean(), axis=1)
        self._column_sizes = np.sqrt(np.mean(rows * rows, axis=0))
        self._weights = _unit_size(rows, axis=0)
        inputs = np.count_nonzero(self._column_sizes)
        # Units that are alike make the shuffles vary more than independent ones do.
        self._overlap = _cross_products(self._weights) / (inputs * (inputs - 1)) if inputs >= _LEAST_INPUTS else 0.0

    def score(self, signal: Array) -> float:
        """Return the score for a signal (rows, inputs). It is positive where more passes than chance would allow."""
        signal = _finite(signal) * self._column_sizes
        passed = signal @ self._weights.T
        expected = len(self._weights) * float(np.vdot(signal, signal))
        return normal_score(float(np.vdot(passed, passed)), expected, 2 * self._overlap * _cross_products(signal))


def shared_directions(weights: Array) -> float:
    """Return the score of half of a matrix's rows against the other half, which needs no signal."""
    if len(weights) < 2:
        return 0.0
    others = _finite(weights[1::2])
    return Alignment(weights[::2]).score(others - others.mean())


def has_low_rank(weights: Array) -> bool:
    """Return whether half of a matrix's singular values are zero but for rounding, as training never leaves them."""
    sizes = np.linalg.svd(_finite(weights)[:_RANK_SAMPLE, :_RANK_SAMPLE], compute_uv=False)
    return bool(len(sizes) >= _LEAST_UNITS // 2 and sizes[len(sizes) // 2] < 1e-6 * sizes[0])


def unevenness(weights: Array) -> float:
    """Return how many times more the lengths of the rows, or of the columns, vary than independent draws' would."""
    squares = _finite(weights) ** 2
    chance = float(squares.var())
    ratios = (
        float(squares.mean(axis).var()) * squares.shape[axis] / chance
        for axis in (0, 1)
        if chance and squares.shape[1 - axis] >= _LEAST_UNITS and squares.shape[axis] > 1
    )
    return max(ratios, default=0.0)


def edge_width(values: Array) -> float:
    """Return how wide the edge of a uniform draw has become: about 1 while it is sharp, and NaN for any other law.

    It is the span of the largest values, over the span that as many have in the middle of the distribution.
    """
    sizes = np.abs(_unit_size(_finite(values))).ravel()
    if len(sizes) < 4 * _EDGE or not 1.5 < np.mean(np.square(sizes * sizes)) < _FLAT:
        return math.nan
    count = min(_EDGE, len(sizes) // 16)
    largest = np.partition(sizes, -count - 1)[-count - 1 :]
    return float((largest.max() - largest[0]) / largest.max() * len(sizes) / count)
