"""What a function is like, computed from the function itself."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from actlab.network.activations import Activation
from actlab.network.properties import crossings, saturation, survey_grid
from actlab.theory.quadrature import Unresolved, moments

Interval = list[float | None]  # None is an infinite end


def _rounded(value: float) -> float:
    return float(f"{value:.9g}") + 0.0


def value_range(activation: Activation) -> Interval:
    """The least and greatest values, or their limits."""
    turns = crossings(lambda x: activation.slope(x) > 0)
    x = np.concatenate([survey_grid(), turns, *(np.nextafter(activation.kinks, side) for side in (-np.inf, np.inf))])
    values = activation.value(x)
    inner = values[(np.abs(x) <= 1e20) & ((np.abs(x) >= 1e-7) | (x == 0))]
    ends: Interval = []
    for sign in (-1, 1):
        extreme, nearer = (np.fmax.reduce(sign * each, initial=-np.inf) for each in (values, inner))
        bounded = abs(extreme) < 1e12 and extreme - nearer < 1e-2 * max(1, abs(nearer))
        ends.append(_rounded(round(sign * extreme, 12)) if bounded else None)
    return ends


def _series(activation: Activation, low: float, high: float, terms: int) -> list[float] | None:
    """Taylor coefficients from an interpolant, on an interval that shrinks until it fits to rounding."""
    for _ in range(12):
        fit = Chebyshev.interpolate(activation.value, 16 if low and high else 11, domain=[low, high])
        size = np.abs(fit.coef).max()
        if np.abs(fit.coef[-2:]).max() <= 1e-14 * size:
            coefficients = np.append(fit.convert(kind=Polynomial).coef, np.zeros(terms))[:terms]
            noise = 1e-9 * size / max(-low, high) ** np.arange(terms)
            return [float(f"{each:.6g}") for each in np.where(np.abs(coefficients) > noise, coefficients, 0.0)]
        low, high = low / 2, high / 2
    return None


def taylor(activation: Activation) -> dict[str, list[float] | None]:
    """Coefficients of 1, x, x^2, ... at 0: for `both` sides, or for `left` and `right` at a kink."""
    reach = min([0.5, *(abs(kink) / 2 for kink in activation.kinks if kink)])
    if both := _series(activation, -reach, reach, 6):
        return {"both": both}
    return {"left": _series(activation, -reach, 0, 4), "right": _series(activation, 0, reach, 4)}


def flat_intervals(activation: Activation) -> list[Interval]:
    flat = saturation(activation)
    ends = [None, *map(_rounded, flat.edges), None]
    pairs = [[low, high] for low, high in itertools.pairwise(ends)][not flat.starts_flat :: 2]
    wide = [pair for pair in pairs if pair[0] is None or pair[0] != pair[1]]
    return sorted(wide, key=lambda pair: min((abs(end) for end in pair if end is not None), default=0))[:6]


def portrait(activation: Activation) -> dict[str, Any]:
    """The mean and the gains are for a standard normal input. None is what doesn't apply."""
    found: dict[str, Any] = dict.fromkeys(("taylor", "saturates", "mean", "gain_rms", "gain_std"))
    if not activation.elementwise:
        return {"range": [0.0, 1.0], "zero_centred": False, **found}
    found |= {"range": value_range(activation), "zero_centred": None, "taylor": taylor(activation)}
    found["saturates"] = sorted(flat_intervals(activation), key=lambda pair: -math.inf if pair[0] is None else pair[0])
    try:
        average = moments(activation, 0.0, 1.0)
    except Unresolved:
        return found
    return found | {
        "mean": round(average.mean, 10) + 0.0,
        "zero_centred": abs(average.mean) <= 0.01 * math.sqrt(average.square),
        "gain_rms": _rounded(average.square**-0.5) if average.square else None,
        "gain_std": _rounded(average.var**-0.5) if average.var else None,
    }
