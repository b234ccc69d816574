"""Edits of the whole trunk: smaller branches, and weights that keep the variance."""

import math
from statistics import NormalDist

import numpy as np

from actlab.pytorch.activations import values_at
from actlab.pytorch.layouts import fan_in
from actlab.pytorch.parts import Layer, last_layers, layer_at
from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import moments
from actlab.repair.plans import Plan
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, in_order
from actlab.traces.readings import moments_of
from actlab.traces.trunk import Join, main_parent

_BRANCH_SHARE = 0.3  # over the square root of their number: each branch's size beside the stream's
_OFF_CENTRE = 0.3  # a mean over this share of the deviation isn't chance in a large matrix
_LARGEST_GAIN = 4
_DROWNED = 0.2
_NORMAL_POINTS = np.array([NormalDist().inv_cdf(share) for share in np.linspace(0.005, 0.995, 100)])


def _size(run: Pass, node: Node) -> float:
    """Return the root mean square of the nearest value that was read."""
    while node not in run.readings.values and node.parents:
        node = main_parent(node)
    return run.readings.rms(node, unread=math.nan)


def _has_norm(join: Join) -> bool:
    return any(node.role is Role.NORM for node in join.inside)


def is_fresh(run: Pass, join: Join) -> bool:
    """Return whether a branch has any parameter that isn't kept, or none at all."""
    names = {name for node in join.inside for name in node.parameters()}
    return not (names and names <= run.kept)


def shrink_branches(plan: Plan, measured: bool = True) -> None:
    """By each branch's measured size; or else taking it to be that of the stream, as it is with fresh weights."""
    edit = Plan.scale_layer if measured else _restart
    for trunk in plan.run.trunks:
        joins = [trunk.joins[node] for node in in_order(trunk.joins)]
        joins = [join for join in joins if is_fresh(plan.run, join)]
        share = _BRANCH_SHARE / math.sqrt(len(joins) or 1)
        reason = "It ends a residual branch, which should start small beside what the skip connection carries."
        for join in joins:
            # A norm fixes the branch's size, however much the stream shrinks once earlier branches do.
            trunk_size = _size(plan.run, join.skip)
            if _has_norm(join) and _size(plan.run, joins[0].skip) < trunk_size:
                trunk_size = _size(plan.run, joins[0].skip)
            branch_size = _size(plan.run, join.branch)
            factor = share
            if measured:
                factor = share * trunk_size / branch_size if branch_size > 0 else 1
            layers = list(last_layers(plan.run, join.branch, join.inside))
            for layer in layers if factor < 1 else ():
                if plan.run.kept:
                    plan.silence(layer)
                edit(plan, layer, factor, reason)
            if not layers:
                site = join.node.site
                plan.give_up(f"The branch into {site} ends in no trainable scale. Multiply it by a small number.")


def _activation_before(node: Node) -> Node | None:
    """The activation that feeds a layer, past any pooling or dropout."""
    node = node.parents[0]
    while node.role in (Role.MOVE, Role.OTHER, Role.CONCATENATION) and node.parents:
        node = main_parent(node)
    return node if node.is_nonlinear else None


def _gain_after(run: Pass, activation: Node | None) -> float:
    """What restores the size of a standard normal signal that has been through it."""
    size = moments_of(values_at(run, activation, _NORMAL_POINTS)).rms if activation else 1
    return min(1 / size, _LARGEST_GAIN) if size > 0 else 1


def _restart(plan: Plan, layer: Layer, gain: float, reason: str) -> None:
    """A zero bias, and a deviation of gain / sqrt(fan_in), or a norm's scale of `gain`."""
    if layer.weight is None or plan.has_touched(layer.weight):
        return
    own = moments(layer.weight.of(plan.run.parameters[layer.weight.parameter]))
    if layer.node.role is Role.WEIGHT:
        wanted = gain / math.sqrt(fan_in(layer.node))
        if own.is_finite and abs(own.mean) < _OFF_CENTRE * own.std:
            plan.scale(layer.weight, wanted / plan.size(layer.weight), reason)
        elif own.rms or gain >= 1:  # a zero that ends a branch is as good as a small number
            plan.put(layer.weight, "normal", wanted, reason)
    elif layer.node.role is Role.NORM or gain < own.rms:
        plan.fill(layer.weight, min(gain, own.rms) if gain < 1 else gain, reason)
    plan.fill(layer.bias, 0, "A bias adds variance that owes nothing to the input.")


def _raise_embedding(plan: Plan) -> None:
    """An embedding that is drowned by the fixed positions that are added to it."""
    run, entry = plan.run, plan.run.main.entry
    sums = [node for node in run.main.path if not node.weight_depth and node.function in functions.SUMS]
    is_tied = run.main.head is not None and run.is_tied(run.main.head)
    if sums and entry.role is Role.EMBEDDING and not is_tied:
        own = _size(plan.run, main_parent(sums[-1]))
        if 0 < own < _DROWNED * _size(plan.run, sums[-1]):
            plan.scale(layer_at(run, entry).weight, _size(plan.run, sums[-1]) / own, "What is added to it drowned it.")


def keep_variance(plan: Plan) -> None:
    """Weights at 1/fan_in, made up for the activation before them, with zero biases and small branches."""
    run = plan.run
    _raise_embedding(plan)
    shrink_branches(plan, measured=False)
    in_branches = {node for trunk in run.trunks for join in trunk.joins.values() for node in join.inside}
    for node in in_order(ancestors(run.ends)):
        if node.role not in (Role.WEIGHT, Role.NORM) or run.kept.issuperset(node.parameters()):
            continue
        layer = layer_at(run, node)
        is_plain = node.role is Role.WEIGHT and node not in in_branches and node is not run.main.head
        if run.is_tied(node):
            continue  # a tied embedding's size is also the input's
        gain = _gain_after(run, _activation_before(node)) if is_plain else 1
        _restart(plan, layer, gain, "So that the layer keeps the size of its signal.")
        if layer.weight is None and node.role is Role.WEIGHT:
            plan.give_up(f"The weights of {node.site} are frozen, or computed from several parameters.")
