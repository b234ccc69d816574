"""For a trunk without skips: orthogonal weights, arranged so that it starts almost linear.

Each layer takes one orthonormal basis to the next. ReLU, GELU and SiLU have f(x) - f(-x) = x, so mirrored pairs of
units are exactly linear (Balduzzi et al. 2017), and a pair also cancels a sigmoid's offset. Others get a small input.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.linalg import norm as length

from actlab.pytorch.activations import values_at
from actlab.pytorch.layouts import fan_in
from actlab.pytorch.parts import Layer, last_layers, layer_at
from actlab.pytorch.passes import Pass
from actlab.repair.plans import Plan
from actlab.repair.remedies import queries_and_keys
from actlab.traces.functions import Role
from actlab.traces.graph import Node, before_moves
from actlab.traces.trunk import is_attention, main_parent

_REASON = "So that the network, which has no skip connections, starts almost linear."
_STRAY = 0.7  # over the square root of the depth: how far an activation may stray from its line
_SIZES = (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08, 0.05, 0.03)
_GATE_GAIN = 0.02
# A token's score for itself. A milder one trains better, but lets tokens merge, which only a pooled output can bear.
_OWN_SCORE, _OWN_SCORE_IF_POOLED = 8, 3
_LEAST_MIRRORED = 4


@dataclass(frozen=True)
class _Signal:
    """Where the signal lies among a layer's units, how many directions it fills, and its squared length."""

    seed: int
    basis: str
    directions: int
    length: float


@dataclass(frozen=True)
class _Line:
    """An activation as a line: whether its units must be mirrored, the size of input to give it, and its slope."""

    is_mirrored: bool = False
    size: float = 1.0
    slope: float = 1.0


def _as_a_line(run: Pass, activation: Node, depth: int) -> _Line:
    points = np.linspace(0.1, 2, 20)
    for size in _SIZES:
        right, left = (values_at(run, activation, sign * size * points) for sign in (1, -1))
        odd, even = (right - left) / 2, (right + left) / 2
        slope = float(odd @ points / (points @ points)) / size
        if slope and length(odd - slope * size * points) / length(odd) < _STRAY / (1 + depth):
            break
    return _Line(bool(length(even) > 0.01 * length(odd)), size, abs(slope) or 1.0)


def _carrier_path(end: Node) -> list[Node]:
    """The trunk, through the side of each gate that carries the values."""
    path = [end]
    while path[-1].parents:
        path.append(main_parent(path[-1], through_gates=False))
    return path[::-1]


def _capacity(basis: str, units: int) -> int:
    return units // 2 if basis == "mirrored" else units - (basis == "centred")


def _open_gate(plan: Plan, product: Node, carrier: Node) -> float:
    """Small weights and a bias of 1 make a gate a constant. Gives that constant."""
    gate = next((each for each in product.parents if each is not carrier), carrier)
    activation = before_moves(gate)
    layer = next(last_layers(plan.run, gate), None)
    if layer is None or layer.bias is None or layer.node.role is not Role.WEIGHT:
        plan.give_up(f"The gate at {product.site} has no bias, so it can't start open. Give it one, or add skips.")
        return 1.0
    plan.put(layer.weight, "normal", _GATE_GAIN / math.sqrt(fan_in(layer.node)), _REASON)
    plan.put(layer.bias, "constant", 1, "So that the gate starts open.")
    return abs(values_at(plan.run, activation, np.ones(1)).item()) or 1.0 if activation.is_nonlinear else 1.0


def _units(plan: Plan, layer: Layer) -> int:
    assert layer.weight
    return len(layer.weight.of(plan.run.parameters[layer.weight.parameter])) // layer.node.attributes.groups


def _put_orthogonal(plan: Plan, layer: Layer, signal: _Signal, onto: _Signal, over_taps: bool = False) -> _Signal:
    """Gives the signal after the layer, whose squared length is `onto`'s."""
    directions = min(signal.directions, onto.directions)
    gain = math.sqrt(onto.length / (signal.length * directions / signal.directions))
    groups = layer.node.attributes.groups
    details = {"seeds": (signal.seed, onto.seed), "bases": (signal.basis, onto.basis)}
    plan.put(layer.weight, "orthogonal", gain, _REASON, **details, centre=not over_taps, groups=groups)
    plan.fill(layer.bias, 0, _REASON)
    return replace(onto, directions=directions)


def _attend_to_self(plan: Plan, mixing: Node, signal: _Signal) -> None:
    """Equal query and key weights make each token attend to itself, so that tokens don't merge."""
    attention = next(filter(is_attention, map(before_moves, (mixing, *mixing.parents))), None)
    sides = queries_and_keys(attention) if attention else ()
    score = _OWN_SCORE_IF_POOLED if plan.run.pools else _OWN_SCORE
    if sides:
        plan.give_up("Attention has no skip, so each token starts by attending to itself. Skips would be better.")
    for side in sides:
        layer = next(last_layers(plan.run, side), None)
        if layer and layer.weight and layer.weight.has_layout and layer.node.role is Role.WEIGHT:
            units, head = _units(plan, layer), sides[0].shape[-1]
            onto = _Signal(-mixing.index % 2**31, "plain", units, units * score / math.sqrt(head))
            _put_orthogonal(plan, layer, signal, onto)


def start_linear(plan: Plan) -> None:
    path = _carrier_path(plan.run.main.body[-1])
    places = [place for place, node in enumerate(path) if node.role is Role.WEIGHT]
    places = list(itertools.dropwhile(lambda place: plan.run.kept.issuperset(path[place].parameters()), places))
    signal, size, previous_units = None, 1.0, 0
    for place, end in itertools.pairwise([*places, len(path)]):
        node, after = path[place], path[place + 1 : end]
        moves = list(itertools.takewhile(lambda each: each.role is Role.MOVE, after))
        if plan.run.is_tied(node):
            continue
        layer = layer_at(plan.run, node, moves)
        if layer.weight is None or not layer.weight.has_layout:
            plan.give_up(f"The weights of {node.site} are frozen, kept, or in a layout that isn't known.")
            signal = None
            continue
        weight = layer.weight.of(plan.run.parameters[layer.weight.parameter])
        follows_on = signal is not None and weight.shape[1] == previous_units and not node.attributes.is_strided
        if not follows_on:  # the first layer, or one after flattening: it takes whatever it is given
            inputs = weight[0].numel()
            signal = _Signal(node.index + 2**20, "plain", inputs, inputs * size**2)
        assert signal
        for mixing in (each for each in after if each.role in (Role.ATTENTION, Role.MIX)):
            _attend_to_self(plan, mixing, signal)
        signal, size, previous_units = _through(plan, layer, after, signal, len(places), follows_on)


def _through(
    plan: Plan, layer: Layer, after: list[Node], signal: _Signal, depth: int, follows_on: bool
) -> tuple[_Signal, float, int]:
    """Edit a layer and what follows it. Gives the signal that the next gets, each unit's size, and their number."""
    units = _units(plan, layer)
    activations = list({node.source: node for node in after if node.is_nonlinear}.values())  # each function's last step
    line = _as_a_line(plan.run, activations[0], depth) if activations else _Line()
    centres = any(node.role is Role.NORM and node.function in ("layer_norm", "group_norm") for node in after)
    basis = "centred" if centres and units > 2 else "plain"
    basis = "mirrored" if line.is_mirrored and units >= _LEAST_MIRRORED else basis
    norms = [node for node in after if node.role is Role.NORM]
    norm_sets_size = bool(norms and activations and norms[0].index < activations[0].index)
    size = 1.0 if norm_sets_size else line.size
    onto = _Signal(layer.node.index, basis, _capacity(basis, units), units * size**2)
    signal = _put_orthogonal(plan, layer, signal, onto, over_taps=not follows_on)
    previous = layer.node
    for node in after:
        if node.role is Role.NORM:
            size = line.size if activations and node.index < activations[0].index else 1.0
            norm = layer_at(plan.run, node)
            plan.fill(norm.weight, size, _REASON)
            plan.fill(norm.bias, 0, _REASON)
            size = size if norm.weight else 1.0
        elif node in activations:
            size *= line.slope
        elif node.role is Role.PRODUCT:
            size *= _open_gate(plan, node, previous)
        previous = node
    return replace(signal, length=units * size**2), size, units
