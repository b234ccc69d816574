"""Single numbers of any size, as the standard library's Decimal, and their text."""

import math
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal

Number = float | Decimal

UNBOUNDED = Context(prec=20, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])


def fits_a_float(value: Decimal) -> bool:
    return not value or -308 < value.adjusted() < 308


def as_number(value: Decimal) -> Number:
    """A float where one can hold the value, else the Decimal itself."""
    return float(value) if fits_a_float(value) else value


def power_of_ten(exponent: float) -> Number:
    return as_number(UNBOUNDED.power(10, Decimal(float(exponent))))


def format_number(value: Number | None, digits: int = 3) -> str:
    """`digits` significant digits at any size: 1,020, 0.0147, 1.52e-4, 3.10e-1254. An empty cell is '-'."""
    if value is None or value != value:
        return "-"
    if value == 0 or abs(value) == math.inf:
        return f"{float(value):g}"
    mantissa, power = f"{value:.{digits - 1}e}".split("e")
    if -4 < int(power) < digits:
        return f"{value:.{digits - 1 - int(power)}f}"
    if 0 < int(power) < 6:
        return f"{float(f'{mantissa}e{power}'):,.0f}"
    return f"{mantissa}e{int(power)}"


def format_log(log10: float, digits: int = 3) -> str:
    """The text of the number that has this logarithm."""
    return format_number(power_of_ten(log10), digits)


def format_share(log10: float) -> str:
    """A percentage, or for a share too small to read as one, a plain number."""
    return f"{100 * 10 ** min(log10, 0):.{3 if log10 > -1 else 2}g}%" if log10 > -4 else format_log(log10, 2)
