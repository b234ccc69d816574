"""What `--verbose` and the report add to a verdict: how the stack is built, and what is left at its far end."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from actlab.analysis.rules.sizes import VANISHING_SIGNAL
from actlab.decimals import format_number, format_share
from actlab.records.measurement import site_text
from actlab.records.stacks import StackResult
from actlab.wording import listing, plural

_ENGINES = {
    "dense": "Every weight was drawn",
    "implicit": "Only the weights' effect on the batch was drawn, which is faster and as exact",
}


def _model_recipe(stack: StackResult) -> str:
    about = stack.description
    skips = plural(about["branches"], "skip connection") if about["branches"] else "no skip connections"
    head = f" Its last layer of weights is {site_text(about['head'])}." if about["head"] else ""
    loss = about["loss"] if about["loss"] == "its loss" else "a random sum of the outputs, as no loss is given"
    size = plural(about["parameters"], "parameter")
    return f"It has {size} in {about['format']}, and {skips}.{head} The gradients are those of {loss}."


def recipe(stack: StackResult) -> str:
    """Return the stack's resolved formula and weights."""
    about = stack.description
    if stack.is_model and "formula" not in about:  # format 1 described a model as it does a stack
        return _model_recipe(stack)
    said = [f"Each layer is {about['block']}."] if "block" in about else []
    said.append(f"The activation is {about['formula']}.")
    if about.get("init"):
        variance = about.get("weight_variance")
        sized = f": their variance times a unit's number of inputs is {variance}" if variance else ""
        said.append(f"The weights are {about['init']}{sized}.")
    if settings := [f"{key} = {value}" for key, value in about.get("blocks", {}).items()]:
        said.append(f"It also has {listing(settings)}.")
    return " ".join(said)


def engines(stacks: Sequence[StackResult]) -> list[str]:
    """Return a sentence for each engine that was used."""
    said = []
    for engine, how in _ENGINES.items():
        if labels := [stack.label for stack in stacks if stack.engine == engine]:
            which = "" if len(labels) == len(stacks) else f", for {listing(labels, 3)}"
            said.append(f"{how} (engine: {engine}{which}).")
    return said


def _far_end(stack: StackResult) -> Iterator[str]:
    layers = stack.layers
    if math.isfinite(share := stack.signal_share()[-1]):
        variance = format_number(layers["var"].number(-1))
        if share > math.log10(0.5) and any(each.kind == VANISHING_SIGNAL.kind for each in stack.findings):
            yield f"The last variance is tiny, {variance}, though {format_share(share)} of it depends on the input."
        else:
            yield f"The last variance is {variance}, and {format_share(share)} of that depends on the input."
    if (rank := layers["rank"].number(-1)) is not None:
        yield f"The batch's outputs differ in {format_number(rank)} independent directions (their rank)."
    if (sensitivity := layers["sensitivity"].number(0)) is not None:
        yield f"The sensitivity to a small change in the input is {format_number(sensitivity)}; a linear network has 1."
    if "block" in stack.description and (cosine := layers["token_corr"].number(-1)) is not None:
        yield f"The cosine between two tokens ends at {cosine:.3f}; 1 means the same."
    if not stack.is_model and stack.has("attention_entropy"):
        least = np.nanmin(layers["attention_entropy"].floats())
        yield f"The sharpest attention has {least:.0%} of the entropy that even attention would have."
    if (seeds := len(stack.seeds["var"].values)) > 1 and stack.failing_seeds and stack.healthy is False:
        yield f"Judged one by one, {round(stack.failing_seeds * seeds):,} of the {seeds:,} seeds fail."


def _narrower_floats(stack: StackResult) -> Iterator[str]:
    for quantity in ("output", "gradient"):
        formats: dict[int, list[str]] = {}
        for name, layers in stack.leaves_range.items():
            if (layer := layers[quantity]) is not None:
                formats.setdefault(layer, []).append(name)
        if formats:
            places = (f"{listing(names)} at {site_text(stack.site(layer))}" for layer, names in formats.items())
            yield f"The {quantity}s would leave the range of {', and of '.join(places)}."


def remarks(stack: StackResult) -> list[str]:
    """Return short paragraphs on the far end, on where a narrower float would give out, and the stack's notes."""
    return [*filter(None, [" ".join(_far_end(stack)), " ".join(_narrower_floats(stack))]), *stack.notes]
