"""How a model is put together: what depends on what, and whether its loss suits it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from actlab.analysis.rules.ends import SOFTMAX_BEFORE_LOSS
from actlab.analysis.rules.models import ModelTest
from actlab.analysis.rules.rule import Rule, Symptom
from actlab.records.findings import FAULT, WARNING
from actlab.records.measurement import Profile
from actlab.records.models import ModelFacts
from actlab.records.wiring import Cause


class Words(NamedTuple):
    """`evidence` is a template over the function's name and a miswiring's numbers. No `advice` means the rule's."""

    evidence: str
    advice: str | None = None
    severity: str = FAULT


def _symptoms(words: Mapping[Cause, Words], facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    for each in facts.miswirings:
        if said := words.get(each.cause):
            evidence = said.evidence.format(*each.numbers, function=each.function)
            yield Symptom(each.layer, said.severity, evidence, each.site, said.advice, line=each.line)


def wiring_test(words: Mapping[Cause, Words]) -> ModelTest:
    return ModelTest(partial(_symptoms, words))


_MIXING = {
    Cause.RESHAPE: Words(
        "One sample's output depends on another sample: this {function} deals a sample's values out to others.",
        "Move the batch's axis first with transpose or permute, and only then reshape.",
    ),
    Cause.OVER_THE_BATCH: Words("One sample's output depends on other samples: this {function} runs along the batch."),
    Cause.POOLED_BATCH: Words(
        "One sample's output depends on other samples: this {function} is taken over the batch.",
        "Take it over the axis of the steps or the features, such as dim=1.",
    ),
    Cause.POOLED_ROWS: Words(
        "Each row's output depends on other rows: this {function} takes the input's rows as the items of one set.",
        "If the rows are separate samples, take it over the features, with dim=1.",
        WARNING,
    ),
    Cause.LEFT_SORTED: Words(
        "One sample's output meets another sample's label: this {function} sorts the batch, and it is never put back.",
        "Undo the sort on the output with output[order.argsort()], or pack with enforce_sorted=False.",
    ),
    Cause.OVER_THE_ROWS: Words(
        "Each row's output depends on other rows: this {function} takes the input's rows as the steps of one sequence.",
        "If the rows are separate samples, give the layer (batch, steps, features) with batch_first=True.",
        WARNING,
    ),
}
_LEAKS = {
    Cause.SEES_AHEAD: Words("An output can read its own label, a later input: this {function} lets it see ahead."),
    Cause.UNSHIFTED: Words(
        "An output can read its own label: the labels that this {function} is given are the latest inputs themselves.",
        "Shift the labels one step, so that each output predicts the next input: inputs[:, :-1] and labels[:, 1:].",
    ),
}
_MISMATCHES = {
    Cause.BROADCAST: Words(
        "Shapes ({0}, 1) and ({0},) meet in this {function}, and give ({0}, {0}): every value meets every other.",
        "Give the output and the targets the same shape, with squeeze(1) on the one that has an axis too many.",
    ),
    Cause.OUT_OF_REACH: Words(
        "This {function} reaches only from {0:g} to {1:g}, but the targets run from {2:.3g} to {3:.3g}.",
        "Remove the last activation, or scale the targets into that range.",
    ),
    Cause.NO_PROBABILITIES: Words(
        "This {function} takes targets from {0:g} to {1:g}, but they run from {2:.3g} to {3:.3g}.",
        "Scale the targets into that range.",
    ),
    Cause.NARROW_LOGITS: Words("The logits come from this {function}, which keeps them from {0:g} to {1:g}."),
    Cause.CLIPPED_LOGITS: Words(
        "The logits come from this {function}, which has no slope below zero: a class that goes there stops learning."
    ),
    Cause.NO_LOGARITHMS: Words(
        "This {function} takes logarithms of probabilities, but is given positive values.",
        "End the model with log_softmax, or use cross_entropy, which takes logits.",
    ),
}
IDLE_TERMS = wiring_test(
    {
        Cause.NO_CURVATURE: Words(
            "A term of the loss gives no gradient: it holds a second derivative, and that of this {function} is zero.",
            "Use a smooth activation, such as tanh, SiLU or sin.",
        ),
        Cause.SAMPLED: Words(
            "No gradient passes from this random sample back to the layers that give its mean and deviation.",
            "Use rsample() in place of sample(), or mean + deviation * torch.randn_like(mean).",
        ),
        Cause.CUT_TERM: Words(
            "A term of the loss gives no gradient: none passes back through this {function}.",
            "Compute the term from the outputs themselves: with no argmax, threshold or no_grad(), and with "
            "create_graph=True in any autograd.grad.",
        ),
        Cause.EXPORTED_TERM: Words(
            "A term of the loss gives no gradient: this {function}() turns it into a constant.",
            "Add the tensor itself to the loss, join several with torch.stack, and keep plain numbers for logging.",
        ),
        Cause.DETACHED_TERM: Words(
            "A term of the loss gives no gradient: it is detached here.", "Remove the detach(), or the term.", WARNING
        ),
    }
)

MIXED_SAMPLES = Rule(
    "mixed_samples",
    "Check its axis: set batch_first=True, or take the softmax over the last axis.",
    gist="one sample's output depends on other samples",
    always=(wiring_test(_MIXING),),
    remedy=None,
)
LABEL_LEAK = Rule(
    "label_leak",
    "Hide later steps: use a causal mask and a softmax over the keys, pad a convolution on the left, or recur one way.",
    gist="an output can read its own label",
    always=(wiring_test(_LEAKS),),
    remedy=None,
)
LOSS_MISMATCH = Rule(
    "loss_mismatch",
    "Remove the last activation, and give the loss the last layer's own outputs.",
    gist="the output doesn't suit the loss",
    always=(wiring_test(_MISMATCHES),),
    remedy=None,
    moot_after=(SOFTMAX_BEFORE_LOSS,),
)
_ONE_MAP = Words("No activation lies between any of the {0} layers, so they are one linear map.", severity=WARNING)
LINEAR_NETWORK = Rule(
    "linear_network",
    "Put an activation, such as ReLU, after each layer but the last, and use its result.",
    gist="no activation lies between the layers",
    always=(wiring_test({Cause.LINEAR: _ONE_MAP}),),
    remedy=None,
)
