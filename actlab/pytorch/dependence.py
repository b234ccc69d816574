"""What depends on what: two forward passes with the same random draws, one of them with a value changed.

Batch statistics and choices, such as a router's, are held as they were, since those join samples on purpose.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from actlab.pytorch.containers import has_values
from actlab.pytorch.passes import Pass, run_forward
from actlab.pytorch.process_state import FunctionMode
from actlab.pytorch.reductions import thinned
from actlab.pytorch.subjects import Subject
from actlab.traces.functions import Role
from actlab.traces.graph import Node, before_moves

T = TypeVar("T")
Edit = Callable[[Tensor], None]  # changes an input in place

_SAMPLE, _AT_ONCE = 1024, 2**18
_ROUNDING, _ROUNDINGS = 1e-5, 4  # of a tensor's size, and in units of its format: a smaller change may be rounding


class _FixedStatistics(FunctionMode):
    """Has each batch norm use the statistics that it met in the first pass."""

    def __init__(self, statistics: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._statistics, self._calls = statistics, 0

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is not F.batch_norm or not (kwargs and kwargs["training"]):
            return function(*args, **kwargs or {})
        x, self._calls = args[0], self._calls + 1
        if self._calls > len(self._statistics):
            self._statistics.append(torch.var_mean(x.detach().transpose(0, 1).flatten(1), dim=1, correction=0))
        like = x if kwargs["weight"] is None else kwargs["weight"]
        variance, mean = (each.to(like) for each in self._statistics[self._calls - 1])
        return F.batch_norm(x, mean, variance, **kwargs | {"training": False})


def _held(run: Pass) -> set[Node]:
    """Return the statistics that norms divide by, and the masks and indices that are computed on the way."""
    statistics = {before_moves(each) for node in run.nodes for each in node.controls if each.is_continuous}
    choices = {node for node in run.nodes if not node.is_continuous and (node.parents or node.format == "bool")}
    return {node for node in statistics | choices if node.role not in (Role.INPUT, Role.MOVE, Role.SOFTMAX)}


def _change(new: Tensor, old: Tensor) -> Tensor:
    """Return which elements differ by more than rounding."""
    if not new.is_floating_point():
        return new != old
    typical = thinned(old, _SAMPLE, [1.0] * old.ndim).float().abs().nan_to_num(0, 0).quantile(0.4)  # masks are huge
    share = max(_ROUNDING, _ROUNDINGS * torch.finfo(new.dtype).eps)
    is_close = partial(torch.isclose, rtol=share, atol=share * float(typical), equal_nan=True)
    parts = (each.reshape(-1).split(_AT_ONCE) for each in (new, old))
    return torch.cat([~is_close(*pair) for pair in zip(*parts, strict=True)]).view(new.shape)


class Experiment:
    def __init__(self, subject: Subject, run: Pass) -> None:
        self.subject, self.run = subject, run
        self._held = _held(run)
        self._before: dict[Node, Tensor] = {}
        self._statistics: list[tuple[Tensor, Tensor]] = []

    def _forward(self, observe: Callable[[Node, Tensor], None], altered: Collection[int] = ()) -> None:
        def on_the_same_node(node: Node, tensor: Tensor) -> None:
            same = self.run.nodes[node.index]
            if (same.function, same.shape) != (node.function, node.shape):
                raise LookupError("the model took another way")
            if has_values(tensor):
                observe(same, tensor.data)

        like = replace(self.run, setup=replace(self.run.setup, altered=frozenset(altered)))
        run_forward(self.subject, like, on_the_same_node, _FixedStatistics(self._statistics))

    def _compare(
        self,
        nodes: Collection[Node],
        read: Callable[[Tensor], T],
        held: Collection[Node],
        edits: Mapping[Node, Edit],
        altered: Collection[int] = (),
    ) -> dict[Node, T] | None:
        """Return None if the model refuses the change, or takes another way because of it."""
        wanted, found = {*held, *nodes} - self._before.keys(), {}

        def record(node: Node, tensor: Tensor) -> None:
            if node in wanted:
                self._before[node] = tensor.clone()

        def compare(node: Node, tensor: Tensor) -> None:
            if node in edits:
                edits[node](tensor)
            if node in held:
                tensor.copy_(self._before[node])
            if node in nodes and (change := _change(tensor, self._before[node])).any():
                found[node] = read(change)

        with suppress(Exception):
            if wanted:
                self._forward(record)
            self._forward(compare, altered)
            return found
        return None

    def changes(
        self,
        source: Node,
        edit: Edit,
        nodes: Collection[Node],
        read: Callable[[Tensor], T],
        held: Collection[Node] = (),
    ) -> dict[Node, T]:
        """Return what `read` makes of which elements change, for each of the nodes in which any do.

        The `held` nodes keep their values, so that no change passes through them.
        """
        return self._compare(nodes, read, self._held.union(held), {source: edit}) or {}

    def changes_with_other_numbers(self, exports: Collection[int], nodes: Collection[Node]) -> set[Node] | None:
        """Return which of the nodes change when these exports hand out other numbers, or None if that can't be seen."""
        found = self._compare(nodes, torch.any, (), {}, exports)
        return None if found is None else set(found)


def first_wrong(end: Node, is_wrong: Mapping[Node, bool]) -> Node:
    """Return the step, on the way back from `end`, at which a change first goes where it shouldn't."""
    while earlier := [each for each in end.parents + end.controls if is_wrong.get(each)]:
        end = min(earlier, key=lambda node: node.index)
    return end


def changed_indices(change: Tensor, axis: int) -> Tensor:
    return change.movedim(axis, 0).reshape(change.shape[axis], -1).any(dim=1).nonzero().flatten()
