"""A model's inputs, its head and its loss."""

import math
from collections.abc import Iterator

import numpy as np

from actlab.analysis.rules.models import ModelTest, some_of
from actlab.analysis.rules.rule import Rule, Symptom
from actlab.decimals import format_number
from actlab.records.findings import FAULT, WARNING
from actlab.records.measurement import Columns, Profile
from actlab.records.models import Head, ModelFacts, Status
from actlab.records.repairs import Remedy
from actlab.records.wiring import Cause

_EXCESS_WARNING, _EXCESS_FAULT = 10, 25  # nats of first loss over what is due
_SIZE_WARNING, _SIZE_FAULT = 10, 100  # outputs over the targets' size, or over 1
_LARGE_GAIN = 2
_HOPELESS = 10  # times the limit for a fault
_LARGE_INPUT, _SMALL_INPUT = 20, 0.01
_HUGE_INPUT = 200  # beside a signal of size 1, as raw time steps are
_LARGE_ROW, _FAINT_SIGNAL, _FLAT = 5, 0.02, 0.6


def _rms(columns: Columns) -> float:
    return float(np.sqrt(columns["var"].floats()[0, 0] + columns["mean"].floats()[0, 0] ** 2))


def _is_unscaled(facts: ModelFacts, profile: Profile) -> bool:
    """Inputs far from a size of 1, where the first layer doesn't make up for it."""
    size, first = _rms(profile.entering), profile.columns
    if facts.input_site is None or not size:
        return False
    if size > _LARGE_INPUT:
        most_flat = _FLAT + np.ravel(profile.layout.flat_by_design)[0] / 2
        return _rms(first) > _LARGE_ROW or first["saturated"].floats()[0, 0] > most_flat
    return size < _SMALL_INPUT and first["signal_var"].floats()[0, 0] < _FAINT_SIGNAL * _SMALL_INPUT


def _unscaled_inputs(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if _is_unscaled(facts, profile):
        mean, std = profile.entering["mean"].floats()[0, 0], math.sqrt(profile.entering["var"].floats()[0, 0])
        evidence = (
            f"The inputs are unscaled, with a mean of {format_number(mean)} and a deviation of {format_number(std)}."
        )
        severity = (facts.head and _severity(facts.head)) or WARNING
        yield Symptom(0, severity, evidence, facts.input_site)


def _other_unscaled_inputs(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    for each in (each for each in facts.miswirings if each.cause is Cause.RAW_INPUT):
        mean, std = map(format_number, each.numbers)
        evidence = f"An input that meets this layer is unscaled, with a mean of {mean} and a deviation of {std}."
        severity = FAULT if math.hypot(*each.numbers) > _HUGE_INPUT else WARNING
        yield Symptom(each.layer, severity, evidence, each.site, line=each.line)


def _excess(head: Head) -> tuple[float, float]:
    """A reading over the limit for a warning, and over that for a fault."""
    if head.classes:
        excess = head.first_loss - math.log(head.classes)
        return excess / _EXCESS_WARNING, excess / _EXCESS_FAULT
    size = head.rms / max(1, head.target_rms)
    return size / _SIZE_WARNING, size / _SIZE_FAULT


def _severity(head: Head) -> str | None:
    over_warning, over_fault = _excess(head)
    return FAULT if over_fault > 1 else WARNING if over_warning > 1 else None


def _large_output(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    head = facts.head
    if head is None or (severity := _severity(head)) is None:
        return
    what = f"The outputs are far too large, at a size of {format_number(head.rms)}"
    if head.classes:
        loss = f"the first loss {'is' if head.has_labels else 'will be about'} {format_number(head.first_loss)}"
        what = f"The logits are far too large: {loss}, where an even guess gives {math.log(head.classes):.1f}"
    advice = None
    if head.weight is None:
        why = "they come from no weights of their own, but from values that are large or scaled up"
        advice = "Start any scale on the logits smaller, or any temperature larger; or end with a linear layer."
    elif head.later_factor > _LARGE_GAIN:
        why = f"they are multiplied by {format_number(head.later_factor)} after the head"
    elif head.is_mostly_bias:
        why = f"the head's bias has a size of {format_number(head.bias_rms)}"
    elif head.is_tied:
        why = f"the head is tied to the embedding {head.weight}, whose values are too large for a head"
    elif head.gain > _LARGE_GAIN:
        why = f"the head's weights, {head.weight}, are {format_number(head.gain)} times 1/sqrt(fan_in)"
    elif _is_unscaled(facts, profile):
        why, advice = "the inputs are unscaled", UNSCALED_INPUTS.advice
    else:
        why = "what reaches the head is already large"
        severity = FAULT if _excess(head)[1] > _HOPELESS else WARNING  # short of that, the trunk's rules judge it
    weights = (head.weight,) if head.weight else ()
    yield Symptom(profile.depth - 1, severity, f"{what}. The cause is that {why}.", head.site, advice, weights)


def _softmax_before_loss(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if found := facts.squashing:
        its_own = f"logits, and applies a {found.function} itself"
        takes = its_own if found.takes_logits else "logarithms of probabilities"
        evidence = f"A {found.function} feeds {found.loss}, which takes {takes}."
        yield Symptom(profile.depth - 1, FAULT, evidence, found.site)


def _lone_value(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    """Off the trunk it may be meant, as with one token, and matters only if it leaves parameters without a gradient."""
    found = facts.lone_value
    if found and (found.is_on_the_trunk or any(each.status is Status.DEAD for each in facts.parameters)):
        sites = profile.layout.sites
        layer = sites.index(found.site) if found.site in sites else profile.depth - 1
        evidence = f"{found.function} is taken over a single value, so every input gives the same result."
        yield Symptom(layer, FAULT if found.is_on_the_trunk else WARNING, evidence, found.site)


def _eval_mode(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if norms := facts.untrained_norms:
        evidence = (
            f"In eval() mode, {some_of(norms, 'batch norm')} with no statistics yet will normalise nothing. "
            "The tables show that mode, and the verdict is for training mode."
        )
        yield Symptom(0, WARNING, evidence, norms[0])


UNSCALED_INPUTS = Rule(
    "unscaled_inputs",
    "Standardise the inputs: subtract their mean, and divide by their deviation.",
    gist="the inputs are far from a size of 1",
    at_start=(ModelTest(_unscaled_inputs), ModelTest(_other_unscaled_inputs)),
    remedy=None,
    explains_others=True,
)
LARGE_OUTPUT = Rule(
    "large_output",
    "Draw the head's weights at a deviation of 1/sqrt(fan_in), or less.",
    gist="the outputs start far too large",
    at_start=(ModelTest(_large_output),),
    remedy=Remedy.SHRINK_HEAD,
)
SOFTMAX_BEFORE_LOSS = Rule(
    "softmax_before_loss",
    "Remove the softmax or sigmoid, and give the logits to cross_entropy or binary_cross_entropy_with_logits.",
    gist="the loss is given probabilities in place of logits",
    always=(ModelTest(_softmax_before_loss),),
    remedy=None,
)
LONE_VALUE = Rule(
    "lone_value",
    "Check its axis, or remove it. For one output, use a sigmoid or binary_cross_entropy_with_logits.",
    gist="a norm or softmax over one value gives a constant",
    always=(ModelTest(_lone_value),),
    remedy=None,
)
EVAL_MODE = Rule(
    "eval_mode",
    "Call model.train() before training or probing.",
    gist="batch norm is in eval() mode before any training",
    always=(ModelTest(_eval_mode),),
    remedy=None,
)
