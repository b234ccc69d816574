"""Telling trained weights from fresh ones, so that edits of the trunk leave them alone."""

import math
from typing import Any

from actlab.pytorch.functions import Role
from actlab.pytorch.graph import Node, ancestors, in_order
from actlab.pytorch.layouts import matrix_of
from actlab.pytorch.passes import Pass

_LOOKED_AT = 24  # layers
_SAMPLED_UNITS = 512
_LEAST_UNITS = 16
_UNEVEN = 4  # times the spread of the units' lengths that chance gives


def _is_uneven(matrix: Any) -> bool:
    """Whether its units' lengths, or its inputs', differ by more than independent draws would."""
    if min(matrix.shape) < 2:
        return False
    squares = matrix[:: len(matrix) // _SAMPLED_UNITS + 1].float().square()
    if not 0 < (mean := float(squares.mean())) < math.inf:
        return False
    chance = float(squares.var()) / mean**2
    return any(
        squares.shape[1 - axis] >= _LEAST_UNITS
        and float(squares.mean(axis).var()) / mean**2 > _UNEVEN * chance / squares.shape[axis] > 0
        for axis in (0, 1)
    )


def looks_trained(run: Pass, node: Node) -> bool | None:
    """None for weights whose layout isn't known."""
    name = next(iter(node.parameters("weight")), None)
    matrix = None if name is None else matrix_of(node, name, run.parameters[name].detach())
    return None if matrix is None else _is_uneven(matrix)


def hidden_weights(run: Pass) -> list[Node]:
    return [node for node in in_order(ancestors(run.ends)) if node.role is Role.WEIGHT and node is not run.main.head]


def first_fresh(run: Pass) -> int:
    """The index of the node at which a trained backbone has ended; 0 if there is none."""
    nodes = hidden_weights(run)
    marks = [looks_trained(run, node) for node in nodes[:: len(nodes) // _LOOKED_AT + 1]]
    if 3 * marks.count(True) <= len(marks) - marks.count(None):
        return 0
    last_trained = next(node for node in reversed(nodes) if looks_trained(run, node))
    end = max(node.index for node in [last_trained, *run.main.joins])
    return next((node.index for node in nodes if node.index > end), len(run.nodes))
