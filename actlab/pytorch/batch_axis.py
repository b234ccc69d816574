"""Which of an input's first two axes holds the samples, as far as the batch itself tells.

A model whose `batch_first` is forgotten is the same program as a time-first one, so its layers can't tell.
"""

import math

import numpy as np
from torch import Tensor

from actlab.pytorch.containers import has_values
from actlab.pytorch.leaks import has_shifted_labels
from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import as_array
from actlab.scaled import Array
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, users

_LEAST_LENGTHS, _LEAST_PADDING = 3, 8  # different lengths, and padded steps in all: fewer may line up by chance


def _trails(is_padding: Array) -> bool:
    """Return whether each row's padding, once it starts, runs on to the row's end."""
    return bool((is_padding[:, 1:] >= is_padding[:, :-1]).all())


def _is_padding(marked: Array) -> bool:
    """Return whether the marks fill up rows of different lengths. In a sorted batch they fill up the columns too."""
    counts = marked.sum(axis=1)
    is_enough = len(set(counts)) >= _LEAST_LENGTHS and counts.sum() >= _LEAST_PADDING
    is_sorted = _trails(marked.T) or _trails(marked.T[:, ::-1])
    return is_enough and _trails(marked) and not marked[:, 0].any() and not is_sorted


def _has_padded_rows(steps: Array) -> bool:
    """Return whether one value pads the rows, on the right or on the left."""
    for rows in (steps, steps[:, ::-1]):
        repeated = np.unique(rows[rows[:, -1] == rows[:, -2], -1])
        if any(_is_padding(rows == value) for value in repeated):
            return True
    return False


def _steps(tensor: Tensor, shape: tuple[int, ...]) -> Array:
    """Return one number for each step of each sample, which is the same for steps that are the same."""
    return as_array(tensor.detach().real.reshape(*shape, -1).sum(2).nan_to_num())


def _keeps_the_layout(prediction: Node, shape: tuple[int, ...]) -> bool:
    """Return whether a prediction has the input's first two axes in their order, or had until they were merged."""
    while None in prediction.axes.leading and prediction.parents:
        prediction = prediction.parents[0]
    return tuple(size for axis, size in enumerate(prediction.shape) if axis in prediction.axes.leading) == shape


def _is_padded(run: Pass, source: Node, axis: int) -> bool:
    """Return whether the input, a mask or the labels are padded along the other axis."""
    shape, tensors = source.shape[:2], [run.inputs[source.index]]
    if shape[0] != shape[1]:  # else a batch-first mask of a time-first input would seem to have its layout
        tensors = [each for each in run.inputs if has_values(each) and each.shape[:2] == shape]
        labels = (each.target for each in run.comparisons.values() if _keeps_the_layout(each.prediction, shape))
        tensors += [each for each in labels if each.shape[:2] == shape or each.shape[:1] == (math.prod(shape),)]
    return any(_has_padded_rows(_steps(each, shape).swapaxes(0, axis)) for each in tensors)


def _has_lengths(run: Pass, samples: int, steps: int) -> bool:
    """Return whether an input gives each sample a length, of which the longest is the number of steps."""
    whole_numbers = (node for node in run.nodes[: len(run.inputs)] if not node.is_continuous)
    counts = (node for node in whole_numbers if all(each.role is not Role.EMBEDDING for each in users(node)))
    lengths = (run.inputs[node.index] for node in counts if node.shape == (samples,))
    return any(each.min() > 0 and each.max() == steps for each in lengths)


def _has_a_target_for_each(run: Pass, source: Node, samples: int, steps: int) -> bool:
    """Return whether the loss compares one answer for each sample, and none for each step."""
    return any(
        each.target.shape[:1] == each.prediction.shape[:1] == (samples,)
        and steps not in (*each.target.shape, *each.prediction.shape[:-1])
        and source in ancestors([each.prediction], with_controls=True)
        for each in run.comparisons.values()
    )


def _holds_the_samples(run: Pass, source: Node, axis: int) -> bool:
    samples, steps = source.shape[axis], source.shape[1 - axis]
    if has_shifted_labels(run, run.inputs[source.index], axis) or _is_padded(run, source, axis):
        return True
    if samples == steps:
        return False
    return _has_lengths(run, samples, steps) or _has_a_target_for_each(run, source, samples, steps)


def batch_axis(run: Pass, source: Node) -> int | None:
    """Return 0 for a batch-first input and 1 for a time-first one, or None if nothing tells or the signs disagree."""
    has_steps = len(source.shape) > 1 + source.is_continuous and source.shape[1] > 1
    if run.has_positions or not has_steps:
        return 0
    is_readable = has_values(run.inputs[source.index])
    axes = [axis for axis in (0, 1) if is_readable and _holds_the_samples(run, source, axis)]
    return axes[0] if len(axes) == 1 else None
