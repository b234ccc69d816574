"""One traced pass through a model, forward and backward."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actlab.errors import ActlabError
from actlab.pytorch.call_attributes import uninformed_loss
from actlab.pytorch.comparisons import Comparison
from actlab.pytorch.containers import rows_of
from actlab.pytorch.editing import named_parameters
from actlab.pytorch.isolation import ModelCopy, first_parameter
from actlab.pytorch.losses import are_finite, counted_outputs, judged_by, own_loss, run_backward, users_loss
from actlab.pytorch.module_hooks import MeasuredSite, ModuleHooks
from actlab.pytorch.nonfinite import REFUSALS, NonFiniteWatch
from actlab.pytorch.process_state import FunctionMode, accelerators, random_states, save_no_tensors, seeded
from actlab.pytorch.reductions import moments, signs
from actlab.pytorch.sampling import Sampler
from actlab.pytorch.subjects import Subject, named_layers
from actlab.pytorch.tracer import Observer, Tracer
from actlab.records.models import Blowup
from actlab.traces.attributes import Logits
from actlab.traces.graph import Export, Node, in_order
from actlab.traces.readings import Moments
from actlab.traces.trace import Trace
from actlab.traces.trunk import after_all_weights, loops, scans, trunk_to, trunks_to


def input_name(place: int) -> str:
    return f"#input {place}"


@dataclass(frozen=True)
class Setup:
    """How a pass differs from the model as it stands."""

    gradients: bool = True
    watch: frozenset[nn.Module] = frozenset()
    values: Mapping[str, Tensor] = field(default_factory=dict)  # in place of these parameters' or buffers'
    training: frozenset[str] = frozenset()  # modules to put in training mode
    dtype: torch.dtype | None = None
    thorough: bool = False  # look at every value for NaN and infinity
    as_written: bool = False  # start no gradient that the model doesn't, and put no guard on its operators
    backward: bool = True
    keeps_values: bool = True  # whether the graph keeps what a backward pass would need
    twin: bool = False  # other noise, and only the samples
    altered: frozenset[int] = frozenset()  # the places of the exports that hand out other numbers
    only_from: int | None = None  # start the backward pass at the node with this index, whatever the loss


@dataclass(frozen=True, eq=False)
class Pass(Trace):
    """A trace, with the tensors and functions that are needed to take it further."""

    setup: Setup
    steps: Mapping[Node, Callable[..., Tensor]]  # as the tracer's
    watched: list[MeasuredSite]
    parameters: dict[str, Tensor]  # the stand-ins, which hold the gradients
    gradients: dict[str, Moments]  # for each parameter that got one
    writes: dict[str, int]  # how many times each of the user's parameters has been written to, as PyTorch counts
    gradient_scale: float  # the gradients along the trace are this many times too large
    logits: Logits | None  # the main output, taken as logits
    targets: list[float] | None  # the sizes of what a real loss compares the output with
    comparisons: dict[Node, Comparison]  # those in the loss
    inputs: list[Tensor]  # their nodes are the first
    exports: list[Export]
    batch_is_known: bool  # as the sampler found
    has_positions: bool  # as the sampler found
    blind_spot: str | None  # as the tracer found
    input_signs: dict[str, str]  # by these a check tells one draw of the inputs from another
    noise: int | None  # a checksum of the random states after it, if it drew any numbers but weights
    blowup: tuple[Node, Blowup] | None
    loss_value: float | None
    is_finite: bool  # whether its ends and its parameters' gradients are
    kept: frozenset[str] = frozenset()  # the parameters that an edit may not replace
    least_slopes: dict[Any, float] = field(default_factory=dict)  # under which each kind of activation is flat

    @property
    def is_random(self) -> bool:
        return self.noise is not None

    @property
    def trained(self) -> set[str]:
        """The model's own trainable parameters, if gradients were asked for."""
        names = (name for name, each in self.parameters.items() if each.requires_grad and "#" not in name)
        return set(names) if self.setup.gradients else set()

    @property
    def unseen(self) -> list[str]:
        """The parameters that got a gradient through work that wasn't seen."""
        return [name for name in self.gradients if name not in self.uses and "#" not in name]

    def gradient_std(self, node: Node | None) -> float:
        reading = self.readings.gradients.get(node) if node else None
        return reading.moments.std / self.gradient_scale if reading else math.nan


def _forward(subject: Subject, tracer: Tracer, nonfinite: NonFiniteWatch | None) -> tuple[Any, Tensor | None]:
    """Return the output and any loss of the user's. A pass that a NaN stops has that NaN as its output."""
    try:
        with tracer:
            output = subject.call()
            tracer.in_loss = True
            return output, users_loss(subject, output) if subject.loss else None
    except REFUSALS:
        if (spoilt := nonfinite.refused(tracer.nodes) if nonfinite else None) is None:
            raise
        return spoilt, None


def _arranged(subject: Subject, setup: Setup) -> ModelCopy:
    torch.set_grad_enabled(setup.gradients or setup.as_written)
    copy = ModelCopy(subject.model, subject.inputs, subject.loss, setup.values, setup.dtype, not setup.as_written)
    if setup.dtype:
        torch.set_autocast_enabled(first_parameter(subject.model).device.type, False)
    for name in setup.training:
        named_layers(copy.model)[name].train()
    return copy


def _tracing(copy: ModelCopy, setup: Setup, sampler: Sampler, observer: Observer) -> tuple[Tracer, ModuleHooks]:
    tracer = Tracer(copy.stand_ins, sampler, observer, starts_gradients=not setup.as_written)
    tracer.altered = setup.altered
    for tensor in copy.input_tensors:
        tracer.enter(tensor)
    return tracer, ModuleHooks(tracer, copy.model, frozenset(map(copy.counterpart, setup.watch)))


def run_forward(subject: Subject, like: Pass, observer: Observer, beneath: FunctionMode) -> None:
    """Make the same nodes as a pass does, for an observer alone. The mode `beneath` carries out the calls."""

    def work() -> None:
        copy, setup = _arranged(subject, like.setup), replace(like.setup, watch=frozenset())
        if not (like.blind_spot or any(node.function in ("grad", "backward") for node in like.nodes)):
            save_no_tensors()
        tracer, _ = _tracing(copy, setup, Sampler(in_full=False, reads=False), observer)
        with beneath:
            _forward(Subject(copy.model, copy.inputs, copy.loss), tracer, None)

    seeded(work, subject.seed, accelerators(subject.model))


def run_pass(subject: Subject, setup: Setup) -> Pass:
    """Trace a copy of the model."""
    devices = accelerators(subject.model)
    return seeded(partial(_traced, subject, setup, devices), subject.seed + setup.twin, devices)


def _traced(original: Subject, setup: Setup, devices: list[torch.device]) -> Pass:
    copy = _arranged(original, setup)
    subject, stand_ins = Subject(copy.model, copy.inputs, copy.loss, original.seed), copy.stand_ins
    if not (setup.keeps_values or setup.as_written):
        save_no_tensors()
    sampler = Sampler(in_full=not setup.twin)
    nonfinite = NonFiniteWatch(setup.thorough, subject.model, sampler.readings)
    starts: list[Tensor] = []

    def observe(node: Node, tensor: Tensor) -> None:
        nonfinite(node, tensor)
        if node.index == setup.only_from:
            starts.append(tensor)

    input_signs = {input_name(place): signs(tensor) for place, tensor in enumerate(copy.input_tensors)}
    tracer, hooks = _tracing(copy, setup, sampler, observe)
    states = random_states(devices)
    output, loss = _forward(subject, tracer, nonfinite)
    hooks.remove()  # a checkpointed module runs again in the backward pass
    after = random_states(devices)
    has_noise = not (all(map(torch.equal, states, after)) or stand_ins.memory.draws_weights)
    noise = zlib.crc32(torch.cat(after).numpy()) if has_noise else None

    loss = own_loss(output, tracer) if loss is None else loss
    loss_node = None if loss is None else tracer.node_of(loss)
    if loss is not None and loss_node is None:
        raise ActlabError("the loss doesn't depend on the model's inputs")
    trained = {name for name, each in named_parameters(subject.model).items() if each.requires_grad}
    outputs = counted_outputs(tracer, output, loss_node, trained)
    logits = None
    if outputs:
        prediction, tensor = next(iter(outputs.items()))
        sampler.read(prediction, tensor)
        feature = -1 if prediction.axes.feature is None else prediction.axes.feature
        logits = uninformed_loss(rows_of(tensor), feature) if tensor.ndim else None
    elif loss_node:
        prediction = judged_by(loss_node)
    else:
        raise ActlabError("the model's output holds no floats that depend on its inputs")
    over_time, trunks = loops(tracer.nodes), trunks_to(prediction, sampler.readings.values)
    if over_time:  # the trunk is the last step's
        trunks[0] = trunk_to(prediction, sampler.readings.values, start=over_time[0][-2].index)
    scanned = [] if over_time else scans(tracer.nodes)
    recurrent = [node for node in tracer.nodes if node.attributes.recurrence]
    sampler.wanted.update(recurrent, *over_time, *scanned, (row.node for row in hooks.rows))
    for trunk in trunks:
        sampler.wanted.update(trunk.rows, filter(None, [trunk.entry, trunk.squashing]))

    scale, is_finite = 1.0, are_finite(list(outputs.values()), loss)
    if setup.gradients and setup.backward:
        scale = run_backward(tracer, starts or list(outputs.values()), None if starts else loss, subject.seed)
    found = {name: moments(each.grad) for name, each in stand_ins.parameters.items() if each.grad is not None}
    gradients_are_finite, ends = all(each.is_finite for each in found.values()), [*outputs, *filter(None, [loss_node])]
    in_the_loss = after_all_weights(loss_node) if loss_node else set()
    return Pass(
        nodes=tracer.nodes,
        readings=sampler.readings,
        trunks=trunks,
        loops=over_time,
        scans=scanned,
        ends=ends,
        loss=loss_node,
        batch=sampler.batch,
        batch_size=sampler.sizes[sampler.batch],
        setup=setup,
        steps=tracer.steps,
        watched=hooks.rows,
        parameters=stand_ins.parameters,
        gradients={name: Moments(each.mean / scale, each.std / scale) for name, each in found.items()},
        writes=stand_ins.writes,
        gradient_scale=scale,
        logits=logits,
        targets=None if loss is None else sampler.targets,
        comparisons={node: sampler.comparisons[node] for node in in_order(sampler.comparisons.keys() & in_the_loss)},
        inputs=copy.input_tensors,
        exports=tracer.exports,
        batch_is_known=sampler.batch_is_known,
        has_positions=sampler.has_positions,
        blind_spot=tracer.blind_spot,
        input_signs=input_signs,
        noise=noise,
        blowup=nonfinite.blowup(ends, loss_node, stand_ins.parameters, not gradients_are_finite),
        loss_value=None if loss is None else float(loss.detach()),
        is_finite=is_finite and gradients_are_finite,
    )
