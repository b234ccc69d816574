"""Watching every function that a model calls, to build its graph."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actlab.pytorch import adjustments, roles
from actlab.pytorch.call_attributes import Call, after_the_call
from actlab.pytorch.containers import has_values, is_readable, map_tensors, rows_of, tensors_in
from actlab.pytorch.isolation import StandIns
from actlab.pytorch.origins import PLAIN, UNREGISTERED, Origin, Origins
from actlab.pytorch.process_state import FunctionMode, is_transforming, unobserved
from actlab.pytorch.sampling import Sampler
from actlab.pytorch.source_lines import current_line
from actlab.traces import axes, functions
from actlab.traces.functions import Role
from actlab.traces.graph import Constant, Export, Node, Operand, Scope, in_order

Observer = Callable[[Node, Tensor], None]  # hears of each new node, with its tensor

_WEIGHTS = (Role.WEIGHT, Role.RECURRENT)
_NONLINEAR = (Role.ATTENTION, Role.SOFTMAX, Role.PRODUCT, Role.RECURRENT)


class Tracer(FunctionMode):
    """Records a node for each value that depends on the inputs. Whatever is measured is the `sampler`'s.

    With `starts_gradients`, gradients reach back to where an input first meets parameters, even frozen ones.
    """

    def __init__(self, stand_ins: StandIns, sampler: Sampler, observer: Observer, starts_gradients: bool) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.steps: dict[Node, Callable[..., Tensor]] = {}  # how to redo an elementwise step or a move with new values
        self.exports: list[Export] = []
        self.altered: Collection[int] = ()  # the places of the exports that are to hand out other numbers
        self.scopes = [Scope("")]  # the modules that are running, outermost first
        self.in_loss = False  # whether the model is done, and the user's loss is running
        self.blind_spot: str | None = None  # why some work couldn't be watched, if that is known
        self.sampler, self.origins = sampler, Origins(stand_ins)
        self._stand_ins, self._observer, self._starts_gradients = stand_ins, observer, starts_gradients
        self._starts: dict[Node, Tensor] = {}  # for a value before any weights, the same with a gradient
        self._is_paused = False
        self._exported: tuple[Node, str] | None = None  # the last value whose memory was handed out, and how it returns

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def origin_of(self, tensor: Tensor) -> Origin:
        """Return where a tensor comes from. Work that was out of sight, such as a custom kernel, becomes one node."""
        if (known := self.origins.of(tensor)) is not None:
            return known
        nodes, taken = self.origins.behind(tensor)
        function, is_computed = "apply", tensor.grad_fn is not None
        if not nodes and self._exported and tensor.shape == self._exported[0].shape:
            (behind, function), self._exported = self._exported, None
            nodes = [behind]
        elif not nodes and self.blind_spot and is_computed:
            nodes = self.nodes[-1:]
        if not nodes:
            return Constant(frozenset().union(*(each.origins for each in taken))) if taken else PLAIN
        operands = tuple(Operand("other", each, each.view.shape if each.view else ()) for each in taken)
        keeps_shape = len(nodes) == 1 and nodes[0].shape == tensor.shape
        role = Role.MOVE if keeps_shape and not (taken or self.blind_spot) else Role.OTHER
        role = Role.WEIGHT if any(len(each.shape) > 1 for each in operands) else role
        return self._add(function, role, tensor, nodes, nodes[0].axes if keeps_shape else None, operands=operands)

    def node_of(self, tensor: Tensor) -> Node | None:
        origin = self.origin_of(tensor)
        return origin if isinstance(origin, Node) else None

    def enter(self, tensor: Tensor) -> None:
        """Take a tensor as one of the model's inputs."""
        is_first, shape = not self.sampler.sizes[0], rows_of(tensor).shape
        is_one_input = is_first and len(shape) == 1 and tensor.is_floating_point()
        if is_first and shape:
            self.sampler.sizes = (1, 0) if is_one_input else (shape[0], shape[1] if len(shape) > 1 else 0)
        self._add("input", Role.INPUT, tensor, [], axes.Axes((None, None)) if is_one_input else None)

    def _add(
        self, function: str, role: Role, tensor: Tensor, signals: Sequence[Node], placed: axes.Axes | None, **more: Any
    ) -> Node:
        parents, values = roles.carriers(role, signals), rows_of(tensor)
        is_nonlinear = role in _NONLINEAR or function in functions.ACTIVATIONS
        node = Node(
            index=len(self.nodes),
            function=function,
            role=role,
            scope=self.scopes[-1],
            line=current_line(),
            parents=parents,
            controls=tuple(each for each in signals if each not in parents),
            shape=() if values.is_nested else tuple(values.shape),
            format=str(tensor.dtype).removeprefix("torch."),
            axes=placed or axes.of_input(values),
            is_continuous=tensor.is_floating_point() or tensor.is_complex(),
            has_gradient_path=tensor.requires_grad,
            weight_depth=max((each.weight_depth for each in parents), default=0) + (role in _WEIGHTS),
            nonlinear_depth=max((each.nonlinear_depth for each in parents), default=0) + is_nonlinear,
            **more,
        )
        for later in (self.nodes, node.scope.nodes, *(each.consumers for each in signals)):
            later.append(node)
        self.origins.note(tensor, node)
        self._observer(node, tensor)
        return node

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, keywords = functions.name_of(function), kwargs or {}
        if self._is_paused or name in functions.PASSIVE:
            return function(*args, **keywords)
        if is_transforming():
            self.blind_spot = "under vmap or another transform of torch.func"
            return function(*args, **keywords)
        tensors = list(tensors_in((args, keywords)))
        if any(map(self.origins.is_foreign, tensors)):
            place = "loss" if self.in_loss else UNREGISTERED + self.scopes[-1].module
            args, keywords = map_tensors((args, keywords), partial(self.origins.stand_in, place))
            tensors = list(tensors_in((args, keywords)))
        if name in functions.EXPORTING and function is not Tensor.float:  # x.float() is a cast, and float(x) is not
            function = self._export(function, name, tensors[name == "new_tensor" :])
        if name in functions.EXPOSING:
            return self._expose(Call(function, name, args, keywords))
        call = Call(function, name, args, keywords)
        origins = [(each, self.origin_of(each)) for each in tensors[: 1 if name in functions.TAKES_A_MODEL else None]]
        signals = {origin: tensor for tensor, origin in origins if isinstance(origin, Node)}
        constants = [(tensor, origin) for tensor, origin in origins if isinstance(origin, Constant)]
        if signals:
            self.sampler.note_batch(call, next(iter(signals)), constants)
        if opened := adjustments.opened(call):
            with self:
                return opened()
        are_indices = all(not node.shape and not node.is_continuous for node in signals)
        picks_a_part = name == "getitem" and constants and are_indices  # as of one expert's weights
        if signals and name not in functions.FRESH and not picks_a_part:
            return self._trace(call, signals, constants)
        result = call.run()
        for tensor in tensors_in(args[0] if name == "setitem" else result):
            self.origins.note(tensor, self.origins.constant(name, tensor, constants))
        return result

    def _export(self, function: Any, name: str, tensors: list[Tensor]) -> Any:
        """Note that a call hands out values without their gradient, and return the function that is to do so."""
        floats = ((each, self.origins.of(each)) for each in tensors if each.is_floating_point())
        learned = [(each, origin) for each, origin in floats if isinstance(origin, Node) or (origin and origin.origins)]
        if not learned:
            return function
        tensor, origin = learned[-1]
        value = tensor.item() if tensor.numel() == 1 and tensor.requires_grad else None
        self.exports.append(Export(origin, name, self.scopes[-1], current_line(), value))
        return adjustments.with_other_numbers(function) if len(self.exports) - 1 in self.altered else function

    def _expose(self, call: Call) -> Any:
        """Hand out a tensor's memory. What is then read or written there passes no operator."""
        origin, is_an_array = self.origin_of(call.args[0]), call.name in ("numpy", "array")
        tensor = self._stand_ins.memory.writable(call.args[0])
        if isinstance(origin, Node):
            self._exported = origin, "from_numpy" if is_an_array else "apply"
            tensor = tensor.detach() if is_an_array else tensor
        elif not origin.origins and call.name == "data_ptr":
            self.origins.forget(call.args[0])
        return call.function(tensor, *call.args[1:], **call.keywords)

    def _with_gradients(self, call: Call, role: Role, signals: dict[Node, Tensor], has_parameters: bool) -> Call:
        """Return the call, with a gradient started at each input that meets parameters, or their result in a skip."""
        is_a_skip = role is Role.SUM and not self.in_loss and any(each.requires_grad for each in signals.values())
        for node, tensor in signals.items():
            may_start = not (node.weight_depth or tensor.requires_grad) and has_values(tensor) and is_readable(tensor)
            if may_start and (has_parameters or is_a_skip) and torch.is_grad_enabled() and not call.writes_in_place:
                if node not in self._starts:
                    self._starts[node] = start = tensor.detach().requires_grad_()
                    self.origins.note(start, node)
                    self.sampler.start_gradient(node, start)
                call = call.replacing(tensor, self._starts[node])
        return call

    def _trace(self, call: Call, signals: dict[Node, Tensor], constants: list[tuple[Tensor, Constant]]) -> Any:
        name, nodes, sampler = call.name, list(signals), self.sampler
        learned = [(tensor, value) for tensor, value in constants if value.origins]
        operands = tuple(Operand(roles.slot_of(call, tensor), value, tuple(tensor.shape)) for tensor, value in learned)
        has_matrix = any(len(each.shape) > 1 for each in operands)
        role = roles.role_of(name, nodes, [tensor for tensor, _ in constants], has_matrix)
        attributes = unobserved(sampler.read_arguments, call, role, signals)
        if role is Role.LOSS or (self.in_loss and name in functions.SUMS):
            given = [tensor for node, tensor in signals.items() if not node.weight_depth]
            sampler.read_targets(given + [tensor for tensor, _ in constants])
        rows = unobserved(sampler.layer_input, call, operands) if role in _WEIGHTS else None
        numbers = tuple(each for each in (*call.args, *call.keywords.values()) if type(each) is float)
        more: dict[str, Any] = {"operands": operands, "numbers": numbers}
        step = None
        if role is Role.ELEMENTWISE:
            step = roles.elementwise_step(call, [signals[node] for node in in_order(signals)])
            more |= roles.chain_after(name, nodes, squares=len(list(tensors_in(call.args))) > 1 + len(constants))
        if self._starts_gradients and role is not Role.OTHER:
            call = self._with_gradients(call, role, signals, bool(operands))

        result = adjustments.differentiable(call).run()

        if self._starts_gradients and role is Role.EMBEDDING and isinstance(result, Tensor) and is_readable(result):
            result = self._stand_ins.with_gradient_path(result)
        main = max(nodes, key=lambda node: (node.is_continuous, len(node.shape)))
        for place, tensor in enumerate(tensors_in(call.args[0] if name == "setitem" else result)):
            if name in functions.CASTS and tensor is signals[main]:
                continue
            before, after = rows_of(signals[main]), rows_of(tensor)
            placed = (
                axes.follow(main.axes, name, before, after, sampler.sizes, sampler.batch) if has_values(after) else None
            )
            if placed and role in (*_WEIGHTS, Role.EMBEDDING):
                placed = axes.after_weights(placed, name, after)
            found = after_the_call(call, tensor, attributes)
            node = self._add(name, role, tensor, nodes, placed, attributes=found, **more)
            sampler.keep(node, call, signals, rows)
            if redo := roles.move_step(call, place) if role is Role.MOVE else step:
                self.steps[node] = redo
            if call.writes_in_place and tensor._base is not None:
                self._add_written(tensor._base, node)
        return result

    def _add_written(self, whole: Tensor, part: Node) -> None:
        """Note that a view of a known tensor was written to. Autograd shows it only where there are gradients."""
        if (before := self.origins.of(whole, as_noted=True)) is not None and not getattr(before, "origins", ()):
            signals = [before, part] if isinstance(before, Node) else [part]
            self._add("setitem", Role.OTHER, whole, signals, before.axes if isinstance(before, Node) else None)
