"""Random numbers, addressed by seed, purpose and layer.

Any draw can be made again at any time, so the backward pass redraws in place of storing, and no
seed depends on what else runs. All come from SFC64's raw bits, a stream that NumPy promises to keep.
"""

import hashlib
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from actlab.scaled import Array
from actlab.simulation.rows import Spread

_PAGE = 8192  # numbers that one seed draws at a time, when a layer needs fewer
_PIECE = 32768  # words that are turned into numbers at a time, to stay in the cache
# For each 11 bits of an angle, by the lowest of them: the points on the unit circle that they stand for.
_TURNS = {lowest: np.exp(2j * math.pi * (np.arange(2048) * 2.0 ** (lowest - 32) % 1)) for lowest in (0, 11, 22)}
_local = threading.local()


def _generator(*address: object) -> np.random.BitGenerator:
    """This thread's generator, set to the start of the stream with this address."""
    if not hasattr(_local, "generator"):
        _local.generator = np.random.SFC64(0)
    state = np.frombuffer(hashlib.blake2b(repr(address).encode(), digest_size=32).digest(), "<u8")
    _local.generator.state = {"bit_generator": "SFC64", "state": {"state": state}, "has_uint32": 0, "uinteger": 0}
    return _local.generator


def _normal(words: Array, out: Array) -> None:
    """Box-Muller. The radius comes from a word's top 53 bits, and the angle from its low 32.

    The angle's parts are looked up and multiplied, since NumPy vectorises no sine or cosine on most processors.
    """
    points, bits = out.view(complex)[..., 0], words.view(np.int64)
    index = bits & 2047
    _TURNS[0].take(index, out=points, mode="wrap")
    for lowest in (11, 22):
        np.right_shift(bits, lowest, out=index)
        index &= 2047
        points *= _TURNS[lowest].take(index, mode="wrap")
    words >>= np.uint64(11)
    radius = words.view(np.int64) + 0.5
    radius *= 2.0**-53
    np.log(radius, out=radius)
    radius *= -2
    points *= np.sqrt(radius, out=radius)


def _uniform(words: Array, out: Array) -> None:
    out[...] = words.astype("<u8", copy=False).view("<i4").reshape(out.shape)


def _truncated_normal(words: Array, out: Array) -> None:
    """Cut at two standard deviations, by inverting the distribution function."""
    from scipy.special import ndtri

    _uniform(words, out)
    out *= math.erf(math.sqrt(2)) / 2**32
    out += 0.5
    ndtri(out, out=out)


@dataclass(frozen=True)
class Law:
    """A zero-mean distribution: `fill` turns each 64-bit word into two numbers of deviation `std`."""

    fill: Callable[[Array, Array], None]
    std: float


UNIFORM_LIMIT = 2.0**31
LAWS = {
    "normal": Law(_normal, 1.0),
    "uniform": Law(_uniform, UNIFORM_LIMIT / math.sqrt(3)),
    "truncated_normal": Law(_truncated_normal, 0.87962566103423978),
}


def draw(law: str, seeds: Sequence[int], shape: tuple[int, ...], *address: object, spread: Spread = map) -> Array:
    """An array (seeds, *shape). With the same address, a shorter draw is the start of a longer one."""
    size, fill = math.prod(shape), LAWS[law].fill
    pairs = (size + 1) // 2
    out = np.empty((len(seeds), pairs, 2))
    if 2 * pairs > _PIECE:
        for row, seed in zip(out, seeds, strict=True):
            generator = _generator(seed, *address)
            pieces = [row[start : start + _PIECE] for start in range(0, pairs, _PIECE)]
            list(spread(fill, map(generator.random_raw, map(len, pieces)), pieces))
    else:
        step = _PIECE // pairs
        for start in range(0, len(seeds), step):
            words = [_generator(seed, *address).random_raw(pairs) for seed in seeds[start : start + step]]
            fill(np.array(words), out[start : start + step])
    return out.reshape(len(seeds), -1)[:, :size].reshape(len(seeds), *shape)


def permutations(seeds: Sequence[int], count: int, *address: object) -> Array:
    """A random order of range(count) for each seed."""
    return np.array([_generator(seed, *address).random_raw(count).argsort(kind="stable") for seed in seeds])


def choose(seed: int, count: int, among: int, *address: object) -> Array:
    """`count` of range(among), without repeats: the start of what `permutations` gives."""
    keys = _generator(seed, *address).random_raw(among)
    chosen = np.argpartition(keys, count - 1)[:count]
    return chosen[keys[chosen].argsort()]


def page_length(size: int) -> int:
    """Return how many layers' numbers are drawn at a time, where one layer needs `size` of them."""
    return max(1, _PAGE // size)


class Draws:
    """The numbers of each layer for some seeds. Small layers are drawn a page at a time."""

    def __init__(self, seeds: Sequence[int], depth: int, spread: Spread = map) -> None:
        self.seeds, self.depth, self.spread = seeds, depth, spread
        self._pages: dict[str, tuple[tuple[object, ...], Array]] = {}

    def at(self, purpose: str, law: str, layer: int, shape: tuple[int, ...]) -> Array:
        """An array (seeds, *shape), shared with other callers and so not to be changed."""
        length = page_length(math.prod(shape))
        page, offset = divmod(layer, length)
        key = (purpose, page, shape)
        held = self._pages.get(purpose)
        if held is None or held[0] != key:
            layers = min(length, self.depth - page * length)
            held = self._pages[purpose] = key, draw(law, self.seeds, (layers, *shape), *key, spread=self.spread)
        return held[1][:, offset]
