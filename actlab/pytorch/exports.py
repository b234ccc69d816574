"""Whether a term of the loss left PyTorch as a plain number: that number is changed, and the change is followed."""

import math
from collections.abc import Iterator
from dataclasses import replace

from actlab.pytorch.dependence import Experiment
from actlab.pytorch.passes import Pass, run_pass
from actlab.records.wiring import Cause
from actlab.traces import functions
from actlab.traces.functions import Role
from actlab.traces.graph import Export, Node, ancestors, descendants, in_order
from actlab.traces.wiring import Flaw, steps_that_add_up, terms_of

_ROUNDING = 1e-6  # of a gradient's size, for sums that are taken in another order
_MOST_TRIES = 16  # groups of numbers: enough to find one among a hundred by halving


def _adds_a_constant(step: Node) -> bool:
    """Return whether a step may add something that takes no gradient back towards the inputs."""
    is_lone = sum(each.has_gradient_path for each in step.parents + step.controls) == 1
    return step.role is Role.CONCATENATION or (step.function in functions.SUMS and is_lone)


def _could_train(run: Pass, loss: Node) -> list[int]:
    """Return the places of the exports that depend on trainable parameters, and aren't in the loss in another way."""
    dependent = descendants(node for name in run.trained for node in run.uses.get(name, ()))
    terms = terms_of(loss)

    def could_train(export: Export) -> bool:
        if isinstance(export.origin, Node):
            return export.origin in dependent and terms.isdisjoint(terms_of(export.origin))
        return not run.trained.isdisjoint(export.origin.origins)

    return [place for place, export in enumerate(run.exports) if could_train(export)]


def _is_a_baseline(export: Export, step: Node) -> bool:
    """Return whether a number is subtracted as it is. One with a weight of its own is a bonus, as entropy is."""
    if export.value is None or not step.numbers:
        return step.function in functions.DIFFERENCES
    return (export.value if step.function in functions.DIFFERENCES else -export.value) in step.numbers


def _keeps_the_gradients(experiment: Experiment, place: int) -> bool:
    """Return whether the parameters get the same gradients when an export hands out another number."""
    before = experiment.run.gradients
    after = run_pass(experiment.subject, replace(experiment.run.setup, altered=frozenset([place]))).gradients
    return bool(before) and all(
        name in after and math.dist(after[name], each) <= _ROUNDING * each.rms for name, each in before.items()
    )


def _where_it_is_added(experiment: Experiment, loss: Node, place: int) -> Node | None:
    """Return the step that adds a number to the loss, unless it changes a gradient, as a weight or a target does."""
    with_gradients = {node for node in ancestors([loss], with_controls=True) if node.has_gradient_path}
    changed = experiment.changes_with_other_numbers([place], with_gradients)
    if not (changed and changed <= steps_that_add_up(loss)):
        return None
    firsts = [node for node in in_order(changed) if changed.isdisjoint(node.parents)]
    if not all(map(_adds_a_constant, firsts)):
        return None
    may_weight_a_penalty = any(experiment.run.trained.intersection(node.parameters()) for node in firsts)
    return None if may_weight_a_penalty and not _keeps_the_gradients(experiment, place) else firsts[0]


def exported_terms(experiment: Experiment) -> Iterator[Flaw]:
    """Yield the call, such as `item()`, that makes a constant of a term. Without such calls, no pass is needed."""
    run, loss = experiment.run, experiment.run.loss
    if not (run.exports and loss and any(map(_adds_a_constant, steps_that_add_up(loss)))):
        return
    groups = [places] if (places := _could_train(run, loss)) else []
    for _ in range(_MOST_TRIES):
        if not groups:
            return
        places = groups.pop()
        if experiment.changes_with_other_numbers(places, {loss}) == set():
            continue
        if half := len(places) // 2:
            groups += [places[:half], places[half:]]
            continue
        export, step = run.exports[places[0]], _where_it_is_added(experiment, loss, places[0])
        if step and not _is_a_baseline(export, step):
            call = replace(step, function=export.function, scope=export.scope, line=export.line)
            yield Flaw(Cause.EXPORTED_TERM, call)
            return
