"""Every check of a model's wiring."""

import itertools
from collections.abc import Iterable

from actlab.pytorch.dependence import Experiment
from actlab.pytorch.exports import exported_terms
from actlab.pytorch.leaks import label_leaks
from actlab.pytorch.loss_fit import loss_mismatches
from actlab.pytorch.mixing import mixed_samples
from actlab.pytorch.passes import Pass
from actlab.pytorch.subjects import Subject
from actlab.records.wiring import Cause, Miswiring
from actlab.traces import wiring
from actlab.traces.trunk import row_finder


def _placed(run: Pass, flaws: Iterable[wiring.Flaw]) -> tuple[Miswiring, ...]:
    row = row_finder(run.main.rows)
    return tuple(Miswiring(cause, at.site, at.function, at.line, row(at), numbers) for cause, at, numbers in flaws)


def in_the_pass(run: Pass) -> tuple[Miswiring, ...]:
    """Return the faults that one pass shows."""
    trainable = {node for name in run.trained for node in run.uses.get(name, ())}
    of_gradients = (
        *wiring.flat_second_derivatives(run),
        *wiring.idle_terms(run, trainable),
        *wiring.samples_without_gradients(run, trainable),
    )
    of_layers = (*wiring.linear_network(run), *wiring.raw_inputs(run))
    return _placed(run, (*wiring.broadcasts(run), *loss_mismatches(run), *of_gradients, *of_layers))


def by_experiment(subject: Subject, run: Pass) -> tuple[Miswiring, ...]:
    """Return the faults that take further passes to show. They are the same under any weights."""
    if run.blowup:
        return ()
    experiment = Experiment(subject, run)
    flaws = list(mixed_samples(experiment))
    if all(each.cause is Cause.TIME_FIRST for each in flaws):  # else the mixing may be why a label leaks
        flaws += itertools.islice(label_leaks(experiment), 1)
    return _placed(run, (*flaws, *exported_terms(experiment)))
