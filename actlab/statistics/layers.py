"""The statistics of a layer, for arrays (..., batch, units), and the sheet that collects them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from actlab.network.activations import Activation
from actlab.network.properties import is_saturated
from actlab.records.columns import MEASURED
from actlab.scaled import Array, Scaled

Statistics = dict[str, tuple[Array, Array | None]]  # by name: values, and their power of two

MIN_BATCH_FOR_DEAD = 100
RANK_INPUTS = 64  # the rank is taken over this many inputs at most
_ROUNDING = 1e-26  # a variance under this share of the mean square is rounding error
INPUT = -1  # the layer before the first
GATHERED = 2**16  # numbers gathered from small layers before they are measured together


def _moments(values: Array, squares: Array | None = None) -> tuple[Array, Array]:
    """Mean and population variance. `squares` is each row's sum of squares, if it is known."""
    flat = values.reshape(*values.shape[:-2], -1)
    mean = flat.sum(axis=-1) / flat.shape[-1]
    total = np.vecdot(flat, flat) if squares is None else squares.sum(axis=-1)
    variance = total / flat.shape[-1] - mean * mean
    if (cancelled := variance < 1e-2 * mean * mean).any():
        centred = flat[cancelled] - mean[cancelled][:, None]
        variance[cancelled] = np.vecdot(centred, centred) / flat.shape[-1]
    return mean, variance


def _power(scaled: Scaled, degree: int) -> Array | None:
    return None if scaled.exponent is None else degree * scaled.exponent[..., 0, 0]


def mean_cosine(values: Array, squares: Array) -> Array:
    """The average over pairs of rows, leaving out rows of zeros, which have no direction."""
    count = (squares > 0).sum(axis=-1)
    directions = (np.where(squares > 0, 1 / np.sqrt(squares), 0.0)[..., None, :] @ values)[..., 0, :]
    cosine = (np.vecdot(directions, directions) - count) / (count * (count - 1))
    return np.where(count > 1, np.clip(cosine, -1, 1), np.nan)


def flatness(flat: Array) -> Statistics:
    """`saturated` and `dead`, from whether each entry is saturated."""
    batch, units = flat.shape[-2:]
    packed = np.packbits(flat.reshape(*flat.shape[:-2], -1), axis=-1)
    found: Statistics = {"saturated": (np.bitwise_count(packed).sum(axis=-1) / (batch * units), None)}
    if batch >= MIN_BATCH_FOR_DEAD:
        found["dead"] = flat.all(axis=-2).mean(axis=-1), None
    return found


def _centred(values: Array) -> tuple[Array, Array]:
    """Each unit's mean over the batch, and what is left without it."""
    batch = values.shape[-2]
    unit_means = np.ones((1, batch)) @ values / batch
    return unit_means, values - unit_means


def _sum_of_products(a: Array, b: Array) -> Array:
    return np.vecdot(a.reshape(*a.shape[:-2], -1), b.reshape(*b.shape[:-2], -1))


def _effective_rank(centred: Array) -> Array:
    """(trace G)^2 / trace(G^2), for the Gram matrix G of the centred inputs."""
    if centred.shape[-2] > RANK_INPUTS:
        centred = _centred(centred[..., :RANK_INPUTS, :])[1]
    if centred.shape[-2] > centred.shape[-1]:  # the smaller Gram matrix has the same traces
        centred = centred.mT
    gram = centred @ centred.mT
    gram /= gram.trace(axis1=-2, axis2=-1)[..., None, None]
    return 1 / _sum_of_products(gram, gram)


def _directions(centred: Array) -> Array:
    return np.nan_to_num(centred / np.sqrt(_sum_of_products(centred, centred))[..., None, None])


def _repeated_share(centred: Array, twins: Scaled) -> Array:
    """The share of the variance across inputs that other noise leaves alone: the mean correlation of two passes."""
    passes = 1 + twins.values.shape[-3]
    own, others = _directions(centred), _directions(_centred(twins.aligned().values)[1])
    total = own + others.sum(axis=-3)
    alone = _sum_of_products(own, own) + _sum_of_products(others, others).sum(axis=-1)
    return np.clip((_sum_of_products(total, total) - alone) / (passes * (passes - 1)), 0, 1)


def output_statistics(
    h: Scaled, twins: Scaled | None = None, is_constant: Callable | None = None, rounding: float = _ROUNDING
) -> Statistics:
    """What is measured of a layer's output. `twins`, (..., passes, batch, units), is it under other dropout masks.

    A variance lost in rounding is an empty cell, unless `is_constant` says of it that it is truly 0.
    """
    batch, units = h.values.shape[-2:]
    h, found = h.aligned(), {}
    if batch == 1:
        mean, variance = _moments(h.values)
    else:
        unit_means, centred = _centred(h.values)
        within = _sum_of_products(centred, centred) / (batch * units)
        mean, between = _moments(unit_means)
        variance = between + within
        lost = within < rounding * (variance + mean * mean)
        varying = np.where(lost, np.nan, within * batch / (batch - 1))
        found["signal_var"] = varying, _power(h, 2)
        if twins is not None:
            share = _repeated_share(centred, twins)
            found["signal_var"] = np.where(share > 0, varying * share, np.nan), _power(h, 2)
            found["noise_var"] = varying * (1 - share), _power(h, 2)
        found["rank"] = np.where(lost, np.nan, _effective_rank(centred)), None
    if batch * units > 1 and (lost := variance < rounding * mean * mean).any():
        variance[lost] = np.where(is_constant(lost), 0.0, np.nan) if is_constant else np.nan
    return found | {"mean": (mean, _power(h, 1)), "var": (variance, _power(h, 2))}


def argument_statistics(z: Scaled) -> Statistics:
    """What is measured of an activation's input."""
    batch, units = z.values.shape[-2:]
    squares, found = np.vecdot(z.values, z.values), {}
    if batch > 1:
        found["corr"] = mean_cosine(z.values, squares), None
    z = z.aligned()
    mean, variance = _moments(z.values, squares if z.exponent is None else None)
    if batch * units > 1:
        variance[variance < _ROUNDING * mean * mean] = np.nan
    return found | {"pre_var": (variance, _power(z, 2))}


def forward_statistics(
    activation: Activation, h: Scaled, z: Scaled, argument: Scaled, twins: Scaled | None = None
) -> Statistics:
    x = argument.values
    outputs = output_statistics(h, twins, lambda which: ~activation.slope(x[which]).any(axis=(-2, -1)))
    return outputs | argument_statistics(z) | flatness(is_saturated(activation, x))


def size_statistics(x: Scaled) -> Statistics:
    """The mean and variance alone. A variance lost in rounding is an empty cell."""
    x = x.aligned()
    mean, variance = _moments(x.values)
    variance[variance < _ROUNDING * mean * mean] = np.nan
    return {"mean": (mean, _power(x, 1)), "var": (variance, _power(x, 2))}


def gradient_statistics(gradient: Scaled) -> Statistics:
    gradient = gradient.aligned()
    return {"grad_var": (_moments(gradient.values)[1], _power(gradient, 2))}


def _gather(parts: Sequence[Scaled]) -> Scaled:
    values = parts[0].values[None] if len(parts) == 1 else np.array([part.values for part in parts])
    if all(part.exponent is None for part in parts):
        return Scaled(values)
    return Scaled(values, np.array([part.row_powers() for part in parts]))


class Sheet:
    """Each statistic for each seed, of the input and then of each layer.

    Small layers wait, and are measured many at a time. With `background`, that is done while the run goes on.
    """

    def __init__(self, seeds: int, depth: int, background: Executor | None = None) -> None:
        self._background = background
        self._pending: Future[None] | None = None
        self._values = {name: np.full((seeds, 1 + depth), np.nan) for name in MEASURED}
        self._exponents: dict[str, Array] = {}
        self._layers: list[int] = []
        self._waiting: list[tuple[Scaled, ...]] = []
        self._measure: Callable[..., Statistics] = gradient_statistics
        self._room = 0  # for layers to wait in

    def add(self, layer: int, measure: Callable[..., Statistics], *arrays: Scaled) -> None:
        """Have `measure(*arrays)` entered for this layer, now or later."""
        first = arrays[0].values
        if self._waiting and (measure is not self._measure or first.shape != self._waiting[0][0].values.shape):
            self._flush()
        if not self._waiting:
            self._measure, self._room = measure, GATHERED // max(each.values.size for each in arrays)
        self._layers.append(1 + layer)
        self._waiting.append(arrays)
        if len(self._layers) >= self._room:
            self._flush()

    def put(self, layer: int, name: str, values: Array) -> None:
        """Enter a statistic that needs no exponent."""
        self._values[name][:, 1 + layer] = values

    def _enter(self, measure: Callable[..., Statistics], layers: list[int], arrays: list[tuple[Scaled, ...]]) -> None:
        for name, (values, power) in measure(*map(_gather, zip(*arrays, strict=True))).items():
            self._values[name][:, layers] = values.T
            if power is not None:
                if name not in self._exponents:
                    self._exponents[name] = np.zeros(self._values[name].shape, np.int32)
                self._exponents[name][:, layers] = np.where(np.abs(values) > 0, power, 0).T

    def _flush(self) -> None:
        self._catch_up()
        if self._waiting and self._background:
            self._pending = self._background.submit(self._enter, self._measure, self._layers, self._waiting)
        elif self._waiting:
            self._enter(self._measure, self._layers, self._waiting)
        self._layers, self._waiting = [], []

    def _catch_up(self) -> None:
        if self._pending:
            self._pending.result()

    def columns(self) -> dict[str, Scaled]:
        self._flush()
        self._catch_up()
        return {name: Scaled(values, self._exponents.get(name)) for name, values in self._values.items()}

    def blank(self, seeds: Any, names: Iterable[str], places: slice = slice(None)) -> None:
        """Empty these statistics of some seeds. The input has place 0."""
        columns = self.columns()
        for name in names:
            columns[name].values[seeds, places] = np.nan
