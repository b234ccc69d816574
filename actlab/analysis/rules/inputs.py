"""What survives of the input: the part of the variance that depends on it, its rank, and its neighbourhoods."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from actlab.analysis.rules.rule import AT_THE_INPUT, INPUT, NEVER, SCRAMBLE, Limit, Relaxed, Rule, Symptom, last_known
from actlab.decimals import format_log, format_share
from actlab.records.findings import FAULT
from actlab.records.measurement import Columns, Measurement, Profile
from actlab.records.models import facts_of
from actlab.scaled import Array

_LEAST_NOISY_VALUES = 32  # fewer can't tell signal from noise
_NO_NOISE = -6  # decades under the signal
_FEW_NOISY_LAYERS = 3  # noise does its harm by compounding, which it can't in so few
_NARROW = 0.45  # the depth/width from which a stack needs the full share of signal
_FAINTEST = -3  # decades: a smaller share of signal can't be measured through noise
_LEAST_SPREAD = 0.4  # a rank under 1.67 is too near 1 for a collapse to show
_THINNED_RANK = 0.8  # of the spread: chaos does harm much sooner once this little is left


def _share(columns: Columns, whole: Array) -> Array:
    """signal_var over a whole, in decades; minus infinity where it is too small to measure."""
    share = columns["signal_var"].log10() - whole
    return np.where(np.isnan(share), -np.inf, share)


def _has_a_constant_embedding(measurement: Measurement) -> bool:
    embedded = (facts for facts in facts_of(measurement)[:1] if not facts.input_site)
    return any(each.is_mostly_copies for facts in embedded for each in facts.parameters)


def _identical_inputs(measurement: Measurement) -> Iterator[Symptom]:
    entering = measurement.median.entering
    holds_nan = entering["var"].is_empty().all()
    if holds_nan or _has_a_constant_embedding(measurement):
        return
    if measurement.layout.batch > 1 and _share(entering, entering["var"].log10())[0, 0] < _MERGED.fault:
        advice = "Give it inputs that differ from one another. If they share a large offset, standardise them."
        recovers = last_known(_signal_share(measurement.median))[0] > _MERGED.warning  # as under batch norm
        if measurement.layout.has_noise or not recovers:
            yield Symptom(0, FAULT, "The inputs themselves are all but the same.", advice=advice)


def _can_tell_signal(profile: Profile) -> Array:
    """Return, for each layer, whether its signal can be told from noise.

    With dropout it cannot in a narrow layer. Nor is it judged where the noise enters only in the last few layers.
    """
    layout = profile.layout
    values = layout.batch * layout.units
    if not layout.has_noise:
        return np.full(profile.depth, layout.batch > 1)
    signal, noise = (np.nan_to_num(profile.columns[name].log10(), nan=-np.inf) for name in ("signal_var", "noise_var"))
    noisy = np.count_nonzero(noise > signal + _NO_NOISE, axis=0) > 0
    enters_late = noisy.sum() <= _FEW_NOISY_LAYERS and not noisy[0]
    return (layout.batch > 1) & (values >= min(_LEAST_NOISY_VALUES, values.max())) & ~(noisy & enters_late)


def _signal_share(profile: Profile) -> Array:
    """Any noise counts here, since it has a limit of its own."""
    whole = profile.columns["var"].log10()
    share = np.fmax(_share(profile.columns, whole), profile.columns["noise_var"].log10() - whole)
    if not (profile.layout.has_skips or profile.layout.has_noise):  # what grows back out of rounding is no signal
        had_signal = profile.entering["signal_var"].values > 0
        share = np.where(had_signal & np.logical_or.accumulate(share == -np.inf, axis=-1), -np.inf, share)
    return np.where(profile.reached & _can_tell_signal(profile), share, np.nan)


def _trained_signal_share(profile: Profile) -> Array:
    return _signal_share(profile) + (0 if profile.layout.learned else np.nan)


def _merged_evidence(profile: Profile, layer: int) -> str:
    share, site = _signal_share(profile)[0], profile.layout.place
    known = np.flatnonzero(~np.isnan(share))
    if np.isfinite(last := share[known[-1]]):
        part = f"only {format_share(last)}" if last > -4 else "under 0.01%"
        place = site(int(known[-1]))
        return f"At {place}, every input gives much the same output: {part} of its variance depends on the input."
    gone = int(np.max(np.flatnonzero(np.isfinite(share)), initial=-1)) + 1
    return f"The inputs merge, and from {site(gone)} every input gives the same output."


def _signal_to_noise(profile: Profile) -> Array:
    """Signal over signal and noise. One layer's reading is rough, so the last quarter get their median."""
    signal, noise = (profile.columns[name].log10() for name in ("signal_var", "noise_var"))
    share = np.where(np.isnan(signal), -np.inf, -np.log10(1 + 10 ** (noise - signal)))
    judged = _can_tell_signal(profile)
    share = np.where(np.isnan(noise) | ~judged, np.nan, share)
    if profile.layout.has_noise and judged.any():
        tail = np.flatnonzero(judged)[-max(1, judged.sum() // 4) :]
        share[:, tail] = np.sort(share[:, tail], axis=-1)[:, len(tail) // 2, None]
    return share


def _signal_to_noise_for_its_shape(profile: Profile) -> Array:
    """A stack that is wide for its depth averages more noise away, and so needs less signal."""
    narrowness = min(1, np.sum(1 / profile.layout.units[_can_tell_signal(profile)]) / _NARROW)
    return np.maximum(_signal_to_noise(profile), _FAINTEST) - np.log10(narrowness)


def _noise_evidence(profile: Profile, layer: int) -> str:
    share = 10 ** last_known(_signal_to_noise(profile))[0]
    noise = "all" if share < 0.005 else f"{1 - share:.0%}"
    return f"By the last layers, dropout's noise makes up {noise} of the difference between two outputs."


def _allowed_spread(profile: Profile) -> Array:
    """A rank's spread is 1 - 1/rank: 0 for a line. The input's, and a narrow layer's, multiply."""
    return (1 - 1 / profile.entering["rank"].floats()) * (1 - 1 / np.minimum.accumulate(profile.layout.units))


def spread_kept(profile: Profile) -> Array:
    """The share of the allowed spread that each layer has. It hardly depends on the batch, as the rank does."""
    allowed = _allowed_spread(profile)
    return np.where(allowed >= _LEAST_SPREAD, (1 - 1 / profile.columns["rank"].floats()) / allowed, np.nan)


def _rank_evidence(profile: Profile, layer: int) -> str:
    last = int(np.flatnonzero(~np.isnan(spread_kept(profile)[0]))[-1])
    before, after = profile.entering["rank"].floats()[0, 0], profile.columns["rank"].floats()[0, last]
    digits = 0 if before >= 4 else 1  # small ranks could round to the same number
    return (
        f"The inputs differ in about {before:.{digits}f} independent directions, and the outputs at "
        f"{profile.layout.place(last)} in about {after:.{digits}f}."
    )


def _sensitivity(profile: Profile) -> Array:
    return profile.columns["sensitivity"].log10()


def _sensitivity_at_low_rank(profile: Profile) -> Array:
    return np.where(last_known(spread_kept(profile))[:, None] < _THINNED_RANK, _sensitivity(profile), np.nan)


def _chaos_evidence(profile: Profile, layer: int) -> str:
    sensitivity = last_known(_sensitivity(profile)[:, ::-1])[0]  # a ratio of variances, and so the square of sizes
    return (
        f"A small change in the input moves the output {format_log(sensitivity / 2, 2)} times as far as in a linear "
        "network whose output varies as much overall."
    )


# Pooling averages away what differs between noise images, so VGG starts at 0.7% and trains.
_IF_POOLED = Relaxed(warning=-2.5, fault=-3.5, applies=lambda layout: layout.pools)
_MERGED = Limit(_signal_share, _merged_evidence, warning=-1.7, fault=-2.2, under=True, relaxed=_IF_POOLED)
# A trained network may share most of its variance between inputs, but one that has all but none left has failed.
_LOST = Limit(_trained_signal_share, _merged_evidence, warning=NEVER, fault=-3.5, under=True)
_of_chaos = partial(Limit, evidence=_chaos_evidence, scan=AT_THE_INPUT)
_CHAOS = _of_chaos(_sensitivity, warning=2.8, fault=3.3, relaxed=Relaxed(4, 9, lambda layout: layout.has_batch_norm))
_CHAOS_AT_LOW_RANK = _of_chaos(_sensitivity_at_low_rank, warning=1.5, fault=1.9, relaxed=Relaxed(NEVER, NEVER))

COLLAPSED_INPUTS = Rule(
    "collapsed_inputs",
    "Use zero biases, weights that keep the variance, less dropout, or skips.",
    gist="the output hardly depends on the input",
    blocks=(INPUT,),
    always=(_identical_inputs, _LOST),
    at_start=(
        Limit(_signal_to_noise_for_its_shape, _noise_evidence, warning=-0.75, fault=-1.05, under=True),
        Limit(_signal_to_noise, _noise_evidence, warning=-1.7, fault=NEVER, under=True),
        _MERGED,
    ),
    column="signal_share",
)
COLLAPSED_RANK = Rule(
    "collapsed_rank",
    "Use orthogonal weights, wider or fewer layers, or skips.",
    gist="the outputs crowd into too few directions",
    at_start=(Limit(spread_kept, _rank_evidence, warning=0.6, fault=0.42, relaxed=Relaxed(0.6, 0.02), under=True),),
    moot_after=(COLLAPSED_INPUTS,),
    column="rank",
)
CHAOTIC = Rule(
    "chaotic",
    "Make each layer more nearly linear: smaller weights before the activation, or skips whose branches start small.",
    gist="the output is very sensitive to small changes in the input",
    blocks=(INPUT,),
    harm=SCRAMBLE,
    at_start=(_CHAOS, _CHAOS_AT_LOW_RANK),
    moot_after=(COLLAPSED_INPUTS,),
    column="sensitivity",
)
