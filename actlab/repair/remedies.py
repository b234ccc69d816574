"""Edits for faults that lie in one place."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from actlab.pytorch.layouts import fan_in
from actlab.pytorch.parts import Layer, Part, last_layers, layer_at, part_for, trainable_part
from actlab.pytorch.passes import Pass
from actlab.records.models import ModelFacts, Status
from actlab.records.repairs import Remedy
from actlab.repair.plans import Plan
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, in_order
from actlab.traces.trunk import attention_layers, ends_a_branch, main_parent, rest_of_branch

_OUTPUT_SIZE, _EXCESS_LOSS = 0.5, 2  # what a head should give: its size, and at most this many nats over what is due
_SHARP = 0.5  # the share of the most entropy under which attention is softened
_SCORE_SIZE = 1
_EMBEDDING_SIZE = 0.02
_FORGET_BIAS = 3
_GARBAGE, _GARBAGE_SHARE = 1e6, 0.01  # memory that was never written has many numbers that no training gives
_GATED = {"lstm": 4, "gru": 3}  # how many gates share each weight and bias; the second keeps the old state


def _fresh(plan: Plan, name: str, reason: str) -> None:
    """Give a parameter the usual first values for its use. The caller has made sure that it has nothing to lose."""
    nodes = plan.run.uses.get(name, [])
    found = [(node, each) for node in nodes[:1] for each in node.operands if name in each.constant.origins]
    parameter = plan.run.parameters[name]
    if not (found and parameter.requires_grad) or parameter.is_complex() or "#" in name:
        plan.give_up(f"{name} can't be edited: it is frozen, unused or not among the model's parameters.")
        return
    node, operand = found[0]
    used = trainable_part(plan.run, node, operand)
    is_a_factor = used is None or name not in used.names  # of a matrix that is computed, as in w + b @ a
    part = Part(name) if used is None or is_a_factor else Part(used.parameter, magnitude=used.magnitude)
    if operand.slot != "weight":
        plan.put(part, "constant", 0, reason)
    elif node.role is Role.EMBEDDING:
        plan.put(part, "normal", _EMBEDDING_SIZE, reason)
    elif node.role is Role.WEIGHT and not is_a_factor:
        plan.put(part, "normal", fan_in(node) ** -0.5, reason)
    elif node.role in (Role.WEIGHT, Role.RECURRENT) and parameter.ndim > 1:
        plan.put(part, "normal", parameter.shape[-1] ** -0.5, reason)
    else:
        plan.put(part, "constant", 1, reason)


def replace_nan(plan: Plan, facts: ModelFacts) -> None:
    """Set each NaN or infinity to zero. Only a parameter that holds nothing else of use is given new values."""
    reason, uses = "It held NaN or infinity.", plan.run.uses
    for name in (each.name for each in facts.parameters if each.status is Status.NOT_FINITE):
        parameter = plan.run.parameters[name].detach()
        is_finite, is_trainable = parameter.isfinite(), plan.run.parameters[name].requires_grad
        is_garbage = not is_finite.any() or (parameter[is_finite].abs() > _GARBAGE).float().mean() > _GARBAGE_SHARE
        if not is_garbage and is_trainable and "#" not in name:
            plan.mend(Part(name), int((~is_finite).sum()), f"{reason} The other numbers are as they were.")
        elif is_trainable and plan.run.kept and name in uses and ends_a_branch(uses[name][0]):
            plan.put(Part(name), "constant", 0, f"{reason} It ends a branch, which now adds nothing.")
        else:
            _fresh(plan, name, reason)


def wake_zeros(plan: Plan, facts: ModelFacts) -> None:
    """Draw zero factors anew, but for the last of each branch, so that an adapter still starts by adding nothing."""
    uses = plan.run.uses
    zeros = [each.name for each in facts.parameters if each.status is Status.DEAD and each.is_zero and each.multiplies]
    zeros.sort(key=lambda name: uses[name][0].index)
    branches = {name: rest_of_branch(uses[name][0]) for name in zeros}
    for place, name in enumerate(zeros):
        inside, merges = branches[name]
        partners = [other for other in zeros if other != name and not inside.isdisjoint(branches[other][0])]
        if partners and zeros.index(partners[-1]) < place:
            continue
        _fresh(plan, name, "It was zero, beside another zero, so that neither could get a gradient.")
        later = [node for node in in_order(inside)[1:] if node.role is Role.WEIGHT]
        if merges and later and not partners and plan.run.kept:
            _silence(plan, later[-1])


def _silence(plan: Plan, node: Node) -> None:
    weight, bias = (trainable_part(plan.run, node, node.operand(slot)) for slot in ("weight", "bias"))
    plan.silence(Layer(node, weight, bias))


def silence_branches(plan: Plan, names: frozenset[str]) -> None:
    """Set the layers with these parameters to zero."""
    for node in plan.run.nodes:
        if names.intersection(node.parameters("weight")):
            _silence(plan, node)


def part_copies(plan: Plan, facts: ModelFacts) -> None:
    for each in facts.parameters:
        if each.is_mostly_copies and not (each.is_zero and each.copies_part) and each.name not in plan.run.kept:
            _fresh(plan, each.name, "Its units were copies of one another.")


def shrink_head(plan: Plan, facts: ModelFacts) -> None:
    head, node = facts.head, plan.run.main.head
    if head is None or node is None or head.weight is None or not head.rms:
        return
    factor = _OUTPUT_SIZE * max(1, head.target_rms * (not head.classes)) / head.rms
    if head.classes:
        factor = min(factor, _EXCESS_LOSS / max(head.first_loss - math.log(head.classes), _EXCESS_LOSS * factor))
    layer, reason = layer_at(plan.run, node), "The outputs were too large."
    if layer.weight is None:
        plan.give_up(f"The last layer's weights, {head.weight}, are frozen or kept.")
    elif head.is_mostly_bias and layer.bias:
        plan.fill(layer.bias, 0, reason)
    elif factor < 1:
        plan.scale_layer(layer, factor, reason)
        for part in _added_embeddings(plan.run, head.weight):
            smaller = min(1, factor * plan.size(layer.weight) / (plan.size(part) or 1))
            plan.scale(part, smaller, "So that it doesn't drown the tied embedding that it is added to.")


def _added_embeddings(run: Pass, tied: str) -> Iterator[Part]:
    """Embeddings of positions or types that join a tied one before any weights."""
    if not any(node.role is Role.EMBEDDING for node in run.uses[tied]):
        return
    sums = [node for node in run.main.path if not node.weight_depth and node.function in functions.SUMS]
    names = {name for node in ancestors(sums) for name in node.parameters() if node.role is not Role.NORM}
    yield from (Part(name) for name in sorted(names - {tied} - run.kept) if run.parameters[name].requires_grad)


def queries_and_keys(attention: Node) -> tuple[Node, ...]:
    node = attention
    while node.role not in (Role.ATTENTION, Role.MIX) and node.parents:
        node = main_parent(node)
    return node.parents[:2] if node.role is Role.ATTENTION else node.parents[-2:]


def soften_attention(plan: Plan, facts: ModelFacts) -> None:
    for node, attention in attention_layers(plan.run.nodes).items():
        if attention.entropy < _SHARP:
            layers = [layer for each in queries_and_keys(node) for layer in last_layers(plan.run, each)]
            factor = (_SCORE_SIZE / attention.score_size) ** 0.5
            for layer in layers:
                plan.scale_layer(layer, factor, "The attention scores were so large that attention was one-hot.")
            if not layers and not plan.run.kept:
                plan.give_up(f"No trainable weights make the scores of {node.site}.")


class _Recurrence(NamedTuple):
    """One layer and direction of a recurrent module."""

    kind: str
    weights: list[Part | None]  # for the input, and for the state
    biases: list[Part | None]


def _recurrent_layers(run: Pass, site: str) -> Iterator[_Recurrence]:
    node = next((each for each in run.nodes if site in (each.site, each.module) and each.role is Role.RECURRENT), None)
    if node is None:
        return
    weights, biases = (
        [part_for(run, node, each) for each in node.operands if each.slot == slot] for slot in ("weight", "bias")
    )
    count = len(biases) // 2 or len(weights) // 2
    for index in range(count):
        first = index * len(weights) // count
        kind = node.function.removesuffix("_cell")
        yield _Recurrence(kind, weights[first : first + 2], biases[2 * index : 2 * index + 2])


def _open_forget_gate(plan: Plan, layer: _Recurrence) -> None:
    for bias, value in zip(layer.biases, (_FORGET_BIAS, 0), strict=False):
        if bias:
            units = len(plan.run.parameters[bias.parameter]) // _GATED[layer.kind]
            plan.fill(bias.only(tuple(range(units, 2 * units))), value, "The gate forgot the state within a few steps.")


def _keep_state(plan: Plan, layer: _Recurrence) -> None:
    """Orthogonal state weights; for ReLU, the identity."""
    reason, seed = "The state's weights shrank it at each step.", len(plan.edits)
    seeds = seed, seed + (layer.kind == "rnn_tanh")
    plan.put(layer.weights[1], "orthogonal", 1, reason, seeds=seeds, bases=("plain", "plain"), centre=False, groups=1)
    plan.scale(layer.weights[0], 0.5, "A smaller input leaves the state where its activation has a slope.")
    for bias in layer.biases:
        plan.fill(bias, 0, reason)


def lengthen_memory(plan: Plan, facts: ModelFacts) -> None:
    for site in (memory.site for memory in facts.at_start.memories if memory.is_short):
        layers = list(_recurrent_layers(plan.run, site))
        for layer in layers:
            (_open_forget_gate if layer.kind in _GATED else _keep_state)(plan, layer)
        if not any(any(layer.biases) if layer.kind in _GATED else layer.weights[1] for layer in layers):
            plan.give_up(f"{site} has no trainable forget bias or state weights that can be found.")


LOCAL_REMEDIES: dict[Remedy, Callable[[Plan, ModelFacts], None]] = {
    Remedy.MEND: replace_nan,
    Remedy.WAKE_ZEROS: wake_zeros,
    Remedy.PART_COPIES: part_copies,
    Remedy.SHRINK_HEAD: shrink_head,
    Remedy.SOFTEN_ATTENTION: soften_attention,
    Remedy.LENGTHEN_MEMORY: lengthen_memory,
}


def is_local(remedy: Remedy | None, facts: ModelFacts) -> bool:
    """Return whether the cure lies in one place. A NaN that no parameter holds needs other weights along the trunk."""
    if remedy is Remedy.MEND and facts.blowup:
        return facts.blowup.holder == "parameter"
    return remedy in LOCAL_REMEDIES
