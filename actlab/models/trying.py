"""From a user's model to a trial's result: whether it learns, at what rate, and whether that rate carries over."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from actlab.analysis import rates, scaling
from actlab.analysis.rules.inputs import CHAOTIC
from actlab.analysis.rules.wiring import LABEL_LEAK, MIXED_SAMPLES
from actlab.errors import ActlabError
from actlab.models.arguments import as_recorded
from actlab.models.probing import judged_result
from actlab.models.repairing import RepairSearch
from actlab.models.requests import ModelRequest
from actlab.pytorch import layer_changes
from actlab.pytorch.editing import edited_values, named_parameters
from actlab.pytorch.examination import examine
from actlab.pytorch.fitting import Trainee, check_optimiser, own_rate
from actlab.pytorch.passes import Setup
from actlab.records.findings import FAULT, Finding
from actlab.records.measurement import Progress
from actlab.records.tables import Row
from actlab.records.trials import Descent
from actlab.records.wiring import Cause
from actlab.results.kinds import ProbeResult, TrialResult
from actlab.results.provenance import versions

MOST_STEPS, _SEARCH, _LONGER = 200, 120, 40
_HOPELESS = (Cause.OUT_OF_REACH, Cause.NO_CURVATURE, Cause.NO_LOGARITHMS, Cause.BROADCAST)
_UNSEEN_BY_A_TRIAL = (MIXED_SAMPLES.kind, LABEL_LEAK.kind)  # such a model fits one batch well
_USUAL_RATE = 1e-3
_GENTLER = 30  # times under the rate to use: one layer's change then hardly alters what the next is given
_MEMORISED = "It fits these very inputs, but not ones that differ from them by a tenth, so it only memorises the batch."


class _Budget:
    """Counts the steps that a trial takes, and reports its progress."""

    def __init__(self, progress: Progress | None) -> None:
        self.spent, self._progress = 0, progress

    @property
    def left(self) -> int:
        return MOST_STEPS - self.spent

    def descend(self, trainee: Trainee, rate: float, steps: int) -> Descent:
        descent = trainee.descend(rate, steps)
        self.spent += min(descent.steps, steps)
        if self._progress:
            self._progress(self.spent, MOST_STEPS)
        return descent

    def search(self, trainee: Trainee, steps: int, until: Callable[[Descent], bool] | None = None) -> list[Descent]:
        start = rates.first_rung(trainee.natural_rate())
        return rates.search(lambda rate, steps: self.descend(trainee, rate, steps), start, steps, until)


def _trainee(request: ModelRequest, optimiser: Any) -> Trainee:
    subject = next(request.subjects())
    optimiser = optimiser or subject.optimiser or "adam"
    check_optimiser(optimiser, subject)
    return Trainee(subject, optimiser)


def _after_fix(trainee: Trainee, request: ModelRequest, budget: _Budget) -> Iterator[str]:
    """Yield a note on whether the model learns after `fix`, if that has any edit to make."""
    if edits := RepairSearch(trainee.subject, request, frozenset(), frozenset()).best().plan.edits.values():
        values = edited_values(named_parameters(trainee.subject.model), [each.instruction() for each in edits])
        left = budget.left
        if any(map(rates.learns, budget.search(replace(trainee, values=values), left, until=rates.learns))):
            yield "After `fix`, it learns."
        else:
            yield f"After `fix`, it doesn't learn within the {left} steps that were left."


def _unexplained(best: Descent) -> Finding:
    evidence = f"The least loss at any rate is {best.last:.3g}, from {best.losses[0]:.3g}, and a probe finds no fault."
    advice = "Try a smaller batch, and check that the inputs differ and that the loss compares the right things."
    return Finding("not_learning", 0, "the model", FAULT, evidence, advice)


class _Outcome(NamedTuple):
    """What training on the batch shows. A model that doesn't learn has no `rate`."""

    descents: list[Descent]
    rate: float | None
    findings: list[Finding]
    notes: list[str]


def _probe(trainee: Trainee, request: ModelRequest) -> tuple[ProbeResult, bool]:
    """Return the probe's result, and whether the wiring keeps the model from learning, however far its loss falls."""
    examination = examine(trainee.subject, Setup())
    if examination.shown.run.loss_value is None:
        raise ActlabError("a trial needs a real loss. Give loss=, or have the function return (model, inputs, loss).")
    return judged_result([examination], request), any(each.cause in _HOPELESS for each in examination.facts.miswirings)


def _train(trainee: Trainee, request: ModelRequest, budget: _Budget) -> _Outcome:
    probed, is_hopeless = _probe(trainee, request)
    if is_hopeless:
        return _Outcome(budget.search(trainee, 2 * rates.STEPS), None, probed.findings, [])
    is_chaotic = any(each.kind == CHAOTIC.kind and each.severity == FAULT for each in probed.findings)
    may_be_fixed = any(each.has_command for each in probed.findings)
    trainee = replace(trainee, may_memorise=is_chaotic)
    descents = budget.search(trainee, _SEARCH)
    best, evidence = rates.best_of(descents), list(descents)
    if math.isfinite(best.last) and not any(map(rates.fits, descents)):
        evidence.append(budget.descend(trainee, best.rate, _LONGER if may_be_fixed else budget.left - rates.STEPS))
    if any(map(rates.learns, evidence)):
        findings = [each for each in probed.findings if each.kind in _UNSEEN_BY_A_TRIAL]
        if own := own_rate(trainee.optimiser):
            known = next((each for each in descents if each.rate == own), None)
            findings += rates.own_rate_findings(known or budget.descend(trainee, own, rates.STEPS), descents)
        return _Outcome(descents, rates.rate_to_use(descents), findings, [])
    findings = probed.findings if probed.healthy is False else [*probed.findings, _unexplained(best)]
    notes = [_MEMORISED] if any(map(rates.fits, evidence)) else []
    return _Outcome(descents, None, findings, [*notes, *(_after_fix(trainee, request, budget) if may_be_fixed else ())])


class _Scaling(NamedTuple):
    rows: list[Row]
    findings: list[Finding]
    notes: list[str]


def _vary(
    request: ModelRequest, optimiser: Any, argument: str, values: Sequence[float], first: Trainee, rate: float | None
) -> _Scaling:
    """Measure each layer's change at each value. A builder's own rate may depend on the value, and keeps doing so."""
    base = own_rate(first.optimiser)
    gentle = (rate or base or _USUAL_RATE) / _GENTLER

    def built(value: float) -> Trainee:
        return _trainee(replace(request, arguments={**request.arguments, argument: value}), optimiser)

    def changes_of(trainee: Trainee) -> dict[str, float]:
        own = own_rate(trainee.optimiser)
        return measure(trainee, gentle * own / base if own and base else gentle)

    first_names, next_names = (named_parameters(each.subject.model).keys() for each in (first, built(values[1])))
    measure = layer_changes.layer_changes if first_names == next_names else layer_changes.group_changes
    changes = scaling.comparable({value: changes_of(built(value)) for value in values})
    if not all(changes.values()):
        raise ActlabError(f"over: no layer changed by a finite amount at every {argument}, so none can be compared")
    powers = scaling.powers(changes)
    rows: list[Row] = [
        {"stack": request.name, "value": float(value), "site": name, "change": size, "power": powers[name]}
        for value, layers in changes.items()
        for name, size in layers.items()
    ]
    notes = []
    if (steepest := max(powers.values())) > scaling.OFF:
        notes = [f"As the model stands, multiply the whole rate by {scaling.factor(argument, values[0], steepest)}."]
    return _Scaling(rows, scaling.scaling_findings(argument, values[0], powers), notes)


def try_model(
    request: ModelRequest, optimiser: Any, over: Mapping[str, Sequence[float]], progress: Progress | None
) -> TrialResult:
    first = replace(request, arguments={**request.arguments, **{name: values[0] for name, values in over.items()}})
    trainee, budget, label = _trainee(first, optimiser), _Budget(progress), request.name
    outcome, scaled = _train(trainee, first, budget), _Scaling([], [], [])
    for argument, values in over.items():
        scaled = _vary(request, optimiser, argument, values, trainee, outcome.rate)
    findings, learns = (*outcome.findings, *scaled.findings), outcome.rate is not None
    losses: list[Row] = [
        {"stack": label, "rate": each.rate, "step": step, "loss": loss}
        for each in outcome.descents
        for step, loss in enumerate(each.losses)
    ]
    rows = {"rates": losses, "scaling": scaled.rows}
    name = trainee.optimiser if isinstance(trainee.optimiser, str) else type(trainee.optimiser).__name__
    config = {"trial": request.source, "optimizer": name, "seed": request.keys.seed}
    config |= {key: value for key, value in (("args", as_recorded(request.arguments)), ("over", dict(over))) if value}
    return TrialResult(
        name=f"trial-{label}",
        config=config,
        seed_numbers=request.keys.seed_numbers,
        versions=versions(),
        fingerprint=hashlib.sha256(repr((config, rows)).encode()).hexdigest()[:16],
        notes=(*outcome.notes, *scaled.notes),
        private_paths=request.private_paths(),
        step_counts={label: budget.spent},
        found={label: findings},
        verdict=learns and not any(each.severity == FAULT for each in findings),
        rows=rows,
        learns=learns,
        rate=outcome.rate,
        rate_range=rates.working_range(outcome.descents) if learns else None,
        carries_over=not scaled.findings if over else None,
    )
