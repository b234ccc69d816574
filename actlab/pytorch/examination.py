"""All the passes that one model needs. Most need one; each other is for a model that shows a reason for it."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from actlab.pytorch import facts
from actlab.pytorch.learning import learned_rows
from actlab.pytorch.module_hooks import Row
from actlab.pytorch.nonfinite import REFUSALS
from actlab.pytorch.parameters import first_steps, survey
from actlab.pytorch.parts import layer_at
from actlab.pytorch.passes import Pass, Setup, run_pass
from actlab.pytorch.profiles import Measurer, trunk_row
from actlab.pytorch.subjects import Subject
from actlab.records.measurement import Profile
from actlab.records.models import Learning, ModelFacts
from actlab.scaled import Scaled
from actlab.traces.codebooks import codebook_growth
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, before_moves
from actlab.traces.trunk import Stream

_WAKINGS = 3  # a zero head, then a zero gate, then what lies behind both
_NEAR_OVERFLOW = 1e18  # a square of this overflows float32
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float64, torch.float32: torch.float64}


def _may_hide_a_blowup(run: Pass) -> bool:
    sizes = (node.reading.moments.rms for node in run.main.rows if node.reading)
    return not (run.ends_are_finite and run.gradients_are_finite and all(size < _NEAR_OVERFLOW for size in sizes))


def _looked_over(subject: Subject, setup: Setup) -> Pass:
    with suppress(*REFUSALS):  # the thorough pass finds the NaN that was refused, or raises the error again
        run = run_pass(subject, setup)
        if run.blowup or not _may_hide_a_blowup(run):
            return run
    return run_pass(subject, replace(setup, thorough=True))


def _flushed_format(run: Pass) -> Any:
    """The format in which a value or gradient along the trunk is zero or has lost digits, if one is."""
    for node in run.main.rows:
        sizes = [each.rms for each in (node.reading and node.reading.moments, node.gradient) if each]
        if min(sizes, default=1) < torch.finfo(node.dtype).tiny * (1 if node.dtype is torch.float16 else 1e4):
            return node.dtype
    return None


def _woken(subject: Subject, run: Pass) -> Pass:
    for _ in range(_WAKINGS):
        if run.blowup or not (steps := first_steps(run)):
            break
        run = run_pass(subject, replace(run.setup, values={**run.setup.values, **steps}))
    return run


def _recovered(subject: Subject, run: Pass) -> Pass:
    """The same pass in a wider format, for as long as numbers were flushed to zero and the model allows it."""
    while not run.blowup and (dtype := _WIDER.get(_flushed_format(run))) and dtype is not run.setup.dtype:
        try:
            wider = run_pass(subject, replace(run.setup, dtype=dtype))
        except (RuntimeError, TypeError):  # it ran a moment ago, so it insists on its own format
            break
        if wider.blowup or not (wider.ends_are_finite and wider.gradients_are_finite):
            break
        run = wider
    return run


def _measurer(subject: Subject, run: Pass) -> Measurer:
    if run.blowup:
        return Measurer(run)
    twin = alone = None
    if run.is_random:
        twin = run_pass(subject, replace(run.setup, twin=True, gradients=False, thorough=False))
    if run.setup.gradients and run.has_side_terms:
        alone = run_pass(subject, replace(run.setup, only_from=before_moves(run.main.path[-1]).index, thorough=False))
        for parameter in alone.parameters.values():
            parameter.grad = None
    return Measurer(run, twin, alone)


def _without_frozen_start(profile: Profile, run: Pass, stream: Stream) -> Profile:
    """No gradient need reach the layers before the first trainable one."""
    trainable = (
        node
        for node in ancestors(stream.path[-1:])
        if any(run.parameters[name].requires_grad for name in node.parameters())
    )
    first = min((node.index for node in trainable), default=0)
    needed = np.array([node.index >= first for node in stream.rows])
    columns = dict(profile.columns)
    for name in ("grad_var", "sensitivity"):
        columns[name] = Scaled(np.where(needed, columns[name].values, np.nan), columns[name].exponent)
    return replace(profile, columns=columns)


@dataclass(eq=False)
class Examination:
    """`shown` is the model as it stands. `judged` is the same, or the model as it will be once training starts."""

    shown: Measurer
    judged: Measurer
    woken: Pass
    notes: list[str]
    untrained_norms: frozenset[str] = frozenset()
    learning: Learning = field(default_factory=Learning)
    _profiles: dict[tuple[int, int], Profile] = field(default_factory=dict)

    def _profile(self, measurer: Measurer, stream: Stream) -> Profile:
        if (key := (id(measurer), id(stream))) not in self._profiles:
            self._profiles[key] = measurer.profile(stream, [trunk_row(node) for node in stream.rows])
        return self._profiles[key]

    @cached_property
    def table(self) -> tuple[list[Row], list[Profile]]:
        """The rows of layers.csv, and their statistics a stream at a time."""
        run = self.shown.run
        if run.setup.watch:
            return run.watched, [self.shown.profile(run.main, run.watched)]
        rows: list[Row] = []
        profiles = []
        for stream in sorted(run.streams, key=lambda each: each.rows[0].index):
            rows += map(trunk_row, stream.rows)
            profiles.append(self._profile(self.shown, stream))
            if stream.squashing:
                rows.append(Row(stream.squashing.site, stream.squashing, None))
                profiles.append(self.shown.profile(stream, rows[-1:]))
        return rows, profiles

    @cached_property
    def trunks(self) -> list[Profile]:
        """What the rules read: the main stream first."""
        run = self.judged.run
        return [_without_frozen_start(self._profile(self.judged, each), run, each) for each in run.streams]

    def table_layers(self, stream: int) -> list[int]:
        """For each row of a trunk, the row of the table that it lies at or before."""
        places = sorted((row.node.index, layer) for layer, row in enumerate(self.table[0]))
        nodes = self.judged.run.streams[stream].rows
        return [places[min(bisect_left(places, (node.index, 0)), len(places) - 1)][1] for node in nodes]

    @cached_property
    def facts(self) -> ModelFacts:
        run = self.judged.run
        places = [node.index for node in run.main.rows]

        def layer_of(node: Node) -> int:
            return min(bisect_left(places, node.index), len(places) - 1)

        first = facts.first_weights(run)
        stands = run if self.untrained_norms else self.shown.run
        return ModelFacts(
            parameters=survey(stands, self.woken, layer_of),
            blowup=run.blowup and replace(run.blowup[1], layer=layer_of(run.blowup[0])),
            head=facts.head_of(run),
            squashing=facts.squashing_of(run),
            lone_value=facts.lone_value(run),
            memories=tuple(facts.memories_of(run, layer_of)),
            input_site=first.site if first else None,
            input_weights=tuple(first.parameters()) if first else (),
            untrained_norms=tuple(
                dict.fromkeys(node.module for node in run.nodes if node.module in self.untrained_norms)
            ),
            has_gradients=run.setup.gradients,
        )

    @property
    def has_fresh_weights(self) -> bool:
        """Whether there are weights before the head that an edit may change."""
        run = self.judged.run
        hidden = (node for node in ancestors(run.ends) if node.role is Role.WEIGHT and node is not run.main.head)
        return any(layer_at(run, node).weight for node in hidden)

    def allow_for(self, learning: Learning) -> None:
        """Take it that these parameters have learned, in judging the model and in planning edits."""
        self.learning, run = learning, self.judged.run
        run.kept = learning.kept
        self.facts = replace(self.facts, learned=learning.learned)
        self.trunks = [
            replace(trunk, layout=replace(trunk.layout, learned=learned_rows(run, stream, learning.learned)))
            for trunk, stream in zip(self.trunks, run.streams, strict=True)
        ]

    def release(self) -> None:
        """Take what the parameters and their gradients have to tell, and let their memory go."""
        _ = self.facts, self.trunks, self.table
        for run in (self.shown.run, self.judged.run, self.woken):
            for parameter in run.parameters.values():
                parameter.grad = None


def examine(subject: Subject, setup: Setup) -> Examination:
    run = _looked_over(subject, setup)
    norms = facts.untrained_norms(run)
    start = _looked_over(subject, replace(setup, training=norms)) if norms and run.batch_size > 1 else run
    notes = []
    if not start.blowup and (growth := codebook_growth(start.nodes)):
        start = _looked_over(subject, replace(start.setup, gains=growth))
        notes.append("A quantiser's codebook starts tiny and soon grows, so the trunk was judged with it grown.")
    woken = _woken(subject, start)
    if woken is not start and _flushed_format(start):
        start = woken
        notes.append("A zero factor stops the signal or its gradient for now, so the trunk was judged after one step.")
    if (recovered := _recovered(subject, start)) is not start:
        run = recovered if start is run else run
        woken = recovered if woken is start else woken
        start = recovered
        name = str(recovered.setup.dtype).removeprefix("torch.")
        notes.append(
            f"Some numbers are zero or lose their digits in the model's own format, so it was measured in {name}."
        )
    shown = _measurer(subject, run)
    judged = shown if start is run else _measurer(subject, start)
    return Examination(shown, judged, woken, notes, start.setup.training)
