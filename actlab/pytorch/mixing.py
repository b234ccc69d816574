"""Whether one sample's output depends on another sample, and at which step that begins."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from actlab.pytorch.dependence import Experiment, changed_indices, first_wrong
from actlab.pytorch.leaks import has_labels_along_its_rows
from actlab.pytorch.passes import Pass
from actlab.records.wiring import Cause
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, descendants
from actlab.traces.trunk import is_attention
from actlab.traces.wiring import Flaw

_TO_THE_SOFTMAX = 8  # calls, at most, from the product of queries and keys
_SORTS = ("sort", "argsort")
_CHANGED = 1  # the sample that is changed: a recurrence reaches others from it in either direction


def _replace_sample(axis: int, tensor: Tensor) -> None:
    tensor.select(axis, _CHANGED).copy_(tensor.select(axis, 0))


def _spreads(samples: int, change: Tensor) -> bool:
    """Return whether a change lies outside its own sample, along every axis that the samples could be merged into."""
    for axis, size in enumerate(change.shape):
        indices = changed_indices(change, axis) if size % samples == 0 else None
        strides = [each for each in range(1, size // samples + 1) if size // samples % each == 0]
        if indices is not None and any((indices // stride % samples == _CHANGED).all() for stride in strides):
            return False
    return True


def _sorts(node: Node) -> bool:
    return any(each.function in _SORTS and each.shape == node.shape[:1] for each in node.controls)


def _labels_stay_put(run: Pass) -> bool:
    """Return whether the loss compares the output with labels that no sort has touched."""
    sides = (
        each
        for loss, found in run.comparisons.items()
        for each in loss.parents + loss.controls
        if each is not found.prediction
    )
    return bool(run.comparisons) and all(each.function not in _SORTS for each in ancestors(sides, with_controls=True))


def _may_mix(node: Node, samples: int) -> bool:
    """Return whether a step moves the first axis or works along it. Where none does, no pass is needed."""
    is_first = all(each.shape[:1] == (samples,) and each.axes.leading[0] == 0 for each in (node, *node.parents))
    moves = node.role is Role.MOVE and (not is_first or _sorts(node))
    return moves or node.attributes.mixes_along == 0 or (node.role is Role.ATTENTION and len(node.shape) < 3)


def _groups_the_samples(node: Node, samples: int) -> bool:
    """Return whether a reshape splits the batch into groups, as of frames into clips."""
    return node.shape[0] not in (1, samples) and any(math.prod(node.shape[:axes]) == samples for axes in (2, 3))


def _cause(run: Pass, source: Node, node: Node, samples: int) -> Cause | None:
    """Return None for a step that joins samples on purpose, as a graph's edges and a contrastive loss do."""
    if node.function in functions.RESHAPES:
        return None if _groups_the_samples(node, samples) else Cause.RESHAPE
    if _sorts(node):
        return Cause.LEFT_SORTED if _labels_stay_put(run) else None
    shapes = [each.shape for each in run.nodes[: len(run.inputs)]]
    if len(shapes) > 1 and any(shape == (samples, samples) or shape[:1] == (2,) != (samples,) for shape in shapes):
        return None  # one input holds a graph's edges
    if node.role is Role.SOFTMAX:
        return Cause.OVER_THE_BATCH if node.shape[1:] not in ((), (1,)) else None  # else it pools one bag's items
    makes_scores = node.role is Role.MIX and any(map(is_attention, run.nodes[node.index :][:_TO_THE_SOFTMAX]))
    if not (makes_scores or node.role in (Role.RECURRENT, Role.ATTENTION)):
        return None
    axes_of_a_sample = sum(size > 1 for size in source.shape[1:]) + (not source.is_continuous)
    return Cause.OVER_THE_BATCH if axes_of_a_sample > 1 else Cause.OVER_THE_ROWS if source.is_continuous else None


def mixed_samples(experiment: Experiment) -> Iterator[Flaw]:
    """Yield the step that mixes the samples of the largest input, or of other floats that come one for each sample."""
    run = experiment.run
    inputs = run.nodes[: len(run.inputs)]
    entering = ancestors([run.main.entry], with_controls=True).intersection(inputs)
    main = max(entering, key=lambda node: (math.prod(node.shape), -node.index), default=None)
    if not (main and main.shape and main.shape[0] > 1 and run.main.path[-1].shape):
        return
    others = (each for each in inputs if each is not main and each.is_continuous and each.shape[:1] == main.shape[:1])
    yield from _mixing_of(main, experiment)
    for source in others:  # it may be a mask or a graph's edges, which are meant to join rows
        yield from (flaw for flaw in _mixing_of(source, experiment) if flaw.cause is Cause.RESHAPE)


def _mixing_of(source: Node, experiment: Experiment) -> Iterator[Flaw]:
    """Yield the step that mixes the samples, unless they stay apart along the input's first axis or its second."""
    run = experiment.run
    output = run.main.path[-1]
    on_the_way = ancestors([output], with_controls=True)
    if not any(_may_mix(node, source.shape[0]) for node in descendants([source], on_the_way)):
        return
    may_be_time_first = len(source.shape) > 1 + source.is_continuous and source.shape[1] > 1
    may_be_time_first &= not (run.has_positions or has_labels_along_its_rows(run, run.inputs[source.index]))
    suspects = {}
    for axis in sorted(range(1 + may_be_time_first), key=lambda axis: axis != run.batch):
        samples = source.shape[axis]
        may_be_merged = output.shape[0] % samples == 0 and not (axis and output.shape[0] == source.shape[0])
        if may_be_merged or samples in output.shape[:-1]:
            edit, read = partial(_replace_sample, axis), partial(_spreads, samples)
            changes = partial(experiment.changes, source, edit, read=read)
            if (spreads := changes({output}).get(output)) is False:
                return
            if spreads:
                suspects[axis] = changes
    if suspects:
        node = first_wrong(output, suspects[min(suspects)](on_the_way))
        if cause := _cause(run, source, node, source.shape[min(suspects)]):
            yield Flaw(cause, node)
