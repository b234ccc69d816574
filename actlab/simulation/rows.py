"""Work on a batch's rows: done once where the inputs have merged, and shared between cores where they are many."""

import math
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import numpy as np

from actlab.scaled import Array, Scaled

Spread = Callable[..., Iterable[Any]]  # `map`, or a pool's

WORTH_MERGING = 2**10  # numbers in one network's batch
_ROUNDING = 2.0**-48  # merged inputs stay a few rounding errors apart, since each layer adds new ones
_BLOCK_NUMBERS = 2**16  # a block of this many stays in the cache
_BLOCK_LENGTH = 512  # of a product. BLAS packs the other operand anew for each block, so they should be few
_LARGE_PRODUCT = 2**24  # multiplications for one network


def are_within(h: Scaled, tolerance: float) -> Array:
    """For each network, whether its rows differ by less than this share of their length."""
    first = h.values[:, :1]
    gaps = h.values - first
    is_close = np.vecdot(gaps, gaps) <= tolerance**2 * np.vecdot(first, first)
    if h.exponent is not None:
        is_close &= (h.exponent == h.exponent[:, :1])[..., 0]
    return np.asarray(is_close.all(axis=-1))


def merge(h: Scaled, networks: Array) -> Scaled:
    """Make the rows of each of these networks equal, if they differ only by rounding."""
    merging = networks & ~are_merged(h.values)
    if merging.any():
        merging &= are_within(h, _ROUNDING)
    if not merging.any():
        return h
    return Scaled(np.where(merging[:, None, None], h.values[:, :1], h.values), h.exponent)


def are_merged(rows: Array) -> Array:
    """For each network, whether its rows are all equal."""
    merged = rows[..., 0, -1] == rows[..., -1, -1]
    return (rows == rows[..., :1, :]).all(axis=(-2, -1)) if np.count_nonzero(merged) else merged


def map_rows(spread: Spread, function: Callable[..., Array], *batches: Array) -> Array:
    """`function(*batches)`, for one that treats each row alone and keeps its shape."""
    first = batches[0]
    if len(batches) == 1 and are_merged(first).all():
        return function(first[..., :1, :]).repeat(first.shape[-2], axis=-2)
    blocks = min(first.size // _BLOCK_NUMBERS, first.shape[-2])
    if blocks < 2:
        return function(*batches)

    def fill(out: Array, *parts: Array) -> None:
        out[...] = function(*parts)

    result = np.empty(first.shape)
    list(spread(fill, *(np.array_split(each, blocks, axis=-2) for each in (result, *batches))))
    return result


def _blocks(rows: Array, matrix: Array, out: Array) -> tuple[Iterable[Array], ...]:
    """The operands of one network's product, cut across its longer side into an even number of parts."""
    count = 2 * math.ceil(max(out.shape) / _BLOCK_LENGTH / 2)
    if out.shape[0] >= out.shape[1]:
        return np.array_split(rows, count), repeat(matrix), np.array_split(out, count)
    return repeat(rows), np.array_split(matrix, count, axis=1), np.array_split(out, count, axis=1)


def multiply(spread: Spread, rows: Array, matrix: Array) -> Array:
    """rows @ matrix. A large product goes in blocks that its shape alone sets, so no number depends on the cores."""
    count = rows.shape[-2]
    if count * matrix.shape[-2] * matrix.shape[-1] < _LARGE_PRODUCT:
        return rows @ matrix
    networks = np.broadcast_shapes(rows.shape[:-2], matrix.shape[:-2])
    result = np.empty((*networks, count, matrix.shape[-1]))
    rows, matrix = (np.broadcast_to(each, networks + each.shape[-2:]) for each in (rows, matrix))
    for network, is_merged in np.ndenumerate(are_merged(rows)):
        if is_merged:
            result[network] = rows[network][0] @ matrix[network]
        else:
            list(spread(np.matmul, *_blocks(rows[network], matrix[network], result[network])))
    return result
