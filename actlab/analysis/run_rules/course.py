"""What happens to a network as it trains: units that stop passing gradients, jumps of the loss, and NaN."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from actlab.analysis.rules.breakdowns import blowup_words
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
from actlab.records.runs import RunLog, SiteState

_SOONEST = 20  # steps before which a poor loss shows nothing
_GROWTH = 0.3  # of a share, since the start
_GENTLE, _VIOLENT, _GOOD_SKILL = 0.15, 0.5, 0.85  # the first two are one step's change of a matrix, over its size
_SPIKE_MOVE, _SPIKE_SPEED = 0.2, 4  # of a layer's size, and times its speed before
_LONG_PATIENCE, _SHORTEST_RUN = 200, 60
_LONGEST_PLATEAU = 2000  # steps: a VAE, or a network that learns a parity, may wait for hundreds and then learn
_NO_SKILL, _FLAT, _NOISY = 0.01, 0.02, 0.25  # shares of the loss


class _Decay(NamedTuple):
    """A share of each site that is harmful near 1. Past `severe`, it is a warning even under the skill `harmed`."""

    read: Callable[[SiteState], float | None]
    harmful: float
    severe: float
    harmed: float
    evidence: str
    if_gentle: float = 0.0  # the least share that counts where no step has been large


def _sharpness(state: SiteState) -> float | None:
    return None if state.attention_entropy is None else 1 - state.attention_entropy


_DEAD = _Decay(
    lambda state: state.dead, 0.6, 0.85, 0.7, "{now:.0%} of the units here are dead, where {first:.0%} were", 0.99
)
_SATURATED = _Decay(
    lambda state: state.saturated, 0.7, 0.9, 0.5, "{now:.0%} of the values here are saturated, where {first:.0%} were"
)
_ONE_HOT = _Decay(
    _sharpness,
    0.75,
    0.9,
    0.25,
    "Each query here sees about one key: attention is {now:.0%} sharp, where it was {first:.0%}",
)


def _decayed(decay: _Decay, log: RunLog) -> RunSymptom | None:
    if log.step < _SOONEST or not log.looks or skill(log) > _GOOD_SKILL:
        return None
    if skill(log) > decay.harmed and log.largest_update < _VIOLENT:
        return None
    now, first = ({site: decay.read(state) for site, state in log.looks[at].sites.items()} for at in (-1, 0))
    grown = {site: share for site, share in now.items() if share and share - (first.get(site) or 0) > _GROWTH}
    is_fault = is_stalled(log)
    limit = decay.harmful if is_fault else decay.severe if log.step >= PATIENCE and skill(log) >= 0 else math.inf
    if log.largest_typical_update < _GENTLE:  # units also fade where there is little to learn, and may come back
        limit = max(limit, decay.if_gentle)
    if not grown or grown[site := max(grown, key=grown.__getitem__)] < limit:
        return None
    start = first.get(site) or 0
    halfway = (start + grown[site]) / 2
    step = next(
        each.step for each in log.looks if site in each.sites and (decay.read(each.sites[site]) or 0) >= halfway
    )
    harm = "The loss is no better than a constant output's" if is_fault else "The loss stays high"
    evidence = f"{decay.evidence.format(now=grown[site], first=start)} at the start. {harm}."
    return RunSymptom(step, evidence, site, FAULT if is_fault else WARNING)


def _breakdown(is_nan: bool, log: RunLog) -> RunSymptom | None:
    if log.breakdown is None or (blowup := log.breakdown.blowup).is_nan != is_nan:
        return None
    evidence, advice = blowup_words(blowup)
    return RunSymptom(log.breakdown.step, evidence, blowup.site, advice=advice, line=log.breakdown.line)


def _loss_spike(log: RunLog) -> RunSymptom | None:
    """A new task moves the loss first. In a spike, some layer's weights leap."""
    if (jump := log.jump) is None or jump.rate_rose or log.step - jump.step < PATIENCE or log.is_adversary:
        return None
    at = next((at for at, look in enumerate(log.looks) if look.step >= jump.step), 0)
    if at < 2 or (weights := log.looks[at].weights).parameters != log.looks[at - 1].weights.parameters:
        return None
    steps = np.diff([look.step for look in log.looks[at - 2 : at + 1]])
    before = log.looks[at - 1].weights.moved * max(1, steps[1] / steps[0])
    is_matrix = np.array([each.is_matrix for each in weights.parameters], bool)
    leaps = np.where(is_matrix & (weights.moved > np.fmax(_SPIKE_MOVE, _SPIKE_SPEED * before)), weights.moved, 0)
    if not leaps.any():
        return None
    name = weights.parameters[int(leaps.argmax())].name
    evidence = (
        f"The loss jumps from {format_number(jump.before)} to {format_number(jump.after)}, and hasn't recovered after "
        f"{log.step - jump.step} steps. This moved most, by {format_number(float(leaps.max()), 2)} of its size."
    )
    return RunSymptom(jump.step, evidence, name, FAULT if is_stalled(log) else WARNING)


def _not_learning(log: RunLog) -> RunSymptom | None:
    if log.step < (_SHORTEST_RUN if log.is_over else _LONG_PATIENCE) or is_warming_up(log) or log.is_adversary:
        return None
    fits = [each.fit for each in log.looks if each.fit and each.step >= log.step / 3]
    if not fits or not log.blocks or sum(each.skill for each in fits) > _NO_SKILL * len(fits):
        return None
    earlier, later = (log.loss_between(log.step * share, log.step * (share + 0.25)) for share in (0.5, 0.75))
    is_a_policy = later < 0 or (log.blocks[-1].spread > _NOISY * later and not fall(log) < 1)
    if not earlier - later < _FLAT * later or is_a_policy:
        return None
    loss, constant, _ = (format_number(float(np.mean(each))) for each in zip(*fits, strict=True))
    evidence = f"After {log.step:,} steps the loss is {loss}, where a constant output would get {constant}."
    return RunSymptom(0, evidence, severity=FAULT if log.is_over or log.step >= _LONGEST_PLATEAU else WARNING)


DEAD_UNITS = RunRule(
    "dead_units",
    "Lower the learning rate ten times, or warm it up. A leaky ReLU or a norm before it also keeps units alive.",
    partial(_decayed, _DEAD),
    may_pass=True,
)
SATURATED = RunRule(
    "saturated",
    "Lower the learning rate ten times, or put a norm before the activation.",
    partial(_decayed, _SATURATED),
    may_pass=True,
)
ONE_HOT_ATTENTION = RunRule(
    "one_hot_attention",
    "Put a norm on the queries and keys, lower the learning rate, or warm it up.",
    partial(_decayed, _ONE_HOT),
    may_pass=True,
)
_TAME = "Find what grows before this step: lower the learning rate, clip the gradients, or add a norm."
UNDEFINED = RunRule("undefined", _TAME, partial(_breakdown, True))
OVERFLOW = RunRule("overflow", _TAME, partial(_breakdown, False))
LOSS_SPIKE = RunRule(
    "loss_spike",
    "Look at that step's batch. Then go back to an earlier checkpoint, and clip the gradients or lower the rate.",
    _loss_spike,
    may_pass=True,
)
NOT_LEARNING = RunRule(
    "not_learning",
    "Look at the data: whether each label still belongs to its input after shuffling, and what a batch holds.",
    _not_learning,
    may_pass=True,
    needs_no_other=True,
)
