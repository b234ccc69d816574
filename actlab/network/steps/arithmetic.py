"""What acts on each unit alone: activations, sums, gates and constants."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from actlab.network.activation_at_scale import Evaluation, Faults, activate, pull_back
from actlab.network.activations import Activation
from actlab.network.steps.base import FARTHEST_POWER, Context, Op, Speller, followed, in_range
from actlab.network.steps.signals import Average, NoTheory, Prediction, Signal, decimal
from actlab.scaled import Array, Scaled

_CANCELLED_BITS = 40


@dataclass(frozen=True)
class Activate(Op):
    name = "act"

    activation: Activation
    address: str  # tells its learned parameter from the layer's others
    is_the_stacks: bool  # whether a block calls it as `act`

    def forward(self, context: Context, x: Scaled) -> tuple[Scaled, Evaluation]:
        return activate(context.activation(self), x, context.faults, context.by_rows)

    def backward(self, memory: Evaluation, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        return (pull_back(memory, gradient, faults),)

    def remembered(self, width: int) -> int:
        return 2 * width  # the argument and the value

    def predict(self, average: Average, x: Signal) -> Prediction:
        if not self.activation.elementwise:
            raise NoTheory
        out, slope2 = average(self.activation, x)
        return out, (slope2,)

    def module(self, spell: Speller) -> str:
        return f"{spell.activation(self.activation)}()"


def _log2_size(x: Scaled) -> Array:
    """For each network, the length of its longest row."""
    return (np.log2(np.vecdot(x.values, x.values))[..., None] / 2 + x.row_powers()).max(axis=(-2, -1))


def _note_cancelling(term: Scaled, total: Scaled, faults: Faults | None) -> None:
    """A difference that keeps under four digits can't be followed, as with sigmoid(z) - 0.5 near 0."""
    if faults is not None:
        for seed in np.flatnonzero(_log2_size(total) < _log2_size(term) - _CANCELLED_BITS).tolist():
            faults.setdefault(seed, "underflow")


def _term(spell: Speller, weight: float, x: str) -> str:
    return x if weight == 1 else f"{spell.number(weight)} * {x}"


@dataclass(frozen=True)
class Affine(Op):
    name = "scale"
    carries = keeps_normal = True

    scale: float = 1.0
    offset: float = 0.0

    def forward(self, context: Context, x: Scaled) -> tuple[Scaled, Any]:
        out = x.times(self.scale)
        if self.offset:
            term, out = out, out.plus(Scaled(np.full((1, 1), self.offset)))
            _note_cancelling(term, out, context.faults)
        return in_range(out, context.faults), None

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        return (in_range(gradient.times(self.scale), faults),)

    def predict(self, average: Average, x: Signal) -> Prediction:
        scale = decimal(self.scale)
        return x.times(scale).shifted(decimal(self.offset)), (scale * scale,)

    def expression(self, spell: Speller, *inputs: str) -> str:
        return _term(spell, self.scale, inputs[0]) + (f" + {spell.number(self.offset)}" if self.offset else "")


@dataclass(frozen=True)
class Sum(Op):
    """left * a + right * b."""

    name = "sum"
    carries = keeps_normal = True

    left: float = 1.0
    right: float = 1.0

    def forward(self, context: Context, a: Scaled, b: Scaled) -> tuple[Scaled, Any]:
        term = a.times(self.left)
        out = in_range(term.plus(b.times(self.right)), context.faults)
        if self.left * self.right < 0:
            _note_cancelling(term, out, context.faults)
        return out, None

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        return gradient.times(self.left), gradient.times(self.right)

    def predict(self, average: Average, a: Signal, b: Signal) -> Prediction:
        left, right = decimal(self.left), decimal(self.right)
        return a.times(left).plus(b.times(right)), (left * left, right * right)

    def expression(self, spell: Speller, *inputs: str) -> str:
        return f"{_term(spell, self.left, inputs[0])} + {_term(spell, self.right, inputs[1])}"


def _product(a: Scaled, b: Scaled, faults: Faults | None) -> Scaled:
    plain = a.exponent is None and b.exponent is None
    return followed(Scaled(a.values * b.values, None if plain else a.row_powers() + b.row_powers()), faults)


@dataclass(frozen=True)
class Gate(Op):
    """The product of two signals."""

    name = "gate"

    def forward(self, context: Context, a: Scaled, b: Scaled) -> tuple[Scaled, Any]:
        return _product(a, b, context.faults), (a, b)

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        a, b = memory
        return _product(gradient, b, faults), _product(gradient, a, faults)

    def remembered(self, width: int) -> int:
        return 2 * width

    def predict(self, average: Average, a: Signal, b: Signal) -> Prediction:
        var = a.var * b.square + b.var * a.mean * a.mean
        if var and abs(var.adjusted()) > FARTHEST_POWER:
            raise NoTheory
        gap = a.gap * b.square + b.gap * (a.square - a.gap)
        return Signal(a.mean * b.mean, var, gap), (b.square, a.square)

    def expression(self, spell: Speller, *inputs: str) -> str:
        return " * ".join(inputs)


@dataclass(frozen=True)
class Reciprocal(Op):
    """1 / x, through which a block divides by a signal."""

    name = "reciprocal"

    def forward(self, context: Context, x: Scaled) -> tuple[Scaled, Any]:
        out = followed(Scaled(1 / x.values, None if x.exponent is None else -x.exponent), context.faults)
        return out, out

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        return (_product(_product(gradient, memory, faults), memory, faults).times(-1),)

    def remembered(self, width: int) -> int:
        return width

    def predict(self, average: Average, x: Signal) -> Prediction:
        raise NoTheory

    def expression(self, spell: Speller, *inputs: str) -> str:
        return f"1 / {inputs[0]}"
