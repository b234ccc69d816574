"""Reducing a tensor where it lies: its exact moments, and a sample for the statistics that need its shape."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from actlab.pytorch.axes import Axes
from actlab.pytorch.containers import has_values
from actlab.scaled import Array, Scaled

_WHOLE = 2**16  # a tensor up to this size is its own sample
_SAMPLE = 2**15
_FEW_RUNS = 128
_SIGNS = 64
_RUN = 4096  # numbers summed in the tensor's own precision, before float64 takes over
_SAFE = {torch.float32: (1e-28, 1e30), torch.float64: (1e-280, 1e280)}  # mean squares held with room to spare
_KEPT = {"leading": 32, "feature": 128, "other": 4}  # how thinning is shared between the axes


class Moments(NamedTuple):
    """The deviation, not the variance, so that whatever the tensor's format holds, a float does."""

    mean: float
    std: float

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.mean) and math.isfinite(self.std)


def as_array(tensor: Any) -> Array:
    return tensor.double().numpy(force=True)


@np.errstate(all="ignore")
def _careful_moments(values: Array) -> Moments:
    peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not 0 < peak < math.inf:
        return Moments(peak, peak)
    centred = values / peak
    mean = float(centred.sum()) / len(values)
    centred -= mean
    return Moments(mean * peak, math.sqrt(float(np.einsum("i,i", centred, centred)) / len(values)) * peak)


def _flat(tensor: Any) -> Any:
    """The numbers in the order of their memory, which needs no copy after a transposition."""
    tensor = tensor.detach()
    tensor = (
        tensor.to_dense()
        if tensor.is_sparse
        else torch.view_as_real(tensor.resolve_conj())
        if tensor.is_complex()
        else tensor
    )
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _run_totals(runs: Any, dtype: Any) -> tuple[Array, Array]:
    """Return each row's sum, and its sum of squares. For few rows NumPy is several times quicker than PyTorch."""
    if runs.is_cpu and runs.dtype is dtype and len(runs) <= _FEW_RUNS:
        values = runs.numpy(force=True)
        return np.einsum("ij->i", values).astype(float), np.vecdot(values, values).astype(float)
    return as_array(runs.sum(dim=1, dtype=dtype)), as_array(torch.linalg.vector_norm(runs, dim=1, dtype=dtype)) ** 2


@np.errstate(all="ignore")
def moments(tensor: Any) -> Moments:
    flat, count = _flat(tensor), tensor.numel() * (1 + tensor.is_complex())
    if count < 2 * _RUN:
        return _careful_moments(as_array(flat))
    whole, dtype = count - count % _RUN, torch.promote_types(flat.dtype, torch.float32)
    sums, squares = _run_totals(flat[:whole].view(-1, _RUN), dtype)
    rest = as_array(flat[whole:]) if whole < count else np.zeros(0)
    mean, square = float(sums.sum() + rest.sum()) / count, float(squares.sum() + rest @ rest) / count
    least, most = _SAFE[dtype]
    if least < square < most and mean * mean < 0.9 * square:
        return Moments(mean, math.sqrt(square - mean * mean))
    return _careful_moments(as_array(flat)) if square or mean or flat.any() else Moments(0.0, 0.0)


def signs(tensor: Any) -> str:
    """Return, as bits, which of some evenly spaced values lie above their mean. Nothing, if they are all the same."""
    if not has_values(tensor) or tensor.is_complex():
        return ""
    values = as_array(thinned(tensor.detach(), _SIGNS, [1.0] * tensor.ndim)).ravel()
    with np.errstate(all="ignore"):
        bits = values > values.mean()
    return "".join(map(str, bits.astype(int))) if values.min() < values.max() else ""


def thinned(tensor: Any, most: int, kept: list[float]) -> Any:
    """Evenly spaced entries along each axis, at most `most` in all. An axis with more `kept` is thinned later."""
    steps, counts = [1] * tensor.ndim, list(tensor.shape)
    while math.prod(counts) > most:
        axis = max(range(tensor.ndim), key=lambda axis: (counts[axis] > 1, counts[axis] / kept[axis]))
        steps[axis] = 2 * steps[axis] + (steps[axis] == 1)  # never a power of two, which would see one phase of a grid
        counts[axis] = math.ceil(tensor.shape[axis] / steps[axis])
    return tensor[
        tuple(
            slice(step // 2 if step < size else size // 2, None, step)
            for step, size in zip(steps, tensor.shape, strict=True)
        )
    ]


@dataclass
class Reading:
    sample: Any
    axes: Axes
    size: int
    exact: Moments | None = None

    @property
    def moments(self) -> Moments:
        if self.exact is None:
            self.exact = moments(self.sample)
        return self.exact

    @property
    def is_whole(self) -> bool:
        return self.sample.numel() == self.size

    def arranged(self, batch: int, values: Any = None) -> Array:
        """The sample, or `values` of its shape, as (inputs, positions, features). `batch` is 0 or 1."""
        array = as_array(self.sample if values is None else values)
        if array.ndim < 2:
            return array.reshape(1, 1, -1) if self.axes.leading[batch] is None else array.reshape(-1, 1, 1)
        inputs = self.axes.leading[batch] or 0
        feature = (
            self.axes.feature
            if self.axes.feature not in (None, inputs)
            else array.ndim - 1 - (inputs == array.ndim - 1)
        )
        assert feature is not None
        array = np.moveaxis(array, (inputs, feature), (0, -1))
        return array.reshape(len(array), -1, array.shape[-1])

    def positions(self, batch: int) -> int:
        return self.arranged(batch).shape[1]

    @np.errstate(all="ignore")
    def signal_share(self, batch: int) -> float:
        """Return the share of the mean square that differs from one input to the next."""
        values = self.arranged(batch)
        values = values / np.abs(values).max()
        return float(values.var(axis=0).mean() / np.square(values).mean())

    def rows(self, batch: int) -> Scaled:
        """The sample as the statistics take it: (1, inputs, units)."""
        array = self.arranged(batch)
        return Scaled(array.reshape(1, len(array), -1)).balanced()


def read(tensor: Any, axes: Axes, batch: int, batch_size: int, exact: bool) -> Reading:
    tensor = tensor.detach()
    if axes.leading[batch] is None and tensor.ndim > 1 and batch_size and not len(tensor) % batch_size:
        tensor = tensor.unflatten(0, (-1, batch_size) if batch else (batch_size, -1))  # it was merged with the tokens
        axes = Axes((0, 1), axes.feature and axes.feature + 1, axes.features)
    if tensor.numel() <= _WHOLE:
        return Reading(tensor.to("cpu", copy=True), axes, tensor.numel())
    kept = [
        _KEPT["leading" if axis == (axes.leading[batch] or 0) else "feature" if axis == axes.feature else "other"]
        for axis in range(tensor.ndim)
    ]
    sample = thinned(tensor, _SAMPLE, [*map(float, kept)]).to("cpu", copy=True)
    return Reading(sample, axes, tensor.numel(), moments(tensor) if exact else None)
