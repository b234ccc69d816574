"""What a check sees of a model: every site's numbers, every parameter's size, and its findings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from actlab.analysis import regression, site_regression
from actlab.analysis.site_regression import hold_sites, other_draws, over_seeds
from actlab.models.probing import examine_seeds, judged_result
from actlab.models.requests import ModelRequest
from actlab.models.trying import try_model
from actlab.pytorch import fingerprints
from actlab.pytorch.examination import Examination
from actlab.pytorch.learning import what_has_learned
from actlab.pytorch.passes import Setup, run_pass
from actlab.pytorch.redraws import resampled
from actlab.records.baselines import PARAMETERS, SITES, Baseline, ConfigCheck, Observation, Snapshot, StackBaseline
from actlab.records.findings import FAULT, Finding
from actlab.results.provenance import versions

_REDRAWS = 24
_FLOOR = 1e-4  # float32's own rounding, and that of other processors' random numbers, stay well under this


def _over_seeds(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Return the numbers of every seed, with the draws of the first."""
    tables = {label: over_seeds([each.tables[label] for each in snapshots]) for label in (PARAMETERS, SITES)}
    return replace(snapshots[0], tables=tables)


def _hold(examinations: Sequence[Examination], now: Snapshot) -> dict[str, StackBaseline]:
    """Find how reproducible each number is, by running again with rounding errors added to the parameters."""

    def nudged(examination: Examination, nudge: int) -> Snapshot:
        values = fingerprints.nudged_values(examination.subject.model, nudge)
        return fingerprints.snapshot(run_pass(examination.subject, replace(examination.shown.run.setup, values=values)))

    runs = [_over_seeds([nudged(each, nudge) for each in examinations]) for nudge in range(regression.NUDGES)]
    return {
        PARAMETERS: hold_sites(now.tables[PARAMETERS], [now.tables[PARAMETERS]], _FLOOR),
        SITES: hold_sites(now.tables[SITES], [each.tables[SITES] for each in runs], _FLOOR),
    }


def _redrawn(request: ModelRequest, examination: Examination, differing: frozenset[str]) -> Iterator[Snapshot]:
    """Yield the model under other draws. With no function to make them, what differs is drawn from its own values."""
    run = examination.shown.run
    setup = Setup(run.setup.gradients, dtype=run.setup.dtype, as_written=run.setup.as_written)
    made = None if request.has_builder else examination.subject
    if made:
        differing -= what_has_learned(run).kept
    for seed in range(request.keys.seed + 1, request.keys.seed + 1 + _REDRAWS):
        subject, values = resampled(made, differing, seed) if made else (request.rebuilt(seed), {})
        assert subject
        yield fingerprints.snapshot(run_pass(subject, replace(setup, values=values)))


def _population(request: ModelRequest, examination: Examination, old: Baseline, now: Snapshot) -> list[Snapshot]:
    """Return the model under many draws, if the baseline holds other draws of this same model, and else nothing."""
    if not (differing := other_draws(old.draws, now.draws)):
        return []
    population = []
    with request.blame():
        for snapshot in _redrawn(request, examination, differing):
            population.append(snapshot)
            if len(population) == 1 and not other_draws(now.draws, snapshot.draws):  # nothing in it is drawn
                return []
    return population if site_regression.is_one_of(old, now, population) else []


def observe_model(
    request: ModelRequest, accepted: frozenset[str], update: bool, learns: bool, old: Baseline | None
) -> Observation:
    """`accepted` are the kinds of fault to let pass, beside those in the old baseline."""
    examinations = examine_seeds(request)
    result = judged_result(examinations, request)
    now = _over_seeds([fingerprints.snapshot(each.shown.run) for each in examinations])
    findings = tuple((each.kind, each.site, each.severity) for each in result.findings)
    accepted |= {kind for kind, _, severity in (old.findings if old else ()) if severity == FAULT}
    faults = tuple(each for each in result.findings if each.severity == FAULT and each.kind not in accepted)
    answer = try_model(request, None, {}, None).learns if learns else True
    if answer is False:
        evidence = "No rate fits its batch far better than a constant output does."
        faults += (Finding("not_learning", 0, "the model", FAULT, evidence, request.command("trial")),)
    in_brief = tuple(f"{kind} ({severity})" for kind, _, severity in findings)
    if answer is None:
        in_brief += ("learning not shown",)
    outcome = ConfigCheck(result.name, findings=in_brief, faults=faults)

    def compare(old: Baseline) -> ConfigCheck:
        population = [] if update else _population(request, examinations[0], old, now)
        others = [each for each in result.findings if each not in faults]
        new = site_regression.finding_changes(old.findings, others, at_any_site=bool(population))
        changes = (*new, *site_regression.site_changes(old, now, population))
        return replace(outcome, changes=changes, redraws=len(population))

    heading = Baseline(result.config, versions(), {}, findings, draws=now.draws, structure=now.structure)
    return Observation(outcome, heading, partial(request.blame()(_hold), examinations, now), compare)
