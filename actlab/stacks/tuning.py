"""The search behind `tune` and `:tuned`: simulate each candidate, and keep the first that holds up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actlab.analysis import margins
from actlab.analysis.advice import bearable_dropout
from actlab.analysis.search import Trial, best_trial
from actlab.analysis.verdict import judge
from actlab.config.builder import Builder, is_tuned
from actlab.config.entries import Entry
from actlab.config.keys import BATCH_NORM_BATCH, RunKeys, StackKeys
from actlab.errors import ActlabError
from actlab.network.stack import Stack
from actlab.records.findings import FAULT, Finding
from actlab.records.measurement import Measurement
from actlab.simulation.ensemble import simulate
from actlab.simulation.propagation import Request
from actlab.stacks.candidates import Candidate, Measure, candidates, orthogonal, rounded

_TRIAL_SEEDS = range(10**6, 10**6 + 4)  # none that the proof, or a user's run, is likely to use
STANDARD_INPUTS = {"input_mean": 0.0, "input_std": 1.0, "scaling": "standardize"}


@dataclass(frozen=True)
class Answer:
    entry: Entry
    healthy: bool
    explanation: list[str]
    stretch: float = 1.0
    change: str = ""  # as in a Candidate


def explain_failure(stack: Stack, findings: Sequence[Finding]) -> str:
    kinds = [each.kind for each in findings if each.severity == FAULT]
    cause = f"The best attempt still has {', '.join(kinds)}." if kinds else "The best attempt can't be judged."
    if not findings and not stack.block:
        cause = "The activation has no usable slope, or no value, over the inputs that it would meet."
    changes = ["a wider or shallower stack"]
    if (dropout := bearable_dropout(stack)) < stack.last.dropout:
        changes.insert(0, f"--dropout {dropout:g}")
    if stack.has_batch_norm:
        changes.append("a larger batch")
    if not stack.last.residual:
        changes.append(
            "a skip that carries h unchanged, as in h + linear(act(linear(h)))" if stack.block else "--residual 1"
        )
    return f"Found nothing that keeps this stack alive. {cause} Try {', or '.join(changes)}."


def _best(builder: Builder, entry: Entry, measure: Measure) -> Trial[Candidate] | None:
    stack, has_own_weights = builder.stack(entry), not is_tuned(builder.config.keys_of(entry))

    def attempt(candidate: Candidate) -> Trial[Candidate]:
        measurement = measure(candidate.entry)
        findings = judge(measurement).findings
        if stack.is_uniform:
            return Trial(candidate, findings, margins.worst_departure(measurement.median, margins.STACK))
        return Trial(candidate, findings, margins.worst_departure(measurement.median, margins.BLOCK) + len(findings))

    dropout = stack.last.dropout if stack.is_uniform else 0.0
    if stack.is_uniform:  # dropout's noise would blur the search, and the theory says how to make up for it
        entry = entry.with_keys(dropout=0.0)
    elif not has_own_weights:
        entry = entry.with_keys(init=StackKeys.init, gain=StackKeys.gain)
    best = best_trial(candidates(entry, builder.stack(entry), measure, has_own_weights), attempt)
    if not (best and dropout):
        return best
    found = best.proposal
    gain = rounded(builder.stack(found.entry).last.gain * math.sqrt(1 - dropout))
    change = f"{found.change or 'the same weights'}, with the gain lowered to make up for dropout"
    return attempt(Candidate(found.entry.with_keys(dropout=dropout, gain=gain), change, found.stretch))


@np.errstate(all="ignore")
def search(builder: Builder, entry: Entry, workers: int) -> Answer:
    """Return the smallest change under which the simulated stack is well inside what `healthy` allows."""
    stack, said = builder.stack(entry), []
    if stack.is_uniform and not stack.activation.elementwise:
        raise ActlabError("softmax mixes a layer's units, and only an elementwise activation can be tuned")
    if not stack.inputs.is_standard:
        entry = entry.with_keys(**STANDARD_INPUTS)
        stack = builder.stack(entry)
        said.append("Standardise the inputs first: the tuned stack assumes a mean of 0 and a variance of 1.")
    batch = max(builder.config.run.batch, BATCH_NORM_BATCH) if stack.has_batch_norm else RunKeys.batch
    if stack.tokens > 1:  # a larger batch than the user's might not fit
        batch = min(batch, max(builder.config.run.batch, 2))
    request = Request(batch if stack.inputs.rows is None else min(batch, len(stack.inputs.rows)), _TRIAL_SEEDS)

    def measure(trial: Entry) -> Measurement:
        return simulate([builder.stack(trial)], request, workers)[0]

    if (best := _best(builder, entry, measure)) is None:
        return Answer(orthogonal(entry, 1.0).entry, False, [explain_failure(stack, ())])
    found = best.proposal
    if best.faults:
        return Answer(found.entry, False, [explain_failure(stack, best.findings)])
    said.append(f"Use {found.change}." if found.change else "The weights need no change.")
    return Answer(found.entry, True, said, found.stretch, found.change)


def resolve(builder: Builder, entry: Entry, workers: int) -> tuple[Entry, list[str]]:
    """Return a `tuned` entry in plain numbers, with its own gain on top, and what to tell the user."""
    answer = search(builder, entry, workers)
    given, found = (builder.config.keys_of(each) for each in (entry, answer.entry))
    remarks = [
        f"tuning set {key} to {getattr(found, key)}, in place of {getattr(given, key)}."
        for key in ("bias_mean", "bias_std", "branch_scale", *STANDARD_INPUTS)
        if getattr(given, key) not in (getattr(StackKeys, key), getattr(found, key))
    ]
    if not answer.healthy:
        remarks += answer.explanation
    elif not builder.config.of_points:  # each point of a sweep has its own answer
        remarks.append(f"tuning chose {answer.change or 'the default weights'}.")
    if isinstance(given.gain, str) or isinstance(found.gain, str):
        return answer.entry.with_keys(gain=f"({given.gain}) * ({found.gain})"), remarks
    return answer.entry.with_keys(gain=given.gain * found.gain), remarks
