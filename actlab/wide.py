"""Arrays of numbers with no limit on their exponent, such as a variance of 1e-1254."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Number = float | Decimal

UNBOUNDED = Context(prec=20, Emax=MAX_EMAX, Emin=MIN_EMIN)

# log10(2) in two parts, the first so short that its product with any exponent is exact.
_LOG2_HEAD = round(math.log10(2) * 2**22) / 2**22
_LOG2_TAIL = float(Context(prec=40).log10(2) - Decimal(_LOG2_HEAD))


def shift(values: Array, exponent: Array) -> Array:
    """values * 2**exponent, exactly; 0 or infinity where float64 ends."""
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(values, np.minimum(np.maximum(exponent, -5000), 5000).astype(np.int32))


def as_number(value: Decimal) -> Number:
    """A float where one can hold the value, else the Decimal itself."""
    return float(value) if not value or -308 < value.adjusted() < 308 else value


def format_number(value: Number | None, digits: int = 3) -> str:
    """`digits` significant digits at any size: 0.0147, 1.52e-4, 3.10e-1254. An empty cell is '-'."""
    if value is None or value != value:
        return "-"
    if value == 0 or abs(value) == math.inf:
        return f"{float(value):g}"
    mantissa, power = f"{value:.{digits - 1}e}".split("e")
    if -3 < int(power) < digits:
        return f"{value:.{digits - 1 - int(power)}f}"
    return f"{mantissa}e{int(power)}"


def power_of_ten(exponent: float) -> Number:
    return as_number(UNBOUNDED.power(10, Decimal(float(exponent))))


@dataclass(frozen=True, eq=False)
class Wide:
    """mantissa * 2**exponent, elementwise. A NaN mantissa is an empty cell."""

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, values: Array) -> Wide:
        return cls(values, np.broadcast_to(np.int32(0), values.shape))

    @classmethod
    def from_numbers(cls, numbers: Sequence[Number | None]) -> Wide:
        mantissa = np.full(len(numbers), np.nan)
        exponent = np.zeros(len(numbers), np.int32)
        for index, number in enumerate(numbers):
            if isinstance(number, Decimal) and number and not -308 < number.adjusted() < 308:
                exponent[index] = power = round(number.adjusted() * math.log2(10))
                number = UNBOUNDED.multiply(number, UNBOUNDED.power(2, -power))
            if number is not None:
                mantissa[index] = number
        return cls(mantissa, exponent)

    @classmethod
    def concatenate(cls, parts: Sequence[Wide]) -> Wide:
        mantissa = np.concatenate([part.mantissa for part in parts])
        if not any(part.exponent.any() for part in parts):
            return cls.of(mantissa)
        return cls(mantissa, np.concatenate([part.exponent for part in parts]))

    def __getitem__(self, index: Any) -> Wide:
        return Wide(self.mantissa[index], self.exponent[index])

    def reshape(self, *shape: int) -> Wide:
        return Wide(self.mantissa.reshape(shape), self.exponent.reshape(shape))

    def floats(self) -> Array:
        """The nearest float64 values: only for quantities known to fit."""
        return shift(self.mantissa, self.exponent)

    def log10(self) -> Array:
        """log10 of the magnitude; minus infinity for a true zero."""
        fraction, power = np.frexp(self.mantissa)
        with np.errstate(divide="ignore"):
            return np.log10(np.abs(fraction) * 2) + (power + self.exponent - 1) * math.log10(2)

    def quantiles(self, *shares: float) -> list[Wide]:
        """Quantiles along the first axis, interpolated as NumPy does. Empty where any value is."""
        if self.exponent.any():
            fraction, power = np.frexp(self.mantissa)
            power = np.where(fraction == 0, -(2**30), power + self.exponent)
            order = np.lexsort((fraction, np.sign(fraction) * (power + 2.0**31)), axis=0)
            ranked = Wide(np.take_along_axis(fraction, order, 0), np.take_along_axis(power, order, 0))
        else:
            ranked = Wide.of(np.sort(self.mantissa, axis=0))
        empty = np.isnan(self.mantissa).any(axis=0)
        found = []
        for share in shares:
            position = share * (len(self.mantissa) - 1)
            low, high = ranked[math.floor(position)], ranked[math.ceil(position)]
            top = np.maximum(low.exponent, high.exponent)
            start, end = shift(low.mantissa, low.exponent - top), shift(high.mantissa, high.exponent - top)
            mixed = np.where(empty, np.nan, start + (end - start) * (position % 1))
            found.append(Wide(mixed, np.where(mixed == 0, 0, top).astype(np.int32)))
        return found

    def beyond_float(self) -> dict[int, str]:
        """Decimal text to 13 digits, by flat index, for each value that float64 can't hold."""
        if not self.exponent.any():
            return {}
        fraction, power = np.frexp(self.mantissa.ravel())
        power = power + self.exponent.ravel()
        (where,) = np.nonzero((np.abs(power) > 1020) & (np.abs(fraction) > 0))
        head = power[where] * _LOG2_HEAD
        tens = np.floor(head)
        digits = fraction[where] * 10 ** (head - tens + power[where] * _LOG2_TAIL)
        carry = np.floor(np.log10(np.abs(digits)))
        rows = zip(where.tolist(), (digits / 10**carry).tolist(), (tens + carry).tolist(), strict=True)
        return {index: f"{value:.12f}e{int(ten):+d}" for index, value, ten in rows}

    def numbers(self) -> list[Any]:
        """A flat list: floats, Decimals past float64's range, and None for empty cells."""
        values = [None if value != value else value for value in self.floats().ravel().tolist()]
        for index, text in self.beyond_float().items():
            values[index] = Decimal(text)
        return values

    def number(self, index: int) -> Any:
        return self[[index]].numbers()[0]
