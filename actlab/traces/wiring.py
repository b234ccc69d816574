"""Faults of wiring that the graph shows by itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from actlab.records.wiring import Cause
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, before_moves, descendants, in_order, reach, users
from actlab.traces.trace import Trace
from actlab.traces.trunk import after_all_weights

_LINEAR_ROLES = (Role.WEIGHT, Role.NORM, Role.AFFINE, Role.SUM, Role.CONCATENATION, Role.MOVE, Role.ELEMENTWISE)
_MASKING_ROLES = (Role.SUM, Role.AFFINE, Role.MOVE, Role.ELEMENTWISE)
_TOTALS = ("mean", "sum")
_CUTS = {"tensor": Cause.EXPORTED_TERM, **dict.fromkeys(functions.DETACHING, Cause.DETACHED_TERM)}
_FLAT = functions.STEPPED | {"tensor"}  # torch.tensor makes a copy that starts a graph of its own
_WAVES = ("sin", "cos")
_SAMPLING_STEPS = 8  # calls that a distribution makes to draw a sample
_RAW_INPUT, _SWAMPED = 20, 5  # sizes: of an input, and of the first layer that it meets


class Flaw(NamedTuple):
    cause: Cause
    node: Node
    numbers: tuple[float, ...] = ()


def _is_linear(node: Node) -> bool:
    return node.role in _LINEAR_ROLES and not node.is_nonlinear and node.function != "apply"  # a kernel may be anything


def linear_network(trace: Trace) -> Iterator[Flaw]:
    """Yield the second of several layers with no activation between any, unless they make a bottleneck."""
    layers = [node for node in trace.main.path if node.role is Role.WEIGHT]
    if len(layers) < 2 or trace.loops or trace.scans:
        return
    before_the_last = ancestors(layers[-1:])
    if all(_is_linear(node) for node in before_the_last if node.weight_depth):
        inputs = math.prod(layers[0].operands[0].shape) // max(1, layers[0].axes.features)
        widths = [inputs, *(node.axes.features for node in layers)]
        if any(widths[place] >= min(widths[place - 1], widths[place + 1]) for place in range(1, len(layers))):
            yield Flaw(Cause.LINEAR, layers[1], (len(layers),))


def broadcasts(trace: Trace) -> Iterator[Flaw]:
    """Yield each step of the loss in which (N, 1) meets (N,), unless an axis was added just then, on purpose."""
    for node in in_order(after_all_weights(trace.loss) if trace.loss else ()):
        if node.attributes.broadcast:
            signals = node.parents + node.controls
            widened = [each for each in signals if each.role is Role.MOVE and each.parents and len(each.shape) == 2]
            is_meant = any(len(each.parents[0].shape) == 1 for each in widened) and node.role is not Role.LOSS
            if not is_meant and len(set(map(before_moves, signals))) == len(signals):
                yield Flaw(Cause.BROADCAST, node, (node.attributes.broadcast[0][0],))


def _adds_up(node: Node) -> bool:
    """Return whether a step only adds, scales or gathers terms, and passes a gradient back to them."""
    scales = node.role in (Role.ELEMENTWISE, Role.AFFINE, Role.MOVE) and not node.is_nonlinear
    adds = node.function in functions.SUMS or node.function in _TOTALS or node.role is Role.CONCATENATION
    return (scales or adds) and bool(node.parents) and node.has_gradient_path


def steps_that_add_up(loss: Node) -> set[Node]:
    return set(filter(_adds_up, reach([loss], lambda node: node.parents if _adds_up(node) else ())))


def _terms(node: Node) -> Iterator[tuple[Node, bool]]:
    """Yield the terms that add up to a loss, and whether each is subtracted."""
    waiting, seen = [(node, False)], {node}
    for term, is_subtracted in waiting:
        if not _adds_up(term):
            yield term, is_subtracted
            continue
        for place, parent in enumerate(term.parents):
            if parent not in seen:
                seen.add(parent)
                waiting.append((parent, is_subtracted or (place > 0 and term.function in functions.DIFFERENCES)))


def terms_of(node: Node) -> set[Node]:
    return {term for term, _ in _terms(node)}


def is_a_term(node: Node, trace: Trace) -> bool:
    """Return whether a call is one of the terms that add up to the loss, and not just a step towards one."""
    return trace.loss is None or node in terms_of(trace.loss)


def _has_no_slope(node: Node) -> bool:
    return node.function in _FLAT or node.attributes.is_zero or not node.is_continuous


def _cut_in(term: Node, trainable: set[Node]) -> Node | None:
    """Return the step that keeps a term's gradient from all the trainable layers that it depends on, if one does."""

    def earlier(node: Node) -> tuple[Node, ...]:
        return () if _has_no_slope(node) or node in trainable else node.parents + node.controls

    if term.has_gradient_path and not trainable.isdisjoint(reach([term], earlier)):
        return None
    behind = ancestors([term], with_controls=True)
    dependent = in_order(descendants(trainable & behind, behind))
    return next((node for node in dependent if _has_no_slope(node) or not node.has_gradient_path), None)


def flat_second_derivatives(trace: Trace) -> Iterator[Flaw]:
    """Yield the activation that makes a second derivative in the loss zero, whatever else its term holds."""
    derivatives = (node for node in ancestors([trace.loss] if trace.loss else []) if node.attributes.is_zero)
    for behind in (in_order(ancestors([node])) for node in in_order(derivatives)):
        activations = [node for node in behind if node.is_named_activation]
        has_a_slope = any(node.function == "grad" and not node.attributes.is_zero for node in behind)
        if has_a_slope and activations and all(node.function in functions.PIECEWISE_LINEAR for node in activations):
            yield Flaw(Cause.NO_CURVATURE, activations[0])


def idle_terms(trace: Trace, trainable: set[Node]) -> Iterator[Flaw]:
    """Yield where a term of the loss loses its gradient. A baseline is subtracted with none on purpose."""
    terms = list(_terms(trace.loss)) if trace.loss else []
    for term, is_subtracted in terms:
        if (cut := _cut_in(term, trainable)) is None or cut.attributes.is_zero:
            continue
        is_a_baseline = is_subtracted and (cut.function in _CUTS or not _has_no_slope(cut))
        if len(terms) > 1 and not (is_a_baseline or cut.attributes.is_sample):
            yield Flaw(_CUTS.get(cut.function, Cause.CUT_TERM), cut)


def samples_without_gradients(trace: Trace, trainable: set[Node]) -> Iterator[Flaw]:
    """Yield each learned distribution's sample that the loss uses, unless a policy gradient makes up for it.

    That is the sample's log-probability, which alone leads back to the distribution, times a fixed reward.
    """
    steps = [node for node in trace.nodes if node.attributes.is_sample]
    drawn = [node for node in steps if not any(each.attributes.is_sample for each in node.consumers)]
    used = ancestors(trace.ends) if drawn else set()
    for sample in (node for node in drawn if node in used and not trainable.isdisjoint(ancestors([node]))):
        means = set(map(before_moves, ancestors([sample], after=sample.index - _SAMPLING_STEPS))) - {sample}
        means |= {before_moves(each) for node in means for each in node.parents}
        after = descendants([sample], used)
        gaps = (node for node in after if node.function in functions.DIFFERENCES and node.has_gradient_path)
        scores = descendants((node for node in gaps if not means.isdisjoint(map(before_moves, node.parents))), used)
        products = (node for node in scores if node.role is Role.PRODUCT)
        is_weighted = any(not each.has_gradient_path for node in products for each in node.parents)
        if not is_weighted and (not scores or any(node.role is Role.WEIGHT for node in after - scores)):
            yield Flaw(Cause.SAMPLED, sample)


def _only_moves(node: Node) -> bool:
    return node.role in (Role.MOVE, Role.CONCATENATION)


def _is_a_mask(node: Node) -> bool:
    onward = reach([node], lambda each: each.consumers if each.role in _MASKING_ROLES else ())
    return any(each.role in (Role.SOFTMAX, Role.ATTENTION) for each in onward)


def raw_inputs(trace: Trace) -> Iterator[Flaw]:
    """Yield where any input but the main one swamps the first layer that it meets, unless it is a mask or an angle."""
    for node, reading in trace.readings.values.items():
        is_an_input = node.role is Role.INPUT or not node.is_continuous
        if not is_an_input or node is trace.main.entry or not reading.moments.rms > _RAW_INPUT:
            continue
        carried = reach([node], lambda each: filter(_only_moves, each.consumers))
        met = {user for each in carried for user in each.consumers if user.weight_depth} - carried
        for layer in in_order(met):
            is_hidden = any(each.role is Role.WEIGHT for each in descendants([layer]) - {layer})
            is_a_wave = any(each.function in _WAVES for each in users(layer))
            if is_hidden and not (is_a_wave or _is_a_mask(layer)) and trace.readings.rms(layer) > _SWAMPED:
                yield Flaw(Cause.RAW_INPUT, layer, reading.moments)
