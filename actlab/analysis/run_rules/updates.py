"""Updates that are too small, too large, or not the gradient's."""

import math

import numpy as np

from actlab.analysis.rules.models import some_of
from actlab.analysis.run_rules.rule import (
    PATIENCE,
    RunRule,
    RunSymptom,
    fall,
    is_stalled,
    is_warming_up,
    skill,
)
from actlab.decimals import format_number
from actlab.records.findings import FAULT, WARNING
from actlab.records.runs import Habit, RunLog, WeightStates

_HALF_FORMATS = ("bfloat16", "float16")
_ROUNDED, _ROUNDING_STEPS = 0.5, 10  # the share of a parameter's values that have never changed, after so many steps
_UNDER_EPSILON, _SLOW = 0.8, 0.01  # shares: of the values, and of a weight's size that it moves in PATIENCE steps
_SOME_FALL, _SOME_SKILL = 0.1, 0.3  # past these, small gradients are those of a run that has converged
_SHRUNK, _SHRINKING, _PULL = 0.5, 0.9, 3  # growths, and decay's pull over the gradient's
_STILL, _STILL_UNSURE = 1e-3, 1e-4  # of a weight's size in PATIENCE steps: with a known constant loss, and without
_RUNAWAY, _HOPELESS = 3, 100  # times the first loss
_LARGE_UPDATE = 0.05  # of a weight's size in one step
_LOWER_THE_RATE = "Lower the learning rate ten times, or warm it up. `actlab trial` finds one that works."


def _latest(log: RunLog, steps: int) -> WeightStates | None:
    """Return the weights at the last look, once a run has taken this many steps and reached its rate."""
    return log.looks[-1].weights if log.looks and log.step >= steps and not is_warming_up(log) else None


def _pace(log: RunLog, weights: WeightStates) -> float:
    """Return how far the quickest weight matrix has moved in PATIENCE steps on average, as a share of its size."""
    return float(weights.of_matrices(weights.travel).max(initial=0)) * PATIENCE / log.step


def _rounded_updates(log: RunLog) -> RunSymptom | None:
    if not (weights := _latest(log, _ROUNDING_STEPS)):
        return None
    is_half = np.array([each.format in _HALF_FORMATS for each in weights.parameters], bool)
    is_judged = (weights.age >= _ROUNDING_STEPS) & (weights.rate > 0) & np.isfinite(weights.unchanged)
    is_stuck = is_half & is_judged & (weights.unchanged > _ROUNDED)
    if not is_stuck.any():
        return None
    ranked = [weights.parameters[at] for at in np.argsort(-weights.unchanged, kind="stable") if is_stuck[at]]
    counts = np.array([each.size for each in weights.parameters])
    is_most = counts[is_stuck].sum() > counts[is_judged].sum() / 2
    names = some_of([each.name for each in ranked], "parameter")
    evidence = f"Updates round to nothing in {ranked[0].format}: most values of {names} have never changed."
    start = log.looks[-1].step - int(weights.age[is_stuck].max())
    return RunSymptom(start, evidence, ranked[0].name, FAULT if is_most else WARNING)


def _epsilon_dominates(log: RunLog) -> RunSymptom | None:
    if not (weights := _latest(log, PATIENCE)) or not (shares := weights.of_matrices(weights.under_epsilon)).size:
        return None
    is_slow = np.median(weights.of_matrices(weights.travel)) * PATIENCE / log.step < _SLOW
    has_learned = fall(log) > _SOME_FALL if math.isnan(skill(log)) else skill(log) > _SOME_SKILL
    if np.median(shares) < _UNDER_EPSILON or not is_slow or has_learned:
        return None
    size = format_number(float(np.median(weights.of_matrices(weights.gradient))))
    evidence = f"The gradients, of about {size}, are under Adam's epsilon in {np.median(shares):.0%} of the weights, "
    return RunSymptom(0, evidence + "which shrinks their updates.")


def _decay_dominates(log: RunLog) -> RunSymptom | None:
    if not (weights := _latest(log, PATIENCE // 2)) or not (pulls := weights.of_matrices(weights.decay)).any():
        return None
    growth = float(np.median(weights.of_matrices(weights.growth)))
    if not (growth < _SHRUNK or (growth < _SHRINKING and np.median(pulls) > _PULL)) or not is_stalled(log):
        return None
    evidence = (
        f"Weight decay outweighs the gradient: the weights have shrunk to {format_number(growth, 2)} of their size"
    )
    return RunSymptom(0, f"{evidence}, and nothing is learned.")


def _rate_too_low(log: RunLog) -> RunSymptom | None:
    if not (weights := _latest(log, PATIENCE)) or not log.peak_rate or not weights.of_matrices(weights.travel).size:
        return None
    is_sure, pace = not math.isnan(skill(log)), _pace(log, weights)
    if pace > (_STILL if is_sure else _STILL_UNSURE) or not is_stalled(log):
        return None
    moved = f"no weight matrix moves over {format_number(pace, 2)} of its size in {PATIENCE} steps"
    evidence = f"At a rate of {format_number(log.peak_rate)}, {moved}, and nothing is learned."
    return RunSymptom(0, evidence, severity=FAULT if is_sure else WARNING)


def _start_of_runaway(log: RunLog, limit: float) -> int:
    return next((each.step for each in log.steps.all() if each.loss is not None and not each.loss <= limit), log.step)


def _rate_too_high(log: RunLog) -> RunSymptom | None:
    first = abs(log.first_loss or math.nan)
    has_blown_up, rate = log.highest_loss > _RUNAWAY * first, f"At a rate of {format_number(log.peak_rate)}"
    if not log.peak_rate or log.lasted(Habit.KEEPS_GRADIENTS):  # the rate isn't what makes those steps large
        return None
    if log.breakdown:
        recent = log.loss_between(log.breakdown.step - 1, log.breakdown.step - 1)
        is_lost = recent > (_RUNAWAY if log.largest_typical_update > _LARGE_UPDATE else _HOPELESS) * first
    elif log.step < PATIENCE or not is_stalled(log) or (log.jump and log.step - log.jump.step < PATIENCE):
        return None
    elif math.isnan(skill(log)):
        is_lost = (
            min(each.loss for each in log.blocks) > _HOPELESS * first and log.largest_typical_update > _LARGE_UPDATE
        )
    else:
        is_lost = log.largest_typical_update > _LARGE_UPDATE and (has_blown_up or log.jump is not None)
    if not is_lost:
        return None
    if log.jump and not has_blown_up:
        losses = f"from {format_number(log.jump.before)} back to {format_number(log.blocks[-1].loss)}"
        return RunSymptom(log.jump.step, f"{rate}, the loss rises {losses}, no better than a constant output's.")
    losses = f"from {format_number(first)} to {format_number(log.highest_loss)}"
    start = log.jump.step if log.jump else _start_of_runaway(log, _RUNAWAY * first)
    return RunSymptom(start, f"{rate}, the loss runs away {losses}, and the model doesn't recover.")


ROUNDED_UPDATES = RunRule(
    "rounded_updates", "Keep the weights in float32, and use torch.autocast for the speed.", _rounded_updates
)
EPSILON_DOMINATES = RunRule(
    "epsilon_dominates", "Lower Adam's eps under the gradients' size, or scale the loss up.", _epsilon_dominates, True
)
DECAY_DOMINATES = RunRule(
    "decay_dominates", "Lower weight_decay a hundred times. With Adam, use AdamW.", _decay_dominates, True
)
RATE_TOO_LOW = RunRule(
    "rate_too_low",
    "Raise the learning rate a hundred times. `actlab trial` finds one that works.",
    _rate_too_low,
    may_pass=True,
    needs_no_other=True,
)
RATE_TOO_HIGH = RunRule("rate_too_high", _LOWER_THE_RATE, _rate_too_high, may_pass=True)
