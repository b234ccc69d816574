"""Gaussian averages of an activation, by Gauss-Legendre panels that are split at its kinks.

A rule's nodes lie in the activation's own argument, and serve every Gaussian within a factor of two of
one width. So the activation is evaluated once for each octave, and a layer costs one exp and one product.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from actlab.network.activations import Activation
from actlab.scaled import Array

_TOLERANCE = 1e-9
_MAX_PANELS = 600
_MAX_FEATURES = 150
_LANDMARKS = np.array([0.0, *(sign * 2.0**power for power in range(1, 7) for sign in (-1, 1))])


class Unresolved(ArithmeticError):
    """The average doesn't exist, or float64 and these rules can't find it."""


class Moments(NamedTuple):
    mean: float
    var: float
    slope2: float  # E f'(z)^2

    @property
    def square(self) -> float:
        return self.var + self.mean * self.mean


@cache
def _legendre(order: int) -> tuple[Array, Array]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


def _nodes(low: Array, high: Array, order: int) -> tuple[Array, Array]:
    unit, weights = _legendre(order)
    length = (high - low)[..., None]
    return low[..., None] + length * unit, length * weights


def _panels(breaks: Array, order: int) -> tuple[Array, Array]:
    nodes, weights = _nodes(breaks[..., :-1], breaks[..., 1:], order)
    return nodes.reshape(*breaks.shape[:-1], -1), weights.reshape(*breaks.shape[:-1], -1)


def _distinct(*points: Array) -> Array:
    return np.array(sorted(set(np.concatenate(points).tolist())))


def _octave(std: float) -> float:
    return math.ldexp(1.0, math.frexp(std)[1])


@dataclass(frozen=True)
class _Rule:
    """For Gaussians near (centre, unit). Nodes, and the breaks that f needed, are in units from the centre."""

    nodes: Array
    table: Array  # weights times 1, f - level, (f - level)^2 and f'^2
    level: float
    features: Array
    reach: int

    @cached_property
    def squares(self) -> Array:
        return self.nodes * self.nodes


@lru_cache(maxsize=1024)
def _rule(activation: Activation, centre: float, unit: float, reach: int = 9) -> _Rule:
    level = float(activation.value(np.array([centre]))[0])
    level = level if math.isfinite(level) else 0.0

    def integrands(nodes: Array, weights: Array) -> Array:
        z = centre + unit * nodes
        slope, rise = activation.slope(z), activation.value(z) - level
        if np.abs(rise).max() < 1e-6 * abs(level):  # the rise is mostly rounding, and f is a line here
            rise = slope * (unit * nodes)
        return np.array([weights, weights * rise, weights * rise * rise, weights * slope * slope])

    def sums(low: Array, high: Array) -> Array:
        nodes, weights = _nodes(low, high, 8)
        return integrands(nodes, weights * np.exp(-0.5 * np.maximum(np.abs(nodes) - 0.25, 0) ** 2)).sum(axis=-1)[2:]

    lattice = np.arange(-reach, reach + 1.0)
    marks = (np.array([*activation.kinks, *(_LANDMARKS if unit > 4 else ())]) - centre) / unit
    features = [marks[np.abs(marks) < reach]]
    breaks = _distinct(lattice, *features)
    low, high, total = breaks[:-1], breaks[1:], None
    for _ in range(60):
        middle = (low + high) / 2
        whole, left, right = np.split(
            sums(np.concatenate([low, low, middle]), np.concatenate([high, middle, high])), 3, 1
        )
        if not np.isfinite(whole).all() or sum(map(len, features)) > _MAX_PANELS:
            raise Unresolved
        if total is None:
            total = whole.sum(axis=1, keepdims=True)
            if (whole[:, [0, -1]] > _TOLERANCE * total).any():  # the tails matter: exp, or a distant kink
                if reach > 30:
                    raise Unresolved
                return _rule(activation, centre, unit, 2 * reach)
        rough = (np.abs(whole - left - right) > _TOLERANCE * np.maximum(total, left + right)).any(axis=0)
        if not rough.any():
            break
        features.append(middle[rough])
        low, high = np.concatenate([low[rough], middle[rough]]), np.concatenate([middle[rough], high[rough]])
    else:
        raise Unresolved
    nodes, weights = _panels(_distinct(lattice, *features), 8)
    return _Rule(nodes, integrands(nodes, weights), level, _distinct(*features), reach)


def _place(mean: float, std: float) -> tuple[float, float]:
    if not 1e-150 < std < 1e150:
        raise Unresolved
    unit = _octave(std)
    return round(2 * mean / unit) / 2 * unit, unit


@lru_cache(maxsize=64)
def moments(activation: Activation, mean: float, q: float) -> Moments:
    """The mean and variance of f(z), and the mean of f'(z)^2, for z ~ N(mean, q)."""
    if q == 0:
        point = np.array([mean])
        return Moments(float(activation.value(point)[0]), 0.0, float(activation.slope(point)[0] ** 2))
    centre, unit = _place(mean, math.sqrt(q))
    rule = _rule(activation, centre, unit)
    squares = rule.squares if mean == centre else (rule.nodes + (centre - mean) / unit) ** 2
    mass, first, second, slope2 = rule.table.dot(np.exp(squares * (-0.5 * unit * unit / q))).tolist()
    rise, square = first / mass, second / mass
    average = rule.level + rise
    return Moments(
        average if average * average > 1e-22 * square else 0.0, max(square - rise * rise, 0.0), slope2 / mass
    )


@lru_cache(maxsize=64)
def _pair_rule(activation: Activation, centre: float, unit: float, common: float, apart: float) -> tuple[Array, Array]:
    """For z = m +- t, with m and t independent and about `common` and `apart` wide.

    Gives the terms of the Gaussian's exponent at each node, and weights times (f(m + t) - f(m - t))^2.
    """
    rule = _rule(activation, centre, unit)
    if len(rule.features) > _MAX_FEATURES:
        raise Unresolved
    features, reach = rule.features * unit, rule.reach - 2
    kinks = np.array(activation.kinks)
    turns = np.abs(np.concatenate([features, (kinks[:, None] - kinks).ravel() / 2]))
    t, t_weights = _panels(_distinct(np.arange(reach + 1.0) * apart, turns[turns < reach * apart]), 6)
    lattice = np.arange(-reach, reach + 1.0) * common
    moving = np.clip(np.hstack([features + t[:, None], features - t[:, None]]), lattice[0], lattice[-1])
    m, m_weights = _panels(np.sort(np.hstack([np.tile(lattice, (len(t), 1)), moving])), 6)
    t = np.broadcast_to(t[:, None], m.shape)
    used = (m_weights > 0) & ((m / common) ** 2 + (t / apart) ** 2 < reach**2)
    m, t, weights = m[used], t[used], (m_weights * t_weights[:, None])[used] / (common * apart)
    gap = activation.value(centre + m + t) - activation.value(centre + m - t)
    return np.array([m * m, m, t * t]), weights * gap * gap


@lru_cache(maxsize=64)
def separation(activation: Activation, mean: float, q: float, d: float) -> float:
    """E (f(z1) - f(z2))^2 / 2, for z1 and z2 each N(mean, q) with E (z1 - z2)^2 / 2 = d.

    Following this gap, and not the correlation, keeps its digits as inputs merge.
    """
    single = moments(activation, mean, q)
    if abs(d - q) <= 1e-9 * q:
        return single.var
    if d == 0 or 0 < d * single.slope2 < 1e-12 * single.square:
        return d * single.slope2
    centre, unit = _place(mean, math.sqrt(q))
    common, apart = max(q - d / 2, 1e-9 * q), d / 2
    if common < q / 16 and mean != centre:
        raise Unresolved
    terms, weights = _pair_rule(activation, centre, unit, _octave(math.sqrt(common)), _octave(math.sqrt(apart)))
    offset = mean - centre
    density = np.exp(np.array([-0.5 / common, offset / common, -0.5 / apart]) @ terms)
    scale = _octave(math.sqrt(common)) / math.sqrt(common) * _octave(math.sqrt(apart)) / math.sqrt(apart)
    return float(weights @ density) * math.exp(-0.5 * offset * offset / common) * scale / (2 * math.pi)
