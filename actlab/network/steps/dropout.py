"""Dropout, and the kind that keeps SELU's mean and variance."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from actlab.network.activation_at_scale import Faults
from actlab.network.steps.base import Context, Op, Speller, in_range
from actlab.network.steps.signals import Average, Prediction, Signal, decimal
from actlab.scaled import Scaled

_SELU_FLOOR = -1.7580993408473766  # SELU's value at minus infinity


@dataclass(frozen=True)
class Dropout(Op):
    name = "dropout"
    carries = True

    address: str  # tells its draws from those of the layer's other dropouts
    width: int
    probability: float

    def forward(self, context: Context, x: Scaled) -> tuple[Scaled, Any]:
        if (kept := context.kept(self)) is None:
            return x, 1.0
        mask = kept / (1 - self.probability)
        return Scaled(x.values * mask, x.exponent), mask

    def backward(self, memory: Any, gradient: Scaled, faults: Faults | None) -> tuple[Scaled, ...]:
        return (Scaled(gradient.values * memory, gradient.exponent),)

    def remembered(self, width: int) -> int:
        return width

    def predict(self, average: Average, x: Signal) -> Prediction:
        kept = 1 - decimal(self.probability)
        noise = x.square * (1 - kept) / kept
        return Signal(x.mean, x.var + noise, x.gap + noise), (1 / kept,)

    def module(self, spell: Speller) -> str:
        return f"nn.Dropout({spell.number(self.probability)})"


class AlphaDropout(Dropout):
    """Dropped entries go to SELU's floor. Then all are scaled and shifted, so that a standard input stays so."""

    name = "alpha_dropout"

    @property
    def _scale(self) -> float:
        return float(((1 - self.probability) * (1 + self.probability * _SELU_FLOOR**2)) ** -0.5)

    def forward(self, context: Context, x: Scaled) -> tuple[Scaled, Any]:
        if (kept := context.kept(self)) is None:
            return x, 1.0
        mask = kept * self._scale
        offset = self._scale * _SELU_FLOOR * np.where(kept, -self.probability, 1 - self.probability)
        return in_range(Scaled(x.values * mask, x.exponent).plus(Scaled(offset)), context.faults), mask

    def predict(self, average: Average, x: Signal) -> Prediction:
        floor, scale = decimal(_SELU_FLOOR), decimal(self._scale * (1 - self.probability))
        dropped, (factor,) = super().predict(average, x.shifted(-floor))
        return dropped._replace(mean=x.mean).times(scale), (factor * scale * scale,)

    def module(self, spell: Speller) -> str:
        return f"nn.AlphaDropout({spell.number(self.probability)})"
