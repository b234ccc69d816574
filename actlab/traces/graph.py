"""The graph of what really ran: a node for each value that depends on the model's inputs."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from actlab.traces.attributes import Attributes
from actlab.traces.axes import Axes
from actlab.traces.functions import Role

T = TypeVar("T")


@dataclass(frozen=True)
class View:
    """Where a tensor lies in a parameter's memory."""

    parameter: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Constant:
    """A tensor that owes nothing to the inputs: the parameters that it comes from, and any that it is part of."""

    origins: frozenset[str] = frozenset()
    view: View | None = None


@dataclass(frozen=True)
class Operand:
    """A constant as one function used it. Its `slot` is weight, bias or other."""

    slot: str
    constant: Constant
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Scope:
    """One call of a module, with the nodes that its own `forward` made."""

    module: str
    is_leaf: bool = False
    nodes: list[Node] = field(default_factory=list)

    @cached_property
    def results(self) -> frozenset[Node]:
        """The nodes that go by the module's name: a leaf's last, or all if it calls only one function."""
        computed = [node for node in self.nodes if node.role is not Role.MOVE] if self.is_leaf else []
        return frozenset(self.nodes if len({node.function for node in computed}) == 1 else computed[-1:])


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    index: int
    function: str
    role: Role
    scope: Scope
    line: str | None  # FILE:LINE of the call, in the user's code
    parents: tuple[Node, ...]  # those that carry values forward
    controls: tuple[Node, ...]  # masks, indices and a norm's own statistics
    shape: tuple[int, ...]
    format: str  # such as float32
    axes: Axes
    is_continuous: bool
    has_gradient_path: bool
    weight_depth: int  # along the longest path from the inputs
    nonlinear_depth: int
    operands: tuple[Operand, ...] = ()
    numbers: tuple[float, ...] = ()  # the call's arguments that are plain floats, such as a slope or a rate
    attributes: Attributes = field(default_factory=Attributes)
    # For a step of an elementwise function: where it began, and whether it is curved by now.
    source: Node | None = None
    is_nonlinear: bool = False
    is_named_activation: bool = False
    consumers: list[Node] = field(default_factory=list)  # later nodes add themselves

    @property
    def module(self) -> str:
        return self.scope.module

    @property
    def site(self) -> str:
        return self.module if self in self.scope.results else f"{self.module}:{self.function}"

    def parameters(self, *slots: str) -> list[str]:
        used = (each for each in self.operands if not slots or each.slot in slots)
        return list(dict.fromkeys(name for each in used for name in sorted(each.constant.origins)))

    def operand(self, slot: str) -> Operand | None:
        return next((each for each in self.operands if each.slot == slot), None)


@dataclass(frozen=True)
class Export:
    """A call, such as `item()`, that hands out a tensor's values without their gradient."""

    origin: Node | Constant
    function: str
    scope: Scope
    line: str | None
    value: float | None  # if it is one number, and had a gradient


def reach(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        fresh = [node for node in neighbours(waiting.pop()) if node not in found]
        found.update(fresh)
        waiting += fresh
    return found


def ancestors(nodes: Iterable[Node], after: int = -1, with_controls: bool = False) -> set[Node]:
    """The nodes and all that they come from, as far back as the index `after`."""

    def earlier(node: Node) -> Iterator[Node]:
        return (each for each in node.parents + node.controls * with_controls if each.index > after)

    return reach(nodes, earlier)


def descendants(nodes: Iterable[Node], within: set[Node] | None = None) -> set[Node]:
    return reach(nodes, lambda node: (each for each in node.consumers if within is None or each in within))


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.index)


def fork_of(first: Node, second: Node) -> Node | None:
    """Return the latest node that both come from."""
    sides = {first: {0}, second: {1}} if first is not second else {first: {0, 1}}
    waiting = sorted((-node.index, node) for node in sides)
    while waiting:
        node = heapq.heappop(waiting)[1]
        if len(sides[node]) == 2:
            return node
        for parent in node.parents:
            if parent not in sides:
                heapq.heappush(waiting, (-parent.index, parent))
            sides[parent] = sides.get(parent, set()) | sides[node]
    return None


def before_moves(node: Node) -> Node:
    """The node that made these values."""
    while node.role is Role.MOVE and node.parents:
        node = node.parents[0]
    return node


def users(node: Node) -> list[Node]:
    """The nodes that compute with these values, however they were moved on the way."""
    return [user for each in node.consumers for user in (users(each) if each.role is Role.MOVE else [each])]
