"""Arrays of numbers with no limit on their exponent, such as a variance of 1e-1254."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actlab.decimals import UNBOUNDED, Number, fits_a_float

Array = NDArray[Any]

_LOW, _HIGH = 2.0**-600, 2.0**600  # bounds on a row's sum of squares, leaving room for a layer's growth
_FEW = 8  # values for each exponent, up to which ldexp is as quick as a product
_OF_ZERO = -(2**40)  # the exponent of a row of zeros, which any other outweighs

# log10(2) in two parts, the first so short that its product with any exponent is exact.
_LOG2_HEAD = round(math.log10(2) * 2**22) / 2**22
_LOG2_TAIL = float(Context(prec=40).log10(2) - Decimal(_LOG2_HEAD))


def shift(values: Array, exponent: Array) -> Array:
    """values * 2**exponent, exactly; 0 or infinity where float64 ends."""
    with np.errstate(over="ignore", under="ignore"):
        if values.size > _FEW * np.size(exponent) and np.abs(exponent).max() < 1000:
            return values * np.ldexp(1.0, exponent)  # a product is vectorised, and ldexp often isn't
        return np.ldexp(values, np.minimum(np.maximum(exponent, -5000), 5000).astype(np.int32))


@dataclass(slots=True, eq=False)
class Scaled:
    """values * 2**exponent. The exponent broadcasts against the values, and None is 0. NaN is an empty cell.

    A column of a table has an exponent for each cell. A batch, (..., inputs, units), has one for each row.
    """

    values: Array
    exponent: Array | None = None

    @classmethod
    def empty(cls, *shape: int) -> Scaled:
        return cls(np.full(shape, np.nan))

    @classmethod
    def from_log10(cls, logs: Array) -> Scaled:
        power = np.where(np.isfinite(logs) & (np.abs(logs) > 300), logs / math.log10(2), 0).astype(np.int64)
        return cls(10 ** (logs - power * math.log10(2)), power if power.any() else None)

    @classmethod
    def from_numbers(cls, numbers: Sequence[Number | None]) -> Scaled:
        values, tens = np.array([math.nan if each is None else float(each) for each in numbers]), np.zeros(len(numbers))
        for index in np.flatnonzero((np.abs(values) < 1e-306) | (np.abs(values) > 1e307)).tolist():
            number = numbers[index]
            if isinstance(number, Decimal) and not fits_a_float(number):
                tens[index] = number.adjusted()
                values[index] = number.scaleb(-number.adjusted(), UNBOUNDED)
        if not tens.any():
            return cls(values)
        power = np.round(tens / math.log10(2))
        return cls(values * 10 ** (tens - power * _LOG2_HEAD - power * _LOG2_TAIL), power.astype(np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence[Scaled], axis: int = 0) -> Scaled:
        values = np.concatenate([part.values for part in parts], axis)
        if all(part.exponent is None for part in parts):
            return cls(values)
        return cls(values, np.concatenate([part.cell_powers() for part in parts], axis))

    def cell_powers(self) -> Array:
        return np.broadcast_to(0 if self.exponent is None else self.exponent, self.values.shape)

    def row_powers(self) -> Array:
        return np.zeros((*self.values.shape[:-1], 1), np.int64) if self.exponent is None else self.exponent

    def __getitem__(self, index: Any) -> Scaled:
        return Scaled(self.values[index], None if self.exponent is None else self.cell_powers()[index])

    def reshape(self, *shape: int) -> Scaled:
        return Scaled(self.values.reshape(shape), None if self.exponent is None else self.cell_powers().reshape(shape))

    def is_empty(self) -> Array:
        return np.isnan(self.values)

    def floats(self) -> Array:
        """The nearest float64 values."""
        return self.values if self.exponent is None else shift(self.values, self.exponent)

    def log10(self) -> Array:
        """log10 of the magnitude; minus infinity for a true zero."""
        if self.is_empty().all():  # as many columns are, and the logarithm of NaN is slow
            return self.values.copy()
        fraction, power = np.frexp(self.values)
        with np.errstate(divide="ignore"):
            return np.log10(np.abs(fraction) * 2) + (power + self.cell_powers() - 1) * math.log10(2)

    def times(self, factor: float, in_place: bool = False) -> Scaled:
        if factor == 1:
            return self
        exponent = self.exponent
        if factor and not 2.0**-50 < abs(factor) < 2.0**50:
            factor, power = math.frexp(factor)
            exponent = self.row_powers() + power
        return Scaled(np.multiply(self.values, factor, self.values if in_place else None), exponent)

    def plus(self, other: Scaled) -> Scaled:
        if self.exponent is None and other.exponent is None:
            return Scaled(self.values + other.values)
        mine, theirs = self._weights(), other._weights()
        top = np.maximum(mine, theirs)
        return Scaled(shift(self.values, mine - top) + shift(other.values, theirs - top), top)

    def _weights(self) -> Array:
        return np.where(self.values.any(axis=-1, keepdims=True), self.row_powers(), _OF_ZERO)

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
        return Scaled(shift(self.values, -size), self.row_powers() + size) if size.any() else self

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

    def quantiles(self, *shares: float) -> list[Scaled]:
        """Quantiles along the first axis, interpolated as NumPy does. Empty where any value is."""
        if self.exponent is None:
            ranked = Scaled(np.sort(self.values, axis=0))
        else:
            fraction, power = np.frexp(self.values)
            power = np.where(fraction == 0, -(2**30), power + self.exponent)
            order = np.lexsort((fraction, np.sign(fraction) * (power + 2.0**31)), axis=0)
            ranked = Scaled(np.take_along_axis(fraction, order, 0), np.take_along_axis(power, order, 0))
        empty = self.is_empty().any(axis=0)
        found = []
        for share in shares:
            position = share * (len(self.values) - 1)
            low, high = ranked[math.floor(position)], ranked[math.ceil(position)]
            top = np.maximum(low.cell_powers(), high.cell_powers())
            start, end = (shift(each.values, each.cell_powers() - top) for each in (low, high))
            mixed = np.where(empty, np.nan, start + (end - start) * (position % 1))
            found.append(Scaled(mixed, None if self.exponent is None else np.where(mixed == 0, 0, top)))
        return found

    def beyond_float(self) -> Iterator[tuple[int, bytes]]:
        """For each value that float64 can't hold, its flat index and its decimal text to 13 digits."""
        fraction, power = np.frexp(self.values.ravel())
        power = power + self.cell_powers().ravel()
        (where,) = np.nonzero((np.abs(power) > 1020) & (np.abs(fraction) > 0))
        head = power[where] * _LOG2_HEAD
        tens = np.floor(head)
        digits = fraction[where] * 10 ** (head - tens + power[where] * _LOG2_TAIL)
        carry = np.floor(np.log10(np.abs(digits)))
        whole, decimals = np.divmod(np.rint(np.abs(digits) * 10 ** (12 - carry)), 1e12)
        parts = np.array([np.copysign(whole, digits), decimals, tens + carry], np.int64).tolist()
        return zip(where.tolist(), map(b"%d.%012de%+d".__mod__, zip(*parts, strict=True)), strict=True)

    def numbers(self) -> list[Any]:
        """A flat list: floats, Decimals past float64's range, and None for empty cells."""
        values = [None if value != value else value for value in self.floats().ravel().tolist()]
        if self.exponent is not None:
            for index, text in self.beyond_float():
                values[index] = Decimal(text.decode())
        return values

    def number(self, index: int) -> Any:
        return self[[index]].numbers()[0]
