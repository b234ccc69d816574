"""The one path from a measurement to its verdict."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from actlab.analysis.rules import RULES
from actlab.analysis.rules.rule import Rule, Symptom
from actlab.analysis.rules.seeds import FAILING_SEEDS, seed_faults
from actlab.records.findings import FAULT, Finding, Verdict
from actlab.records.measurement import Measurement
from actlab.records.models import facts_of

# From a rule, and all that was seen, to the step that gives better initial values; None if there is no such step.
Cure = Callable[[Rule, Mapping[Rule, Symptom]], str | None]

SAFE_DEPTH = 0.25  # the depth/width up to which random weights keep the rank


def _has_fault(seen: Mapping[Rule, Symptom]) -> bool:
    return any(symptom.severity == FAULT for symptom in seen.values())


def _worst_symptoms(measurement: Measurement) -> dict[Rule, Symptom]:
    seen: dict[Rule, Symptom] = {}
    for rule in RULES:
        if any(other in seen and seen[other].severity == FAULT for other in rule.moot_after):
            continue
        if symptoms := [symptom for test, judged in rule.tests(measurement) for symptom in test(judged)]:
            worst = max(symptoms, key=lambda symptom: symptom.severity == FAULT)
            seen[rule] = worst if rule.remedy else replace(worst, advice=worst.advice or rule.advice)
    return seen


def _is_complete(measurement: Measurement) -> bool:
    """Whether every fault could have shown. Two inputs always lie on a line, so they can't show a loss of rank."""
    layout = measurement.layout
    least_batch = 2 if np.sum(1 / layout.units[:-1]) <= SAFE_DEPTH or layout.has_skips else 3
    facts = facts_of(measurement)
    has_gradients = facts[0].is_whole if facts else not measurement.median.columns["grad_var"].is_empty().all()
    return layout.batch >= least_batch and has_gradients


@np.errstate(all="ignore")
def judge(measurement: Measurement, cure: Cure = lambda rule, seen: None) -> Verdict:
    seen, seeds = _worst_symptoms(measurement), seed_faults(measurement, RULES)
    if not _has_fault(seen) and (symptom := seeds.symptom()):
        seen[FAILING_SEEDS] = symptom
    findings = []
    for rule, symptom in seen.items():
        site = symptom.site or measurement.layout.site(symptom.layer)
        step = symptom.advice or cure(rule, seen) or rule.advice
        line = symptom.line or next((facts.lines.get(site) for facts in facts_of(measurement)), None)
        evidence = f"{symptom.evidence} The call is at {line}." if line else symptom.evidence
        findings.append(Finding(rule.kind, symptom.layer, site, symptom.severity, evidence, step))
    findings.sort(key=lambda finding: finding.severity != FAULT)
    healthy = False if _has_fault(seen) else _is_complete(measurement) or None
    return Verdict(healthy, tuple(findings), seeds.by_layer(measurement.seeds.depth), seeds.counts())
