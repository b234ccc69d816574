"""Units that sit where their activation has no slope."""

import numpy as np

from actlab.analysis.rules.parameters import BEHIND_DEAD_UNITS, MUCH_BEHIND_DEAD_UNITS
from actlab.analysis.rules.rule import ANYWHERE, GRADIENT, INPUT, NEVER, WIDESPREAD, Limit, Relaxed, Rule
from actlab.records.measurement import Profile
from actlab.records.repairs import Remedy
from actlab.scaled import Array

_HALF_FLAT = 0.25  # an activation that is flatter than this by design, as ReLU is, gets more room
_WIDE = 64  # units: in a layer of this many, saturation isn't chance


def _all_flat(profile: Profile) -> Array:
    """1 where not one value has a slope. A skip carries the gradient past such a layer."""
    flat = profile.columns["saturated"].floats() == 1
    flat &= ~(profile.columns["signal_var"].values > 0) | profile.layout.has_noise
    return (flat & (profile.layout.batch > 1) & (not profile.layout.has_skips)).astype(float)


def _excess_saturation(profile: Profile) -> Array:
    """Of the values that should have a slope, the share that have none, over the share allowed."""
    natural = profile.layout.flat_by_design
    allowed = np.where(natural > _HALF_FLAT, 0.5, 0.4)
    return (profile.columns["saturated"].floats() - natural) / np.subtract(1, natural) / allowed


def _saturated_bottleneck(profile: Profile) -> Array:
    """The saturated share of each wide layer that has no skip around it, unless its activation is half flat."""
    layout = profile.layout
    is_judged = (layout.units >= _WIDE) & (layout.flat_by_design <= _HALF_FLAT) & (not layout.has_skips)
    return np.where(is_judged, profile.columns["saturated"].floats(), np.nan)


def _dead_share(profile: Profile) -> Array:
    return profile.columns["dead"].floats()


def _saturated_evidence(profile: Profile, layer: int) -> str:
    return f"{profile.columns['saturated'].floats()[0, layer]:.0%} of the values lie where the activation is flat."


def _dead_evidence(profile: Profile, layer: int) -> str:
    return f"{_dead_share(profile)[0, layer]:.0%} of the units have no slope for any input."


_NO_SLOPE = "The layer is dead: no unit has a slope for any input of the batch."
_DEAD_LAYER = Limit(_all_flat, lambda profile, layer: _NO_SLOPE, warning=NEVER, fault=0.5, scan=ANYWHERE)
_MANY_DEAD = Limit(_dead_share, _dead_evidence, warning=0.6, fault=NEVER, scan=WIDESPREAD)

DEAD_UNITS = Rule(
    "dead_units",
    "Use zero biases and centred inputs, a wider layer, or an activation with a leak.",
    gist="units are stuck where the activation has no slope",
    blocks=(INPUT, GRADIENT),
    always=(MUCH_BEHIND_DEAD_UNITS, _DEAD_LAYER),
    at_start=(BEHIND_DEAD_UNITS, _MANY_DEAD),
    remedy=Remedy.WEIGHT_SIZES,
    column="dead",
)
SATURATED = Rule(
    "saturated",
    "Centre and scale the inputs, and draw smaller weights and biases.",
    gist="many values lie where the activation is flat",
    at_start=(
        Limit(_excess_saturation, _saturated_evidence, 1, fault=NEVER, relaxed=Relaxed(1.5, NEVER), scan=WIDESPREAD),
        Limit(_saturated_bottleneck, _saturated_evidence, warning=0.5, fault=NEVER, scan=ANYWHERE),
    ),
    column="saturated",
)
