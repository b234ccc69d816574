"""Whether one sample's output depends on another sample, and at which step that begins."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from actlab.pytorch.batch_axis import batch_axis
from actlab.pytorch.dependence import Experiment, changed_indices, first_wrong
from actlab.pytorch.passes import Pass
from actlab.records.wiring import Cause
from actlab.traces import functions, pooling
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, descendants, in_order
from actlab.traces.trunk import is_attention
from actlab.traces.wiring import Flaw

_TO_THE_SOFTMAX = 8  # calls, at most, from the product of queries and keys
_SORTS = ("sort", "argsort")
_CHANGED = 1  # the sample that is changed: a recurrence reaches others from it in either direction


def _replace_sample(axis: int, tensor: Tensor) -> None:
    """Give one sample the values of another, or an extreme where those are the same, as padding is."""
    own, other = tensor.select(axis, _CHANGED), tensor.select(axis, 0)
    if not tensor.is_complex():
        extreme = torch.where(own == tensor.amax(axis), tensor.amin(axis), tensor.amax(axis))
        other = torch.where(own == other, extreme, other)
    own.copy_(other)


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


def _has_edges(run: Pass, samples: int) -> bool:
    """Return whether one input holds a graph's edges."""
    shapes = [each.shape for each in run.nodes[: len(run.inputs)]]
    return len(shapes) > 1 and any(shape == (samples, samples) or shape[:1] == (2,) != (samples,) for shape in shapes)


def _by_the_input(source: Node, of_a_batch: Cause, of_rows: Cause) -> Cause | None:
    """Return the cause that suits an input, whose plain rows may be one sequence or set. Lone tokens surely are."""
    axes_of_a_sample = sum(size > 1 for size in source.shape[1:]) + (not source.is_continuous)
    return of_a_batch if axes_of_a_sample > 1 else of_rows if source.is_continuous else None


def _cause(run: Pass, source: Node, node: Node, samples: int) -> Cause | None:
    """Return None for a step that joins samples on purpose, as a graph's edges and a contrastive loss do."""
    if node.function in functions.RESHAPES:
        return None if _groups_the_samples(node, samples) else Cause.RESHAPE
    if _sorts(node):
        return Cause.LEFT_SORTED if _labels_stay_put(run) else None
    if _has_edges(run, samples):
        return None
    if node.role is Role.SOFTMAX:
        return Cause.OVER_THE_BATCH if node.shape[1:] not in ((), (1,)) else None  # else it pools one bag's items
    makes_scores = node.role is Role.MIX and any(map(is_attention, run.nodes[node.index :][:_TO_THE_SOFTMAX]))
    if not (makes_scores or node.role in (Role.RECURRENT, Role.ATTENTION)):
        return None
    is_one_sequence = node.role is Role.RECURRENT and (len(node.shape) < 3 or 1 in node.shape[:2])
    return _by_the_input(source, Cause.OVER_THE_ROWS if is_one_sequence else Cause.OVER_THE_BATCH, Cause.OVER_THE_ROWS)


def _cause_of_pooling(run: Pass, source: Node, pool: Node, axis: int) -> Cause | None:
    """A network for one set of rows may hand their summary back to each."""
    of_rows = Cause.POOLED_ROWS if pooling.way_back(pool, source, run.main.path[-1], axis) else Cause.POOLED_BATCH
    return None if _has_edges(run, source.shape[axis]) else _by_the_input(source, Cause.POOLED_BATCH, of_rows)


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


def _has_rows_for(output: Node, source: Node, axis: int) -> bool:
    """Return whether the output may have an answer for each of the samples, if those lie along this axis."""
    samples = source.shape[axis]
    may_be_merged = output.shape[0] % samples == 0 and not (axis and output.shape[0] == source.shape[0])
    return may_be_merged or samples in output.shape[:-1]


def _pools_the_samples(pool: Node, source: Node, axis: int, experiment: Experiment) -> bool:
    """Return whether the pooled axis holds the samples. Axes are followed by their sizes, which may agree by chance."""
    pooled = pool.parents[0]
    along = pooling.samples_axis(pooled, source, axis) or 0
    edit, read = partial(_replace_sample, axis), partial(changed_indices, axis=along)
    changed = experiment.changes(source, edit, {pooled}, read).get(pooled, ())
    return 0 < len(changed) <= pooled.shape[along] / source.shape[axis]


def _is_a_mistake(pool: Node, source: Node, axis: int, run: Pass, is_batch_first: bool) -> bool:
    """Return whether the samples are given their pool back, or it takes their place where they are still wanted."""
    output = run.main.path[-1]
    is_learned = pool.weight_depth > 0  # a summary of the raw inputs only prepares them, as in filling gaps
    if is_learned and _has_rows_for(output, source, axis) and pooling.way_back(pool, source, output, axis):
        return True
    leaves_steps = is_batch_first and pooling.leaves_a_row_for_each_step(pool, source, output)
    return axis == 0 and (leaves_steps or pooling.leaves_one_answer_for_all(pool, source))


def _wrong_pool(source: Node, axis: int, steps: list[Node], told: int | None, experiment: Experiment) -> Node | None:
    """Return a step that pools the samples by mistake. Axis 1 is time, unless a layer takes it for the batch."""
    run = experiment.run
    is_batch_first = told == 0 or (told is None and run.batch_is_known and run.batch == 0)
    pools = pooling.poolings(steps, source, axis) if axis in (0, run.batch) else []
    mistakes = (each for each in pools if _is_a_mistake(each, source, axis, run, is_batch_first))
    return next((each for each in mistakes if _pools_the_samples(each, source, axis, experiment)), None)


def _spreading(source: Node, axis: int, nodes: set[Node], experiment: Experiment) -> dict[Node, bool]:
    """Return, for each of the nodes that one sample changes, whether the change reaches other samples."""
    return experiment.changes(source, partial(_replace_sample, axis), nodes, partial(_spreads, source.shape[axis]))


def _scores_pairs(source: Node, axis: int, on_the_way: set[Node], experiment: Experiment) -> bool:
    """Return whether the samples stay apart until they are scored against one another, as for a contrastive loss."""
    run = experiment.run
    node = first_wrong(run.main.path[-1], _spreading(source, axis, on_the_way, experiment))
    return node.role is Role.MIX and _cause(run, source, node, source.shape[axis]) is None


def _mixing_of(source: Node, experiment: Experiment) -> Iterator[Flaw]:
    """Yield the step that mixes the samples, unless they stay apart along an axis that may be the batch."""
    run = experiment.run
    output = run.main.path[-1]
    on_the_way = ancestors([output], with_controls=True)
    steps = in_order(descendants([source], on_the_way))
    if not (pooling.poolings(steps, source, 0) or any(_may_mix(node, source.shape[0]) for node in steps)):
        return
    told = batch_axis(run, source)
    has_lost_the_batch = told == 0 and pooling.has_a_row_for_each_step(output, source)
    suspects: dict[int, Node | None] = {}  # the axes along which samples mix, each with its pool if it has one
    for axis in [0] if told == 0 else [run.batch, 1 - run.batch]:
        if pool := _wrong_pool(source, axis, steps, told, experiment):
            suspects[axis] = pool
        elif has_lost_the_batch or _has_rows_for(output, source, axis):
            spreads = _spreading(source, axis, {output}, experiment).get(output)
            if spreads is False or (spreads and axis == 1 and _scores_pairs(source, axis, on_the_way, experiment)):
                if axis == 1 and told is None:
                    yield Flaw(Cause.TIME_FIRST, source, source.shape[:2])
                return
            if spreads:
                suspects[axis] = None
    if not suspects:
        return
    axis = min(suspects)
    if node := suspects[axis]:
        cause = _cause_of_pooling(run, source, node, axis)
    else:
        node = first_wrong(output, _spreading(source, axis, on_the_way, experiment))
        cause = _cause(run, source, node, source.shape[axis])
    if cause:
        yield Flaw(cause, node)
