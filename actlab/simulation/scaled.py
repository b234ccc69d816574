"""Batches whose rows each carry a power-of-two exponent, once their true scale nears float64's limits."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from actlab.wide import Array, shift

_LOW, _HIGH = 2.0**-600, 2.0**600  # bounds on a row's sum of squares, leaving room for a layer's growth
_OF_ZERO = -(2**40)  # the exponent of a row of zeros, which any other outweighs


class Scaled(NamedTuple):
    """values * 2**exponent: (..., batch, units) and (..., batch, 1). An exponent of None is 0."""

    values: Array
    exponent: Array | None = None

    def powers(self) -> Array:
        return np.zeros((*self.values.shape[:-1], 1), np.int64) if self.exponent is None else self.exponent

    def true(self) -> Array:
        """The true values, as far as float64 holds them."""
        return self.values if self.exponent is None else shift(self.values, self.exponent)

    def times(self, factor: float, in_place: bool = False) -> Scaled:
        if factor == 1:
            return self
        exponent = self.exponent
        if factor and not 2.0**-50 < abs(factor) < 2.0**50:
            factor, power = math.frexp(factor)
            exponent = self.powers() + power
        return Scaled(np.multiply(self.values, factor, out=self.values if in_place else None), exponent)

    def plus(self, other: Scaled) -> Scaled:
        if self.exponent is None and other.exponent is None:
            return Scaled(self.values + other.values)
        mine, theirs = self._weights(), other._weights()
        top = np.maximum(mine, theirs)
        return Scaled(shift(self.values, mine - top) + shift(other.values, theirs - top), top)

    def _weights(self) -> Array:
        return np.where(self.values.any(axis=-1, keepdims=True), self.powers(), _OF_ZERO)

    def in_range(self) -> bool:
        """Whether every row is finite, not zero, and safe to square."""
        squares = np.vecdot(self.values, self.values)
        if squares.size <= 32:  # Python is quicker than NumPy here; a NaN shows in the sum
            listed = squares.ravel().tolist()
            return sum(listed) < _HIGH and min(listed) > _LOW
        return bool(squares.min() > _LOW and squares.max() < _HIGH)

    def balanced(self) -> Scaled:
        """The same numbers, with the size of each row that is out of range moved into its exponent."""
        if self.in_range():
            return self
        squares = np.vecdot(self.values, self.values)[..., None]
        _, size = np.frexp(np.abs(self.values).max(axis=-1, keepdims=True))
        size = np.where((squares > _LOW) & (squares < _HIGH), 0, size)
        return Scaled(shift(self.values, -size), self.powers() + size) if size.any() else self

    def aligned(self) -> Scaled:
        """The same numbers with one exponent, (..., 1, 1), for the whole batch: its largest row's."""
        if self.exponent is None:
            return self
        top = self.exponent.max(axis=-2, keepdims=True)
        if (self.exponent == top).all():
            return Scaled(self.values, np.where(top < _OF_ZERO // 2, 0, top))
        top = self._weights().max(axis=-2, keepdims=True)
        top = np.where(top < _OF_ZERO // 2, 0, top)
        return Scaled(shift(self.values, self.exponent - top), top)
