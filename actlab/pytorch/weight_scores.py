"""What one layer's weights show of having been trained, or of being as they were drawn."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actlab.pytorch.layouts import part_of, units_first
from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import as_array, normal
from actlab.scaled import Array
from actlab.statistics.alignment import Alignment, edge_width, has_low_rank, shared_directions, unevenness
from actlab.statistics.rounding import BLOCK, is_a_draw
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Node

WITH_A_MATRIX = (Role.WEIGHT, Role.RECURRENT, Role.EMBEDDING)
_UNITS, _LEAST_UNITS, _NUMBERS = 128, 16, 2**16  # the size of a matrix's sample
_BLOCKS = 256  # the size of a sample whose last bits are read
_NOTABLE = 2  # a score under this is chance, whether or not the weights follow a pattern
_LEAST_RANK = 3.5  # a trained matrix may have one direction that outweighs all others
_PARALLEL = 3e-3  # how far from parallel an orthogonal matrix leaves two vectors, even with a little noise added
_USUAL_BIAS = 0.3  # how far from PyTorch's own a bias's mean square may be, as a share
_REPEATED = 0.6  # the share of distinct columns under which they are copies or mirror images


def sample_of(matrix: Tensor) -> Array:
    """Return evenly spaced rows of a matrix."""
    units = min(_UNITS, max(_LEAST_UNITS, _NUMBERS // matrix[0].numel()))
    rows = matrix.detach()[:: math.ceil(len(matrix) / units)]
    return rows.reshape(len(rows), -1).to("cpu", torch.float32).numpy()


def is_untouched(parameter: Tensor) -> bool:
    """Return whether a parameter has enough numbers to show that it is exactly as PyTorch drew it, at any scale."""
    flat = parameter.detach().flatten()
    if len(flat) < BLOCK:
        return False
    # The last block is drawn last, over the end of the one before it if the size is no multiple of a block's.
    blocks = flat[: (len(flat) // BLOCK - 1) * BLOCK].view(-1, BLOCK)
    return is_a_draw(as_array(torch.cat([blocks[:: len(blocks) // _BLOCKS + 1], flat[None, -BLOCK:]])))


def is_matrix(parameter: Tensor) -> bool:
    """Return whether a parameter has rows and columns of real numbers, as a token or a scale has not."""
    is_plain = parameter.layout is torch.strided and not parameter.is_complex() and parameter.numel() > 0
    return is_plain and parameter.ndim > 1 and (parameter.ndim == 2 or max(parameter.shape) < parameter.numel())


def follows_a_pattern(matrix: Tensor) -> bool:
    """Return whether the weights were made to a design: constant, mirrored, the identity or otherwise orthogonal."""
    lengths = np.square(sample_of(matrix)).sum(axis=0)
    lengths = lengths[lengths > 0]
    if len(matrix) >= _LEAST_UNITS and len(np.unique(lengths)) <= _REPEATED * len(lengths):
        return True
    whole = matrix.detach().flatten(1).float()
    whole = whole / whole.norm()
    start = normal((len(whole),), 0).to(whole)
    once = whole @ (start @ whole)
    twice = whole @ (once @ whole)
    # Only where all its singular values are the same, or zero, does a second product leave the direction as it is.
    is_parallel = float(1 - once @ twice / (once.norm() * twice.norm())) < _PARALLEL
    rank = float(once.norm() / twice.norm())
    return not len(lengths) or bool(whole.min() == whole.max()) or (is_parallel and rank > _LEAST_RANK)


class Scores(NamedTuple):
    """How weights line up with what varies in their input, with its mean, and with one another."""

    signal: float = 0.0
    mean: float = 0.0
    rows: float = 0.0


@dataclass(eq=False)
class Weights:
    """A matrix (units, inputs, *taps) at its first use, with its bias and some rows of the input that it was given."""

    node: Node
    name: str
    matrix: Tensor
    bias: Tensor | None
    inputs: Array | None

    @cached_property
    def _sample(self) -> Array:
        return sample_of(self.matrix)

    @cached_property
    def has_pattern(self) -> bool:
        return follows_a_pattern(self.matrix)

    @cached_property
    def scores(self) -> Scores:
        """A design, such as mirrored units, can line up as well as training does, so it scores nothing."""
        found = Scores(rows=shared_directions(self._sample))
        if self.inputs is not None and self.inputs.shape[1] == self._sample.shape[1] and np.isfinite(self.inputs).all():
            alignment, inputs = Alignment(self._sample), self.inputs.astype(float)
            inputs /= np.maximum(np.abs(inputs).mean(axis=1, keepdims=True), 1e-300)  # so no one token outweighs all
            centre = inputs.mean(axis=0, keepdims=True)
            found = Scores(alignment.score(inputs - centre), alignment.score(centre - centre.mean()), found.rows)
        if found.rows > _NOTABLE and has_low_rank(self._sample):  # its rows were made from a few
            found = found._replace(rows=0.0)
        is_notable = max(abs(found.signal), abs(found.mean), found.rows) > _NOTABLE
        return Scores() if is_notable and self.has_pattern else found

    @cached_property
    def edge_width(self) -> float:
        return edge_width(self._sample)

    @cached_property
    def unevenness(self) -> float:
        return unevenness(self._sample)

    @cached_property
    def gain(self) -> float:
        """The typical length of a unit's weights, which is about 1 under the usual initialisers."""
        return float(np.median(np.linalg.norm(np.nan_to_num(self._sample).astype(float), axis=1)))

    @property
    def rms(self) -> float:
        """The typical size of one weight."""
        return self.gain / math.sqrt(self.matrix[0].numel())

    @property
    def has_a_usual_bias(self) -> bool:
        """Whether it has none, or a constant, or one that PyTorch's own uniform draw could give."""
        if self.bias is None or self.has_constant_bias:
            return True
        fan_in = self.node.axes.features if self.node.role is Role.RECURRENT else self.matrix[0].numel()
        sizes = np.abs(as_array(self.bias)) * math.sqrt(max(fan_in, 1))
        fills_the_bound = sizes.size < _LEAST_UNITS // 2 or sizes.max() > 0.5
        return bool(sizes.max() <= 1.01 and fills_the_bound)

    @property
    def has_an_untouched_bias(self) -> bool:
        """Whether it has a bias that training would have moved, and that is as an initialiser leaves it."""
        if self.bias is None or not self.bias.requires_grad:
            return False
        is_testable = self.bias.numel() >= BLOCK and self.bias.element_size() > 2
        return self.has_constant_bias or (is_untouched(self.bias) if is_testable else self.has_a_usual_bias)

    @property
    def has_constant_bias(self) -> bool:
        if self.bias is None or not self.bias.requires_grad:
            return False
        first = self.bias.detach().flatten()[0]
        return bool((self.bias == first).all()) and (self.bias.numel() > 1 or not first)


def bias_edge_width(layers: Sequence[Weights]) -> float:
    """Return the `edge_width` of the biases that have the size of PyTorch's own, uniform within 1/sqrt(fan_in)."""
    biased = (each for each in layers if each.bias is not None and each.node.role is Role.WEIGHT)
    scaled = [as_array(each.bias).ravel() * math.sqrt(each.matrix[0].numel()) for each in biased]
    usual = [each for each in scaled if abs(3 * np.mean(each * each) - 1) < _USUAL_BIAS]
    return edge_width(np.concatenate(usual)) if usual else math.nan


def _as_used(node: Node, parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, Any, bool]]:
    """Yield each matrix that the node uses, with its name, and whether its rows are known to meet the node's input."""
    weights = [each for each in node.operands if each.slot == "weight"]
    for place, operand in enumerate(weights):
        view = operand.constant.view
        for name in sorted(operand.constant.origins):
            values = parameters[name].detach()
            values = part_of(values, view) if view and values.layout is torch.strided else values
            if not is_matrix(values):
                continue
            if "transpose" in node.function and node.function in functions.CONVOLUTIONS:
                arranged = values.flatten(1).T
            else:
                arranged = values if node.role is Role.RECURRENT else units_first(node, values)
            has_layout = arranged is not None and values.shape == operand.shape
            yield name, arranged if has_layout else values, has_layout and place == 0


def weights_in(run: Pass) -> list[Weights]:
    """Return the matrices in the order of their use. One that comes again, or as a copy, is no new evidence."""
    found, uses, beginnings = [], set(), set()
    for node in run.nodes:
        if node.role not in WITH_A_MATRIX or node.operands in uses:
            continue
        uses.add(node.operands)
        bias = next((run.parameters[name] for name in node.parameters("bias")), None)
        for name, matrix, meets_input in _as_used(node, run.parameters):
            beginning = tuple(matrix[0].flatten()[:8].tolist())
            is_first = beginning not in beginnings
            beginnings.add(beginning)
            if not name.startswith("loss#"):
                inputs = run.readings.layer_inputs.get(node) if meets_input and is_first else None
                found.append(Weights(node, name, matrix, bias, inputs))
    return found
