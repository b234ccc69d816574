"""What is measured of a layer's tokens, and of the steps inside it."""

from typing import Any

import numpy as np

from actlab.network.graph import Graph
from actlab.network.steps.attention import Attention
from actlab.records.columns import SITE_COLUMNS
from actlab.scaled import Array, Scaled
from actlab.statistics.layers import gradient_statistics, size_statistics
from actlab.statistics.tokens import entropy_share, token_corr


def by_input(rows: Scaled, tokens: int) -> Scaled:
    """(..., inputs x tokens, features) as (..., inputs, tokens x features)."""
    if tokens == 1:
        return rows
    *networks, count, features = rows.values.shape
    shape = (*networks, count // tokens, tokens * features)
    if rows.exponent is None:
        return Scaled(rows.values.reshape(shape))
    powers = np.broadcast_to(rows.exponent, (*networks, count, 1)).reshape(*networks, -1, tokens, 1)
    aligned = Scaled(rows.values.reshape(*networks, -1, tokens, features), powers).aligned()
    return Scaled(aligned.values.reshape(shape), aligned.row_powers()[..., 0, :])


def mean_token_corr(rows: Scaled, tokens: int) -> Array:
    return token_corr(rows.values.reshape(len(rows.values), -1, tokens, rows.values.shape[-1]))


def entropies(graph: Graph, memories: list[Any]) -> dict[int, Array]:
    """For each attention's step, its entropy in each network."""
    found = {index: memories[index] for index, _ in graph.find(Attention)}
    return {index: entropy_share(each.weights, each.scores, each.seen).mean((-2, -1)) for index, each in found.items()}


class StepSheet:
    """Each statistic, (networks, steps), of the steps of one layer."""

    def __init__(self, graph: Graph, signals: list[Scaled], memories: list[Any], tokens: int) -> None:
        shape = (len(signals[0].values), len(graph.steps))
        self._values = {name: np.full(shape, np.nan) for name in SITE_COLUMNS}
        self._powers = {name: np.zeros(shape, np.int64) for name in SITE_COLUMNS}
        for index, signal in enumerate(signals[1:]):
            self._enter(index, size_statistics(signal))
            if tokens > 1:
                self._values["token_corr"][:, index] = mean_token_corr(signal, tokens)
        for index, entropy in entropies(graph, memories).items():
            self._values["attention_entropy"][:, index] = entropy

    def _enter(self, index: int, statistics: dict[str, tuple[Array, Array | None]]) -> None:
        for name, (values, power) in statistics.items():
            self._values[name][:, index] = values
            self._powers[name][:, index] = 0 if power is None else np.where(np.abs(values) > 0, power, 0)

    def add_gradients(self, gradients: list[Scaled]) -> None:
        for index, gradient in enumerate(gradients[1:]):
            self._enter(index, gradient_statistics(gradient))

    def blank(self, network: int, only_gradients: bool) -> None:
        for name in ("grad_var",) if only_gradients else SITE_COLUMNS:
            self._values[name][network] = np.nan

    def columns(self) -> dict[str, Scaled]:
        return {name: Scaled(values, self._powers[name]) for name, values in self._values.items()}
