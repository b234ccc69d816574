"""The part that one call plays in a network, from its function and from which of its arguments are signals."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from actlab.pytorch.containers import tensors_in
from actlab.pytorch.inspections import Call
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node

_BY_NAME = {
    **dict.fromkeys(functions.MOVES, Role.MOVE),
    **dict.fromkeys(functions.NORMS, Role.NORM),
    **dict.fromkeys(functions.SOFTMAXES, Role.SOFTMAX),
    **dict.fromkeys(functions.RECURRENT | functions.CELLS, Role.RECURRENT),
    **dict.fromkeys(functions.LOSSES, Role.LOSS),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), Role.CONCATENATION),
    functions.FUSED_ATTENTION: Role.ATTENTION,
    "glu": Role.PRODUCT,
}
# Where each function takes its weight and its bias.
_SLOTS = {
    **dict.fromkeys(("linear", *functions.CONVOLUTIONS), (1, 2)),
    **dict.fromkeys(("layer_norm", "group_norm"), (2, 3)),
    **dict.fromkeys(("batch_norm", "instance_norm"), (3, 4)),
    **dict.fromkeys(("addmm", "baddbmm"), (2, 0)),
    "rms_norm": (2, 9),
}


def chain_root(node: Node) -> Node:
    return node.source or node


def _is_elementwise(name: str, signals: Sequence[Node], constants: Sequence[Any]) -> bool:
    """Whether the call is a step of one function of one signal, as each step of x * sigmoid(x) is."""
    if name in functions.CASTS:
        return signals[0].source is not None
    one_signal = len({chain_root(each) for each in signals}) == 1
    return (
        name in functions.ELEMENTWISE
        and one_signal
        and (name == "prelu" or all(each.numel() == 1 for each in constants))
    )


def own_statistic(signals: Sequence[Node]) -> Node | None:
    """Of two signals, one that is smaller and has met no more weights: a norm's mean or deviation."""
    if len(signals) != 2:
        return None
    small, large = sorted(signals, key=lambda node: prod(node.shape))
    return small if prod(small.shape) < prod(large.shape) and small.weight_depth <= large.weight_depth else None


def role_of(name: str, signals: Sequence[Node], constants: Sequence[Any], has_matrix: bool) -> Role:
    carried = [each for each in signals if each.is_continuous]
    if not carried:
        return Role.EMBEDDING if has_matrix else Role.INPUT
    if _is_elementwise(name, signals, constants):
        return Role.ELEMENTWISE
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name in functions.MATRIX_PRODUCTS or name in functions.CONVOLUTIONS:
        return Role.WEIGHT if has_matrix else Role.MIX if len(carried) > 1 else Role.OTHER
    if name in functions.SUMS or name in functions.PRODUCTS:
        if len(carried) == 1:
            return Role.AFFINE
        if statistic := own_statistic(carried):
            is_norm = name in functions.PRODUCTS and statistic.source is not None
            return Role.NORM if is_norm else Role.AFFINE
        return Role.SUM if name in functions.SUMS else Role.PRODUCT
    return Role.WEIGHT if has_matrix else Role.OTHER


def slot_of(call: Call, tensor: Any) -> str:
    """Whether a constant multiplies the signal, is added to it, or does something else."""
    if call.name in _SLOTS:
        weight, bias = _SLOTS[call.name]
        if call.argument(weight, "weight") is tensor:
            return "weight"
        return "bias" if call.argument(bias, "bias") is tensor else "other"
    if call.name in functions.SUMS:
        return "bias"
    if call.name in functions.RECURRENT or call.name in functions.CELLS:
        return "weight" if tensor.ndim > 1 else "bias"
    return "weight" if tensor.ndim > 1 or call.name in functions.PRODUCTS else "other"


def elementwise_step(call: Call, signals: Sequence[Any]) -> Callable[..., Any] | None:
    """The call as a function of new values for its `signals`, which it leaves unchanged."""
    if call.name in functions.CASTS:
        return lambda first, *_: first
    if call.name == "prelu":
        slope = float(call.argument(1, "weight").detach().float().mean())
        return lambda x: torch.nn.functional.leaky_relu(x, slope)
    places = {id(tensor): index for index, tensor in enumerate(signals)}

    def template(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return lambda values: value
        if id(value) in places:
            place = places[id(value)]
            return lambda values: values[place].clone()
        constant = value.detach().reshape(()).cpu()
        return lambda values: constant

    function, args = call.function, [template(each) for each in call.args]
    keywords = {key: template(each) for key, each in call.keywords.items() if key != "out"}
    return lambda *values: function(
        *(each(values) for each in args), **{key: each(values) for key, each in keywords.items()}
    )


def move_step(call: Call, place: int) -> Callable[[Any], Any] | None:
    """The same reshape or slice of another tensor; None if other tensors steer it."""
    if call.name in functions.CASTS | functions.DROPOUTS:
        return lambda x: x.contiguous()
    function, args, keywords = call.function, call.args[1:], call.keywords
    if any(True for _ in tensors_in((args, keywords))):
        return None
    return lambda x: list(tensors_in(function(x, *args, **keywords)))[place]


def continue_chain(node: Node, signals: Sequence[Node], step: Callable[..., Any], squares: bool) -> None:
    name = node.function
    node.source, node.step, node.arguments = chain_root(signals[0]), step, tuple(signals)
    node.is_named_activation = name in functions.ACTIVATIONS or any(each.is_named_activation for each in signals)
    curves = name in functions.CURVES or (name in functions.PRODUCTS and squares)
    node.is_nonlinear = node.is_named_activation or curves or any(each.is_nonlinear for each in signals)
