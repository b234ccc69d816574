"""A quantiser's codebook. By custom it starts tiny, and its first steps take it to the values that it stands for."""

from typing import Any

from actlab.pytorch.functions import Role
from actlab.pytorch.graph import Node, ancestors, in_order
from actlab.pytorch.parameters import uses_of
from actlab.pytorch.passes import Pass
from actlab.pytorch.readings import moments

_FAR_SMALLER = 4


def _chooses_its_own_entry(first: Node, last: Node) -> bool:
    """Whether one use of a parameter leads to another only through an index."""
    return first in ancestors([last], first.index - 1, with_controls=True) - ancestors([last], first.index - 1)


def _quantised_size(comparison: Node) -> float:
    """The size of the encoder's last result."""
    for node in reversed(in_order(ancestors(comparison.parents))):
        if node.reading and (node.is_named_activation or node.role in (Role.WEIGHT, Role.NORM, Role.SUM)):
            return node.reading.moments.rms
    return 0.0


def grown_codebooks(run: Pass) -> dict[str, Any]:
    """Each trainable codebook that is far smaller than what it quantises, at that size."""
    grown = {}
    for name, uses in uses_of(run).items():
        codebook = run.parameters[name]
        if codebook.requires_grad and len(uses) > 1 and _chooses_its_own_entry(uses[0], uses[-1]):
            size, wanted = moments(codebook).rms, _quantised_size(uses[0])
            if 0 < size < wanted / _FAR_SMALLER:
                grown[name] = codebook.detach() * (wanted / size)
    return grown
