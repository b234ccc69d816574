"""The edge of chaos: the gain at which a plain stack's gradients neither shrink nor grow.

There chi = gain^2 E f'(z)^2 is 1, with z at the fixed point q = gain^2 E f(z)^2 + bias_std^2.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from actlab.network.activations import Activation
from actlab.network.properties import is_homogeneous
from actlab.theory.quadrature import Unresolved, moments


@dataclass(frozen=True)
class Critical:
    """`gain` is for lecun_normal. `q_star` is None where every variance is a fixed point.

    `slope` is the variance map's there; `stable` means that nearby variances, on either side, approach it.
    """

    gain: float
    q_star: float | None
    stable: bool
    slope: float


def bisect(function: Callable[[float], float], low: float, high: float, steps: int = 50) -> float:
    """A root between two ends at which `function` has opposite signs."""
    below = function(low) < 0
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (middle, high) if (function(middle) < 0) == below else (low, middle)
    return (low + high) / 2


def _bias_var(activation: Activation, q: float) -> float:
    """The bias variance that makes q a critical fixed point."""
    try:
        found = moments(activation, 0.0, q)
        return q - found.square / found.slope2
    except (Unresolved, ZeroDivisionError):
        return math.nan


@lru_cache(maxsize=64)
def _curve(activation: Activation) -> tuple[tuple[float, float], ...]:
    return tuple((q, _bias_var(activation, q)) for q in np.geomspace(1e-7, 1e7, 141).tolist())


def _at(activation: Activation, q: float) -> Critical:
    gain2 = 1 / moments(activation, 0.0, q).slope2
    above, below = (moments(activation, 0.0, q * (1 + step)).square for step in (1e-4, -1e-4))
    slope = gain2 * (above - below) / (2e-4 * q)
    return Critical(math.sqrt(gain2), q, abs(slope) < 1 - 1e-6, slope)


def _at_zero(activation: Activation) -> Critical | None:
    """Without biases, 0 is a fixed point if f(0) = 0. It is stable if small variances shrink towards it."""
    tiny = moments(activation, 0.0, 1e-24)
    if not 1e-9 < tiny.slope2 < 1e9 or tiny.square > 1e-20 * tiny.slope2:
        return None
    growth = (moments(activation, 0.0, q).square / (q * tiny.slope2) - 1 for q in (1e-6, 1e-4, 1e-2, 1.0))
    return Critical(tiny.slope2**-0.5, 0.0, next((each < 0 for each in growth if abs(each) > 1e-9), True), 1.0)


def critical_point(activation: Activation, bias_std: float) -> Critical | None:
    """A stable critical point if there is one, else an unstable one, else None."""
    if not activation.elementwise:
        return None
    with np.errstate(all="ignore"):
        if is_homogeneous(activation):  # any bias makes the variance grow without end
            slope2 = moments(activation, 0.0, 1.0).slope2
            return Critical(slope2**-0.5, None, True, 1.0) if slope2 and not bias_std else None
        found: list[Critical | None] = []
        try:
            found += [] if bias_std else [_at_zero(activation)]
        except Unresolved:  # cancellation hides f near 0, but its slope there is still known
            origin = np.zeros(1)
            if activation.value(origin)[0] == 0 and (slope := abs(float(activation.slope(origin)[0]))):
                found.append(Critical(1 / slope, 0.0, moments(activation, 0.0, 1e-2).square < 1e-2 * slope**2, 1.0))
        gaps = [(q, value - bias_std**2) for q, value in _curve(activation) if abs(value - bias_std**2) > 1e-9 * q]
        for (low, before), (high, after) in itertools.pairwise(gaps):
            if before * after < 0:
                root = bisect(lambda q: _bias_var(activation, q) - bias_std**2, low, high)
                found += [_at(activation, root)] if math.isfinite(_bias_var(activation, root)) else []
    return max(filter(None, found), key=lambda point: point.stable, default=None)
