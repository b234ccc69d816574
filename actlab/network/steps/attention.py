"""Scaled dot-product attention over each input's tokens, at any scale.

Inside, arrays are (networks, inputs, heads, tokens, ...), and a token's exponent is shared by its heads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actlab.network.activation_at_scale import Faults
from actlab.network.steps.base import Context, Op, Speller, followed, in_range
from actlab.network.steps.signals import Average, NoTheory, Prediction, Signal
from actlab.scaled import Array, Scaled, shift

_NO_POWER = -(2**50)
_ROUNDING = 1e-13  # of a dot product, as a share of its two lengths
_LOWEST_SCORE = -1e4  # its weight is 0, and it is still finite


class Heads(NamedTuple):
    values: Array
    powers: Array


class Attended(NamedTuple):
    """`scores` have a largest of 0 for each query. `seen` is how many keys the mask allows each."""

    queries: Heads
    keys: Heads
    values: Heads
    scores: Array
    weights: Array
    seen: Array


def _aligned(matrix: Array, row_powers: Array | int, column_powers: Array, counted: Array | None = None) -> Heads:
    """matrix * 2**(its row's and column's powers), with one exponent for each row: the largest among those counted."""
    if not (np.any(row_powers) or column_powers.any()):
        return Heads(matrix, np.zeros((*matrix.shape[:-3], 1, matrix.shape[-2], 1), np.int64))
    powers = row_powers + column_powers.mT
    counted = matrix != 0 if counted is None else np.logical_and(counted, matrix)
    top = np.where(counted, powers, _NO_POWER).max(axis=(-3, -1), keepdims=True)
    top = np.where(top == _NO_POWER, 0, top)
    return Heads(shift(np.where(counted, matrix, 0.0), powers - top), top)


def _pairs(rows: Heads, columns: Heads, counted: Array) -> Heads:
    """The dot product of each token of `rows` with each of `columns`."""
    return _aligned(rows.values @ columns.values.mT, rows.powers, columns.powers, counted)


def _rounding(rows: Heads, columns: Heads, powers: Array) -> Array:
    """The error that each of `_pairs`' products may have, in units of 2**powers."""
    first, second = (np.linalg.norm(each.values, axis=-1, keepdims=True) for each in (rows, columns))
    errors, own = _ROUNDING * first * second.mT, rows.powers - powers
    return shift(errors, own + columns.powers.mT) if own.any() or columns.powers.any() else errors


def _mixed(
    matrix: Array, row_powers: Array | int, column_powers: Array, tokens: Array, faults: Faults | None
) -> Scaled:
    """The matrix, with those powers, times `tokens`; as a batch again."""
    matrix, top = _aligned(matrix, row_powers, column_powers)
    mixed = (matrix @ tokens).swapaxes(-2, -3)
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
        allowed = np.tri(self.tokens, dtype=bool) if self.causal else np.array(True)
        scores, powers = _pairs(queries, keys, allowed)
        scores -= scores.max(axis=-1, keepdims=True, where=allowed, initial=-np.inf)
        if powers.any():
            scores = shift(scores, powers).clip(_LOWEST_SCORE, 0)
        weights = np.exp(scores, out=np.zeros_like(scores), where=allowed)
        weights /= weights.sum(axis=-1, keepdims=True)
        seen = np.arange(1, self.tokens + 1) if self.causal else np.full(self.tokens, self.tokens)
        mixed = _mixed(weights, 0, values.powers, values.values, context.faults)
        return mixed, Attended(queries, keys, values, scores, weights, seen)

    def backward(self, memory: Attended, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        queries, keys, values, _, weights, _ = memory
        wanted = self._split(gradient)
        pulls, powers = _pairs(wanted, values, weights)
        # Measured from the heaviest key, the pulls keep their digits when attention is all but one-hot.
        pulls -= np.take_along_axis(pulls, weights.argmax(axis=-1, keepdims=True), -1)
        # Merged tokens differ only by rounding, which large queries and keys would make a false gradient of.
        pulls[np.abs(pulls) < _rounding(wanted, values, powers)] = 0.0
        pulls -= np.vecdot(weights, pulls)[..., None]
        at_scores = np.multiply(pulls, weights, out=pulls)
        return (
            in_range(_mixed(at_scores, powers, keys.powers, keys.values, faults).times(self.scale), faults),
            _mixed(at_scores.mT, 0, powers + queries.powers, queries.values, faults),
            _mixed(weights.mT, 0, wanted.powers, wanted.values, faults),
        )

    def remembered(self, width: int) -> int:
        return 3 * width + 2 * self.heads * self.tokens  # the three inputs, the scores and the weights

    def predict(self, average: Average, *inputs: Signal) -> Prediction:
        raise NoTheory

    def module(self, spell: Speller) -> str:
        return f"Attention(heads={spell.number(self.heads)}, causal={self.causal}, scale={spell.number(self.scale)})"
