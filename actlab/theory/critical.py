"""The edge of chaos: the gain at which a plain stack's gradients neither shrink nor grow.

There chi = gain^2 E f'(z)^2 is 1, with z at the fixed point q = gain^2 E f(z)^2 + bias_std^2.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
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
    slope2 = float((activation.slope(np.array([-1e-13, 1e-13])) ** 2).mean())
    if not 1e-9 < slope2 < 1e9 or not abs(activation.value(np.zeros(1))[0]) < 1e-15:
        return None
    for q in (1e-6, 1e-4, 1e-2, 1.0):
        with suppress(Unresolved):
            if abs(growth := moments(activation, 0.0, q).square / (q * slope2) - 1) > 1e-9:
                return Critical(slope2**-0.5, 0.0, growth < 0, 1.0)
    return Critical(slope2**-0.5, 0.0, True, 1.0)


def _homogeneous(activation: Activation, bias_std: float) -> Critical | None:
    """Every variance is a fixed point at one gain, and any bias makes it grow without end."""
    slope2 = float((activation.slope(np.array([-1.0, 1.0])) ** 2).mean())
    return Critical(slope2**-0.5, None, True, 1.0) if 0 < slope2 < math.inf and not bias_std else None


def _roots(activation: Activation, bias_std: float) -> Iterator[Critical]:
    def gap(q: float) -> float:
        return _bias_var(activation, q) - bias_std**2

    gaps = [(q, value - bias_std**2) for q, value in _curve(activation) if abs(value - bias_std**2) > 1e-9 * q]
    for (low, before), (high, after) in itertools.pairwise(gaps):
        if before * after < 0:
            with suppress(ArithmeticError):
                yield _at(activation, bisect(gap, low, high))


@np.errstate(all="ignore")
def critical_point(activation: Activation, bias_std: float) -> Critical | None:
    """A stable critical point if there is one, else an unstable one, else None."""
    if not activation.elementwise:
        return None
    if is_homogeneous(activation):
        return _homogeneous(activation, bias_std)
    found = [None if bias_std else _at_zero(activation), *_roots(activation, bias_std)]
    return max(filter(None, found), key=lambda point: point.stable, default=None)
