"""Signals and gradients that shrink or grow with depth. Readings are in decades.

The thresholds here and in the other rules were set on trained networks: see docs/findings.md.
"""

from functools import partial

import numpy as np

from actlab.analysis.rules.rule import ANYWHERE, AT_THE_INPUT, BLOW_UP, GRADIENT, INPUT, NEVER, Limit, Relaxed, Rule
from actlab.decimals import format_number
from actlab.records.measurement import Profile
from actlab.records.repairs import Remedy
from actlab.scaled import Array


def _input_size(profile: Profile) -> Array:
    return np.nan_to_num(profile.entering["var"].log10(), nan=0.0, neginf=0.0)


def _fall(profile: Profile) -> Array:
    """The variance against the input's, or against 1 if that is less. A lone number has no variance to judge."""
    log_var = profile.columns["var"].log10()
    judged = profile.reached & (profile.layout.batch * profile.layout.units > 1)
    judged &= (profile.entering["var"].values != 0) | (profile.entering["mean"].values != 0)
    return np.where(judged, np.where(np.isnan(log_var), -np.inf, log_var) - np.minimum(_input_size(profile), 0), np.nan)


def _growth(profile: Profile) -> Array:
    """The variance or the squared mean, against the input's variance, or against 1 if that is more."""
    size = np.fmax(profile.columns["var"].log10(), 2 * profile.columns["mean"].log10())
    return size - np.maximum(_input_size(profile), 0)


def _jump(profile: Profile) -> Array:
    """The variance against the layer before's, or against 1 if that is more. A last norm hides this from `_growth`."""
    log_var = profile.columns["var"].log10()
    before = np.concatenate([_input_size(profile), log_var[:, :-1]], axis=1)
    return log_var - np.maximum(before, 0)


def _jump_evidence(profile: Profile, layer: int) -> str:
    variance = format_number(profile.columns["var"][0].number(layer))
    return f"At {profile.layout.place(layer)} the variance jumps to {variance}, which drowns all that the skip carries."


def _signal_change(verb: str, profile: Profile, onset: int) -> str:
    last = int(np.flatnonzero(profile.reached[0])[-1])
    start, end = profile.entering["var"][0].number(0), profile.columns["var"][0].number(last)
    place = profile.layout.place(last)
    if verb == "grows" and 2 * profile.columns["mean"].log10()[0, last] > profile.columns["var"].log10()[0, last]:
        return f"The mean grows in size to {format_number(profile.columns['mean'][0].number(last))} at {place}."
    reached = "under rounding error" if end is None else format_number(end)
    return f"The variance {verb} from {format_number(start)} in the input to {reached} at {place}."


def _gradient_change(profile: Profile) -> Array:
    """The gradient's squared length, which a change of width leaves alone, against the last layer's."""
    length = profile.columns["grad_var"].log10() + np.log10(profile.layout.units)
    judged = profile.layout.batch * profile.layout.units > 1
    last = np.flatnonzero(judged)[-1:] if judged.any() else [-1]
    return np.where(judged, length - length[:, last], np.nan)


def _gradient_evidence(verb: str, profile: Profile, onset: int) -> str:
    known = np.flatnonzero(~np.isnan(_gradient_change(profile)[0]))
    first, last = (
        f"{format_number(profile.columns['grad_var'][0].number(layer))} at {profile.layout.place(layer)}"
        for layer in known[[0, -1]].tolist()
    )
    return f"Going back, the gradient's variance {verb} from {last} to {first}."


_FALL = Limit(_fall, partial(_signal_change, "falls"), warning=-3, fault=-4.5, under=True)
_GROWTH = Limit(_growth, partial(_signal_change, "grows"), warning=3, fault=5)
_WITH_SKIPS = Relaxed(warning=3.5, fault=5, applies=lambda layout: layout.has_skips)
_JUMP = Limit(_jump, _jump_evidence, warning=NEVER, fault=NEVER, scan=ANYWHERE, relaxed=_WITH_SKIPS)
_of_gradients = partial(Limit, _gradient_change, scan=AT_THE_INPUT)
_FADING = _of_gradients(partial(_gradient_evidence, "falls"), -3, -4.5, under=True, relaxed=Relaxed(-3, -12))
_SWELLING = _of_gradients(partial(_gradient_evidence, "grows"), warning=4.5, fault=5, relaxed=Relaxed(6, 9))

VANISHING_SIGNAL = Rule(
    "vanishing_signal",
    "Draw larger weights, so that each layer keeps the variance, or add norms.",
    gist="the outputs shrink away",
    blocks=(INPUT,),
    at_start=(_FALL,),
    remedy=Remedy.WEIGHT_SIZES,
    column="var",
)
EXPLODING_SIGNAL = Rule(
    "exploding_signal",
    "Draw smaller weights, scale down each residual branch, or add norms.",
    gist="the outputs grow far too large",
    blocks=(INPUT,),
    harm=BLOW_UP,
    at_start=(_GROWTH, _JUMP),
    column="var",
)
VANISHING_GRADIENTS = Rule(
    "vanishing_gradients",
    "Draw larger weights, use an activation that is less flat, or add skips.",
    gist="the gradient fades on its way back",
    blocks=(GRADIENT,),
    at_start=(_FADING,),
    column="grad_var",
)
EXPLODING_GRADIENTS = Rule(
    "exploding_gradients",
    "Draw smaller weights, or add skips whose branches start small.",
    gist="the gradient explodes on its way back",
    blocks=(GRADIENT,),
    harm=BLOW_UP,
    at_start=(_SWELLING,),
    column="grad_var",
)
