"""What every operation has, and what it may ask of whoever runs it."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import numpy as np

from actlab.network.activation_at_scale import Faults, RowMap
from actlab.network.activations import Activation
from actlab.network.steps.signals import Prediction
from actlab.scaled import Array, Scaled

FARTHEST_POWER = 2**20  # gates double a signal's exponent at each layer, so it must end somewhere


class Weights(Protocol):
    """W, up to a constant factor. `apply` also returns what `transpose` needs, if asked to `remember`."""

    def apply(self, inputs: Array, remember: bool) -> tuple[Array, Any]: ...

    def transpose(self, gradient: Array, memory: Any) -> Array: ...


class Context:
    """One layer's parameters and noise, for several networks at once.

    With `faults` to record them in, any scale is followed; without, this is plain float64.
    """

    faults: Faults | None = None
    remember = False  # whether a backward pass will follow
    by_rows: RowMap = operator.call
    fitted_rows: int | None = None  # batch norm takes its statistics from this many first rows, or from all

    def parameters(self, linear: Any) -> tuple[Weights, float, Array | None]:
        """A linear map's W, the factor on its product, and its bias."""
        raise NotImplementedError

    def kept(self, dropout: Any) -> Array | None:
        """Which entries a dropout keeps; None if it is switched off."""
        raise NotImplementedError

    def activation(self, step: Any) -> Activation:
        """An activation with its learned parameter, if it has one."""
        return step.activation


class Speller(Protocol):
    """Names things in emitted PyTorch code."""

    def number(self, value: float) -> str: ...

    def activation(self, activation: Activation) -> str:
        """The name of its module's class."""


class Op:
    """One operation. Batches are (networks, inputs x tokens, units)."""

    name: ClassVar[str]
    carries: ClassVar[bool] = False  # whether a skip may pass through it
    keeps_normal: ClassVar[bool] = False  # whether normal inputs give a normal output

    forward: Callable[..., tuple[Scaled, Any]]  # (context, *inputs): the output, and what `backward` needs
    predict: Callable[..., Prediction]  # (average, *signals), which are independent

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        """The gradient at each input."""
        raise NotImplementedError

    def remembered(self, width: int) -> int:
        """Return how many numbers `forward` keeps of each row for `backward`, apart from any weights."""
        return 0

    def module(self, spell: Speller) -> str | None:
        """Code that makes its PyTorch module, if it is one."""
        return None

    def expression(self, spell: Speller, *inputs: str) -> str:
        """Code for its output, if it is no module."""
        raise NotImplementedError


def in_range(signal: Scaled, faults: Faults | None) -> Scaled:
    return signal if faults is None else signal.balanced()


def followed(signal: Scaled, faults: Faults | None) -> Scaled:
    """A product of signals, in range. A seed that can't be followed is recorded, and set to zero."""
    if faults is None or (signal.exponent is None and signal.in_range()):
        return signal
    signal = signal.balanced()
    powers = np.where(signal.values.any(axis=-1, keepdims=True), signal.row_powers(), 0)
    causes = {
        "undefined": ~np.isfinite(signal.values),
        "overflow": powers > FARTHEST_POWER,
        "underflow": powers < -FARTHEST_POWER,
    }
    values = signal.values
    for kind, cells in causes.items():
        if (lost := cells.any(axis=(-2, -1), keepdims=True)).any():
            values, powers = np.where(lost, 0.0, values), np.where(lost, 0, powers)
            for seed in np.flatnonzero(lost).tolist():
                faults.setdefault(seed, kind)
    return Scaled(values, powers if powers.any() else None)
