"""Where a simulated layer's operations get their weights, biases and masks."""

import operator
from dataclasses import dataclass, field
from typing import Any

from actlab.network.activation_at_scale import Faults, RowMap
from actlab.network.graph import Graph
from actlab.network.steps.base import Context
from actlab.network.steps.dropout import Dropout
from actlab.network.steps.linear import Linear
from actlab.scaled import Array, Scaled
from actlab.simulation.draws import UNIFORM_LIMIT, Draws
from actlab.simulation.weights import Redrawable, WeightSource, weight_scale


def draw_bias(linear: Linear, draws: Draws, layer: int) -> Array | None:
    shape, bias = (1, linear.fan_out), None
    if linear.bias_std or linear.bias_mean:
        bias = draws.at("bias" + linear.address, "normal", layer, shape) * linear.bias_std + linear.bias_mean
    if linear.bias_limit:
        own = draws.at("uniform bias" + linear.address, "uniform", layer, shape) * (linear.bias_limit / UNIFORM_LIMIT)
        bias = own if bias is None else bias + own
    return bias


def survivors(uniform: Array, probability: float) -> Array:
    return uniform >= (2 * probability - 1) * UNIFORM_LIMIT


@dataclass
class Drawn(Context):
    """One stack's way through the layer that `source` is at."""

    source: WeightSource
    faults: Faults = field(default_factory=dict)
    remember: bool = False
    by_rows: RowMap = operator.call

    def parameters(self, linear: Linear) -> tuple[Redrawable, float, Array | None]:
        source = self.source
        bias = draw_bias(linear, source.draws, source.layer) if linear.has_bias else None
        return source.weights(linear), weight_scale(linear), bias

    def kept(self, dropout: Dropout, purpose: str = "dropout", passes: int = 1) -> Array:
        source = self.source
        uniform = source.draws.at(
            purpose + dropout.address, "uniform", source.layer, (passes * source.rows, dropout.width)
        )
        return survivors(uniform.reshape(-1, source.rows, dropout.width), dropout.probability)


@dataclass(frozen=True)
class _Again:
    """The very weights that met `first`, for more batches: (networks x twins, ...)."""

    weights: Redrawable
    first: Array

    def apply(self, inputs: Array, remember: bool) -> tuple[Array, Any]:
        product = self.weights.apply_again(self.first, inputs.reshape(len(self.first), -1, inputs.shape[-1]))
        return product.reshape(*inputs.shape[:-1], -1), None

    def transpose(self, gradient: Array, memory: Any) -> Array:
        raise NotImplementedError("twins have no backward pass")


class Twins(Context):
    """More passes through a layer that has just given `signals`, with the same weights and other masks."""

    def __init__(self, drawn: Drawn, graph: Graph, signals: list[Scaled], count: int) -> None:
        self.drawn, self.count, self.faults = drawn, count, {}
        self.firsts = {op.address: signals[graph.steps[index].inputs[0]].values for index, op in graph.find(Linear)}

    def parameters(self, linear: Linear) -> tuple[_Again, float, Array | None]:
        weights, scale, bias = self.drawn.parameters(linear)
        repeated = None if bias is None else bias.repeat(self.count, axis=0)
        return _Again(weights, self.firsts[linear.address]), scale, repeated

    def kept(self, dropout: Dropout) -> Array:
        return self.drawn.kept(dropout, "twin dropout", self.count)
