"""Scaled dot-product attention over each input's tokens, at any scale.

Inside, arrays are (networks, inputs, heads, tokens, ...), and a token's exponent is shared by its heads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actlab.network.activation_at_scale import Faults
from actlab.network.steps.base import Average, Context, NoTheory, Op, Prediction, Signal, Speller, followed, in_range
from actlab.scaled import Array, Scaled, shift

_NO_POWER = -(2**50)
_ROUNDING = 1e-13  # of a dot product, as a share of its two lengths
_LOWEST_SCORE = -1e4  # its weight is 0, yet it isn't taken for a masked one


class Heads(NamedTuple):
    values: Array
    powers: Array


class Attended(NamedTuple):
    """`scores` have a largest of 0 for each query, and are minus infinity where masked."""

    queries: Heads
    keys: Heads
    values: Heads
    scores: Array
    weights: Array


def _aligned(matrix: Array, powers: Array, counted: Array) -> Heads:
    """matrix * 2**powers, with one exponent for each row: the largest among the entries that count."""
    if not powers.any():
        return Heads(matrix, np.zeros((*matrix.shape[:-3], 1, matrix.shape[-2], 1), np.int64))
    top = np.where(counted, powers, _NO_POWER).max(axis=(-3, -1), keepdims=True)
    top = np.where(top == _NO_POWER, 0, top)
    return Heads(shift(np.where(counted, matrix, 0.0), powers - top), top)


def _pairs(rows: Heads, columns: Heads, counted: Array) -> Heads:
    """The dot product of each token of `rows` with each of `columns`."""
    products = rows.values @ columns.values.mT
    return _aligned(products, rows.powers + columns.powers.mT, counted & (products != 0))


def _rounding(rows: Heads, columns: Heads, powers: Array) -> Array:
    """The error that each of `_pairs`' products may have, in units of 2**powers."""
    first, second = (np.linalg.norm(each.values, axis=-1, keepdims=True) for each in (rows, columns))
    errors, exponent = _ROUNDING * first * second.mT, rows.powers + columns.powers.mT - powers
    return shift(errors, exponent) if exponent.any() else errors


def _mixed(matrix: Array, powers: Array | int, tokens: Heads, faults: Faults | None) -> Scaled:
    """(matrix * 2**powers) @ tokens, as a batch again."""
    matrix, top = _aligned(matrix, powers + tokens.powers.mT, matrix != 0)
    mixed = (matrix @ tokens.values).swapaxes(-2, -3)
    values = mixed.reshape(*mixed.shape[:-4], -1, mixed.shape[-2] * mixed.shape[-1])
    return followed(Scaled(values, top.reshape(*values.shape[:-1], 1) if top.any() else None), faults)


@dataclass(frozen=True)
class Attention(Op):
    name = "attention"

    tokens: int
    heads: int
    causal: bool
    scale: float

    def _split(self, x: Scaled) -> Heads:
        *networks, rows, width = x.values.shape
        values = x.values.reshape(*networks, -1, self.tokens, self.heads, width // self.heads).swapaxes(-2, -3)
        powers = np.broadcast_to(x.row_powers(), (*networks, rows, 1))
        return Heads(values, powers.reshape(*networks, -1, 1, self.tokens, 1))

    def forward(self, context: Context, q: Scaled, k: Scaled, v: Scaled) -> tuple[Scaled, Any]:
        queries, keys, values = map(self._split, (in_range(q.times(self.scale), context.faults), k, v))
        allowed = np.tri(self.tokens, dtype=bool) | (not self.causal)
        products, powers = _pairs(queries, keys, allowed)
        gaps = products - np.where(allowed, products, -np.inf).max(axis=-1, keepdims=True)
        scores = np.where(allowed, np.maximum(shift(gaps, powers), _LOWEST_SCORE), -np.inf)
        weights = np.exp(scores)
        weights /= weights.sum(axis=-1, keepdims=True)
        return _mixed(weights, 0, values, context.faults), Attended(queries, keys, values, scores, weights)

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        queries, keys, values, _, weights = memory
        wanted = self._split(gradient)
        pulls, powers = _pairs(wanted, values, weights > 0)
        # Measured from the heaviest key, the pulls keep their digits when attention is all but one-hot.
        pulls = pulls - np.take_along_axis(pulls, weights.argmax(axis=-1, keepdims=True), -1)
        # Merged tokens differ only by rounding, which large queries and keys would make a false gradient of.
        pulls[np.abs(pulls) < _rounding(wanted, values, powers)] = 0.0
        at_scores = weights * (pulls - np.vecdot(weights, pulls)[..., None])
        return (
            in_range(_mixed(at_scores, powers, keys, faults).times(self.scale), faults),
            _mixed(at_scores.mT, powers.mT, queries, faults),
            _mixed(weights.mT, 0, wanted, faults),
        )

    def predict(self, average: Average, *inputs: Signal) -> Prediction:
        raise NoTheory

    def module(self, spell: Speller) -> str:
        return f"Attention(heads={spell.number(self.heads)}, causal={self.causal}, scale={spell.number(self.scale)})"
