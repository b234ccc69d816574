"""The search behind `tune` and `:tuned`: simulate the theory's proposals, and keep the first that holds up."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actlab.analysis.advice import bearable_dropout
from actlab.analysis.search import Trial, best_trial
from actlab.analysis.strain import block_strain, strain
from actlab.analysis.verdict import SAFE_DEPTH, judge
from actlab.config.builder import Builder, is_tuned
from actlab.config.entries import Entry
from actlab.config.keys import BATCH_NORM_BATCH, RunKeys, StackKeys
from actlab.errors import ActlabError
from actlab.network.activations import Activation
from actlab.network.formulas import substitute
from actlab.network.properties import has_slope
from actlab.network.stack import Stack
from actlab.records.findings import FAULT, Finding
from actlab.records.measurement import Measurement
from actlab.simulation.ensemble import simulate
from actlab.simulation.tasks import Request
from actlab.stacks import block_tuning
from actlab.theory.critical import critical_point
from actlab.theory.shaping import Rescaling
from actlab.theory.tuning import INIT, Proposal, proposals

Measure = Callable[[Entry], Measurement]

_TRIAL_SEEDS = range(10**6, 10**6 + 4)  # none that the proof, or a user's run, is likely to use
STANDARD_INPUTS = {"input_mean": 0.0, "input_std": 1.0, "scaling": "standardize"}


@dataclass(frozen=True)
class Answer:
    entry: Entry
    healthy: bool
    explanation: list[str]
    stretch: float = 1.0


@dataclass(frozen=True)
class _Candidate:
    entry: Entry
    change: str = ""  # in words
    stretch: float = 1.0


def _short(value: float) -> float:
    return float(f"{value:.7g}")


def with_keys(entry: Entry, **overrides: Any) -> Entry:
    return replace(entry, overrides={**entry.overrides, **overrides})


def _rescaled(activation: Activation, rescaling: Rescaling) -> dict[str, Any]:
    """An entry's fields for a * f(b * x + c) + d."""
    a, b, c, d = (_short(value) for value in (rescaling.a, rescaling.b, rescaling.c, rescaling.d))
    if activation.source is None:

        def rescaled(x: Any) -> Any:
            return a * activation.value(b * x + c) + d

        return {"activation": rescaled, "derivative": lambda x: a * b * activation.slope(b * x + c)}
    inner, outer = (f" {'-' if value < 0 else '+'} {abs(value)}" if value else "" for value in (c, d))
    body = substitute(activation.source, f"{b} * x{inner}")
    return {"activation": f"{a} * {body if activation.builtin else f'({body})'}{outer}"}


def _apply(entry: Entry, stack: Stack, proposal: Proposal) -> _Candidate:
    gain = _short(proposal.gain * proposal.stretch)
    entry = with_keys(entry, init=INIT, gain=gain, bias_mean=0.0, bias_std=proposal.bias_std)
    change = f"orthogonal weights with a gain of {gain:.5g}"
    if proposal.rescaling:
        b = proposal.rescaling.b / (proposal.stretch if stack.last.norm == "none" else 1)  # a norm undoes it by itself
        entry = replace(entry, **_rescaled(stack.activation, replace(proposal.rescaling, b=b)))
        change += ", and the activation rescaled to be as nonlinear as this depth allows"
    elif proposal.leak:
        name = "prelu" if stack.activation.builtin and stack.activation.builtin.learned else "leaky_relu"
        entry = replace(entry, activation=f"{name}(alpha={proposal.leak})", derivative=None)
        change += f", and a leaky slope of {proposal.leak}"
    elif proposal.bias_std:
        change += f" and a bias_std of {proposal.bias_std:g}"
    return _Candidate(entry, change, proposal.stretch)


def _candidates(entry: Entry, keys: StackKeys, stack: Stack) -> Iterator[_Candidate]:
    if not has_slope(stack.activation):
        return
    point = critical_point(stack.activation, stack.last.bias_std)
    plain = stack.last.norm == "none" and not stack.last.residual
    # Random matrices lose a share of their directions at each layer, and no gain cures that.
    shallow = sum(1 / width for width in stack.widths) <= SAFE_DEPTH or stack.last.residual
    if shallow and not is_tuned(keys) and (not plain or (point and point.stable)):
        yield _Candidate(entry)
    for proposal in proposals(stack):
        if 1e-100 < proposal.gain < 1e100:
            yield _apply(entry, stack, proposal)


def explain_failure(stack: Stack, findings: Sequence[Finding]) -> str:
    kinds = [each.kind for each in findings if each.severity == FAULT]
    cause = f"The best attempt still has {', '.join(kinds)}."
    if not kinds and not stack.is_classic:
        cause = "The best attempt can't be judged."
    elif not kinds or "undefined" in kinds:
        cause = "The activation has no usable slope, or no value, over the inputs that it would meet."
    remedies = ["a wider or shallower stack"]
    if not stack.is_classic:
        remedies.append("a skip that carries h unchanged, as in h + linear(act(linear(h)))")
        return f"Found no gain or branch scale that keeps this stack alive. {cause} Try {', or '.join(remedies)}."
    if (dropout := bearable_dropout(stack)) < stack.last.dropout:
        remedies.insert(0, f"--dropout {dropout:g}")
    if stack.last.norm == "batch":
        remedies.append("a larger batch")
    if not stack.last.residual:
        remedies.append("--residual 1")
    return f"Found nothing that keeps this stack alive. {cause} Try {', or '.join(remedies)}."


def _with_dropout(candidate: _Candidate, gain: float, dropout: float) -> _Candidate:
    entry = with_keys(candidate.entry, dropout=dropout, gain=_short(gain * math.sqrt(1 - dropout)))
    change = f"{candidate.change or 'the same weights'}, with the gain lowered to make up for dropout"
    return replace(candidate, entry=entry, change=change)


def _search_classic(builder: Builder, entry: Entry, measure: Measure) -> Trial[_Candidate] | None:
    def attempt(candidate: _Candidate) -> Trial[_Candidate]:
        measurement = measure(candidate.entry)
        return Trial(candidate, judge(measurement).findings, strain(measurement))

    # Dropout's noise would blur the strain, so the search runs without it.
    quiet, dropout = with_keys(entry, dropout=0.0), builder.stack(entry).last.dropout
    best = best_trial(_candidates(quiet, builder.config.keys_of(entry), builder.stack(quiet)), attempt)
    if best and dropout:
        return attempt(_with_dropout(best.proposal, builder.stack(best.proposal.entry).last.gain, dropout))
    return best


def _block_candidates(entry: Entry, stack: Stack, measure: Measure) -> Iterator[_Candidate]:
    for change in block_tuning.changes(stack, lambda keys: measure(with_keys(entry, **keys))):
        yield _Candidate(with_keys(entry, **change.keys), change.words)
    if not stack.has_skips and stack.activation.elementwise and has_slope(stack.activation):
        # The theory is of one activation for each layer, so for a block these are only guesses to simulate.
        yield from (_apply(entry, stack, each) for each in proposals(stack) if 1e-100 < each.gain < 1e100)


def _search_block(builder: Builder, entry: Entry, measure: Measure) -> Trial[_Candidate] | None:
    def attempt(candidate: _Candidate) -> Trial[_Candidate]:
        measurement = measure(candidate.entry)
        findings = judge(measurement).findings
        return Trial(candidate, findings, block_strain(measurement) + len(findings))

    if is_tuned(builder.config.keys_of(entry)):
        entry = with_keys(entry, init=StackKeys.init, gain=StackKeys.gain)
    return best_trial(_block_candidates(entry, builder.stack(entry), measure), attempt)


@np.errstate(all="ignore")
def search(builder: Builder, entry: Entry, workers: int) -> Answer:
    """The smallest change under which the simulated stack is well inside what `healthy` allows."""
    stack, said = builder.stack(entry), []
    if stack.is_classic and not stack.activation.elementwise:
        raise ActlabError("softmax mixes a layer's units, and only an elementwise activation can be tuned")
    if not stack.inputs.is_standard:
        entry = with_keys(entry, **STANDARD_INPUTS)
        stack = builder.stack(entry)
        said.append("Standardise the inputs first: the tuned stack assumes a mean of 0 and a variance of 1.")
    batch = max(builder.config.run.batch, BATCH_NORM_BATCH) if stack.has_batch_norm else RunKeys.batch
    if stack.tokens > 1:  # a larger batch than the user's might not fit
        batch = min(batch, max(builder.config.run.batch, 2))
    request = Request(batch if stack.inputs.rows is None else min(batch, len(stack.inputs.rows)), _TRIAL_SEEDS)

    def measure(trial: Entry) -> Measurement:
        return simulate([builder.stack(trial)], request, workers)[0]

    best = (_search_classic if stack.is_classic else _search_block)(builder, entry, measure)
    if best is None:
        return Answer(_apply(entry, stack, Proposal(1.0)).entry, False, [explain_failure(stack, ())])
    found = best.proposal
    if best.faults:
        return Answer(found.entry, False, [explain_failure(stack, best.findings)])
    said.append(f"Use {found.change}." if found.change else "The weights need no change.")
    return Answer(found.entry, True, said, found.stretch)


def _times(given: float | str, found: float | str) -> float | str:
    if isinstance(given, str) or isinstance(found, str):
        return f"({given}) * ({found})"
    return given * found


def resolve(builder: Builder, entry: Entry, workers: int) -> tuple[Entry, list[str]]:
    """A `tuned` entry in plain numbers, with its own gain on top as for any initialiser; and what to tell the user."""
    answer = search(builder, entry, workers)
    given, found = (builder.config.keys_of(each) for each in (entry, answer.entry))
    remarks = [
        f"tuning set {key} to {getattr(found, key)}, in place of {getattr(given, key)}."
        for key in ("bias_mean", "bias_std", "branch_scale", *STANDARD_INPUTS)
        if getattr(given, key) not in (getattr(StackKeys, key), getattr(found, key))
    ]
    return with_keys(answer.entry, gain=_times(given.gain, found.gain)), remarks + (
        [] if answer.healthy else answer.explanation
    )
