"""What `tune` tries for a stack, from the smallest change to the largest."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from actlab.analysis.verdict import SAFE_DEPTH
from actlab.config.entries import Entry
from actlab.network.activations import Activation
from actlab.network.formulas import substitute
from actlab.network.properties import has_slope
from actlab.network.stack import Stack
from actlab.records.measurement import Measurement, Profile
from actlab.theory.critical import bisect, critical_point
from actlab.theory.shaping import Rescaling
from actlab.theory.tuning import INIT, Proposal, proposals

Measure = Callable[[Entry], Measurement]

_BRANCH_SCALES = (1, 0.5, 0.25, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-6, 1e-9)  # times 1 / sqrt(branches)
_GAINS = (1.0, 0.5, 0.25)  # the smaller are for what a branch's scale can't reach: saturation, and one-hot attention
_GAIN_DECADES, _GAIN_STEPS = 3, 15


@dataclass(frozen=True)
class Candidate:
    entry: Entry
    change: str = ""  # in words
    stretch: float = 1.0  # as in a Proposal


def rounded(value: float, digits: int = 7) -> float:
    return float(f"{value:.{digits}g}")


def _rescaled(activation: Activation, rescaling: Rescaling) -> tuple[str, dict[str, Any]]:
    """Return a * f(b * x + c) + d as text, and as an entry's fields."""
    a, b, c, d = map(rounded, (rescaling.a, rescaling.b, rescaling.c, rescaling.d))
    inner, outer = (f" {'-' if value < 0 else '+'} {abs(value)}" if value else "" for value in (c, d))
    if activation.source is None:

        def rescaled(x: Any) -> Any:
            return a * activation.value(b * x + c) + d

        fields = {"activation": rescaled, "derivative": lambda x: a * b * activation.slope(b * x + c)}
        return f"{a} * f({b} * x{inner}){outer}", fields
    body = substitute(activation.source, f"{b} * x{inner}")
    formula = f"{a} * {body if activation.builtin else f'({body})'}{outer}"
    return formula, {"activation": formula}


def orthogonal(entry: Entry, gain: float, bias_std: float = 0.0) -> Candidate:
    entry = entry.with_keys(init=INIT, gain=gain, bias_mean=0.0, bias_std=bias_std)
    biases = f" and a bias_std of {bias_std:g}" if bias_std else ""
    return Candidate(entry, f"orthogonal weights with a gain of {gain:.5g}{biases}")


def _proposed(entry: Entry, stack: Stack, proposal: Proposal) -> Candidate:
    weights = orthogonal(entry, rounded(proposal.gain * proposal.stretch), proposal.bias_std)
    if proposal.rescaling:
        b = proposal.rescaling.b / (proposal.stretch if stack.last.norm == "none" else 1)  # a norm undoes it by itself
        formula, fields = _rescaled(stack.activation, replace(proposal.rescaling, b=b))
    elif proposal.leak:
        formula = f"{'prelu' if stack.activation.learned else 'leaky_relu'}(alpha={proposal.leak})"
        fields = {"activation": formula, "derivative": None}
    else:
        return weights
    change = f"{formula} in place of the activation, and {weights.change}"
    return Candidate(replace(weights.entry, **fields), change, proposal.stretch)


def _with_branch_scales(weights: Candidate, scales: list[float]) -> Iterator[Candidate]:
    for scale in scales:
        change = ", and ".join(filter(None, [weights.change, f"each branch times {scale:g} (branch_scale)"]))
        yield Candidate(weights.entry.with_keys(branch_scale=scale), change)


def _gradient_growth(profile: Profile) -> float:
    return float(profile.entering["grad_var"].log10()[0, 0] - profile.columns["grad_var"].log10()[0, -1])


def _last_variance(profile: Profile) -> float:
    return float(profile.columns["var"].log10()[0, -1])


def _levelled(entry: Entry, measure: Measure, read: Callable[[Profile], float]) -> Candidate:
    """Return the weights under which a reading, which is in decades and grows with the gain, is 0."""

    def excess(log_gain: float) -> float:
        measurement = measure(orthogonal(entry, 10**log_gain).entry)
        if math.isnan(reading := read(measurement.median)):
            return 1.0 if any(each.kind != "underflow" for each in measurement.breakdowns) else -1.0
        return reading

    return orthogonal(entry, rounded(10 ** bisect(excess, -_GAIN_DECADES, _GAIN_DECADES, _GAIN_STEPS), 5))


def _by_simulation(entry: Entry, stack: Stack, measure: Measure) -> Iterator[Candidate]:
    """Yield smaller branches where there are skips, and then the gains that level the gradient and the variance."""
    yield Candidate(entry)
    if branches := sum(graph.branches for graph in stack.graphs):
        scales = [rounded(scale / math.sqrt(branches), 3) for scale in _BRANCH_SCALES]
        for weights in (Candidate(entry), *(orthogonal(entry, gain) for gain in _GAINS)):
            yield from _with_branch_scales(weights, scales[:3])
        yield from _with_branch_scales(orthogonal(entry, 1.0), scales[3:])
    yield orthogonal(entry, 1.0)
    if stack.linears:
        yield from (_levelled(entry, measure, read) for read in (_gradient_growth, _last_variance))


def _may_keep_its_weights(stack: Stack) -> bool:
    """Random matrices lose a share of their directions at each layer, and no gain cures that or an unstable point."""
    point = critical_point(stack.activation, stack.last.bias_std)
    is_stable = stack.last.norm != "none" or (point is not None and point.stable)
    return bool(stack.last.residual) or (is_stable and sum(1 / width for width in stack.widths) <= SAFE_DEPTH)


def candidates(entry: Entry, stack: Stack, measure: Measure, has_own_weights: bool) -> Iterator[Candidate]:
    """Yield what simulation finds where the theory doesn't reach, and then the theory's proposals."""
    has_a_theory = stack.activation.elementwise and has_slope(stack.activation)
    if not stack.is_uniform:
        yield from _by_simulation(entry, stack, measure)
    elif has_a_theory and has_own_weights and _may_keep_its_weights(stack):
        yield Candidate(entry)
    if has_a_theory and (stack.is_uniform or not stack.has_skips):
        yield from (_proposed(entry, stack, each) for each in proposals(stack) if 1e-100 < each.gain < 1e100)
