"""From a user's model to a trial's result: whether it learns, at what rate, and whether that rate carries over."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from actlab.analysis import rates
from actlab.analysis.rules.inputs import CHAOTIC
from actlab.errors import ActlabError
from actlab.models.arguments import as_recorded
from actlab.models.probing import judged_result
from actlab.models.repairing import RepairSearch
from actlab.models.requests import ModelRequest
from actlab.models.varying import Variation, vary
from actlab.pytorch.examination import examine
from actlab.pytorch.fitting import Trainee
from actlab.pytorch.isolation import first_parameter
from actlab.pytorch.optimisers import check_optimiser, own_rate
from actlab.pytorch.passes import Setup
from actlab.records.findings import FAULT, Finding
from actlab.records.measurement import Progress
from actlab.records.tables import Row
from actlab.records.trials import Descent
from actlab.records.wiring import Cause
from actlab.results.kinds import ProbeResult, TrialResult
from actlab.results.provenance import versions

MOST_STEPS, _SEARCH, _LONGER, _AFTER_FIX = 200, 120, 40, 80
_HOPELESS = (Cause.OUT_OF_REACH, Cause.NO_CURVATURE, Cause.NO_LOGARITHMS, Cause.BROADCAST)
# Mistakes in the code, which rest on no threshold. A model may fit one batch in spite of them.
_UNSEEN_BY_A_TRIAL = (
    *("mixed_samples", "label_leak", "no_gradient", "detached"),
    *("softmax_before_loss", "loss_mismatch", "linear_network"),
)
_IN_FLOAT16 = "An optimiser's small numbers round to zero in float16. Keep the weights in float32, and use autocast."
_MEMORISED = "It fits these very inputs, but not ones that differ from them by a tenth, so it only memorises the batch."


class _Budget:
    """Counts the steps that a trial takes, and reports its progress."""

    def __init__(self, progress: Progress | None) -> None:
        self.spent, self._progress = 0, progress

    @property
    def left(self) -> int:
        return MOST_STEPS - self.spent

    def descend(self, trainee: Trainee, rate: float, steps: int, warms_up: bool = False) -> Descent:
        descent = trainee.descend(rate, steps, warms_up)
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
        fixed, left = replace(trainee, edits=[each.instruction() for each in edits]), budget.left
        if any(map(rates.learns, budget.search(fixed, left, until=rates.learns))):
            yield "After `fix`, it learns."
        else:
            yield f"After `fix`, it doesn't learn within the {left} steps that were left."


def _unexplained(best: Descent, trainee: Trainee) -> Finding:
    if abs(best.skill) < rates.UNDER_WAY:
        evidence = f"The loss goes from {best.losses[0]:.3g} to a constant output's, {best.last:.3g}, and stays there."
        advice = (
            "Check that the inputs differ, and that no penalty outweighs the rest of the loss. "
            "A narrow bottleneck may only be slow: `actlab monitor` shows whether a full run leaves this plateau."
        )
    elif math.isfinite(best.last):
        evidence = (
            f"At best the loss goes from {best.losses[0]:.3g} to {best.last:.3g}, and yet the batch isn't fitted."
        )
        advice = "Check the loss's sign and what it compares, and try a smaller batch."
    else:
        evidence = "The loss runs away at every rate."
        is_half = str(first_parameter(trainee.subject.model).dtype) == "torch.float16"
        advice = _IN_FLOAT16 if is_half else "Run `monitor` on its training, which names the source of the first NaN."
    return Finding("not_learning", 0, "the model", FAULT, f"{evidence} A probe finds no fault.", advice)


def _collapsed(price: float, best: Descent) -> Finding:
    evidence = (
        f"The posterior collapses. One nat in each sample's code adds {price:.3g} to the loss, "
        f"which is more than the whole loss of {best.last:.3g}."
    )
    advice = "Sum the reconstruction's loss over each sample's values, or give the KL term less weight."
    return Finding("not_learning", 0, "the loss", FAULT, evidence, advice)


class _Outcome(NamedTuple):
    """What training on the batch shows. `learns` is None if it shows neither, and only a learner has a `rate`."""

    learns: bool | None
    descents: list[Descent]
    findings: list[Finding]
    notes: Sequence[str] = ()
    rate: float | None = None


def _probe(trainee: Trainee, request: ModelRequest) -> tuple[ProbeResult, bool]:
    """Return the probe's result, and whether the wiring keeps the model from learning, however far its loss falls."""
    examination = examine(trainee.subject, Setup())
    if examination.shown.run.loss_value is None:
        raise ActlabError("a trial needs a real loss. Give loss=, or have the function return (model, inputs, loss).")
    return judged_result([examination], request), any(each.cause in _HOPELESS for each in examination.facts.miswirings)


def _learned(trainee: Trainee, probed: ProbeResult, descents: list[Descent], rate: float, budget: _Budget) -> _Outcome:
    """Return the outcome for a model that learns, with a judgement of the user's own rate."""
    findings, shown = [each for each in probed.findings if each.kind in _UNSEEN_BY_A_TRIAL], list(descents)
    if own := own_rate(trainee.optimiser):
        if all(each.rate != own for each in descents):
            shown.append(budget.descend(trainee, own, rates.STEPS))
        findings += rates.own_rate_findings(next(each for each in shown if each.rate == own), descents, rate)
    return _Outcome(True, sorted(shown), findings, rate=rate)


def _not_learned(trainee: Trainee, probed: ProbeResult, descents: list[Descent], longer: Descent | None) -> _Outcome:
    """Return the outcome for a model with no noisy code, or with a fault, that hasn't learned."""
    if probed.healthy and longer and rates.is_leaving_a_plateau(longer):
        return _Outcome(None, descents, probed.findings)
    unexplained = [] if probed.healthy is False else [_unexplained(rates.best_of(descents), trainee)]
    notes = [_MEMORISED] if any(map(rates.fits, filter(None, [*descents, longer]))) else []
    return _Outcome(False, descents, [*probed.findings, *unexplained], notes)


def _train(trainee: Trainee, request: ModelRequest, budget: _Budget) -> _Outcome:
    probed, is_hopeless = _probe(trainee, request)
    if is_hopeless:
        return _Outcome(False, budget.search(trainee, 2 * rates.STEPS), probed.findings)
    is_chaotic = any(each.kind == CHAOTIC.kind and each.severity == FAULT for each in probed.findings)
    trainee = replace(trainee, may_memorise=is_chaotic)
    descents = budget.search(trainee, _SEARCH)
    best, rate = rates.best_of(descents), rates.rate_to_use(descents)
    needs_longer = math.isfinite(best.last) and not any(map(rates.fits, descents))

    # A model with a noisy code, such as a VAE, can afford to use it only if a nat costs less than its whole loss.
    price = trainee.price_of_a_nat() if needs_longer or not best.knows_a_constant else None
    affords_a_code = price is not None and price < abs(best.last)
    if price and not (affords_a_code or best.knows_a_constant):  # its skill may be no more than a constant's
        return _Outcome(False, descents, [_collapsed(price, best), *probed.findings])
    is_a_sound_vae = affords_a_code and probed.healthy
    may_be_fixed = any(each.has_command for each in probed.findings) and not is_a_sound_vae
    kept_back = _AFTER_FIX if may_be_fixed else rates.STEPS if own_rate(trainee.optimiser) else 0
    longer, steps = None, max(_LONGER, budget.left - kept_back)
    if needs_longer:
        longer = budget.descend(trainee, rates.rate_for_longer(descents), steps, warms_up=affords_a_code)

    if longer and affords_a_code and rates.pays_for_its_code(longer, best):
        return _learned(trainee, probed, descents, min(rate, longer.rate), budget)  # a higher one may never start
    enough = rates.UNDER_WAY if probed.healthy else rates.FAR
    if any(rates.learns(each, enough) for each in [*descents, longer] if each):
        return _learned(trainee, probed, descents, rate, budget)
    if price and not affords_a_code:
        return _Outcome(False, descents, [_collapsed(price, best), *probed.findings])
    if is_a_sound_vae:
        return _Outcome(None, descents, probed.findings)
    outcome = _not_learned(trainee, probed, descents, longer)
    if outcome.learns is False and may_be_fixed:
        return outcome._replace(notes=[*outcome.notes, *_after_fix(trainee, request, budget)])
    return outcome


def try_model(
    request: ModelRequest, optimiser: Any, over: Mapping[str, Sequence[float]], progress: Progress | None
) -> TrialResult:
    first = replace(request, arguments={**request.arguments, **{name: values[0] for name, values in over.items()}})
    trainee, budget, label = _trainee(first, optimiser), _Budget(progress), request.name
    outcome, scaled = _train(trainee, first, budget), Variation()
    for argument, values in over.items():
        scaled = vary(request, argument, values, trainee, partial(_trainee, optimiser=optimiser), outcome.rate)
    findings, learns = (*outcome.findings, *scaled.findings), outcome.learns
    losses: list[Row] = [
        {"stack": label, "rate": each.rate, "step": step, "loss": loss}
        for each in outcome.descents
        for step, loss in enumerate(each.losses)
    ]
    rows = {"rates": losses, "scaling": list(scaled.rows)}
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
