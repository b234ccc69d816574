"""Whether an output can read its own label: the labels are found among the inputs, and one of those is changed."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actlab.pytorch.comparisons import Comparison
from actlab.pytorch.containers import has_values
from actlab.pytorch.dependence import Experiment, changed_indices, first_wrong
from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import as_array
from actlab.records.wiring import Cause
from actlab.scaled import Array
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, in_order
from actlab.traces.wiring import Flaw

_LEAST_LABELS = 16  # fewer may equal some inputs by chance
_EQUAL, _COMMONEST = 0.98, 0.9  # shares of the labels: that equal their input, and at most, that have one value
_MOST_OFFSETS, _MOST_COMPARISONS, _MOST_NUMBERS = 32, 4, 2**22


class _Match(NamedTuple):
    """One position's labels and the inputs that equal them, by their flat indices, with a row for each sample."""

    labels: Array
    inputs: Array
    earlier_labels: Array
    steps_ahead: int
    is_whole_input: bool  # whether the labels are the input itself, as an autoencoder's are


def _by_sample(count: int, samples: int, axis: int, width: int) -> Array:
    """Return the flat indices of each sample's numbers, for steps of `width` numbers. Axis 1 is time-first."""
    indices = np.arange(count)
    return (indices.reshape(-1, samples, width).swapaxes(0, 1) if axis else indices).reshape(samples, -1)


def _matches(source: Tensor, target: Tensor, axis: int, features: int, stride: int) -> Iterator[_Match]:
    """Yield each way in which the labels are a run of the inputs, of which they take every `stride`-th."""
    samples, width = source.shape[axis], features // stride
    if target.numel() % (samples * (width if axis else 1)):
        return
    input_places = _by_sample(source.numel(), samples, axis, features)
    label_places = _by_sample(target.numel(), samples, axis, width)
    x, y = as_array(source).ravel()[input_places], as_array(target).ravel()[label_places]
    counts = np.isfinite(y) if target.is_floating_point() else y >= 0
    first = int(counts.sum(axis=0).argmax())
    agree = ((x == y[:, first, None]) | ~counts[:, first, None]).all(axis=0)
    for offset in np.flatnonzero(agree[stride * first :])[:_MOST_OFFSETS].tolist():
        given = x[:, offset::stride][:, : y.shape[1]]
        labels, counted = y[:, : given.shape[1]], counts[:, : given.shape[1]]
        # A lone label that is an early step may be a test of memory.
        is_fair = y.shape[1] == 1 and (offset < x.shape[1] - features or x.shape[1] == features)
        if is_fair or counted.sum() < _LEAST_LABELS or (given == labels)[counted].mean() < _EQUAL:
            continue
        if np.unique(labels[counted], return_counts=True)[1].max() < _COMMONEST * counted.sum():
            columns = np.flatnonzero(counted.any(axis=0))
            column = columns[3 * len(columns) // 4]
            rows, is_whole = counted[:, column], not offset and stride == 1
            places = label_places[rows, column], input_places[:, offset + stride * column], label_places[:, :column]
            yield _Match(*places, offset // features if y.shape[1] > 1 else 0, is_whole)


def _is_one_hot(source: Tensor) -> bool:
    is_readable = source.ndim == 3 and source.is_floating_point() and has_values(source)
    return is_readable and bool(((source == 0) | (source == 1)).all() and (source.sum(2) <= 1).all())


def _find_labels(source: Tensor, target: Tensor) -> _Match | None:
    if not target.is_floating_point() and _is_one_hot(source):
        match, classes = _find_labels(source.argmax(2), target), source.shape[2]
        return match and match._replace(inputs=(classes * match.inputs[:, None] + np.arange(classes)).ravel())
    is_continuous = source.is_floating_point()
    if not has_values(source) or is_continuous != target.is_floating_point():
        return None
    if source.ndim < 2 or source.numel() > _MOST_NUMBERS or source.is_complex():
        return None
    if target.numel() >= 2 * source.numel():  # they are no run of the inputs, as where a VAE draws several codes
        return None
    features = source.shape[-1] if is_continuous and source.ndim == 3 else 1
    if is_continuous and source.ndim == 2 and target.numel() < 2 * source.numel() // 3:  # a table, and no series
        return None
    layouts = ((axis, stride) for axis in range(1 + (source.ndim <= 3)) for stride in sorted({1, features}))
    found = [_matches(source, target, axis, features, stride) for axis, stride in layouts]
    if features > 1 and source.shape[:2] == target.shape[:2]:  # each channel may be a series, as in a convolution
        found.append(_matches(source.flatten(0, 1), target, 0, 1, 1))
    return next(itertools.chain(*found), None)


def _set_to_an_extreme(places: Array, tensor: Tensor) -> None:
    index = tuple(torch.as_tensor(each, device=tensor.device) for each in np.unravel_index(places, tensor.shape))
    tensor[index] = torch.where(tensor[index] == tensor.max(), tensor.min(), tensor.max())


def _start(change: Tensor) -> int:
    """Return the first position that has changed, along whichever axis that is latest."""
    return max((int(changed_indices(change, axis)[0]) for axis in range(change.ndim)), default=0)


def _is_pooled(node: Node, source: Node) -> bool:
    """Return whether a node holds a few vectors for a whole sequence, as an autoencoder's code does."""
    features = node.shape[-1 if node.axes.feature is None else node.axes.feature] if node.shape else 1
    vectors = math.prod(node.shape) / max(1, features)
    is_a_code = node.role in (Role.WEIGHT, Role.RECURRENT) or (len(node.shape) < 3 and node.role is Role.OTHER)
    return is_a_code and 2 * vectors < math.prod(source.shape[:2])


def _leak(experiment: Experiment, loss: Node, found: Comparison, source: Node, match: _Match) -> Flaw | None:
    def by_label(change: Tensor) -> Array:
        return (change if found.class_axis is None else change.any(found.class_axis)).cpu().numpy().ravel()

    changes = partial(experiment.changes, source, partial(_set_to_an_extreme, match.inputs))
    changed = changes({found.prediction}, by_label).get(found.prediction)
    if changed is None or len(changed) != found.target.numel() or not changed[match.labels].any():
        return None
    if match.is_whole_input:  # an autoencoder sees all of its input, and only a causal model is meant to predict
        is_over_classes = loss.function not in functions.DIFFERENCES | functions.REGRESSION_LOSSES
        is_causal = match.earlier_labels.size and not changed[match.earlier_labels].any()
        return Flaw(Cause.UNSHIFTED, loss) if is_over_classes and is_causal else None
    if not match.steps_ahead:
        return Flaw(Cause.UNSHIFTED, loss)
    on_the_way = ancestors([found.prediction], with_controls=True)
    # What reaches an output only through a code is the code's to carry.
    codes = () if found.target.is_floating_point() else [node for node in on_the_way if _is_pooled(node, source)]
    starts = changes(on_the_way, _start, codes)
    too_early = {node: start < starts.get(source, 0) for node, start in starts.items()}
    for node in in_order(starts):
        if node.shape[:1] == (math.prod(source.shape[:2]),):  # its positions are merged with the batch
            too_early[node] |= any(map(too_early.get, node.parents))
    return Flaw(Cause.SEES_AHEAD, first_wrong(found.prediction, too_early)) if too_early.get(found.prediction) else None


def has_shifted_labels(run: Pass, source: Tensor, axis: int) -> bool:
    """Return whether the labels are this input's later tokens, if its samples lie along `axis`."""
    tokens = (each.target for each in run.comparisons.values() if not source.is_floating_point() and source.ndim == 2)
    return any(match.steps_ahead for each in tokens for match in _matches(source, each, axis, 1, 1))


def label_leaks(experiment: Experiment) -> Iterator[Flaw]:
    run = experiment.run
    for loss, found in list(run.comparisons.items())[:_MOST_COMPARISONS]:
        used = ancestors([found.prediction], with_controls=True)
        sources = [source for source in run.nodes[: len(run.inputs)] if source in used]
        matches = {each: match for each in sources if (match := _find_labels(run.inputs[each.index], found.target))}
        # Of two inputs that hold the labels, the longer is what a decoder is meant to copy.
        source = min(matches, key=lambda each: math.prod(each.shape), default=None)
        if source and (flaw := _leak(experiment, loss, found, source, matches[source])):
            yield flaw
