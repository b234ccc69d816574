"""Mistakes in a training loop's own logic."""

import math

import numpy as np

from actlab.analysis.rules.models import some_of
from actlab.analysis.run_rules.rule import RunRule, RunSymptom, fall
from actlab.decimals import format_number
from actlab.records.findings import FAULT, WARNING
from actlab.records.runs import Habit, RunLog

_HABIT = 5  # steps in a row
_UNMOVED, _UNMOVED_ALONE = 10, 30  # steps: beside parameters that learn, and in a model that may yet get an optimiser
_LONGEST_ACCUMULATION, _FEW_PASSES = 4096, 20
_NO_RATE_STEPS, _NO_RATE_SHARE, _ZERO = 20, 0.25, 1e-9  # the share is of the steps before; zero is of the peak rate
_STILL_FALLING, _CONVERGED = 0.1, 0.95  # shares: of the loss's whole fall, and of the first loss
_COLLAPSED_SCALE, _CLIPPED = 1.0, 0.01


def _habit(log: RunLog, habit: Habit, evidence: str) -> RunSymptom | None:
    return RunSymptom(log.habits[habit], evidence) if log.lasted(habit) >= _HABIT else None


def _stale_gradients(log: RunLog) -> RunSymptom | None:
    evidence = "Gradients survive from one step into the next, so each step uses the sum of all so far."
    return _habit(log, Habit.KEEPS_GRADIENTS, evidence)


def _lost_gradients(log: RunLog) -> RunSymptom | None:
    return _habit(log, Habit.DROPS_GRADIENTS, "Gradients are zeroed before any step has used them.")


def _no_backward(log: RunLog) -> RunSymptom | None:
    return _habit(log, Habit.HAS_NO_BACKWARD, "The optimiser steps, but no backward pass has given it gradients.")


def _never_updated(log: RunLog) -> RunSymptom | None:
    if not log.has_optimiser and log.waiting_passes >= (_FEW_PASSES if log.is_over else _LONGEST_ACCUMULATION):
        evidence = f"Gradients have added up over {log.waiting_passes:,} backward passes, and no step has used them."
        return None if log.others_learn or log.step else RunSymptom(0, evidence)
    if not log.looks or log.is_fixed_part:
        return None
    weights = log.looks[-1].weights
    has_waited = weights.age >= (_UNMOVED_ALONE if log.others_learn and not log.has_optimiser else _UNMOVED)
    is_stuck = has_waited & (weights.travel == 0) & np.isnan(weights.rate)
    if not is_stuck.any() or (not log.has_optimiser and (weights.travel > 0).any() and not is_stuck[-1]):
        return None
    names = [each.name for each, stuck in zip(weights.parameters, is_stuck, strict=True) if stuck]
    rest_learn = log.others_learn or bool((weights.moved > 0).any())
    why = "the optimiser doesn't hold them" if log.has_optimiser else "no optimiser that steps holds them"
    evidence = f"There are gradients for {some_of(names, 'parameter')}, but the values never move: {why}."
    start = log.looks[-1].step - int(weights.age[is_stuck].max())
    return RunSymptom(start, evidence, names[0], WARNING if rest_learn else FAULT)


def _could_still_fall(log: RunLog, stop: int) -> bool:
    """Return whether the loss was still falling over the second half of all the rate that was spent."""
    steps = [each for each in log.steps.all() if each.step <= stop]
    spent = np.cumsum(np.diff([each.step for each in steps], prepend=-1) * [each.rate or 0.0 for each in steps])
    half = steps[int(np.searchsorted(spent, spent[-1] / 2))].step
    if fall(log) > _CONVERGED:
        return False
    if half < _NO_RATE_STEPS or log.first_loss is None:
        return True
    now = log.loss_between(stop, math.inf)
    return log.loss_between(0.8 * half, half) - now > _STILL_FALLING * min(log.first_loss - now, abs(now))


def _rate_vanished(log: RunLog) -> RunSymptom | None:
    start, last = log.habits.get(Habit.HAS_NO_RATE), log.steps.last
    if start is None or last is None or last.rate is None:
        return None
    # A cosine ends near zero too, but only for a small share of the run.
    patience = _NO_RATE_STEPS if last.rate <= _ZERO * log.peak_rate else max(_NO_RATE_STEPS, _NO_RATE_SHARE * start)
    if log.lasted(Habit.HAS_NO_RATE) < max(patience, start / 1000) or not _could_still_fall(log, start):
        return None
    rates = f"{format_number(last.rate)}, where its peak is {format_number(log.peak_rate)}"
    evidence = f"The learning rate is {rates}, and has stayed near zero while the loss could still fall."
    return RunSymptom(start, evidence, severity=WARNING if fall(log) > 0.5 else FAULT)


def _clipped_away(log: RunLog) -> RunSymptom | None:
    known = [each for each in log.looks[-_HABIT:] if each.kept_gradient is not None]
    clipped = [
        each for each in known if each.grad_norm and (each.kept_gradient or 0) * max(each.grad_norm, 1) < _CLIPPED
    ]
    if len(clipped) < 3 or len(clipped) < len(known):
        return None
    share = format_number(clipped[-1].kept_gradient)
    evidence = (
        f"The optimiser gets {share} of the gradient, which was clipped while the loss scaler still had it scaled."
    )
    return RunSymptom(clipped[0].step, evidence)


def _skipped_steps(log: RunLog) -> RunSymptom | None:
    """A scaler halves its scale at each step that it skips, and its first few are normal."""
    scales = list(log.scales)
    falling = len(scales) - 1
    while falling > 0 and scales[falling][1] <= scales[falling - 1][1] / 2:
        falling -= 1
    if len(scales) - falling <= 2 * _HABIT or scales[-1][1] >= _COLLAPSED_SCALE:
        return None
    (start, first), (_, last) = scales[falling], scales[-1]
    fallen = f"its scale has fallen from {format_number(first)} to {format_number(last)}"
    return RunSymptom(start + 1, f"The loss scaler skips every step, since the gradients aren't finite: {fallen}.")


def _eval_mode(log: RunLog) -> RunSymptom | None:
    if log.lasted(Habit.IN_EVAL_MODE) < _HABIT or log.mode_matters is None:
        return None
    site, was_training = log.mode_matters
    evidence = "Training goes on in eval() mode, so dropout is off and batch norm keeps its old statistics."
    return RunSymptom(log.habits[Habit.IN_EVAL_MODE], evidence, site, FAULT if was_training else WARNING)


def _replicas_differ(log: RunLog) -> RunSymptom | None:
    if log.replicas_differ is None:
        return None
    step, name, is_wrapped = log.replicas_differ
    evidence = "The processes hold different values of the same parameters, so they train different models."
    return RunSymptom(step, evidence, name, FAULT if is_wrapped else WARNING)


STALE_GRADIENTS = RunRule("stale_gradients", "Call optimizer.zero_grad() once for each step.", _stale_gradients)
LOST_GRADIENTS = RunRule(
    "lost_gradients",
    "Call zero_grad() right after step(), or before the step's first backward(), and nowhere else.",
    _lost_gradients,
)
NO_BACKWARD = RunRule("no_gradient", "Call loss.backward() before optimizer.step().", _no_backward)
NEVER_UPDATED = RunRule(
    "never_updated",
    "Make the optimiser from the model's parameters after the last change to the model, and call its step(). "
    "If they aren't meant to learn, freeze them with requires_grad_(False).",
    _never_updated,
)
RATE_VANISHED = RunRule(
    "rate_vanished",
    "Check the schedule: whether it counts batches or epochs, how many it expects, and how often it is stepped.",
    _rate_vanished,
)
CLIPPED_AWAY = RunRule("clipped_away", "Call scaler.unscale_(optimizer) before clipping.", _clipped_away)
SKIPPED_STEPS = RunRule(
    "skipped_steps",
    "Run without the scaler to find the operation whose gradient isn't finite, or use bfloat16, which needs none.",
    _skipped_steps,
)
EVAL_MODE = RunRule("eval_mode", "Call model.train() before training, and again after each validation.", _eval_mode)
REPLICAS_DIFFER = RunRule(
    "replicas_differ",
    "Call the DistributedDataParallel wrapper and not the module in it, end each step outside no_sync(), and give "
    "every process the same rate.",
    _replicas_differ,
)
