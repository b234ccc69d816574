"""A pass's readings as the columns that a simulated stack has."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from actlab.network.properties import flat_share
from actlab.pytorch.activations import is_flat
from actlab.pytorch.module_hooks import MeasuredSite
from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import limits_of
from actlab.records.columns import MEASURED
from actlab.records.measurement import Histogram, Layout, Profile
from actlab.scaled import Array, Scaled
from actlab.statistics.histograms import bin_values
from actlab.statistics.layers import Statistics, argument_statistics, flatness, output_statistics
from actlab.statistics.sensitivity import profile_of
from actlab.statistics.tokens import token_corr
from actlab.traces.functions import Role
from actlab.traces.graph import Node, before_moves
from actlab.traces.readings import Reading
from actlab.traces.trunk import Trunk, attention_layers, row_finder

Cells = dict[str, float]  # each statistic; a variance as its log10

_VARIANCES = ("var", "pre_var", "signal_var", "noise_var", "grad_var")


def activation_of(run: Pass, node: Node) -> Node | None:
    """The node itself if it is an activation, or the activation that it gates with."""
    gates = map(before_moves, node.parents) if node.role is Role.PRODUCT else ()
    return next((each for each in (node, *gates) if each.is_nonlinear and each.source in run.readings.values), None)


def trunk_row(run: Pass, node: Node) -> MeasuredSite:
    activation = activation_of(run, node)
    return MeasuredSite(run.row_sites[node], node, activation.source if activation else None)


def _log10(value: float) -> float:
    return math.log10(value) if value > 0 else -math.inf if value == 0 else math.nan


def _cells(statistics: Statistics) -> Cells:
    found = {name: Scaled(*pair) for name, pair in statistics.items()}
    return {name: float((each.log10() if name in _VARIANCES else each.floats())[0]) for name, each in found.items()}


def _log10_grad_var(run: Pass, node: Node | None) -> float:
    return 2 * _log10(std) if math.isfinite(std := run.gradient_std(node)) else math.nan


@dataclass(frozen=True)
class Measurer:
    """Takes the statistics of one pass.

    `twin` is the same with other noise. `alone` has only the gradient that comes through the main output.
    """

    run: Pass
    twin: Pass | None = None
    alone: Pass | None = None

    def _outputs(self, node: Node, reading: Reading, twin: Reading | None) -> Cells:
        batch, exact = self.run.batch, reading.moments
        other = twin if twin and twin.sample.shape == reading.sample.shape else None
        rounding = max(4 * limits_of(node).eps ** 2, 1e-26)
        twins = Scaled(other.rows(batch).aligned().values[None]) if other else None
        cells = _cells(output_statistics(reading.rows(batch), twins, lambda _: True, rounding))
        if not reading.is_whole:  # the sample gives the shares, and the whole tensor the size
            correction = 2 * _log10(exact.std) - cells["var"]
            shares = {name: cells[name] + correction for name in ("signal_var", "noise_var") if name in cells}
            cells |= shares | {"mean": exact.mean, "var": 2 * _log10(exact.std)}
        return cells | {"grad_var": _log10_grad_var(self.run, node)}

    def _row(self, row: MeasuredSite, twins: Mapping[Node, Reading], has_tokens: bool) -> Cells:
        node, batch, read = row.node, self.run.batch, self.run.readings.values
        reading = read.get(node)
        if reading is None or not reading.moments.is_finite:
            return {}
        cells = self._outputs(node, reading, twins.get(node))
        if has_tokens and (tokens := reading.arranged(batch)).shape[1] > 1:
            cells["token_corr"] = float(token_corr(tokens / (np.abs(tokens).max() or 1)))
        if row.argument in read:
            cells |= _cells(argument_statistics(read[row.argument].rows(batch)))
        if (activation := activation_of(self.run, node)) and (z := read.get(activation.source or node)):
            flat = z.arranged(batch, is_flat(self.run, activation, z.sample)) > 0
            cells |= _cells(flatness(flat.reshape(1, -1, flat.shape[-1])))
        return cells

    def _entering_gradient(self, run: Pass, trunk: Trunk, entry: Cells) -> float:
        """Return the gradient's variance at the input, in decades, as far as it bears on the sensitivity.

        A gradient starts at the first parameters, so any fixed steps before those are taken to be a change of scale.
        The trunk of a loop is its last step alone, which can't be compared with a gradient from every step.
        """
        start = next((node for node in trunk.path if node in run.readings.starts), None)
        if run.loops and any(node.role is Role.CONCATENATION and len(node.parents) > 2 for node in trunk.path):
            return math.nan
        if trunk.entry in run.readings.gradients or start is None or "signal_var" not in entry:
            return _log10_grad_var(run, trunk.entry)
        signal = self._outputs(start, run.readings.starts[start], None).get("signal_var", math.nan)
        sizes = math.log10(self._units(start) / self._units(trunk.entry))
        return _log10_grad_var(run, start) + signal - entry["signal_var"] + sizes

    def _units(self, node: Node) -> int:
        return max(1, math.prod(node.shape) // max(1, self.run.batch_size))

    def _answers_one_set(self, rows: Sequence[MeasuredSite]) -> bool:
        """Return whether the input's rows are pooled into one answer for a real loss, and so are one sample."""
        last = self.run.readings.values.get(rows[-1].node)
        return bool(self.run.targets is not None and last and len(last.arranged(self.run.batch)) == 1)

    def _flat_by_design(self, rows: Sequence[MeasuredSite]) -> Array:
        activations = [activation_of(self.run, row.node) for row in rows]
        kinds = {each.function: each for each in activations if each}
        shares = {name: flat_share(partial(is_flat, self.run, each)) for name, each in kinds.items()}
        return np.array([shares[each.function] if each else 0.0 for each in activations])

    def _attention_before(self, rows: Sequence[MeasuredSite]) -> dict[int, tuple[str, float]]:
        """Return, for each row, the site and entropy of the most nearly one-hot attention since the row before."""
        nodes = [row.node for row in rows]
        start = next((trunk.path[0].index for trunk in self.run.trunks if nodes[0] in trunk.path), -1)
        layers = attention_layers(self.run.nodes[start + 1 : max(node.index for node in nodes) + 1])
        sharpest_last = sorted(layers, key=lambda node: -np.nan_to_num(layers[node].entropy, nan=2))
        return {row_finder(nodes)(node): (node.site, layers[node].entropy) for node in sharpest_last}

    @np.errstate(all="ignore")
    def profile(self, trunk: Trunk, rows: Sequence[MeasuredSite]) -> Profile:
        attention = self._attention_before(rows)
        twins = {}
        if twin := self.twin:
            twins = {node: twin.readings.values[other] for node, other in self.run.counterparts(twin).items()}
        nodes = (trunk.entry, *(row.node for row in rows))
        measured = [self._row(row, twins, bool(attention)) for row in (MeasuredSite("input", nodes[0], None), *rows)]
        measured[0]["grad_var"] = self._entering_gradient(self.run, trunk, measured[0])
        for layer, (_, entropy) in attention.items():
            measured[1 + layer]["attention_entropy"] = entropy
        if (blowup := self.run.blowup) and blowup[1].holder != "backward":
            before = zip(measured, nodes, strict=True)
            measured = [cells | {"grad_var": np.nan} if node.index < blowup[0].index else {} for cells, node in before]
        table = {name: np.array([[cells.get(name, np.nan) for cells in measured]]) for name in MEASURED}
        columns = {name: (Scaled.from_log10 if name in _VARIANCES else Scaled)(each) for name, each in table.items()}
        layout = Layout(
            1 if self._answers_one_set(rows) else self.run.batch_size,
            np.array([self._units(row.node) for row in rows]),
            self._flat_by_design(rows),
            has_skips=trunk.has_skips,
            has_batch_norm=any(node.attributes.uses_batch for node in trunk.path),
            has_noise=self.twin is not None,
            sites=tuple(row.site for row in rows),
            pools=self.run.pools,
            attention_sites={layer: site for layer, (site, _) in attention.items()},
        )
        through = None
        if self.alone and trunk is self.run.main:
            others = map(self.run.counterparts(self.alone).get, nodes[1:])
            entering = self._entering_gradient(self.alone, self.alone.main, measured[0])
            through = Scaled.from_log10(np.array([[entering, *(_log10_grad_var(self.alone, node) for node in others)]]))
        return profile_of(columns, self._units(trunk.entry), layout, through)


def histograms(run: Pass, rows: Sequence[MeasuredSite], shown: Sequence[int], bins: int) -> Iterator[Histogram]:
    places: list[tuple[str, int | None, Node]] = [("input", None, run.main.entry)]
    places += [(quantity, layer, rows[layer].node) for quantity in ("output", "gradient") for layer in shown]
    for quantity, layer, node in places:
        is_gradient = quantity == "gradient"
        reading = (run.readings.gradients if is_gradient else run.readings.values).get(node)
        if reading and np.isfinite(reading.sample).all():
            values = reading.sample.astype(float).reshape(1, -1) / (run.gradient_scale if is_gradient else 1)
            yield bin_values(quantity, layer, [Scaled(values).balanced()], bins)
