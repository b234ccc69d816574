"""Means, sums and maxima over an input's samples, and what the model then does with them.

An `axis` here is 0 or 1: the one of the input's first two axes that is taken to hold the samples.
"""

import math

from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node, before_moves, descendants, reach

_ADDS_OR_MULTIPLIES = (functions.SUMS | functions.PRODUCTS) - functions.DIFFERENCES - functions.QUOTIENTS
_CENTRES_OR_SCALES = functions.DIFFERENCES | {"neg", "reciprocal", "rdiv", "rtruediv", "rsqrt", "pow"}


def samples_axis(node: Node, source: Node, axis: int) -> int | None:
    """Return the axis of a node that has the samples, alone or merged with their steps."""
    is_merged = len(source.shape) > 1 + source.is_continuous and node.shape[:1] == (math.prod(source.shape[:2]),)
    return 0 if is_merged and source.shape[1] > 1 else node.axes.leading[axis]


def _pools_along(node: Node, source: Node, axis: int) -> bool:
    pools = node.attributes.pools
    return bool(pools and node.parents) and samples_axis(node.parents[0], source, axis) in pools


def _is_a_spread(pool: Node) -> bool:
    """Return whether it pools squares, magnitudes or distances, as a variance does."""
    pooled = before_moves(pool.parents[0])
    return pooled.is_nonlinear and not pooled.is_named_activation


def poolings(nodes: list[Node], source: Node, axis: int) -> list[Node]:
    """Return the nodes that pool the samples' features."""
    pools = (node for node in nodes if node.is_continuous and _pools_along(node, source, axis))
    return [node for node in pools if not _is_a_spread(node)]


def _per_sample(source: Node, axis: int) -> set[Node]:
    """Return the nodes that the input reaches without being pooled over its samples."""
    return reach([source], lambda node: (each for each in node.consumers if not _pools_along(each, source, axis)))


def _takes_a_statistic(step: Node, pooled: set[Node]) -> bool:
    """Return whether a step shows that a pooled value is meant as a statistic, for a norm or for a loss."""
    meets_a_constant = step.role is Role.AFFINE and not step.controls  # on either side
    divides_by_it = step.function in functions.QUOTIENTS and (meets_a_constant or step.parents[0] not in pooled)
    normalises = divides_by_it or step.function in _CENTRES_OR_SCALES or step.attributes.negates
    return normalises or step.function in functions.DETACHING or step.role is Role.LOSS or bool(step.attributes.pools)


def _joins_the_features(step: Node) -> bool:
    """Return whether a step makes a value part of each sample's features, and doesn't just score them against it."""
    keeps_shape = any(each.shape == step.shape for each in step.parents)
    is_a_dot_product = step.function not in functions.SUMS and any(
        each.function == "sum" and each.attributes.pools == (len(step.shape) - 1,) for each in step.consumers
    )
    is_arithmetic = step.function in _ADDS_OR_MULTIPLIES and keeps_shape and not is_a_dot_product
    return is_arithmetic or step.role is Role.CONCATENATION


def way_back(pool: Node, source: Node, output: Node, axis: int) -> set[Node]:
    """Return the steps that hand a pooled value back to every sample, or none if it is meant as a statistic."""
    own = _per_sample(source, axis)
    pooled = reach([pool], lambda node: (each for each in node.consumers if each.is_continuous and each not in own))
    uses = [(node, step) for node in pooled for step in node.consumers if step.is_continuous]
    steps = {step for _, step in uses}
    if output not in own or any(_takes_a_statistic(step, pooled) for step in steps):
        return set()
    copies = (math.prod(step.shape) / max(1, math.prod(node.shape)) for node, step in uses if not step.operands)
    is_broadcast = max(copies, default=0) >= source.shape[axis]
    return steps if is_broadcast and any(map(_joins_the_features, steps & own)) else set()


def has_a_row_for_each_step(output: Node, source: Node) -> bool:
    """Return whether the input holds sequences, and its second axis alone gives the output's rows."""
    is_a_sequence = len(source.shape) == 2 + source.is_continuous and source.shape[1] > 1
    return is_a_sequence and output.shape[:-1] == source.shape[1:2]


def leaves_a_row_for_each_step(pool: Node, source: Node, output: Node) -> bool:
    """Return whether sequences are pooled over their first axis alone, and the output is made of that."""
    keeps_steps = pool.parents[0].axes.leading[1] not in (None, *pool.attributes.pools)
    return keeps_steps and has_a_row_for_each_step(output, source) and output not in _per_sample(source, 0)


def leaves_one_answer_for_all(pool: Node, source: Node) -> bool:
    """Return whether a loss compares one pooled answer with a target for each sample."""
    losses = (node for node in descendants([pool]) - _per_sample(source, 0) if node.role is Role.LOSS)
    return any(node.attributes.targets_per_answer == source.shape[0] for node in losses)
