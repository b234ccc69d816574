"""Whether a trial's rate carries over to the models that a builder makes for other values of one argument."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from actlab.analysis import scaling
from actlab.errors import ActlabError
from actlab.models.probing import examine_seeds, judged_result
from actlab.models.requests import ModelRequest
from actlab.pytorch.editing import named_parameters
from actlab.pytorch.fitting import Trainee
from actlab.pytorch.layer_changes import GENTLER, group_changes, layer_changes
from actlab.pytorch.optimisers import own_rate
from actlab.records.findings import FAULT, Finding
from actlab.records.tables import Row

_USUAL_RATE = 1e-3
_MOST_SEEDS = 10


class Variation(NamedTuple):
    rows: Sequence[Row] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()


def _with_argument(request: ModelRequest, argument: str, value: float) -> ModelRequest:
    return replace(request, arguments={**request.arguments, argument: value})


def _faults_at(request: ModelRequest, argument: str, value: float) -> list[Finding]:
    """Return a probe's faults, for a model whose added layers may have cost it its signal."""
    request = _with_argument(request, argument, value)
    found = judged_result(examine_seeds(request), request).findings
    faults = (each for each in found if each.severity == FAULT and each.has_command)
    return [replace(each, evidence=f"At {argument} {value:g}: {each.evidence}") for each in faults]


def vary(
    request: ModelRequest,
    argument: str,
    values: Sequence[float],
    first: Trainee,
    trainee_for: Callable[[ModelRequest], Trainee],
    rate: float | None,
) -> Variation:
    """`first` is the model for the first value, and `rate` the one to use there.

    A builder's own rate may depend on the value, and keeps doing so.
    """

    def built(value: float, seed: int = 0) -> Trainee:
        keys = replace(request.keys, seed=request.keys.seed + seed)
        return trainee_for(replace(_with_argument(request, argument, value), keys=keys))

    unmeasured = [first, built(values[1])]  # each is let go of once it has been measured
    adds_layers = len({frozenset(named_parameters(each.subject.model)) for each in unmeasured}) > 1
    base = own_rate(first.optimiser)
    gentle = (rate or base or _USUAL_RATE) / GENTLER

    def changes_of(trainee: Trainee) -> dict[str, float]:
        own = own_rate(trainee.optimiser)
        measure = group_changes if adds_layers else layer_changes
        return measure(trainee, gentle * own / base if own and base else gentle)

    seeds: list[scaling.Changes] = []
    while not seeds or (len(seeds) < _MOST_SEEDS and not scaling.is_settled(seeds)):
        seeds.append(
            {value: changes_of(unmeasured.pop(0) if unmeasured else built(value, len(seeds))) for value in values}
        )
    changes = scaling.pooled(seeds)
    if not all(changes.values()):
        raise ActlabError(f"over: no layer changed by a finite amount at every {argument}, so none can be compared")
    if changes[values[0]] == changes[values[-1]]:
        raise ActlabError(f"over: the model trains just the same for every {argument}. Does the builder use it?")
    powers = scaling.powers(changes)
    rows: list[Row] = [
        {"stack": request.name, "value": float(value), "site": name, "change": size, "power": powers[name]}
        for value, layers in changes.items()
        for name, size in layers.items()
    ]
    if adds_layers and rate and (faults := _faults_at(request, argument, values[-1])):
        return Variation(rows, faults)
    notes = scaling.whole_rate_notes(argument, values[0], seeds)
    return Variation(rows, scaling.scaling_findings(argument, seeds, adds_layers), notes)
