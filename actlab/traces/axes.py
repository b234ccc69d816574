"""Which axis of a tensor is the batch, and which has the features.

The batch is the input's first axis or its second. Both are followed until a function shows which.
"""

from typing import Any, NamedTuple

from actlab.traces import functions


class Axes(NamedTuple):
    """Where the input's first and second axes now lie, and the features with their number. None is merged or gone."""

    leading: tuple[int | None, int | None]
    feature: int | None = None
    features: int = 0


def of_input(tensor: Any) -> Axes:
    return Axes((0 if tensor.ndim else None, 1 if tensor.ndim > 1 else None))


def _first_of_size(shape: tuple[int, ...], size: int, order: list[int], taken: set[int | None]) -> int | None:
    return next((axis for axis in order if 0 <= axis < len(shape) and shape[axis] == size and axis not in taken), None)


def _permuted(axis: int | None, before: Any, after: Any) -> int | None:
    if axis is None:
        return None
    mark = before.shape[axis], before.stride(axis)
    marks = list(zip(after.shape, after.stride(), strict=True))
    return marks.index(mark) if mark in marks else None


def follow(axes: Axes, function: str, before: Any, after: Any, sizes: tuple[int, int], batch: int) -> Axes:
    """The axes of a function's result. `sizes` are those of the input's first two, and the `batch` one wins a tie."""
    shape = tuple(after.shape)
    if function in functions.PERMUTATIONS:
        first, second = (_permuted(axis, before, after) for axis in axes.leading)
        return Axes((first, second), _permuted(axes.feature, before, after), axes.features)
    if shape == before.shape:
        return axes
    leading: list[int | None] = [None, None]
    for which in (batch, 1 - batch):
        order = [-1 if (axis := axes.leading[which]) is None else axis, *range(len(shape))]
        leading[which] = _first_of_size(shape, sizes[which], order, set(leading))
    stayed = axes.feature if axes.feature is not None and len(shape) == before.ndim else -1
    feature = _first_of_size(shape, axes.features, [stayed, len(shape) - 1, 1], {leading[0]})
    return Axes((leading[0], leading[1]), stayed if feature is None and stayed >= 0 else feature, axes.features)


def after_weights(axes: Axes, function: str, result: Any) -> Axes:
    feature = min(1, result.ndim - 1) if function in functions.CONVOLUTIONS else result.ndim - 1
    if feature < 0:
        return axes
    first, second = (None if axis == feature else axis for axis in axes.leading)
    return Axes((first, second), feature, result.shape[feature])


def varies_along_the_second(constant: tuple[int, ...], signal: tuple[int, ...]) -> bool:
    """Return whether a constant that is added to a sequence differs only by its second axis, as positions do."""
    padded = (1,) * (len(signal) - len(constant)) + constant
    return len(padded) == len(signal) == 3 and padded[0] == 1 < padded[1]


def batch_axis_of(function: str, args: tuple[Any, ...]) -> int | None:
    """Where the function takes its first argument's batch to be, if it says."""
    if function in functions.CONVOLUTIONS or function in ("batch_norm", "group_norm", functions.FUSED_ATTENTION):
        return 0
    if function == functions.MULTI_HEAD:
        return 1
    if function in functions.RECURRENT and isinstance(args[3], bool):  # else the sequences are packed
        return 0 if args[8] else 1
    return None
