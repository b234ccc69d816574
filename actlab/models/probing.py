"""From a user's model to its judged result."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from actlab.analysis.rules.models import some_of
from actlab.analysis.rules.rule import Rule, Symptom
from actlab.analysis.verdict import Cure, judge
from actlab.config.keys import RunKeys
from actlab.config.model import default_layers
from actlab.errors import ActlabError
from actlab.models.arguments import as_recorded
from actlab.models.requests import ModelRequest
from actlab.pytorch.examination import Examination, examine
from actlab.pytorch.learning import what_has_learned
from actlab.pytorch.passes import Pass, Setup
from actlab.pytorch.profiles import histograms
from actlab.pytorch.subjects import watched_modules
from actlab.records.findings import FAULT, Finding, Verdict
from actlab.records.measurement import Measurement, Profile, end_to_end, side_by_side
from actlab.records.models import Learning, ModelMeasurement
from actlab.records.repairs import Remedy
from actlab.records.stacks import MODEL_ENGINE, StackResult
from actlab.records.wiring import Cause
from actlab.repair.remedies import is_local
from actlab.results.assessment import describe_widths, tabulate
from actlab.results.kinds import ProbeResult
from actlab.results.provenance import versions

_HARMLESS = (Remedy.MEND, Remedy.WAKE_ZEROS)  # these lose nothing that has been learned


def _over_seeds(profiles: Sequence[Profile]) -> Profile:
    if len({each.depth for each in profiles}) > 1:
        raise ActlabError("seeds: the model runs other layers for other seeds, so probe one seed at a time")
    return side_by_side(profiles)


def verdict_on(examinations: Sequence[Examination], seeds: range, cure: Cure) -> Verdict:
    """Each trunk is judged alone. Findings are placed on the rows of the table, and each kind is reported once."""
    first, depth = examinations[0], len(examinations[0].table[0])
    findings: dict[str, Finding] = {}
    verdicts, failing = [], np.zeros((len(seeds), depth), bool)
    for trunk in range(len(first.profiles)):
        facts = () if trunk else tuple(each.facts for each in examinations)
        profile = _over_seeds([each.profiles[trunk] for each in examinations])
        verdicts.append(verdict := judge(ModelMeasurement(MODEL_ENGINE, seeds, profile, facts=facts), cure))
        layers = np.array(first.table_layers(trunk))
        for finding in verdict.findings:
            if finding.kind not in findings or (finding.severity == FAULT != findings[finding.kind].severity):
                findings[finding.kind] = replace(finding, layer=int(layers[finding.layer]))
        onsets = layers[verdict.failing.argmax(axis=1)]
        failing |= verdict.failing[:, -1:] & (onsets[:, None] <= np.arange(depth))
    healthy = False if any(each.healthy is False for each in verdicts) else verdicts[0].healthy
    in_order = tuple(sorted(findings.values(), key=lambda each: each.severity != FAULT))
    return Verdict(healthy, in_order, failing, next((each.seed_faults for each in verdicts if each.seed_faults), {}))


def _shown_layers(keys: RunKeys, depth: int) -> tuple[int, ...]:
    if any(not -depth <= layer < depth for layer in keys.at_layers or ()):
        raise ActlabError(f"at_layers: the model has layers 0 to {depth - 1}")
    return tuple(sorted({layer % depth for layer in keys.at_layers})) if keys.at_layers else default_layers({depth})


def _describe(examination: Examination) -> dict[str, Any]:
    run, rows = examination.shown.run, examination.table[0]
    widths = [row.node.axes.features or row.node.shape[-1] for row in rows if row.node.shape]
    return {
        "depth": len(rows),
        "width": describe_widths(widths or [1]),
        "parameters": sum(int(np.prod(each.shape)) for each in examination.facts.parameters),
        "branches": sum(len(trunk.joins) for trunk in run.trunks),
        "head": run.main.head and run.main.head.site,
        "format": run.main.rows[-1].format,
        "loss": "random weights on the output" if run.targets is None else "its loss",
        "unseen": len(run.unseen),
        "histogram_seeds": 1,
    }


def examine_seeds(request: ModelRequest, watch: Any = None) -> list[Examination]:
    found = []
    with request.blame():
        for subject in request.subjects():
            watched = frozenset() if watch is None else watched_modules(subject.model, watch)
            found.append(examine(subject, Setup(request.keys.gradients, watched)))
    return found


def _why_kept(learning: Learning, request: ModelRequest, rule: Rule) -> str | None:
    """Return the advice for a finding in weights that `fix` keeps, or None if it keeps none."""
    if learning.named - learning.learned:
        return f"No weights that `keep` leaves free can cure this. {rule.advice}"
    if not (learning.learned or learning.doubt):
        return None
    why = f"may have learned, since {learning.doubt}" if learning.doubt else "have learned, or feed some that have"
    return (
        f"The weights here {why}, so `fix` keeps them. {rule.advice} "
        f"To let `fix` replace them: {request.command('fix', reset='*')}"
    )


def _next_step(examination: Examination, request: ModelRequest, rule: Rule, seen: Mapping[Rule, Symptom]) -> str | None:
    """Return `fix` wherever it has something to edit."""
    names, learning = seen[rule].parameters, examination.learning
    # A symptom along the trunk shares the advice of a cause that only the user can change.
    causes = (each.advice for other, each in seen.items() if each.severity == FAULT or other.explains_others)
    if not is_local(rule.remedy, examination.facts) and (advice := next(filter(None, causes), None)):
        return advice
    is_kept = rule.remedy not in _HARMLESS and bool(names) and learning.kept.issuperset(names)
    return request.command("fix") if examination.may_edit(names) and not is_kept else _why_kept(learning, request, rule)


def _notes(examination: Examination) -> Iterator[str]:
    yield from examination.notes
    for steps, samples in (each.numbers for each in examination.experiments if each.cause is Cause.TIME_FIRST):
        yield (
            f"The model takes its input's first axis for time, so the batch was read as {steps} steps of {samples} "
            "samples. If that axis holds the samples, the model mixes them: set batch_first=True, and pool with dim=1."
        )
    if unseen := (run := examination.judged.run).unseen:
        where = run.blind_spot or "in code that calls none of PyTorch's Python functions"
        yield f"Some layers ran {where}, and weren't seen: {some_of(unseen, 'parameter')}. Probe that part by itself."
    if learned := examination.learning.learned:
        if fresh := [each.name for each in examination.facts.parameters if each.name not in learned]:
            names = some_of(fresh, "parameter")
            yield f"Some weights have learned, so the rules for a model's start judge only {names}."
        else:
            yield "Its weights have learned, so the rules for a model's start don't judge them."


def _fingerprint(stack: StackResult, examination: Examination) -> str:
    """Code can't be compared, so two probes are the same if their numbers and findings are."""
    content = [column.numbers() for column in stack.seeds.values()], stack.sites, stack.findings, examination.facts
    histograms = [(each.layer, each.counts.tolist()) for each in stack.histograms]
    return hashlib.sha256(repr((stack.label, content, histograms)).encode()).hexdigest()[:16]


def judged_result(
    examinations: Sequence[Examination],
    request: ModelRequest,
    inquire: Callable[[Pass, ProbeResult], Learning] | None = None,
) -> ProbeResult:
    """Return the result, allowing for what the model has learned. That is asked only where it has findings."""
    result = probe_result(examinations, request)
    if not result.findings:
        return result
    run = examinations[0].judged.run
    if (learning := inquire(run, result) if inquire else what_has_learned(run)) == Learning():
        return result
    for examination in examinations:
        examination.allow_for(learning)
    return probe_result(examinations, request)


def probe_result(examinations: Sequence[Examination], request: ModelRequest) -> ProbeResult:
    keys = request.keys
    first, seeds, label = examinations[0], keys.seed_numbers, request.name
    rows = first.table[0]
    shown = _shown_layers(keys, len(rows))
    profile = _over_seeds([end_to_end(each.table[1]) for each in examinations])
    table = Measurement(MODEL_ENGINE, seeds, profile, tuple(histograms(first.shown.run, rows, shown, keys.bins)))
    verdict = verdict_on(examinations, seeds, partial(_next_step, first, request))
    stack = replace(tabulate(label, table, verdict), description=_describe(first), notes=tuple(_notes(first)))
    config = {"name": label, "probe": request.source, "batch": table.layout.batch, "gradients": keys.gradients}
    config |= {"args": as_recorded(request.arguments)} if request.arguments else {}
    return ProbeResult(
        name=label,
        config=config | {"seed": keys.seed, "seeds": keys.seeds},
        seed_numbers=seeds,
        versions=versions(),
        fingerprint=_fingerprint(stack, first),
        stacks=(stack,),
        private_paths=request.private_paths(),
        at_layers=shown,
        proof=None if first.shown.run.loss_value is None else request.command("trial"),
        parameters=[parameter.row() for parameter in first.facts.parameters],
    )
