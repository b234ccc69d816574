"""Every check of a model's wiring."""

import itertools
from collections.abc import Iterable

from actlab.pytorch.dependence import Experiment
from actlab.pytorch.leaks import label_leaks
from actlab.pytorch.loss_fit import loss_mismatches
from actlab.pytorch.mixing import mixed_samples
from actlab.pytorch.passes import Pass
from actlab.pytorch.subjects import Subject
from actlab.records.wiring import Miswiring
from actlab.traces import wiring
from actlab.traces.trunk import row_finder


def _placed(run: Pass, flaws: Iterable[wiring.Flaw]) -> tuple[Miswiring, ...]:
    row = row_finder(run.main.rows)
    return tuple(Miswiring(cause, at.site, at.function, at.line, row(at), numbers) for cause, at, numbers in flaws)


def in_the_pass(run: Pass) -> tuple[Miswiring, ...]:
    """Return the faults that one pass shows."""
    names = (name for name, each in run.parameters.items() if each.requires_grad and "#" not in name)
    trainable = {node for name in names for node in run.uses.get(name, ())} if run.setup.gradients else set()
    of_gradients = (
        *wiring.flat_second_derivatives(run),
        *wiring.idle_terms(run, trainable),
        *wiring.samples_without_gradients(run, trainable),
    )
    of_layers = (*wiring.linear_network(run), *wiring.raw_inputs(run))
    return _placed(run, (*wiring.broadcasts(run), *loss_mismatches(run), *of_gradients, *of_layers))


def by_experiment(subject: Subject, run: Pass) -> tuple[Miswiring, ...]:
    """Return the faults that take further passes to show. They are the same under any weights."""
    experiment = Experiment(subject, run)
    flaws = itertools.chain(mixed_samples(experiment), label_leaks(experiment))
    return () if run.blowup else _placed(run, itertools.islice(flaws, 1))
