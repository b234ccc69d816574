"""One traced pass through a model, forward and backward."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from actlab.errors import ActlabError
from actlab.pytorch.containers import tensors_in
from actlab.pytorch.inspections import uninformed_loss
from actlab.pytorch.isolation import ModelCopy, first_parameter
from actlab.pytorch.losses import are_finite, counted_outputs, judged_by, own_loss, run_backward, users_loss
from actlab.pytorch.module_hooks import MeasuredSite, ModuleHooks
from actlab.pytorch.nonfinite import REFUSALS, NonFiniteWatch
from actlab.pytorch.process_state import accelerators, random_states, seeded
from actlab.pytorch.readings import moments, signs
from actlab.pytorch.subjects import Subject
from actlab.pytorch.tracer import Tracer
from actlab.records.models import Blowup
from actlab.traces.functions import Role
from actlab.traces.graph import Node, before_moves, reach
from actlab.traces.readings import Moments
from actlab.traces.trunk import Stream, loops, stream_to, streams_to

Key = tuple[str, int]  # a site, and how many times it came before


def input_name(place: int) -> str:
    return f"#input {place}"


@dataclass(frozen=True)
class Setup:
    """How a pass differs from the model as it stands."""

    gradients: bool = True
    watch: frozenset[Any] = frozenset()
    values: Mapping[str, Any] = field(default_factory=dict)  # in place of these parameters' or buffers'
    training: frozenset[str] = frozenset()  # modules to put in training mode
    dtype: Any = None
    thorough: bool = False  # look at every value for NaN and infinity
    twin: bool = False  # other noise, and only the samples
    only_from: int | None = None  # start the backward pass at the node with this index, whatever the loss


@dataclass(eq=False)
class Pass:
    setup: Setup
    nodes: list[Node]
    streams: list[Stream]
    loops: list[list[Node]]
    watched: list[MeasuredSite]
    ends: list[Node]  # all that the loss comes from
    batch: int  # which of the input's first two axes it is
    batch_size: int
    parameters: dict[str, Any]  # the stand-ins, which hold the gradients
    writes: dict[str, int]  # how many times each of the user's parameters has been written to, as PyTorch counts
    gradient_scale: float  # the gradients are this many times too large
    targets: list[float] | None  # the sizes of what a real loss compares the output with
    input_signs: dict[str, str]  # by these a check tells one draw of the inputs from another
    noise: int | None  # a checksum of the random states after it, if it drew any random numbers
    nonfinite: NonFiniteWatch
    loss: Node | None
    loss_value: float | None
    ends_are_finite: bool
    kept: frozenset[str] = frozenset()  # the parameters that an edit may not replace

    @property
    def main(self) -> Stream:
        return self.streams[0]

    @property
    def is_random(self) -> bool:
        return self.noise is not None

    @cached_property
    def pools(self) -> bool:
        """Whether the output is one answer for a whole sequence or image."""
        readings = [node.reading for node in self.main.path if node.reading]
        return any(each.sample.ndim > 2 for each in readings) and readings[-1].positions(self.batch) == 1

    @cached_property
    def has_side_terms(self) -> bool:
        """Whether a gradient joins the trunk without passing its output, as from a VAE's KL term or a second head."""
        output = before_moves(self.main.path[-1])

        def earlier(node: Node) -> list[Node]:
            return [] if node is output else [each for each in node.parents if each.has_gradient_path]

        return not reach(self.ends, earlier).isdisjoint({self.main.entry, *self.main.rows[:-1]} - {output})

    def is_tied(self, node: Node) -> bool:
        """Whether its weights are also an embedding."""
        return not self._embedded.isdisjoint(node.parameters("weight"))

    @cached_property
    def _embedded(self) -> set[str]:
        return {name for node in self.nodes if node.role is Role.EMBEDDING for name in node.parameters()}

    @cached_property
    def keys(self) -> dict[Node, Key]:
        """A name for each value that was read, which is the same in another pass."""
        counts: Counter[str] = Counter()
        found = {}
        for node in self.nodes:
            if node.reading:
                found[node] = node.site, counts[node.site]
                counts[node.site] += 1
        return found

    def counterparts(self, other: "Pass") -> dict[Node, Node]:
        """For each value that was read, the same one in another pass."""
        theirs = {key: node for node, key in other.keys.items()}
        return {node: theirs[key] for node, key in self.keys.items() if key in theirs}

    @cached_property
    def gradients(self) -> dict[str, Moments]:
        """For each parameter that got one."""
        found = {name: moments(each.grad) for name, each in self.parameters.items() if each.grad is not None}
        return {name: Moments(*(part / self.gradient_scale for part in each)) for name, each in found.items()}

    @property
    def gradients_are_finite(self) -> bool:
        return all(each.is_finite for each in self.gradients.values())

    @cached_property
    def blowup(self) -> tuple[Node, Blowup] | None:
        return self.nonfinite.blowup(self.ends, self.loss, self.parameters, not self.gradients_are_finite)


def _forward(subject: Subject, tracer: Tracer, nonfinite: NonFiniteWatch) -> tuple[Any, Any]:
    """The output and any loss of the user's. A pass that a NaN stops has that NaN as its output."""
    try:
        with tracer:
            output = subject.call()
            tracer.in_loss = True
            return output, users_loss(subject, output) if subject.loss else None
    except REFUSALS:
        if (spoilt := nonfinite.refused(tracer.nodes)) is None:
            raise
        return spoilt, None


def _read_prediction(tracer: Tracer, node: Node, tensor: Any) -> None:
    tracer.read(node, tensor)
    if tensor.ndim and node.attributes.logits is None:
        logits = uninformed_loss(tensor, -1 if node.axes.feature is None else node.axes.feature)
        node.attributes = replace(node.attributes, logits=logits)


def _streams(output: Node, over_time: list[list[Node]], watched: list[MeasuredSite]) -> list[Stream]:
    """The trunks, with each value whose gradient is needed marked so."""
    streams = streams_to(output)
    if over_time:  # the trunk is the last step's
        streams[0] = stream_to(output, start=over_time[0][-2].index)
    wanted = [row.node for row in watched] + [step for loop in over_time for step in loop]
    for stream in streams:
        wanted += [*stream.rows, stream.entry, *filter(None, [stream.squashing])]
    for node in wanted:
        node.wants_gradient = True
    return streams


def _arranged(subject: Subject, setup: Setup) -> ModelCopy:
    torch.set_grad_enabled(setup.gradients)
    copy = ModelCopy(subject.model, subject.inputs, subject.loss, setup.values, setup.dtype)
    if setup.dtype:
        torch.set_autocast_enabled(first_parameter(subject.model).device.type, False)
    for name in setup.training:
        copy.model.get_submodule(name).train()
    return copy


def run_pass(subject: Subject, setup: Setup) -> Pass:
    """Trace a copy of the model."""
    devices = accelerators(subject.model)
    return seeded(partial(_traced, subject, setup, devices), subject.seed + setup.twin, devices)


def _traced(original: Subject, setup: Setup, devices: list[Any]) -> Pass:
    copy = _arranged(original, setup)
    subject, stand_ins = Subject(copy.model, copy.inputs, copy.loss, original.seed), copy.stand_ins
    nonfinite = NonFiniteWatch(setup.thorough, subject.model)
    starts: list[Any] = []

    def observe(node: Node, tensor: Any) -> None:
        nonfinite(node, tensor)
        if node.index == setup.only_from:
            starts.append(tensor)

    tracer = Tracer(stand_ins, inspects=not setup.twin, observer=observe)
    input_signs = {}
    for place, tensor in enumerate(tensors_in(subject.inputs)):
        tracer.enter(tensor)
        input_signs[input_name(place)] = signs(tensor)
    hooks = ModuleHooks(tracer, subject.model, frozenset(map(copy.counterpart, setup.watch)))
    states = random_states(devices)
    output, loss = _forward(subject, tracer, nonfinite)
    hooks.remove()  # a checkpointed module runs again in the backward pass
    after = random_states(devices)
    noise = None if all(map(torch.equal, states, after)) else zlib.crc32(torch.cat(after).numpy())

    loss = own_loss(output, tracer) if loss is None else loss
    loss_node = None if loss is None else tracer.node_of(loss)
    if loss is not None and loss_node is None:
        raise ActlabError("the loss doesn't depend on the model's inputs")
    trained = {name for name, each in subject.model.named_parameters() if each.requires_grad}
    outputs = counted_outputs(tracer, output, loss_node, trained)
    if outputs:
        prediction = next(iter(outputs))
        _read_prediction(tracer, prediction, outputs[prediction])
    elif loss_node:
        prediction = judged_by(loss_node)
    else:
        raise ActlabError("the model's output holds no floats that depend on its inputs")
    over_time = loops(tracer.nodes)
    streams = _streams(prediction, over_time, hooks.rows)
    for node in tracer.nodes:
        node.wants_gradient |= node.attributes.recurrence is not None
    scale = run_backward(tracer, starts or list(outputs.values()), None if starts else loss, subject.seed)
    return Pass(
        setup=setup,
        nodes=tracer.nodes,
        streams=streams,
        loops=over_time,
        watched=hooks.rows,
        ends=[*outputs, *filter(None, [loss_node])],
        batch=tracer.batch,
        batch_size=tracer.batch_size,
        parameters=stand_ins.parameters,
        writes=stand_ins.writes,
        gradient_scale=scale,
        targets=None if loss is None else tracer.targets,
        input_signs=input_signs,
        noise=noise,
        nonfinite=nonfinite,
        loss=loss_node,
        loss_value=None if loss is None else float(loss.detach()),
        ends_are_finite=are_finite(list(outputs.values()), loss),
    )
