"""`tune`: try the theory's proposals in a real simulation, and keep the first that holds up."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from actlab.analysis.diagnosis import strain
from actlab.config.building import Builder, is_tuned
from actlab.config.entries import Entry
from actlab.config.keys import StackKeys
from actlab.config.model import Config, file_name, load_config
from actlab.errors import ActlabError
from actlab.experiments.measuring import judge
from actlab.experiments.result import Result
from actlab.experiments.running import Means, Prepared, build, run_stacks
from actlab.network.activations import Activation
from actlab.network.formulas import substitute
from actlab.network.properties import survey_grid
from actlab.network.stack import Stack
from actlab.results import StackResult
from actlab.simulation.ensemble import simulate
from actlab.simulation.planning import Request
from actlab.theory.critical import Critical, critical_point
from actlab.theory.shaping import Rescaling
from actlab.theory.tuning import INIT, Proposal, learning_rates, needs_standard_inputs, proposals

_TRIAL_SEEDS = range(10**6, 10**6 + 4)  # none that the proof, or a user's run, is likely to use
_BATCH_NORM_BATCH = 64  # batch norm behaves differently in a batch smaller than training uses
_ARCHITECTURE = ("depth", "width", "norm", "residual", "dropout")
_STANDARD_INPUTS = {"input_mean": 0.0, "input_std": 1.0, "scaling": "standardize"}


@dataclass(frozen=True)
class Answer:
    entry: Entry
    healthy: bool
    explanation: list[str]


def _short(value: float) -> float:
    return float(f"{value:.7g}")


def _with(entry: Entry, **overrides: Any) -> Entry:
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


def _apply(entry: Entry, stack: Stack, proposal: Proposal) -> tuple[Entry, str]:
    """The entry under a proposal, and what changed, in words."""
    gain = _short(proposal.gain * proposal.stretch)
    entry = _with(entry, init=INIT, gain=gain, bias_mean=0.0, bias_std=proposal.bias_std)
    change = f"orthogonal weights with a gain of {gain:.5g}"
    if proposal.rescaling:
        b = proposal.rescaling.b / (proposal.stretch if stack.norm == "none" else 1)  # a norm undoes it by itself
        rescaled = _rescaled(stack.activation, replace(proposal.rescaling, b=b))
        return replace(
            entry, **rescaled
        ), f"{change}, and the activation rescaled to be as nonlinear as this depth allows"
    if proposal.leak:
        name = "prelu" if stack.activation.builtin and stack.activation.builtin.learned else "leaky_relu"
        leaky = replace(entry, activation=f"{name}(alpha={proposal.leak})", derivative=None)
        return leaky, f"{change}, and a leaky slope of {proposal.leak}"
    return entry, change + (f" and a bias_std of {proposal.bias_std:g}" if proposal.bias_std else "")


def _candidates(entry: Entry, keys: StackKeys, stack: Stack) -> Iterator[tuple[Entry, str]]:
    if not np.nan_to_num(stack.activation.slope(survey_grid())).any():
        return
    point = critical_point(stack.activation, stack.bias_std)
    plain = stack.norm == "none" and not stack.residual
    # Random matrices lose a share of their directions at each layer, and no gain cures that.
    shallow = sum(1 / width for width in stack.widths) <= 0.25 or stack.residual
    if shallow and not is_tuned(keys) and (not plain or (point and point.stable)):
        yield entry, ""
    for proposal in proposals(stack):
        if 1e-100 < proposal.gain < 1e100:
            yield _apply(entry, stack, proposal)


def _failure(stack: Stack, result: StackResult | None) -> str:
    cause = f"The best attempt still has {', '.join(each.kind for each in result.findings)}." if result else ""
    if result is None or any(each.kind == "undefined" for each in result.findings):
        cause = "The activation has no usable slope, or no value, over the inputs that it would meet."
    remedy = "Try a wider or shallower stack" + (", a larger batch" if stack.norm == "batch" else "")
    remedy += ", less dropout" if stack.dropout else ""
    return (
        f"Found nothing that keeps this stack alive. {cause} {remedy}{'' if stack.residual else ', or --residual 1'}."
    )


@np.errstate(all="ignore")
def search(builder: Builder, entry: Entry, workers: int) -> Answer:
    """The smallest change under which the simulated stack is well inside what `healthy` allows."""
    keys, stack, said = builder.config.keys_of(entry), builder.stack(entry), []
    if not stack.activation.elementwise:
        raise ActlabError("softmax mixes a layer's units, and only an elementwise activation can be tuned")
    if needs_standard_inputs(stack):
        entry = _with(entry, **_STANDARD_INPUTS)
        stack = builder.stack(entry)
        said.append("Standardise the inputs first: the tuned stack assumes a mean of 0 and a variance of 1.")
    batch = max(builder.config.run.batch, _BATCH_NORM_BATCH) if stack.norm == "batch" else 8
    request = Request(batch if stack.inputs.rows is None else min(batch, len(stack.inputs.rows)), _TRIAL_SEEDS)

    def trial(candidate: Entry) -> StackResult:
        tried = builder.stack(candidate)
        return judge(tried, simulate([tried], request, workers)[0], request, {})

    # Dropout's noise would pass for signal, so the search runs without it.
    quiet = _with(entry, dropout=0.0)
    least, entry, change, outcome = math.inf, _apply(quiet, stack, Proposal(1.0))[0], "", None
    for candidate, words in _candidates(quiet, keys, builder.stack(quiet)):
        result = trial(candidate)
        if (load := strain(result.layers) + (0 if result.healthy else 1e6)) < least:
            least, entry, change, outcome = load, candidate, words, result
        if load <= 1:
            break
    entry = _with(entry, dropout=keys.dropout)
    if keys.dropout and outcome:
        entry = _with(entry, gain=_short(builder.config.keys_of(entry).gain * math.sqrt(1 - keys.dropout)))
        change = f"{change or 'the same weights'}, with the gain lowered to make up for dropout"
        outcome = trial(entry)
    if not (outcome and outcome.healthy):
        return Answer(entry, False, [_failure(stack, outcome)])
    return Answer(entry, True, [*said, f"Use {change}." if change else "The weights need no change."])


def resolve(builder: Builder, entry: Entry, workers: int) -> tuple[Entry, list[str]]:
    """A `tuned` entry in plain numbers, with its own gain on top as for any initialiser; and what to tell the user."""
    answer = search(builder, entry, workers)
    given, found = (builder.config.keys_of(each) for each in (entry, answer.entry))
    remarks = [
        f"tuning set {key} to {getattr(found, key)}, in place of {getattr(given, key)}."
        for key in ("bias_mean", "bias_std", *_STANDARD_INPUTS)
        if getattr(given, key) not in (getattr(StackKeys, key), getattr(found, key))
    ]
    return _with(answer.entry, gain=given.gain * found.gain), remarks + ([] if answer.healthy else answer.explanation)


def _critical_sentence(point: Critical | None, bias_std: float) -> str:
    at = f"At bias_std {bias_std:g}, the plain activation"
    if point is None:
        return f"{at} has no critical point: no gain keeps both variance and gradients."
    if not point.stable:
        return f"{at} has no stable critical point: at a gain of {point.gain:.5g}, the variance runs away from it."
    return f"{at} is critical at a gain of {point.gain:.5g} on lecun_normal."


def tuning_config(stacks: list[Any], keys: Mapping[str, Any]) -> Config:
    config = load_config({"activations": stacks}, keys)
    if len(config.entries) != 1 or config.sweep or config.train:
        raise ActlabError("tune takes one activation, and neither sweeps nor trains")
    if config.run.batch < 2 or not config.run.gradients:
        raise ActlabError("tune proves its answer with gradients and a batch of at least 2")
    name = keys.get("name") or f"tune-{file_name(config.entries[0].label)}"
    realistic = config.keys_of(config.entries[0]).norm == "batch" and "batch" not in keys
    return replace(
        config, run=replace(config.run, name=name, batch=_BATCH_NORM_BATCH if realistic else config.run.batch)
    )


def _as_entry(keys: StackKeys, entry: Entry) -> dict[str, Any]:
    """The tuned stack, complete in itself, for a config's `activations:`."""
    wanted = [*entry.overrides, *_ARCHITECTURE, "init", "gain", "bias_std", "params"]
    values = {key: getattr(keys, key) for key in wanted}
    always = ("init", "gain", "bias_std", *(key for key in _STANDARD_INPUTS if key in entry.overrides))
    needed = {key: value for key, value in values.items() if value != getattr(StackKeys, key) or key in always}
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in needed.items()}
    return {"activation": entry.to_dict()["activation"], "label": entry.label, **plain}


@np.errstate(all="ignore")
def run_tuning(config: Config, means: Means) -> Result:
    """The search, and then the stack before and after, on other seeds than the search used."""
    (given,) = config.entries
    label = given.label.removesuffix(":tuned")
    if is_tuned(config.keys_of(given)):
        given = _with(given, init=StackKeys.init)
    built = build(replace(config, entries=(replace(given, label=label),)))
    (before,), (given,) = built.stacks, built.config.entries
    answer = search(
        built.builder, replace(given, label=f"{given.activation if ':' in label else label}:tuned"), means.workers
    )
    after = built.builder.stack(answer.entry)
    ready = Prepared(replace(config, entries=(given, answer.entry)), built.builder, [before, after], built.notes)
    results = run_stacks(ready, means)

    healthy, explanation = answer.healthy and results[1].healthy is True, list(answer.explanation)
    if answer.healthy and not healthy:
        explanation = [_failure(after, results[1])]
    stretch = (
        1.0 if after.activation.builtin or after.activation.source == before.activation.source else max(1.0, after.gain)
    )
    point, rates = critical_point(before.activation, before.bias_std), learning_rates(after.depth, stretch)
    explanation.insert(0, _critical_sentence(point, before.bias_std))
    if healthy:
        explanation.append(
            f"Start from a learning rate of {rates['adam']:g} with Adam, or {rates['sgd']:g} with SGD and momentum."
        )
    tuning = {
        "stack": _as_entry(config.keys_of(answer.entry), answer.entry),
        "healthy": healthy,
        "critical": point and asdict(point),
        "learning_rate": rates["adam"],
        "sgd_learning_rate": rates["sgd"],
        "explanation": explanation,
    }
    return ready.result(results, tuning=tuning)
