"""Watching every function that a model calls, to build its graph and read its values on the way."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from actlab.pytorch import roles
from actlab.pytorch.containers import has_values, is_readable, map_tensors, tensors_in
from actlab.pytorch.inspections import INSPECTIONS, Call
from actlab.pytorch.isolation import StandIns, leaves_behind
from actlab.pytorch.layer_inputs import input_rows
from actlab.pytorch.process_state import FunctionMode, unobserved
from actlab.pytorch.readings import as_array, moments, read, thinned
from actlab.pytorch.shared_memory import is_plain
from actlab.traces import axes, functions
from actlab.traces.attributes import Attributes
from actlab.traces.functions import Role
from actlab.traces.graph import Constant, Node, Operand, View

Observer = Callable[[Node, Any], None]  # hears of each new node, with its tensor

UNREGISTERED = "unregistered:"  # opens the name of a trainable tensor that the model uses but doesn't list
_UNREAD = (Role.MOVE, Role.OTHER, Role.MIX, Role.CONCATENATION, Role.LOSS)
_NONLINEAR = (Role.ATTENTION, Role.SOFTMAX, Role.PRODUCT, Role.RECURRENT)
_PLAIN = Constant()
_GRADIENT_SAMPLE = 2**13  # numbers for a histogram


def _is_continuous(tensor: Any) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _view(name: str, tensor: Any, whole: Any) -> View:
    return View(name, tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - whole.storage_offset())


class Tracer(FunctionMode):
    """A value is read when it is first used: by then its function is complete, and nothing has overwritten it."""

    def __init__(self, stand_ins: StandIns, inspects: bool, observer: Observer) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.modules: list[str] = [""]  # those that are running, outermost first
        self.batch = 0  # which of the input's first two axes it is
        self.in_loss = False  # whether the model is done, and the user's loss is running
        self.targets: list[float] = []  # the size of each tensor that a loss compares the output with
        self._stand_ins, self._inspects, self._observer = stand_ins, inspects, observer
        self._known: dict[int, tuple[weakref.ref, Node | Constant]] = {}
        self._by_gradient_function: dict[Any, Node] = {}
        self._hooked: set[Node] = set()
        self._sampled: set[tuple[Operand, ...]] = set()  # the weights whose input has been sampled
        self._sizes = (0, 0)
        self._batch_is_known = self._is_paused = False
        self._exported: Node | None = None  # the last value that was handed to NumPy
        for name, parameter in stand_ins.parameters.items():
            self._know_parameter(name, parameter)

    @property
    def batch_size(self) -> int:
        return self._sizes[self.batch]

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _know(self, tensor: Any, value: Node | Constant) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), value

    def _know_parameter(self, name: str, parameter: Any) -> None:
        self._know(parameter, Constant(frozenset([name]), _view(name, parameter, parameter)))

    def _lookup(self, tensor: Any) -> Node | Constant | None:
        held = self._known.get(id(tensor))
        return held[1] if held and held[0]() is tensor else None

    def _through_autograd(self, tensor: Any) -> Node | None:
        """The nearest known value behind a tensor that was made out of sight, as by a custom autograd function."""
        waiting, seen = [tensor.grad_fn], set()
        for function in waiting:
            if function in self._by_gradient_function:
                return self._by_gradient_function[function]
            if function is not None and function not in seen:
                seen.add(function)
                waiting += [earlier for earlier, _ in function.next_functions]
        return None

    def value_of(self, tensor: Any) -> Node | Constant:
        if (known := self._lookup(tensor)) is not None:
            return known
        if tensor.grad_fn is not None and (behind := self._through_autograd(tensor)):
            placed = behind.axes if behind.shape == tensor.shape else None
            return self._add("apply", Role.MOVE, tensor, [behind], placed=placed)
        if self._exported and tensor.shape == self._exported.shape and not tensor.requires_grad:
            behind, self._exported = self._exported, None
            return self._add("from_numpy", Role.MOVE, tensor, [behind], placed=behind.axes)
        return _PLAIN

    def node_of(self, tensor: Any) -> Node | None:
        value = self.value_of(tensor)
        return value if isinstance(value, Node) else None

    def enter(self, tensor: Any) -> None:
        """Take a tensor as one of the model's inputs."""
        is_first = not self._sizes[0]
        is_one_input = is_first and tensor.ndim == 1 and tensor.is_floating_point()
        if is_first and tensor.ndim:
            self._sizes = (1, 0) if is_one_input else (len(tensor), tensor.shape[1] if tensor.ndim > 1 else 0)
        node = self._add("input", Role.INPUT, tensor, [], placed=axes.Axes((None, None)) if is_one_input else None)
        self._observer(node, tensor)

    def _add(
        self,
        function: str,
        role: Role,
        tensor: Any,
        signals: Sequence[Node],
        operands: tuple[Operand, ...] = (),
        placed: axes.Axes | None = None,
    ) -> Node:
        parents = [each for each in signals if each.is_continuous]
        if role in (Role.NORM, Role.AFFINE) and (statistic := roles.own_statistic(parents)):
            parents.remove(statistic)
        if role is Role.ATTENTION:
            parents = parents[:3]
        has_weights = role in (Role.WEIGHT, Role.RECURRENT)
        is_nonlinear = role in _NONLINEAR or function in functions.ACTIVATIONS
        node = Node(
            index=len(self.nodes),
            function=function,
            role=role,
            module=self.modules[-1],
            site=f"{self.modules[-1]}:{function}",
            parents=tuple(parents),
            controls=tuple(each for each in signals if each not in parents),
            operands=operands,
            shape=() if tensor.is_nested else tuple(tensor.shape),
            dtype=tensor.dtype,
            axes=placed or axes.of_input(tensor),
            is_continuous=_is_continuous(tensor),
            has_gradient_path=tensor.requires_grad,
            weight_depth=max((each.weight_depth for each in parents), default=0) + has_weights,
            nonlinear_depth=max((each.nonlinear_depth for each in parents), default=0) + is_nonlinear,
        )
        for each in signals:
            each.consumers.append(node)
        self.nodes.append(node)
        self._know(tensor, node)
        if tensor.grad_fn is not None:
            self._by_gradient_function[tensor.grad_fn] = node
        return node

    def read(self, node: Node, tensor: Any, exact: bool = True) -> None:
        """Keep a sample of the node's values, and be ready for its gradient."""
        if not is_readable(tensor):
            return
        if node.reading is None:
            node.reading = read(tensor, node.axes, self.batch, self.batch_size, exact and self._inspects)
        elif exact and self._inspects and node.reading.exact is None and not node.reading.is_whole:
            node.reading.exact = moments(tensor)
        if tensor.requires_grad and node not in self._hooked:
            self._hooked.add(node)
            tensor.register_hook(partial(unobserved, _keep_gradient, node))

    def _read_arguments(self, name: str, role: Role, signals: dict[Node, Any]) -> None:
        for node, tensor in signals.items():
            if role is Role.ELEMENTWISE:
                if node.source is None:
                    self.read(node, tensor, exact=node.role in (Role.SUM, Role.INPUT, Role.EMBEDDING))
            elif node.source is not None:
                if node.is_named_activation or name not in functions.REDUCTIONS:
                    self.read(node, tensor, exact=node.is_nonlinear)
            elif node.role not in _UNREAD or node.reading:
                self.read(node, tensor, exact=node.role not in (Role.WEIGHT, Role.AFFINE, Role.SOFTMAX, Role.ATTENTION))

    def owns(self, tensor: Any) -> bool:
        """Return whether the tensor belongs to this pass, and not to the user."""
        return self._stand_ins.get(tensor) is tensor or self._lookup(tensor) is not None

    def _is_foreign(self, tensor: Any) -> bool:
        """Return whether the tensor is the user's own, or is trainable and has no name yet."""
        if self._lookup(tensor) is not None:
            return False
        stand_in = self._stand_ins.get(tensor)
        if tensor.requires_grad and tensor.is_leaf:
            return True
        if stand_in is not None:
            return stand_in is not tensor
        if tensor.grad_fn is None:
            return is_plain(tensor)
        return self._through_autograd(tensor) is None and not any(map(self.owns, leaves_behind([tensor])))

    def _stand_in(self, tensor: Any) -> Any:
        """Return what is used in the tensor's place. A loss, or code that the copy couldn't follow, names originals."""
        if not (isinstance(tensor, torch.Tensor) and self._is_foreign(tensor)):
            return tensor
        stand_in = self._stand_ins.of(tensor)
        if stand_in.requires_grad and stand_in.is_leaf and self._lookup(stand_in) is None:
            place = "loss" if self.in_loss else UNREGISTERED + self.modules[-1]
            name = f"{place}#{len(self._stand_ins.parameters)}"
            self._stand_ins.parameters[name] = stand_in
            self._know_parameter(name, stand_in)
        return stand_in

    def _note_batch(self, call: Call, signals: dict[Node, Any]) -> None:
        if not self._batch_is_known and (axis := axes.batch_axis_of(call.name, call.args)) is not None:
            leading = next(iter(signals)).axes.leading
            self._batch_is_known = axis in leading
            self.batch = leading.index(axis) if self._batch_is_known else 0

    def _constant(self, name: str, result: Any, constants: list[tuple[Any, Constant]]) -> Constant:
        origins = frozenset().union(*(value.origins for _, value in constants))
        if not origins or name in functions.FRESH:
            return _PLAIN
        first, view = constants[0][0], constants[0][1].view
        if view and result.layout is torch.strided and (name in functions.MOVES or result is first):
            whole = self._stand_ins.parameters[view.parameter]
            if result.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr():
                return Constant(origins, _view(view.parameter, result, whole))
            if name in functions.CASTS:
                return Constant(origins, view)
        return Constant(origins)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = functions.name_of(function)
        keywords = kwargs or {}
        if self._is_paused or name in functions.PASSIVE:
            return function(*args, **keywords)
        tensors = list(tensors_in((args, keywords)))
        if any(map(self._is_foreign, tensors)):
            args, keywords = map_tensors((args, keywords), self._stand_in)
            tensors = list(tensors_in((args, keywords)))
        if name in functions.EXPOSING:  # what is written through its result passes no operator
            args = (self._stand_ins.memory.writable(args[0]), *args[1:])
        call = Call(function, name, args, keywords)
        used = tensors[:1] if name in functions.TAKES_A_MODEL else tensors
        values = [(tensor, self.value_of(tensor)) for tensor in used]
        signals = {value: tensor for tensor, value in values if isinstance(value, Node)}
        constants = [(tensor, value) for tensor, value in values if isinstance(value, Constant)]
        are_indices = all(not node.shape and not node.is_continuous for node in signals)
        picks_a_part = name == "getitem" and constants and are_indices  # as of one expert's weights
        if not signals or name in functions.FRESH or picks_a_part:
            result = function(*args, **keywords)
            for tensor in tensors_in(args[0] if name == "setitem" else result):
                self._know(tensor, self._constant(name, tensor, constants))
            return result
        self._note_batch(call, signals)
        if name == functions.MULTI_HEAD and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(function, types, args, keywords)
        if name in ("numpy", "array"):
            self._exported = next(iter(signals))
            return function(args[0].detach(), *args[1:], **keywords)
        return self._trace(call, signals, constants)

    def _inspect(self, call: Call, signals: dict[Node, Any]) -> Attributes:
        is_wanted = self._inspects and call.name in INSPECTIONS
        return INSPECTIONS[call.name](call) if is_wanted and all(map(has_values, signals.values())) else Attributes()

    def _note_targets(self, signals: dict[Node, Any], constants: list[tuple[Any, Constant]]) -> None:
        given = [tensor for node, tensor in signals.items() if not node.weight_depth]
        given += [tensor for tensor, _ in constants]
        self.targets += [moments(tensor).rms for tensor in given if is_readable(tensor)]

    def _trace(self, call: Call, signals: dict[Node, Any], constants: list[tuple[Any, Constant]]) -> Any:
        name, nodes = call.name, list(signals)
        has_matrix = any(value.origins and tensor.ndim > 1 for tensor, value in constants)
        role = roles.role_of(name, nodes, [tensor for tensor, _ in constants], has_matrix)
        unobserved(self._read_arguments, name, role, signals)
        attributes = unobserved(self._inspect, call, signals)
        if role is Role.LOSS or (self.in_loss and name in functions.SUMS):
            self._note_targets(signals, constants)
        operands = tuple(
            Operand(roles.slot_of(call, tensor), value, tuple(tensor.shape))
            for tensor, value in constants
            if value.origins
        )
        rows = None
        if role in (Role.WEIGHT, Role.RECURRENT) and self._inspects and operands not in self._sampled:
            self._sampled.add(operands)
            rows = unobserved(input_rows, call)
        step = roles.elementwise_step(call, list(signals.values())) if role is Role.ELEMENTWISE else None

        result = call.function(*call.args, **call.keywords)

        if role is Role.EMBEDDING and isinstance(result, torch.Tensor) and is_readable(result):
            result = self._stand_ins.with_gradient_path(result)
        numbers = tuple(each for each in (*call.args, *call.keywords.values()) if type(each) is float)
        main = nodes[0] if len(nodes) == 1 else max(nodes, key=lambda node: (node.is_continuous, len(node.shape)))
        for place, tensor in enumerate(tensors_in(call.args[0] if name == "setitem" else result)):
            if name in functions.CASTS and tensor is signals[main]:
                continue
            placed = axes.follow(main.axes, name, signals[main], tensor, self._sizes) if has_values(tensor) else None
            if placed and role in (Role.WEIGHT, Role.EMBEDDING, Role.RECURRENT):
                placed = axes.after_weights(placed, name, tensor)
            node = self._add(name, role, tensor, nodes, operands, placed)
            node.attributes, node.input_rows, node.numbers = attributes, rows, numbers
            if role is Role.MOVE:
                node.step = roles.move_step(call, place)
            if step:
                repeats_its_signal = len(list(tensors_in(call.args))) > 1 + len(constants)
                roles.continue_chain(node, nodes, step, squares=len(nodes) > 1 or repeats_its_signal)
            self._observer(node, tensor)
        return result


def _keep_gradient(node: Node, gradient: Any) -> None:
    if node.wants_gradient and gradient is not None:
        node.gradient = moments(gradient)
        node.gradient_sample = as_array(thinned(gradient.detach(), _GRADIENT_SAMPLE, [1.0] * gradient.ndim))
