"""What a pass shows of a model's head, its loss and its recurrent layers."""

import math
from collections.abc import Callable, Iterator

from actlab.pytorch.layouts import fan_in
from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import moments
from actlab.records.models import Head, LoneValue, Memory, Squashing
from actlab.traces.attributes import Logits, Recurrence
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, before_moves, descendants, in_order
from actlab.traces.wiring import is_a_term

# Each loss, and the function that it must not be given the result of.
_APPLIES_ITS_OWN = dict.fromkeys(("cross_entropy", "log_softmax", "nll_loss"), "softmax")
_APPLIES_ITS_OWN["binary_cross_entropy_with_logits"] = "sigmoid"
_LOGARITHMS = ("log", "log_softmax", "logsumexp")
_AMPLIFIED = 100
_LOOP_STEPS = 100
_MANY_STEPS = 0.25


def _rms(run: Pass, names: list[str]) -> float:
    return moments(run.parameters[names[0]]).rms if names else 0.0


def _written_cross_entropy(run: Pass, head: Node) -> float | None:
    """Return the loss, if it takes a logarithm of what the head gives, as a cross-entropy written by hand does."""
    after_head = descendants([head], ancestors([run.loss])) if run.loss else ()
    is_logarithmic = any(node.function in _LOGARITHMS for node in after_head)
    return run.loss_value if is_logarithmic and run.loss_value is not None and run.loss_value >= 0 else None


def head_of(run: Pass) -> Head | None:
    output = next((each for each in reversed(run.main.body) if each in run.readings.values), None)
    node = run.main.head or output
    if node is None or output is None:
        return None
    if run.blowup and (run.blowup[0].index <= output.index or run.blowup[1].holder == "backward"):
        return None
    by_classes = next(filter(None, (each.attributes.logits for each in in_order(descendants([node])))), None)
    weights = node.parameters("weight") if run.main.head else []
    if not (weights or by_classes):
        return None
    logits = by_classes or (run.logits if run.targets is None else None)  # a real loss without classes is a regression
    if logits and not logits.has_labels and (written := _written_cross_entropy(run, node)) is not None:
        logits = Logits(min(written, logits.loss), logits.classes, has_labels=True)
    rms = run.readings.rms(output)
    return Head(
        site=node.site,
        weight=next(iter(weights), None),
        gain=_rms(run, weights) * math.sqrt(fan_in(node)),
        is_tied=run.is_tied(node),
        rms=rms,
        bias_rms=_rms(run, node.parameters("bias")),
        later_factor=rms / (run.readings.rms(node) or rms or 1),
        classes=logits.classes if logits and logits.classes > 1 else 0,
        first_loss=logits.loss if logits else math.nan,
        has_labels=bool(logits and logits.has_labels),
        target_rms=max(run.targets or [0.0]),
    )


def squashing_of(run: Pass) -> Squashing | None:
    for node in run.nodes:
        if node.function in _APPLIES_ITS_OWN and node.parents:
            given = before_moves(node.parents[0])
            only_picks = node.function == "nll_loss" and not is_a_term(node, run)
            if given.function == _APPLIES_ITS_OWN[node.function] and not only_picks:
                return Squashing(given.site, given.function, node.function, node.function != "nll_loss")
    return None


def lone_value(run: Pass) -> LoneValue | None:
    """One on the trunk, if there is one."""
    trunk, found = set(run.main.path), []
    for node in in_order(ancestors(run.ends)):
        count = node.attributes.logits.classes if node.attributes.logits else node.attributes.normalised
        if count == 1 and node.parents:
            ends_the_trunk = before_moves(node.parents[0]) is before_moves(run.main.path[-1])
            found.append(LoneValue(node.site, node.function, node in trunk or ends_the_trunk))
    return max(found, key=lambda each: each.is_on_the_trunk, default=None)


def _log10_kept(early: float, late: float) -> float:
    return math.nan if not late > 0 else 2 * math.log10(early / late) if early > 0 else -math.inf


def memories_of(run: Pass, layer_of: Callable[[Node], int]) -> Iterator[Memory]:
    gradients = run.readings.gradients
    layers: dict[str, tuple[Node, Recurrence]] = {}  # a layer's first result is its output at every step
    for node in run.nodes:
        if node.attributes.recurrence:
            layers.setdefault(node.module or node.site, (node, node.attributes.recurrence))
    last = [gradients[node] for node, _ in list(layers.values())[-1:] if node in gradients]
    is_read_throughout = any((each.sample != 0).mean() > _MANY_STEPS for each in last)
    for site, (node, found) in layers.items():
        kept = _log10_kept(found.early, found.late)
        yield Memory(site, layer_of(node), found.steps, kept, tuple(node.parameters()), True, is_read_throughout)
    seen = set()
    for loop in run.loops + run.scans:
        # A cell gives two values at each step. The last step's second may have no gradient.
        first, each_step = loop[0], 1 + (loop[0].function == "lstm_cell")
        sizes = [gradients[node].moments.rms for node in loop if node in gradients][-_LOOP_STEPS * each_step :]
        if len(sizes) > 1 and first.site not in seen:
            seen.add(first.site)
            steps, kept = len(sizes) // each_step, _log10_kept(sizes[0], sizes[-1])
            yield Memory(
                first.site, layer_of(loop[-1]), steps, kept, tuple(first.parameters()), first.role is Role.RECURRENT
            )


def amplifier(run: Pass, by_constants: bool) -> tuple[str, float] | None:
    """Return the first site at which the signal has grown far with no weights to make it, and how far it grows there.

    Unless `by_constants`, a product with a constant counts as weights do, since smaller weights undo it exactly.
    """
    given: dict[Node, float] = {}  # the size of the latest weights' results, or 1 if that is more
    growth: dict[Node, float] = {}
    for node in run.nodes:
        size = run.readings.rms(node)
        is_scaled = node.role is Role.ELEMENTWISE and not (node.is_nonlinear or by_constants)
        if is_scaled or node.role in (Role.WEIGHT, Role.EMBEDDING, Role.INPUT, Role.NORM):
            given[node] = max(1.0, size)
        else:
            given[node] = max((given[each] for each in node.parents), default=1.0)
            growth[node] = size / given[node]
    large = [node for node, factor in growth.items() if _AMPLIFIED < factor < math.inf]
    if not large:
        return None
    return large[0].site, max(growth[node] for node in large if node.module == large[0].module)
