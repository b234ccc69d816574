"""`tune`: the search's answer, proved by a run before and after."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from actlab.analysis.expectations import unmet
from actlab.config.builder import is_tuned
from actlab.config.entries import Entry
from actlab.config.keys import BATCH_NORM_BATCH, StackKeys
from actlab.config.model import Config, file_name, load_config
from actlab.errors import ActlabError
from actlab.network.stack import Stack
from actlab.records.measurement import Progress
from actlab.results.kinds import TuningResult
from actlab.simulation.resources import Resources, worker_count
from actlab.stacks.preparation import build
from actlab.stacks.running import run_stacks
from actlab.stacks.tuning import STANDARD_INPUTS, explain_failure, search
from actlab.theory.critical import Critical, critical_point
from actlab.theory.tuning import learning_rates

_ARCHITECTURE = ("depth", "width", "norm", "residual", "dropout", "block", "branch_scale", "tokens")


def _critical_sentence(point: Critical | None, bias_std: float) -> str:
    plain = "the plain activation" + (f", with a bias_std of {bias_std:g}," if bias_std else "")
    if point is None:
        claim = f"no size of weights lets {plain} keep both the variance and the gradient steady"
    else:
        claim = f"weights of {point.gain:.5g} times lecun_normal let {plain} keep the gradient steady"
        claim += " (its critical point)" if point.stable else ", but it has no stable variance there"
        claim += ". At this width and depth, they may still fail"
    return f"In theory, at infinite width, {claim}."


def tuning_config(stacks: list[Any], keys: Mapping[str, Any]) -> Config:
    config = load_config({"activations": stacks}, keys)
    if len(config.entries) != 1 or config.sweep or config.train:
        raise ActlabError("tune takes one activation, and neither sweeps nor trains")
    if config.run.batch < 2 or not config.run.gradients:
        raise ActlabError("tune proves its answer with gradients and a batch of at least 2")
    name = keys.get("name") or f"tune-{file_name(config.entries[0].label)}"
    stack_keys = config.keys_of(config.entries[0])
    has_batch_norm = stack_keys.norm == "batch" or "batch_norm" in (stack_keys.block or "")
    batch = BATCH_NORM_BATCH if has_batch_norm and "batch" not in keys else config.run.batch
    return replace(config, run=replace(config.run, name=name, batch=batch))


def _as_entry(keys: StackKeys, entry: Entry, stack: Stack) -> dict[str, Any]:
    """The tuned stack, complete in itself, for a config's `activations:`."""
    wanted = [*entry.overrides, *_ARCHITECTURE, "init", "gain", "bias_std", "params"]
    values = {key: getattr(keys, key) for key in wanted}
    if not stack.is_uniform:
        values["bias_mean"] = keys.bias_mean
        values["input_features"] = None if stack.inputs.features == stack.widths[0] else stack.inputs.features
    always = ("init", "gain", "bias_std", *(key for key in STANDARD_INPUTS if key in entry.overrides))
    needed = {key: value for key, value in values.items() if value != getattr(StackKeys, key) or key in always}
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in needed.items()}
    return {"activation": entry.to_dict()["activation"], "label": entry.label, **plain}


@np.errstate(all="ignore")
def run_tuning(config: Config, resources: Resources) -> TuningResult:
    """The search, and then the stack before and after, on other seeds than the search used."""
    (given,) = config.entries
    label = given.label.removesuffix(":tuned")
    if is_tuned(config.keys_of(given)):
        given = given.with_keys(init=StackKeys.init)
    built = build(replace(config, entries=(replace(given, label=label),)))
    (before,), (given,) = built.stacks, built.config.entries
    answer = search(built.builder, replace(given, label=f"{label.partition(':')[0]}:tuned"), resources.workers)
    after = built.builder.stack(answer.entry)
    (as_given,) = built.given
    tuned = replace(as_given, keys=replace(as_given.keys, init="tuned", gain=StackKeys.gain))
    both = replace(config, entries=(given, answer.entry))
    ready = replace(built, config=both, stacks=[before, after], given=[as_given, tuned])
    results = run_stacks(ready, resources)

    healthy, explanation = answer.healthy and results[1].healthy is True, list(answer.explanation)
    if answer.healthy and not healthy:
        explanation = [explain_failure(after, results[1].findings)]
    point, rates = None, learning_rates(after.depth, answer.stretch)
    if before.is_uniform:
        point = critical_point(before.activation, before.last.bias_std)
        results[0] = replace(results[0], notes=(*results[0].notes, _critical_sentence(point, before.last.bias_std)))
    if healthy:
        explanation.append(
            f"Start from a learning rate of {rates['adam']:g} with Adam, or {rates['sgd']:g} with SGD and momentum."
        )
    tuning = {
        "stack": _as_entry(config.keys_of(answer.entry), answer.entry, after),
        "healthy": healthy,
        "critical": point and asdict(point),
        "learning_rate": rates["adam"],
        "sgd_learning_rate": rates["sgd"],
        "explanation": explanation,
    }
    stacks = tuple(results)
    failures = unmet(config.expect, stacks, {})
    return TuningResult(**ready.fields(), stacks=stacks, at_layers=both.shown_layers(), unmet=failures, tuning=tuning)


def tune(
    activation: Any, /, *, workers: int | None = None, progress: Progress | None = None, **keys: Any
) -> TuningResult:
    """Find settings that keep a stack alive: `tune("gelu", depth=100, width=256).tuning["stack"]`."""
    return run_tuning(tuning_config([activation], keys), Resources(worker_count(workers), progress))
