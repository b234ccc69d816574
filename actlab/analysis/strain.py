"""How far a network is from ideal: its largest departure, in units of what is comfortable. At most 1 is a good answer.

Tuning and `fix` aim well inside what the rules allow. Sizes, sensitivity and signal are in decades.
"""

import math

import numpy as np

from actlab.analysis.rules.inputs import spread_kept
from actlab.analysis.rules.rule import last_known
from actlab.records.measurement import Measurement, Profile
from actlab.scaled import Array

_SIZE, _BLOCK_SIZE = 2.5, 1.5  # a plain stack's variance and gradient may each change a few hundred times
_SIGNAL, _MODEL_SIGNAL = 0.85, 1.3  # the difference between inputs may shrink, or the gradient outgrow it, seven times
_SENSITIVITY, _BATCH_NORM_SENSITIVITY = 1.0, 2.0
_SPREAD_LOST, _BLOCK_SPREAD_LOST, _MODEL_SPREAD_LOST = 0.5, 0.3, 0.25  # any more, and other seeds may get a fault
_TOKENS_MERGED = 0.7
_HOPELESS = 1e5


def _logs(profile: Profile, *names: str) -> list[Array]:
    return [profile.columns[name].log10()[0] for name in names]


def _spread_lost(profile: Profile) -> float:
    return float(np.nan_to_num(1 - last_known(spread_kept(profile))[0]))


def _worst(loads: list[float], unmeasured: float) -> float:
    return float(np.nan_to_num(loads, nan=unmeasured, posinf=_HOPELESS).max())


@np.errstate(all="ignore")
def strain(measurement: Measurement) -> float:
    """For a plain stack."""
    median = measurement.median
    var, signal, gradient = _logs(median, "var", "signal_var", "grad_var")
    distinct = np.log10(1 - median.columns["corr"].floats()[0])
    gradient_growth = gradient[0] - gradient[-1]
    loads = [
        abs(var[-1]) / _SIZE,
        abs(gradient_growth) / _SIZE,
        (gradient_growth - (signal[-1] - signal[0])) / _SIGNAL,
        (var[-1] - signal[-1]) / _SIGNAL,
        (distinct[0] - distinct[-1]) / _SIGNAL,
        _spread_lost(median) / _SPREAD_LOST,
    ]
    return _worst(loads, unmeasured=_HOPELESS)


@np.errstate(all="ignore")
def block_strain(measurement: Measurement) -> float:
    """It reads the layers' outputs alone, since a block may have anything inside."""
    median = measurement.median
    var, signal, gradient, sensitivity = _logs(median, "var", "signal_var", "grad_var", "sensitivity")
    narrowing = math.log10(median.layout.units[0] / median.layout.units[-1])
    loads = [
        abs(var[-1]) / _BLOCK_SIZE,
        abs(gradient[0] - gradient[-1] + narrowing) / _BLOCK_SIZE,
        sensitivity[0] / _SENSITIVITY,
        (var[-1] - signal[-1]) / _SIGNAL,
        _spread_lost(median) / _BLOCK_SPREAD_LOST,
        np.nan_to_num(median.columns["token_corr"].floats()[0, -1]) / _TOKENS_MERGED,
    ]
    return _worst(loads, unmeasured=_HOPELESS)


@np.errstate(all="ignore")
def model_strain(trunk: Profile) -> float:
    """For a real model's trunk, whose ends needn't be alike."""
    var, signal, noise, sensitivity = _logs(trunk, "var", "signal_var", "noise_var", "sensitivity")
    due = min(0, trunk.entering["var"].log10()[0, 0], var[-1] * trunk.layout.has_skips)
    loads = [
        abs(var[-1] - due) / _SIZE,
        sensitivity[0] / (_BATCH_NORM_SENSITIVITY if trunk.layout.has_batch_norm else _SENSITIVITY),
        (var[-1] - np.fmax(signal, noise)[-1]) / _MODEL_SIGNAL,
        _spread_lost(trunk) / _MODEL_SPREAD_LOST,
    ]
    return _worst(loads, unmeasured=0)
