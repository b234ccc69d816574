"""How a prediction does against its targets, beside the best output that ignores the inputs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from actlab.pytorch.call_attributes import Call
from actlab.pytorch.containers import has_values
from actlab.pytorch.reductions import thinned
from actlab.records.runs import Fit
from actlab.traces import functions

_LEAST_ROWS, _ROWS, _NUMBERS = 4, 32, 2**15
_OVER_CLASSES = ("cross_entropy", "nll_loss", "kl_div")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_PICKING = ("gather", "mul", "rmul")  # as cross-entropy that is written by hand does
COMPARING = frozenset({*_OVER_CLASSES, *_BINARY, *_PICKING}) | functions.REGRESSION_LOSSES | functions.DIFFERENCES


def _labelled_rows(scores: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    places = ((labels >= 0) & (labels != ignored)).nonzero()
    places = places[:: math.ceil(max(1, len(places)) / max(_ROWS, _NUMBERS // scores.shape[-1]))]
    return scores[places.unbind(1)], labels[places.unbind(1)].long()


def _over_classes(scores: Tensor, targets: Tensor, ignored: int) -> Fit | None:
    """`scores` have their classes last. The constant output is the mean prediction, or else equal odds."""
    if targets.ndim < scores.ndim:
        scores, targets = _labelled_rows(scores, targets, ignored)
    else:
        kept = [1.0] * (scores.ndim - 1) + [math.inf]
        most = max(_NUMBERS, _ROWS * scores.shape[-1])
        scores, targets = (thinned(each, most, kept).flatten(0, -2).float() for each in (scores, targets))
    if len(scores) < _LEAST_ROWS or (targets == targets[0]).all():
        return None
    logs = scores.float().log_softmax(1).clamp(min=-1e30)
    mean = (logs.logsumexp(0) - math.log(len(logs))).expand_as(logs)
    loss, constant = (float(F.cross_entropy(each, targets)) for each in (logs, mean))
    floor = float(torch.special.entr(targets).sum(1).mean()) if targets.is_floating_point() else 0.0
    return Fit(loss, min(constant, math.log(scores.shape[1])), floor)


def _by_number(name: str, prediction: Tensor, targets: Tensor) -> Fit | None:
    kept = [8.0] + [1.0] * (prediction.ndim - 1)
    prediction, targets = (thinned(each, _NUMBERS, kept).float() for each in (prediction, targets))
    axes = 0 if len(targets) >= 4 * _LEAST_ROWS else tuple(range(targets.ndim))
    if targets.numel() < _LEAST_ROWS or (targets == targets[0]).all():
        return None
    mean = targets.mean(axes, keepdim=True).expand_as(targets)
    if name in _BINARY:
        shares = targets.clamp(0, 1)
        constant, floor = (float(F.binary_cross_entropy(each, shares)) for each in (mean.clamp(0, 1), shares))
        return Fit(float(getattr(F, name)(prediction, targets)), constant, floor)
    if name in ("l1_loss", "smooth_l1_loss", "huber_loss"):
        middle = targets.median(0).values if axes == 0 else targets.median()
        return Fit(float((prediction - targets).abs().mean()), float((middle - targets).abs().mean()))
    return Fit(float((prediction - targets).square().mean()), float((mean - targets).square().mean()))


def _of_picked(name: str, scores: Tensor, choice: Tensor) -> Fit | None:
    """Return the fit of log-probabilities that are gathered by their labels, or multiplied by one-hot rows."""
    if name == "gather":
        is_a_label = choice.numel() == scores.numel() // scores.shape[-1]
        return _over_classes(scores, choice.reshape(scores.shape[:-1]), -1) if is_a_label else None
    is_one_hot = choice.shape == scores.shape and (choice.amax(-1) == 1).all() and (choice.sum(-1) == 1).all()
    return _over_classes(scores, choice, -1) if is_one_hot and scores.ndim > 1 else None


def _fit(call: Call, first: Tensor, second: Tensor) -> Fit | None:
    prediction = first.detach()
    if call.name in _PICKING:
        return _of_picked(call.name, prediction, second) if first.grad_fn.name().startswith("LogSoftmax") else None
    if call.name in _OVER_CLASSES and prediction.ndim > 1:
        targets = second.exp() if call.keywords.get("log_target") else second
        if call.name != "kl_div":
            prediction, targets = (
                prediction.movedim(1, -1),
                targets.movedim(1, -1) if targets.ndim == first.ndim else targets,
            )
        return _over_classes(prediction, targets, call.keywords.get("ignore_index", -100))
    return _by_number(call.name, prediction, second) if prediction.shape == second.shape and second.ndim else None


def fit_of(call: Call) -> Fit | None:
    """Return the fit, if the call compares something that learns with targets that vary."""
    pair = call.argument(0, "input"), call.argument(2, "index") if call.name == "gather" else call.argument(1, "target")
    if not all(type(each) is Tensor and has_values(each) for each in pair):
        return None
    first, second = pair if pair[0].grad_fn is not None else pair[::-1]
    if first.grad_fn is None or second.requires_grad or first.is_complex():
        return None
    with torch.autocast(first.device.type, enabled=False):
        found = _fit(call, first, second)
    return found if found and 0 <= found.floor < found.constant < math.inf else None
