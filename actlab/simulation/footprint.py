"""How many numbers one seed of a stack holds in memory, from a walk over its steps."""

from collections.abc import Iterable
from typing import NamedTuple

from actlab.network.graph import Graph, Step
from actlab.network.stack import Stack
from actlab.network.steps.attention import Attention
from actlab.network.steps.base import Op
from actlab.network.steps.dropout import Dropout
from actlab.network.steps.linear import Linear
from actlab.simulation.draws import page_length
from actlab.simulation.propagation import Request, twin_count
from actlab.simulation.weights import is_implicit

# Copies of its largest array that one step makes and drops. tests/test_memory.py holds them to the true peak.
_SIGNAL_COPIES = 5
_FACTORED_COPIES = 5  # of the draws that QR makes orthogonal, with those inside LAPACK


class Footprint(NamedTuple):
    """Counts of numbers, for one seed. The stacks of a task share their draws, and take turns at a layer."""

    output: int  # of one layer, and so of a checkpoint
    carried: int  # by each stack while the others take their turns: its signal, twins, gradient and factored inputs
    taped_values: int  # that each stack keeps of one layer for the backward pass
    taped_draws: int  # that all stacks keep of one layer between them
    working: int  # beyond the tape: the draws at hand, and the values of the stack that is passing through the layer


def largest(footprints: Iterable[Footprint]) -> Footprint:
    """Return the least footprint that covers each of these."""
    return Footprint(*map(max, zip(*footprints, strict=True)))


def _sides(linear: Linear) -> tuple[int, int]:
    """Return the widths that the implicit engine works at. It pads an orthogonal map to a square."""
    size = max(linear.fan_in, linear.fan_out)
    return (size, size) if linear.law == "orthogonal" else (linear.fan_in, linear.fan_out)


def _draws(op: Op, engine: str, rows: int, twins: int, gradients: bool) -> tuple[int, list[int]]:
    """Return the size of the draw that a step keeps for the backward pass, and the sizes of its other draws."""
    if isinstance(op, Dropout):
        return 0, [rows * op.width, twins * rows * op.width]
    if not isinstance(op, Linear):
        return 0, []
    others = [op.fan_out, op.fan_out] if op.has_bias else []
    if is_implicit(op, engine, rows):
        fan_in, fan_out = _sides(op)
        kept = rows * fan_out
        others += [twins * rows * fan_out, rows * fan_in if gradients else 0]
    else:
        kept = op.fan_in * op.fan_out
    return kept, [*others, kept] if op.law == "orthogonal" else others  # its frame is made from a normal draw


def _scratch(step: Step, engine: str, rows: int, twins: int) -> int:
    """Return how many numbers a step makes and drops again."""
    op = step.op
    if not isinstance(op, Linear):
        longest_row = max(step.width, op.heads * op.tokens) if isinstance(op, Attention) else step.width
        return _SIGNAL_COPIES * (1 + twins) * rows * longest_row
    batch = (1 + twins) * rows * max(op.fan_in, op.fan_out)
    factored = _FACTORED_COPIES if op.law == "orthogonal" else 0
    if is_implicit(op, engine, rows):
        return (_SIGNAL_COPIES + factored) * batch
    return max(_SIGNAL_COPIES * batch, max(1, factored) * op.fan_in * op.fan_out)


def _page(size: int, depth: int) -> int:
    """Return how many numbers are drawn at a time, where one layer needs `size` of them."""
    return size and size * min(page_length(size), depth)


def _of_layer(graph: Graph, stack: Stack, engine: str, request: Request, twins: int, shares_pages: bool) -> Footprint:
    rows = request.batch * stack.tokens
    signals = rows * sum(step.width for step in graph.steps)
    memories = rows * sum(step.op.remembered(step.width) for step in graph.steps)
    frames = sum(rows * _sides(linear)[0] for linear in graph.linears if is_implicit(linear, engine, rows))

    draws = [_draws(step.op, engine, rows, twins, request.gradients) for step in graph.steps]
    taped_draws = sum(kept if shares_pages else _page(kept, stack.depth) for kept, _ in draws)
    pages = sum(_page(size, stack.depth) for kept, others in draws for size in (kept, *others))

    scratch = max(_scratch(step, engine, rows, twins) for step in graph.steps)
    working = pages - taped_draws + signals + twins * (signals + memories) + scratch
    output = rows * graph.steps[-1].width
    return Footprint(output, (2 + twins) * output + frames, memories + frames, taped_draws, working)


def footprint(stack: Stack, engine: str, request: Request) -> Footprint:
    """Return the footprint of a stack, as if each of its layers were the largest."""
    twins = twin_count(stack, request.batch)
    shapes = {tuple(linear.identity for linear in graph.linears) for graph in set(stack.graphs[1:])}
    shares_pages = len(shapes) < 2  # a layer of another shape than the last draws a page of its own
    layers = [_of_layer(graph, stack, engine, request, twins, shares_pages) for graph in stack.distinct_graphs]
    inputs = request.batch * stack.tokens * stack.inputs.features
    return largest([*layers, Footprint(inputs, (2 + twins) * inputs, 0, 0, 0)])
