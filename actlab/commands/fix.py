"""`fix`: initial values under which a user's own model trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from actlab.analysis.rules import BY_KIND
from actlab.models.requests import ModelRequest, model_request
from actlab.results.kinds import ProbeResult, Repair

_BEYOND_VALUES = "No initial values that were tried cure this. "


def _with_words(after: ProbeResult, objection: str | None) -> ProbeResult:
    """What `fix` left is for the user to change, so it no longer points to `fix`."""
    (stack,) = after.stacks
    findings = (
        replace(each, next=objection or _BEYOND_VALUES + BY_KIND[each.kind].advice) if each.has_command else each
        for each in stack.findings
    )
    return replace(after, stacks=(replace(stack, findings=tuple(findings)),))


def run_fix(request: ModelRequest, keep: Any = None, reset: Any = None) -> Repair:
    from actlab.models.repairing import RepairSearch
    from actlab.pytorch.subjects import parameter_shapes, parameters_matching

    with request.blame():
        subject = next(request.subjects(may_copy=False))
        kept = parameters_matching(subject.model, keep, "keep")
        freed = parameters_matching(subject.model, reset, "reset")
        search = RepairSearch(subject, request, kept, freed)
        best = search.best()
    before, after = search.before.result, _with_words(best.result, search.objection)
    return Repair(
        name=f"fix-{before.name}",
        config=before.config,
        seed_numbers=before.seed_numbers,
        versions=before.versions,
        fingerprint=f"{before.fingerprint}-{after.fingerprint}",
        stacks=(replace(before.stacks[0], label="before"), replace(after.stacks[0], label="after")),
        private_paths=before.private_paths,
        at_layers=before.at_layers,
        proof=request.command("trial"),
        edits=list(best.plan.edits.values()),
        unhandled=list(best.plan.unhandled),
        loss_before=search.before.examination.shown.run.loss_value,
        loss_after=best.examination.shown.run.loss_value,
        shapes=parameter_shapes(subject.model),
        parameter_tables={"before": before.parameters, "after": after.parameters},
    )


def fix(
    model: Any,
    inputs: Any = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    keep: Any = None,
    reset: Any = None,
    input: Sequence[int] | str | None = None,
    args: Mapping[str, Any] | None = None,
    seed: int = 0,
    name: str | None = None,
) -> Repair:
    """Find initial values that clear a model's findings. The model isn't touched: `repair.apply(model)` does that.

    Weights that have learned, or may have, are kept. `keep` names more that must not be edited, and `reset` names
    trained ones that may be: modules or parameters, by name, glob pattern or class. The other arguments are `probe`'s.
    """
    return run_fix(model_request(model, {"name": name, "seed": seed}, inputs, loss, input, args), keep, reset)
