"""Choosing which of a model's values to measure as the tracer meets them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from actlab.pytorch.call_attributes import INSPECTIONS, Call
from actlab.pytorch.comparisons import Comparison, comparison_in
from actlab.pytorch.containers import has_values, is_readable, rows_of
from actlab.pytorch.layer_inputs import input_rows
from actlab.pytorch.process_state import unobserved
from actlab.pytorch.reductions import as_array, moments, read, thinned
from actlab.scaled import Array
from actlab.traces import axes, functions
from actlab.traces.attributes import Attributes
from actlab.traces.functions import Role
from actlab.traces.graph import Constant, Node, Operand, before_moves
from actlab.traces.readings import Reading, Readings

_UNREAD = (Role.MOVE, Role.OTHER, Role.MIX, Role.CONCATENATION, Role.LOSS)
_INSIDE_A_LAYER = (Role.WEIGHT, Role.AFFINE, Role.SOFTMAX, Role.ATTENTION)  # a sample's moments will do for these
_GRADIENT_SAMPLE = 2**13  # numbers for a histogram


class Sampler:
    """A value is read when it is first used: by then its function is complete, and nothing has overwritten it.

    Unless `in_full`, only samples are taken, and unless it `reads`, not even those.
    """

    def __init__(self, in_full: bool, reads: bool = True) -> None:
        self.readings = Readings()
        self.wanted: set[Node] = set()  # the nodes whose gradients are to be read
        self.targets: list[float] = []  # the size of each tensor that a loss compares the output with
        self.sizes = (0, 0)  # of the input's first two axes
        self.batch = 0  # which of those two it is
        self.batch_is_known = False  # whether a function has shown that
        self.comparisons: dict[Node, Comparison] = {}
        self.has_positions = False  # whether what was added to the input shows that its second axis is no batch
        self._in_full, self._reads = in_full and reads, reads
        self._hooked: set[Node] = set()
        self._met: set[tuple[Operand, ...]] = set()  # the weights whose input has been sampled

    def read(self, node: Node, tensor: Tensor, exact: bool = True) -> None:
        """Keep a sample of the node's values, and be ready for its gradient."""
        if not (self._reads and is_readable(tensor)):
            return
        if node not in self.readings.values:
            self.readings.values[node] = read(tensor, node.axes, self.batch, self.sizes[self.batch])
        reading = self.readings.values[node]
        if exact and self._in_full and reading.exact is None and not reading.is_whole:
            reading.exact = moments(tensor)
        if tensor.requires_grad and node not in self._hooked:
            self._hooked.add(node)
            # A layer's result may be a view, which loses its hooks if it is then changed in place.
            base = tensor._base if node.role is Role.WEIGHT and has_values(tensor) else None
            self._hook(node, tensor if base is None or base.numel() != tensor.numel() else base)

    def _hook(self, node: Node, tensor: Tensor) -> None:
        tensor.register_hook(partial(unobserved, _keep_gradient, self.readings.gradients, self.wanted, node))

    def start_gradient(self, node: Node, start: Tensor) -> None:
        """Be ready for a gradient that reaches back only to `start`, which has the node's values."""
        maker = before_moves(node) if math.prod(before_moves(node).shape) == start.numel() else node
        if self._reads and maker not in self.readings.starts:
            self.readings.starts[maker] = read(start, node.axes, self.batch, self.sizes[self.batch])
            self.wanted.add(maker)
            self._hook(maker, start)

    def note_batch(self, call: Call, first: Node, constants: Sequence[tuple[Tensor, Constant]]) -> None:
        """Take the batch to be where the first function that has a view on it expects it."""
        if call.name in functions.SUMS and constants and not self.batch_is_known and first.axes.leading == (0, 1):
            self.has_positions |= axes.varies_along_the_second(tuple(constants[0][0].shape), first.shape)
        if (
            call.name in functions.RECURRENT
            and isinstance(call.args[1], Tensor)
            and not call.args[1].is_floating_point()
        ):
            is_packed_input = self.sizes[0] == len(call.args[0]) and not self.batch_is_known
            self.sizes = (int(call.args[1][0]), 0) if is_packed_input else self.sizes
        if not self.batch_is_known and (axis := axes.batch_axis_of(call.name, call.args)) is not None:
            self.batch_is_known = axis in first.axes.leading
            self.batch = first.axes.leading.index(axis) if self.batch_is_known else 0

    def read_arguments(self, call: Call, role: Role, signals: Mapping[Node, Tensor]) -> Attributes:
        """Read the signals that a call is about to use, and return what is measured of the call itself."""
        for node, tensor in signals.items():
            if role is Role.CONCATENATION and not node.is_continuous:
                if any(each.is_continuous for each in signals) and has_values(tensor):  # it is taken as floats
                    self.read(node, tensor.float())
            elif role is Role.ELEMENTWISE:
                if node.source is None:
                    self.read(node, tensor, exact=node.role in (Role.SUM, Role.INPUT, Role.EMBEDDING))
            elif node.source is not None:
                if node.is_named_activation or call.name not in functions.REDUCTIONS:
                    self.read(node, tensor, exact=node.is_nonlinear)
            elif node.role not in _UNREAD or node in self.readings.values:
                self.read(node, tensor, exact=node.role not in _INSIDE_A_LAYER)
        is_wanted = self._in_full and call.name in INSPECTIONS
        return INSPECTIONS[call.name](call) if is_wanted and all(map(has_values, signals.values())) else Attributes()

    def read_targets(self, tensors: Sequence[Tensor]) -> None:
        self.targets += [moments(tensor).rms for tensor in tensors if is_readable(tensor)]

    def keep(self, node: Node, call: Call, signals: Mapping[Node, Tensor], layer_input: Array | None) -> None:
        """Keep what was found of the call that made a node: its layer's input, or what it compares with a target."""
        if layer_input is not None:
            self.readings.layer_inputs[node] = layer_input
        if self._in_full and (found := comparison_in(call, signals)):
            self.comparisons[node] = found

    def layer_input(self, call: Call, operands: tuple[Operand, ...]) -> Array | None:
        """Return some rows of what these weights are given, at their first use."""
        if not self._in_full or operands in self._met:
            return None
        self._met.add(operands)
        return input_rows(call)


def _keep_gradient(gradients: dict[Node, Reading], wanted: set[Node], node: Node, gradient: Tensor | None) -> None:
    if node in wanted and gradient is not None:
        values = rows_of(gradient.detach())
        sample = as_array(thinned(values, _GRADIENT_SAMPLE, [1.0] * values.ndim))
        gradients[node] = Reading(sample, node.axes, values.numel(), moments(values))
