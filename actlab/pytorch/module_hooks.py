"""Following which module is running, for sites and for `watch`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from actlab.errors import ActlabError
from actlab.pytorch.containers import tensors_in
from actlab.pytorch.tracer import Tracer
from actlab.traces.functions import Role
from actlab.traces.graph import Node


@dataclass(frozen=True)
class MeasuredSite:
    """A place where a layer's statistics are taken. `argument` is what its activation or module was given."""

    site: str
    node: Node
    argument: Node | None


class ModuleHooks:
    """Tell the tracer which module is running, name its results, and read the watched modules."""

    def __init__(self, tracer: Tracer, model: Any, watch: frozenset[Any]) -> None:
        self.tracer, self.watch = tracer, watch
        self.rows: list[MeasuredSite] = []
        self._entered: list[tuple[int, Node | None]] = []
        self._handles = [
            handle
            for name, module in model.named_modules()
            for handle in (
                module.register_forward_pre_hook(partial(self._before, name), prepend=True),
                module.register_forward_hook(partial(self._after, name)),
            )
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _read_first(self, values: Any) -> Node | None:
        with self.tracer.paused():
            for tensor in tensors_in(values):
                if tensor.is_floating_point() and (node := self.tracer.node_of(tensor)):
                    self.tracer.read(node, tensor)
                    return node if node.reading else None
        return None

    def _before(self, name: str, module: Any, args: Any) -> None:
        self.tracer.modules.append(name)
        self._entered.append((len(self.tracer.nodes), self._read_first(args) if module in self.watch else None))

    def _after(self, name: str, module: Any, args: Any, output: Any) -> None:
        self.tracer.modules.pop()
        start, argument = self._entered.pop()
        if name and not module._modules.keys() - {"parametrizations"}:
            own = self.tracer.nodes[start:]
            computed = [node for node in own if node.role is not Role.MOVE]
            is_one_call = len({node.function for node in computed}) == 1
            for node in own if is_one_call else computed[-1:]:
                node.site = name
        if module in self.watch:
            if (result := self._read_first(output)) is None:
                raise ActlabError(f"watch: {name or 'the model'} must give floats that depend on the inputs")
            self.rows.append(MeasuredSite(name or result.site, result, argument))
