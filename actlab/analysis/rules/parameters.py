"""Parameters that can't learn."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from actlab.analysis.rules.models import ModelTest, some_of
from actlab.analysis.rules.rule import GRADIENT, Rule, Symptom
from actlab.analysis.rules.wiring import IDLE_TERMS
from actlab.records.findings import FAULT, WARNING
from actlab.records.measurement import Measurement, Profile
from actlab.records.models import ModelFacts, Parameter, Status
from actlab.records.repairs import Remedy

_SMALL_PART = 0.02  # of the trainable numbers: a dead part this small, such as one gate, costs little


def _with(facts: ModelFacts, *statuses: Status) -> list[Parameter]:
    return [each for each in facts.parameters if each.status in statuses]


def _names(parameters: Sequence[Parameter]) -> tuple[str, ...]:
    return tuple(each.name for each in parameters)


def _listed(parameters: Sequence[Parameter]) -> str:
    return some_of(_names(parameters), "parameter")


def _share(facts: ModelFacts, parameters: Sequence[Parameter]) -> float:
    trainable = [each for each in facts.parameters if each.status is not Status.FROZEN]
    return sum(math.prod(each.shape) for each in parameters) / max(1, sum(math.prod(each.shape) for each in trainable))


def _all_frozen(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    frozen, idle = _with(facts, Status.FROZEN), _with(facts, Status.UNUSED)
    if frozen and len(frozen) + len(idle) == len(facts.parameters):
        evidence = f"Every parameter that reaches the loss is frozen: {_listed(frozen)}."
        yield Symptom(0, FAULT, evidence, frozen[0].name)


def _detached(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if cut_off := _with(facts, Status.DETACHED):
        first = cut_off[0]
        evidence = f"The values are detached from the graph here, so no gradient can reach {_listed(cut_off)}."
        yield Symptom(first.layer, FAULT, evidence, first.cause or first.name)


def _unregistered(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if hidden := _with(facts, Status.UNREGISTERED):
        evidence = (
            f"It uses {len(hidden):,} trainable tensor(s) that model.parameters() lacks, so no optimiser gets them."
        )
        advice = "Keep layers in an nn.ModuleList or nn.ModuleDict, and tensors in an nn.Parameter."
        yield Symptom(hidden[0].layer, WARNING, evidence, hidden[0].cause or ":forward", advice)


def _unused(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if unused := _with(facts, Status.UNUSED):
        evidence = f"The loss doesn't depend on {_listed(unused)}: unused, and so without a gradient."
        yield Symptom(unused[0].layer, WARNING, evidence, unused[0].name)


def _stuck_zeros(facts: ModelFacts) -> list[Parameter]:
    return [each for each in _with(facts, Status.DEAD) if each.is_zero and each.multiplies]


def _zero_factors(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if zeros := _stuck_zeros(facts):
        why = "each keeps the gradient from the other" if len(zeros) > 1 else "no gradient gets through what follows"
        evidence = f"{_listed(zeros)} {'are' if len(zeros) > 1 else 'is'} all zero, and will stay so: {why}."
        yield Symptom(zeros[0].layer, FAULT, evidence, zeros[0].name, parameters=_names(zeros))


def _no_gradient(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    dead = _with(facts, Status.DEAD)
    if dead and not _stuck_zeros(facts) and not any(each.cause for each in dead):
        evidence = f"The gradient of {_listed(dead)} is exactly zero."
        severity = FAULT if not _with(facts, Status.OK) else WARNING
        yield Symptom(dead[0].layer, severity, evidence, dead[0].name)


def _behind_dead_units(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    dead = [each for each in _with(facts, Status.DEAD) if each.cause]
    if dead and not _stuck_zeros(facts):
        evidence = f"Every unit here is dead, with no slope for any input, so no gradient reaches {_listed(dead)}."
        yield Symptom(dead[0].layer, FAULT if _share(facts, dead) > _SMALL_PART else WARNING, evidence, dead[0].cause)


def _copies(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    copied = [each for each in facts.parameters if each.is_mostly_copies]
    if lasting := [each for each in copied if not each.copies_part]:
        evidence = f"The units of {_listed(lasting)} are copies of one another, with the same gradient: they stay so."
        yield Symptom(lasting[0].layer, FAULT, evidence, lasting[0].name, parameters=_names(lasting))
    elif constant := [each for each in copied if not each.is_zero]:
        evidence = f"The units of {_listed(constant)} start as copies of one another."
        yield Symptom(constant[0].layer, WARNING, evidence, constant[0].name, parameters=_names(constant))


def _stuck_layers(with_zeros: bool, advice: str, measurement: Measurement) -> Iterator[Symptom]:
    if measurement.stuck is None or measurement.layout.has_zero_weights != with_zeros:
        return
    stuck = measurement.stuck.mean(axis=0) > 0.5
    if stuck.any():
        evidence = f"The skip carries the gradient, but no weight gets one in {stuck.sum():,} of {len(stuck):,} layers."
        yield Symptom(int(stuck.argmax()), FAULT if stuck.mean() > 0.5 else WARNING, evidence, advice=advice)


_ZERO_BRANCHES = partial(_stuck_layers, True, "Keep a gain of 0 for the last linear map of a branch alone.")
_CUT_BRANCHES = partial(
    _stuck_layers,
    False,
    "Look in the branch for a factor of 0, which isn't learned here, or an activation that is flat for every input. "
    "To start a branch at zero, give its last linear map gain=0.",
)
BEHIND_DEAD_UNITS = ModelTest(_behind_dead_units)
MUCH_BEHIND_DEAD_UNITS = ModelTest(
    lambda facts, profile: (each for each in _behind_dead_units(facts, profile) if each.severity == FAULT)
)

FROZEN = Rule(
    "frozen",
    "Call requires_grad_(True) on the parameters that should learn.",
    gist="every parameter is frozen",
    blocks=(GRADIENT,),
    always=(ModelTest(_all_frozen),),
    remedy=None,
)
DETACHED = Rule(
    "detached",
    "Remove the detach(), .data, no_grad() or trip through NumPy. If it is meant, freeze the parameters before it.",
    gist="the gradient is cut off on its way back",
    blocks=(GRADIENT,),
    always=(ModelTest(_detached),),
    remedy=None,
)
UNUSED_PARAMETERS = Rule(
    "unused_parameters",
    "Use them in forward() and in the loss, or else remove or freeze them.",
    gist="some parameters are never trained",
    at_start=(ModelTest(_unused),),
    always=(ModelTest(_unregistered),),
    remedy=None,
)
ZERO_FACTORS = Rule(
    "zero_factors",
    "Draw all but the last of them at random.",
    gist="weights that start at zero keep each other there",
    blocks=(GRADIENT,),
    always=(ModelTest(_zero_factors), _ZERO_BRANCHES),
    remedy=Remedy.WAKE_ZEROS,
)
NO_GRADIENT = Rule(
    "no_gradient",
    "Look after them for a step with no slope, such as round, sign or a product with zero, or try other inputs.",
    gist="a gradient is exactly zero",
    blocks=(GRADIENT,),
    always=(IDLE_TERMS,),
    at_start=(ModelTest(_no_gradient), _CUT_BRANCHES),
    remedy=None,
)
COPIED_UNITS = Rule(
    "copied_units",
    "Draw the weights at random, in place of a constant.",
    gist="a layer's units are copies of one another",
    at_start=(ModelTest(_copies),),
    remedy=Remedy.PART_COPIES,
)
