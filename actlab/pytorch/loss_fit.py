"""Whether a model's last activation suits its loss, and can reach its targets."""

import math
from collections.abc import Iterator

import numpy as np

from actlab.pytorch.activations import values_at
from actlab.pytorch.comparisons import Comparison
from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import as_array, thinned
from actlab.records.wiring import Cause
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node, before_moves
from actlab.traces.wiring import Flaw, is_a_term

_POINTS = np.sinh(np.linspace(-12, 12, 801))
_FARTHEST, _SETTLED = 40, 0.01  # a bound moves by less than this over so many last points
_NARROWEST_LOGITS = 2.5  # a range that keeps every probability within a factor of 12 of every other
_MOST_UNREACHED = 0.02  # of the targets' variance, which no weights could take out of the loss
_TARGETS = 2**14


def _last_activation(prediction: Node) -> Node | None:
    node = before_moves(prediction)
    return node if node.is_nonlinear or node.role is Role.SOFTMAX else None


def _range(run: Pass, activation: Node) -> tuple[float, float]:
    if activation.role is Role.SOFTMAX:
        return (-math.inf, 0.0) if activation.function == "log_softmax" else (0.0, 1.0)
    far, near = (values_at(run, activation, _POINTS[ends : len(_POINTS) - ends]) for ends in (0, _FARTHEST))
    low, high = (float(reduce(far, axis=None)) for reduce in (np.fmin.reduce, np.fmax.reduce))
    has_floor, has_ceiling = np.nanmin(near) - low < _SETTLED, high - np.nanmax(near) < _SETTLED
    return round(low, 4) + 0.0 if has_floor else -math.inf, round(high, 4) + 0.0 if has_ceiling else math.inf


def _unreached(node: Node, found: Comparison, low: float, high: float) -> Iterator[Flaw]:
    targets = as_array(thinned(found.target, _TARGETS, [1.0] * found.target.ndim))
    targets = targets[np.isfinite(targets)]
    if targets.size and np.mean((targets - targets.clip(low, high)) ** 2) > _MOST_UNREACHED * targets.var() > 0:
        yield Flaw(Cause.OUT_OF_REACH, node, (low, high, targets.min(), targets.max()))


def _squeezed_logits(run: Pass, logits: Node) -> Iterator[Flaw]:
    """Yield an activation that keeps the logits in a narrow range, or leaves the negative ones without a slope."""
    activation = _last_activation(logits)
    if activation and activation.role is not Role.SOFTMAX:
        low, high = _range(run, activation)
        if high - low < _NARROWEST_LOGITS:
            yield Flaw(Cause.NARROW_LOGITS, activation, (low, high))
        elif low == 0 and not values_at(run, activation, -np.ones(1)).any():
            yield Flaw(Cause.CLIPPED_LOGITS, activation)


@np.errstate(all="ignore")
def loss_mismatches(run: Pass) -> Iterator[Flaw]:
    for loss, found in run.comparisons.items():
        activation = _last_activation(found.prediction)
        if loss.function in functions.TAKE_LOGITS:
            yield from _squeezed_logits(run, found.prediction)
        elif loss.attributes.has_positive_input:
            yield from [Flaw(Cause.NO_LOGARITHMS, loss)] if is_a_term(loss, run) else ()
        elif loss.function in functions.DIFFERENCES | functions.REGRESSION_LOSSES | {"binary_cross_entropy"}:
            yield from _unreached(activation, found, *_range(run, activation)) if activation else ()
        elif activation and activation.role is Role.SOFTMAX:
            yield from _squeezed_logits(run, activation.parents[0])
        if loss.function == "binary_cross_entropy_with_logits":
            yield from (each._replace(cause=Cause.NO_PROBABILITIES) for each in _unreached(loss, found, 0, 1))
