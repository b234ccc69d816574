"""Where the backward pass starts: the user's loss, the model's own, or random weights on its outputs."""

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actlab.errors import ActlabError
from actlab.pytorch.containers import rows_of, tensors_in
from actlab.pytorch.isolation import backward_within
from actlab.pytorch.subjects import Subject
from actlab.pytorch.tracer import Tracer
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, before_moves
from actlab.traces.trunk import trunk_to


def _named_loss(output: Any) -> Tensor | None:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return named if isinstance(named, Tensor) else None


def returned_loss(output: Any) -> Tensor:
    """Return the loss in an output that is known to hold one: the tensor of that name, or else its scalars' sum."""
    if (named := _named_loss(output)) is not None:
        return named.mean() if named.ndim else named
    scalars = [each for each in tensors_in(output) if each.is_floating_point() and not each.ndim]
    terms = [each for each in scalars if each.requires_grad] or scalars  # the others are only logged
    return sum(terms[1:], terms[0])


def own_loss(output: Any, tracer: Tracer) -> Any:
    """The loss that a model returns: by that name, alone, or first of several. A mapping of losses is summed."""
    floats = [each for each in tensors_in(output) if each.is_floating_point()]
    if _named_loss(output) is not None or (floats and all(each.ndim == 0 for each in floats)):
        with tracer:
            return returned_loss(output)
    # A scalar that isn't first may be a mixture's balancing term. It is the loss if a loss function made it.
    scalars = (each for each in floats if each.ndim == 0)
    losses = (each for each in scalars if each is floats[0] or _is_from_a_loss(tracer.node_of(each)))
    others = [node for each in floats if each.ndim and (node := tracer.node_of(each))]
    return next((each for each in losses if not _is_a_side_term(tracer.node_of(each), others)), None)


def _is_a_side_term(scalar: Node | None, outputs: list[Node]) -> bool:
    """Whether every output has weights that the scalar doesn't see, as with a quantiser's term beside a decoder."""
    if scalar is None or not outputs:
        return False
    seen = ancestors([scalar], with_controls=True)
    return all(any(node.role is Role.WEIGHT for node in ancestors([each]) - seen) for each in outputs)


def _is_from_a_loss(node: Node | None) -> bool:
    return node is not None and any(each.role is Role.LOSS for each in trunk_to(node, {}).path)


def users_loss(subject: Subject, output: Any) -> Any:
    assert subject.loss
    if isinstance(subject.loss, nn.Module) and type(subject.loss).__module__ == nn.CrossEntropyLoss.__module__:
        raise ActlabError(
            "loss: give a function of the output alone, such as lambda output: criterion(output, targets)"
        )
    loss = subject.loss(output)
    if not (isinstance(loss, Tensor) and loss.is_floating_point()):
        raise ActlabError(f"loss: the function must give a tensor of floats, found {type(loss).__name__}")
    return loss.mean() if loss.ndim else loss


def _goes_further(node: Node, than: Node) -> bool:
    """Return whether it lies more than a head's one layer deeper, as a decoder's output does beside its code."""
    return node.weight_depth > than.weight_depth + 1


def judged_by(loss: Node) -> Node:
    """The prediction that a loss was computed from: of several, the one behind the most weights."""
    path = [loss]
    while path[-1].parents and path[-1].role not in (Role.WEIGHT, Role.RECURRENT):
        path.append(max(path[-1].parents, key=lambda each: (each.weight_depth, each.nonlinear_depth)))
    compared = [before_moves(before) for node, before in itertools.pairwise(path) if node.role is Role.LOSS]
    if compared:
        return compared[-1]
    return path[-1] if path[-1].parents else loss


def _hides_its_prediction(loss: Node, output: Node, trained: set[str]) -> bool:
    """Whether the model's own layers go on past the output. A frozen or outside network there is part of the loss."""
    prediction = judged_by(loss)
    if not _goes_further(prediction, output):
        return False
    further = ancestors([prediction]) - ancestors([output])
    return any(trained.intersection(node.parameters()) for node in further)


def _random_weights(outputs: list[Tensor], seed: int) -> tuple[list[Any], float]:
    """Standard normal weights on the outputs, and a factor on them under which float16 can sum the gradients."""
    generator = torch.Generator().manual_seed(seed + 1)
    is_half = outputs[0].dtype is torch.float16
    scale = 2.0 ** -round(math.log2(outputs[0].numel()) / 4) if is_half else 1.0
    draw = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    weights = [draw(each.shape).to(each) for each in outputs]
    return [each * scale for each in weights] if is_half else weights, scale


def counted_outputs(tracer: Tracer, output: Any, loss: Node | None, trained: set[str]) -> dict[Node, Tensor]:
    """The outputs that count, the main one first. Any that is only a step on the way is left out."""
    floats = (each for each in tensors_in(output) if each.is_floating_point() and each.numel())
    found = {node: each for each in floats if (node := tracer.node_of(each)) and (each.ndim or not loss)}
    used = ancestors([loss], with_controls=True) if loss else set()
    mains = [node for node in found if not loss or before_moves(node) in used]
    if not mains:
        return {}
    main = next((node for node in mains if node.shape), mains[0])
    deepest = max(mains, key=lambda node: (bool(node.shape), node.weight_depth))
    main = deepest if _goes_further(deepest, main) else main
    if loss and _hides_its_prediction(loss, main, trained):
        return {}
    on_the_way = ancestors([main])
    return {main: found[main]} | {node: tensor for node, tensor in found.items() if node not in on_the_way and not loss}


def are_finite(outputs: list[Tensor], loss: Tensor | None) -> bool:
    """Minus infinity in an output is a mask's."""
    if loss is not None:
        return bool(loss.isfinite())
    return all(float(rows_of(each).detach().max()) < math.inf for each in outputs)


def run_backward(tracer: Tracer, outputs: list[Tensor], loss: Tensor | None, seed: int) -> float:
    """Run the backward pass, outside any graph of the user's. Return the factor that the gradients are scaled by."""
    ends = [each for each in (outputs if loss is None else [loss]) if each.requires_grad]
    ends = [each.values() if each.layout is torch.jagged else each for each in ends]
    weights, scale = _random_weights(ends, seed) if ends and loss is None else (None, 1.0)
    backward_within(ends, weights, tracer.origins.owns)
    return scale
