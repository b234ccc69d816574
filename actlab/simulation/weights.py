"""The two engines. They differ only in how they apply a layer's W, and its transpose, to a batch.

Inputs are rows here, so each formula is the transpose of the one in docs/method.md.
"""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np

from actlab.errors import ActlabError
from actlab.network.stack import Stack
from actlab.network.steps.base import Weights
from actlab.network.steps.linear import Linear
from actlab.scaled import Array
from actlab.simulation.draws import LAWS, Draws
from actlab.simulation.rows import WORTH_MERGING, Spread, are_merged, multiply

_ROUNDING = 1e-8  # a direction that holds less of any input than this is rounding noise
_GRAM_NUMBERS = 2**11  # from this many numbers in one seed's batch, its Gram matrix is a quicker way than QR
_GRAM_CONDITION = 1e3  # up to here, the frame that it gives is orthonormal to 1e-10


class Redrawable(Weights, Protocol):
    def apply_again(self, first: Array, second: Array) -> Array:
        """The same W on a second batch, now that it has been applied to the first."""


@cache
def _lower_ones(rows: int, columns: int) -> Array:
    return np.tri(rows, columns)


def _triangle(rows: Array) -> Array:
    """L of rows = L Q, with a diagonal that is never negative."""
    if rows.shape[-2] == 1:
        return np.sqrt(np.vecdot(rows, rows))[..., None]
    packed = np.linalg.qr(rows.mT, mode="raw")[0][..., : rows.shape[-2]]
    return packed * np.copysign(_lower_ones(*packed.shape[-2:]), packed.diagonal(0, -2, -1)[..., None, :])


def _factor(rows: Array) -> tuple[Array, Array]:
    """L and Q of rows = L Q: Q's rows are orthonormal, and L is `_triangle`'s to the last bit."""
    if rows.shape[-2] == 1:
        length = _triangle(rows)
        return length, rows / np.where(length > 0, length, 1.0)
    frame, upper = np.linalg.qr(rows.mT)
    signs = np.copysign(1.0, upper.diagonal(0, -2, -1))[..., None, :]
    return upper.mT * signs, frame.mT * signs.mT


def _cholesky(grams: Array) -> Array:
    """Return each seed's Cholesky factor, or NaN where it has none."""
    try:
        return np.linalg.cholesky(grams)
    except np.linalg.LinAlgError:  # NumPy doesn't say which of them failed
        if len(grams) == 1:
            return np.full(grams.shape, np.nan)
        return np.concatenate([_cholesky(gram[None]) for gram in grams])


def _quick_factor(rows: Array, with_frame: bool) -> tuple[Array, Array | None]:
    """As `_factor`, to rounding, from the Gram matrices. QR takes over in each seed whose rows are too alike."""
    count, width = rows.shape[-2:]
    if count * width < _GRAM_NUMBERS or not 1 < count <= width // 2:
        return _factor(rows) if with_frame else (_triangle(rows), None)
    grams = rows @ rows.mT
    lower = _cholesky(grams)
    inverse = np.linalg.inv(lower)
    frame = inverse @ rows if with_frame else None
    condition_squared = np.einsum("sij,sij,sjj->s", inverse, inverse, grams)  # as if each row had a length of 1
    if not condition_squared.max() < _GRAM_CONDITION**2:
        unsafe = ~(condition_squared < _GRAM_CONDITION**2)
        if frame is None:
            lower[unsafe] = _triangle(rows[unsafe])
        else:
            lower[unsafe], frame[unsafe] = _factor(rows[unsafe])
    return lower, frame


def _factor_inputs(rows: Array, with_frame: bool) -> tuple[Array, Array | None]:
    """As `_quick_factor`. Inputs that have merged span one direction, and the rest of their frame is left zero."""
    count, width = rows.shape[-2:]
    if count == 1 or count * width < WORTH_MERGING or not (merged := are_merged(rows)).any():
        return _quick_factor(rows, with_frame)
    directions = min(count, width)
    lower, frame = np.zeros((len(rows), count, directions)), np.zeros((len(rows), directions, width))
    lower[..., :1], frame[:, :1] = _factor(rows[:, :1])
    if not merged.all():
        lower[~merged], others = _quick_factor(rows[~merged], with_frame)
        frame[~merged] = others if with_frame else 0
    return lower, frame


def _beyond(first: Array, second: Array) -> Array:
    """The rows `second`, in an orthonormal basis that opens with the one that `_factor` gives for `first`."""
    return _triangle(np.concatenate([first, second], axis=-2))[..., first.shape[-2] :, :]


def _pad(rows: Array, width: int) -> Array:
    if rows.shape[-1] == width:
        return rows
    padded = np.zeros((*rows.shape[:-1], width))
    padded[..., : rows.shape[-1]] = rows
    return padded


@dataclass
class Dense:
    """An explicit matrix, (..., fan_in, fan_out)."""

    matrix: Array
    spread: Spread = map

    def apply(self, inputs: Array, remember: bool) -> tuple[Array, Any]:
        return multiply(self.spread, inputs, self.matrix), None

    def transpose(self, gradient: Array, memory: Any) -> Array:
        return multiply(self.spread, gradient, self.matrix.mT)

    def apply_again(self, first: Array, second: Array) -> Array:
        return multiply(self.spread, second, self.matrix)


@dataclass
class ImplicitNormal:
    """Standard normal W, drawn only where the batch looks at it."""

    draws: Draws
    layer: int
    batch: int
    fan_in: int
    fan_out: int
    address: str = ""
    factored: dict[int, Any] = field(default_factory=dict)  # by its input's id, what the layer's maps have factored

    def _mix(self, small: Array, rows: Array) -> Array:
        return small * rows if small.shape[-1] == 1 else multiply(self.draws.spread, small, rows)

    def _along(self, rows: Array, directions: Array) -> Array:
        return multiply(self.draws.spread, rows, directions.mT)

    def _noise(self, purpose: str, rows: int, width: int) -> Array:
        return self.draws.at(purpose + self.address, "normal", self.layer, (min(self.batch, rows), width))

    @cached_property
    def images(self) -> Array:
        """What W does to the orthonormal directions that the inputs span."""
        return self._noise("images", self.fan_in, self.fan_out)

    def apply(self, inputs: Array, remember: bool) -> tuple[Array, Any]:
        if id(inputs) not in self.factored:  # holding the inputs keeps their id theirs
            self.factored[id(inputs)] = inputs, _factor_inputs(inputs, remember)
        lower, frame = self.factored[id(inputs)][1]
        if not remember:
            return self._mix(lower, self.images), None
        squares = lower * lower
        real = (squares > _ROUNDING**2 * squares.sum(axis=-1, keepdims=True)).any(axis=-2)
        return self._mix(lower, self.images), (frame, real[..., None, :])

    def transpose(self, gradient: Array, memory: Any) -> Array:
        frame, real = memory
        lower = _quick_factor(gradient, with_frame=False)[0]
        fresh = self._mix(lower, self._noise("unseen", self.fan_out, self.fan_in))
        fresh += self._mix((self._along(gradient, self.images) - self._along(fresh, frame)) * real, frame)
        return fresh

    def _more_images(self, rows: int, size: int, width: int) -> Array:
        """`images`, and under them as many more as other rows can add directions to the batch's."""
        more = min(self.batch + rows, size) - min(self.batch, size)
        noise = self.draws.at("more images" + self.address, "normal", self.layer, (rows, width))
        return np.concatenate([self.images, noise[..., :more, :]], axis=-2)

    def apply_again(self, first: Array, second: Array) -> Array:
        return _beyond(first, second) @ self._more_images(second.shape[-2], self.fan_in, self.fan_out)


class ImplicitOrthogonal(ImplicitNormal):
    """Orthogonal W. One that isn't square is the corner of a square one, so the narrow side is padded."""

    @property
    def size(self) -> int:
        return max(self.fan_in, self.fan_out)

    def _frame(self, rows: Array) -> Any:
        return _quick_factor(rows, with_frame=True)[1]

    @cached_property
    def images(self) -> Array:
        return self._frame(self._noise("images", self.size, self.size))

    def apply(self, inputs: Array, remember: bool) -> tuple[Array, Any]:
        outputs, memory = super().apply(_pad(inputs, self.size), remember)
        return np.ascontiguousarray(outputs[..., : self.fan_out]), memory

    def transpose(self, gradient: Array, memory: Any) -> Array:
        frame, real = memory
        gradient = _pad(gradient, self.size)
        seen = self._along(gradient, self.images) * real
        noise = self._noise("unseen", self.size, self.size)
        unseen = self._frame(noise - self._mix(self._along(noise, frame) * real, frame))
        result = self._mix(seen, frame) + self._mix(_triangle(gradient - self._mix(seen, self.images)), unseen)
        return np.ascontiguousarray(result[..., : self.fan_in])

    def apply_again(self, first: Array, second: Array) -> Array:
        images = _factor(self._more_images(second.shape[-2], self.size, self.size))[1]
        return _beyond(_pad(first, self.size), _pad(second, self.size)) @ images[..., : self.fan_out]


def draw_matrix(linear: Linear, draws: Draws, layer: int) -> Array:
    """The matrices, (seeds, fan_in, fan_out). `weight_scale` brings them to their true size."""
    shape, purpose = (linear.fan_in, linear.fan_out), "matrix" + linear.address
    if linear.law != "orthogonal":
        return draws.at(purpose, linear.law, layer, shape)
    frame = _factor(draws.at(purpose, "normal", layer, (min(shape), max(shape))))[1]
    return frame if shape[0] <= shape[1] else frame.mT


def weight_scale(linear: Linear) -> float:
    """The factor from the draws to the weights. It is cheaper on the product than on the matrix."""
    if linear.law == "orthogonal":
        return linear.std * math.sqrt(max(linear.fan_in, linear.fan_out))
    return linear.std / LAWS[linear.law].std


def is_implicit(linear: Linear, engine: str, rows: int) -> bool:
    """Whether W goes unformed. An orthogonal one needs room for a frame beside the inputs'."""
    return engine == "implicit" and (linear.law == "normal" or 2 * rows <= max(linear.fan_in, linear.fan_out))


@dataclass
class WeightSource:
    """The weights of one layer at a time, drawn once for all the stacks of a task."""

    engine: str
    draws: Draws
    rows: int
    layer: int = 0
    _factored: dict[int, Any] = field(default_factory=dict)
    _drawn: dict[tuple[object, ...], Redrawable] = field(default_factory=dict)

    def move_to(self, layer: int) -> None:
        self.layer = layer
        self._drawn.clear()
        self._factored.clear()

    def weights(self, linear: Linear) -> Redrawable:
        if (found := self._drawn.get(linear.identity)) is None:
            found = self._drawn[linear.identity] = self._draw(linear)
        return found

    def _draw(self, linear: Linear) -> Redrawable:
        if not is_implicit(linear, self.engine, self.rows):
            return Dense(draw_matrix(linear, self.draws, self.layer), self.draws.spread)
        kind = ImplicitNormal if linear.law == "normal" else ImplicitOrthogonal
        return kind(self.draws, self.layer, self.rows, linear.fan_in, linear.fan_out, linear.address, self._factored)


def choose_engine(stack: Stack, batch: int, wanted: str) -> str:
    """`implicit` where it is exact and cheaper, else `dense`; from the stack and the batch alone."""
    shapes = {(linear.fan_in, linear.fan_out, linear.law) for linear in stack.linears}
    inexact = sorted({law for _, _, law in shapes} - {"normal", "orthogonal"})
    if wanted == "implicit" and inexact:
        raise ActlabError(
            f"engine: implicit is exact only for normal and orthogonal weights, and those of "
            f"{stack.label!r} are {inexact[0]}. Use engine: auto or dense."
        )
    if wanted != "auto":
        return wanted
    matrix = sum(fan_in * fan_out for fan_in, fan_out, _ in shapes)
    frames = sum((2 if law == "orthogonal" else 4) * (fan_in + fan_out) for fan_in, fan_out, law in shapes)
    return "implicit" if not inexact and matrix > batch * stack.tokens * frames else "dense"
