"""Layer, batch and RMS normalisation, forward and backward, with no learned scale or shift."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actlab.network.activation_at_scale import Faults
from actlab.network.steps.base import Context, Op, Speller, in_range
from actlab.network.steps.signals import ZERO, Average, NoTheory, Prediction, Signal, decimal
from actlab.scaled import Array, Scaled, shift

NORM_EPSILON = 1e-5
_UNITS, _ROWS = -1, -2


class Kind(NamedTuple):
    axis: int  # that it averages over
    centres: bool
    module: str


NORMS = {
    "layer": Kind(_UNITS, True, "nn.LayerNorm({}, eps={}, elementwise_affine=False)"),
    "rms": Kind(_UNITS, False, "nn.RMSNorm({}, eps={}, elementwise_affine=False)"),
    "batch": Kind(_ROWS, True, "BatchNorm({}, eps={}, affine=False)"),
}


class Normalized(NamedTuple):
    """The output, and the factor 1 / sqrt(var + epsilon) with its exponent."""

    output: Scaled
    factor: Array
    factor_exponent: Array | None


def _mean_product(a: Array, b: Array, axis: int) -> Array:
    if axis == _UNITS:
        return np.vecdot(a, b)[..., None] / a.shape[-1]
    return np.einsum("...bn,...bn->...n", a, b)[..., None, :] / a.shape[-2]


def _per_row(values: Array, exponent: Array | None) -> Scaled:
    return Scaled(values, None if exponent is None else np.broadcast_to(exponent, (*values.shape[:-1], 1)))


def _normalize(norm: str, z: Scaled, fitted_rows: int | None = None) -> Normalized:
    """Batch norm takes its statistics from the first `fitted_rows` inputs, or from all."""
    axis, centres, _ = NORMS[norm]
    z = z.aligned() if axis == _ROWS else z
    values, exponent = z.values, z.exponent
    fitted = np.s_[..., : fitted_rows if axis == _ROWS else None, :]
    if centres:
        values = values - values[fitted].mean(axis=axis, keepdims=True)
    variance = _mean_product(values[fitted], values[fitted], axis)
    if exponent is None:
        factor = 1 / np.sqrt(variance + NORM_EPSILON)
        return Normalized(Scaled(values * factor), factor, None)
    up, down = np.maximum(exponent, 0), np.minimum(exponent, 0)
    total = shift(variance, 2 * down) + shift(np.array(NORM_EPSILON), -2 * up)
    factor = 1 / np.sqrt(np.maximum(total, 1e-300))
    return Normalized(_per_row(values * factor, down), factor, -up)


def _normalize_backward(norm: str, forward: Normalized, gradient: Scaled) -> Scaled:
    axis, centres, _ = NORMS[norm]
    gradient = gradient.aligned() if axis == _ROWS else gradient
    values, exponent = gradient.values, gradient.exponent
    output = forward.output.floats()
    result = values - output * _mean_product(values, output, axis)
    if centres:
        result -= values.mean(axis=axis, keepdims=True)
    result *= forward.factor
    if forward.factor_exponent is not None:
        exponent = forward.factor_exponent + (0 if exponent is None else exponent)
    return _per_row(result, exponent)


@dataclass(frozen=True)
class Norm(Op):
    name = "norm"
    carries = keeps_normal = True

    kind: str
    width: int

    @property
    def uses_batch(self) -> bool:
        return NORMS[self.kind].axis == _ROWS

    def forward(self, context: Context, x: Scaled) -> tuple[Scaled, Any]:
        normalized = _normalize(self.kind, x, context.fitted_rows)
        return normalized.output, normalized

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        return (in_range(_normalize_backward(self.kind, memory, gradient), faults),)

    def remembered(self, width: int) -> int:
        return width

    def predict(self, average: Average, x: Signal) -> Prediction:
        if self.uses_batch:
            raise NoTheory
        x = x._replace(mean=ZERO) if NORMS[self.kind].centres else x
        total = x.square + decimal(NORM_EPSILON)
        return x.times(1 / total.sqrt()), (1 / total,)

    def module(self, spell: Speller) -> str:
        return NORMS[self.kind].module.format(spell.number(self.width), NORM_EPSILON)
