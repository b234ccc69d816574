"""Whether numbers are, to their last bits, as PyTorch's generator for the CPU left them.

It makes them from random numbers of limited precision, so only some values can come out. Any step of training, however
small, leaves values between those.
"""

import numpy as np

from actlab.scaled import Array

BLOCK = 16  # PyTorch draws this many normal numbers at a time: eight cosines, and then the sines of the same angles
_ROUNDING = 1.3  # epsilons, root mean square: one block in 10,000 misses by more if drawn, and 24 in 25 if trained
_HALF_PRECISION = 2**13  # a float32 that came from 16 bits is a multiple of this many of its last place
_CHECKED = 256  # the smallest values of a uniform draw, which have the most bits to spare
_BEYOND = 10  # a uniform draw's bound lies within this many mean gaps of its largest value, but for once in 20,000


def _in_their_precision(values: Array) -> Array:
    """Return the values as float32 if that holds them, as it does for a model that was converted to float64."""
    single = values.astype(np.float32)
    return single if np.array_equal(single, values) else values


def _is_normal_draw(blocks: Array) -> bool:
    """Return whether each pair is r cos(t), r sin(t) for an angle t that its format holds (Box and Muller, 1958)."""
    x, y = np.split(blocks.astype(float), 2, axis=1)
    nearest = (np.arctan2(y, x) % (2 * np.pi)).astype(blocks.dtype)
    angles = np.array([np.nextafter(nearest, -1), nearest, np.nextafter(nearest, 7)], dtype=float)
    misses = np.abs(1 - y / (x * np.tan(angles))).min(axis=0) / np.finfo(blocks.dtype).eps
    is_readable = np.isfinite(misses) & (y != 0)  # zeros, as for padding, and NaN say nothing of the other numbers
    return bool(np.square(misses[is_readable]).sum() < _ROUNDING**2 * is_readable.sum())


def _is_uniform_draw(blocks: Array) -> bool:
    """Return whether all are whole steps of 2^-23 times some bound, or of a power of two if they were rounded twice."""
    sizes = np.sort(np.abs(blocks[np.isfinite(blocks)]))
    if blocks.dtype != np.float32 or not np.any(sizes.view(np.int32) % _HALF_PRECISION):
        return False
    least, most = (sizes[-1] * np.array([1, 1 + _BEYOND / len(sizes)], np.float32)).view(np.int32)
    bounds = np.arange(least, most + 1, dtype=np.int32).view(np.float32)
    steps = np.append(bounds.astype(float) * 2**-23, np.spacing(sizes[-1]) / 2)
    for size in sizes[:_CHECKED]:
        steps = steps[(np.round(size / steps) * steps).astype(np.float32) == size]
    return len(steps) > 0


@np.errstate(all="ignore")
def is_a_draw(blocks: Array) -> bool:
    """Return whether blocks (any number, BLOCK) of a tensor are a normal or uniform draw around zero, of any size."""
    blocks = _in_their_precision(blocks)
    return _is_normal_draw(blocks) or _is_uniform_draw(blocks)
