"""What `tune` tries for a block: smaller branches where it has skips, and else the gain that simulation finds."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from actlab.network.stack import Stack
from actlab.records.measurement import Measurement, Profile
from actlab.theory.critical import bisect
from actlab.theory.tuning import INIT

Keys = dict[str, Any]

_BRANCH_SCALES = (1, 0.5, 0.25, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-6, 1e-9)  # times 1 / sqrt(branches)
_SOFTER_GAINS = (0.5, 0.25)  # for what a branch's scale can't reach: saturation, and one-hot attention
_GAIN_DECADES, _GAIN_STEPS = 3, 15


class Change(NamedTuple):
    keys: Keys
    words: str


def _size(profile: Profile) -> float:
    """The last variance, in decades."""
    return float(profile.columns["var"].log10()[0, -1])


def _gradient_growth(profile: Profile) -> float:
    """From the output back to the input, in decades."""
    return float(profile.entering["grad_var"].log10()[0, 0] - profile.columns["grad_var"].log10()[0, -1])


def _fresh(gain: float) -> Change:
    keys = {"init": INIT, "gain": gain, "bias_mean": 0.0, "bias_std": 0.0}
    return Change(keys, f"orthogonal weights with a gain of {gain:.5g}")


def _scaled(weights: Change, scale: float) -> Change:
    scale = float(f"{scale:.3g}")
    words = ", and ".join(filter(None, [weights.words, f"each branch times {scale:g} (branch_scale)"]))
    return Change({**weights.keys, "branch_scale": scale}, words)


def _level_gain(measure: Callable[[Keys], Measurement], read: Callable[[Profile], float]) -> float:
    """The gain under which a reading, which grows with it, is 0."""

    def excess(log_gain: float) -> float:
        measurement = measure(_fresh(10**log_gain).keys)
        if math.isnan(reading := read(measurement.median)):
            return 1.0 if any(each.kind != "underflow" for each in measurement.breakdowns) else -1.0
        return reading

    return float(f"{10 ** bisect(excess, -_GAIN_DECADES, _GAIN_DECADES, _GAIN_STEPS):.5g}")


def changes(stack: Stack, measure: Callable[[Keys], Measurement]) -> Iterator[Change]:
    """From the smallest to the largest. `measure` simulates the stack with some keys changed."""
    own = Change({}, "")
    yield own
    if branches := sum(graph.branches for graph in stack.graphs):
        scales = [scale / math.sqrt(branches) for scale in _BRANCH_SCALES]
        yield from (_scaled(own, scale) for scale in scales[:3])
        for weights in map(_fresh, (1.0, *_SOFTER_GAINS)):
            yield from (_scaled(weights, scale) for scale in scales[:3])
        yield from (_scaled(_fresh(1.0), scale) for scale in scales[3:])
    yield _fresh(1.0)
    if stack.linears:
        yield from (_fresh(_level_gain(measure, read)) for read in (_gradient_growth, _size))
