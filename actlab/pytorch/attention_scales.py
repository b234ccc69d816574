"""The factor that each attention puts on its scores, wherever in the code that factor is applied."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from actlab.pytorch.call_attributes import Call
from actlab.pytorch.containers import has_values, map_tensors, tensors_in
from actlab.pytorch.reductions import moments
from actlab.traces import functions

_PROJECTIONS = functions.MATRIX_PRODUCTS | functions.CONVOLUTIONS
_SCALING = functions.PRODUCTS | functions.MOVES
_EXPONENTIALS = ("softmax", "exp")


class Signal(NamedTuple):
    """What has been done to a value since it left a layer."""

    layer: str | None = None  # None if that layer isn't measured, or if the value is a sum of several
    input_factor: float = 1  # on what the layer was given, which is where nn.MultiheadAttention must have one
    factor: float = 1
    is_normed: bool = False
    sources: tuple["Signal", ...] = ()  # the queries and keys, if the value is their product
    is_weights: bool = False  # whether that product has been through a softmax


class Scale(NamedTuple):
    """One attention's scale, and the factors on its queries' and keys' inputs, which are counted in it."""

    layer: str
    aligned_score: float  # of a query and a key that point the same way, and whose layers give entries of size one
    input_factors: dict[str, float]


def _factor_on(call: Call, operand: Tensor) -> float:
    """Return the factor that a product or a division puts on one of its operands."""
    return moments(call.replacing(operand, torch.ones_like(operand)).run()).rms


def _is_alike_for_all_features(tensor: Tensor) -> bool:
    return not tensor.ndim or tensor.shape[-1] == 1 or tensor.stride(-1) == 0


def _product_of_ones(call: Call, pair: list[Tensor]) -> float:
    """Return what a matrix product makes of ones, with no mask: the head's size, times any factor of its own."""

    def filled(tensor: Tensor) -> Tensor:
        return torch.full_like(tensor, any(tensor is each for each in pair))

    args, keywords = map_tensors((call.args, call.keywords), filled)
    return moments(call.function(*args, **keywords)).rms


class AttentionScales:
    """Follows each layer's output through the calls that it is shown, to the attention that uses it."""

    def __init__(self) -> None:
        self.found: list[Scale] = []
        self._signals = WeakTensorKeyDictionary()
        self._factors = WeakTensorKeyDictionary()  # for each value that is just another one times a number

    def _attend(self, query: Signal, key: Signal, value: Signal, factor: float) -> None:
        """A factor on the values' input too is the whole stream's, and isn't counted."""
        factor *= math.prod(each.input_factor / value.input_factor for each in (query, key) if not each.is_normed)
        if layer := query.layer or key.layer:
            input_factors = {each.layer: each.input_factor / value.input_factor for each in (key, query) if each.layer}
            self.found.append(Scale(layer, factor, input_factors))

    def _after_a_matrix_product(self, call: Call, pair: list[Tensor]) -> Signal:
        first, second = (self._signals[each] for each in pair)
        if first.is_weights or second.is_weights:
            weights, value = (first, second) if first.is_weights else (second, first)
            query, key = weights.sources
            self._attend(query, key, value, weights.factor)
            return Signal()
        factor = first.factor * second.factor * _product_of_ones(call, pair)
        return Signal(factor=factor, sources=(first, second))

    def _after_a_step(self, call: Call, operands: list[Tensor], result: Tensor) -> Signal:
        """Follow the main operand: the scores if there are any, or else the largest."""
        ranks = [(bool(self._signals[each].sources), each.numel()) for each in operands]
        main, *peers = [each for each, rank in zip(operands, ranks, strict=True) if rank == max(ranks)]
        signal = self._signals[main]
        if any(self._signals[each].layer != signal.layer for each in peers):
            return Signal()
        if signal.is_weights or (signal.sources and call.name in _EXPONENTIALS):
            return signal._replace(is_weights=True)
        others = [each for each in tensors_in(call.args) if each is not main]
        scales = call.name in functions.PRODUCTS and all(map(_is_alike_for_all_features, others))
        if call.name in functions.NORMS or (scales and len(operands) > 1):  # a norm undoes every factor before it
            return signal._replace(factor=moments(result).rms, is_normed=True)
        if scales:
            return signal._replace(factor=signal.factor * _factor_on(call, main))
        return signal

    def _note_a_factor(self, call: Call, result: Tensor) -> None:
        given = [each for each in tensors_in(call.args) if each.numel() > 1]
        if len(given) == 1 and has_values(given[0]) and call.name in _SCALING:
            factor = _factor_on(call, given[0]) if call.name in functions.PRODUCTS else 1
            self._factors[result] = self._factors.get(given[0], 1) * factor or 1

    @torch.no_grad()
    def follow(self, call: Call, result: Any, layer: str | None) -> None:
        """Take note of a call that has been made. `layer` is its name, if it is a layer that is measured."""
        results = [
            each for each in tensors_in(result) if has_values(each) and (each.is_floating_point() or each.is_complex())
        ]
        operands = [each for each in tensors_in((call.args, call.keywords)) if each in self._signals]
        if not results:
            return
        self._note_a_factor(call, results[0])
        if call.name == functions.FUSED_ATTENTION:
            given = [call.argument(at, name) for at, name in enumerate(("query", "key", "value"))]
            query, key, value = (self._signals.get(each, Signal()) for each in given)
            size = given[0].shape[-1]
            scale = call.keywords.get("scale") or size**-0.5
            self._attend(query, key, value, query.factor * key.factor * size * float(scale))
            signal = Signal()
        elif call.name in functions.MATRIX_PRODUCTS and len(operands) > 1:
            signal = self._after_a_matrix_product(call, operands[-2:])
        elif call.name in _PROJECTIONS:
            signal = Signal(layer, math.prod(self._factors.get(each, 1) for each in tensors_in(call.args)))
        elif operands:
            signal = self._after_a_step(call, operands, results[0])
        else:
            return
        for each in results:
            self._signals[each] = signal
