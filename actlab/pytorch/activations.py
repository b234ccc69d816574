"""A traced activation as a function of new values: what it gives, and where it has no slope."""

import numpy as np
import torch

from actlab.network.properties import SATURATED_BELOW
from actlab.scaled import Array
from actlab.traces.graph import Node

_GRID = torch.cat([torch.linspace(-10, 10, 400), torch.linspace(-0.5, 0.5, 100)]).double()  # for its steepest slope


def _redo(activation: Node, z: torch.Tensor) -> torch.Tensor:
    """Return the result of the elementwise steps that end at this node, for new values z."""
    known = {activation.source or activation: z}

    def value(node: Node) -> torch.Tensor:
        if node not in known:
            assert node.step
            known[node] = node.step(*map(value, node.arguments))
        return known[node]

    return value(activation)


def values_at(activation: Node, z: Array) -> Array:
    return _redo(activation, torch.tensor(z, dtype=torch.float64)).double().numpy(force=True)


def is_flat(activation: Node, z: Array) -> Array:
    """Return, for each of the values z, whether the activation's slope there is a negligible share of its steepest."""
    with torch.inference_mode(False), torch.enable_grad():
        points = torch.cat([_GRID, torch.tensor(z, dtype=torch.float64).flatten()]).requires_grad_()
        values = _redo(activation, points)
        slopes = torch.autograd.grad(values.sum(), points)[0] if values.requires_grad else torch.zeros_like(points)
    on_the_grid, at_z = np.split(np.abs(slopes.numpy()), [len(_GRID)])
    return (at_z < SATURATED_BELOW * np.nan_to_num(on_the_grid).max()).reshape(z.shape)
